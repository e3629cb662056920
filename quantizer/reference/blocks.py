"""Tensors with a scale for each row or block: dynamically quantized activations, block-wise weights and embeddings."""

from dataclasses import dataclass

import numpy as np

from quantizer.graph.ops import MIN_ROW_MAGNITUDE
from quantizer.reference.fixed_point import GUARD_BITS, FixedPoint, drop_low_bits
from quantizer.reference.windows import multiply_grouped

_MAX_INPUT_BITS = 24  # of an input that is not quantized: as many as a float32 holds


@dataclass(frozen=True)
class Blocks:
    """A real tensor in which each `block_size` consecutive integers along the last axis share a scale."""

    int_data: np.ndarray  # int64, without the zero points
    scale: np.ndarray  # [..., blocks]. The last block may be shorter
    block_size: int

    @classmethod
    def from_fixed_point(cls, x: FixedPoint) -> "Blocks":
        """Return `x`, whose scale is a number or a vector along its first axis, with each row as one block."""
        scale = np.broadcast_to(np.expand_dims(x.scale, -1), (*x.int_data.shape[:-1], 1))
        return cls(x.int_data, scale, x.int_data.shape[-1])


def expand_blocks(per_block: np.ndarray, block_size: int, column_count: int) -> np.ndarray:
    """Repeat each block's value for its columns."""
    return per_block.repeat(block_size, -1)[..., :column_count]


def quantize_rows(x: FixedPoint, symmetric: bool, block_size: int | None) -> Blocks:
    """Round `x` to 8 bits, with a scale for each row or for each `block_size` values of a row."""
    x, column_count = x.unify_scale(), x.int_data.shape[-1]
    starts = np.arange(0, column_count, block_size := block_size or column_count)
    low = np.minimum.reduceat(x.int_data, starts, -1).clip(max=0) * x.scale
    high = np.maximum.reduceat(x.int_data, starts, -1).clip(min=0) * x.scale
    magnitude, level_count = (np.maximum(high, -low), 127) if symmetric else (high - low, 255)
    scale = magnitude.clip(min=MIN_ROW_MAGNITUDE) / level_count
    int_data = x.rescale(expand_blocks(scale, block_size, column_count))
    # With a zero point, both ends of the range may round outwards.
    return Blocks(np.minimum(int_data, int_data.min(-1, keepdims=True, initial=0) + 255), scale, block_size)


def multiply_blocks(x: Blocks | FixedPoint, weight: Blocks | FixedPoint, bias: FixedPoint | None) -> FixedPoint:
    """Compute a linear layer. Each block's sum is exact, and is then rescaled to a scale that the blocks share."""
    if isinstance(x, FixedPoint):
        int_data, dropped = drop_low_bits((x := x.unify_scale()).int_data, _MAX_INPUT_BITS)
        x = Blocks.from_fixed_point(FixedPoint(int_data, x.scale * 2.0**dropped))
    weight = Blocks.from_fixed_point(weight) if isinstance(weight, FixedPoint) else weight
    *outer, column_count = x.int_data.shape
    rows, row_scales = x.int_data.reshape(-1, column_count), x.scale.reshape(-1, x.scale.shape[-1])
    shared_scale = np.outer(row_scales.max(1), weight.scale.max(1)) / 2**GUARD_BITS
    starts = sorted({*range(0, column_count, x.block_size), *range(0, column_count, weight.block_size)})
    total = np.zeros(shared_scale.shape, np.int64)
    for start, end in zip(starts, [*starts[1:], column_count], strict=True):
        sums = multiply_grouped(rows[None, :, start:end], weight.int_data[None, :, start:end])[0].T
        scale = np.outer(row_scales[:, start // x.block_size], weight.scale[:, start // weight.block_size])
        total += FixedPoint(sums, scale).rescale(shared_scale)
    product = FixedPoint(total.reshape(*outer, -1), shared_scale.reshape(*outer, -1))
    return product.unify_scale() if bias is None else product + bias


def look_up_rows(table: Blocks | FixedPoint, indices: FixedPoint, *training_options: object) -> FixedPoint:
    """Compute an embedding. `table` is a `FixedPoint` if it was left in float."""
    table, rows = Blocks.from_fixed_point(table) if isinstance(table, FixedPoint) else table, indices.rescale(1.0)
    if rows.min() < 0:
        raise IndexError(f"index {rows.min()} is negative")
    scale = expand_blocks(table.scale[rows], table.block_size, table.int_data.shape[1])
    return FixedPoint(table.int_data[rows], scale)
