"""Rebinds a few global names for the code of a copied model, without affecting any other code."""

import builtins
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.capture.torchvision_substitutes import SUBSTITUTES

_TRANSFORMERS = (nn.TransformerEncoder, nn.TransformerDecoder)


@contextlib.contextmanager
def rebind_globals(model: nn.Module, symbolic_builtins: bool) -> Iterator[None]:
    """Keep torch's transformers from branching on their mask.

    With `symbolic_builtins`, also keep `len`, `min`, `max` and torchvision's detection code from fixing a size.
    """
    # The mask is compared with a causal one only to pick a faster kernel.
    names: dict[str, Any] = {"_detect_is_causal_mask": lambda mask, is_causal=None, size=None: is_causal is True}
    owners: list[Any] = [module for module in model.modules() if symbolic_builtins or isinstance(module, _TRANSFORMERS)]
    if symbolic_builtins:
        names |= _SYMBOLIC_BUILTINS
        owners += [x for module in model.modules() for x in vars(module).values() if _is_torchvision_helper(x)]
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.callback(vars(owner).update, dict(vars(owner)))
            for name in dir(owner):
                attribute = inspect.getattr_static(owner, name, None)
                if isinstance(attribute, types.FunctionType | types.MethodType | staticmethod) and name[:2] != "__":
                    stack.callback(vars(owner).pop, name, None)
                    vars(owner)[name] = _rebind(getattr(owner, name), names)
        yield


def _is_torchvision_helper(value: Any) -> bool:
    return type(value).__module__.startswith("torchvision.models.detection.") and hasattr(value, "__dict__")


def _select_extremum(name: str, *args: Any, **kwargs: Any) -> Any:
    """Compute the builtin `name`, "min" or "max", without comparing symbolic numbers."""
    numbers = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    if kwargs or not any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
        return getattr(builtins, name)(*args, **kwargs)
    return functools.reduce(getattr(torch, f"sym_{name}"), numbers)


_SYMBOLIC_BUILTINS = {
    "len": lambda x: x.__len__() if isinstance(x, Tensor) else len(x),
    "min": functools.partial(_select_extremum, "min"),
    "max": functools.partial(_select_extremum, "max"),
}


def _rebind(value: Any, names: Mapping[str, Any], depth: int = 3) -> Any:
    """Return a copy of a function, method or Python module whose code, and the code that it calls, sees `names`."""
    if isinstance(value, types.MethodType):
        return types.MethodType(_rebind(value.__func__, names), value.__self__)
    if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
        return _ReboundAttributes(value, names)
    if not isinstance(value, types.FunctionType) or _is_library(value.__module__ or "") or not depth:
        return value
    if substitute := SUBSTITUTES.get(f"{value.__module__}.{value.__qualname__}"):
        return substitute
    cells = tuple(_rebind_cell(cell, names, depth - 1) for cell in value.__closure__ or ())
    scope = _ReboundGlobals(value.__globals__, names)
    function = types.FunctionType(value.__code__, scope, value.__name__, value.__defaults__, cells)
    function.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(function, value)


def _rebind_cell(cell: types.CellType, names: Mapping[str, Any], depth: int) -> types.CellType:
    """Return `cell` with its function rebound. A decorator keeps the function that it wraps in such a cell."""
    holds_function = cell != types.CellType() and isinstance(cell.cell_contents, types.FunctionType)
    return types.CellType(_rebind(cell.cell_contents, names, depth)) if holds_function else cell


def _is_library(module: str) -> bool:
    is_transformer = module == nn.TransformerEncoder.__module__
    return module.partition(".")[0] in {"torch", "numpy", "quantizer", *sys.stdlib_module_names} and not is_transformer


class _ReboundGlobals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], names: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in original.items() if name.startswith("__")}, super=self._super)
        self._original, self._names = original, names

    def __missing__(self, name: str) -> Any:
        is_replaced = name in self._names and not (name in _SYMBOLIC_BUILTINS and name in self._original)
        return self._names[name] if is_replaced else _rebind(self._original[name], self._names)

    def _super(self, *args: Any) -> "_ReboundAttributes":
        caller = sys._getframe(1)
        super_args = args or (caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]])
        return _ReboundAttributes(super(*super_args), self._names)


class _ReboundAttributes:
    def __init__(self, owner: Any, names: Mapping[str, Any]) -> None:
        self._look_up = lambda name: _rebind(getattr(owner, name), names)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "_look_up")(name)
