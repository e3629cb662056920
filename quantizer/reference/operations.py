"""The integer reference's kernel for each operation. A function is named after the ATen operation that it computes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from quantizer.core.qparams import Grid
from quantizer.graph.ops import ADAPTIVE_POOLS, AVG_POOLS, MAX_POOLS, key_by_op
from quantizer.reference import windows
from quantizer.reference.blocks import Blocks, look_up_rows, multiply_blocks, quantize_rows
from quantizer.reference.fixed_point import FixedPoint, align_scales, get_bit_length
from quantizer.reference.windows import Sizes

Kernel = Callable[..., Any]  # takes its result's quantization parameters or None, then the operation's arguments


def _convolution(x: FixedPoint, weight: FixedPoint, bias: FixedPoint | None, *settings: Any) -> FixedPoint:
    stride, padding, dilation, transposed, extra, groups = settings  # `extra` is the output padding
    if transposed:
        sums = windows.convolve_transposed(x.int_data, weight.int_data, stride, padding, dilation, extra, groups)
    else:
        sums = windows.convolve(x.int_data, weight.int_data, stride, padding, dilation, groups)
    return _add_bias(sums, x.scale * weight.scale, bias, (-1, *[1] * len(stride)))


def _linear(x: FixedPoint | Blocks, weight: FixedPoint | Blocks, bias: FixedPoint | None) -> FixedPoint:
    if isinstance(x, Blocks) or isinstance(weight, Blocks):
        return multiply_blocks(x, weight, bias)
    x = x.unify_scale()
    sums = windows.multiply_grouped(x.int_data.reshape(1, -1, x.int_data.shape[-1]), weight.int_data[None])[0].T
    return _add_bias(sums.reshape(*x.int_data.shape[:-1], len(weight.int_data)), x.scale * weight.scale, bias, (-1,))


def _add_bias(sums: np.ndarray, scale: np.ndarray, bias: FixedPoint | None, shape: Sizes) -> FixedPoint:
    def to_fixed_point(int_data: np.ndarray, scales: Any) -> FixedPoint:
        return FixedPoint(int_data, np.reshape(scales, shape) if np.size(scales) > 1 else np.ravel(scales).item())

    total = to_fixed_point(sums, scale)
    if bias is None:
        return total
    offset = to_fixed_point(bias.int_data.reshape(shape), bias.scale)
    if np.ndim(total.scale) == 0:  # the DPU's bias may be finer than its sums
        return total + offset
    return total.replace_data(sums + offset.rescale(total.scale))


def _leaky_relu(x: FixedPoint, slope: Any) -> FixedPoint:
    negative = FixedPoint(np.minimum(x.int_data, 0), x.scale) * FixedPoint.from_float(slope)
    return FixedPoint(np.maximum(x.int_data, 0), x.scale) + negative


def _prelu(x: FixedPoint, slopes: FixedPoint) -> FixedPoint:
    return _leaky_relu(x, slopes.replace_data(slopes.int_data.reshape(-1, *[1] * (x.int_data.ndim - 2))))


def _multiply(x: Any, factor: float) -> FixedPoint:
    return FixedPoint.from_float(x) if factor == 1 else FixedPoint.from_float(x) * FixedPoint.from_float(factor)


def divide_sums(sums: np.ndarray, counts: Any, x: FixedPoint, correction: float = 1.0) -> FixedPoint:
    counts = counts if np.ptp(counts) else np.max(counts)
    return FixedPoint(sums, x.scale * correction / counts)


def _expand_sizes(rank: int, kernel: Sizes, stride: Sizes, *others: Sizes) -> list[list[int]]:
    return [(list(sizes) * rank)[:rank] for sizes in (kernel, stride or kernel, *others)]


def _max_pool(rank: int, x: FixedPoint, *settings: Any) -> FixedPoint:
    kernel, stride, padding, dilation = _expand_sizes(rank, *settings[:4])
    return x.replace_data(windows.max_pool(x.int_data, kernel, stride, padding, dilation, settings[4]))


def _avg_pool(rank: int, x: FixedPoint, *settings: Any) -> FixedPoint:
    kernel, stride, padding = _expand_sizes(rank, *settings[:3])
    sums, counts = windows.sum_pool(x.int_data, kernel, stride, padding, *settings[3:5])
    divisor = settings[5] if rank > 1 else None
    return divide_sums(sums, divisor or counts, x)


def _adaptive_avg_pool(rank: int, x: FixedPoint, sizes: Sizes) -> FixedPoint:
    return divide_sums(*windows.adaptive_sum_pool(x.int_data, (list(sizes) * rank)[:rank]), x)


def _mean(x: FixedPoint, dims: Sizes | None = None, keepdim: bool = False, dtype: Any = None) -> FixedPoint:
    axes = tuple(dims or range(x.int_data.ndim))
    sums = x.int_data.sum(axes, keepdims=True)
    return divide_sums(sums if keepdim else sums.squeeze(axes), math.prod(x.int_data.shape[axis] for axis in axes), x)


def _cat(tensors: list[FixedPoint], dim: int) -> FixedPoint:
    aligned = align_scales(tensors)
    return aligned[0].replace_data(np.concatenate([x.int_data for x in aligned], dim))


def _pad(x: FixedPoint, amounts: Sizes, mode: str, value: float | None) -> FixedPoint:
    fill = 0
    if value:
        x, filler = align_scales([x, FixedPoint.from_float(value)])
        fill = int(filler.int_data)
    return x.replace_data(windows.pad(x.int_data, amounts, mode, fill))


def _flatten(x: np.ndarray, first: int, last: int) -> np.ndarray:
    first, end = first % x.ndim, last % x.ndim + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])


def _squeeze(x: np.ndarray, dims: int | Sizes | None = None) -> np.ndarray:
    return x.squeeze(None if dims is None else tuple(int(d) for d in np.ravel(dims) if x.shape[d] == 1))


def _split(x: np.ndarray, sizes: int | Sizes, dim: int) -> list[np.ndarray]:
    return np.split(x, range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1], dim)


def _expand(x: np.ndarray, sizes: Sizes, implicit: bool = False) -> np.ndarray:
    return np.broadcast_to(x, [x.shape[axis] if n == -1 else n for axis, n in enumerate(sizes, -len(sizes))])


def _pixel_shuffle(x: np.ndarray, factor: int) -> np.ndarray:
    *outer, _, height, width = x.shape
    tiles = np.moveaxis(x.reshape(*outer, -1, factor, factor, height, width), (-4, -3), (-3, -1))
    return tiles.reshape(*outer, -1, height * factor, width * factor)


def _upsample_nearest(x: np.ndarray, sizes: Sizes | None, factors: Sequence[float] | None) -> np.ndarray:
    for index, length in enumerate(x.shape[2:]):
        size = sizes[index] if sizes else int(length * (factors or ())[index])
        ratio = np.float32(1 / factors[index] if factors else length / size)
        x = x.take(np.minimum((np.arange(size, dtype=np.float32) * ratio).astype(int), length - 1), 2 + index)
    return x


def _make_movement_kernel(function: Callable[..., Any]) -> Kernel:
    def move_data(x: FixedPoint, *args: Any, **kwargs: Any) -> Any:
        moved = function(x.int_data, *args, **kwargs)
        return [x.replace_data(part) for part in moved] if isinstance(moved, list) else x.replace_data(moved)

    return make_per_tensor_kernel(move_data)


_DATA_MOVEMENT: dict[str, Callable[..., Any]] = {
    "alias": lambda x: x,
    "reshape": np.reshape,
    "flatten": _flatten,
    "unflatten": lambda x, dim, sizes: x.reshape(*x.shape[: dim % x.ndim], *sizes, *x.shape[dim % x.ndim + 1 :]),
    "squeeze": _squeeze,
    "unsqueeze": np.expand_dims,
    "permute": np.transpose,
    "transpose": np.swapaxes,
    "t": np.transpose,
    "slice": lambda x, dim, start, end, step: x.swapaxes(0, dim)[start:end:step].swapaxes(0, dim),
    "select": lambda x, dim, index: x.take(index, dim),
    "split split_with_sizes": _split,
    "narrow": lambda x, dim, start, length: x.take(range(start, start + length), dim),
    "chunk": lambda x, count, dim: _split(x, -(-x.shape[dim] // count), dim),
    "unbind": lambda x, dim: list(np.moveaxis(x, dim, 0)),
    "expand": _expand,
    "repeat": np.tile,
    "pixel_shuffle": _pixel_shuffle,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _upsample_nearest,
}


def _clip(qparams: Grid | None, x: FixedPoint, low: float, high: float) -> FixedPoint:
    """Clip `x`. With `qparams` the result is exact, since clipping commutes with rounding."""
    if qparams is not None:
        x = x.requantize(qparams)
        minimum, maximum = FixedPoint.from_qparams(qparams, low), FixedPoint.from_qparams(qparams, high)
    else:
        x, minimum, maximum = align_scales([x, FixedPoint.from_float(low), FixedPoint.from_float(high)])
    return x.replace_data(np.clip(x.int_data, minimum.int_data, maximum.int_data))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: np.ndarray, approximate: str = "none") -> np.ndarray:
    if approximate == "tanh":
        return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def _elu(x: np.ndarray, alpha: float, scale: float, input_scale: float) -> np.ndarray:
    return scale * np.where(x > 0, x, alpha * np.expm1(x.clip(max=0) * input_scale))


def make_table_kernel(function: Callable[..., np.ndarray]) -> Kernel:
    """Return a kernel that looks `function` up in a table over the input's range, or over a 16-bit range."""

    def look_up_table(qparams: Grid | None, x: FixedPoint, *args: Any, **kwargs: Any) -> FixedPoint:
        if x.qparams is None:
            x = x.unify_scale()
            x = x.requantize(Grid(x.scale * 2.0 ** max(0, get_bit_length(x.int_data) - 15), 0, 16, signed=True))
        assert x.qparams is not None
        low, high = x.qparams.centered_range
        real = function(x.replace_data(np.arange(low, high + 1)).dequantize(), *args, **kwargs)
        table = FixedPoint.from_float(real) if qparams is None else FixedPoint.from_qparams(qparams, real)
        return table.replace_data(table.int_data[x.int_data - low])

    return look_up_table


