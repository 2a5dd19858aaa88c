"""The programs that a recorded JAX job compiles, and `stormlog fit` for JAX."""

import json

import pytest
from stormlog_jax.scenes import ON_THE_CPU, play

from stormlog._analysis.compilation.programs import blame
from stormlog._model.oom.figures import Figures
from stormlog.plugin import Compilation, Location
from support import MIB, ROOT, analysis, cli, run_job, write_job

EXAMPLES = ROOT / "examples" / "estimates"

JOB = """
import brainstate, jax, jax.numpy as jnp
import stormlog.jax

compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **more: compiled.append(more) if "backend_compile" in event else None
)

@jax.jit
def chain(x):
    return jnp.tanh(x @ x) @ x

with scene("listed"):
    for side in (256, 512, 512):
        chain(np.ones((side, side), np.float32))
    print("compiled", len(compiled))
with scene("estimated"):
    stormlog.jax.estimate(chain, np.ones((64, 64), np.float32)).what_if(donate=0)

total = brainstate.State(np.zeros((), np.float32))

def accumulate(x, weight):
    total.value += x.sum() * weight

ones = np.ones(4, np.float32)
with scene("missing"):
    stateful = brainstate.transform.StatefulFunction(accumulate, static_argnums=1)
    for weight in range(70):
        stateful(ones, weight)  # a new weight
with scene("remade"):
    for _ in range(70):
        brainstate.transform.StatefulFunction(accumulate)(ones, 1.0)
with scene("hitting"):
    weights = brainstate.ParamState(ones)
    for _ in range(70):
        stateful(ones, 1)
        brainstate.transform.grad(lambda: weights.value.sum(), weights)()
with scene("jitted"):
    step = brainstate.transform.jit(accumulate, static_argnums=1)
    for weight in (1, 2, 2):
        step(ones, weight)
"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return play(tmp_path_factory.mktemp("programs"), JOB)


def test_each_program_is_listed_and_nothing_is_compiled_twice(scenes):
    (program,) = scenes.report("listed").programs
    assert (program.name, program.compilations, scenes.printed("compiled")) == ("chain", 2, "2")
    assert program.temp_bytes == program.argument_bytes == program.output_bytes == MIB
    assert program.compile_time_s > 0


def test_an_estimate_is_not_one_of_the_jobs_programs(scenes):
    assert scenes.compilations("estimated") == []


def test_a_stateful_function_that_keeps_missing_its_cache_is_a_recompilation(scenes):
    (finding,) = scenes.recompilations("missing")
    assert (finding.subject, finding.cause) == ("accumulate", "static_argument")
    assert finding.location.line == scenes.line_of("a new weight")
    assert "weight: " in finding.why
    assert [finding.cause for finding in scenes.recompilations("remade")] == ["new_function"]
    assert scenes.recompilations("hitting") == []


def test_brainstates_jit_goes_by_the_users_function(scenes):
    first, second = scenes.compilations("jitted")
    assert (first.subject, first.library, first.argument_bytes) == ("accumulate", False, 20)
    assert (second.cause, second.detail) == ("static_argument", "weight: 1 -> 2")


def test_the_static_argument_example_is_reported_and_listed(tmp_path):
    script = EXAMPLES / "jax_static_argument.py"
    assert cli("run", "-o", "run", script, cwd=tmp_path, env=ON_THE_CPU).returncode == 0
    report = analysis(tmp_path / "run")
    (finding,) = [each for each in report["findings"] if each["kind"] == "recompilation"]
    assert (finding["subject"], finding["cause"]) == ("update", "static_argument")
    (program,) = [each for each in report["programs"] if each["name"] == "update"]
    assert program["compilations"] == 64
    (row,) = [
        r for r in cli("analyze", "run", cwd=tmp_path).stdout.splitlines() if " update  " in r
    ]
    assert "64 times" in row


def test_running_out_of_memory_names_the_program_although_a_later_line_fails(tmp_path):
    source = """
        import jax, jax.numpy as jnp
        def pairwise(x):
            return jnp.sort(x[:, None] - x[None, :])[:, 1]
        def total(x):
            return x.sum()
        nearest = jax.jit(pairwise)(jnp.ones(2**23))
        result = jax.jit(total)(nearest)
        print(float(result))
    """
    (finding,) = run_job(tmp_path, source, env=ON_THE_CPU, exit_code=1).alarms
    assert (finding["kind"], finding["subject"]) == ("oom", "pairwise")
    assert finding["evidence"]["program"]["temp_bytes"] >= 4 * 2**46


LINE = Location(file="job.py", line=7)
PROGRAMS = [
    Compilation(subject="step", plugin="jax", temp_bytes=900 * MIB, largest_outputs=(64 * MIB,)),
    Compilation(subject="evaluate", plugin="jax", temp_bytes=MIB, location=LINE),
    Compilation(subject="iota", plugin="jax", library=True, largest_outputs=(32 * MIB,)),
]


@pytest.mark.parametrize(
    ("framework", "requested_mib", "used_mib", "line", "expected"),
    [
        ("jax", 901, 4000, None, ("step", True)),
        ("jax", 64, 4000, None, ("step", True)),
        ("jax", 64, 4000, LINE, ("evaluate", True)),
        ("jax", 32, 4000, None, None),
        ("jax", 5, 4000, None, None),
        ("numpy", 900, 4000, None, None),
        ("system", 0, 1000, None, ("step", False)),
    ],
)
def test_a_program_is_blamed_only_on_evidence(framework, requested_mib, used_mib, line, expected):
    figures = Figures(
        framework=framework, requested_bytes=requested_mib * MIB, allocated_bytes=used_mib * MIB
    )
    found = blame(PROGRAMS, figures, 1.0, line)
    assert (found and (found.program.subject, found.certain)) == expected


def test_fit_finds_the_largest_batch(tmp_path):
    target = f"{EXAMPLES / 'jax_mlp.py'}:training"
    result = cli("fit", target, "--memory=256MiB", "--format=json", cwd=tmp_path, env=ON_THE_CPU)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    peaks = {trial["value"]: trial["peak_bytes"] for trial in found["trials"]}
    assert peaks[found["largest"]] <= 256 * MIB < peaks[found["largest"] + 1]


def test_fit_says_what_the_function_must_return(tmp_path):
    write_job(tmp_path, "import jax\ndef build(batch_size):\n    return batch_size\n")
    result = cli("fit", "job.py:build", "--memory=1GiB", cwd=tmp_path, env=ON_THE_CPU)
    assert result.returncode == 2
    assert "must return (function, *args)" in result.stderr
