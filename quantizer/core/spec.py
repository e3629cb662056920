"""A target's constraints on a quantized tensor, before its scale is known."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor
from torch.fx import Node

from quantizer.core.qparams import Grid, get_quant_range, quantize_to_range

# x86 processors without VNNI add pairs of uint8 x int8 products in 16 bits, and 255 * 128 is the maximum that fits.
# Depthwise kernels widen each product first.
X86_MAX_PAIR_SUM = 128
X86_MAX_WEIGHT = X86_MAX_PAIR_SUM // 2


@dataclass(frozen=True)
class Free:
    """Calibration or finetuning chooses the scale."""


@dataclass(frozen=True)
class Fixed:
    """The integers divide `low` to `high` evenly. `Fixed(0, 1)` suits a sigmoid, with a scale of 1/256 at 8 bits."""

    low: float
    high: float


@dataclass(frozen=True)
class Shared:
    """The tensor has the quantization parameters of `leader`."""

    leader: Node


@dataclass(frozen=True)
class Derived:
    """For a bias: its scale is that of the layer's input times that of its weights."""


@dataclass(frozen=True)
class TensorSpec:
    bits: int = 8
    signed: bool = True
    symmetric: bool = True  # whether the zero point is 0
    per_channel: bool = False  # whether each output channel has a scale of its own
    power_of_two: bool = False  # whether scales must be 2**-position
    rounding: str = "half_even"  # one of `ROUNDINGS`
    grid: Free | Fixed | Shared | Derived = field(default_factory=Free)
    largest_code: int = 2**31  # the maximum magnitude, where a kernel cannot use the full range of `bits`
    max_pair_sum: int | None = None  # the same for the sum of weights 0 and 1 of a row, of 2 and 3, and so on
    position_range: tuple[float, float] = (-math.inf, math.inf)  # of fix positions, for powers of two
    min_scale: Tensor | float = 1e-12  # of weights
    block_size: int | None = None  # how many consecutive inputs of a row share a scale; see `QuantizedTensor`
    half_precision_scales: bool = False  # whether the scales of blocks must be exact in float16 and in bfloat16

    def __post_init__(self) -> None:
        if (self.symmetric and not self.signed) or (self.power_of_two and not self.symmetric):
            raise ValueError("signed=False requires symmetric=False, and power_of_two=True requires symmetric=True.")

    @property
    def quant_min(self) -> int:
        return max(get_quant_range(self.bits, self.signed)[0], -self.largest_code)

    @property
    def quant_max(self) -> int:
        return min(get_quant_range(self.bits, self.signed)[1], self.largest_code)

    @property
    def half_range(self) -> float:
        """The approximate number of quantized values on each side of zero."""
        return (self.quant_max - self.quant_min) / 2

    @property
    def is_low_bit(self) -> bool:
        """Whether there are so few quantized values that clipping the largest weights lowers the error."""
        return self.quant_max < 63

    def quantize(self, x: Tensor, scale: Tensor) -> Tensor:
        """Return the integers nearest to `x / scale`, for a symmetric tensor."""
        return quantize_to_range(x, scale, self.quant_min, self.quant_max, self.rounding)

    def make_qparams(self, scale: float, lowest: float = 0.0) -> Grid:
        """Return parameters with this `scale`. Unless they are symmetric, `quant_min` represents `lowest`."""
        zero_point = 0 if self.symmetric else self.quant_min + round(-lowest / scale)
        return Grid(scale, zero_point, self.bits, self.signed, self.rounding)


@dataclass(frozen=True)
class DynamicSpec:
    """How a kernel quantizes a linear layer's float input to 8 bits at run time: with a scale for each token."""

    symmetric: bool = True  # if not, each token also has a zero point
    block_size: int | None = None  # if set, this many channels of a token share a scale, or a block of the weights


def compute_pair_sums(rows: Tensor) -> Tensor:
    """Return the sums along the last dimension that `max_pair_sum` limits."""
    return rows[..., :-1:2] + rows[..., 1::2]


def fit_constant_qparams(values: Tensor, spec: TensorSpec) -> Grid:
    """Return parameters that cover `values`. A power-of-two scale is used if it is more exact, as for integers."""
    low, high = min(values.min().item(), 0), max(values.max().item(), 0)
    scale = max(-low, high) / spec.quant_max if spec.symmetric else (high - low) / (spec.quant_max - spec.quant_min)
    scale = scale or 1.0
    candidates = [spec.make_qparams(scale, low), spec.make_qparams(2.0 ** np.ceil(np.log2(scale)), low)]
    return min(candidates, key=lambda qparams: (qparams.fake_quantize(values.float()) - values).square().sum().item())


def promote_qparams(qparams: Grid, spec: TensorSpec, scale_ratio: int | None = None) -> Grid:
    """Return 16-bit parameters that represent all values of `qparams`, with a scale `scale_ratio` times smaller."""
    if qparams.bits == spec.bits:
        return qparams
    scale_ratio = scale_ratio or (128 if spec.symmetric else 256)  # the largest that fits
    zero_point = 0 if spec.symmetric else qparams.zero_point * scale_ratio
    return replace(qparams, scale=qparams.scale / scale_ratio, zero_point=zero_point, bits=16)