def make_kernel(function: Callable[..., Any]) -> Kernel:
    def run_kernel(qparams: Grid | None, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return result if qparams is None else result.requantize(qparams)

    return run_kernel


def make_per_tensor_kernel(function: Callable[..., Any]) -> Kernel:
    """Return a kernel for a `function` that needs one scale for all elements of its first argument."""
    return make_kernel(lambda x, *args, **kwargs: function(x.unify_scale(), *args, **kwargs))


_POOLS = ((MAX_POOLS, _max_pool), (AVG_POOLS, _avg_pool), (ADAPTIVE_POOLS, _adaptive_avg_pool))
_KERNELS_BY_NAME = {
    **{name: _make_movement_kernel(function) for name, function in _DATA_MOVEMENT.items()},
    **{op.name: make_per_tensor_kernel(partial(pool, op.rank)) for family, pool in _POOLS for op in family},  # type: ignore[arg-type]
    "convolution": make_per_tensor_kernel(_convolution),
    "linear": make_kernel(_linear),
    "fake_quantize_rows": make_kernel(quantize_rows),
    "embedding": make_kernel(look_up_rows),
    "matmul bmm mm": make_per_tensor_kernel(lambda x, y: FixedPoint(x.int_data @ y.int_data, x.scale * y.scale)),
    "mean": make_per_tensor_kernel(_mean),
    "amax": _make_movement_kernel(lambda x, dims, keepdim: x.max(tuple(dims) or None, keepdims=keepdim)),
    "pad": make_per_tensor_kernel(_pad),
    "sym_size": make_kernel(lambda x, dim: x.int_data.shape[dim]),
    "add": make_kernel(lambda x, y, alpha=1: FixedPoint.from_float(x) + _multiply(y, alpha)),
    "sub": make_kernel(lambda x, y, alpha=1: FixedPoint.from_float(x) + -_multiply(y, alpha)),
    "mul": make_kernel(lambda x, y: FixedPoint.from_float(x) * FixedPoint.from_float(y)),
    "scale_shift": make_kernel(lambda x, scale, shift: x * scale + shift),
    "cat": make_kernel(_cat),
    "hardtanh": _clip,
    "relu": make_kernel(lambda x: x.replace_data(np.maximum(x.int_data, 0))),
    "leaky_relu": make_kernel(_leaky_relu),
    "prelu": make_kernel(_prelu),
    "neg": make_kernel(operator.neg),
    "sigmoid": make_table_kernel(_sigmoid),
    "tanh": make_table_kernel(np.tanh),
    "silu": make_table_kernel(lambda x: x * _sigmoid(x)),
    "mish": make_table_kernel(lambda x: x * np.tanh(np.logaddexp(0, x))),
    "gelu": make_table_kernel(_gelu),
    "elu": make_table_kernel(_elu),
    "hardsigmoid": make_table_kernel(lambda x: np.clip(x + 3, 0, 6) / 6),
    "hardswish": make_table_kernel(lambda x: x * np.clip(x + 3, 0, 6) / 6),
}
KERNELS = key_by_op(_KERNELS_BY_NAME)
_SIZE_OPERATORS = ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg")
PYTHON_KERNELS = {f"operator.{name}": make_kernel(getattr(operator, name)) for name in _SIZE_OPERATORS}
