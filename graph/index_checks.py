"""Check indices before a GPU reads them.

Synthetic inputs may index outside a table. A CPU raises an error that the caller handles. CUDA fails an assertion on
the device instead, after which every CUDA call of the process fails.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from quantizer.graph.capture.torch_compat import DispatchMode

_TABLE_OPS = {"embedding", "embedding_bag", "embedding_bag_forward_only"}  # (table, indices, ...)
# (input, dim, indices, ...), with whether an index may count from the end.
_AXIS_OPS = dict.fromkeys(["gather", "scatter", "scatter_add", "scatter_reduce"], False)
_AXIS_OPS |= dict.fromkeys(["index_select", "index_add", "index_copy", "index_reduce"], False) | {"index_fill": True}
_SUBSCRIPT_OPS = {"index", "index_put", "index_put_impl"}  # (input, indices or None for each leading dimension, ...)


def check_device_indices(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which an index out of range raises an IndexError, if any of `tensors` is on a GPU."""
    return IndexCheckMode() if any(tensor.is_cuda for tensor in tensors) else contextlib.nullcontext()


class IndexCheckMode(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for indices, size, allows_negative in _iterate_indices(func.__name__.split(".")[0].strip("_"), args):
            if indices.numel() and not indices.is_meta:
                low, high = torch.stack(indices.aminmax()).tolist()
                if low < -size * allows_negative or high >= size:
                    raise IndexError(f"{func} got indices from {low} to {high} for a dimension of size {size}.")
        return func(*args, **(kwargs or {}))


def _iterate_indices(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, bool]]:
    """Yield each tensor of indices, the size that it indexes, and whether an index may be negative."""
    if name in _TABLE_OPS:
        yield args[1], len(args[0]), False
    elif name == "take":
        yield args[1], args[0].numel(), True
    elif name in _AXIS_OPS:
        yield args[2], args[0].shape[args[1]] if args[0].ndim else 1, _AXIS_OPS[name]
    elif name in _SUBSCRIPT_OPS:
        dim = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask:
                yield indices, args[0].shape[dim], True
            dim += indices.ndim if is_mask else 1
