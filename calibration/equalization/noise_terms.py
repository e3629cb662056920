"""The output error that each quantizer causes, as a function of the equalization scales.

Rounding adds noise of variance scale² / 12, which the sensitivities convert to output error. The functions take the
scales twice, as `up` and as `down = 1 / up`, to separate their rising and falling gradients. Terms of one kind are
computed together, since a network has hundreds of small ones.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

NORM_ORDER = 16  # a norm of this order approximates the maximum

ErrorFunction = Callable[[Tensor, Tensor], Tensor]  # from `up` and `down` to one error for each term


@dataclass
class ActivationNoise:
    """The error from rounding a tensor with per-tensor quantization parameters."""

    indices: Tensor  # of each channel's scale
    ranges: Tensor  # below and above zero: [2, channels]
    sensitivity: Tensor
    levels: int

    @staticmethod
    def combine_terms(terms: Sequence["ActivationNoise"]) -> ErrorFunction:
        index, sensitivity = _concatenate_fields(terms, "indices", "sensitivity")
        ranges, levels = torch.cat([term.ranges for term in terms], 1), torch.tensor([term.levels for term in terms])
        channels = _Segments(len(term.indices) for term in terms)

        def compute_errors(up: Tensor, down: Tensor) -> Tensor:
            maxima = ranges * up[index]
            abs_max = channels.amax(maxima.detach()).clamp_min(1e-100)
            powers = (maxima / abs_max[:, channels.ids]).clamp_min(1e-8) ** NORM_ORDER
            norms = channels.sum(powers) ** (1 / NORM_ORDER) * abs_max
            return (norms.sum(0) / levels) ** 2 / 12 * channels.sum(sensitivity * down[index] ** 2)

        return compute_errors


@dataclass
class WeightNoise:
    """The error from rounding a layer's weights."""

    inputs: Tensor  # indices of their scales: [groups, inputs]
    outputs: Tensor  # [groups, outputs]
    powers: Tensor  # (|weight| / abs_max) ** NORM_ORDER, summed over the kernel: [groups, outputs, inputs]
    abs_max: float
    variance: Tensor  # of the inputs
    sensitivity: Tensor  # of the outputs
    levels: float
    per_channel: bool

    @property
    def indices(self) -> Tensor:
        return _concatenate([self.inputs] if self.per_channel else [self.inputs, self.outputs])

    @staticmethod
    def combine_terms(terms: Sequence["WeightNoise"]) -> ErrorFunction:
        inputs, variance = _concatenate_fields(terms, "inputs", "variance")
        outputs, sensitivity = _concatenate_fields(terms, "outputs", "sensitivity")
        rows = _Segments(term.outputs.numel() for term in terms)
        group_rows = _Segments(len(group) for term in terms for group in term.outputs)
        group_columns = _Segments(len(group) for term in terms for group in term.inputs)
        is_per_channel = torch.tensor([term.per_channel for term in terms])[rows.ids]
        step_variances = torch.tensor([(term.abs_max / term.levels) ** 2 / 12 for term in terms], dtype=torch.float64)

        def compute_errors(up: Tensor, down: Tensor) -> Tensor:
            columns = (down[inputs] ** NORM_ORDER).split([term.inputs.numel() for term in terms])
            products = (t.powers.bmm(c.view(len(t.powers), -1, 1)) for t, c in zip(terms, columns, strict=True))
            maxima = _concatenate(products)
            shared = rows.sum(maxima * up[outputs] ** NORM_ORDER)[rows.ids] ** (2 / NORM_ORDER) * down[outputs] ** 2
            squared_range = torch.where(is_per_channel, maxima ** (2 / NORM_ORDER), shared)
            energy = group_columns.sum(variance * up[inputs] ** 2)[group_rows.ids]
            return rows.sum(sensitivity * squared_range * energy) * step_variances

        return compute_errors


@dataclass
class ActivationError:
    """The error of scales through a smooth activation: small ones widen its nonlinear region, large ones narrow it."""

    indices: Tensor
    downscaling: Tensor
    upscaling: Tensor
    best: Tensor  # the scales that cause no error

    def compute_channel_errors(self, up: Tensor, down: Tensor) -> Tensor:
        """Return each channel's error. `up` and `down` hold the scales of these channels only."""
        up, down = up / self.best, down * self.best
        widening, sharpening = (down - 1).clamp_min(0) ** 2 * down.sqrt(), (1 - 1 / up).clamp_min(0) ** 2
        return self.downscaling * widening + self.upscaling * sharpening

    @staticmethod
    def combine_terms(terms: Sequence["ActivationError"]) -> ErrorFunction:
        combined = ActivationError(*_concatenate_fields(terms, "indices", "downscaling", "upscaling", "best"))
        channels, index = _Segments(len(term.indices) for term in terms), combined.indices
        return lambda up, down: channels.sum(combined.compute_channel_errors(up[index], down[index]))


Term = ActivationNoise | WeightNoise | ActivationError


def make_error_function(terms: Iterable[Term]) -> ErrorFunction:
    by_kind: dict[type, list] = {}
    for term in terms:
        by_kind.setdefault(type(term), []).append(term)
    functions = [group[0].combine_terms(group) for group in by_kind.values()]
    return lambda up, down: sum((function(up, down).sum() for function in functions), up.new_zeros(()))


def compute_gradients(error: ErrorFunction, scales: Tensor) -> tuple[float, Tensor, Tensor]:
    """Return the total `error`, and the rising and the falling part of its gradient by the log of each scale."""
    with torch.enable_grad():
        up, down = scales.clone().requires_grad_(), (1 / scales).requires_grad_()
        total = error(up, down) + 0 * up[0]  # there may be no terms
        rising, falling = torch.autograd.grad(total, (up, down), materialize_grads=True)
    return total.item(), rising * scales, falling / scales


class _Segments:
    """Reduces consecutive segments of a tensor's last dimension, of given lengths."""

    def __init__(self, lengths: Iterable[int]) -> None:
        counts = torch.tensor(list(lengths))
        self.count, self.ids = len(counts), torch.repeat_interleave(counts)

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(*values.shape[:-1], self.count).scatter_add(-1, self.ids.expand_as(values), values)

    def amax(self, values: Tensor) -> Tensor:
        start = values.new_zeros(*values.shape[:-1], self.count)
        return start.scatter_reduce(-1, self.ids.expand_as(values), values, "amax")


def _concatenate_fields(terms: Sequence[Term], *names: str) -> list[Tensor]:
    return [_concatenate(getattr(term, name) for term in terms) for name in names]


def _concatenate(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
