"""Estimate the variance of a float output between samples, which normalizes its error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantizer.metrics.output_kinds import OutputHint, OutputKind
from quantizer.resources.process_group import ProcessGroup

_VALUES_PER_SAMPLE = 2**13  # that are kept of all outputs together, though at least one of each channel
_MAX_SAMPLES, _MAX_VALUES = 256, 2**19  # that are kept for one candidate axis
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and never alias with an image's rows
_MAX_MASK_VALUES = 3  # different mask values in one channel
_MASK_GAP = 4.0  # the minimum distance of a mask value from the others, as a multiple of their range
_SIGNIFICANCE = 1e3  # an effect is significant only if chance produces it in fewer than one of this many channels
_MANY_CHANNELS = 64  # above this, channels are classes or features: a small one is inactive, not in other units
# Class scores are at least so many, with variances within this ratio.
_MIN_CLASSES, _CLASS_VARIANCE_RATIO = 3, 100.0
# Their means scatter around zero by up to so many standard deviations; a classifier's also by up to one nat.
_CLASS_SCATTER, _ONE_NAT = 8.0, 1.0
_MIN_EMBEDDING_SIZE, _UNIT_TOLERANCE = 8, 1e-2  # of vectors that are recognized by their norm of 1
# Among at least so many samples, one with so many times the squared deviation of all others together is left out.
_MIN_ROBUST_SAMPLES, _OUTLIER_RATIO = 8, 10.0


@dataclass(frozen=True)
class OutputVariance:
    """The variance of each channel of one output."""

    axis: int | None  # of the channels, counted from the end
    variances: Tensor  # [channels], all positive; infinite if the output is always zero
    varying_fraction: float  # of the channels. The others are constant, and must not dilute the error
    degrees_of_freedom: int = 0  # of all the variances together
    kind: OutputKind = OutputKind.VALUES
    hint: OutputHint = field(default_factory=OutputHint)

    def get_channel_variances(self, x: Tensor) -> tuple[int | None, Tensor]:
        """Return the axis and the variances for `x`. If it lacks the observed axis, it counts as one channel."""
        if self.axis is not None and x.ndim >= -self.axis and x.shape[self.axis] == len(self.variances):
            return self.axis, self.variances * self.varying_fraction
        return None, self.variances.mean(0, keepdim=True) * self.varying_fraction


class VarianceObserver:
    """Keeps each float output's values at a few fixed positions, for samples spread over the data."""

    def __init__(self, hints: Sequence[OutputHint]) -> None:
        self._outputs = [_OutputSamples(_VALUES_PER_SAMPLE // len(hints), hint) for hint in hints]

    def add(self, outputs: Sequence[Tensor], batch_size: int | None) -> None:
        """Observe one batch. `batch_size` is None if there is no batch dimension."""
        for store, output in zip(self._outputs, outputs, strict=True):
            if output.numel() and (output.is_floating_point() or output.is_complex()):
                store.add(to_sample_major(output.detach(), batch_size))

    def finalize(self, process_group: ProcessGroup) -> list[OutputVariance]:
        gathered = process_group.all_gather([store.rows for store in self._outputs])
        by_output = zip(zip(*gathered, strict=True), self._outputs, strict=True)
        return process_group.broadcast([_choose_axis(shards, store.hint) for shards, store in by_output])


def to_sample_major(x: Tensor, batch_size: int | None) -> Tensor:
    """Return `x` as real numbers, with samples along its first dimension and at least two dimensions."""
    x = torch.view_as_real(x) if x.is_complex() else x
    x = x if x.shape[:1] == (batch_size,) else x[None]
    return x if x.ndim > 1 else x[:, None]


class _OutputSamples:
    def __init__(self, values_per_sample: int, hint: OutputHint) -> None:
        self.hint = hint
        self.rows: dict[int | None, list[Tensor]] = {}  # for each candidate axis, [positions, channels] of each sample
        self._values_per_sample, self._seen_count, self._stride = max(64, values_per_sample), 0, 1

    def add(self, x: Tensor) -> None:
        selected = x[-self._seen_count % self._stride :: self._stride]
        self._seen_count += len(x)
        axes = {dim - x.ndim for dim in (1, 2, x.ndim - 1) if dim < x.ndim}
        has_known_axis = self.hint.kind in (OutputKind.LOGITS, OutputKind.EMBEDDING) and self.hint.axis in axes
        candidates = [self.hint.axis] if has_known_axis else [None, *sorted(axes)]
        for axis in candidates if len(selected) else ():
            moved = selected[..., None] if axis is None else selected.movedim(axis, -1)
            self.rows.setdefault(axis, []).extend(_subsample_rows(moved, self._values_per_sample))
        longest = max(self.rows.values(), key=lambda rows: len(rows) * rows[0].numel())
        while len(longest) > min(_MAX_SAMPLES, max(16, _MAX_VALUES // longest[0].numel())):
            self._stride *= 2
            for rows in self.rows.values():
                rows[:] = [sample.clone() for sample in rows[::2]]


def _subsample_rows(x: Tensor, values: int) -> Tensor:
    """Reduce [samples, ..., channels] to [samples, positions, channels], at the same positions for equal shapes."""
    shape = x.shape[1:-1]
    count = min(shape.numel(), max(1, values // x.shape[-1]))
    fractions = torch.arange(count, dtype=torch.float64) * _GOLDEN_RATIO % 1
    positions = fractions.argsort() if count == shape.numel() else (fractions * shape.numel()).long()
    index: tuple[Any, ...] = (slice(None), *torch.unravel_index(positions, shape)) if shape else (slice(None), None)
    return x[index].to("cpu", torch.promote_types(x.dtype, torch.float32), copy=True)


def _choose_axis(shards: Sequence[dict[int | None, list[Tensor]]], hint: OutputHint) -> OutputVariance:
    """Return the estimate along the axis whose variances differ most, and so have the lowest geometric mean."""
    estimates = []
    for axis in dict.fromkeys(axis for shard in shards for axis in shard):
        samples = [sample for shard in shards for sample in shard.get(axis, [])]
        if len({sample.shape[1] for sample in samples}) == 1:
            positions = min(map(len, samples))
            estimates.append(_estimate_variance(axis, torch.stack([sample[:positions] for sample in samples]), hint))
    with_axis = [candidate for candidate in estimates if candidate.axis is not None]
    default = OutputVariance(None, torch.full((1,), math.inf, dtype=torch.float64), 1.0, hint=hint)
    embeddings = [candidate for candidate in with_axis if candidate.kind is OutputKind.EMBEDDING]
    candidates = embeddings or with_axis or estimates
    return min(candidates, key=lambda candidate: candidate.variances.log().mean().item(), default=default)


def _estimate_variance(axis: int | None, values: Tensor, hint: OutputHint) -> OutputVariance:
    """Estimate the variance of `values`, which are [samples, positions, channels]."""
    largest = torch.finfo(torch.float32).max
    values = values.nan_to_num(largest, largest, -largest).double()
    kind = hint.kind or _recognize_kind(axis, values)
    if hint.is_shift_invariant and axis == hint.axis:
        values -= values.median(2, keepdim=True).values
    values = _drop_dominant_sample(values)
    rows = values.flatten(0, 1)
    unmasked = _remove_mask_values(rows).view_as(values)
    # Between samples at one position, so that a map of offsets adds no variance. If that is 0, over more axes.
    for dims in ((0,), (0, 1), (0, 1, 2)):
        freedom = unmasked.shape[: len(dims)].numel() - 1
        deviations = unmasked - unmasked[tuple(slice(1) for _ in dims)]  # exactly zero where all values are equal
        deviations -= deviations.mean(dims, keepdim=True)
        variances = deviations.square_().mean((0, 1)) * (freedom + 1) / max(1, freedom)
        if variances.any():
            break
    varying = variances > 0
    if not varying.any():
        variances.fill_(rows.square().mean().item() or math.inf)
        return OutputVariance(axis, variances, 1.0, 0, kind or OutputKind.VALUES, hint)
    is_vector = values.shape[1] == 1 and len(dims) == 1
    variances = _pool_sparse_channels(variances, rows)
    freedom *= values.shape[1] if len(dims) == 1 else 1
    variances = _shrink_to_median(variances, varying, freedom)
    means = unmasked.mean((0, 1))
    is_class_like = len(dims) < 3 and _are_class_scores(means, variances, is_vector)
    if kind is None and is_class_like and is_vector and axis == -1:
        # Wide vectors that share most of their direction are embeddings, unless a classifier computes them.
        is_embedding = len(means) > _MANY_CHANNELS and means.var() > variances.mean() and not hint.is_classifier
        kind = OutputKind.EMBEDDING if is_embedding else OutputKind.LOGITS
    has_classes = kind is OutputKind.LOGITS or (is_class_like and kind is not OutputKind.EMBEDDING)
    if has_classes and len(dims) < 3 and len(means) > 1:
        variances = variances + means.var()
    fraction, freedom = varying.double().mean().item(), freedom * int(varying.sum())
    return OutputVariance(axis, variances, fraction, freedom, kind or OutputKind.VALUES, hint)


def _recognize_kind(axis: int | None, values: Tensor) -> OutputKind | None:
    """Return the kind that the rows' norms or sums along the last axis prove, if any."""
    if axis != -1 or values.shape[2] < 2:
        return None

    def is_one(x: Tensor) -> bool:
        return bool(((x - 1).abs() < _UNIT_TOLERANCE).all())

    if values.min() >= 0 and is_one(values.sum(2)):
        return OutputKind.PROBABILITIES
    if is_one(values.exp().sum(2)):
        return OutputKind.LOG_PROBABILITIES
    return OutputKind.EMBEDDING if values.shape[2] >= _MIN_EMBEDDING_SIZE and is_one(values.norm(dim=2)) else None


def _drop_dominant_sample(values: Tensor) -> Tensor:
    """Return `values` without a sample that makes up nearly all of their variance, and would hide the others' error."""
    if len(values) < _MIN_ROBUST_SAMPLES or values.abs().max() > 1e30:
        return values
    energies = (values - values.median(0).values).square().sum((1, 2))
    others = energies.sum() - energies.max()
    is_dominant = energies.max() > _OUTLIER_RATIO * others > 0
    return values[energies < energies.max()] if is_dominant else values


def _remove_mask_values(rows: Tensor) -> Tensor:
    """Center each cluster of a channel's values, where the clusters lie far apart, as with a mask value."""
    is_probability = rows.abs().max() <= 1  # for which two groups are the signal
    if len(rows) < 3 or is_probability:
        return rows
    ordered, order = rows.sort(0)
    gaps = ordered.diff(dim=0)
    widest = gaps.topk(min(_MAX_MASK_VALUES, len(gaps) - 1), 0).values
    min_gap = torch.full_like(rows[0], math.inf)
    for count, gap in enumerate(widest, 1):
        rest = (gaps * (gaps < gap)).sum(0)
        chance_ratio = _SIGNIFICANCE ** (1 / (len(gaps) - count))
        edges = pad(gaps >= gap, [0, 0, 1, 1], value=True)
        lone_values = (edges[1:] & edges[:-1]).sum(0)  # several come from one outlier sample, not from masks
        min_gap = gap.where((gap > _MASK_GAP * chance_ratio * rest) & (rest > 0) & (lone_values <= 1), min_gap)
    if min_gap.isinf().all():
        return rows
    starts = torch.cat([torch.ones_like(gaps[:1], dtype=torch.bool), gaps >= min_gap])
    group = starts.cumsum(0) - 1
    ordered -= ordered.where(starts, -math.inf).cummax(0).values  # first, since a sum of huge values is inexact
    means = torch.zeros_like(ordered).scatter_reduce_(0, group, ordered, "mean", include_self=False)
    unmasked = torch.empty_like(rows).scatter_(0, order, ordered - means.gather(0, group))
    return rows.where(min_gap.isinf(), unmasked)


def _pool_sparse_channels(variances: Tensor, rows: Tensor) -> Tensor:
    """Give one variance to the channels that are mostly zero, since each has too few values to show its scale."""
    sparse = (rows.amin(0) >= 0) & (rows.mean(0).square() < variances)
    return variances.where(~sparse, variances.clamp_min(variances[sparse].mean())) if sparse.any() else variances


def _shrink_to_median(variances: Tensor, varying: Tensor, freedom: int) -> Tensor:
    """Move each channel's variance towards the median, as far as sampling error explains the difference."""
    median = variances[varying].median() / (1 - 2 / (9 * freedom)) ** 3  # a chi-square's median lies below its mean
    chance_ratio = _SIGNIFICANCE ** (2 / freedom)
    moved = median.clamp(variances / chance_ratio, variances * chance_ratio).where(varying, median)
    return moved.clamp_min(median) if len(variances) > _MANY_CHANNELS else moved


def _are_class_scores(means: Tensor, variances: Tensor, is_vector: bool) -> bool:
    """Return whether the channels are scores that are compared, so that their differences count as variance."""
    if len(means) < _MIN_CLASSES or variances.max() > _CLASS_VARIANCE_RATIO * variances.min():
        return False
    max_scatter = max(_CLASS_SCATTER * variances.mean().sqrt().item(), _ONE_NAT if is_vector else 0)
    return bool(means.mean().abs() / 2 <= means.std() <= max_scatter)
