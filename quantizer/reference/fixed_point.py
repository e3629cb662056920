"""Fixed-point tensors. Scales are known before the data is, so they become integer multipliers and shifts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from quantizer.core.qparams import Grid

_PRECISION = 24  # bits of a multiplier or a real constant: as many as a float32 holds
GUARD_BITS = 12  # bits kept below the larger scale when two unrelated scales are added
_MAX_BITS = 61  # bits that a product may take in an int64


@dataclass(frozen=True)
class FixedPoint:
    """The real tensor `int_data * scale`."""

    int_data: np.ndarray  # int64
    scale: Any  # a number, or an array that broadcasts against `int_data`
    qparams: Grid | None = None  # None for an accumulator. `int_data` excludes the zero point

    @classmethod
    def from_float(cls, value: Any) -> "FixedPoint":
        """Convert a constant or an unquantized input, at a power-of-two scale that fits its largest element."""
        if isinstance(value, FixedPoint):
            return value
        real = np.asarray(value, np.float64)
        scale = 2.0 ** (int(np.frexp(np.abs(real).max(initial=0))[1]) - _PRECISION)
        return cls(np.rint(real / scale).astype(np.int64), scale)

    @classmethod
    def from_qparams(cls, qparams: Grid, real: Any) -> "FixedPoint":
        """Quantize real numbers, in float32 as a host would."""
        x = np.asarray(real, np.float32) / np.float32(qparams.scale)
        half = np.float32(0.5)
        rounded = {"half_even": np.rint(x), "half_up": np.floor(x + half), "half_away": np.trunc(x + half * np.sign(x))}
        return cls(rounded[qparams.rounding].clip(*qparams.centered_range).astype(np.int64), qparams.scale, qparams)

    def dequantize(self) -> np.ndarray:
        return np.asarray(self.int_data * self.scale, np.float32)

    def replace_data(self, int_data: np.ndarray) -> "FixedPoint":
        return FixedPoint(int_data, self.scale, self.qparams)

    def rescale(self, scale: Any, rounding: str = "half_even") -> np.ndarray:
        """Return the integers at `scale`, by a multiplication and a shift, or a shift alone for a power of two."""
        fraction, exponent = np.frexp(np.asarray(self.scale / scale, np.float64))
        bits = np.where(fraction == 0.5, 1, _PRECISION)
        multiplier = np.rint(np.ldexp(fraction, bits)).astype(np.int64)
        int_data, dropped = drop_low_bits(self.int_data, _MAX_BITS - int(bits.max()))
        return _shift_right(int_data * multiplier, (bits - exponent - dropped).astype(np.int64), rounding)

    def requantize(self, qparams: Grid) -> "FixedPoint":
        int_data = self.rescale(qparams.scale, qparams.rounding)
        return FixedPoint(np.clip(int_data, *qparams.centered_range), qparams.scale, qparams)

    def unify_scale(self) -> "FixedPoint":
        """Return the tensor with one scale for all elements, as data movement ops need."""
        return self if np.ndim(self.scale) == 0 else align_scales([self])[0]

    def __add__(self, other: "FixedPoint") -> "FixedPoint":
        first, second = align_scales([self, other])
        return FixedPoint(first.int_data + second.int_data, first.scale)

    def __neg__(self) -> "FixedPoint":
        return FixedPoint(-self.int_data, self.scale)

    def __mul__(self, other: "FixedPoint") -> "FixedPoint":
        (first, dropped), (second, also_dropped) = (drop_low_bits(x.int_data, _MAX_BITS // 2) for x in (self, other))
        return FixedPoint(first * second, self.scale * other.scale * 2.0 ** (dropped + also_dropped))


def align_scales(tensors: list[FixedPoint]) -> list[FixedPoint]:
    """Return `tensors` at one scale. This is lossless if their scales differ by powers of two."""
    scales = np.concatenate([np.ravel(x.scale) for x in tensors])
    are_power_of_two_apart = (np.frexp(scales / scales[0])[0] == 0.5).all()
    scale = scales.min() if are_power_of_two_apart else scales.max() / 2**GUARD_BITS
    abs_max = max(np.abs(x.int_data).max(initial=0) * np.max(x.scale) for x in tensors)
    scale *= 2.0 ** max(0, int(np.frexp(abs_max / scale)[1]) - (_MAX_BITS - 1))
    qparams = tensors[0].qparams if all(x.qparams == tensors[0].qparams for x in tensors) else None
    return [FixedPoint(x.rescale(scale), float(scale), qparams) for x in tensors]


def get_bit_length(int_data: np.ndarray) -> int:
    return int(np.abs(int_data).max(initial=0)).bit_length()


def drop_low_bits(int_data: np.ndarray, bits: int) -> tuple[np.ndarray, int]:
    """Drop the low bits that would overflow a product, and return how many those were."""
    dropped = max(0, get_bit_length(int_data) - bits)
    return int_data >> dropped, dropped


def _shift_right(x: np.ndarray, right: np.ndarray, rounding: str) -> np.ndarray:
    """Return `x / 2**right`, rounded. A shift to the left saturates."""
    left, right = np.clip(-right, 0, _MAX_BITS), np.clip(right, 0, _MAX_BITS + 2)
    if left.any():
        limit = np.int64(2**_MAX_BITS) >> left
        x = np.clip(x, -limit, limit) << left
    floor = x >> right
    remainder, half = x - (floor << right), np.int64(1) << np.maximum(right - 1, 0)
    up_on_tie = {"half_up": True, "half_away": x > 0, "half_even": floor & 1 == 1}[rounding]
    return floor + ((remainder > half) | ((remainder == half) & up_on_tie))
