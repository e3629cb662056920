"""Trace the nodes that Vitis AI's tracer creates, in order. Its keys also count nodes that our graph has dropped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantizer.graph.capture.copying import copy_frozen_model
from quantizer.graph.examples import generate_inputs
from quantizer.graph.network import Network
from quantizer.graph.pytree import flatten

_SIZE = "size"
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_CONVOLUTIONS = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")


@dataclass(eq=False)
class TracedCall:
    name: str  # of the torch function, without leading and trailing underscores
    inputs: list["TracedCall"] = field(default_factory=list)
    is_size: bool = False  # whether it reads a size or computes with sizes
    is_same: bool = False  # a convolution with padding="same", or a view that keeps the shape
    is_one_node: bool = True  # False if it may become several nodes, or merge with another

    @property
    def is_removed(self) -> bool:
        """Whether Vitis AI removes the call before it numbers the nodes."""
        if self.name == "batch_norm":  # it is folded, also through a concat
            layers = self.inputs[0].inputs if self.inputs[0].name == "cat" else self.inputs
            return all(layer.name in _CONVOLUTIONS and not layer.is_same for layer in layers)
        return self.name in _DROPOUTS or (self.name == "view" and self.is_same)


class _Size(int):
    """A size that appends the call that produced it, and any arithmetic on it, to `trace`."""

    call: TracedCall
    trace: list[TracedCall]

    @classmethod
    def from_call(cls, value: int, call: TracedCall, trace: list[TracedCall]) -> "_Size":
        size = cls(value)
        size.call, size.trace = call, trace
        trace.append(call)
        return size

    def apply_operator(self, name: str, method: str, other: Any) -> Any:
        if type(value := getattr(int, method)(self, other)) is not int:
            return value
        inputs = [x.call for x in (self, other) if isinstance(x, _Size)]
        is_one_node = len(inputs) == 2 and name in ("mul", "add")
        return _Size.from_call(value, TracedCall(name, inputs, is_size=True, is_one_node=is_one_node), self.trace)


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Size, _method, partialmethod(_Size.apply_operator, _name, _method))


class _Shape(tuple[int, ...]):
    def numel(self) -> int:
        return torch.Size(self).numel()


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls = [TracedCall("input") for _ in inputs]
        # Each entry holds a reference to its tensor, which keeps the ids unique.
        self.producers = {id(x): (x, call) for x, call in zip(inputs, self.calls, strict=True)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, leaves = func(*args, **(kwargs or {})), _list_leaves((args, kwargs or {}))
        inputs = [self.producers[id(x)][1] for x in leaves if isinstance(x, Tensor) and id(x) in self.producers]
        name = getattr(func, "__name__", "").strip("_")
        if inputs and (name == _SIZE or isinstance(result, torch.Size)):
            values = _list_leaves(result)
            sizes = [_Size.from_call(n, TracedCall(_SIZE, inputs, is_size=True), self.calls) for n in values]
            return _Shape(sizes) if isinstance(result, torch.Size) else sizes[0]
        size_inputs = [x.call for x in leaves if isinstance(x, _Size)]
        outputs = [args[0]] if name == "setitem" else [x for x in _list_leaves(result) if isinstance(x, Tensor)]
        if inputs and name in ("chunk", "split") and len(outputs) > 1 and not size_inputs:
            has_listed_sizes = any(isinstance(x, list | tuple) for x in (*args, *(kwargs or {}).values()))
            self._record_slices(inputs[0], outputs, reads_axis_size=not has_listed_sizes)
        elif (inputs or size_inputs) and outputs:
            call = TracedCall(name, inputs + size_inputs)
            call.is_same = any(isinstance(x, str) and x == "same" for x in leaves)
            call.is_same |= name == "view" and outputs[0].shape == args[0].shape
            if name == "getitem":
                is_slice = all(isinstance(x, slice) or x is ... for x in leaves[1:])
                call.is_one_node = is_slice and call.inputs[0].name != name
            self.calls.append(call)
            self.producers |= {id(x): (x, call) for x in outputs}
        return result

    def _record_slices(self, producer: TracedCall, outputs: Sequence[Tensor], reads_axis_size: bool) -> None:
        """Record a chunk or a split with constant arguments as Vitis AI traces it: one slice for each output.

        With `reads_axis_size`, the last slice ends at the size of the axis, and reading that size is one more node.
        """
        for output in outputs:
            sizes = [TracedCall(_SIZE, [producer], is_size=True)] if reads_axis_size and output is outputs[-1] else []
            call = TracedCall("getitem", [producer, *sizes], is_one_node=producer.name != "getitem")
            self.calls += [*sizes, call]
            self.producers[id(output)] = (output, call)


def trace_calls(network: Network, model: nn.Module) -> list[TracedCall]:
    """Return the calls that the outputs of `model` depend on, for inputs with the example shapes of `network`."""
    inputs = [x.cpu() for x in generate_inputs(network, network.signature.example_shapes, 0)]
    arguments, copy = network.signature.to_call(inputs), copy_frozen_model(model, torch.device("cpu"))
    with torch.no_grad(), _Tracer(inputs) as tracer:
        results = copy(*arguments.args, **arguments.kwargs)
    live = {tracer.producers[id(x)][1] for x in flatten(results, allow_objects=True)[0] if id(x) in tracer.producers}
    for call in reversed(tracer.calls):
        if call in live:
            live.update(call.inputs[:1] if call.is_removed else call.inputs)
    return [call for call in tracer.calls if call in live or call.name == "input"]


def _list_leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _list_leaves(item)]
    return [value]
