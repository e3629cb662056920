"""Keep the memory that a call adds to the process within a limit."""

import gc
import math
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import torch
from tqdm import tqdm

from quantizer.errors import BudgetError
from quantizer.resources.host_memory import HostMemory, get_default_host_capacity
from quantizer.resources.memory_usage import DeviceUsage, MemoryUsage
from quantizer.resources.process_group import ProcessGroup
from quantizer.resources.tensor_cache import TensorCache, find_spill_directory
from quantizer.util.text import format_bytes

TRACER_BYTES = 190 * 10**6  # the modules that torch.export imports and the kernels that it pages in
_DEFAULT_FRACTION = 0.5  # of the available memory
_DEFAULT_CACHE_BYTES = 700 * 10**6  # on the CPU, a larger tensor cache is hardly faster than the system's file cache
_RESERVED_BYTES = 48 * 10**6  # code that is paged in later, and the libraries' own buffers
# On a GPU: cuBLAS's workspaces for the forward and the backward thread, and the solvers' larger temporary blocks.
_DEVICE_RESERVED_BYTES = 256 * 10**6
_MAX_RETAINED_HEAP = 128 * 10**6  # of growth beyond one step, after which freed blocks are released within any budget
_MAX_FRAGMENTATION = 50 * 10**6  # that one step leaves in the heap; very large blocks are mapped separately


@dataclass(frozen=True)
class MemoryPlan:
    workspace: int  # bytes that one micro-batch needs and then frees
    retained: int = 0  # bytes that accumulate in memory over the run
    cache: int = 0  # bytes that the tensor cache holds at its peak, in memory or on disk
    solver: int = 0  # bytes that solving one layer needs and then frees

    @classmethod
    def from_parts(cls, plans: Iterable["MemoryPlan"]) -> "MemoryPlan":
        """Combine the plans of parts that are processed one after another."""
        plans = list(plans)
        workspace = max((part.workspace for part in plans), default=0)
        solver = max((part.solver for part in plans), default=0)
        return cls(workspace, sum(part.retained for part in plans), sum(part.cache for part in plans), solver)

    def __str__(self) -> str:
        working = max(self.workspace, self.solver) + self.retained
        return f"{format_bytes(working)} of working memory, {format_bytes(self.cache)} of caches"


def get_loaded_tracer_bytes() -> int:
    """Return the bytes of torch's tracer that this process has already loaded, and that a new process would add."""
    return TRACER_BYTES * 7 // 8 if "torch._dynamo" in sys.modules else 0


