"""Quantization parameters, and the rounding of real values to integers."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quantizer.util.records import declare_saved_keys

# Each works in place. With power-of-two scales ties are common, so the mode matters.
ROUNDINGS = {
    "half_even": lambda x: x.round_(),
    "half_up": lambda x: x.add_(0.5).floor_(),
    "half_away": lambda x: x.add_(x.sign(), alpha=0.5).trunc_(),
}


def quantize_to_range(
    x: Tensor, scale: Tensor | float, low: float, high: float, rounding: str = "half_even", *, overwrite: bool = False
) -> Tensor:
    """Return `x / scale`, rounded and clamped to `low`..`high`, in a float dtype. `overwrite` works in place."""
    return ROUNDINGS[rounding](x.div_(scale) if overwrite else torch.div(x, scale)).clamp_(low, high)


def get_quant_range(bits: int, signed: bool) -> tuple[int, int]:
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


def to_fix_position(scale: float) -> int:
    """Return p for a `scale` of 2**-p."""
    return round(-math.log2(scale))


@declare_saved_keys("scale zero_point bits signed rounding")
@dataclass(frozen=True)
class Grid:
    """The quantization parameters of one tensor: real value = (integer - zero_point) * scale."""

    scale: float
    zero_point: int
    bits: int
    signed: bool
    rounding: str = "half_even"

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", float(np.float32(self.scale)))  # as runtimes store it

    @property
    def quant_range(self) -> tuple[int, int]:
        return get_quant_range(self.bits, self.signed)

    @property
    def centered_range(self) -> tuple[int, int]:
        low, high = self.quant_range
        return low - self.zero_point, high - self.zero_point

    @property
    def value_range(self) -> tuple[float, float]:
        low, high = self.centered_range
        return low * self.scale, high * self.scale

    def quantize_centered(self, x: Tensor, *, overwrite: bool = False) -> Tensor:
        """Return the quantized values minus `zero_point`."""
        return quantize_to_range(x, self.scale, *self.centered_range, self.rounding, overwrite=overwrite)

    def quantize_bounds(self, low: float, high: float) -> tuple[int, int]:
        """Apply `quantize_centered` to two numbers. It uses NumPy, since torch may be tracing."""
        first, last = np.clip(np.rint(np.array([low, high], np.float32) / np.float32(self.scale)), *self.centered_range)
        return int(first), int(last)

    def fake_quantize(self, x: Tensor, *, overwrite: bool = False) -> Tensor:
        return self.quantize_centered(x, overwrite=overwrite).mul_(self.scale)


def make_fix_qparams(position: int, rounding: str = "half_up") -> Grid:
    return Grid(2.0**-position, 0, 8, signed=True, rounding=rounding)
