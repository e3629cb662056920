"""Wraps exported programs as ordinary modules that can be traced again."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from quantizer.errors import CaptureError, DataError
from quantizer.graph.capture import torch_compat

Parameter = inspect.Parameter
_Scalar = bool | int | float | str
_SEQUENCE = re.compile(r"(<class ')?(typing\.|collections\.abc\.)?(list|tuple|sequence)\b", re.IGNORECASE)


class ProgramModule(nn.Module):
    """Runs a graph node by node, so that tracing it again keeps each node's module path."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self._traced = module
        # The first trace has fixed each non-tensor argument. None marks a tensor.
        values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._fixed = [value if isinstance(value, _Scalar) else None for value in values]
        args, kwargs = torch_compat.unflatten_call(module, self._fixed)
        self._keywords = list(kwargs)
        names = list(inspect.signature(module.forward).parameters)
        defaults = [value if isinstance(value, _Scalar) else Parameter.empty for value in kwargs.values()]
        self.arguments = [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for name, default in zip(names, [Parameter.empty] * len(args) + defaults, strict=True)
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip((p.name for p in self.arguments), args, strict=False)) | kwargs
        values = [arguments.pop(p.name, p.default) for p in self.arguments]
        if arguments or len(args) > len(values) or any(value is Parameter.empty for value in values):
            raise DataError(f"The exported program takes {', '.join(p.name for p in self.arguments)}.")
        count = len(values) - len(self._keywords)
        call = (tuple(values[:count]), dict(zip(self._keywords, values[count:], strict=True)))
        flat = torch_compat.flatten_call(self._traced, call)
        for value, fixed in zip(flat, self._fixed, strict=True):
            if fixed is not None and value != fixed:
                raise DataError(f"The program was exported with {fixed!r} where it is now given {value!r}.")
        with fx.traceback.preserve_node_meta():
            outputs = _OriginInterpreter(self._traced).run(*flat, enable_io_processing=False)
        return self._traced.graph.process_outputs(outputs)

    def train(self, mode: bool = True) -> "ProgramModule":
        """Do nothing: the mode was fixed by the first trace."""
        return self


class _OriginInterpreter(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        stack = n.meta.get("nn_module_stack", {})
        n.meta["custom"] = {"origin": (next(reversed(stack), ""), *next(reversed(stack.values()), ("", "")))}
        return None if torch_compat.is_runtime_check(n) else super().run_node(n)


def wrap_program(model: Any) -> Any:
    """Wrap an exported program or its `module()`. Return any other `model` unchanged."""
    if isinstance(model, ExportedProgram):
        model = model.module(check_guards=False)
    if not (isinstance(model, fx.GraphModule) and hasattr(model, "range_constraints")):
        return model
    if any(node.users and "num_batches_tracked" in node.target for node in model.graph.find_nodes(op="get_attr")):
        raise CaptureError("The program was exported in training mode. Call eval() before torch.export.export.")
    return ProgramModule(model)


def takes_sequence(parameters: Sequence[Parameter]) -> bool:
    """Return whether the first of `parameters` is annotated as a list, a tuple or a sequence."""
    return bool(parameters and _SEQUENCE.match(str(parameters[0].annotation)))


def get_forward_parameters(model: nn.Module) -> list[Parameter]:
    if isinstance(model, ProgramModule):
        return model.arguments
    return list(inspect.signature(model.forward).parameters.values())
