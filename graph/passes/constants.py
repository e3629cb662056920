"""Constant folding and weight layout."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.compact_matrix import CompactMatrix
from quantizer.graph.kernels import to_fastest_layout
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_metadata, get_name, is_constant
from quantizer.graph.ops import device_of, get_packet

aten = torch.ops.aten


def fold_constants(network: Network) -> None:
    """Precompute each node that depends on no input, such as weight norm or a slice of a packed weight.

    Equal computations give one constant, so that shared weights stay shared.
    """
    values: dict[Node, Any] = {}
    origins: dict[Node, str] = {}
    first_nodes: dict[str, Node] = {}
    for node in network.nodes:
        if is_constant(node) and isinstance(network.get_constant(node), Tensor):
            values[node], origins[node] = network.get_constant(node), get_name(node)
        elif node.target is device_of:
            values[node] = next(network.parameters(), network.inputs[0].meta["val"]).device
        elif _is_foldable(node) and all(x in values for x in node.all_input_nodes):
            first = first_nodes.setdefault(str((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                continue
            values[node] = network.compute_node(node, values)
            origins[node] = next((origins[x] for x in node.all_input_nodes if x in origins), "constant")
    for node, value in values.items():
        if isinstance(value, Tensor) and not is_constant(node) and any(user not in values for user in node.users):
            constant = value if isinstance(value, CompactMatrix) else value.contiguous()
            node.replace_all_uses_with(network.add_constant(constant, origins[node], node))


def _is_foldable(node: Node) -> bool:
    if node.op != "call_function" or get_packet(node) is aten.expand:  # an expanded constant would only grow
        return False
    tags = getattr(node.target, "tags", None)
    return node.target is operator.getitem or (tags is not None and torch.Tag.nondeterministic_seeded not in tags)


def optimize_weight_layout(network: Network) -> None:
    for node in network.graph.find_nodes(op="call_function", target=aten.convolution.default):
        weight = get_argument(node, "weight")
        if is_constant(weight) and get_metadata(weight).is_float:
            network.set_constant(weight, to_fastest_layout(network.get_constant(weight)))
