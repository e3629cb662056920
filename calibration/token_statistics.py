"""The statistics of a linear layer's input that predict the error of a scale for each token."""

import torch
from torch import Tensor

from quantizer.graph.layers import to_rows
from quantizer.resources.process_group import ProcessGroup

_ROW_COUNT = 48  # tokens that are kept, to evaluate the largest magnitude of a token under any equalization scales
_MIN_POWER = 0.01  # of the median channel's mean square, for channels that the few samples left nearly constant


class TokenStatistics:
    """Moments and a sample of tokens, each weighted by its squared gradient.

    The weights matter: the first token of a language model has values hundreds of times larger than the others, and an
    error in it hardly changes the output.
    """

    def __init__(self, channel_count: int, device: torch.device) -> None:
        # For each channel: the squared gradient, and the weighted values and squares.
        self._sums = torch.zeros(3, channel_count, dtype=torch.float64, device=device)
        self._rows, self._weights = torch.zeros(0, channel_count, device=device), self._sums.new_zeros(0)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        rows, squares = to_rows(x, -1), to_rows(gradient, -1).square()
        weights = squares.sum(1).double()
        if 0 < weights.sum() < torch.inf:
            self._sums += torch.stack([squares.sum(0), weights @ rows.double(), weights @ rows.double().square_()])
            self._resample(torch.cat([self._rows, rows]), torch.cat([self._weights, weights]))

    def _resample(self, rows: Tensor, weights: Tensor) -> None:
        """Keep some of `rows`, in proportion to their rounding error, with weights that leave its sum unbiased."""
        self._rows, self._weights = rows, weights
        errors = weights * rows.abs().amax(1).double().square()
        if len(rows) > _ROW_COUNT and errors.any():
            step = errors.sum() / _ROW_COUNT
            indices = torch.searchsorted(errors.cumsum(0), (errors.new_ones(_ROW_COUNT).cumsum(0) - 0.5) * step)
            self._rows, self._weights = rows[indices], weights[indices] * step / errors[indices]

    def finalize(self, ranks: ProcessGroup, sample_count: int) -> None:
        """Reduce over all ranks, and set `sensitivity` and `mean`, which have one value for each channel."""
        gradients, first, second = ranks.all_reduce_sum(self._sums).cpu()
        total = gradients.sum().clamp_min(1e-300)
        self.sensitivity, self.mean, self._power = gradients / sample_count, first / total, second / total
        self._resample(*(torch.cat(ranks.all_gather(x.cpu())) for x in (self._rows, self._weights / total)))

    def compute_power(self, *, centered: bool) -> Tensor:
        """Return each channel's mean square, with or without its `mean`."""
        return (self._power - centered * self.mean**2).clamp_min(0)

    def estimate_ranges(self, scales: Tensor, norm_order: int, *, centered: bool) -> Tensor:
        """Return magnitudes in proportion to each channel's root mean square, with or without its `mean`.

        After equalization `scales`, their norm of `norm_order` is the root mean square of the tokens' largest values.
        """
        power = self.compute_power(centered=centered)
        ranges = (power + _MIN_POWER * power.median()).sqrt()
        relative = (ranges / ranges.max()).nan_to_num(1)
        maxima = ((self._rows - centered * self.mean) * scales).abs().amax(1)
        return relative * (self._weights @ maxima.square()).sqrt() / (relative * scales).norm(norm_order)
