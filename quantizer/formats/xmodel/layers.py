"""XIR's convolutions, matrix products, pools, reductions and resizes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from quantizer.core import dpu_arithmetic
from quantizer.formats.xmodel.arithmetic import lower_binary
from quantizer.formats.xmodel.builder import Parameter, Value
from quantizer.lowering.geometry import Window, build_windows, dilate_kernel, swap_channel_axes
from quantizer.lowering.layout import NHWC
from quantizer.lowering.unsupported import require_supported


def _to_image(x: Value) -> Value:
    require_supported(x.ndim == 4, "on an input that is not 4-D")
    return replace(x.to_layout(NHWC), is_feature_map=True)


def _emit_parameter(x: Value, parameter: Any) -> Value | None:
    require_supported(isinstance(parameter, Parameter | None), "with computed weights")
    return parameter and x.builder.emit_constant(*parameter)


def _get_window_attributes(windows: Sequence[Window], ceil_mode: bool = False) -> dict[str, Any]:
    """Return XIR's attributes for `windows`. It lists sizes as [width, height]."""
    vertical, horizontal = windows
    return {
        "kernel": [horizontal.kernel, vertical.kernel],
        "stride": [horizontal.stride, vertical.stride],
        "pad": [*horizontal.padding, *vertical.padding],
        "pad_mode": "CEIL" if ceil_mode else "FLOOR",
    }


def _lower_convolution(out: Tensor, x: Value, weight: Any, bias: Any, *settings: Any) -> Value:
    x, (stride, padding, dilation, is_transposed, output_padding, groups) = _to_image(x), settings
    require_supported(isinstance(weight, Parameter), "with computed weights")
    data, is_depthwise = weight.data.cpu(), 1 < groups == x.shape[1]
    if is_transposed:
        if any(output_padding):  # XIR has no such attribute
            data, dilation = dilate_kernel(data, dilation, output_padding), [1, 1]
        data = swap_channel_axes(data.flip(2, 3), groups)
    stored = data.unflatten(0, (groups, -1))[:, :, 0].permute(1, 2, 3, 0) if is_depthwise else data.permute(NHWC)
    kind = "transposed-" * is_transposed + "depthwise-" * is_depthwise + "conv2d"
    arguments = {"input": x, "weights": x.builder.emit_constant(stored, weight.scale), "bias": _emit_parameter(x, bias)}
    attributes = _get_window_attributes(build_windows(2, data.shape[2:], stride, padding))
    attributes |= {"dilation": list(dilation)[::-1], "group": groups, "bias_term": bias is not None}
    return x.builder.emit(kind, x, out.shape, arguments, **attributes, in_dim=x.shape[1], out_dim=out.shape[1])


def _lower_same_convolution(out: Tensor, x: Value, weight: Parameter, bias: Any, *settings: Any) -> Value:
    require_supported(set(settings[2]) == {1} and x.shape[2:] == out.shape[2:], 'with padding="same", in float')
    parameters = [x.builder.emit_constant(y.data) for y in (weight, bias) if y is not None]
    return x.builder.emit_custom("_convolution_mode", [x, *parameters], out.shape)


def _lower_linear(out: Tensor, x: Value, weight: Any, bias: Any = None) -> Value:
    matrix = _emit_parameter(x, weight)
    arguments = {"input": [x.to_layout(), matrix], "bias": _emit_parameter(x, bias)}
    return x.builder.emit("matmul", None, out.shape, arguments, transpose_a=False, transpose_b=True)


def _lower_matmul(out: Tensor, *operands: Any) -> Value:
    builder = next(x.builder for x in operands if isinstance(x, Value))
    inputs = [x.to_layout() if isinstance(x, Value) else builder.emit_constant(*x) for x in operands]
    require_supported(min(x.ndim for x in inputs) > 1)
    arguments = {"input": inputs, "bias": None}
    return builder.emit("matmul", None, out.shape, arguments, transpose_a=False, transpose_b=False)


def _emit_pool(kind: str, out: Tensor, x: Value, windows: list[Window], ceil_mode: bool, **attributes: Any) -> Value:
    x = _to_image(x)
    ceil_sizes = [y.count_outputs(n) + (y.count_unread(n) > 0) for y, n in zip(windows, x.shape[2:], strict=True)]
    # torch drops a last window that starts in the padding, but XIR's CEIL mode does not.
    is_dropped = [ceil_mode and size > expected for size, expected in zip(ceil_sizes, out.shape[2:], strict=True)]
    require_supported(all(is_dropped) or not any(is_dropped), "with a ceil_mode that drops a window on one axis only")
    attributes = {"global": False} | _get_window_attributes(windows, ceil_mode and not any(is_dropped)) | attributes
    return x.apply_op(kind, out.shape, **attributes)


