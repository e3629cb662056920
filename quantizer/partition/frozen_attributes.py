"""Reject changes to the attributes whose values a graph holds as constants."""

import copy
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from quantizer.errors import OptionError
from quantizer.graph.capture.module_state import CONTAINERS, MISSING, is_equal, is_plain_object, restore_contents
from quantizer.graph.capture.torch_compat import INTERNAL_ATTRIBUTES, get_registered_members, get_version
from quantizer.partition.attribute_usage import AttributeUsage
from quantizer.util.digests import compute_crc

_UNFROZEN_NAMES = {*INTERNAL_ATTRIBUTES, "_buffers", "generation_config"}  # `generate` reads the last outside any graph
_MAX_COPIED_ELEMENTS = 4096  # larger tensors and arrays get a checksum, so an edit to them cannot be undone


@dataclass(frozen=True)
class _Snapshot:
    path: str
    live: Any  # a namespace, a container, a tensor or an array
    saved: Any  # a shallow copy
    is_frozen: Callable[[str], bool] | None = None  # for a namespace


class _ChecksumGuard:
    """Detects in-place edits without a copy. A tensor is read again only if its version counter has changed."""

    def __init__(self, path: str, value: Tensor | np.ndarray) -> None:
        self._path, self._value = path, value
        self._version, self._checksum = self._get_version(), self._compute_checksum()

    def check(self) -> None:
        version = self._get_version()
        if (version is None or version != self._version) and self._compute_checksum() != self._checksum:
            raise OptionError(f"{build_frozen_error(self._path)} To use this model again, restore its values.")
        self._version = version

    def _get_version(self) -> int | None:
        return get_version(self._value) if isinstance(self._value, Tensor) else None

    def _compute_checksum(self) -> int:
        return compute_crc([self._value]) if isinstance(self._value, Tensor) else zlib.crc32(self._value.tobytes())


class FrozenAttributes:
    """A snapshot of some modules' attributes."""

    def __init__(self, usage: AttributeUsage, state_names: frozenset[str]) -> None:
        """`usage` is that of the modules' code. `state_names` are those that the model's own `forward` assigns."""
        self._state_names = state_names
        # Tests a name in a module's `__dict__`. In a snapshot, a bound method would make a reference cycle.
        self._is_read: Callable[[str], bool] = lambda name: name not in _UNFROZEN_NAMES and usage.may_read(name)
        self._snapshots: dict[int, _Snapshot] = {}
        self.guards: list[_ChecksumGuard] = []
        self._visited_ids: set[int] = set()

    def add_part(self, root: nn.Module, path: str) -> None:
        """Freeze all that the module at `path` holds, and its position in the model."""
        self._add_value(path, root.get_submodule(path))
        while path:
            path, _, child = path.rpartition(".")
            self._add_namespace(path, get_registered_members(root.get_submodule(path))[2], child.__eq__)

    def add_plain_attributes(self, root: nn.Module) -> None:
        """Freeze the attributes of all modules, but not their buffers or the contents of their containers."""
        for path, module in root.named_modules():
            self._add_namespace(path, vars(module), self._is_read)

    def has_any(self, names: Collection[str]) -> bool:
        """Return whether a frozen attribute has one of these names."""
        namespaces = ((x.saved, x.is_frozen) for x in self._snapshots.values() if x.is_frozen)
        return any(name in saved and is_frozen(name) for saved, is_frozen in namespaces for name in names)

    def has_snapshot(self, owner: Any) -> bool:
        return id(vars(owner)) in self._snapshots

    def check_assignment(self, owner: Any, name: str, value: Any) -> None:
        """Raise an OptionError if the graph would ignore `setattr(owner, name, value)`."""
        snapshot = self._snapshots.get(id(getattr(owner, "__dict__", None)))
        is_frozen = snapshot and snapshot.is_frozen and snapshot.is_frozen(name)
        if snapshot and is_frozen and not is_equal(getattr(owner, name, MISSING), value):
            raise build_frozen_error(_join_path(snapshot.path, name))

    def undo_changes(self) -> list[str]:
        """Restore each frozen value that has changed, and return their paths."""
        paths = []
        for snapshot in self._snapshots.values():
            if snapshot.is_frozen is not None:
                paths += self._restore_namespace(snapshot, snapshot.is_frozen)
            elif not is_equal(snapshot.live, snapshot.saved):
                restore_contents(snapshot.live, snapshot.saved)
                paths.append(snapshot.path)
        return paths

    def _restore_namespace(self, snapshot: _Snapshot, is_frozen: Callable[[str], bool]) -> list[str]:
        live, saved = snapshot.live, snapshot.saved
        names = [name for name, value in saved.items() if live.get(name, MISSING) is not value]
        changed = [
            name
            for name in (*names, *(live.keys() - saved.keys()))
            if is_frozen(name)
            and name not in self._state_names
            and not is_equal(live.get(name, MISSING), saved.get(name, MISSING))
        ]
        if changed:  # rebuilt, since the order of a container's children matters
            restored = {name: saved[name] for name in saved if name in changed or name in live}
            restored |= {name: value for name, value in live.items() if name not in changed}
            live.clear()
            live.update(restored)
        return [_join_path(snapshot.path, name) for name in changed]

    def _add_value(self, path: str, value: Any) -> None:
        if id(value) in self._visited_ids or isinstance(value, nn.Parameter):  # weights reject writes themselves
            return
        self._visited_ids.add(id(value))
        if isinstance(value, nn.Module):
            for namespace in get_registered_members(value):
                self._add_members(path, namespace, _is_member)
            self._add_members(path, vars(value), self._is_read)
        elif isinstance(value, Tensor | np.ndarray):
            if np.prod(value.shape) <= _MAX_COPIED_ELEMENTS:
                saved = value.detach().clone() if isinstance(value, Tensor) else value.copy()
                self._snapshots[id(value)] = _Snapshot(path, value, saved)
            elif not getattr(value, "is_meta", False):
                self.guards.append(_ChecksumGuard(path, value))
        elif isinstance(value, (tuple, *CONTAINERS)):
            if not isinstance(value, tuple):
                self._snapshots[id(value)] = _Snapshot(path, value, copy.copy(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._add_value(f"{path}[{key!r}]", item)
        elif is_settings_object(value):
            self._add_members(path, vars(value), _is_member)

    def _add_namespace(self, path: str, namespace: Any, is_frozen: Callable[[str], bool]) -> None:
        self._snapshots.setdefault(id(namespace), _Snapshot(path, namespace, dict(namespace), is_frozen))

    def _add_members(self, path: str, namespace: Any, is_frozen: Callable[[str], bool]) -> None:
        self._add_namespace(path, namespace, is_frozen)
        for name, value in namespace.items():
            if is_frozen(name) and (name not in self._state_names or isinstance(value, nn.Module)):
                self._add_value(_join_path(path, name), value)


def build_frozen_error(path: str) -> OptionError:
    return OptionError(
        f"{path} cannot be changed: its value is a constant in the quantized graph. "
        "Set it on the float model, and quantize that again."
    )


def is_settings_object(value: Any) -> bool:
    """Return whether `value` is an object such as a config, unlike a module, a tensor, a logger or a function."""
    return is_plain_object(value) and not (callable(value) or isinstance(value, CONTAINERS))


def _is_member(name: str) -> bool:
    return not name.startswith("__")


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
