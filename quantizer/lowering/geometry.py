"""Window geometry and kernel rewrites for convolutions and pools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from quantizer.lowering.unsupported import require_supported


class Window(NamedTuple):
    """A sliding window along one spatial axis. The default is the identity."""

    kernel: int = 1
    stride: int = 1
    pad_before: int = 0
    pad_after: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padding(self) -> tuple[int, int]:
        return self.pad_before, self.pad_after

    def count_outputs(self, input_size: int) -> int:
        return (input_size + sum(self.padding) - self.span) // self.stride + 1

    def count_unread(self, input_size: int) -> int:
        """Return how many elements of the padded input follow the last window."""
        return (input_size + sum(self.padding) - self.span) % self.stride

    def trim_padding(self, input_size: int) -> "Window":
        """Return the window without the end padding that no output reads."""
        return self._replace(pad_after=max(0, self.pad_after - self.count_unread(input_size)))


def expand_setting(setting: int | Sequence[int], rank: int) -> list[int]:
    """Return one value of `setting` for each of `rank` spatial axes."""
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * rank if len(values) == 1 else values


def build_windows(
    rank: int, kernel: Any, stride: Any, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Window]:
    """Return the window of each spatial axis for ATen's arguments. `ceil_mode` becomes end padding.

    With `ceil_mode`, the last window may extend past `padding`, provided that it starts within the input.
    """
    settings = [expand_setting(x, rank) for x in (kernel, stride or kernel, padding, padding, dilation)]
    require_supported(all(isinstance(value, int) for setting in settings for value in setting))
    windows = list(map(Window, *settings))
    return [x._replace(pad_after=min(x.pad_after + x.stride, x.span) - 1) for x in windows] if ceil_mode else windows


def pair_padding(pads: Sequence[int], rank: int = 0) -> list[tuple[int, int]]:
    """Convert the `pads` of `F.pad` to (before, after) for each padded axis, and for at least `rank` axes."""
    return [(0, 0)] * (rank - len(pads) // 2) + list(zip(pads[::2], pads[1::2], strict=True))[::-1]


def dilate_kernel(weight: Tensor, dilation: Any, output_padding: Any) -> Tensor:
    """Insert zeros into a convolution's `weight` so that it needs neither `dilation` nor `output_padding`."""
    rank = weight.ndim - 2
    windows = build_windows(rank, weight.shape[2:], 1, output_padding, dilation)
    result = weight.new_zeros(*weight.shape[:2], *(x.span + x.pad_after for x in windows))
    kernel_index: Any = (..., *(slice(0, x.span, x.dilation) for x in windows))
    result[kernel_index] = weight
    return result


def swap_channel_axes(weight: Tensor, groups: int) -> Tensor:
    """Return a transposed convolution's `weight` with the output channels on axis 0."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
