"""Collect streaming statistics of activations, in memory that does not grow with the data."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from quantizer.resources.process_group import ProcessGroup

# A sample has at least one block for each channel and this many in total, and more while few samples have been seen.
_MIN_TOTAL_BLOCKS, _WARMUP_SAMPLES = 256, 64
_VECTOR_WIDTH = 64  # torch vectorizes a maximum over this many adjacent columns, and handles a remainder one by one
_MIN_BLOCK_SIZE = 24
_MIN_SCALE = 2.0**-100
_MIN_PENDING_ELEMENTS = 2**14  # of the summaries that are binned together
_GPU_PENDING_RATIO = 4  # a GPU bins this many times more at once, since it pays for each launch rather than for size
_MAX_PENDING_ENDS = 64
_MIN_TAIL = 0.2  # of the extreme, when there is one sample and so no spread to measure


class AbsMaxObserver:
    """A hook that tracks only the absolute maximum. It reads results from a GPU only every few calls."""

    def __init__(self) -> None:
        self._magnitude = 0.0
        self._pending: list[Tensor] = []

    def __call__(self, x: Tensor) -> None:
        if x.numel():  # in memory order, since `aminmax` copies a tensor that is not contiguous
            self._pending += x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).aminmax()
        if len(self._pending) >= _MAX_PENDING_ENDS:
            self._flush_pending()

    @property
    def magnitude(self) -> float:
        """The absolute maximum so far."""
        self._flush_pending()
        return self._magnitude

    def _flush_pending(self) -> None:
        if self._pending:
            self._magnitude = max([self._magnitude, *map(abs, torch.stack(self._pending).tolist())])
            self._pending = []

    def finalize(self, ranks: ProcessGroup) -> None:
        self._magnitude = ranks.max_scalar(self.magnitude)


class Observer:
    """Per-channel extremes and a histogram, updated by a hook on one node.

    Bins are the leading bits of a float16, so they are logarithmic and need no range in advance. Binning is slow, so
    each block of values contributes only its maximum, its minimum, and one value weighted to represent the rest.
    That is unbiased, and exact in the far tails, which determine the ranges.
    """

    def __init__(
        self, axis: int | None, channels: int, device: torch.device, *, fine: bool = False, rectified: bool = False
    ) -> None:
        """If `rectified`, no value is negative."""
        self.axis, self.rectified = axis, rectified
        self.shift = 3 if fine else 8
        self.scale = _MIN_SCALE  # values are binned as multiples of it. It follows the absolute maximum
        self.bins = 2 ** (16 - self.shift)
        # Adjacent channels mostly hit the same few bins, so this order keeps their updates in the same cache lines.
        self._counts = torch.zeros(self.bins, channels, device=device)
        self._has_counts, self._one = False, torch.ones(1, device=device)
        self.low = torch.full((channels,), math.inf, device=device)
        self.high = torch.full((channels,), -math.inf, device=device)
        self.extreme_sums = torch.zeros(2, channels, device=device)  # sums of each sample's lowest and highest
        # The two most extreme samples of each channel, as distances from zero: [rank, below and above, channels].
        self.top_extremes = torch.zeros(2, 2, channels, device=device)
        self.sample_count = 0
        middle = self.bins // 2 * channels
        self._middle_bins = torch.arange(middle, middle + channels, dtype=torch.int32, device=device)
        # Summaries of several batches are binned together, since torch's call overhead dominates for small tensors.
        self._pending: list[Tensor] = []
        self._pending_elements = 0
        ratio = 1 if device.type == "cpu" else _GPU_PENDING_RATIO
        self._max_pending_elements = ratio * max(_MIN_PENDING_ELEMENTS, self._counts.numel() // 2)
        self._layout = (0, 0, 0)  # of the pending summaries: block count, block size and position count

    @property
    def counts(self) -> Tensor:
        """The histograms: [channels, bins]."""
        return self._counts.T

    def __call__(self, x: Tensor) -> None:
        if not x.numel():
            return
        sample_count = x.shape[0] if x.ndim > 1 and self.axis != 0 else 1
        channels = 1 if self.axis is None else x.shape[self.axis]
        rows = (x if self.axis is None else x.movedim(self.axis, -1)).reshape(sample_count, -1, channels)
        positions = rows.shape[1]
        self.sample_count += sample_count
        blocks = self._count_blocks(positions, channels)
        size = positions // blocks if blocks else 0
        if (blocks, size, positions) != self._layout:
            self._flush_pending()
        self._layout = (blocks, size, positions)
        summary = self._summarize_blocks(rows, blocks, size) if blocks else rows.clone()
        self._pending.append(summary)
        self._pending_elements += summary.numel()
        if self._pending_elements > self._max_pending_elements:
            self._flush_pending()

    def _summarize_blocks(self, rows: Tensor, blocks: int, size: int) -> Tensor:
        """Return two elements of each block, the blocks' maxima, their minima, and the rows that are in no block."""
        (sample_count, positions, channels), (sample_stride, stride, channel_stride) = rows.shape, rows.stride()
        strides = (sample_stride, blocks * stride, stride, channel_stride)  # a block's elements are strided
        grouped = rows.as_strided((sample_count, size, blocks, channels), strides)
        highs = grouped.amax(1)
        lows = torch.zeros_like(highs) if self.rectified else grouped.amin(1)
        parts = [grouped.select(1, size // 3), grouped.select(1, 2 * size // 3), highs, lows]
        return torch.cat([*parts, rows[:, size * blocks :]] if positions > size * blocks else parts, 1)

    def _count_blocks(self, positions: int, channels: int) -> int:
        multiple = _VECTOR_WIDTH // math.gcd(_VECTOR_WIDTH, channels) if positions > 512 else 1
        blocks = -(-_MIN_TOTAL_BLOCKS // channels) * max(1, _WARMUP_SAMPLES >> (self.sample_count - 1).bit_length())
        return min(-(-blocks // multiple) * multiple, positions // _MIN_BLOCK_SIZE)

    def _flush_pending(self) -> None:
        if not self._pending:
            return
        (blocks, size, _), pending = self._layout, self._pending
        summaries = torch.cat(pending) if len(pending) > 1 else pending[0]
        self._pending, self._pending_elements = [], 0
        exact = summaries[:, 2 * blocks :]
        lows, highs = exact.amin(1), exact.amax(1)
        self.low, self.high = torch.minimum(self.low, lows.amin(0)), torch.maximum(self.high, highs.amax(0))
        self.extreme_sums += torch.stack([lows.sum(0), highs.sum(0)])
        self.top_extremes = _find_top_two(torch.cat([self.top_extremes, torch.stack([lows.neg_(), highs], 1)]))
        if 0 < (magnitude := self.magnitude) < math.inf:
            self._raise_scale(2.0 ** (math.frexp(magnitude)[1] - 3))
        if blocks:
            self._add_counts(_select_uncounted(*summaries[:, : 4 * blocks].split(blocks, 1)), size - 2)
        self._add_counts(exact, 1)

    def _raise_scale(self, scale: float) -> None:
        """Rebin the counts for a larger `scale`. Both scales are powers of two, so bins map onto bins."""
        if scale > self.scale and self._has_counts:
            index = torch.arange(self.bins, device=self._counts.device)
            values = self._get_bin_edges(index).nan_to_num_(0, 0, 0)
            moved = self._find_bins(values * (self.scale / scale)) + self.bins // 2
            self._counts = torch.zeros_like(self._counts).index_add_(0, moved.long(), self._counts)
        self.scale = max(self.scale, scale)

    def _get_bin_edges(self, index: Tensor, offset: int = 0) -> Tensor:
        """Return the float16 value at `offset` within each bin, in multiples of the scale."""
        return ((index - self.bins // 2 << self.shift) + offset).short().view(torch.half).float()

    def _find_bins(self, multiples: Tensor) -> Tensor:
        """Return the bin of each multiple of the scale, relative to the middle bin."""
        return multiples.half().view(torch.int16).bitwise_right_shift_(self.shift)

    def _add_counts(self, rows: Tensor, weight: int) -> None:
        index = self._find_bins(rows * (1 / self.scale)).int()
        index = torch.add(self._middle_bins, index, alpha=rows.shape[-1], out=index).flatten()
        self._counts.view(-1).index_add_(0, index, self._one.expand(len(index)), alpha=weight)
        self._has_counts = True

    def get_extremes(self) -> Tensor:
        """Return this rank's extremes so far, as distances from zero: [below and above, channels]."""
        self._flush_pending()
        return self.top_extremes[0]

    def finalize(self, ranks: ProcessGroup) -> None:
        """Reduce the statistics over all ranks, and move them to the CPU."""
        self._flush_pending()
        self._raise_scale(ranks.max_scalar(self.scale))
        self._counts = ranks.all_reduce_sum(self._counts).cpu()
        self.low, self.high = -ranks.all_reduce_max(-self.low).cpu(), ranks.all_reduce_max(self.high).cpu()
        self.extreme_sums = ranks.all_reduce_sum(self.extreme_sums).cpu()
        sample_count = int(ranks.sum_scalar(self.sample_count))
        self.sample_count = max(1, sample_count)
        self.top_extremes = _find_top_two(torch.cat(ranks.all_gather(self.top_extremes.cpu())))
        if not sample_count:
            self.low, self.high = torch.zeros_like(self.low), torch.zeros_like(self.high)

    @property
    def magnitude(self) -> float:
        """The absolute maximum so far."""
        return self.top_extremes[0].max().item()

    @cached_property
    def nonempty_bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The channel, value and count of each nonempty bin. Valid after `finalize`."""
        used = self._counts.amax(1).nonzero()[:, 0]
        counts = self._counts[used].T.contiguous()
        channel, index = counts.nonzero().unbind(1)
        low, high = self.low.index_select(0, channel), self.high.index_select(0, channel)
        edges = (self._get_bin_edges(used, offset) * self.scale for offset in (0, 2**self.shift - 1))
        inner, outer = (edge.index_select(0, index).clamp_(low, high) for edge in edges)
        # A channel's outermost bin is moved towards its extreme, which is known exactly.
        last = (outer == high) | (outer == low)
        value = torch.where(inner == 0, 0, torch.where(last, (inner + 3 * outer) / 4, (inner + outer) / 2))
        return channel, value, counts[channel, index]

    def estimate_tails(self) -> tuple[Tensor, Tensor]:
        """Return the mean distance by which unseen data that exceeds a channel's extreme does so, below and above.

        In an exponential tail, the extreme of n samples lies log(n) such distances beyond that of a single sample.
        """
        extremes = torch.stack([self.low.clamp_max(0), self.high.clamp_min(0)])
        lengths = (extremes - self.extreme_sums / self.sample_count).abs() / max(1, math.log(self.sample_count))
        below, above = (lengths + extremes.abs() * _MIN_TAIL / self.sample_count) * (extremes != 0)
        return below, above

    def compute_variance(self) -> Tensor:
        channel, value, count = self.nonempty_bins
        value, count = value.double(), count.double()
        zeros = count.new_zeros(len(self.low))
        total, first, second = (zeros.index_add(0, channel, count * value**power) for power in range(3))
        return (second / total - (first / total) ** 2).nan_to_num(0).clamp_min(0)


def _compare(function: Callable[..., Tensor], x: Tensor, other: Tensor | float) -> Tensor:
    """Return a comparison as floats. On a CPU, Boolean results and `torch.where` are not vectorized."""
    return function(x, other, out=x.new_empty(x.shape))


def _select_uncounted(one: Tensor, other: Tensor, highs: Tensor, lows: Tensor) -> Tensor:
    """Return `one`, but `other` where `one` is the block's maximum or minimum, which have their own counts."""
    is_low = _compare(torch.eq, one, lows).mul_(_compare(torch.ne, one, 0))  # a zero is rarely the only one
    return torch.lerp(one, other, torch.maximum(is_low, _compare(torch.eq, one, highs), out=is_low))


def _find_top_two(values: Tensor) -> Tensor:
    """Return `topk(2, 0).values` of columns that hold two nonnegative values, without its slow loop on a CPU."""
    if not values.is_cpu:
        return values.topk(2, 0).values
    first = values.amax(0)
    is_lower = _compare(torch.lt, values, first)
    is_repeated = is_lower.sum(0) < len(values) - 1
    return torch.stack([first, torch.where(is_repeated, first, is_lower.mul_(values).amax(0))])
