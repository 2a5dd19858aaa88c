"""Apply the first remedy to each program, run it again, and compare the savings.

    python benchmarks/remedies.py [NAME ...]

Programs whose name begins with "gpu" run on the simulated GPU. Each edit is the one that the
remedy's words ask for, so a program whose first remedy is another one counts as a miss.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

JOBS = Path(__file__).with_name("remedy_jobs")
SIMULATED = [sys.executable, str(Path(__file__).parents[1] / "tests" / "simulated_gpu")]
STORMLOG = [sys.executable, "-m", "stormlog"]
MIB = 2**20


class Program(NamedTuple):
    name: str
    command: str
    remedy: str
    # Each text, and what replaces it.
    edits: dict[str, str]


CHECKPOINT = "torch.utils.checkpoint.checkpoint({}, use_reentrant=False)"
CHECKPOINTED = {"block(x)": CHECKPOINT.format("block, x")}
CHUNKS = "zip(x.flatten(0, 1)[None].chunk(8, 1), targets.view(1, -1).chunk(8, 1))"
CHUNKED = {
    "self.loss(x, targets)": f"sum({CHECKPOINT.format('self.loss, *c')} for c in {CHUNKS}) / 8"
}
FUSED_ATTENTION = {
    "(q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v": (
        "functional.scaled_dot_product_attention(q, k, v)"
    )
}
HALVED = {"range(1)": "range(2)", "ones(rows,": "ones(rows // 2,"}
PROGRAMS = [
    Program(
        "shards",
        "shards.py",
        "preallocation",
        {
            "shards = []": "table, shards = np.empty((60 * 4096, 256)), []",
            "_ in range(60)": "n in range(60)",
            "shards.append(random.random((4096, 256)))": (
                "table[n * 4096 : (n + 1) * 4096] = random.random((4096, 256))"
            ),
            "table = np.vstack(shards)": "",
        },
    ),
    Program(
        "raw table", "raw_table.py", "del raw", {"    columns = ": "    del raw\n    columns = "}
    ),
    Program(
        "neighbours",
        "neighbours.py",
        "pairs in blocks",
        {"nearest(points).sum()": "sum(nearest(rows).sum() for rows in np.split(points, 8))"},
    ),
    Program(
        "resume",
        "resume.py",
        "del saved, weights",
        {"optimizer =": "del weights, saved\noptimizer ="},
    ),
    Program(
        "scoring",
        "scoring.py",
        "no_grad",
        {"total = 0.0": "total = 0.0\ntorch.set_grad_enabled(False)"},
    ),
    Program("deep model", "language_model.py 512 16 128 12 16", "checkpointing", CHECKPOINTED),
    Program("vocabulary", "language_model.py 32 64 32 1 30000", "a chunked loss", CHUNKED),
    Program("long context", "language_model.py 4 1024 32 8 16", "fused attention", FUSED_ATTENTION),
    Program("autoencoder", "autoencoder.py", "a smaller batch", HALVED),
    Program(
        "volumes", "volumes.py", "a shorter queue", {"prefetch_factor=12": "prefetch_factor=6"}
    ),
    Program(
        "predictions",
        "predictions.py",
        "reduced logits",
        {"compute_m": "preprocess_logits_for_metrics=lambda x, _: x.argmax(-1), compute_m"},
    ),
    Program(
        "JAX update",
        "jax_update.py",
        "donation",
        {"@jax.jit": "@lambda function: jax.jit(function, donate_argnums=0)"},
    ),
    Program(
        "JAX kernel",
        "jax_kernel.py",
        "pairs in blocks",
        {
            "rows_loss(width, points, points)": "jax.lax.map(jax.checkpoint(lambda rows:"
            " rows_loss(width, rows, points)), points.reshape(8, -1, 24)).sum()"
        },
    ),
    Program(
        "spectrograms",
        "spectrograms.py",
        "a smaller buffer of shuffle()",
        {".map(decode).shuffle(1000)": ".shuffle(1000).map(decode)"},
    ),
    Program(
        "gpu deep model", "language_model.py 256 128 1024 24 16", "checkpointing", CHECKPOINTED
    ),
    Program("gpu vocabulary", "language_model.py 16 512 1024 6 128000", "a chunked loss", CHUNKED),
    Program(
        "gpu long context", "language_model.py 4 8192 512 8 16", "fused attention", FUSED_ATTENTION
    ),
    Program(
        "gpu wide model",
        "language_model.py 1 64 4096 12 16",
        "a fused optimizer",
        {"model.parameters())": "model.parameters(), fused=True)"},
    ),
    Program("gpu autoencoder", "autoencoder.py", "a smaller batch", HALVED),
]


def analysis(program: Program, edits: dict[str, str], advice: str = "") -> dict[str, Any]:
    script, *arguments = program.command.split()
    source = (JOBS / script).read_text()
    for old, new in edits.items():
        assert source.count(old) == 1, f"{script} does not have {old!r} once"
        source = source.replace(old, new)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, script).write_text(source)
        launcher = SIMULATED if program.name.startswith("gpu") else []
        run = [*launcher, *STORMLOG, "run", "-o", "recording", script, *arguments]
        variables = os.environ | dict(re.findall(r"(MALLOC_\w+)=(\d+)", advice))
        subprocess.run(run, cwd=folder, env=variables, capture_output=True, check=True)
        analyze = [*STORMLOG, "analyze", "recording", "--format", "json"]
        return json.loads(subprocess.check_output(analyze, cwd=folder))


def row(program: Program) -> str:
    before = analysis(program, {})
    first = next(iter(before["peak"]["remedies"]), {"name": "none", "saves_bytes": None})
    cells = [program.name, f"{before['peak_bytes'] / MIB:,.0f}", first["name"]]
    if first["name"] != program.remedy:
        return " | ".join([*cells, "", "", f"miss: the edit is for {program.remedy}"])
    real = before["peak_bytes"] - analysis(program, program.edits, first["advice"])["peak_bytes"]
    if (predicted := first["saves_bytes"]) is None:
        return " | ".join([*cells, "unknown", f"{real / MIB:,.0f}", "miss"])
    error = f"{predicted / real - 1:+.0%}"
    return " | ".join([*cells, f"{predicted / MIB:,.0f}", f"{real / MIB:,.0f}", error])


if __name__ == "__main__":
    print("| Program | Peak, MiB | First remedy | Predicted saving | Real saving | Error |")
    print("|---|--:|---|--:|--:|--:|")
    for each in PROGRAMS:
        if each.name in sys.argv[1:] or not sys.argv[1:]:
            print(f"| {row(each)} |", flush=True)
