"""Talk about an out-of-memory error is no failure, and hides none."""

import pytest

from stormlog._analysis.oom_text.message import messages

BARE = "RuntimeError: CUDA error: out of memory"
FULL = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 8.00 GiB total capacity;"
    " 7.00 GiB already allocated; 0 bytes free; 7.50 GiB reserved in total by PyTorch)"
)
MENTIONS = [
    "hint: if you get torch.OutOfMemoryError: CUDA out of memory, set --low-vram",
    "2026-01-05 09:00:00 INFO hint: if you get torch.OutOfMemoryError: CUDA out of memory, go low",
    "hint: if you get torch.OutOfMem\noryError: CUDA out of memory, set --low-vram",
    "Should you see\ntorch.OutOfMemoryError: CUDA out of memory, set --low-vram",
    f"[rank0]: Tip: lower the batch size on {BARE}",
    f"WARNING: a batch this large may cause {BARE}",
    f"Using gradient checkpointing to avoid '{BARE}'",
    f"Note: older drivers report this as {BARE}. Upgrade them.",
    f"If you see '{FULL}', lower the batch size.",
    f"If you get an error like this:\n\n```text\n{FULL}\n```\n",
    f"# {FULL}",
    f"    batch = 8  # 16 gave {FULL}",
    "// throws std::bad_alloc",
    "## CUDA error: out of memory",
    '    raise RuntimeError("CUDA error: out of memory")',
    '    if "CUDA error: out of memory" in str(error):',
    "    } catch (const std::bad_alloc& error) {",
    '        logger.warning("CUDA error: out of memory, so the batch is halved")',
    '    with pytest.raises(RuntimeError, match="CUDA error: out of memory"):',
    'KNOWN = ("CUBLAS_STATUS_ALLOC_FAILED", "CUDA_ERROR_OUT_OF_MEMORY")',
    "+ grep -c 'CUDA error: out of memory' train.log",
    "+ kubectl get pods | grep OOMKilled",
    "train.py:88:    except RuntimeError:  # CUDA error: out of memory",
    "  --low-vram   Use this after CUDA error: out of memory",
    f"  --low-vram   Keep the weights on the host. It helps with\n               {BARE}",
    "config: {'retry_on': ['CUDA error: out of memory'], 'lr': 0.1}",
    "Will retry on CUDA_ERROR_OUT_OF_MEMORY up to 3 times",
    "Raises:\n    MemoryError: If the array does not fit.",
    "CUDA out of memory? Try --low-vram.",
    "CUDA out of memory errors can be avoided with --low-vram.",
    "OOMKilled means that the container passed its limit.",
    "| `torch.OutOfMemoryError: CUDA out of memory` | Lower the batch size |",
    f"**Symptoms**: {BARE}",
    "Finished without CUDA error: out of memory",
    "restarts: 0, OOMKilled: 0",
    "test_retry.py::test_retry[CUDA error: out of memory] PASSED",
    "a1b2c3d Fix CUDA error: out of memory in the decoder",
]
FAILURES = [
    f'  File "train.py", line 3, in main\n    if loss.isnan():\n{BARE}',
    f'  File "t.py", line 3, in f\n    raise RuntimeError("CUDA error: out of memory")\n{BARE}',
    f"hint: set --low-vram if you run out of memory\n{BARE}",
    f"tip: lower the batch size if you get OOM\n{BARE}",
    "MemoryError\n# CUDA error: out of memory",
    f"When I run train.py I get:\n\n```\n{FULL}\n```",
    f"How to fix this? {FULL}",
    f"I get `{BARE}` at step 3",
    '\tdetails = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64 bytes."',
    f"Note: step 3 failed: {FULL}",
    f"#12 45.31 {BARE}",
    f" 40%|####      | 4/10 [00:01<00:02]{BARE}",
    f"[####      ] 40% {BARE}",
    f"Could not load the model: {BARE}",
    f"Check if the GPU is free. {BARE}",
    f"Error in /src/fix/if/no.py: {BARE}",
    "Trial 3 failed with RuntimeError('CUDA error: out of memory')",
    "RuntimeError('CUDA error: out of memory')",
    "ray.exceptions.RayTaskError(RuntimeError): CUDA error: out of memory",
    'level=error msg="CUDA error: out of memory"',
    '    "reason": "OOMKilled",',
    '    "OOMKilled": true,',
    "  what():  std::bad_alloc",
    "OSError: [Errno 12] Cannot allocate memory",
    "CUDA error: out of memory when calling cudaMalloc",
    f"python train.py \\\n  --batch 64\n{BARE}",
    f"{BARE}. If this keeps happening, lower the batch size.",
    f"FAILED test_a.py::test_no_leak - {BARE}",
]


@pytest.mark.parametrize("text", MENTIONS)
def test_a_mention_is_no_failure(read, text):
    report = read(f"epoch 1\n{text}\nepoch 2\ndone\n")
    assert (report.status, report.findings) == (None, [])
    assert "only mentions one" in report.notes[-1]


@pytest.mark.parametrize("text", MENTIONS)
def test_a_failure_is_found_right_after_a_mention(text):
    lines = [*text.splitlines(), BARE]
    assert [one.line for one in messages(lines) if not one.is_mention] == [len(lines) - 1]


@pytest.mark.parametrize("text", FAILURES)
def test_a_failure_counts_whatever_stands_beside_it(read, text):
    assert read(f"epoch 1\n{text}\n").status == "oom"


def test_a_failure_that_the_job_says_it_survives_is_not_its_ending(read):
    report = read(f"WARNING skipping batch 7: {FULL}\ndone\n")
    assert (report.status, [finding.severity for finding in report.findings]) == (None, ["medium"])
    assert read(f"WARNING skipping batch 7: {FULL}\n{FULL}\n").status == "oom"
    assert read(f"WARNING skipping batch 7: {FULL}\n{BARE}\n").status == "oom"


def test_a_log_that_goes_on_for_long_does_not_prove_that_the_job_died(read):
    assert "whether the job survived" in read(f"{FULL}\n" + "step\n" * 600).notes[0]