def _lower_max_pool(out: Tensor, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
    require_supported(set(dilation) == {1}, "with dilation")
    return _emit_pool("maxpool2d", out, x, build_windows(2, kernel, stride, padding), ceil)


def _lower_avg_pool(out: Tensor, x: Value, kernel: Any, stride: Any, padding: Any, *settings: Any) -> Value:
    windows, (ceil_mode, count_include_pad, *divisor) = build_windows(2, kernel, stride, padding), settings
    require_supported(not any(divisor), "with divisor_override")
    exceeds_padding = ceil_mode and any(map(Window.count_unread, windows, x.shape[-2:]))
    attributes = {"count_include_pad": count_include_pad, "count_include_invalid": not exceeds_padding}
    return _emit_pool("avgpool2d", out, x, windows, ceil_mode, **attributes)


def _lower_adaptive_avg_pool(out: Tensor, x: Value, size: Any) -> Value:
    kernel, remainders = zip(*map(divmod, x.shape[-2:], out.shape[-2:]), strict=True)
    require_supported(not any(remainders), "with uneven windows")
    mean = _lower_avg_pool(out, x, kernel, kernel, 0, False, True)
    mean.tensor.attributes["global"] = out.shape[-2:] == (1, 1)
    return mean


def _emit_correction(out: Tensor, mean: Value, kernel: Sequence[int], fixed_entries: bool = True) -> Value:
    """Scale `mean` to the DPU's result, which is the sum times an approximate reciprocal of the area of `kernel`."""
    multiplier, shift = dpu_arithmetic.approximate_reciprocal(kernel, fixed_entries=fixed_entries)
    return lower_binary("mul", out, mean, math.prod(kernel) * multiplier / 2**shift)


def _lower_dpu_avg_pool(out: Tensor, x: Value, scale: float, kernel: Any, *settings: Any) -> Value:
    return _emit_correction(out, _lower_avg_pool(out, x, kernel, *settings), kernel)


def _lower_dpu_adaptive_avg_pool(out: Tensor, x: Value, scale: float, size: Any) -> Value:
    mean = _lower_adaptive_avg_pool(out, x, size)
    return _emit_correction(out, mean, mean.tensor.attributes["kernel"])


def _lower_reduction(kind: str, out: Tensor, x: Value, dims: Any, keepdim: bool = False) -> Value:
    x, dims = x.to_native_layout(), {dim % x.ndim for dim in dims or range(x.ndim)}
    require_supported(out.ndim)
    kept_axes = [axis for axis in range(x.ndim) if keepdim or axis not in dims]
    order = tuple(kept_axes.index(axis) for axis in x.order if axis in kept_axes)
    like = replace(x, order=order, is_feature_map=x.is_feature_map and keepdim)
    return like.apply_op(kind, out.shape, axis=sorted(map(x.get_stored_axis, dims)), keep_dims=keepdim)


def _lower_dpu_mean(out: Tensor, x: Value, scale: float, dims: Any, keepdim: bool) -> Value:
    mean, kernel = _lower_reduction("reduction_mean", out, x, dims, keepdim), [x.shape[dim] for dim in dims]
    return mean if math.prod(kernel).bit_count() == 1 else _emit_correction(out, mean, kernel, fixed_entries=False)


def _lower_mean(out: Tensor, x: Value, dims: Any, keepdim: bool = False) -> Value:
    if _is_spatial(x, dims):  # Vitis AI emits a float mean as a custom operation, which cannot name other axes
        return x.builder.emit_custom("mean", [x], out.shape)
    return _lower_reduction("reduction_mean", out, x, dims, keepdim)


def _lower_amax(out: Tensor, x: Value, dims: Any, keepdim: bool = False) -> Value:
    if keepdim and _is_spatial(x, dims):
        return _emit_pool("maxpool2d", out, x, build_windows(2, x.shape[2:], None), False, **{"global": True})
    return _lower_reduction("reduction_max", out, x, dims, keepdim)


def _is_spatial(x: Value, dims: Any) -> bool:
    return x.ndim == 4 and sorted(dim % 4 for dim in dims or ()) == [2, 3]


def _lower_resize(mode: str, out: Tensor, x: Value, size: Any, *settings: Any) -> Value:
    x, align_corners, factors = _to_image(x), mode == "BILINEAR" and settings[0], settings[-1]
    require_supported(all(factor % 1 == 0 for factor in factors or ()), "with a fractional scale_factor")
    # At other ratios, float rounding would select between two nearest neighbours.
    is_multiple = all(new % old == 0 for old, new in zip(x.shape[2:], out.shape[2:], strict=True))
    require_supported(is_multiple or mode == "BILINEAR", "with a size that is not a multiple of the input's")
    attributes = {"align_corners": align_corners, "half_pixel_centers": mode == "BILINEAR" and not align_corners}
    attributes |= {"scale": [float(factor) for factor in factors[::-1]]} if factors else {}
    arguments = {"input": x, "size": size and x.builder.emit_sizes(size)}
    return x.builder.emit("resize", x, out.shape, arguments, mode=mode, **attributes)


def _lower_pixel_shuffle(upscale: bool, out: Tensor, x: Value, factor: int) -> Value:
    return _to_image(x).apply_op("pixel-shuffle", out.shape, scale=factor, upscale=upscale)


LAYERS: dict[Any, Any] = {
    "convolution": _lower_convolution,
    "linear": _lower_linear,
    "matmul bmm mm": _lower_matmul,
    "max_pool2d": _lower_max_pool,
    "avg_pool2d": _lower_avg_pool,
    "adaptive_avg_pool2d": _lower_adaptive_avg_pool,
    "mean": _lower_mean,
    "amax": _lower_amax,
    "sum": partial(_lower_reduction, "reduction_sum"),
    "upsample_nearest2d": partial(_lower_resize, "NEAREST"),
    "upsample_bilinear2d": partial(_lower_resize, "BILINEAR"),
    "pixel_shuffle": partial(_lower_pixel_shuffle, True),
    "pixel_unshuffle": partial(_lower_pixel_shuffle, False),
    dpu_arithmetic.dpu_avg_pool: _lower_dpu_avg_pool,
    dpu_arithmetic.dpu_adaptive_avg_pool: _lower_dpu_adaptive_avg_pool,
    dpu_arithmetic.dpu_mean: _lower_dpu_mean,
    dpu_arithmetic.same_convolution: _lower_same_convolution,
}
