"""Choose an activation's quantization parameters from its histogram."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.observers import Observer
from quantizer.core.qparams import Grid
from quantizer.core.spec import Fixed, TensorSpec
from quantizer.graph.ops import CLIP, RELU6, get_active_range, get_op

# The weight of clipping errors relative to rounding errors. Rare ones are correlated and of one sign, so they add up.
CLIP_PENALTY = 4.0
_LOW_BIT_CLIP_PENALTY = 0.7  # below 8 bits they are frequent, and the next layer's fit corrects them
_MIN_FRACTION, _LOW_BIT_MIN_FRACTION = 0.4, 0.1  # of the observed range: clipping more never reduces the error
_PERCENTILE = 0.9999
_CANDIDATES = 32  # for each end of a range
# An exponential tail as four points, in units of its length (Gauss-Laguerre).
_TAIL_POINTS, _TAIL_WEIGHTS = (torch.tensor(part).float() for part in np.polynomial.laguerre.laggauss(4))
_ENTROPY_BINS = 2048


@dataclass
class Distribution:
    """A tensor's values after equalization, with the output error that an error in each causes."""

    observer: Observer
    channel_scales: Tensor
    rounding_cost: float  # of noise with variance 1 on all values
    clipping_costs: Tensor  # of an error of 1 on a single value, by channel, before scaling and after `activation`
    activation: Callable[[Tensor], Tensor] | None = None
    extrapolate: bool = False  # whether to model unseen data beyond the observed range
    active: tuple[float, float] = (-math.inf, math.inf)  # the input range in which `activation` is not constant

    def __post_init__(self) -> None:
        self.channel, self.original, self.count = self.observer.nonempty_bins
        self.values = self.original * self.channel_scales[self.channel]
        self.low = min(0.0, (self.observer.low * self.channel_scales).min().item())
        self.high = max(0.0, (self.observer.high * self.channel_scales).max().item())

    def compute_clipping_error(self, ends: Tensor) -> Tensor:
        """Return the error of clipping at each of `ends`, which must all have the same sign."""
        error = torch.zeros_like(ends, dtype=torch.float64)
        for _, squares, costs in self._iterate_clipped_bins(ends):
            error += squares @ costs
        return error

    def compute_channel_clipping(self, ends: Tensor) -> Tensor:
        """Return `compute_clipping_error` for each channel: [ends, channels]."""
        error = torch.zeros(len(ends), len(self.channel_scales), dtype=torch.float64)
        for channel, squares, costs in self._iterate_clipped_bins(ends):
            error.index_add_(1, channel, squares * costs)
        return error

    def _iterate_clipped_bins(self, ends: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield blocks of the clipped bins: their channels, their squared errors at each of `ends`, and their costs."""
        sign = -1 if ends.min() < 0 else 1
        channels, originals, counts = self._get_bins(sign)
        indices = (originals * self.channel_scales[channels] * sign > ends.abs().min()).nonzero()[:, 0]
        for part in indices.split(2**13):
            channel, original = channels[part], originals[part]
            clipped = torch.minimum(original * sign, ends.abs()[:, None] / self.channel_scales[channel]) * sign
            difference = self.activation(clipped) - self.activation(original) if self.activation else clipped - original
            yield channel, difference.double().square_(), (counts[part] * self.clipping_costs[channel]).double()

    def compute_rounding_error(self, scales: Tensor) -> Tensor:
        """Return the error of rounding at each of `scales`: scale² / 12 for each value, but at most its square."""
        counts, energies = self._octave_moments
        errors = torch.minimum(counts * (scales**2 / 12)[..., None], energies)
        return self.rounding_cost * (errors.sum(-1) / counts.sum().clamp_min(1))

    @cached_property
    def _octave_moments(self) -> tuple[Tensor, Tensor]:
        """The count and the sum of squares of the nonzero values, by their binary exponent."""
        octave, count = self.values.frexp().exponent.long(), (self.count * (self.values != 0)).double()
        octave = octave - (octave.min() if len(octave) else 0)
        return torch.bincount(octave, count), torch.bincount(octave, count * self.values.double() ** 2)

    def estimate_abs_max(self, sign: int) -> tuple[float, float]:
        """Return the extrapolated and the observed absolute maximum on the side of `sign`, within the active range."""
        observed = (self.observer.low, self.observer.high)[sign > 0] * sign
        unseen = self.observer.estimate_tails()[sign > 0] * _TAIL_POINTS[-1] * self.extrapolate
        bound = max(self.active[sign > 0] * sign, 0)
        maxima = [(end.clamp(0, bound) * self.channel_scales).max().item() for end in (observed + unseen, observed)]
        return maxima[0], maxima[1]

    def _get_bins(self, sign: int) -> list[Tensor]:
        """Return the channels, values and counts. With `extrapolate`, add the new extremes of as much data again."""
        bins = [self.channel, self.original, self.count]
        if not self.extrapolate:
            return bins
        extreme, tail = (self.observer.low, self.observer.high)[sign > 0], self.observer.estimate_tails()[sign > 0]
        unseen = torch.arange(len(extreme)), extreme + sign * tail * _TAIL_POINTS[:, None], _TAIL_WEIGHTS[:, None]
        return [torch.cat([a, b.flatten()]) for a, b in zip(bins, torch.broadcast_tensors(*unseen), strict=True)]

    def compute_error(self, qparams: Grid, clip_penalty: float = 1.0) -> float:
        clipping = sum(self.compute_clipping_error(torch.tensor([end])).item() for end in qparams.value_range if end)
        return clipping * clip_penalty + self.compute_rounding_error(torch.tensor(qparams.scale).double()).item()

    def compute_relative_error(self, qparams: Grid) -> float:
        """Return the relative RMS error under `qparams`, with all values weighted equally."""
        values, count = self.values.double(), self.count.double()
        squares = (values - values.clamp(*qparams.value_range)).square() + (values != 0) * qparams.scale**2 / 12
        return ((squares @ count) / (values.square() @ count).clamp_min(1e-100)).sqrt().item()

    def compute_clipped_fraction(self, qparams: Grid) -> float:
        low, high = qparams.value_range
        outside = (self.values < low - qparams.scale / 2) | (self.values > high + qparams.scale / 2)
        return (self.count[outside].sum() / self.count.sum().clamp_min(1)).item()

    def compute_histogram(self, bins: int) -> Tensor:
        """Return the counts in `bins` equal bins from `low` to `high`."""
        return torch.histogram(self.values, bins, range=(self.low, self.high), weight=self.count).hist


def get_clip_penalty(method: str, spec: TensorSpec) -> float:
    if method != "output":
        return 1.0
    return _LOW_BIT_CLIP_PENALTY if spec.bits < 8 else CLIP_PENALTY


def choose_range(distribution: Distribution, method: str, spec: TensorSpec) -> tuple[float, float]:
    """Return the minimum and the maximum value to represent. `method` is a value of the `ranges` option."""
    if method == "minmax" or distribution.low == distribution.high:
        return distribution.low, distribution.high
    if method == "percentile":
        return _choose_percentile_range(distribution)
    if method == "entropy":
        return _choose_entropy_range(distribution, spec.bits)
    ratio = _LOW_BIT_MIN_FRACTION if spec.bits < 8 or method == "mse" else _MIN_FRACTION
    sides = [distribution.estimate_abs_max(-1), distribution.estimate_abs_max(1)]
    sides = [(max(sides)[0], max(observed for _, observed in sides))] * 2 if spec.symmetric else sides
    lows, highs = -_list_range_ends(*sides[0], ratio), _list_range_ends(*sides[1], ratio)
    below, above = (distribution.compute_clipping_error(e) if e[0] else torch.zeros(len(e)) for e in (lows, highs))
    scales = (highs.double()[None, :] - lows[:, None]) / (2**spec.bits - 1)
    clipping = (below[:, None] + above[None, :]) * get_clip_penalty(method, spec)
    error = clipping + distribution.compute_rounding_error(scales)
    low, high = [int(error.diagonal().argmin())] * 2 if spec.symmetric else divmod(int(error.argmin()), len(highs))
    return lows[low].item(), highs[high].item()


def _list_range_ends(limit: float, observed: float, ratio: float) -> Tensor:
    return torch.logspace(math.log10(limit), math.log10(observed * ratio), _CANDIDATES) if observed else torch.zeros(1)


def choose_tensor_qparams(distribution: Distribution, method: str, spec: TensorSpec, node: Node) -> Grid:
    if isinstance(spec.grid, Fixed):
        low, high = spec.grid.low, spec.grid.high
        return spec.make_qparams((2 * max(-low, high) if spec.symmetric else high - low) / 2**spec.bits, low)
    low, high = choose_range(distribution, method, spec)
    if get_op(node) in (CLIP, RELU6):  # a runtime drops a clip only if the range lies strictly within it
        minimum, maximum = (end * (1 - 1e-7) for end in get_active_range(node))
        low, high = max(low, min(minimum, 0)), min(high, max(maximum, 0))
    if max(-low, high) < 1e-30:  # only zeros were observed
        high = 1.0
    scale = max(-low, high) / spec.quant_max if spec.symmetric else (high - low) / (2**spec.bits - 1)
    if not spec.power_of_two:
        return spec.make_qparams(scale, low)
    covering = math.floor(-math.log2(scale))
    positions = (covering, covering + 1) if method in ("output", "mse") else (covering,)
    candidates = [spec.make_qparams(2.0 ** -min(position, spec.position_range[1])) for position in positions]
    return min(candidates, key=lambda qparams: distribution.compute_error(qparams, get_clip_penalty(method, spec)))


def _choose_percentile_range(distribution: Distribution) -> tuple[float, float]:
    values, order = distribution.values.sort()
    fractions = distribution.count[order].double().cumsum(0) / distribution.count.double().sum()
    low, high = torch.searchsorted(fractions, torch.tensor([1 - _PERCENTILE, _PERCENTILE])).clamp_max(len(values) - 1)
    return min(0.0, values[low].item()), max(0.0, values[high].item())


def _choose_entropy_range(distribution: Distribution, bits: int) -> tuple[float, float]:
    """Clip at the magnitude for which the quantized histogram has the least KL divergence from the clipped one."""
    abs_max = max(-distribution.low, distribution.high)
    levels = 2 ** (bits - (distribution.low < 0))
    if levels > _ENTROPY_BINS // 2:
        return distribution.low, distribution.high
    # The observer's top bins are wider than these, so each is spread over its own width.
    spread = distribution.values.abs() * (1 + torch.linspace(-1, 1, 16)[:, None] / 256)
    weights = (distribution.count * (distribution.values != 0)).expand_as(spread).contiguous()
    counts = torch.histogram(spread.clamp_max(abs_max), _ENTROPY_BINS, range=(0, abs_max), weight=weights).hist.double()

    def compute_divergence(bin_count: int) -> float:
        clipped = counts[:bin_count].clone()
        clipped[-1] += counts[bin_count:].sum()
        level, filled = torch.arange(bin_count) * levels // bin_count, clipped > 0
        merged = (torch.bincount(level, counts[:bin_count]) / torch.bincount(level, filled.double()))[level][filled]
        p, q = clipped[filled] / clipped.sum(), merged / merged.sum()
        return (p * (p / q.clamp_min(1e-12)).log()).sum().nan_to_num(math.inf).item()

    threshold = min(range(_ENTROPY_BINS, max(levels, 128) - 1, -32), key=compute_divergence) * abs_max / _ENTROPY_BINS
    return max(distribution.low, -threshold), min(distribution.high, threshold)
