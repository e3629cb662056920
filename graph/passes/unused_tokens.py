"""Computes only the token that is used, as when a classifier reads the first token of the last block."""

import torch
from torch.fx import Node

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_arguments, get_first_input, get_metadata, get_shape
from quantizer.graph.ops import LAYER_NORM, LINEAR, Kind, get_kind, get_op

aten = torch.ops.aten


def drop_unused_tokens(network: Network) -> None:
    """Move each selection of one token back past the operations that are token-wise, if one of them is a layer."""
    for selection in network.graph.find_nodes(op="call_function", target=aten.select.int):
        x, dim, token = get_arguments(selection, 0, 1, 2)
        if len(get_shape(x)) != 3 or dim not in (1, -2) or token not in (0, -1):
            continue
        narrowed = {selection}
        for node in reversed(network.nodes):
            if node.users and node.users.keys() <= narrowed and _is_tokenwise(node):
                narrowed.add(node)
        if any(get_op(node) is LINEAR for node in narrowed):
            _narrow_to_token(network, sorted(narrowed - {selection}), token)
            selection.replace_all_uses_with(get_first_input(selection))
            network.graph.erase_node(selection)


def _is_tokenwise(node: Node) -> bool:
    """Return whether each token of [batch, tokens, channels] depends only on that input token and on vectors."""
    shape = get_shape(node)
    if len(shape) != 3 or shape[1] == 1:
        return False
    if get_op(node) is LINEAR or get_op(node) is LAYER_NORM:
        return get_kind(node) is Kind.WEIGHTED or (get_op(node) is LAYER_NORM and len(get_argument(node, 1)) == 1)
    if get_kind(node) is Kind.ELEMENTWISE:
        return all(get_shape(x) == shape or len(get_shape(x)) < 2 for x in node.all_input_nodes)
    return get_kind(node) is Kind.ACTIVATION and len(node.all_input_nodes) == 1


def _narrow_to_token(network: Network, nodes: list[Node], token: int) -> None:
    selected: dict[Node, Node] = {}
    for node in nodes:
        for x in (x for x in node.all_input_nodes if x not in nodes and len(get_shape(x)) == 3):
            if x not in selected:
                selected[x] = network.insert_node(aten.select.int, x, 1, token, before=node)
                get_metadata(selected[x]).shape, get_metadata(selected[x]).call_id = get_shape(x)[::2], "token"
                get_metadata(selected[x]).scope = get_metadata(node).scope.rpartition(".")[0]
            node.replace_input_with(x, selected[x])
        get_metadata(node).shape = get_shape(node)[::2]
