"""ONNX translations for pools. `ceil_mode` is written as padding, since runtimes and torch disagree on it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from quantizer.formats.onnx.any_type_ops import write_arange
from quantizer.formats.onnx.writer import Value, Writer, write_size
from quantizer.graph.ops import ADAPTIVE_MAX_POOLS, ADAPTIVE_POOLS, AVG_POOLS, MAX_POOLS, Op
from quantizer.lowering.geometry import Window, build_windows, expand_setting
from quantizer.lowering.unsupported import require_supported


def _get_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    kernel, stride, before, after, _ = map(list, zip(*windows, strict=True))
    return {"kernel_shape": kernel, "strides": stride, "pads": before + after}


def _write_max_pool(rank: int, w: Writer, x: Value, *settings: Any) -> Value:
    windows = build_windows(rank, *settings)
    attributes = _get_attributes(windows)
    if any(max(window.padding) >= window.kernel for window in windows):  # MaxPool rejects such padding
        pads, attributes["pads"] = attributes["pads"], [0] * 2 * rank
        x = w.add_op("Pad", x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]], torch.finfo(torch.float32).min)
    return w.add_op("MaxPool", x, **attributes, dilations=[window.dilation for window in windows])


def _write_avg_pool(
    rank: int, w: Writer, x: Value, kernel: Any, stride: Any, padding: Any,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor: int | None = None,
) -> Value:  # fmt: skip
    attributes = _get_attributes(build_windows(rank, kernel, stride, padding, 1, ceil_mode))
    before, after = attributes["pads"][:rank], attributes["pads"][rank:]
    counts_padding = divisor is not None or (count_include_pad and any(before))
    mean = w.add_op("AveragePool", x, **attributes, count_include_pad=int(counts_padding))
    if divisor is not None:
        return mean * (math.prod(attributes["kernel_shape"]) / divisor)
    if not counts_padding or before == after:
        return mean
    # `padding` counts, but what `ceil_mode` adds does not: divide by the fraction of each window that counts.
    padded_sizes = [write_size(w, x, 2 + dim) + 2 * pad for dim, pad in enumerate(before)]
    ones = w.add_op("Expand", w.add_literal(1.0), [1, 1, *padded_sizes])
    attributes["pads"] = [0] * rank + [end - pad for pad, end in zip(before, after, strict=True)]
    return mean / w.add_op("AveragePool", ones, **attributes, count_include_pad=1)


def _find_uniform_kernel(w: Writer, x: Value, output_sizes: Sequence[Any]) -> list[int] | None:
    """Return the kernel size of an adaptive pool whose windows are constant, equal and disjoint, or else None."""
    if not w.has_fixed_sizes or not all(isinstance(size, int) for size in output_sizes):
        return None
    kernel, remainders = zip(*map(divmod, x.shape[2:], output_sizes), strict=True)
    return None if any(remainders) else list(kernel)


def _write_adaptive_avg_pool(rank: int, w: Writer, x: Value, size: Any) -> Value:
    sizes = expand_setting(size, rank)
    if all(isinstance(n, int) and n == 1 for n in sizes):
        return w.add_op("GlobalAveragePool", x)
    if kernel := _find_uniform_kernel(w, x, sizes):
        return _write_avg_pool(rank, w, x, kernel, kernel, 0)
    for dim, output_count in enumerate(sizes, 2):
        x = (x.transpose(dim, -1) @ _write_averaging_matrix(w, write_size(w, x, dim), output_count)).transpose(dim, -1)
    return x


def _write_averaging_matrix(w: Writer, input_count: Value, output_count: Value | int) -> Value:
    """Write the [inputs, outputs] matrix in which output j averages each input i whose interval overlaps its own."""
    i, j = write_arange(w, input_count).unsqueeze(1), write_arange(w, output_count)
    overlaps = ((i + 1) * output_count).gt(j * input_count).logical_and((i * output_count).lt((j + 1) * input_count))
    weights = overlaps.to(torch.float32)
    return weights / w.add_op("ReduceSum", weights, [0], keepdims=1)


def _write_adaptive_max_values(rank: int, w: Writer, x: Value, size: Any) -> Value:
    sizes = expand_setting(size, rank)
    if kernel := _find_uniform_kernel(w, x, sizes):
        return _write_max_pool(rank, w, x, kernel, kernel)
    for dim, output_count in enumerate(sizes, 2):
        windows = w.add_op("Gather", x, _write_window_indices(w, write_size(w, x, dim), output_count), axis=dim)
        x = w.add_op("ReduceMax", windows, [dim + 1], keepdims=0)
    return x


def _write_window_indices(w: Writer, input_count: Value, output_count: Value | int) -> Value:
    """Write the input indices of each output as [outputs, window]. A shorter window repeats its last index."""
    divisor, index = w.pack_sizes([output_count]), write_arange(w, output_count).unsqueeze(1)
    first = w.add_op("Div", w.add_op("Mul", index, input_count), divisor)
    last = w.add_op("Div", w.add_op("Mul", index + 1, input_count) - 1, divisor)
    offsets = write_arange(w, w.add_op("Div", input_count, divisor) + 2)
    return w.add_op("Min", w.add_op("Add", first, offsets), last)


def write_adaptive_max_pool(w: Writer, op: Op, x: Value, size: Any) -> Value:
    """Write the values, but not the indices, of one of `ADAPTIVE_MAX_POOLS`."""
    require_supported(x.dtype is torch.float32)
    return _write_pool(_write_adaptive_max_values, ADAPTIVE_MAX_POOLS.index(op) + 1, w, x, size)


def _write_pool(write_batched: Any, rank: int, w: Writer, x: Value, *settings: Any) -> Value:
    """Call `write_batched`, also for an input without a batch dimension, which torch allows."""
    if x.ndim == rank + 2:
        return write_batched(rank, w, x, *settings)
    batched = w.add_op("Unsqueeze", x, [0]).with_type(x.dtype, (1, *x.example_shape))
    return w.add_op("Squeeze", write_batched(rank, w, batched, *settings), [0])


_FAMILIES = ((MAX_POOLS, _write_max_pool), (AVG_POOLS, _write_avg_pool), (ADAPTIVE_POOLS, _write_adaptive_avg_pool))
POOLS = {op: partial(_write_pool, write_batched, op.rank) for family, write_batched in _FAMILIES for op in family}
