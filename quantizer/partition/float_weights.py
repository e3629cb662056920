"""Mark the float weights that a quantized model still holds, so that no code computes with them unnoticed."""

import contextlib
import contextvars
import inspect
import warnings
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from quantizer.errors import ExportError, FormatError, OptionError
from quantizer.graph.capture.module_state import collect_tensors
from quantizer.graph.capture.torch_compat import get_storage_key

SAVE_ADVICE = "Use q.save(directory) and quantizer.load(directory), or q.export(path) for the file to deploy."
# The functions that do not compute with a tensor's values. Copies of it stay marked.
_COPY_FUNCTIONS = frozenset({"__get__", "to", "cpu", "cuda", "float", "type_as", "detach", "clone"})
_METADATA_NAMES = "__set__ __len__ __hash__ size dim numel stride element_size is_floating_point is_complex new_zeros"
_METADATA_NAMES += " new_ones new_empty new_full new_tensor requires_grad_ _has_compatible_shallow_copy_type"
_ALLOWED_FUNCTIONS = _COPY_FUNCTIONS.union(_METADATA_NAMES.split())
_WRITING_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_ACCESS_ALLOWED = contextvars.ContextVar("float_weight_access_allowed", default=False)


class FloatWeightsWarning(UserWarning):
    """A quantized model has computed with weights that are not quantized, and that no exported file holds."""


class _MarkedParameter(nn.Parameter):
    is_copy = False  # whether it has memory of its own, so that a write does not reach the model

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise_float_save_error("Pickling this tensor")

    @classmethod
    def handle_use(cls) -> None:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _ACCESS_ALLOWED.get():
            if args and isinstance(args[0], cls) and not args[0].is_copy and _is_write(function, args):
                raise OptionError(
                    "This weight cannot be changed: the quantized graph holds its own integer values. "
                    "Change the float model, and quantize that again."
                )
            if function.__name__ not in _ALLOWED_FUNCTIONS:
                cls.handle_use()
        result = super().__torch_function__(function, types, args, kwargs or {})
        if function.__name__ in _COPY_FUNCTIONS and isinstance(result, Tensor) and isinstance(args[0], cls):
            result.__class__ = cls
            with allow_float_weights():
                result.is_copy = args[0].is_copy or not _shares_memory(result, args[0])  # type: ignore[attr-defined]
        return result


def _is_write(function: Any, args: Any) -> bool:
    name = function.__name__
    if name == "__set__":  # `Module.to` assigns `data` too, but a marked copy of the weight
        return function.__self__.__name__ == "data" and not isinstance(args[1], _MarkedParameter)
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _ALLOWED_FUNCTIONS
    return is_in_place or name in _WRITING_OPERATORS


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.layout is torch.strided and get_storage_key(first) == get_storage_key(second))


class UnsavedParameter(_MarkedParameter):
    """A tensor that the saved directory lacks, from a model that has other weights than the one that was quantized."""

    @classmethod
    def handle_use(cls) -> None:
        raise FormatError(
            "The model's code reads a tensor that it did not read in calibration, so the saved directory lacks it. "
            "Pass load() the model with the weights that it was quantized with."
        )


class UnquantizedParameter(_MarkedParameter):
    """A float weight of a module that is quantized, which only a call that bypasses its graph can reach."""

    @classmethod
    def handle_use(cls) -> None:
        _warn_float_weights("This computes with the model's float weights: calibration made no such call")


@contextlib.contextmanager
def allow_float_weights() -> Iterator[None]:
    """Let the library's own code read marked weights and state dicts."""
    token = _ACCESS_ALLOWED.set(True)
    try:
        yield
    finally:
        _ACCESS_ALLOWED.reset(token)


def raise_float_save_error(operation: str) -> NoReturn:
    raise ExportError(f"{operation} would save float weights, not the quantized ones. {SAVE_ADVICE}")


def mark_float_weights(host: nn.Module, saved_names: Collection[str], never_called: Iterable[str]) -> None:
    """Make `host` warn when it computes with an unsaved weight, or calls a module at a path in `never_called`.

    A state dict that would hold such a weight raises an ExportError.
    """
    saved_ids = {id(tensor) for name, tensor in collect_tensors(host).items() if name in saved_names}
    for module in host.modules():
        unsaved = [weight for weight in module.parameters(recurse=False) if id(weight) not in saved_ids]
        if unsaved:
            module.register_state_dict_pre_hook(_reject_state_dict)
        for weight in unsaved:
            if type(weight) is nn.Parameter:
                weight.__class__ = UnquantizedParameter
    for path in never_called:
        reason = f"{path} runs in float: calibration never called it"
        host.get_submodule(path).register_forward_pre_hook(partial(_warn_float_weights, reason))


def reject_weight_writes(module: nn.Module) -> None:
    """Make the marked weights of `module` reject writes, even if they were copied from another model's."""
    for weight in module.parameters():
        if isinstance(weight, _MarkedParameter):
            weight.is_copy = False


def _reject_state_dict(*_: Any) -> None:
    """Raise an ExportError, as a state dict pre-hook, unless the library's own code is the caller."""
    if not _ACCESS_ALLOWED.get():
        raise_float_save_error("This state dict")


def _warn_float_weights(reason: str, *hook_arguments: Any) -> None:
    advice = "To quantize it, calibrate with a function that makes this call, as in quantize(model, lambda m: ...)."
    warnings.warn(f"{reason}. {advice}", FloatWeightsWarning, stacklevel=_find_caller_level())


def _find_caller_level() -> int:
    """Return the `stacklevel`, for this function's caller, of the code that called the quantized model.

    The default filter shows a warning once for each line, so a line inside the model would hide all later calls.
    """
    frame, packages = inspect.currentframe(), []
    while frame is not None:
        packages.append(str(frame.f_globals.get("__name__")).partition(".")[0])
        frame = frame.f_back
    outermost = max(level for level, package in enumerate(packages) if package == "quantizer")
    return next((level for level in range(outermost + 1, len(packages)) if packages[level] != "torch"), outermost)
