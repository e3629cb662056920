"""Choose the scales of weight matrices, which are [groups, outputs, columns]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizer.core.qtensor import dequantize_blocks
from quantizer.core.spec import TensorSpec, compute_pair_sums

_BLOCK_ELEMENTS = 2**20  # weights that are rounded at once
_POSITION_COUNT = 4  # candidate fix positions, starting at the one that covers all weights
_CLIP_RATIOS = (1, 0.4, 9)  # of a low-bit range: the first, the last, and their number


@dataclass(frozen=True)
class RoundedMatrix:
    """A solver's result, on the device of its weights."""

    int_data: Tensor  # [groups, outputs, columns]
    scale: Tensor  # [groups, outputs, blocks], with one block if there is no `block_size`; or else [1, 1, 1]
    zero_point: Tensor | None = None  # int8, for each block
    block_size: int | None = None

    def dequantize(self) -> Tensor:
        if self.block_size:
            return dequantize_blocks(self.int_data, self.scale, self.zero_point, self.block_size)
        return self.int_data.to(self.scale.dtype, copy=True).mul_(self.scale)

    def multiply_vectors(self, vectors: Tensor) -> Tensor:
        """Return the product with one of `vectors` [groups, columns] for each group: [groups, outputs]."""
        if self.block_size:
            return (self.dequantize() @ vectors[..., None])[..., 0]
        return (self.int_data.float() @ vectors[..., None])[..., 0] * self.scale[..., 0]


def concatenate_matrices(matrices: Sequence[RoundedMatrix], dim: int) -> RoundedMatrix:
    """Join the outputs (`dim` 1) of `matrices`, or the columns (`dim` 2) of ones with whole blocks."""
    scale = torch.cat([x.scale.expand(*x.int_data.shape[:2], -1) for x in matrices], dim)
    zero_points = [x.zero_point for x in matrices if x.zero_point is not None]
    int_data = torch.cat([x.int_data.to(torch.int8) for x in matrices], dim)
    return RoundedMatrix(int_data, scale, torch.cat(zero_points, dim) if zero_points else None, matrices[0].block_size)


def compute_covering_scale(matrix: Tensor, spec: TensorSpec) -> Tensor:
    """Return the smallest scale that clips nothing: [groups, outputs, 1], or [1, 1, 1] for a per-tensor `spec`."""
    scale = torch.maximum(matrix.amax(2, keepdim=True) / spec.quant_max, matrix.amin(2, keepdim=True) / spec.quant_min)
    if spec.max_pair_sum and matrix.shape[2] > 1:
        max_sums = [compute_pair_sums(block).abs_().amax(2, keepdim=True) for block in split_outputs(matrix)]
        scale = torch.maximum(scale, torch.cat(max_sums, 1) / spec.max_pair_sum)
    if not spec.per_channel:
        return scale.clamp_min(spec.min_scale).amax().view(1, 1, 1)  # type: ignore[arg-type]
    return torch.where(scale > 0, scale, scale.amax()).clamp_min(spec.min_scale)  # type: ignore[arg-type]


def enforce_pair_limit(int_data: Tensor, spec: TensorSpec) -> Tensor:
    """Reduce, in place, each pair of adjacent integers whose sum exceeds `spec.max_pair_sum` after rounding."""
    if not spec.max_pair_sum:
        return int_data
    for block in split_outputs(int_data):
        sums = compute_pair_sums(block.short())
        excess = sums.sub_(sums.clamp(-spec.max_pair_sum, spec.max_pair_sum))
        half = excess.div(2, rounding_mode="trunc")
        block[..., :-1:2] -= half
        block[..., 1::2] -= excess - half
    return int_data


def split_outputs(matrix: Tensor) -> tuple[Tensor, ...]:
    """Return views of a few outputs each, so that their temporaries stay in a CPU's cache."""
    size = max(1, _BLOCK_ELEMENTS // (len(matrix) * matrix.shape[2])) if matrix.is_cpu else matrix.shape[1]
    return matrix.split(size, 1)


def search_scale(matrix: Tensor, spec: TensorSpec, columns: Tensor, outputs: Tensor) -> Tensor:
    """Return the scale with the least error. `columns` and `outputs`, each [groups, n], weight the errors."""
    covering = compute_covering_scale(matrix, spec)
    if spec.power_of_two:
        start, (low, high) = math.floor(-math.log2(covering.item())), spec.position_range
        positions = {min(max(start + offset, low), high) for offset in range(_POSITION_COUNT)}
        candidates = covering.new_tensor([2.0**-position for position in sorted(positions)]).view(-1, 1, 1, 1)
    else:
        ratios = torch.linspace(*_CLIP_RATIOS) if spec.is_low_bit else torch.ones(1)
        candidates = (ratios.to(covering).view(-1, 1, 1, 1) * covering).clamp_min(spec.min_scale)  # type: ignore[arg-type]
    if len(candidates) == 1:
        return candidates[0]
    errors = matrix.new_empty(len(candidates), *matrix.shape[:2], 1)
    start = 0
    for block in split_outputs(matrix):
        rows = slice(start, start := start + block.shape[1])
        for index, scale in enumerate(candidates.expand_as(errors)[:, :, rows]):
            errors[index, :, rows] = spec.quantize(block, scale).mul_(scale).sub_(block).square_() @ columns[..., None]
    if not spec.per_channel:
        errors = (errors * outputs[..., None]).sum((1, 2), keepdim=True)
    return candidates.gather(0, errors.argmin(0, keepdim=True))[0]
