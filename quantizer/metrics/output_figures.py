"""Task-level metrics of an output: KL divergence and top-1 agreement, or cosine similarity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizer.metrics.output_kinds import OutputKind
from quantizer.metrics.variance import OutputVariance
from quantizer.resources.process_group import ProcessGroup
from quantizer.util.records import declare_saved_keys

BLOCK_ELEMENTS = 2**20  # elements that are compared at once
_MAX_ROUNDED_TO_ZERO = 2**-9  # half the scale of an 8-bit probability
_MAX_LOG_RATIO = 30.0  # replaces an infinite or undefined one


@declare_saved_keys("name kind error kl_divergence top1_agreement cosine")
@dataclass(frozen=True)
class OutputReport:
    """One measured tensor. A metric that does not apply to its kind is None."""

    name: str
    kind: str  # a value of `OutputKind`
    error: float
    kl_divergence: float | None = None  # the mean from the float distribution, in nats
    top1_agreement: float | None = None
    cosine: float | None = None  # the mean similarity to the float vector


class OutputMetrics:
    """The sums of each output's metrics over its rows. A row is one distribution or one embedding."""

    def __init__(self, variances: Sequence[OutputVariance]) -> None:
        self._variances = variances
        self._sums = torch.zeros(len(variances), 3, dtype=torch.float64)  # rows, KL divergence or cosine, agreements

    def add(self, index: int, actual: Tensor, expected: Tensor) -> None:
        kind, axis = self._variances[index].kind, self._variances[index].hint.axis
        if kind is OutputKind.VALUES or not expected.is_floating_point() or expected.ndim < -axis:
            return
        rows = (x.detach().movedim(axis, -1).reshape(-1, x.shape[axis]) for x in (actual, expected))
        blocks = (x.split(max(1, BLOCK_ELEMENTS // x.shape[1])) for x in rows)
        for actual_rows, expected_rows in zip(*blocks, strict=True):
            values = _compare_rows(kind, actual_rows.float(), expected_rows.to(actual_rows.device, torch.float32))
            self._sums[index] += torch.stack([x.sum(dtype=torch.float64) for x in values]).cpu()

    def finalize(self, squared_errors: Sequence[float], group: ProcessGroup) -> list[OutputReport]:
        """Return a record for each output whose entry in `squared_errors` is not NaN."""
        reports = []
        totals = group.all_reduce_sum(self._sums)
        for variance, square, sums in zip(self._variances, squared_errors, totals, strict=True):
            row_count, total, agreeing_count = sums.tolist()
            metrics = {}
            if row_count and variance.kind is OutputKind.EMBEDDING:
                metrics = {"cosine": total / row_count}
            elif row_count:
                metrics = {"kl_divergence": max(0.0, total / row_count), "top1_agreement": agreeing_count / row_count}
            if not math.isnan(square):
                reports.append(OutputReport(variance.hint.name, str(variance.kind), math.sqrt(square), **metrics))
        return reports


def _compare_rows(kind: OutputKind, actual: Tensor, expected: Tensor) -> list[Tensor]:
    """Return for each row whether it is valid, its divergence or cosine, and whether its argmax agrees."""
    if kind is OutputKind.EMBEDDING:
        is_valid = expected.isfinite().all(1) & expected.any(1)
        values = torch.cosine_similarity(actual, expected, eps=1e-30).nan_to_num(0)
    else:
        is_valid = expected.amax(1).isfinite()  # a row that is fully masked has no distribution
        values = compute_kl_divergences(actual, expected, are_probabilities=kind is OutputKind.PROBABILITIES)
    return [is_valid, values * is_valid, (actual.argmax(1) == expected.argmax(1)) & is_valid]


def compute_kl_divergences(actual: Tensor, expected: Tensor, *, are_probabilities: bool) -> Tensor:
    """Return the divergence from `expected` along the last axis. The inputs are logits unless `are_probabilities`."""
    if are_probabilities:  # a quantized 0 counts as the nearest value that rounds to 0
        actual = torch.where(actual > 0, actual, expected.clamp_max(_MAX_ROUNDED_TO_ZERO)).log()
        expected = expected.log()
    log_q, log_p = actual.log_softmax(-1), expected.log_softmax(-1)
    log_ratios = (log_p - log_q).nan_to_num_(_MAX_LOG_RATIO, _MAX_LOG_RATIO, 0)
    return (log_p.exp_() * log_ratios).nansum(-1, dtype=torch.float64)
