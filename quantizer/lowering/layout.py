"""Tracks the order in which a file stores each tensor's axes, so that a transpose is emitted only where required."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

Shape = tuple[int, ...]
NHWC = (0, 2, 3, 1)
CHANNELS_LAST = {3: (0, 2, 1), 4: NHWC}  # by rank


@dataclass(frozen=True, eq=False)
class LayoutValue(ABC):
    """A torch tensor in a file. Axis `i` of the stored `tensor` is torch's axis `order[i]`."""

    tensor: Any
    order: Shape

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        """The shape in torch's axis order."""
        return tuple(self.tensor.shape[self.get_stored_axis(axis)] for axis in range(self.ndim))

    def get_stored_axis(self, axis: int) -> int:
        return self.order.index(axis % self.ndim)

    def to_stored_order[T](self, per_axis: Sequence[T]) -> list[T]:
        return [per_axis[axis] for axis in self.order]

    def permute(self, dims: Sequence[int]) -> Self:
        """Apply torch's permute. It changes only `order`, and emits nothing."""
        dims = [dim % self.ndim for dim in dims]
        return replace(self, order=tuple(map(dims.index, self.order)))

    def transpose(self, first: int = 0, second: int = -1) -> Self:
        dims = list(range(self.ndim))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(dims)

    def to_layout(self, order: Sequence[int] | None = None) -> Self:
        """Return the value with its axes stored in `order`, by default torch's."""
        order = tuple(range(self.ndim) if order is None else order)
        return self._emit_transpose(order, [self.get_stored_axis(axis) for axis in order])

    @abstractmethod
    def _emit_transpose(self, order: Shape, permutation: list[int]) -> Self:
        """Apply `permutation` to the stored axes, which gives the layout `order`."""
