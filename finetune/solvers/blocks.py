"""Round weight matrices, which are [1, outputs, columns], with a scale for each block of columns in a row."""

import torch
from torch import Tensor

from quantizer.core.spec import TensorSpec
from quantizer.finetune.solvers.gptq import round_data_free
from quantizer.finetune.solvers.kernel_launch import launch_kernel
from quantizer.finetune.solvers.ridge import Hessian
from quantizer.finetune.solvers.rounding import RoundedMatrix, split_outputs
from quantizer.graph.blocks import split_blocks

# The range of the scales that are tried, by bit width, as multiples of the one that just covers a block. Besides
# weighing clipping against rounding, the search finds scales at which the weights happen to lie near integers.
_SCALE_RANGES = {2: (0.9, 0.55), 3: (1.0, 0.75), 4: (1.03, 0.88), 5: (1.04, 0.94)}
_DEFAULT_SCALE_RANGE = (1.04, 0.99)
_DATA_FREE_SCALE_COUNT = 3
_MIN_HALF_SCALE = 2.0**-24  # the smallest positive float16


def round_scales(scale: Tensor, spec: TensorSpec) -> Tensor:
    """Return the nearest positive scales that the runtime represents exactly."""
    if not spec.half_precision_scales:
        return scale.clamp_min(spec.min_scale)  # type: ignore[arg-type]
    return scale.clamp_min(_MIN_HALF_SCALE).half().bfloat16().float()


def _list_ratios(spec: TensorSpec, count: int, device: torch.device) -> Tensor:
    return torch.linspace(*_SCALE_RANGES.get(spec.bits, _DEFAULT_SCALE_RANGE), count, device=device)


def _list_candidates(blocks: Tensor, dim: int, spec: TensorSpec, ratios: Tensor) -> tuple[Tensor, Tensor]:
    """Return a scale and a zero point for each of `ratios`, along a new first dimension. `blocks` lie along `dim`."""
    low, high = blocks.amin(dim, keepdim=True).clamp_max_(0), blocks.amax(dim, keepdim=True).clamp_min_(0)
    covering = (high - low) / (spec.quant_max - spec.quant_min)
    if spec.symmetric:
        covering = torch.maximum(high / spec.quant_max, low / spec.quant_min)
    scales = round_scales(ratios.view(-1, *[1] * blocks.ndim) * covering, spec)
    centers = (spec.quant_max + spec.quant_min - (high + low) / scales) / 2  # both ends are clipped equally
    return scales, centers.round_().clamp_(spec.quant_min, spec.quant_max) * (not spec.symmetric)


def round_without_data(matrix: Tensor, spec: TensorSpec, importance: Tensor, kernel_size: int = 1) -> RoundedMatrix:
    """Round from the weights alone, with or without blocks. `kernel_size` counts a kernel's elements."""
    if not spec.block_size:
        return RoundedMatrix(*round_data_free(matrix, spec, importance, kernel_size))
    chunks = [_round_to_nearest(split_blocks(x, spec.block_size), spec) for x in split_outputs(matrix)]
    int_data, scale, zero_point = (torch.cat(x, 1).flatten(2) for x in zip(*chunks, strict=True))
    return RoundedMatrix(
        int_data[..., : matrix.shape[2]], scale, None if spec.symmetric else zero_point, spec.block_size
    )


