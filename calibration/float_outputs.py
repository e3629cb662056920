"""The float network's measured tensors, on the samples on which the output error is measured."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from quantizer.data.samples import MicroBatch, Samples, select_evenly
from quantizer.metrics.output_error import ErrorMeasurement, OutputError
from quantizer.metrics.output_kinds import OutputHint
from quantizer.metrics.padding import find_input_mask, replace_padding
from quantizer.metrics.variance import OutputVariance, VarianceObserver
from quantizer.resources.process_group import ProcessGroup
from quantizer.resources.tensor_cache import CachedTensor

MAX_ESTIMATE_MACS = 5e10


class FloatOutputs:
    """Caches the float outputs of the held-out batches, or of all if there are none, and compares others with them.

    The network's last outputs, one for each of `hints`, are its measured tensors.
    """

    def __init__(self, samples: Samples, hints: Sequence[OutputHint], ranks: ProcessGroup) -> None:
        self._samples, self._measured_count, self._ranks = samples, len(hints), ranks
        self._has_held_out = ranks.sum_scalar(samples.count_samples(held_out=True)) > 0
        self._observer = VarianceObserver(hints)
        self._expected: dict[MicroBatch, list[CachedTensor]] = {}
        self.variances: list[OutputVariance] = []

    def is_checked(self, batch: MicroBatch) -> bool:
        return batch.held_out == self._has_held_out

    def add(self, batch: MicroBatch, outputs: Sequence[Tensor]) -> None:
        measured = self._select_measured(batch, outputs)
        self._observer.add(measured, self._get_batch_size(batch))
        if self.is_checked(batch):
            self._expected[batch] = list(map(self._samples.cache.put, measured))

    def finalize(self) -> None:
        self.variances = self._observer.finalize(self._ranks)
        del self._observer

    @property
    def batches(self) -> list[MicroBatch]:
        return list(self._expected)

    def accumulate_error(self, error: OutputError, batch: MicroBatch, outputs: Sequence[Tensor]) -> None:
        expected = [cached.get() for cached in self._expected[batch]]
        error.add(self._select_measured(batch, outputs), expected, self._get_batch_size(batch))

    def estimate_error(
        self, run: Callable[[Sequence[Tensor]], Sequence[Tensor]], macs: float = MAX_ESTIMATE_MACS
    ) -> float:
        """Return the output error of `run`, a modified network.

        A search calls this many times, so it runs only the batches that fit in about `macs`.
        """
        error, batches = OutputError(self.variances), self.batches
        fraction = self._samples.count_within_macs(macs) / max(1, sum(batch.count for batch in batches))
        for batch in select_evenly(batches, math.ceil(fraction * len(batches))):
            self.accumulate_error(error, batch, run(batch.load()))
        return error.finalize(self._ranks).error

    def measure_error(self, run: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> ErrorMeasurement:
        """Return the output error and the metrics of `run`, a modified network, on all cached batches."""
        error = OutputError(self.variances, with_metrics=True)
        for batch in self.batches:
            self.accumulate_error(error, batch, run(batch.load()))
        return error.finalize(self._ranks)

    def _select_measured(self, batch: MicroBatch, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        mask = find_input_mask(self._samples.network, batch.load)
        return [replace_padding(x, mask) for x in outputs[len(outputs) - self._measured_count :]]

    def _get_batch_size(self, batch: MicroBatch) -> int | None:
        return batch.count if self._samples.network.is_batched else None
