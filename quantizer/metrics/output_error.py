"""The error measure: the distance from the float outputs, relative to their variance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantizer.metrics.output_figures import BLOCK_ELEMENTS, OutputMetrics, OutputReport
from quantizer.metrics.output_kinds import OutputHint
from quantizer.metrics.variance import OutputVariance, VarianceObserver, to_sample_major
from quantizer.resources.process_group import ProcessGroup

_RESOLUTION = 2**-23  # the last bit of a float32 value: the precision of a score after a mask was added
_SLICE_ELEMENTS = 2**17
_MAX_CHANNEL_RATIO = 4.0  # above 1, a channel's squared error is capped at this multiple of the median's
_MAX_PENDING_SAMPLES, _MAX_PENDING_VALUES = 128, 2**24  # buffered to estimate the variance from


@dataclass(frozen=True)
class ErrorMeasurement:
    error: float
    uncertainty: float | None  # two standard errors, from the differences between samples; None if there is one
    outputs: list[OutputReport] = field(default_factory=list)

    def include_tail_error(self, squared_error: float) -> "ErrorMeasurement":
        """Return this result with an uncertainty that also covers `squared_error` from rare inputs."""
        if self.uncertainty is None or not math.isfinite(squared_error):
            return self
        increase = math.sqrt(self.error**2 + squared_error) - self.error
        return replace(self, uncertainty=math.hypot(self.uncertainty, increase))


class OutputError:
    """The root of the mean, over outputs and then over their channels, of squared error / variance.

    A NaN or Inf where the float output is finite makes the error at least 1. So does a shape mismatch.
    """

    def __init__(self, variances: Sequence[OutputVariance], *, with_metrics: bool = False) -> None:
        """`with_metrics` also measures each output's KL divergence and agreement, or cosine."""
        self._variances, self._metrics = variances, OutputMetrics(variances) if with_metrics else None
        self._ratios = [torch.zeros_like(output.variances) for output in variances]  # sums, by channel
        self._counts = torch.zeros(len(variances), dtype=torch.float64)  # of the values in each channel
        self._moments = torch.zeros(3, dtype=torch.float64)  # the number, sum and sum of squares of their errors
        self._invalid_count = 0

    def add(self, actual: Sequence[Tensor], expected: Sequence[Tensor], batch_size: int | None) -> None:
        """Compare one batch. `batch_size` is None if there is no batch dimension."""
        sample_errors = torch.zeros(batch_size or 1, dtype=torch.float64)
        for index, (actual_output, expected_output) in enumerate(zip(actual, expected, strict=True)):
            if actual_output.shape != expected_output.shape:
                self._invalid_count += 1
            elif expected_output.numel():
                sample_errors += self._add_output(index, actual_output.detach(), expected_output, batch_size)
        self._moments += torch.stack([sample_errors**power for power in range(3)]).sum(1)

    def _add_output(self, index: int, actual: Tensor, expected: Tensor, batch_size: int | None) -> Tensor:
        """Compare one output, and return each sample's squared error."""
        if self._metrics:
            self._metrics.add(index, actual, expected)
        actual, expected = to_sample_major(actual, batch_size), to_sample_major(expected, batch_size)
        axis, variances = self._variances[index].get_channel_variances(expected)
        size = max(1, BLOCK_ELEMENTS // expected[0].numel())
        blocks = zip(actual.split(size), expected.split(size), strict=True)
        hint = self._variances[index].hint
        centers = hint.is_shift_invariant and axis == hint.axis
        sums = torch.cat([self._sum_in_slices(a, b.to(a.device), axis, centers) for a, b in blocks])
        ratios = sums / variances if expected.is_floating_point() else sums
        self._ratios[index] += ratios.sum(0)
        self._counts[index] += expected.numel() / len(variances)
        return ratios.sum(1) / expected[0].numel()

    def _sum_in_slices(self, actual: Tensor, expected: Tensor, axis: int | None, centers: bool) -> Tensor:
        """Return `_sum_squares`. On a CPU, a large sample is compared in slices whose temporaries stay in the cache."""
        dims = [dim for dim in range(1, expected.ndim) if dim - expected.ndim != axis and expected.shape[dim] > 1]
        count = expected.numel() // _SLICE_ELEMENTS
        if count < 2 or not dims or not expected.is_cpu:
            return self._sum_squares(actual, expected, axis, centers)
        slices = zip(actual.chunk(count, dims[0]), expected.chunk(count, dims[0]), strict=True)
        return torch.stack([self._sum_squares(a, b, axis, centers) for a, b in slices]).sum(0)

    def _sum_squares(self, actual: Tensor, expected: Tensor, axis: int | None, centers: bool) -> Tensor:
        """Return squared errors as [samples, channels]. With `centers`, a shift of a row along `axis` is no error."""
        if expected.is_floating_point():
            dtype = torch.promote_types(expected.dtype, torch.float32)
            actual, expected = actual.to(dtype), expected.detach().to(dtype)
            difference = actual - expected
            if not difference.sum().isfinite():
                self._invalid_count += int((expected.isfinite() & ~actual.isfinite()).any())
                self._invalid_count += int((expected.isinf() & (actual != expected)).any())
                difference.nan_to_num_(0, 0, 0)
            if dtype is torch.float32:  # a float mask, since kernels for boolean ones are several times slower
                difference *= difference.abs().gt_(expected.abs().mul_(_RESOLUTION))
            if centers:
                difference -= difference.mean(axis, keepdim=True)
        else:  # classes or indices, whose scores are not available
            difference = actual != expected
        moved = difference[..., None] if axis is None else difference.movedim(axis, -1)
        return moved.double().square_()[:, None].sum(tuple(range(1, moved.ndim))).cpu()

    def compute_squared_errors(self, group: ProcessGroup) -> list[float]:
        """Return the squared error of each output that was seen."""
        errors = [square for square in self._compute_squares(group) if not math.isnan(square)]
        return errors or [1.0] * bool(group.sum_scalar(self._invalid_count))

    def _compute_squares(self, group: ProcessGroup) -> list[float]:
        """Return the squared error of each output, or NaN for one that was not seen."""
        errors, floor = [], float(group.sum_scalar(self._invalid_count) > 0)
        for ratios, count in zip(self._ratios, group.all_reduce_sum(self._counts), strict=True):
            ratios = group.all_reduce_sum(ratios) / count
            limited = ratios.clamp_max((_MAX_CHANNEL_RATIO * ratios.median()).clamp_min(1))
            errors.append(limited.mean().clamp_min(floor).item() if count else math.nan)
        return errors

    def finalize(self, group: ProcessGroup) -> ErrorMeasurement:
        squares = self.compute_squared_errors(group)
        error = math.sqrt(sum(squares) / max(1, len(squares)))
        outputs = self._metrics.finalize(self._compute_squares(group), group) if self._metrics else []
        count, first, second = group.all_reduce_sum(self._moments).tolist()
        if count < 2:
            return ErrorMeasurement(error, None, outputs)
        # The relative standard error of a mean square is twice that of its root.
        relative = math.sqrt(max(0, count * (second / first) / first - 1) / (count - 1)) if first else 0
        return ErrorMeasurement(error, error * relative, outputs)


class ErrorAccumulator:
    """The errors of several versions of some outputs, relative to the variance in the first samples."""

    def __init__(self) -> None:
        self.hints: Sequence[OutputHint] = ()  # without them, the outputs' values decide how they are measured
        self.degrees_of_freedom = 0.0  # of the variance
        self._errors: list[OutputError] = []
        self._pending: list[tuple[Sequence[Sequence[Tensor]], Sequence[Tensor], int | None]] = []

    def add(
        self,
        versions: Sequence[Sequence[Tensor]],
        expected: Sequence[Tensor],
        sample_count: int | None,
        *,
        copy: bool = False,
    ) -> None:
        """Compare one batch. It may be buffered, so its tensors must not be modified afterwards, unless `copy`."""
        self._pending.append((versions, expected, sample_count))
        pending_values = sum(x.numel() for _, outputs, _ in self._pending for x in outputs)
        pending_samples = sum(count or 1 for *_, count in self._pending)
        if self._errors or pending_values > _MAX_PENDING_VALUES or pending_samples >= _MAX_PENDING_SAMPLES:
            self.flush()
        elif copy:
            expected, *copies = ([x.clone() for x in outputs] for outputs in (expected, *versions))
            self._pending[-1] = copies, expected, sample_count

    def flush(self) -> list[OutputError]:
        """Measure the pending batches, and return each version's error. The list is empty if nothing was added."""
        pending, self._pending = self._pending, []
        if pending and not self._errors:
            observer = VarianceObserver(self.hints or [OutputHint()] * len(pending[0][1]))
            for _, expected, sample_count in pending:
                observer.add(expected, sample_count)
            variances = observer.finalize(ProcessGroup())
            self.degrees_of_freedom = sum(variance.degrees_of_freedom for variance in variances)
            self._errors = [OutputError(variances) for _ in pending[0][0]]
        for versions, expected, sample_count in pending:
            for error, version in zip(self._errors, versions, strict=True):
                error.add(version, expected, sample_count)
        return self._errors

    def compute_error(self, version_index: int = 0) -> float:
        return self.flush()[version_index].finalize(ProcessGroup()).error
