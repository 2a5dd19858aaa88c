"""What the CPU's kernels allocate for themselves, which their fakes leave out.

The sizes are those that PyTorch's profiler shows for oneDNN.
"""

from typing import Any

import torch

from stormlog.torch._estimate import gpu

aten = torch.ops.aten

_ONTO_ZEROS = {aten.scatter, aten.scatter_add, aten.index_add, aten.index_put}
_ADD_A_BIAS = ("linear", "multi_head_attention_forward")


def workspace_bytes(func: Any, args: Any, result: Any) -> int:
    """What the operation holds for a moment, beyond its inputs and results."""
    if func is aten.convolution.default and _is_reordered(args[0], args[1]):
        image, weight, transposed = args[0], args[1], args[6]
        copies = _copied_bytes(image) + weight.nbytes
        return int(max(copies, result.nbytes * (2 if transposed else 1)))
    if func is aten.convolution_backward.default and _is_reordered(args[1], args[2]):
        (gradient, image, weight), stride, transposed = args[:3], args[4], args[7]
        spread = image.nbytes if result[0] is not None and max(stride) > 1 and not transposed else 0
        return int(max(gradient.nbytes, spread) + _copied_bytes(image) + weight.nbytes)
    if func is aten.native_batch_norm_backward.default and not gpu.is_gpu(args[1].device):
        return int(args[1].nbytes)
    if func is aten.mkldnn_rnn_layer.default:
        return int(4 * result[0].nbytes + args[1].nbytes + args[2].nbytes)
    if func is aten.mkldnn_rnn_layer_backward.default:
        return int(4 * args[7].nbytes + 2 * (args[1].nbytes + args[2].nbytes))
    return 0


def attention_bytes(args: Any, kwargs: dict[str, Any]) -> int:
    """The scores and projections that `nn.MultiheadAttention`'s fast path holds in inference.

    PyTorch leaves that path when any mode is on, for a kernel that stores no scores.
    """
    query, key, value, _, heads = args[:5]
    is_batch_first = query.dim() == 3 and query.stride(0) < query.stride(1)
    is_slow = (
        kwargs.get("training", True)
        or kwargs.get("need_weights", True)
        or torch.is_grad_enabled()
        or heads % 2
        or gpu.is_gpu(query.device)
        or not torch.backends.mha.get_fastpath_enabled()
    )
    if is_slow or not (is_batch_first and query is key is value):
        return 0
    length, batch, _ = query.shape
    return int(batch * heads * length**2 * query.itemsize + 3 * query.nbytes)


def add_saved_state(func: Any, args: Any, result: Any) -> None:
    """Give an LSTM layer the gates and states that it keeps for the backward pass."""
    if func is aten.mkldnn_rnn_layer.default and args[-1]:
        (steps, batch, features), hidden = args[0].shape, result[0].shape[-1]
        numbers = (steps + 1) * batch * (9 * hidden + 6 * max(features, hidden))
        result[3].resize_(numbers * args[0].itemsize)


def may_be_in_place(func: Any, args: Any, function: str | None) -> bool:
    """Whether PyTorch has left its first operand alone only because a mode is on.

    `function` is the Python function that is being called, if any.
    """
    node = torch._C._current_autograd_node()
    if function is None and node and not torch.is_grad_enabled():
        if node.name() == "BinaryCrossEntropyWithLogitsBackward0":
            return func.overloadpacket in (aten.add, aten.sub, aten.mul, aten.div)
        # Autograd sums a tensor's gradients in the first, unless that is a view.
        is_sum = func is aten.add.Tensor and not args[0]._is_view()
        return is_sum or func.overloadpacket in _ONTO_ZEROS
    return func is aten.add.Tensor and function in _ADD_A_BIAS


def _copied_bytes(image: Any) -> int:
    """oneDNN reads three colours as they are."""
    return 0 if image.shape[1] == 3 else int(image.nbytes)


def _is_reordered(image: Any, weight: Any) -> bool:
    """Whether oneDNN copies a convolution's tensors into its own layout and back."""
    channels_last = any(t.stride(1) == 1 and not t.is_contiguous() for t in (image, weight))
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return usable and not (gpu.is_gpu(image.device) or channels_last or image.itemsize == 8)
