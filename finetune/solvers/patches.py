"""Sampled input patches as integers, and the matrix products that the solvers need from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantizer.graph.kernels import compute_grouped_linear, has_int8_kernels, multiply_int8

_CPU_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**19, 2**25  # converted to float at a time, to stay in a CPU's cache
MAX_INT8_TERMS = 2**17 - 1  # of a sum of int8 products, which must fit in 32 bits
_INT8_TILE, _FLOAT_TILE = 768, 96  # rows of a symmetric product that are computed at once
_MIN_SLOW_COLUMNS = 384
_MIN_INT8_COLUMNS = 192  # from which two int8 products are faster than one in float


def _split_digits(floats: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
    """Return each column as `count` int8 digits in base 254, and the scale of the first digit."""
    digit_scale = torch.maximum(floats.amax(0), -floats.amin(0)).clamp_min_(1e-30) / 127
    remainder, digits = floats / digit_scale, []
    for _ in range(count - 1):
        digits.append(remainder.round())
        remainder.sub_(digits[-1]).mul_(254)
    return [digit.to(torch.int8) for digit in (*digits, remainder.round_())], digit_scale


def _sum_columns(int_data: Tensor) -> Tensor:
    return multiply_int8(int_data.new_ones(1, len(int_data)), int_data)[0]


@dataclass
class LayerSamples:
    """Inputs x = (int_data - zero_point) * scale, [groups, rows, columns], and targets, [groups, rows, outputs]."""

    int_data: Tensor
    zero_point: int
    scale: float
    targets: Tensor
    token_weights: Tensor | None = None  # of each held-out row's squared error, if the rows are tokens

    def __len__(self) -> int:
        return self.int_data.shape[1]

    def select(self, rows: slice = slice(None), columns: slice = slice(None)) -> "LayerSamples":
        int_data = self.int_data[:, rows, columns]
        int_data = int_data.contiguous() if rows.step or columns.step else int_data  # the kernels need contiguous rows
        return LayerSamples(int_data, self.zero_point, self.scale, self.targets[:, rows])

    @cached_property
    def input_sum(self) -> Tensor:
        """The sum of x over the rows: [groups, columns]."""
        if self._can_use_int8():
            return (_sum_columns(self.int_data[0]) - len(self) * self.zero_point)[None] * self.scale
        total = self.targets.new_zeros(len(self.int_data), 1, self.int_data.shape[2])
        for groups, _, block in self._iterate_blocks():
            total[groups].baddbmm_(block.new_ones(len(block), 1, block.shape[1]), block)
        return total[:, 0] * self.scale

    def compute_gram(self, center: Tensor) -> Tensor:
        """Return the sum of (x - center)ᵀ(x - center): [groups, columns, columns]."""
        center = center / self.scale
        columns = self.int_data.shape[2]
        if not self._can_use_int8():
            total = center.new_zeros(len(self.int_data), columns, columns)
            step = _FLOAT_TILE if center.is_cpu else columns  # a GPU is faster with one large product
            for groups, _, block in self._iterate_blocks(center):
                for start in range(0, columns, step):  # the lower triangle
                    end = start + step
                    total[groups, start:end, :end].baddbmm_(block[..., start:end].mT, block[..., :end])
            for start in range(step, columns, step):
                total[:, :start, start : start + step] = total[:, start : start + step, :start].mT
            return total.mul_(self.scale**2)
        int_data, shift, n = self.int_data[0], center[0] + self.zero_point, len(self)
        deviation, total = self.input_sum[0] / self.scale - n * center[0], center.new_empty(columns, columns)
        # Centering the raw products is an update of rank 2.
        left, right = torch.stack([shift, deviation], 1), torch.stack([n * shift + deviation, shift])
        for start in range(0, columns, _INT8_TILE):  # the lower triangle, mirrored
            end = start + _INT8_TILE
            tile = multiply_int8(int_data.T[start:end], int_data[:, :end]).float()
            tile.addmm_(left[start:end], right[:, :end], beta=self.scale**2, alpha=-(self.scale**2))
            total[start:end, :end] = tile
            total[:start, start:end] = tile[:, :start].T
        return total[None]

    def compute_outputs(self, matrix: Tensor, bias: Tensor, *, approximate: bool = False) -> Tensor:
        """Return x @ matrixᵀ + bias: [groups, rows, outputs]. `approximate` allows rounding `matrix` to 8 bits."""
        if self._can_use_int8() and self.int_data.shape[2] >= _MIN_INT8_COLUMNS / (1 + approximate):
            (high, *lower), digit_scale = _split_digits(matrix[0].T, 1 if approximate else 2)
            product, rounded = multiply_int8(self.int_data[0], high).float(), high.float()
            for low in lower:
                product.add_(multiply_int8(self.int_data[0], low).float(), alpha=1 / 254)
                rounded.add_(low, alpha=1 / 254)
            # The output mean is computed exactly, or the input mean would multiply the matrix's rounding errors.
            mean = self.input_sum[0] / len(self)
            offset = bias + matrix[0] @ mean - (mean + self.zero_point * self.scale) @ rounded * digit_scale
            return torch.addcmul(offset, product, digit_scale * self.scale, out=product)[None]
        product = matrix.new_empty(len(matrix), len(self), matrix.shape[1])
        for groups, rows, block in self._iterate_blocks():
            unscaled = compute_grouped_linear(block, matrix[groups])
            torch.add(bias[groups, None], unscaled, alpha=self.scale, out=product[groups, rows])
        return product

    def correlate_inputs(self, residuals: Tensor) -> Tensor:
        """Return xᵀ @ residuals: [groups, columns, outputs]. The int8 path rounds `residuals`, with little error."""
        if self._can_use_int8():
            (digits,), digit_scale = _split_digits(residuals[0], 1)
            product, sums = multiply_int8(self.int_data[0].T, digits).float(), _sum_columns(digits).float()
            product.sub_(sums * self.zero_point).mul_(digit_scale * self.scale)
            # The sum of the rounding errors is added back, or the input mean would multiply it.
            return product.addr_(self.input_sum[0] / len(self), residuals[0].sum(0) - sums * digit_scale)[None]
        total = residuals.new_zeros(len(residuals), residuals.shape[2], self.int_data.shape[2])
        for groups, rows, block in self._iterate_blocks():
            total[groups].baddbmm_(residuals[groups, rows].mT, block)
        return total.mul_(self.scale).mT

    def is_product_slow(self, matrix: Tensor) -> bool:
        """Return whether `compute_outputs` with `matrix` is in float, and takes longer than the Gram matrix."""
        _, output_count, column_count = matrix.shape
        is_large = len(self) > column_count >= _MIN_SLOW_COLUMNS and 2 * output_count >= column_count
        return is_large and not self._can_use_int8()

    def _can_use_int8(self) -> bool:
        is_dense = len(self.int_data) == 1 and len(self) > 16 and max(self.int_data.shape) <= MAX_INT8_TERMS
        return is_dense and self.int_data.dtype is torch.int8 and has_int8_kernels(self.int_data.device)

    def _iterate_blocks(self, center: Tensor | None = None) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield int_data - zero_point - center as floats: a few groups, or a few rows of one group, at a time."""
        count, row_count, columns = self.int_data.shape
        elements = _CPU_BLOCK_ELEMENTS if self.int_data.is_cpu else _GPU_BLOCK_ELEMENTS
        group_step, row_step = max(1, elements // max(1, row_count * columns)), max(1024, elements // columns)
        for groups in (slice(first, first + group_step) for first in range(0, count, group_step)):
            shift = self.zero_point if center is None else (center[groups] + self.zero_point)[:, None]
            for rows in (slice(first, first + row_step) for first in range(0, row_count, row_step)):
                block = self.int_data[groups, rows]
                if block.is_floating_point():  # which has no zero point, and which `float` would not copy
                    yield groups, rows, block if center is None else block - shift
                else:
                    yield groups, rows, block.float().sub_(shift)


RowSplit = tuple[LayerSamples, LayerSamples]  # the rows to fit and the held-out rows
