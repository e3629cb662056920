"""Emits broadcasting operators on tensors of rank 4 or less, which is the limit of Micro's CMSIS-NN kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from quantizer.formats.tflite.builder import MAX_KERNEL_RANK, Value, emit
from quantizer.formats.tflite.data_movement import emit_tile
from quantizer.lowering.layout import CHANNELS_LAST, Shape


def align_layouts(values: Sequence[Value]) -> tuple[list[Value], Value]:
    """Return `values` in one layout, and a template with the stored shape to which they broadcast."""
    shape = torch.broadcast_shapes(*(x.shape for x in values))
    values = [x.expand_rank(len(shape)) for x in values]
    like = max(values, key=lambda x: (x.tensor.data is None, math.prod(x.shape), x.order == CHANNELS_LAST.get(x.ndim)))
    template = replace(like, tensor=replace(like.tensor, shape=tuple(like.to_stored_order(shape))))
    return [x.to_layout(like.order) for x in values], template


def emit_broadcasting(kind: str, operands: Sequence[Value], like: Value, **options: Any) -> Value:
    """Emit an elementwise operator or a BATCH_MATMUL as `emit` does, merging axes above `MAX_KERNEL_RANK`.

    The stored shapes of `operands` broadcast to that of `like`, except along the two matrix axes of a BATCH_MATMUL.
    """
    shape = like.tensor.shape
    if len(shape) <= MAX_KERNEL_RANK:
        return emit(kind, operands, like, **options)
    operands = [x.reshape_stored((1,) * (len(shape) - x.ndim) + x.tensor.shape) for x in operands]
    while len(shape) > MAX_KERNEL_RANK:
        candidates = range(len(shape) - (3 if kind == "BATCH_MATMUL" else 1))
        axis = min(candidates, key=lambda axis: sum(_count_tiled_elements(x.shape, axis, shape) for x in operands))
        operands, shape = [_merge_operand_axes(x, axis, shape) for x in operands], _merge_axes(shape, axis)
    return emit(kind, operands, like, shape, **options).reshape_stored(like.tensor.shape, like.order)


def _merge_axes(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def _count_tiled_elements(shape: Shape, axis: int, result_shape: Shape) -> int:
    """Return an operand's size after the tiling that merging `axis` and `axis + 1` requires, or 0 if it needs none."""
    sizes, result_sizes = shape[axis : axis + 2], result_shape[axis : axis + 2]
    return 0 if sizes in ((1, 1), result_sizes) else math.prod(shape) // math.prod(sizes) * math.prod(result_sizes)


def _merge_operand_axes(x: Value, axis: int, result_shape: Shape) -> Value:
    """Merge `axis` and `axis + 1` of `x`. If it broadcasts along only one of the two, tile it along that one first."""
    leading, trailing = x.shape[:axis], x.shape[axis + 2 :]
    if not _count_tiled_elements(x.shape, axis, result_shape):
        return x.reshape_stored(_merge_axes(x.shape, axis))
    x = x.reshape_stored((math.prod(leading), *x.shape[axis : axis + 2], math.prod(trailing)))
    x = emit_tile(x, (x.shape[0], *result_shape[axis : axis + 2]))
    return x.reshape_stored((*leading, x.shape[1] * x.shape[2], *trailing))
