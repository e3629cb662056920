"""Pools and resizes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantizer.core.qtensor import QuantizedTensor
from quantizer.core.spec import fit_constant_qparams
from quantizer.formats.tflite.arithmetic import emit_binary, emit_matmul, lower_reduction
from quantizer.formats.tflite.builder import INT16_SPEC, Result, Value, emit, make_int16_qparams
from quantizer.formats.tflite.data_movement import emit_gather, emit_pad, emit_slice
from quantizer.formats.tflite.layers import Weights, build_image_windows, emit_convolution, pad_image, to_image
from quantizer.graph import ops
from quantizer.lowering.geometry import Window
from quantizer.lowering.layout import NHWC
from quantizer.lowering.unsupported import require_supported

aten = torch.ops.aten
_RESIZE_RESOLUTION = 1024  # the integer bilinear kernel rounds positions and size ratios to 1/1024 pixel
# In pixels. Between neighbours that are a quarter of the range apart, it causes an error of at most 1/4 of the scale.
_MAX_POSITION_ERROR = 1 / 256


def _get_output_sizes(out: Result, rank: int) -> list[int]:
    return [1, *out.shape[-rank:]][-2:]


def _build_pool_windows(x: Value, rank: int, *arguments: Any) -> list[Window]:
    return list(map(Window.trim_padding, build_image_windows(rank, *arguments), x.shape[2:]))


def _emit_resize(kind: str, out: Result, x: Value, sizes: list[int], **options: Any) -> Value:
    return emit(kind, [x, sizes], x, [x.shape[0], *sizes, x.shape[1]], **options).reshape(out.shape)


def _lower_max_pool(rank: int, out: Result, x: Value, *window_arguments: Any) -> Value:
    x = to_image(x, rank)
    windows = _build_pool_windows(x, rank, *window_arguments)
    if all(window.dilation == 1 for window in windows):
        x, sizes, options = pad_image(x, windows, -math.inf)
        options |= {"filterHeight": windows[0].kernel, "filterWidth": windows[1].kernel}
        return emit("MAX_POOL_2D", [x], x, [x.shape[0], *sizes, x.shape[1]], **options).reshape(out.shape)
    x = emit_pad(x, [window.padding for window in windows], -math.inf)
    for dim, size, window in zip((2, 3), _get_output_sizes(out, rank), windows, strict=True):
        starts, length = range(0, window.span, window.dilation), (size - 1) * window.stride + 1
        x, *others = (emit_slice(x, dim, start, start + length, window.stride) for start in starts)
        for other in others:
            x = emit_binary("MAXIMUM", x, other, x.qparams)
    return x.reshape(out.shape)


def _emit_average(out: Result, x: Value, windows: list[Window], divisor: int | None = None) -> Value:
    """Average with a depthwise convolution, which unlike LiteRT's pool can requantize and rounds ties evenly."""
    kernel = [window.kernel for window in windows]
    int_data = torch.full((x.shape[1], 1, *kernel), 127, dtype=torch.int8)
    weight = QuantizedTensor(int_data, torch.tensor([1 / 127 / (divisor or math.prod(kernel))]), 8)
    weights = Weights.from_parameters(weight if x.qparams else weight.dequantize(), None, x)
    return emit_convolution(x, weights, out.qparams, windows).reshape(out.shape)


def _lower_avg_pool(rank: int, out: Result, x: Value, kernel: Any, stride: Any, padding: Any, *settings: Any) -> Value:
    x, (ceil_mode, count_include_pad, *divisor) = to_image(x, rank), settings
    windows = _build_pool_windows(x, rank, kernel, stride, padding, 1, ceil_mode)
    counts_all_padding = count_include_pad and all(window.pad_after <= window.pad_before for window in windows)
    if any(divisor) or counts_all_padding or not any(any(window.padding) for window in windows):
        return _emit_average(out, x, windows, *divisor)
    kernel, stride, padding, *_ = zip(*windows, strict=True)
    return _emit_separable(out, x, lambda y: aten.avg_pool2d(y, kernel, stride, padding, ceil_mode, count_include_pad))


