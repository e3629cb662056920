"""The statistics of a layer's sampled inputs. Layers that read the same rows share them."""

from dataclasses import replace

import torch
from torch import Tensor

from quantizer.finetune.solvers.patches import LayerSamples
from quantizer.finetune.solvers.ridge import Hessian, make_damped_hessian
from quantizer.resources.process_group import ProcessGroup


class InputStatistics:
    """Computes the Hessians of slices of the columns. If `is_shared`, it keeps them for other layers or outputs."""

    def __init__(self, rows: LayerSamples, sample_count: int, ranks: ProcessGroup, *, is_shared: bool) -> None:
        self.sample_count, self.ranks = sample_count, ranks
        self.row_count = max(1, int(ranks.sum_scalar(len(rows))))
        self._inputs = replace(rows, targets=rows.targets.new_empty(0))
        self._hessians: dict[tuple, Hessian] | None = {} if is_shared else None

    def describes(self, rows: LayerSamples, sample_count: int) -> bool:
        """Return whether `rows` have the same inputs, on every rank."""
        own = self._inputs
        is_equal = (own.zero_point, own.scale, self.sample_count) == (rows.zero_point, rows.scale, sample_count)
        return all(self.ranks.all_gather(is_equal and torch.equal(own.int_data, rows.int_data)))

    def get_hessian(
        self, rows: LayerSamples, columns: slice, center: Tensor, block_size: int | None, *, is_centered: bool
    ) -> Hessian:
        """Return the damped Hessian of `rows`, which hold `columns`. `center` is their mean if `is_centered`, or 0."""
        key, hessians = (columns, block_size, is_centered), {} if self._hessians is None else self._hessians
        if key not in hessians:
            covariance = self.ranks.all_reduce_sum(rows.compute_gram(center)).div_(self.row_count)
            hessians[key] = make_damped_hessian(covariance, self.row_count, self.sample_count, rows.scale, block_size)
        return hessians[key]
