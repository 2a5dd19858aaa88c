"""What the calls that led to an error show of the job: each is a file and its line of source."""

import re
from collections.abc import Iterable

SERVERS = ("vllm", "sglang")

# A user's own folder may have the server's name.
_PARTS = "v1|worker|engine|executor|model_executor|entrypoints|attention|compilation|lora|srt"
_SERVER = re.compile(
    rf"(?:-packages/|(?:^|/)(?=\w+/(?:{_PARTS})/))({'|'.join(SERVERS)})/(?:\w+/)*\w+\.py$"
)
# The names are those of `Advisor.settings`.
_IN_USE = {
    "checkpointing": r"torch/utils/checkpoint\.py|checkpoint_wrapper\.py|activation_checkpoint"
    r"|ad_checkpoint\.py|tensor_parallel/random\.py",
    "sharding": r"distributed/(?:_composable/)?fsdp/|deepspeed/runtime/zero/",
    "low_precision": r"amp/(?:autocast_mode|grad_scaler)\.py|/bitsandbytes/"
    r"|deepspeed/runtime/(?:fp16/|bf16_optimizer)",
    "not_training": r"transformers/generation/utils\.py|diffusers/pipelines/",
}
_PINS = (
    r"\bpin_memory(?:\(|\.py$|\s*=(?!\s*(?:False|None)))|pinned_memory\.pyx$|\b\w*_pinned\("
    r"|\bpinned_array|HostAlloc|HostRegister"
    # PyTorch pins the target of such a copy.
    r"""|\.to\((?:device=)?(?:torch\.device\()?["']cpu["'].*non_blocking=True"""
)


def server_in(files: Iterable[str]) -> str | None:
    found = filter(None, (_SERVER.search(file.replace("\\", "/")) for file in files))
    return next((match[1] for match in found), None)


def settings_in(files: Iterable[str]) -> frozenset[str]:
    text = "\n".join(files).replace("\\", "/")
    return frozenset(name for name, pattern in _IN_USE.items() if re.search(pattern, text))


def pins(calls: Iterable[tuple[str, str]]) -> bool:
    """Whether the innermost call, which comes first, asks for page-locked host memory."""
    for file, source in calls:
        if re.search(_PINS, file) or re.search(_PINS, source):
            return True
        # CuPy's last frames only check the driver's answer.
        if not file.endswith(".pyx"):
            break
    return False