def _lower_adaptive_pool(rank: int, out: Result, x: Value, size: Any) -> Value:
    if set(out.shape[-rank:]) == {1}:
        return lower_reduction("MEAN", out, x, range(-rank, 0))
    x, sizes = to_image(x, rank), _get_output_sizes(out, rank)
    kernel, remainders = zip(*map(divmod, x.shape[2:], sizes), strict=True)
    if any(remainders):
        return _emit_separable(out, x, lambda y: aten.adaptive_avg_pool2d(y, sizes))
    return _emit_average(out, x, build_image_windows(2, kernel, kernel))


def _lower_nearest(rank: int, out: Result, x: Value, size: Any, factors: Any) -> Value:
    x, sizes = to_image(x, rank), _get_output_sizes(out, rank)
    is_multiple = all(new % old == 0 for old, new in zip(x.shape[2:], sizes, strict=True))
    if is_multiple and all(factor % 1 == 0 for factor in factors or ()):
        return _emit_resize("RESIZE_NEAREST_NEIGHBOR", out, x, sizes, halfPixelCenters=True)
    for dim in range(-rank, 0):  # at other ratios, float rounding selects between two neighbours
        settings = (size and [size[dim]], factors and [factors[dim]])
        indices = aten.upsample_nearest1d.vec(torch.arange(float(x.shape[dim]))[None, None], *settings)
        x = emit_gather(x, dim, indices.flatten().long())
    return x.reshape(out.shape)


def _lower_bilinear(rank: int, out: Result, x: Value, size: Any, align_corners: bool, factors: Any) -> Value:
    x, sizes, factors = to_image(x, rank), _get_output_sizes(out, rank), factors and [1.0, *factors][-2:]
    has_kernel = not x.is_int16  # in Micro
    for old, new, factor in zip(x.shape[2:], sizes, factors or (1, 1), strict=True):
        ratio = (old - 1) / (new - 1) if align_corners and new > 1 else old / new
        position_error = abs(round(ratio * _RESIZE_RESOLUTION) / _RESIZE_RESOLUTION - ratio) * new
        has_kernel &= align_corners or (old * factor) % 1 == 0
        has_kernel &= x.qparams is None or position_error <= _MAX_POSITION_ERROR
    if has_kernel:
        options = {"alignCorners": align_corners, "halfPixelCenters": not align_corners}
        return _emit_resize("RESIZE_BILINEAR", out, x, sizes, **options)
    return _emit_separable(out, x, lambda y: aten.upsample_bilinear2d.vec(y, size and sizes, align_corners, factors))


def _lower_bicubic(out: Result, x: Value, *settings: Any) -> Value:
    return _emit_separable(out, to_image(x, 2), lambda y: aten.upsample_bicubic2d.vec(y, *settings))


def _emit_separable(out: Result, x: Value, function: Callable[[Tensor], Tensor]) -> Value:
    """Emit a linear `function` that is separable in rows and columns, as a 16-bit matrix product for each."""
    batch_size, channels, height, width = x.shape
    require_supported(x.is_real)
    vertical = torch.stack([function(row.expand(1, 1, width, -1).mT).sum(3).flatten() for row in torch.eye(height)], 1)
    horizontal = torch.stack([function(row.expand(1, 1, height, -1)).sum(2).flatten() for row in torch.eye(width)], 1)
    total, max_row_sum = vertical.sum(), vertical.sum(1).max()
    shapes = [batch_size, height, width * channels], [batch_size * len(vertical), width, channels]
    for matrix, shape in zip((vertical / max_row_sum, horizontal * max_row_sum / total), shapes, strict=True):
        constant = x.builder.create_constant(matrix, x.qparams and fit_constant_qparams(matrix, INT16_SPEC))
        qparams = make_int16_qparams(x.abs_max * matrix.abs().sum(1).max().item())
        x = emit_matmul(constant, x.reshape_stored(shape), qparams)
    return x.reshape_stored([batch_size, len(vertical), len(horizontal), channels], NHWC).reshape(out.shape)


_FAMILIES: dict[Any, Any] = {
    ops.MAX_POOLS: _lower_max_pool,
    ops.AVG_POOLS: _lower_avg_pool,
    ops.ADAPTIVE_POOLS: _lower_adaptive_pool,
    ops.NEAREST_RESIZES: _lower_nearest,
    ops.RESIZES: _lower_bilinear,
}
POOLS: dict[str, Any] = {op.name: partial(lower, op.rank) for family, lower in _FAMILIES.items() for op in family[:2]}
POOLS["upsample_bicubic2d"] = _lower_bicubic
