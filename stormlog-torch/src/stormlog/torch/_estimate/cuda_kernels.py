"""What CUDA's kernels ask of the allocator, in the order in which they ask.

One request that is left out or comes early can change where every later block lies. The sizes
are those in the allocator's history on the simulated H100.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stormlog.torch._estimate.values import tensors_in

aten = torch.ops.aten

# A result, the bytes of a new workspace, or their negative where it is freed before the end.
Requests = Iterator[Any]

_PROCESSORS, _THREADS_EACH, _WARP = 132, 1024, 32
_FLOAT, _LONG = 4, 8
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
_CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
# Such a loss is reduced into the storage that held it for each element.
_KEEP_ELEMENTS = {aten.mse_loss, aten.smooth_l1_loss, aten.binary_cross_entropy}


def requests(func: Any, args: Any, result: Any) -> Requests:
    """Results that are not named come last. Workspaces are freed after them."""
    if kernel := _KERNELS.get(func.overloadpacket):
        yield from kernel(args, result)
    if func.overloadpacket in _KEEP_ELEMENTS and result.dim() == 0:
        result.untyped_storage().resize_(args[0].nbytes)
    yield from tensors_in(result)


def uses_cublas(func: Any) -> bool:
    is_unfolded = func.overloadpacket in _CONVOLUTIONS and not torch.backends.cudnn.enabled
    return func.overloadpacket in _PRODUCTS or is_unfolded


def _briefly(size: int) -> Requests:
    yield from (size, -size)


def _copies(*tensors: Any) -> Requests:
    yield from (tensor.nbytes for tensor in tensors if not tensor.is_contiguous())


def _product(args: Any, result: Any) -> Requests:
    yield result
    for matrix in args[-2:]:
        if matrix.dim() > 1:
            (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
            by_rows = across == 1 and (down >= columns or rows == 1)
            if not (by_rows or (down == 1 and (across >= rows or columns == 1))):
                yield matrix.nbytes


def _reduction(args: Any, result: Any) -> Requests:
    tensor, dims = args[0], args[1] if args[1:] and isinstance(args[1], list) else []
    yield result
    long = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]
    if dims and long and min(long, key=tensor.stride) not in {dim % tensor.dim() for dim in dims}:
        yield _partial_sums(tensor.numel() // max(result.numel(), 1), result.numel())


def _partial_sums(rows: int, columns: int) -> int:
    """The buffer in which blocks of threads combine their sums down the columns of a matrix."""
    vector = math.gcd(columns, 4)
    threads = 512 // vector
    widest, highest = (min(2 ** (n.bit_length() - 1), threads) for n in (columns // vector, rows))
    if not rows * columns:
        return 0
    height = min(highest, threads // min(widest, _WARP))
    width = min(widest, threads // height)
    each, blocks = _count(rows, height), _count(columns // vector, width)
    room = _PROCESSORS * (_THREADS_EACH // (width * height))
    if each < 256 or blocks > room:
        return 0
    shares = max(min(_count(room, blocks), _count(each, 16)), _count(each, 256))
    return _FLOAT * columns * shares * width * vector if shares > 1 else 0


def _dropout(_args: Any, result: Any) -> Requests:
    yield from reversed(result)


def _softmax(args: Any, result: Any) -> Requests:
    yield result
    yield from _copies(args[0])


def _softmax_backward(args: Any, result: Any) -> Requests:
    yield from (result, args[0].nbytes)


def _layer_norm(args: Any, _result: Any) -> Requests:
    yield from _copies(args[0])


def _layer_norm_backward(args: Any, result: Any) -> Requests:
    yield from _copies(args[0], args[1])
    yield from tensors_in(result)
    rows, columns = args[3].numel(), math.prod(args[2])
    if rows > 2**16 and columns // _WARP < _PROCESSORS // 2 and (sums := tensors_in(result[1:])):
        parts = min(2**15 // _count(columns, _WARP), _count(rows, _WARP))
        yield from (parts * each.nbytes for each in sums)
        yield _partial_sums(parts, columns)


def _embedding_backward(args: Any, result: Any) -> Requests:
    count, (entries, width) = args[1].numel(), result.shape
    yield from _copies(args[1], args[0])
    if count <= 3072:
        return
    # More indices are sorted, and their gradients summed ten at a time.
    indices, distinct = args[1].nbytes, min(count, entries)
    sums = count // 10 + distinct
    yield from (indices, indices, indices, *_briefly(2 * indices), -indices, result, indices)
    yield from _briefly(indices)
    yield from (_LONG * distinct, _LONG * distinct, _LONG * sums, _FLOAT * sums * width)


def _elementwise_loss(temporaries: int) -> Callable[[Any, Any], Requests]:
    def kernel(args: Any, _result: Any) -> Requests:
        yield from [args[0].nbytes] * temporaries

    return kernel


def _flash_backward(args: Any, result: Any) -> Requests:
    gradient, query, key, _, output = args[:5]
    batch, heads, length, width = query.shape
    yield from _copies(gradient.transpose(1, 2), output.transpose(1, 2))
    yield from result
    rows = _FLOAT * batch * heads * _count(length, 128) * 128
    yield from (rows, rows * _count(width, 32) * 32)
    if key.shape[1] != heads:
        yield from [key.nbytes // key.shape[1] * heads] * 2


def _efficient_backward(args: Any, result: Any) -> Requests:
    gradient, query = args[:2]
    batch, heads, length, width = query.shape
    yield from _copies(gradient.transpose(1, 2))
    yield from tensors_in(result)
    rows = _FLOAT * batch * heads * length
    if query.dtype == torch.float32:
        yield from (gradient.nbytes, rows, rows, -rows, -gradient.nbytes)
    else:
        yield rows
    # The query's gradient is summed in tiles of floats, each with a lock.
    yield batch * heads * _count(length, 64) * _count(width, 64) * (_FLOAT * 64 * 64 + 16)


def _count(size: int, unit: int) -> int:
    return -(-size // unit)


_KERNELS: dict[Any, Callable[[Any, Any], Requests]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys((aten.sum, aten.mean), _reduction),
    **dict.fromkeys((aten._softmax, aten._log_softmax, aten._log_softmax_backward_data), _softmax),
    **dict.fromkeys((aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss), _elementwise_loss(1)),
    aten.binary_cross_entropy_with_logits: _elementwise_loss(2),
    aten.native_dropout: _dropout,
    aten._softmax_backward_data: _softmax_backward,
    aten.native_layer_norm: _layer_norm,
    aten.native_layer_norm_backward: _layer_norm_backward,
    aten.embedding_dense_backward: _embedding_backward,
    aten._scaled_dot_product_flash_attention_backward: _flash_backward,
    aten._scaled_dot_product_efficient_attention_backward: _efficient_backward,
}
