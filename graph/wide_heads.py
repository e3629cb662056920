"""Finds the heads that score a vocabulary at each position. Calibration computes them at a few positions only."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.nodes import get_argument, get_numel, get_shape, is_constant, is_tensor
from quantizer.graph.ops import IDENTITY, LINEAR, LOG_SOFTMAX, SOFTMAXES, Kind, get_kind, get_op

if TYPE_CHECKING:
    from quantizer.graph.editable_graph import EditableGraph

_MIN_VOCABULARY_SIZE = 4096
_MAX_SAMPLE_LOGITS, _MIN_POSITIONS = 2**21, 16  # of one sample


def find_wide_heads(network: "EditableGraph") -> dict[Node, set[Node]]:
    """Return each such linear layer with all nodes that follow it, which treat every position separately."""
    heads = {}
    for layer in network.layer_nodes:
        if get_op(layer) is LINEAR and len(get_shape(layer)) == 3 and get_shape(layer)[2] >= _MIN_VOCABULARY_SIZE:
            tail = {layer}
            for node in network.nodes:
                if node.op != "output" and not tail.isdisjoint(node.all_input_nodes):
                    if not _is_positionwise(node, tail):
                        break
                    tail.add(node)
            else:
                heads[layer] = tail
    return heads


def count_sampled_positions(vocabulary_size: int) -> int:
    return max(_MIN_POSITIONS, _MAX_SAMPLE_LOGITS // vocabulary_size)


def sample_positions(x: Tensor, count: int) -> Tensor:
    """Reduce [samples, positions, channels] to at most `count` evenly spaced positions, which include the last."""
    if x.shape[1] <= count:
        return x
    return x.index_select(1, torch.arange(1, count + 1, device=x.device) * x.shape[1] // count - 1)


def count_sampled_elements(network: "EditableGraph", size_ratio: float = 1, batch_size: int = 0) -> dict[Node, float]:
    """Return each activation's size in calibration, for inputs `size_ratio` times the network's example.

    `batch_size` is the number of samples in those inputs, by default that of the example.
    """
    sizes = {node: size_ratio * get_numel(node) for node in network.nodes if not is_constant(node)}
    for head, tail in find_wide_heads(network).items():
        sample_count, _, vocabulary_size = get_shape(head)
        limit = (batch_size or sample_count) * count_sampled_positions(vocabulary_size) * vocabulary_size
        sizes |= {node: min(sizes[node], limit) for node in tail}
    return sizes


def _is_positionwise(node: Node, tail: set[Node]) -> bool:
    if get_op(node) in (*SOFTMAXES, LOG_SOFTMAX):
        return get_argument(node, "dim") in (-1, 2)
    is_elementwise = get_kind(node) in (Kind.ELEMENTWISE, Kind.ACTIVATION) or get_op(node) is IDENTITY
    others = [x for x in node.all_input_nodes if x not in tail]
    return is_elementwise and all(is_tensor(x) and get_shape(x)[-2:-1] in ((), (1,)) and is_constant(x) for x in others)
