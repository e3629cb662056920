"""Estimates the size of a network's activations from the shapes of its inputs."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node

from quantizer.graph.meta_execution import run_without_data
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_first_input, get_metadata, get_numel
from quantizer.graph.ops import Kind, get_kind, get_op
from quantizer.graph.patterns import find_ancestors


def estimate_size_ratio(network: Network, shapes: Sequence[Sequence[int]]) -> float:
    """Return how many times larger the activations are for inputs of `shapes` than for the network's example."""
    input_ratio = max(math.prod(shape) / max(1, get_numel(x)) for x, shape in zip(network.inputs, shapes, strict=True))
    if network.batch_independent or not (stem := _find_resizing_stem(network)):
        return input_ratio
    # A model that resizes its input, as a detector does, computes at the resized size.
    values = run_without_data(network, stem, shapes)
    if stem[-1] not in values:
        return input_ratio
    max_numel = max(values[node].numel() for node in stem if isinstance(values[node], Tensor))
    resized_ratio = values[stem[-1]].numel() / max(1, get_numel(stem[-1]))
    return max(resized_ratio, max_numel / max(map(get_numel, network.operations)))


def _find_resizing_stem(network: Network) -> list[Node]:
    """Return the nodes up to the first layer's input if they resize it, and otherwise an empty list."""
    ends = [get_first_input(layer) for layer in network.layer_nodes[:1]]
    stem = sorted({*ends, *find_ancestors(ends)})
    resizes = any(get_kind(node) is Kind.RESAMPLE and get_op(node).rank for node in stem)
    return stem if resizes and not any(get_metadata(node).data_dependent_dims for node in stem) else []
