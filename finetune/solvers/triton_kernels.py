"""Triton kernels for GPTQ's loops over columns. `kernel_launch.py` imports this module only for tensors on a GPU.

Each program holds a tile [columns, outputs] in registers. The kernels follow the torch paths operation by operation,
so both give the same integers, except where the last bit of a product or a sum moves a value across a boundary.
"""

import triton
import triton.language as tl

# The interpreter runs the programs one after another, each with NumPy, so it needs few and large ones.
OUTPUT_TILE = 2048 if triton.knobs.runtime.interpret else 16
_ROUNDING_OFFSET = tl.constexpr(1.5 * 2**23)  # a float32 near it has no fractional bits
# Triton would compile a variant for each combination of sizes and addresses that are 1 or multiples of 16.
_UNSPECIALIZED = ["adjusted", "exact", "factor", "column_count", "output_count", "row_stride", "column_stride"]
_UNSPECIALIZED += ["quant_min", "quant_max"]


@triton.jit
def _quantize(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Clamp, and round half to even. The interpreter lacks libdevice's `rint`."""
    return (tl.minimum(tl.maximum(values, low), high) + _ROUNDING_OFFSET) - _ROUNDING_OFFSET


@triton.jit
def _propagate_errors(
    values: tl.tensor,
    exact: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    columns: tl.tensor,
    column_count: tl.tensor,
    factor_row: tl.tensor,
    row_stride: tl.tensor,
    diagonal: tl.tensor,
) -> tl.tensor:
    """Return each column of `values` as it is before its rounding. `factor_row` points to the factor's first row."""
    tile_columns, column = columns[:, None], column_count - 1
    while column > 0:  # with a current NumPy, Triton 3.6 cannot interpret a `range` whose end is an argument
        # This is `_quantize`. In the interpreter, a nested call would double the time of the loop.
        rounded = (tl.minimum(tl.maximum(values, low), high) + _ROUNDING_OFFSET) - _ROUNDING_OFFSET
        error = tl.sum(tl.where(tile_columns == column, exact - rounded, 0.0), 0, keep_dims=True)
        feedback = tl.div_rn(tl.load(factor_row + column * row_stride, columns < column, 0.0), diagonal)
        values += feedback[:, None] * error
        column -= 1
    return values


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "group_count", "group_stride"])
def round_columns(
    adjusted: tl.tensor,
    exact: tl.tensor,
    factor: tl.tensor,
    column_count: tl.tensor,
    group_count: tl.tensor,
    output_count: tl.tensor,
    group_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    quant_min: tl.tensor,
    quant_max: tl.tensor,
    COLUMN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
) -> None:
    """`gptq._round_columns`. The strides are those of `factor`; the other tensors are contiguous.

    Outputs are independent, so a program takes its own through all columns. Each tile gathers the errors of the
    earlier tiles just before it is rounded.
    """
    tile_count = tl.cdiv(output_count, OUTPUT_TILE)
    group, columns = (tl.program_id(0) // tile_count).to(tl.int64), tl.arange(0, COLUMN_TILE)
    outputs = (tl.program_id(0) % tile_count * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[None, :]
    stride = group_count.to(tl.int64) * output_count  # from one column to the next
    offsets = columns[:, None] * stride + group * output_count + outputs
    end = column_count
    while end > 0:
        start = tl.maximum(end - COLUMN_TILE, 0)
        is_column = columns < end - start
        mask = is_column[:, None] & (outputs < output_count)
        factor_row = factor + group * group_stride + (start + columns) * column_stride
        diagonal = tl.load(factor_row + (start + columns) * row_stride, is_column, 1.0)
        values = tl.load(adjusted + start * stride + offsets, mask, 0.0)
        weights = tl.load(exact + start * stride + offsets, mask, 0.0)
        earlier = column_count - COLUMN_TILE  # the start of an earlier tile. All of those are full
        while earlier >= end:
            rows = tl.load(factor_row[:, None] + (earlier + columns)[None, :] * row_stride, is_column[:, None], 0.0)
            errors = tl.load(exact + earlier * stride + offsets, outputs < output_count, 0.0)
            values += tl.dot(tl.div_rn(rows, diagonal[:, None]), errors, input_precision="ieee")
            earlier -= COLUMN_TILE
        first_row = factor_row + start * row_stride
        values = _propagate_errors(
            values, weights, quant_min, quant_max, columns, end - start, first_row, row_stride, diagonal
        )
        rounded = _quantize(values, quant_min, quant_max)
        tl.store(adjusted + start * stride + offsets, rounded, mask)
        tl.store(exact + start * stride + offsets, weights - rounded, mask)
        tl.debug_barrier()  # other threads of this program read those errors
        end = start


@triton.jit
def _round_to_half_precision(scale: tl.tensor) -> tl.tensor:
    """Round to float16, then to bfloat16. The interpreter's own conversion to bfloat16 truncates."""
    bits = scale.to(tl.float16).to(tl.float32).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "int_data", "scales", "zero_points", "ratio_count"])