class Budget:
    """Measures the memory that the call has added, and gives the tensor cache what the plan does not need."""

    def __init__(
        self, user_limit: int | None, spill_folder: str | os.PathLike[str] | None, device: torch.device
    ) -> None:
        """`user_limit` is the `memory_budget` option in bytes."""
        self.device, self.user_limit = device, user_limit
        self._is_gpu = device.type == "cuda"
        host = HostMemory(device, get_default_host_capacity()) if self._is_gpu else None
        self.cache = TensorCache(0, spill_folder, host)
        if spill_folder is not None:
            find_spill_directory(spill_folder)
        self._usage = DeviceUsage(device, self.user_limit) if self._is_gpu else MemoryUsage()
        self._close_usage = weakref.finalize(self, self._usage.close)  # also if the budget is garbage-collected
        self._loaded_tracer_bytes = get_loaded_tracer_bytes() if device.type == "cpu" else 0
        free = self._usage.get_available_bytes()
        self.limit = self.user_limit or int(free * _DEFAULT_FRACTION)
        self._hard_limit = self.user_limit or free
        self._step_bytes = 0  # the maximum bytes added between two calls of `enforce_budget`
        self._batch_bytes = 0  # the same while no layer is solved
        self._capacity = 0  # of the tensor cache, as planned
        self._released_usage = 0  # outside the tensor cache, after `_release_if_needed` last released memory
        self.cache.on_traffic = lambda: self._release_if_needed(self._batch_bytes)

    @property
    def peak(self) -> int:
        return self._usage.measure_peak()

    def measure_usage(self) -> int:
        return self._usage.measure_usage()

    def require_minimum(self, min_bytes: int, rough_plan: MemoryPlan) -> None:
        """Reject a budget below `min_bytes` before any work, and suggest one from `rough_plan`."""
        if min_bytes > self._hard_limit:
            self._reject_budget(max(min_bytes, self._add_overhead(rough_plan.workspace) + rough_plan.retained))

    def measure_transient(self) -> int:
        """Return the peak so far minus the memory that is still in use."""
        self._usage.release_memory()
        return self.peak - self.measure_usage()

    def reserve(self, plan: MemoryPlan, min_bytes: int = 0) -> None:
        """Size the tensor cache for `plan`, or reject the budget and suggest one of at least `min_bytes`."""
        self._batch_bytes = self._add_overhead(plan.workspace)
        self._step_bytes = self._add_overhead(max(plan.workspace, plan.solver))
        required = self._measure_required_bytes(plan)
        if required > self._hard_limit:  # too slow to do every time
            gc.collect()
            required = self._measure_required_bytes(plan)
        if max(required, min_bytes) > self._hard_limit:
            self._reject_budget(max(required, int(1.1 * min_bytes)))
        self.limit = max(self.limit, required)
        spare = self.limit - required
        # With headroom for freed memory, it need not be released and faulted in again at every step.
        capacity = spare - min(spare // 2, plan.workspace)
        if self.user_limit is None and self.device.type == "cpu":
            capacity = min(capacity, _DEFAULT_CACHE_BYTES)
        if plan.cache > capacity:
            capacity = max(capacity, self._compute_unspillable_bytes(plan.cache, required))
        self.limit = max(self.limit, required + capacity)
        self._capacity = capacity
        self.cache.resize(capacity)

    def enforce_budget(self, *, streaming: bool = False) -> None:
        """Make sure that the next step fits, by shrinking the tensor cache if the plan was too low.

        If `streaming`, the next step is a micro-batch, which may need less memory than a solve.
        """
        if self._release_if_needed(self._batch_bytes if streaming else self._step_bytes):
            available = self.limit - self._step_bytes - self.measure_usage()
            self.cache.resize(max(0, min(self._capacity, self.cache.resident_bytes + available)))
            if available < 0:
                self._usage.release_memory()

    def prepare_solve(self) -> None:
        self._release_if_needed(self._step_bytes)

    def close(self) -> None:
        self.cache.close()
        self._close_usage()

    def _measure_required_bytes(self, plan: MemoryPlan) -> int:
        def measure() -> int:
            return self.measure_usage() - self.cache.resident_bytes + plan.retained + self._step_bytes

        # On a GPU, releasing free blocks waits for all kernels, and allocating them again is slow.
        if not self._is_gpu or measure() + plan.workspace + plan.cache > self.limit:
            self._usage.release_memory()
        return measure()

    def _add_overhead(self, workspace: int) -> int:
        reserved = _DEVICE_RESERVED_BYTES if self._is_gpu else _RESERVED_BYTES
        return workspace + min(workspace // 2, _MAX_FRAGMENTATION) + reserved

    def _release_if_needed(self, step_bytes: int) -> bool:
        """Return whether a step of `step_bytes` would have exceeded the limit."""
        usage = self.measure_usage()
        exceeds, growth = usage + step_bytes > self.limit, usage - self.cache.resident_bytes - self._released_usage
        if exceeds or (not self._is_gpu and growth > step_bytes + _MAX_RETAINED_HEAP):
            self._usage.release_memory()
            self._released_usage = self.measure_usage() - self.cache.resident_bytes
        return exceeds

    def _compute_unspillable_bytes(self, cache_bytes: int, required: int) -> int:
        """Return the part of `cache_bytes` that does not fit on disk, if it fits in memory beside `required` bytes."""
        try:
            disk = self.cache.file.get_max_size()
            problem = f"{self.cache.file.directory} has {format_bytes(disk)} free. Choose another spill_folder."
        except BudgetError as error:
            disk, problem = 0, str(error)
        cache_bytes -= self.cache.host.capacity // 2 if self.cache.host else 0  # its blocks may be half empty
        if (spilled := cache_bytes + required - self._hard_limit) > disk:
            raise BudgetError(
                f"The caches need {format_bytes(spilled)} of disk. {problem} Or use fewer samples, "
                f'or set memory_budget="{self._suggest_budget(required + cache_bytes - disk)}".'
            )
        return cache_bytes - disk

    def _suggest_budget(self, required: int) -> str:
        """Return a budget with a margin that also covers a new process."""
        return f"{math.ceil(((required + self._loaded_tracer_bytes) * 1.04 + 20e6) / 10**7) * 10}MB"

    def _reject_budget(self, required: int) -> NoReturn:
        limit = ("memory_budget=" if self.user_limit else "The free memory of ") + format_bytes(self._hard_limit)
        suggestion = f'memory_budget="{self._suggest_budget(required)}"'
        raise BudgetError(f"{limit} is below this model's estimated peak. It needs {suggestion} or higher.")


@dataclass(frozen=True)
class Resources:
    """The resources that all stages of one call share."""

    budget: Budget
    ranks: ProcessGroup
    progress: bool

    def make_progress_bar(self, description: str, total: float) -> tqdm:
        layout = "{desc:<44.44} {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left"
        return tqdm(desc=description, total=total, bar_format=layout, leave=False, disable=not self.progress)
