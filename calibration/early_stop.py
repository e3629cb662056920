"""End the float pass when more samples no longer change the estimated error."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import adaptive_avg_pool1d, adaptive_max_pool1d

from quantizer.calibration.observers import Observer
from quantizer.calibration.sensitivity import Sensitivity
from quantizer.data.samples import MicroBatch, Samples
from quantizer.graph.layers import get_next_activation
from quantizer.graph.nodes import get_metadata, get_numel
from quantizer.graph.ops import get_active_range
from quantizer.resources.process_group import ProcessGroup

# Light tails raise the estimated error by less than this ratio for twice the samples. The ranges extrapolate them.
MAX_ERROR_GROWTH = 1.08
_MAX_SAMPLE_CHANGE = 3e-5  # of that error, for each added sample: a model with a larger error gets more samples
# Unseen data often exceeds the range of a channel with few values, such as a vector has. That error is not estimated.
_MIN_CHANNEL_VALUES, _MAX_UNDERSAMPLED_FRACTION = 2048, 0.25
_LEVELS = 255
_CELL_COUNT = 48  # consecutive ranges of a sample's elements, each of which is summarized
_MIN_OUTLIER_SCORE = 2.5  # a statistic's distance from its median, as a multiple of that of most samples
_USUAL_FRACTION = 0.95  # "most samples"
_MIN_USUAL_RATIO = 0.125  # of that distance to the cell's range: the maxima of many values hardly vary


def can_stop_early(samples: Samples) -> bool:
    """Return whether the inputs' statistics can show an unusual sample. Those of token ids or of other sizes cannot."""
    has_one_shape = len({tuple(x.shape[1:] for x in batch.inputs) for batch in samples.batches}) <= 1
    return has_one_shape and all(get_metadata(node).is_float for node in samples.network.inputs)


def schedule_batches(
    samples: Samples, observed: Collection[MicroBatch], ranks: ProcessGroup
) -> Iterator[Sequence[MicroBatch]]:
    """Yield groups of the micro-batches that are not in `observed`. Each group doubles the observed samples.

    The first group also has every outlier. The others are evenly spaced, since the data may be sorted.
    """
    scores, count = _score_batches(samples.batches), max(1, sum(not batch.held_out for batch in observed))
    remaining = [batch for batch in samples.batches if batch not in observed]
    group = [batch for batch in remaining if scores[batch] > _MIN_OUTLIER_SCORE]
    while ranks.sum_scalar(len(remaining)):
        ordinary = [batch for batch in remaining if batch not in group]
        spaced_count = min(len(ordinary), max(count - len(group), count // 2))
        spaced = [ordinary[(2 * index + 1) * len(ordinary) // (2 * spaced_count)] for index in range(spaced_count)]
        yield [*group, *spaced]
        count, group, taken = count + len(group) + len(spaced), [], set(spaced)
        remaining = [batch for batch in ordinary if batch not in taken]


def _score_batches(batches: Sequence[MicroBatch]) -> dict[MicroBatch, float]:
    """Return how far the most unusual statistic of any sample in each micro-batch lies from that of the others."""
    if not batches:
        return {}
    statistics = torch.cat([torch.cat([_summarize_samples(x, b.count) for x in b.load()], 2) for b in batches]).cpu()
    medians = statistics.median(0).values
    distances = statistics - medians  # a maximum that is unusually small sets no range
    usual = distances.abs().kthvalue(math.ceil(_USUAL_FRACTION * len(distances)), 0).values
    usual[2:].clamp_(min=_MIN_USUAL_RATIO * medians[2:].sum(0))
    scores = (distances / usual).nan_to_num(0).amax((1, 2)).split([batch.count for batch in batches])
    return {batch: score.max().item() for batch, score in zip(batches, scores, strict=True)}


def _summarize_samples(batch: Tensor, sample_count: int) -> Tensor:
    """Return the mean and the maximum of each cell, of the values and of their negatives: [samples, 4, cells]."""
    batch = torch.view_as_real(batch) if batch.is_complex() else batch
    if not batch.numel():
        return torch.zeros(sample_count, 4, 1, device=batch.device)
    rows = batch.reshape(sample_count if batch.shape[:1] == (sample_count,) else 1, -1).float()
    count = min(_CELL_COUNT, rows.shape[1])
    means = adaptive_avg_pool1d(rows, count)
    cells = [means, -means, adaptive_max_pool1d(rows, count), adaptive_max_pool1d(-rows, count)]
    return torch.stack(cells, 1).expand(sample_count, -1, -1)


class ErrorEstimate(NamedTuple):
    """The relative output error from rounding each channel to 8 bits, over the range that it has so far."""

    error: float
    undersampled_fraction: float  # of its square, from tensors with too few values to show their tails

    def has_converged(self, previous: "ErrorEstimate", added_count: float) -> bool:
        """Return whether `added_count` samples have hardly changed the `previous` estimate."""
        limit = min(MAX_ERROR_GROWTH * previous.error, previous.error + _MAX_SAMPLE_CHANGE * added_count)
        return self.error <= limit and self.undersampled_fraction <= _MAX_UNDERSAMPLED_FRACTION


def estimate_rounding_error(
    observers: Mapping[Node, Observer],
    sensitivities: Mapping[Node, Sensitivity],
    example_count: float,
    ranks: ProcessGroup,
) -> ErrorEstimate:
    """`example_count` is the number of observed samples, in multiples of the network's example."""
    if not observers:
        return ErrorEstimate(0.0, 0.0)
    extremes = ranks.all_reduce_max(torch.cat([observer.get_extremes() for observer in observers.values()], 1).cpu())
    sizes, total, undersampled = [len(observer.low) for observer in observers.values()], 0.0, 0.0
    for tensor, (below, above) in zip(observers, extremes.split(sizes, 1), strict=True):
        low, high = get_active_range(after) if (after := get_next_activation(tensor)) else (-math.inf, math.inf)
        widths = below.clamp_max(max(0, -low)) + above.clamp_max(max(0, high))
        error = (widths.double().square() @ sensitivities[tensor].nonzero_elements).item()
        total += error
        undersampled += error * (example_count * get_numel(tensor) < _MIN_CHANNEL_VALUES * len(widths))
    return ErrorEstimate(math.sqrt(total / 12) / _LEVELS, undersampled / (total or 1))
