"""Find, from bytecode, the attribute names that the `forward` of some modules can read and write."""

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from quantizer.graph.capture.torch_compat import get_forward_hooks


@dataclass(frozen=True)
class AttributeUsage:
    """Names are not tied to the object that they are looked up on, so the names that are read are a superset."""

    read_names: frozenset[str]
    read_prefixes: tuple[str, ...]  # of names that are built for `getattr`, as in f"scale_{index}"
    written_names: frozenset[str]  # by the modules' own methods: caches and state

    def may_read(self, name: str) -> bool:
        return name in self.read_names or name.startswith(self.read_prefixes)


def find_attribute_usage(modules: Iterable[nn.Module], entry_points: Iterable[Any] = ()) -> AttributeUsage:
    """Follow each module's `forward` and hooks, and `entry_points`, through the functions that they name."""
    modules = list(modules)
    classes = dict.fromkeys(x for module in modules for x in type(module).__mro__ if x not in (nn.Module, object))
    members: dict[str, list[Any]] = {}
    for namespace in (*map(vars, classes), *map(vars, modules)):
        for name, value in namespace.items():
            if name != "__init__" and (isinstance(value, str) or _unwrap_functions(value)):
                members.setdefault(name, []).append(value)
    methods = {function for values in members.values() for value in values for function in _unwrap_functions(value)}
    hooks = [hook for module in modules for registry in get_forward_hooks(module) for hook in registry.values()]
    callables = [x for x in (*hooks, *entry_points) if callable(x)]
    pending: list[Any] = ["forward", "__call__", *callables, *(type(x).__call__ for x in callables)]
    read_names, prefixes, written_names, visited = set[str](), set[str](), set[str](), set[types.FunctionType]()
    while pending:
        if isinstance(value := pending.pop(), str):  # as in getattr(self, self.mode)
            pending += () if value in read_names else members.get(value, ())
            read_names.add(value)
            continue
        for function in set(_unwrap_functions(value)) - visited:
            visited.add(function)
            names, strings = _list_names(function.__code__)
            pending += [*names, *strings, *_list_callees(function, names)]
            if "getattr" in names:
                prefixes.update(text for text in strings if len(text) > 1 and text.isidentifier())
            if function in methods:
                written_names |= _list_written_names(function.__code__)
    return AttributeUsage(frozenset(read_names), tuple(prefixes), frozenset(written_names))


def _unwrap_functions(value: Any) -> list[types.FunctionType]:
    """Return the Python functions behind a function, a method, a property or a partial."""
    if isinstance(value, types.FunctionType):
        return [value, *_unwrap_functions(vars(value).get("__wrapped__"))]
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return _unwrap_functions(value.__func__)
    if isinstance(value, functools.partial | functools.cached_property):
        return _unwrap_functions(value.func)
    return _unwrap_functions(value.fget) if isinstance(value, property) else []


def _list_callees(function: types.FunctionType, names: frozenset[str]) -> Iterator[Any]:
    """Yield what the function names in its closure and its globals, outside torch and the standard library."""
    values = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    for value in values:
        if isinstance(value, types.ModuleType) and _is_model_code(value.__name__):
            yield from (vars(value)[name] for name in names if name in vars(value))
        elif isinstance(value, type) and not issubclass(value, nn.Module) and _is_model_code(value.__module__):
            yield from vars(value).values()
        else:
            yield from (x for x in _unwrap_functions(value) if _is_model_code(x.__module__))


def _is_model_code(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    return package == "__main__" or (package != "torch" and package not in sys.stdlib_module_names)


def _walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_code(constant)


@functools.lru_cache(maxsize=4096)
def _list_names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the global and attribute names in `code`, and its string constants."""
    blocks = list(_walk_code(code))
    groups = (x if isinstance(x, tuple | frozenset) else [x] for block in blocks for x in block.co_consts)
    strings = frozenset(x for group in groups for x in group if isinstance(x, str))
    return frozenset(name for block in blocks for name in block.co_names), strings


@functools.lru_cache(maxsize=4096)
def _list_written_names(code: types.CodeType) -> frozenset[str]:
    instructions = (x for block in _walk_code(code) for x in dis.get_instructions(block))
    return frozenset(x.argval for x in instructions if x.opname == "STORE_ATTR")