def round_block(
    adjusted: tl.tensor,
    exact: tl.tensor,
    factor: tl.tensor,
    ratios: tl.tensor,
    int_data: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    column_count: tl.tensor,
    output_count: tl.tensor,
    ratio_count: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    quant_min: tl.tensor,
    quant_max: tl.tensor,
    min_scale: tl.tensor,
    IS_SYMMETRIC: tl.constexpr,
    HAS_HALF_SCALES: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
) -> None:
    """`blocks._round_block`. The strides are those of `factor`; the other tensors are contiguous."""
    columns, outputs = tl.arange(0, COLUMN_TILE), tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    offsets = columns[:, None].to(tl.int64) * output_count + outputs[None, :]
    mask = (columns < column_count)[:, None] & (outputs < output_count)[None, :]
    factor_row = factor + columns * column_stride
    diagonal = tl.load(factor_row + columns * row_stride, columns < column_count, 1.0)
    block, weights = tl.load(adjusted + offsets, mask, 0.0), tl.load(exact + offsets, mask, 0.0)
    low, high = tl.minimum(tl.min(block, 0), 0.0), tl.maximum(tl.max(block, 0), 0.0)
    if IS_SYMMETRIC:
        covering = tl.maximum(tl.div_rn(high, quant_max), tl.div_rn(low, quant_min))
    else:
        covering = tl.div_rn(high - low, quant_max - quant_min)
    best_loss, best_scale, best_zero_point = tl.zeros_like(low), tl.zeros_like(low), tl.zeros_like(low)
    best_centered = tl.zeros_like(block)
    candidate = 0
    while candidate < ratio_count:
        scale = tl.maximum(tl.load(ratios + candidate) * covering, min_scale)
        if HAS_HALF_SCALES:
            scale = _round_to_half_precision(scale)
        zero_point = tl.zeros_like(scale)
        if not IS_SYMMETRIC:
            zero_point = _quantize((quant_max + quant_min - tl.div_rn(high + low, scale)) * 0.5, quant_min, quant_max)
        first, last = (quant_min - zero_point)[None, :], (quant_max - zero_point)[None, :]
        values, scaled = tl.div_rn(block, scale[None, :]), tl.div_rn(weights, scale[None, :])
        values = _propagate_errors(values, scaled, first, last, columns, column_count, factor_row, row_stride, diagonal)
        centered = _quantize(values, first, last)
        residual = (values - centered) * diagonal[:, None]
        loss = tl.sum(residual * residual, 0) * (scale * scale)
        is_best = (loss < best_loss) | (candidate == 0)
        best_loss, best_scale = tl.where(is_best, loss, best_loss), tl.where(is_best, scale, best_scale)
        best_zero_point = tl.where(is_best, zero_point, best_zero_point)
        best_centered = tl.where(is_best[None, :], centered, best_centered)
        candidate += 1
    tl.store(int_data + offsets, (best_centered + best_zero_point[None, :]).to(tl.int8), mask)
    tl.store(exact + offsets, weights - best_centered * best_scale[None, :], mask)
    tl.store(scales + outputs, best_scale, outputs < output_count)
    tl.store(zero_points + outputs, best_zero_point, outputs < output_count)
