"""Snapshots the state that modules keep between calls. A graph is stateless, so changes to it limit capture."""

import argparse
import collections
import copy
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quantizer.graph.capture.torch_compat import INTERNAL_ATTRIBUTES, get_registered_members

CONTAINERS = (dict, list, set, collections.deque)
MISSING = object()


class ModuleState:
    """A snapshot of the attributes and buffers of a module and its children."""

    def __init__(self, root: nn.Module) -> None:
        self._attributes: list[tuple[str, nn.Module, dict[str, Any]]] = []
        self._contents: dict[int, tuple[str, Any, Any]] = {}
        for path, module in root.named_modules():
            prefix = f"{path}." if path else ""
            attributes = _get_attributes(module)
            self._attributes.append((prefix, module, attributes))
            for name, value in attributes.items():
                self._snapshot(prefix + name, value)

    def find_change(self) -> str | None:
        """Return the name of an attribute or buffer that differs from the snapshot."""
        for prefix, module, before in self._attributes:
            current = _get_attributes(module)
            for name in (*before, *current):
                if not is_equal(current.get(name, MISSING), before.get(name, MISSING)):
                    return prefix + name
        return next((name for name, live, saved in self._contents.values() if not is_equal(live, saved)), None)

    def restore(self) -> None:
        for _, module, before in self._attributes:
            for name in _get_attributes(module).keys() - before.keys():
                del vars(module)[name]
            vars(module).update(before)
        for _, live, saved in self._contents.values():
            if isinstance(live, CONTAINERS) or not is_equal(live, saved):
                restore_contents(live, saved)

    def _snapshot(self, name: str, value: Any) -> None:
        if id(value) in self._contents or isinstance(value, nn.Parameter):
            return
        if isinstance(value, Tensor):
            self._contents[id(value)] = (name, value, value.detach().clone())
        elif isinstance(value, (np.ndarray, *CONTAINERS)):
            self._contents[id(value)] = (name, value, copy.copy(value))
        elif is_plain_object(value):
            self._snapshot(name, vars(value))
        if isinstance(value, (tuple, *CONTAINERS)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._snapshot(f"{name}.{key}".replace("_buffers.", ""), item)


def find_cached_sizes(root: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the attributes that hold a shape, such as the input size for which a detector cached its anchors."""
    return [(module, name) for module in root.modules() for name, x in vars(module).items() if type(x) is torch.Size]


def collect_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Return all tensors of `root` and its children by path, including those that `state_dict` omits."""
    tensors: dict[str, Tensor] = {}

    def visit(name: str, value: Any, enclosing: tuple[int, ...]) -> None:
        if isinstance(value, Tensor):
            tensors[name] = value
        elif id(value) not in enclosing:
            for key, item in _iterate_members(value):
                visit(f"{name}.{key}".removeprefix("."), item, (*enclosing, id(value)))

    visit("", root, ())
    return tensors


def _iterate_members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        excluded = {*INTERNAL_ATTRIBUTES, "_buffers"}
        attributes = {name: item for name, item in vars(value).items() if name not in excluded}
        return itertools.chain(*(members.items() for members in get_registered_members(value)), attributes.items())
    if isinstance(value, tuple | list | collections.deque):
        return enumerate(value)
    return value.items() if isinstance(value, dict) else vars(value).items() if is_plain_object(value) else ()


def is_plain_object(value: Any) -> bool:
    """Return whether `value` is an object that a model may store tensors in, unlike a logger, lock or function."""
    if isinstance(value, nn.Module | Tensor | type) or not hasattr(value, "__dict__"):
        return False
    library = type(value).__module__.partition(".")[0]
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    return is_namespace or (library not in sys.stdlib_module_names and library != "torch")


def _get_attributes(module: nn.Module) -> dict[str, Any]:
    # Weight norm, spectral norm and pruning set the weight anew on each call, from parameters named after it.
    names = get_registered_members(module)[0].keys()
    excluded = INTERNAL_ATTRIBUTES | {name.rpartition("_")[0] for name in names if name.endswith(("_orig", "_v"))}
    return {name: value for name, value in vars(module).items() if name not in excluded}


def is_equal(a: Any, b: Any) -> bool:
    """Return whether `a` and `b` hold the same values. Parameters and objects of other types compare by identity."""
    if a is b:
        return True
    if isinstance(a, int | float | np.generic) and isinstance(b, int | float | np.generic):
        return bool(a == b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not (isinstance(a, nn.Parameter) or isinstance(b, nn.Parameter)) and _is_equal_tensor(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_equal(value, b[key]) for key, value in a.items())
    if isinstance(a, tuple | list | collections.deque):
        return len(a) == len(b) and all(map(is_equal, a, b))
    return isinstance(a, str | bytes | set | torch.device | types.MethodType) and a == b


def _is_equal_tensor(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device, a.layout) != (b.shape, b.dtype, b.device, b.layout):
        return False
    if a.is_meta or a.is_nested:
        return True
    if a.layout is not torch.strided:  # the dense form may not fit in memory
        a, b = a.to_sparse_coo().coalesce(), b.to_sparse_coo().coalesce()
        return is_equal((a.indices(), a.values()), (b.indices(), b.values()))
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


def restore_contents(live: Any, saved: Any) -> None:
    """Give the tensor, array or container `live` the contents of `saved`, in place."""
    if isinstance(live, Tensor):
        live.data = saved.clone()
    elif isinstance(live, np.ndarray):
        live[...] = saved
    else:
        live.clear()
        (live.update if isinstance(live, dict | set) else live.extend)(saved)
