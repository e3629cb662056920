"""Convolution and pooling on integer arrays, in any number of dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

Sizes = Sequence[int]


def multiply_grouped(rows: ndarray, weights: ndarray) -> ndarray:
    """Multiply [groups, positions, width] by [groups, outputs, width], in the fastest type that holds every sum."""
    max_sum = int(np.abs(rows).max(initial=0)) * int(np.abs(weights).sum(-1).max())
    accumulator: Any = np.float32 if max_sum < 2**24 else np.float64 if max_sum < 2**53 else np.int64
    return (weights.astype(accumulator) @ rows.astype(accumulator).swapaxes(1, 2)).astype(np.int64)


def convolve(x: ndarray, weight: ndarray, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> ndarray:
    rank, matrix = weight.ndim - 2, weight.reshape(groups, len(weight) // groups, -1)
    windows = _view_windows(_pad_axes(x, [(p, p) for p in padding], 0), weight.shape[2:], stride, dilation)
    sizes = windows.shape[2 : 2 + rank]
    result = np.empty((len(x), len(weight), *sizes), np.int64)
    for index, sample in enumerate(windows):
        grouped = np.moveaxis(sample.reshape(groups, -1, *sample.shape[1:]), 1, 1 + rank)
        result[index] = multiply_grouped(grouped.reshape(groups, math.prod(sizes), -1), matrix).reshape(-1, *sizes)
    return result


def convolve_transposed(
    x: ndarray, weight: ndarray, stride: Sizes, padding: Sizes, dilation: Sizes, extra: Sizes, groups: int
) -> ndarray:
    """Convolve the input, dilated with zeros, by the mirrored kernel. `extra` is the output padding."""
    kernel = weight.shape[2:]
    dilated = np.zeros((*x.shape[:2], *((n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True))), x.dtype)
    _apply_strides(dilated, stride)[...] = x
    spans = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    sides = [(span - p, span - p + e) for span, p, e in zip(spans, padding, extra, strict=True)]
    swapped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(-1, len(weight) // groups, *kernel)
    mirrored = np.flip(swapped, tuple(range(2, weight.ndim)))
    return convolve(_pad_axes(dilated, sides, 0), mirrored, [1] * len(kernel), [0] * len(kernel), dilation, groups)


def pad(x: ndarray, amounts: Sizes, mode: str, fill: int) -> ndarray:
    """Pad by `amounts` in torch's order, from the last axis back."""
    sides = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "constant":
        return _pad_axes(x, sides, fill)
    numpy_mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return np.pad(x, [(0, 0)] * (x.ndim - len(sides)) + sides, numpy_mode)  # type: ignore[call-overload]


def max_pool(x: ndarray, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> ndarray:
    sides = _compute_pool_padding(x, kernel, stride, padding, dilation, ceil_mode)
    windows = _view_windows(_pad_axes(x, sides, x.min(initial=0)), kernel, stride, dilation)
    return windows.max(tuple(range(x.ndim, windows.ndim)))


def sum_pool(
    x: ndarray, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, count_include_pad: bool
) -> tuple[ndarray, ndarray]:
    """Return the sum of each window, and the divisor of its average."""
    dense = [1] * len(kernel)
    sides = _compute_pool_padding(x, kernel, stride, padding, dense, ceil_mode)
    counted = _pad_axes(np.ones(x.shape[-len(kernel) :], np.int64), [(p, p) for p in padding], int(count_include_pad))
    counted = _pad_axes(counted, [(0, after - before) for before, after in sides], 0)
    axes = tuple(range(-len(kernel), 0))
    sums, counts = (_view_windows(y, kernel, stride, dense).sum(axes) for y in (_pad_axes(x, sides, 0), counted))
    return sums, counts


def adaptive_sum_pool(x: ndarray, sizes: Sizes) -> tuple[ndarray, ndarray]:
    """Return the same as `sum_pool`, with torch's windows for an output of `sizes`."""
    counts = np.ones((), np.int64)
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[axis]
        spans = [range(index * length // size, -(-(index + 1) * length // size)) for index in range(size)]
        x = np.stack([x.take(span, axis).sum(axis) for span in spans], axis)
        counts = np.multiply.outer(counts, [len(span) for span in spans])
    return x, counts


def _compute_pool_padding(
    x: ndarray, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[tuple[int, int]]:
    """Return the padding before and after each axis. With `ceil_mode`, the last window may overhang."""
    sides = []
    for size, k, s, p, d in zip(x.shape[-len(kernel) :], kernel, stride, padding, dilation, strict=True):
        slack = size + 2 * p - d * (k - 1) - 1
        overhang = -slack % s if ceil_mode else 0
        sides.append((p, p + overhang * (slack + overhang < size + p)))
    return sides


def _pad_axes(x: ndarray, sides: Sequence[tuple[int, int]], fill: int) -> ndarray:
    """Pad the last axes. A negative amount crops."""
    amounts = [(0, 0)] * (x.ndim - len(sides)) + [(max(a, 0), max(b, 0)) for a, b in sides]
    padded = np.pad(x, amounts, constant_values=fill)
    return padded[..., *(slice(max(-a, 0), min(b, 0) or None) for a, b in sides)]


def _view_windows(x: ndarray, kernel: Sizes, stride: Sizes, dilation: Sizes) -> ndarray:
    """Return a view of the windows, as [..., positions, kernel elements]."""
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    view = sliding_window_view(x, spans, tuple(range(-len(kernel), 0)))  # type: ignore[call-overload]
    return _apply_strides(view, [*stride, *dilation])


def _apply_strides(x: ndarray, strides: Sizes) -> ndarray:
    return x[..., *(slice(None, None, step) for step in strides)]  # type: ignore[arg-type]
