"""Keep tensors in memory while they fit, and on disk when they do not. A GPU's go to the host's memory first."""

import bisect
import errno
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from quantizer.errors import BudgetError
from quantizer.resources.host_memory import HostMemory, PinnedTensor
from quantizer.util.digests import view_bytes
from quantizer.util.text import format_bytes

Extent = tuple[int, int]  # the start and the end of a byte range in the spill file

HANDLE_BYTES = 400  # of Python objects for each cached tensor, wherever the tensor is
_TENSOR_BYTES = 600  # in addition, while it is in memory
_MIN_EVICTED_BYTES = 2**16
_MIN_OFFLOADED_BYTES = 2**20  # autograd keeps smaller tensors itself
_TRAFFIC_INTERVAL = 2**23  # bytes between two calls of `on_traffic`
_DISK_RESERVE = 2**26  # left free for other programs
_IN_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")


def is_in_memory(directory: Path) -> bool:
    mounts = [x for x in psutil.disk_partitions(all=True) if directory.resolve().is_relative_to(x.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in _IN_MEMORY_FILE_SYSTEMS


def find_spill_directory(requested: str | os.PathLike[str] | None) -> Path:
    """Return `requested` or a default directory, which must be on disk: spilling to RAM would save no memory."""
    if requested is not None:
        try:
            Path(requested).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BudgetError(f"Cannot create spill_folder={requested}: {error.strerror}. Choose another.") from error
    home = os.path.expanduser("~")  # noqa: PTH111  (Path.home raises for a user without one, as in many containers)
    candidates = [tempfile.gettempdir(), "/var/tmp", home, "."] if requested is None else [os.fspath(requested)]
    for directory in map(Path, candidates):
        if directory.is_dir() and os.access(directory, os.W_OK) and not is_in_memory(directory):
            return directory
    tried = ", ".join(candidates)
    raise BudgetError(f"Set spill_folder to a writable directory on disk. Read-only or held in RAM: {tried}.")


class SpillFile:
    """An unlinked file, which only this process can read and which is deleted however the process ends."""

    def __init__(self, spill_folder: str | os.PathLike[str] | None) -> None:
        self.size = 0
        self._spill_folder = spill_folder
        self._file: IO[bytes] | None = None
        self._checked_size = 0  # up to which the disk is known to have space
        self._free: list[Extent] = []  # sorted, and not adjacent
        self.released: list[Extent] = []  # by finalizers, which may run in the middle of any method

    @functools.cached_property
    def directory(self) -> os.PathLike[str]:
        return find_spill_directory(self._spill_folder)

    def get_max_size(self) -> int:
        return max(0, shutil.disk_usage(self.directory).free - _DISK_RESERVE) + self.size

    def write(self, data: memoryview) -> tuple[Extent, ...]:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self.directory, buffering=0)  # noqa: SIM115
            extents = self._allocate(len(data))
            for start, end in extents:
                self._file.seek(start)
                part, data = data[: end - start], data[end - start :]
                while part:
                    part = part[self._file.write(part) :]
        except OSError as error:
            raise BudgetError(
                f"Cannot spill {format_bytes(self.size)} to {self.directory}: {error.strerror}. "
                "Choose another spill_folder, raise memory_budget, or use fewer samples."
            ) from error
        return extents

    def read(self, extents: tuple[Extent, ...], buffer: memoryview) -> None:
        assert self._file is not None
        for start, end in extents:
            self._file.seek(start)
            part, buffer = buffer[: end - start], buffer[end - start :]
            while part:
                if not (count := self._file.readinto(part)):  # type: ignore[attr-defined]
                    raise BudgetError(f"The spill file in {self.directory} was truncated.")
                part = part[count:]

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _allocate(self, size: int) -> tuple[Extent, ...]:
        """Allocate `size` bytes, from free extents first, so that the file is never larger than its peak content."""
        while self.released:
            self._reclaim(*self.released.pop())
        extents = []
        while size and self._free:
            start, end = self._free.pop(0)
            if end - start > size:
                self._free.insert(0, (start + size, end))
                end = start + size
            extents.append((start, end))
            size -= end - start
        if size:
            if self.size + size > self._checked_size:
                self._checked_size = min(self.get_max_size(), self.size + size + _DISK_RESERVE)
            extents.append((self.size, self.size + size))
            self.size += size
            if self.size > self._checked_size:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
        return tuple(extents)

    def _reclaim(self, start: int, end: int) -> None:
        index = bisect.bisect(self._free, (start, end))
        if index < len(self._free) and self._free[index][0] == end:
            end = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, end))


