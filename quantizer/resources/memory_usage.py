"""Measure what a call adds to the memory of the host or of a GPU. Neither resets a counter that the caller may read."""

import ctypes
import functools
import os
import re
import sys
import threading
from pathlib import Path

import psutil
import torch

_SAMPLING_SECONDS = 0.004
# The files of a cgroup that hold its limit and its usage, in version 2 and in version 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current"),
    ("", "memory.high", "memory.current"),  # beyond it, the kernel throttles the process heavily
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)
_get_process = functools.cache(psutil.Process)  # constructing one takes longer than querying it


class MemoryUsage:
    """Tracks the peak. A thread samples it until the call raises the system's high-water mark, which is exact."""

    def __init__(self) -> None:
        release_free_heap()  # so that a plan does not depend on free blocks left by earlier work
        self._baseline = self._sampled_peak = self._get_used_bytes()
        self._initial_mark = self._get_high_water_mark()
        self._closed = threading.Event()
        self._sampler = threading.Thread(target=self._sample_peak, name="quantizer memory", daemon=True)
        self._sampler.start()

    def measure_usage(self) -> int:
        """Return the bytes added so far, and update the peak."""
        used = self._get_used_bytes()
        self._sampled_peak = max(self._sampled_peak, used)
        return used - self._baseline

    def measure_peak(self) -> int:
        self.measure_usage()
        mark = self._get_high_water_mark()
        return max(self._sampled_peak, mark if mark > self._initial_mark else 0) - self._baseline

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._sampler:  # a finalizer can run on any thread
            self._sampler.join()

    def _sample_peak(self) -> None:
        while not self._closed.wait(_SAMPLING_SECONDS) and not 0 < self._initial_mark < self._sampled_peak:
            self.measure_usage()

    def get_available_bytes(self) -> int:
        return get_available_host_bytes()

    def release_memory(self) -> None:
        self.measure_usage()
        release_free_heap()

    def _get_used_bytes(self) -> int:
        return _get_process(os.getpid()).memory_info().rss

    def _get_high_water_mark(self) -> int:
        """Return this process's high-water mark, or 0 if the system does not report one."""
        status = Path("/proc/self/status")
        match = re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes()) if status.exists() else None
        return int(match[1]) * 1024 if match else 0


class DeviceUsage(MemoryUsage):
    """Tracks a GPU's memory. A `limit` also caps torch's allocator, which then empties its cache to stay below it."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._fraction = torch.cuda.get_per_process_memory_fraction(self._index)
        if limit is not None:
            fraction = (self._get_used_bytes() + limit) / torch.cuda.mem_get_info(self._index)[1]
            torch.cuda.set_per_process_memory_fraction(min(self._fraction, fraction), self._index)
        super().__init__()

    def close(self) -> None:
        super().close()
        torch.cuda.set_per_process_memory_fraction(self._fraction, self._index)

    def get_available_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0]

    def release_memory(self) -> None:
        self.measure_usage()
        torch.cuda.empty_cache()

    def _sample_peak(self) -> None:
        """Do nothing: reserved memory falls only in `release_memory`, which measures it first."""

    def _get_used_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._index)

    def _get_high_water_mark(self) -> int:
        return torch.cuda.max_memory_reserved(self._index)


def release_free_heap() -> None:
    """Release the freed blocks that glibc keeps resident, which would count against the budget."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def get_available_host_bytes(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still allocate, under the limits of the machine and of its cgroups."""
    limits = [psutil.virtual_memory().available]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        for controller, limit_name, usage_name in _CGROUP_FILES:
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                directories = (root / "sys/fs/cgroup" / controller / level for level in (group, *group.parents))
                limits += [_get_cgroup_available(directory, limit_name, usage_name) for directory in directories]
    return max(0, min(limits))


def _get_cgroup_available(directory: Path, limit_name: str, usage_name: str) -> int:
    try:
        limit, usage = (int((directory / name).read_text()) for name in (limit_name, usage_name))
        details = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group here, or a limit of "max"
        return sys.maxsize
    return limit - usage + int(details.get("total_inactive_file", details.get("inactive_file", 0)))
