"""Ridge regression of a layer's outputs on its inputs, from statistics that are already summed over all rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantizer.graph.blocks import split_blocks

DAMPING = 0.01  # of each diagonal entry, of their mean, and of the input's squared scale


@dataclass
class Hessian:
    """Positive definite matrices [groups, n, n], sorted by ascending diagonal, and their Cholesky factors."""

    order: Tensor
    diagonal: Tensor
    matrices: Tensor
    factor: Tensor
    damping: Tensor  # what was added to each diagonal entry, in the original order

    @classmethod
    def from_matrices(cls, matrices: Tensor, block_size: int | None = None, damping: Tensor | None = None) -> "Hessian":
        """With `block_size`, the columns of each block stay together, and the blocks are sorted by their sums."""
        unsorted = matrices.diagonal(dim1=1, dim2=2)
        order = unsorted.argsort(dim=1, stable=True)
        if block_size:
            block_ranks = split_blocks(unsorted, block_size).sum(2).argsort(dim=1, stable=True).argsort(dim=1)
            order = order.gather(1, block_ranks.gather(1, order // block_size).argsort(dim=1, stable=True))
        diagonal = unsorted.gather(1, order)
        matrices = matrices.gather(1, order[..., None].expand_as(matrices))
        matrices = matrices.gather(2, order[:, None].expand_as(matrices))
        factor, failed = torch.linalg.cholesky_ex(matrices)
        if failed.any():  # rounding errors exceeded the damping, so those groups use only the diagonal
            factor = torch.where(failed[:, None, None] > 0, torch.diag_embed(diagonal.sqrt()), factor)
        return cls(order, diagonal, matrices, factor, torch.zeros_like(diagonal) if damping is None else damping)

    def sort_columns(self, matrix: Tensor) -> Tensor:
        return matrix.gather(2, self.order[:, None].expand_as(matrix))

    def unsort_columns(self, matrix: Tensor) -> Tensor:
        if len(matrix) == 1 and matrix.mT.is_contiguous():  # copying entire columns is many times faster
            return matrix.mT.index_select(1, self.order[0].argsort()).mT
        return torch.empty_like(matrix).scatter_(2, self.order[:, None].expand_as(matrix), matrix)

    def solve(self, right: Tensor) -> Tensor:
        """Solve for right-hand sides [groups, n, outputs]. The solutions are rows: [groups, outputs, n]."""
        right = right.gather(1, self.order[..., None].expand_as(right))
        half = torch.linalg.solve_triangular(self.factor, right, upper=False)
        return self.unsort_columns(torch.linalg.solve_triangular(self.factor.mT, half, upper=True).mT)


def make_damped_hessian(
    covariance: Tensor, row_count: int, sample_count: int, scale: float, block_size: int | None = None
) -> Hessian:
    """Damp `covariance` in place, more strongly for fewer rows and samples, and factor it. `scale` is the input's."""
    diagonal = covariance.diagonal(dim1=1, dim2=2).clamp_min_(0)
    ratio = DAMPING + covariance.shape[1] / row_count + 1 / sample_count
    damping = diagonal * ratio + diagonal.mean(1, keepdim=True) * DAMPING + scale**2 * DAMPING
    diagonal += damping
    return Hessian.from_matrices(covariance, block_size, damping)