class TensorCache:
    """Holds up to `capacity` bytes of tensors on their device, and the rest in `host` or else in a spill file."""

    def __init__(
        self, capacity: int, spill_folder: str | os.PathLike[str] | None = None, host: HostMemory | None = None
    ) -> None:
        self.capacity, self.host = capacity, host
        self.resident_bytes = 0
        self.file = SpillFile(spill_folder)
        self.on_traffic: Callable[[], object] | None = None  # called every few megabytes, to monitor long loops
        self._traffic = 0
        self._evictable: weakref.WeakKeyDictionary[CachedTensor, None] = weakref.WeakKeyDictionary()

    def put(self, tensor: Tensor) -> "CachedTensor":
        """Cache `tensor`, which the caller must not modify afterwards."""
        cached = CachedTensor(self, tensor)
        if self.resident_bytes > self.capacity:
            cached.spill()
        elif tensor.nbytes >= _MIN_EVICTED_BYTES:
            self._evictable[cached] = None
        self.record_traffic(tensor.nbytes)
        return cached

    def resize(self, capacity: int) -> None:
        """Spill the newest tensors until the rest fit in `capacity`."""
        self.capacity = capacity
        while self.resident_bytes > capacity and self._evictable:
            self._evictable.popitem()[0].spill()

    def record_traffic(self, size: int) -> None:
        self._traffic += size
        if self._traffic >= _TRAFFIC_INTERVAL and self.on_traffic:
            self._traffic = 0
            self.on_traffic()

    def close(self) -> None:
        self.on_traffic = None
        self.file.close()
        if self.host:
            self.host.close()


class CachedTensor:
    """A handle that returns its tensor in the same layout from wherever it is, and frees it when deleted."""

    __slots__ = ("__weakref__", "_cache", "_dense", "_device", "_extents", "_order", "_pinned", "dtype", "shape")

    def __init__(self, cache: TensorCache, tensor: Tensor) -> None:
        self._cache = cache
        self._dense: Tensor | None = None
        self._pinned: PinnedTensor | None = None
        self._extents: tuple[Extent, ...] = ()
        strides = tensor.stride()
        order = tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
        self.shape, self.dtype, self._device, self._order = _intern((tensor.shape, tensor.dtype, tensor.device, order))
        dense = tensor.detach().permute(order).contiguous().as_strided((tensor.numel(),), (1,))
        # A slice would keep its entire storage alive.
        self._dense = dense.clone() if dense.untyped_storage().nbytes() > dense.nbytes else dense.detach()
        cache.resident_bytes += self._dense.nbytes + _TENSOR_BYTES

    def get(self) -> Tensor:
        dense = (self._load() if self._dense is None else self._dense).view([self.shape[dim] for dim in self._order])
        return dense.permute([self._order.index(dim) for dim in range(dense.ndim)])

    def spill(self) -> None:
        if self._dense is not None and self._dense.numel():
            self._pinned = host.download(self._dense) if (host := self._get_host()) else None
            if self._pinned is None:
                self._extents = self._cache.file.write(view_bytes(self._dense.cpu()))
            self._drop_memory()

    def _get_host(self) -> HostMemory | None:
        return host if (host := self._cache.host) and self._device.type == host.device.type else None

    def _load(self) -> Tensor:
        """Return the spilled elements. A GPU's are read into pinned memory, so that the host does not wait for it."""
        self._cache.record_traffic(self.shape.numel() * self.dtype.itemsize)
        host = self._get_host()
        if host and self._pinned:
            return host.upload(self._pinned)
        staging = host.allocate(self.shape.numel(), self.dtype) if host else None
        dense = torch.empty(self.shape.numel(), dtype=self.dtype, device="cpu") if staging is None else staging
        self._cache.file.read(self._extents, view_bytes(dense))
        return host.upload(PinnedTensor(dense)) if host and staging is not None else dense.to(self._device)

    def _drop_memory(self) -> None:
        if self._dense is not None:
            self._cache.resident_bytes -= self._dense.nbytes + _TENSOR_BYTES
            self._dense = None

    def __del__(self) -> None:
        self._drop_memory()
        self._cache.file.released.extend(self._extents)
        if self._pinned and self._cache.host:
            self._cache.host.release(self._pinned)


def load_value(value: Any) -> Any:
    return value.get() if isinstance(value, CachedTensor) else value


@functools.lru_cache(maxsize=4096)
def _intern(description: tuple) -> tuple:
    """Return one shared copy of `description`, since there can be a million handles."""
    return description


def offload_saved_tensors(cache: TensorCache) -> saved_tensors_hooks:
    """Return a context in which autograd saves large tensors for the backward pass in `cache`."""

    def pack(tensor: Tensor) -> Any:
        is_small = isinstance(tensor, torch.nn.Parameter) or tensor.nbytes < _MIN_OFFLOADED_BYTES
        return tensor.detach() if is_small else cache.put(tensor)

    return saved_tensors_hooks(pack, load_value)
