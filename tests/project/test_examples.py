"""Each example trains under `stormlog run` as it does alone, and its planted leak is found."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from long_tests import long_case

from support import KERAS_EXTRAS, ROOT, Run, analysis, cli, without, write_job

# The fine-tuning example fetches its own model on first use.
TIMEOUT_S = 600
# Each script with its steps. A step of distilgpt2 takes seconds, so a small GPT-2 stands in for it.
EXAMPLES = {
    "numpy": ("train_numpy.py", 400),
    "jax": ("train_jax.py", 400),
    "keras": ("train_keras.py", 400),
    "small_gpt2": ("finetune_gpt2.py", 240),
    "distilgpt2": ("finetune_gpt2.py", 20),
}
LEAKS = {
    "train_numpy.py": ("probes in train()", "view"),
    "train_jax.py": ("history in train()", "container"),
    "train_keras.py": (".checkpoints", "container"),
    "finetune_gpt2.py": ("history in train()", "container"),
}
# A GPU would hold the arrays, and the kernel's figure is for the host. More threads would spin on
# the cores that other tests need.
ON_ONE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
QUICKER = {
    "train_keras.py": without(*KERAS_EXTRAS),
    # Without huge pages, much of each step goes on faulting its gradients in again.
    "finetune_gpt2.py": {"THP_MEM_ALLOC_ENABLE": "1"} | without("scipy", "accelerate"),
}

# It runs the example in its own process, since two runs never have quite the same peak.
KERNEL_PEAK = """
    import atexit, resource, runpy, sys
    from pathlib import Path

    @atexit.register
    def save_peak():
        if sys.platform == "linux":
            status = Path("/proc/self/status").read_text()
            peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        Path("kernel_peak").write_text(str(peak))

    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def small_gpt2(folder):
    """Transformers draws the weights that the file lacks, from the example's seed."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *letters])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": 6144, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = {"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"ln_f.bias": np.zeros(64, "float32")}, folder / "model.safetensors")
    return folder


@pytest.fixture(
    scope="module", params=["numpy", "small_gpt2", *map(long_case, ("jax", "keras", "distilgpt2"))]
)
def example(request, tmp_path_factory):
    script, steps = EXAMPLES[request.param]
    options = []
    if request.param == "small_gpt2":
        options = ["--model", small_gpt2(tmp_path_factory.mktemp("model"))]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ON_ONE_CPU.items():
            patch.setenv(name, value)
        yield [ROOT / "examples" / script, *options, "--steps", str(steps)]


@pytest.fixture(scope="module")
def bare_output(example):
    command = [sys.executable, *example]
    env = os.environ | QUICKER.get(example[0].name, {})
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert process.returncode == 0, process.stderr
    assert "loss" in process.stdout
    return process.stdout


def profile(folder, script, *job):
    env = QUICKER.get(script.name)
    process = cli("run", "-o", "recording", *job, cwd=folder, env=env, timeout=TIMEOUT_S)
    assert process.returncode == 0, process.stderr
    return Run(process, script, folder / "recording", analysis(folder / "recording"))


@pytest.fixture(scope="module")
def healthy(example, bare_output, tmp_path_factory):
    """Half as long as the others, which must give the search its time."""
    folder, half = tmp_path_factory.mktemp("healthy"), int(example[-1]) // 2
    return profile(folder, example[0], write_job(folder, KERNEL_PEAK), *example[:-1], half)


@pytest.fixture(scope="module")
def leaking(example, bare_output, tmp_path_factory):
    return profile(tmp_path_factory.mktemp("leaking"), example[0], *example, "--leak")


def test_the_example_needs_no_edit(example):
    assert "stormlog" not in example[0].read_text().lower()


def test_the_losses_are_those_of_the_bare_run(bare_output, healthy):
    lines = bare_output.splitlines()
    assert healthy.process.stdout.splitlines() == lines[: len(lines) // 2]


def test_the_peak_is_within_two_percent_of_the_kernels(healthy):
    kernel_bytes = int((healthy.folder.parent / "kernel_peak").read_text())
    assert healthy.report["peak_bytes"] == pytest.approx(kernel_bytes, rel=0.02)


def test_a_healthy_run_raises_no_alarm(healthy):
    assert healthy.report["status"] == "completed"
    assert healthy.alarms == []


def test_the_planted_leak_is_reported(leaking):
    assert [alarm["kind"] for alarm in leaking.alarms] == ["leak"]
    assert "Leak of" in leaking.process.stderr


def test_looking_into_the_leak_changes_no_loss(bare_output, leaking):
    assert leaking.process.stdout == bare_output


def test_the_leak_is_named_with_its_holder_and_line(example, leaking):
    (leak,) = leaking.alarms
    holder, cause = LEAKS[example[0].name]
    assert holder in leak["holder"]
    assert leak["cause"] == cause
    assert leak["location"]["line"] == leaking.line_of(".append(")