def _round_to_nearest(blocks: Tensor, spec: TensorSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Return the integers of `blocks` [1, outputs, blocks, block size], their scales and their zero points."""
    scales, zero_points = _list_candidates(blocks, 3, spec, _list_ratios(spec, _DATA_FREE_SCALE_COUNT, blocks.device))

    def quantize(scale: Tensor, zero_point: Tensor) -> Tensor:
        return torch.addcdiv(zero_point, blocks, scale).round_().clamp_(spec.quant_min, spec.quant_max)

    def compute_error(scale: Tensor, zero_point: Tensor) -> Tensor:
        return quantize(scale, zero_point).sub_(zero_point).mul_(scale).sub_(blocks).norm(dim=3, keepdim=True)

    best = torch.stack(list(map(compute_error, scales, zero_points))).min(0, keepdim=True).indices
    scale, zero_point = scales.gather(0, best)[0], zero_points.gather(0, best)[0]
    return quantize(scale, zero_point).to(torch.int8), scale, zero_point.to(torch.int8)


def round_blocks_with_hessian(matrix: Tensor, hessian: Hessian, spec: TensorSpec, count: int) -> RoundedMatrix:
    """Round with GPTQ, as `run_gptq` does, but one block at a time. `hessian` must keep each block's columns together.

    A block's scale is chosen only once the errors of earlier blocks have been propagated to it. Each row rounds the
    block at `count` scales, and keeps the one with the least error under the Hessian.
    """
    assert spec.block_size
    exact, factor = hessian.sort_columns(matrix)[0].T.contiguous(), hessian.factor[0]  # [columns, outputs]
    adjusted, int_data = exact.clone(), torch.empty_like(exact, dtype=torch.int8)
    block_indices, sizes = (hessian.order[0] // spec.block_size).unique_consecutive(return_counts=True)
    scale, zero_point = exact.new_empty(2, len(sizes), exact.shape[1])
    end, ratios, diagonal = len(exact), _list_ratios(spec, count, exact.device), factor.diagonal()
    for block, size in zip(reversed(block_indices.tolist()), reversed(sizes.tolist()), strict=True):
        columns = slice(start := end - size, end)
        errors, results = exact[columns], (int_data[columns], scale[block], zero_point[block])
        _round_block(adjusted[columns], errors, factor[columns, columns], ratios, results, spec)
        if start:
            adjusted[:start].addmm_((factor[columns, :start] / diagonal[:start]).T, errors)
        end = start
    zero_points = None if spec.symmetric else zero_point.T[None].to(torch.int8)
    return RoundedMatrix(hessian.unsort_columns(int_data.T[None]), scale.T[None], zero_points, spec.block_size)


def _round_block(
    adjusted: Tensor, exact: Tensor, factor: Tensor, ratios: Tensor, results: tuple[Tensor, ...], spec: TensorSpec
) -> None:
    """Overwrite `exact` [columns, outputs] with its errors, and `results` with its integers, scales and zero points."""
    assert spec.block_size
    min_scale = _MIN_HALF_SCALE if spec.half_precision_scales else spec.min_scale
    sizes = (*exact.shape, len(ratios), *factor.stride())
    arguments = (adjusted, exact, factor, ratios, *results, *sizes, float(spec.quant_min), float(spec.quant_max))
    constants = {"IS_SYMMETRIC": spec.symmetric, "HAS_HALF_SCALES": spec.half_precision_scales}
    tile = 1 << (spec.block_size - 1).bit_length()
    if launch_kernel("round_block", 1, exact.shape[1], *arguments, min_scale, **constants, COLUMN_TILE=tile):
        return
    centered, scale, zero_point = _search_block(exact, adjusted, factor, spec, ratios)
    for result, value in zip(results, (centered + zero_point, scale, zero_point), strict=True):
        result.copy_(value)
    exact -= centered * scale


def _search_block(
    exact: Tensor, adjusted: Tensor, factor: Tensor, spec: TensorSpec, ratios: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return one block's integers [columns, outputs] minus their zero point, and each output's scale and zero point."""
    scales, zero_points = (x[:, 0] for x in _list_candidates(adjusted, 0, spec, ratios))
    low, high = spec.quant_min - zero_points, spec.quant_max - zero_points
    values, errors = adjusted[:, None] / scales, exact[:, None] / scales  # [columns, candidates, outputs]
    rounded, feedback = torch.empty_like(values), (factor / factor.diagonal())[..., None, None]
    for index, (value, result, error) in reversed(list(enumerate(zip(values, rounded, errors, strict=True)))):
        error -= torch.round(value, out=result).clamp_(low, high)
        values[:index].addcmul_(feedback[index, :index], error)
    losses = (factor.diagonal().square() @ values.sub_(rounded).square_().flatten(1)).view_as(scales) * scales.square()
    best = losses.min(0, keepdim=True).indices
    return (
        rounded.gather(1, best.expand(len(exact), 1, -1))[:, 0],
        scales.gather(0, best)[0],
        zero_points.gather(0, best)[0],
    )
