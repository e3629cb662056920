"""Classify each measured tensor, which determines the metrics that describe its error."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from torch.fx import Node

from quantizer.graph import ops
from quantizer.graph.layers import find_tied_embeddings, get_channel_axis
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_first_input, get_name, get_shape, is_constant
from quantizer.graph.ops import Kind, get_kind, get_op
from quantizer.graph.patterns import get_consumers, get_operands
from quantizer.graph.pytree import get_tensor_paths

_LOGITS_NAME = re.compile(r"logit", re.IGNORECASE)
_EMBEDDING_NAME = re.compile(r"embed|hidden_state|pooler|feature|proj", re.IGNORECASE)
_CLASSIFIER_NAME = re.compile(r"class|cls|head|\bfc\d*$", re.IGNORECASE)
_MIN_EMBEDDING_SIZE = 16


class OutputKind(StrEnum):
    """The values are stored in reports."""

    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    EMBEDDING = "embedding"
    VALUES = "values"


@dataclass(frozen=True)
class OutputHint:
    """What the graph and the names indicate about a tensor. Where `kind` is None, its values decide."""

    name: str = ""
    kind: OutputKind | None = None
    axis: int = -1  # of the classes or the embedding, counted from the end
    is_classifier: bool = False  # it comes from a layer that is named like a classifier

    @property
    def is_shift_invariant(self) -> bool:
        """Whether adding a constant to all classes is known to have no effect."""
        return self.kind is OutputKind.LOGITS


def infer_hint_from_name(name: str, shape: Sequence[int]) -> OutputHint:
    """Return the hint for an output of which only the name and the shape are known."""
    axis = -3 if len(shape) == 4 else -1
    if _LOGITS_NAME.search(name) and len(shape) > 1 and shape[axis] > 1:
        return OutputHint(name, OutputKind.LOGITS, axis)
    if _EMBEDDING_NAME.search(name) and len(shape) in (2, 3) and shape[-1] >= _MIN_EMBEDDING_SIZE:
        return OutputHint(name, OutputKind.EMBEDDING)
    return OutputHint(name)


def infer_hints(network: Network, tensors: Sequence[Node]) -> list[OutputHint]:
    """Return a hint for each of `tensors`. One that is not an output of the model is named after its node."""
    paths = get_tensor_paths(network.signature.outputs)
    names = {network.outputs[index]: path or "output" for index, path in paths.items() if index < len(network.outputs)}
    return [_infer_hint(tensor, re.sub(r"^\d+$", r"output\g<0>", names.get(tensor, ""))) for tensor in tensors]


def _infer_hint(tensor: Node, output_name: str) -> OutputHint:
    name, shape, producer = output_name or get_name(tensor), get_shape(tensor), _skip_scaling(tensor)
    if len(shape) < 2:
        return OutputHint(name, OutputKind.VALUES)
    if get_op(producer) in (*ops.SOFTMAXES, ops.LOG_SOFTMAX) and producer is tensor:
        kind = OutputKind.LOG_PROBABILITIES if get_op(tensor) is ops.LOG_SOFTMAX else OutputKind.PROBABILITIES
        return OutputHint(name, kind, get_argument(tensor, "dim") % len(shape) - len(shape))
    if (named := infer_hint_from_name(output_name, shape)).kind:
        return named
    consumers = [node for node in get_consumers(tensor) if node.op != "output"]
    if consumers and all(get_op(x) is ops.OPS["argmax"] and get_argument(x, "dim") is not None for x in consumers):
        return OutputHint(name, OutputKind.LOGITS, get_argument(consumers[0], "dim") % len(shape) - len(shape))
    has_embedding_shape = len(shape) in (2, 3) and shape[-1] >= _MIN_EMBEDDING_SIZE
    if get_kind(producer) is Kind.WEIGHTED:
        if find_tied_embeddings(producer) and get_channel_axis(producer) == len(shape) - 1:
            return OutputHint(name, OutputKind.LOGITS)
        layer_name = get_name(producer).rpartition(".")[2]
        if has_embedding_shape and get_op(producer) is ops.LINEAR and _EMBEDDING_NAME.search(layer_name):
            return OutputHint(name, OutputKind.EMBEDDING)
        return OutputHint(name, is_classifier=bool(_CLASSIFIER_NAME.search(get_name(producer))))
    if has_embedding_shape and get_op(producer) is ops.LAYER_NORM:
        return OutputHint(name, OutputKind.EMBEDDING)
    return OutputHint(name)


def _skip_scaling(node: Node) -> Node:
    """Return the node whose values reach `node` through reshapes and constant factors only."""
    while True:
        operands = get_operands(node)
        is_scaling = get_op(node) is ops.MUL and len(operands) == 1 and any(map(is_constant, node.all_input_nodes))
        if not is_scaling and get_op(node) not in (*ops.RESHAPES, ops.IDENTITY):
            return node
        node = operands[0] if is_scaling else get_first_input(node)
