"""Creates the private copy of a model that every stage works on."""

import copy
import functools
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from quantizer.errors import CaptureError, OptionError, summarize_error
from quantizer.graph.capture import programs, torch_compat, tracing

Model = nn.Module | ExportedProgram


def copy_model(model: Model, substitutes: Mapping[int, Any] | None = None) -> nn.Module:
    """Return a mutable copy of `model` in eval mode. `substitutes` replace some of its values, by their ids."""
    model = programs.wrap_program(torch_compat.unwrap_compiled(model))
    if not isinstance(model, nn.Module):
        raise OptionError(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.")
    for path, module in model.named_modules():
        if type(module).__module__.startswith("torch.jit."):
            raise OptionError(
                f"{f'The submodule {path}' if path else 'The model'} is TorchScript, which is not supported. "
                "Pass the nn.Module that it was made from, or a program from torch.export.export."
            )
    try:
        with tracing.silence_tracing():
            copied = deepcopy_module(model, substitutes=substitutes)
    except Exception as error:
        reason = summarize_error(error)
        raise CaptureError(f"The model cannot be copied, and is never changed in place ({reason}).") from error
    for module in copied.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # a graph cannot hold nested tensors; training takes this path too
    copied.eval()
    return copied


def copy_frozen_model(
    model: Model, device: torch.device | None = None, substitutes: Mapping[int, Any] | None = None
) -> nn.Module:
    with torch.inference_mode(False), torch.no_grad():
        return copy_model(model, substitutes).to(device).requires_grad_(False)


def deepcopy_module(
    model: nn.Module, shared: Iterable[object] = (), substitutes: Mapping[int, Any] | None = None
) -> nn.Module:
    """Deep-copy `model`, with its hook closures and the values that `copy.deepcopy` rejects. `shared` is not copied."""
    memo: dict[int, Any] = {id(value): value for value in shared} | dict(substitutes or {})
    for value in itertools.chain.from_iterable(vars(module).values() for module in model.modules()):
        _memoize_uncopyable(value, memo)
    copied = copy.deepcopy(model, memo)
    for module in copied.modules():
        namespaces: list[dict[Any, Any]] = [vars(module), *torch_compat.get_forward_hooks(module)]
        for functions in namespaces:
            functions.update({key: _rebind_closure(f, memo) for key, f in functions.items() if _has_closure(f)})
    return copied


def _memoize_uncopyable(value: Any, memo: dict[int, Any], depth: int = 2) -> None:
    """Add to deepcopy's `memo` the values that it would reject: non-leaf tensors, locks, files and modules."""
    if isinstance(value, Tensor) and not value.is_leaf:  # from weight_norm, or stored features
        memo[id(value)] = value.detach().clone()
    elif type(value).__module__ in ("_thread", "_io", "threading") or isinstance(value, types.ModuleType):
        memo[id(value)] = value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _memoize_uncopyable(item, memo, depth - 1)


def _has_closure(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and bool(value.__closure__ or value.__defaults__)


def _rebind_closure(function: Any, memo: dict[int, Any]) -> Any:
    """Return a copy of a hook whose closure refers to the copied model and to copies of its containers."""

    def copy_value(value: Any) -> Any:
        if isinstance(value, dict | list | set | types.MethodType):
            _memoize_uncopyable(value, memo)
            return copy.deepcopy(value, memo)
        return memo.get(id(value), value)

    empty = types.CellType()  # a comparison with an empty cell never reads the contents
    cells = tuple(c if c == empty else types.CellType(copy_value(c.cell_contents)) for c in function.__closure__ or ())
    defaults = tuple(map(copy_value, function.__defaults__ or ()))
    rebound = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(rebound, function) if hasattr(function, "__wrapped__") else rebound
