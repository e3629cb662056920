"""Fit each output's scale and bias to the error after a ReLU, which hides the error of negative outputs.

An error before a ReLU shifts the mean after it. That matters once activations have fewer than 8 bits.
"""

import torch
from torch import Tensor

from quantizer.finetune.solvers.gptq import MAX_SCALE_CHANGE

_LINEAR_WEIGHT = 0.04  # of the error before the ReLU, since unseen inputs may fall on its other side


def compute_errors(outputs: Tensor, targets: Tensor, limit: float | None) -> Tensor:
    """Return each element's squared error: with `limit`, after a ReLU whose quantized output saturates there."""
    linear = (outputs - targets).square_()
    if limit is None:
        return linear
    return (outputs.clamp(0, limit) - targets.relu()).square_().add_(linear, alpha=_LINEAR_WEIGHT)


def compute_moments(centered: Tensor, mean: Tensor, targets: Tensor, limit: float) -> Tensor:
    """Return the sums with which `solve_gain_and_shift` minimizes `compute_errors` of `centered + mean`.

    `centered` and `targets` are [groups, rows, outputs], and `mean` is [groups, outputs].
    """
    outputs = centered + mean[:, None]
    is_active = (outputs > 0) & (outputs < limit)
    descent = (targets.relu() - outputs).mul_(is_active).add_(targets - outputs, alpha=_LINEAR_WEIGHT)
    curvature = is_active + _LINEAR_WEIGHT
    weighted = curvature * centered
    return torch.stack([x.sum(1) for x in (curvature, weighted, weighted * centered, descent, descent * centered)])


def solve_gain_and_shift(moments: Tensor, *, with_gain: bool) -> tuple[Tensor, Tensor]:
    """Return one Gauss-Newton step: the relative change of each output's scale, and the change of its mean."""
    weight, x, xx, descent, descent_x = moments
    gain = ((descent_x - descent * x / weight) / (xx - x * x / weight)).nan_to_num_(0, 0, 0)
    gain = gain.clamp_(-MAX_SCALE_CHANGE, MAX_SCALE_CHANGE) * with_gain
    return gain, ((descent - gain * x) / weight).nan_to_num_(0, 0, 0)
