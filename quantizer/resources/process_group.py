"""Collective operations that do nothing in a single process, so that the engine has one code path."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantizer.errors import OptionError, QuantizationError, summarize_error

_MIN_SHARD_SIZE = 8  # outputs for each rank: solving fewer is faster than sending them


class ProcessGroup:
    """The processes that share one quantization.

    They communicate over a separate gloo group, whatever the default group's backend is. A rank that fails closes it,
    so the others fail too instead of waiting, and the caller's group is not left in the middle of a collective.
    """

    def __init__(self, distributed: bool = False, device: torch.device | None = None) -> None:
        if distributed and not (dist.is_available() and dist.is_initialized()):
            raise OptionError("distributed=True needs torch.distributed.init_process_group(), under torchrun.")
        self.world_size = dist.get_world_size() if distributed else 1
        self.rank = dist.get_rank() if distributed else 0
        self.bytes_reduced = self.bytes_broadcast = 0
        self._device = device
        self._group: Any = None
        if self.world_size > 1:
            if "cpu:gloo" in dist.get_backend_config():  # creating a group would wait for a rank that has died
                self._run_collective(dist.all_reduce, torch.zeros(1))
            self._group = dist.new_group(backend="gloo")

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None  # dropping the last reference closes its connections

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        return self._all_reduce(tensor, "SUM")

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        return self._all_reduce(tensor, "MAX")

    def sum_scalar(self, number: float) -> float:
        return self.all_reduce_sum(torch.tensor(float(number), dtype=torch.float64)).item()

    def max_scalar(self, number: float) -> float:
        return self.all_reduce_max(torch.tensor(number, dtype=torch.float64)).item()

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. For small values without tensors."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        self._run_collective(dist.all_gather_object, values, value)
        return values

    def broadcast[T](self, value: T, source: int = 0) -> T:
        """Return the `value` of rank `source`. Different processors can solve the same equations differently.

        Tensors on the source's GPU are moved to this rank's.
        """
        if self.world_size == 1:
            return value
        buffer = io.BytesIO()
        if self.rank == source:
            torch.save(value, buffer)
        payload = [buffer.getvalue()]
        self._run_collective(dist.broadcast_object_list, payload, source)
        self.bytes_broadcast += len(payload[0])
        if self.rank == source:
            return value
        return torch.load(io.BytesIO(payload[0]), self._map_location, weights_only=False)

    def map_shards(self, function: Callable[[slice], Sequence[Tensor]], count: int) -> Sequence[Tensor]:
        """Apply `function` to this rank's shard of `count` outputs, and concatenate all results on dimension 1."""
        if self.world_size == 1 or count < _MIN_SHARD_SIZE * self.world_size:
            return function(slice(None))
        shard = slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)
        results = []
        for local in function(shard):
            full = local.new_zeros(len(local), count, *local.shape[2:])
            full[:, shard] = local
            results.append(self.all_reduce_sum(full))
        return results

    def run_synchronized[T](self, function: Callable[[], T]) -> T:
        """Run `function`, which must contain no collective. If it fails on any rank, raise on all of them."""
        try:
            result = function()
        except Exception as error:
            self.all_gather(f"Rank {self.rank} failed with {summarize_error(error)}")
            raise
        if failure := next(filter(None, self.all_gather("")), None):
            raise QuantizationError(failure)
        return result

    def _map_location(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" or self._device is None else storage.to(device=self._device)

    def _all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        if self.world_size == 1:
            return tensor
        buffer = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._run_collective(dist.all_reduce, buffer, getattr(dist.ReduceOp, operation))
        self.bytes_reduced += buffer.nbytes
        return buffer.to(tensor.device)

    def _run_collective(self, function: Callable[..., Any], *args: Any) -> None:
        try:
            function(*args, group=self._group)
            return
        except RuntimeError as error:
            reason = summarize_error(error)
        # Raised outside the handler: the first error's traceback would keep the group open, and a third rank waiting.
        raise QuantizationError(f"Rank {self.rank} lost contact with another rank, which failed or died ({reason}).")
