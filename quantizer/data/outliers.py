"""Exclude the rare calibration samples that are far larger than all others, such as an unnormalized image.

One such sample would set every range, and would inflate the output variance so much that the error seems small.
"""

import itertools
import math

import torch
from torch import Tensor

from quantizer.core.decisions import Decision, DecisionKind
from quantizer.data.samples import MicroBatch, Samples
from quantizer.graph.nodes import get_metadata, get_name
from quantizer.resources.process_group import ProcessGroup

_MIN_RATIO = 16.0  # of an outlier's RMS to the largest RMS among the other samples
_MIN_SAMPLES, _MAX_FRACTION = 8, 1 / 32  # one of at least so many samples may be an outlier, or this fraction of more


def exclude_outliers(samples: Samples, ranks: ProcessGroup) -> list[Decision]:
    """Remove outliers from `samples`. Where the network cannot split a batch, the outlier's whole batch is removed."""
    decisions = []
    for index, node in enumerate(samples.complete_network.inputs):
        if not get_metadata(node).is_float:
            continue
        norms = {batch: _compute_sample_norms(batch.inputs[index].get(), batch.count) for batch in samples.batches}
        ordered = sorted(itertools.chain(*ranks.all_gather(list(itertools.chain(*norms.values())))), reverse=True)
        if count := _count_outliers(ordered):
            batches = (_select_samples(samples, batch, [x <= ordered[count] for x in norms[batch]]) for batch in norms)
            remaining = list(filter(None, batches))
            if ranks.sum_scalar(sum(not batch.held_out for batch in remaining)):
                samples.batches = remaining
                details = {"count": count, "ratio": ordered[count - 1] / ordered[count]}
                decisions.append(Decision(DecisionKind.OUTLIERS_EXCLUDED, [get_name(node)], details))
    return decisions


def _compute_sample_norms(batch: Tensor, sample_count: int) -> list[float]:
    """Return each sample's RMS. It is zero for a tensor without positive values, as an additive mask is."""
    if not batch.numel():
        return [0.0] * sample_count
    is_batched = batch.shape[:1] == (sample_count,)
    rows = batch.reshape(sample_count if is_batched else 1, -1)
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(rows.dtype, torch.float32))
    return (norms / math.sqrt(rows.shape[1])).where(rows.amax(1) > 0, 0).expand(sample_count).tolist()


def _count_outliers(norms: list[float]) -> int:
    """Return how many of `norms`, which descend, lie above a gap of `_MIN_RATIO`."""
    limit = max(1, int(_MAX_FRACTION * len(norms))) if len(norms) >= _MIN_SAMPLES else 0
    return next((count for count in range(limit, 0, -1) if norms[count - 1] > _MIN_RATIO * norms[count] > 0), 0)


def _select_samples(samples: Samples, batch: MicroBatch, is_kept: list[bool]) -> MicroBatch | None:
    if all(is_kept):
        return batch
    if not samples.network.batch_independent or not any(is_kept):
        return None
    inputs = [samples.cache.put(tensor[torch.tensor(is_kept, device=tensor.device)]) for tensor in batch.load()]
    return MicroBatch(inputs, sum(is_kept), batch.held_out)
