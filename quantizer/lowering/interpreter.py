"""The graph walk of the formats with static shapes. It folds each node that does not depend on input values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import Node, map_aggregate, map_arg

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.errors import ExportError
from quantizer.graph import ops
from quantizer.graph.examples import find_runnable_inputs
from quantizer.graph.nodes import get_first_input, get_name
from quantizer.graph.patterns import get_consumers
from quantizer.lowering.layout import LayoutValue
from quantizer.lowering.unsupported import UnsupportedError


class Interpreter(ABC):
    """Runs a network on synthetic inputs, and lowers each node with torch's result as its `example`."""

    def __init__(self, network: QuantizedNetwork) -> None:
        self.network = network
        self.values: dict[Node, Any] = {}  # a `LayoutValue` or a list of them; for a folded node, its example
        self.unsupported: list[str] = []
        self._column_orders: dict[Node, Tensor] = {}  # by folded flatten: torch's index of each stored feature

    @abstractmethod
    def lower_node(self, node: Node, example: Any, input_examples: Mapping[Node, Any]) -> Any:
        """Emit an input or an operation with its quantizer, or raise `UnsupportedError`."""

    @abstractmethod
    def create_placeholder(self, node: Node, example: Tensor) -> LayoutValue:
        """Return a substitute for one result of an unsupported node, so that the walk can list all such nodes."""

    def run(self) -> list[Any]:
        """Lower the network for its example shapes, and return the values of its outputs."""
        shapes = self.network.signature.example_shapes
        if (found := find_runnable_inputs(self.network, [shapes])) is None:
            raise ExportError(f"The model cannot be exported: it fails on synthetic inputs of shapes {shapes}.")
        self.network.run(found[0], evaluate=self._evaluate)
        return [self.values[node] for node in self.network.outputs]

    def map_arguments(self, node: Node, convert: Callable[[Node, Any], Any]) -> tuple[Any, Any]:
        """Return the `args` and `kwargs` of `node`, with `convert(source, value)` in place of each input node."""
        values = {source: self.values[source] for source in node.all_input_nodes}
        if ops.get_op(node) is ops.LINEAR:
            weight: Any = node.args[1]
            values[weight] = self.reorder_columns(node, values[weight])
        return map_arg((node.args, node.kwargs), lambda source: convert(source, values[source]))

    def fold_flatten(self, node: Node, example: Any) -> bool:
        """Return whether `node` may flatten its input in stored order, which saves a transpose.

        That requires all consumers to be linear layers. `reorder_columns` then compensates in their weights.
        """
        x = self.values[get_first_input(node)] if ops.get_op(node) in ops.RESHAPES else None
        if not isinstance(x, LayoutValue) or x.ndim < 3 or x.order[0] or example.shape[:-1] != x.shape[:1]:
            return False
        if not all(ops.get_op(y) is ops.LINEAR and ops.get_kind(y) is ops.Kind.WEIGHTED for y in get_consumers(node)):
            return False
        layers = filter(None, (self.network.layers.get(get_name(y)) for y in get_consumers(node)))
        if any(layer.weight.block_size for layer in layers):
            return False  # the columns of a block must stay adjacent
        self._column_orders[node] = torch.arange(example.shape[1]).view(1, *x.shape[1:]).permute(x.order).flatten()
        return True

    def reorder_columns(self, layer: Node, weight: Tensor) -> Tensor:
        columns = self._column_orders.get(get_first_input(layer))
        return weight if columns is None else weight.cpu()[:, columns]

    def _evaluate(self, node: Node, examples: Mapping[Node, Any]) -> Any:
        self.values[node] = example = self.network.evaluate_node(node, examples)
        inputs = [self.values[source] for source in node.all_input_nodes if node in get_consumers(source)]
        try:
            if node.op == "placeholder" or list_values(inputs):
                self.values[node] = self.lower_node(node, example, examples)
        except UnsupportedError as error:
            description = ", ".join(filter(None, (ops.get_label(node), str(error))))
            self.unsupported.append(f"{get_name(node)} ({description})")
            results = [self.create_placeholder(node, x) if isinstance(x, Tensor) else x for x in list_leaves(example)]
            self.values[node] = results if isinstance(example, list | tuple) else results[0]
        return example


def list_leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return leaves


def list_values(arguments: Any) -> list[Any]:
    return [x for x in list_leaves(arguments) if isinstance(x, LayoutValue)]
