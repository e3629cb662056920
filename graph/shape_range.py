"""The range of input shapes in calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantizer.util.records import declare_saved_keys

Shapes = list[list[int]]


@declare_saved_keys("first minimum maximum")
@dataclass(frozen=True)
class ShapeRange:
    """The shapes of the first call, and the minimum and the maximum of each size over all calls."""

    first: Shapes
    minimum: Shapes
    maximum: Shapes

    @classmethod
    def from_shapes(cls, shapes: Sequence[Sequence[int]]) -> "ShapeRange":
        listed = [list(shape) for shape in shapes]
        return cls(listed, listed, listed)

    def merge(self, other: "ShapeRange") -> "ShapeRange":
        minimum = [list(map(min, a, b)) for a, b in zip(self.minimum, other.minimum, strict=True)]
        maximum = [list(map(max, a, b)) for a, b in zip(self.maximum, other.maximum, strict=True)]
        return ShapeRange(self.first, minimum, maximum)

    def find_varied_dims(self) -> list[list[int]]:
        """Return, for each input, the dimensions that had more than one size."""
        pairs = zip(self.minimum, self.maximum, strict=True)
        return [[dim for dim, size in enumerate(low) if size != high[dim]] for low, high in pairs]

    def is_exceeded_by(self, shapes: Sequence[Sequence[int]]) -> bool:
        pairs = zip(shapes, self.maximum, strict=True)
        return any(size > limit for shape, limits in pairs for size, limit in zip(shape, limits, strict=True))
