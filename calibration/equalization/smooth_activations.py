"""Pass equalization scales through hardswish, SiLU and the like, for targets that cannot rescale around them.

These equal ReLU except in a nonlinear region near zero. To scale f(x) by `s`, the preceding layer computes
s (gain x + shift). That is nearly exact if a channel's values avoid the region, or span only a short interval of it.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.observers import Observer
from quantizer.graph.ops import to_function

_ITERATIONS = 4  # of Gauss-Newton
_UNSEEN_POINTS = 8  # that represent unseen data in each channel
_LARGE_SCALE = 16.0  # at which the activation is effectively ReLU
_NONLINEAR_RADIUS = 5  # the nonlinear region lies within this distance of zero
_SUBSTITUTE_SCALES = (0.8, 0.9, 1.0, 1.1, 1.2, 1.35, 1.5)
_GAIN_RANGE = (0.25, 2)


class ActivationFit:
    """Fits a gain and a shift for each channel of an activation, on its observed inputs."""

    def __init__(self, node: Node, observer: Observer, substitute: Callable[[Tensor], Tensor] | None = None) -> None:
        """If `substitute` is given, it replaces the node's function and is fitted to that function's outputs."""
        self._function, self._channel_count = substitute or to_function(node), len(observer.low)
        channel, value, count = observer.nonempty_bins
        weight = count / observer.counts.sum(1).clamp_min(1)[channel]
        # Unseen data gets the weight of one more sample, spread over the range and beyond it.
        below, above = (2 * tail + 0.5 for tail in observer.estimate_tails())
        unseen = torch.lerp(observer.low - below, observer.high + above, torch.linspace(0, 1, _UNSEEN_POINTS)[:, None])
        self._channel = torch.cat([channel, torch.arange(self._channel_count).repeat(_UNSEEN_POINTS)])
        self._x = torch.cat([value, unseen.flatten()])
        self._weight = torch.cat([weight, torch.full((unseen.numel(),), 1 / observer.sample_count / _UNSEEN_POINTS)])
        self._expected = to_function(node)(self._x)

    def compute_nonlinear_fraction(self) -> Tensor:
        return self._average_channels(self._x.abs() < _NONLINEAR_RADIUS)

    def find_best_scales(self) -> Tensor:
        """Return each channel's best scale, which matches a substitute's nonlinear region to the original's."""
        candidates = torch.tensor(_SUBSTITUTE_SCALES)[:, None].expand(-1, self._channel_count)
        errors = torch.stack([self._compute_errors(scales, self.fit_gain_shift(scales)) for scales in candidates])
        return candidates[:, 0][errors.argmin(0)].double()

    def compute_upscaling_error(self) -> Tensor:
        """Return each channel's mean squared error at a large scale."""
        scales = torch.full((self._channel_count,), _LARGE_SCALE)
        return self._compute_errors(scales, self.fit_gain_shift(scales))

    def fit_gain_shift(self, scales: Tensor) -> Tensor:
        """Return each channel's gain and shift, [2, channels], by Gauss-Newton steps with backtracking."""
        best = torch.tensor([[1.0], [0.0]]).repeat(1, self._channel_count)
        min_errors, rate = self._compute_errors(scales, best), torch.ones_like(scales)
        for _ in range(_ITERATIONS):
            gain_shift = best + rate * self._compute_step(scales, best)
            gain_shift[0].clamp_(*_GAIN_RANGE)
            errors = self._compute_errors(scales, gain_shift)
            better = errors < min_errors
            best, min_errors = gain_shift.where(better, best), errors.where(better, min_errors)
            rate = rate.where(better, rate / 3)
        return best

    def _compute_step(self, scales: Tensor, gain_shift: Tensor) -> Tensor:
        with torch.enable_grad():
            inputs = self._transform_inputs(gain_shift).requires_grad_()
            outputs = self._compute_outputs(scales, inputs)
            (slope,) = torch.autograd.grad(outputs.sum(), inputs)
        x, descent, curvature = self._x, slope * (self._expected - outputs), slope**2 + 1e-3
        terms = (curvature, curvature * x, curvature * x * x, descent, descent * x)
        n, first, second, p, px = map(self._average_channels, terms)
        gain = (px - p * first / n) / (second - first**2 / n).clamp_min(1e-6 * second)
        return torch.stack([gain, (p - gain * first) / n])

    def _transform_inputs(self, gain_shift: Tensor) -> Tensor:
        gain, shift = gain_shift[:, self._channel]
        return gain * self._x + shift

    def _compute_outputs(self, scales: Tensor, inputs: Tensor) -> Tensor:
        scales = scales[self._channel]
        return self._function(scales * inputs) / scales

    def _compute_errors(self, scales: Tensor, gain_shift: Tensor) -> Tensor:
        outputs = self._compute_outputs(scales, self._transform_inputs(gain_shift))
        return self._average_channels((outputs - self._expected) ** 2)

    def _average_channels(self, values: Tensor) -> Tensor:
        return torch.bincount(self._channel, self._weight * values, self._channel_count)
