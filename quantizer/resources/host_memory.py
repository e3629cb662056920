"""Hold a GPU's cached tensors in pinned host memory, and copy them on streams that run beside the computation."""

import functools
import os
from dataclasses import dataclass

import torch
from torch import Tensor

from quantizer.resources.memory_usage import get_available_host_bytes

_HOST_FRACTION = 0.25  # of the available memory, for all processes of a machine. Pinned memory cannot be swapped


@dataclass(frozen=True)
class PinnedTensor:
    data: Tensor
    written: torch.cuda.Event | None = None  # the end of the copy from the device, if that is what fills `data`


def get_default_host_capacity() -> int:
    return int(get_available_host_bytes() * _HOST_FRACTION) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class HostMemory:
    """Up to `capacity` bytes of pinned memory for flat tensors of `device`. No method waits for the device."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.device, self.capacity, self.used_bytes = device, capacity, 0
        self._has_allocated, self._can_pin = False, True

    @functools.cached_property
    def _download_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @functools.cached_property
    def _upload_stream(self) -> torch.cuda.Stream:
        """A second stream, since downloads wait for the computation and uploads need not."""
        return torch.cuda.Stream(self.device)

    def allocate(self, element_count: int, dtype: torch.dtype) -> Tensor | None:
        """Return a pinned tensor that does not count towards `capacity`, or None if the system refuses to pin more."""
        if self._can_pin:
            try:
                self._has_allocated = True
                return torch.empty(element_count, dtype=dtype, device="cpu", pin_memory=True)
            except RuntimeError:
                self._can_pin = False
        return None

    def download(self, tensor: Tensor) -> PinnedTensor | None:
        """Start a copy of `tensor`, which the caller may free at once. Return None if it does not fit."""
        size = _count_allocated_bytes(tensor)
        if self.used_bytes + size > self.capacity or (data := self.allocate(len(tensor), tensor.dtype)) is None:
            return None
        self.used_bytes += size
        stream = self._download_stream
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            data.copy_(tensor, non_blocking=True)
        tensor.record_stream(stream)  # the allocator reuses its memory only after the copy
        return PinnedTensor(data, stream.record_event())

    def upload(self, pinned: PinnedTensor) -> Tensor:
        """Return a copy on the device. It is made while the kernels that are already queued run."""
        stream, compute_stream = self._upload_stream, torch.cuda.current_stream(self.device)
        if pinned.written is not None:
            stream.wait_event(pinned.written)
        with torch.cuda.stream(stream):  # which has its own blocks, so no queued kernel still uses the new one
            tensor = pinned.data.to(self.device, non_blocking=True)
        compute_stream.wait_stream(stream)
        tensor.record_stream(compute_stream)
        return tensor

    def release(self, pinned: PinnedTensor) -> None:
        """Stop counting a result of `download`. torch reuses its memory once the pending copies have ended."""
        self.used_bytes -= _count_allocated_bytes(pinned.data)

    def close(self) -> None:
        """Return the free blocks to the system, if torch can (2.11 cannot)."""
        if self._has_allocated and self._can_pin and hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache()


def _count_allocated_bytes(tensor: Tensor) -> int:
    """torch rounds a pinned block up to a power of two."""
    return 1 << (tensor.nbytes - 1).bit_length()
