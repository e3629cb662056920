"""Rewrites every convolution and linear layer to its canonical form."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.compact_matrix import CompactMatrix, iterate_row_chunks
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_first_input, get_metadata, get_name, get_shape, is_constant
from quantizer.graph.ops import TABLES, get_matrices, get_op, get_packet

aten = torch.ops.aten


def unify_convolutions(network: Network) -> None:
    """Rewrite every convolution as `aten.convolution` on a batch, with one number per dimension in each setting."""
    for node in network.nodes:
        settings: Any = node.args[3:9]
        if get_packet(node) in (aten.conv1d, aten.conv2d, aten.conv3d):
            stride, padding, dilation, groups = settings
            transposed, output_padding = False, [0]
        elif get_packet(node) in (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d):
            stride, padding, output_padding, groups, dilation = settings
            transposed = True
        elif get_packet(node) in (aten.convolution, aten._convolution):
            stride, padding, dilation, transposed, output_padding, groups = settings
        else:
            continue
        x, kernel = get_first_input(node), get_shape(get_argument(node, "weight"))[2:]
        rank = len(kernel)
        if len(get_shape(node)) == rank + 1:  # unbatched
            x = network.insert_node(aten.unsqueeze.default, x, 0, before=node)
            squeezed = network.insert_node(aten.squeeze.dim, node, 0, before=node.next, like=node)
            node.replace_all_uses_with(squeezed, lambda user, squeezed=squeezed: user is not squeezed)  # type: ignore[misc]
            get_metadata(node).shape = (1, *get_shape(node))
        stride, dilation, output_padding = (_expand_setting(x, rank) for x in (stride, dilation, output_padding))
        if isinstance(padding, str):
            totals = [d * (k - 1) if padding == "same" else 0 for d, k in zip(dilation, kernel, strict=True)]
            padding = [total // 2 for total in totals]
            if any(total % 2 for total in totals):
                pads = [side for total in reversed(totals) for side in (0, total % 2)]
                x = network.insert_node(aten.pad.default, x, pads, "constant", None, before=node)
        settings = (stride, _expand_setting(padding, rank), dilation, transposed, output_padding, groups)
        node.target, node.args = aten.convolution.default, (x, *node.args[1:3], *settings)


def _expand_setting(setting: Any, rank: int) -> list[int]:
    return (list(setting) * rank)[:rank]


def convert_matmuls_to_linears(network: Network) -> None:
    """Rewrite each product with a constant matrix as a linear layer."""
    transposes: dict[Node, Node] = {}
    for node in network.nodes:
        if node.target in (aten.matmul.default, aten.mm.default):
            x, matrix, addend = get_argument(node, 0), get_argument(node, 1), None
        elif node.target is aten.addmm.default and all(factor == 1 for factor in node.kwargs.values()):
            addend, x, matrix = node.args[:3]
        else:
            continue
        if not (is_constant(matrix) and get_metadata(matrix).is_float and len(get_shape(matrix)) == 2):
            continue
        if matrix not in transposes:
            weight = aten.t.default(network.get_constant(matrix))
            weight = weight if isinstance(weight, CompactMatrix) else weight.contiguous()
            transposes[matrix] = network.add_constant(weight, get_name(matrix), node)
        node.target, node.args, node.kwargs = aten.linear.default, (x, transposes[matrix], None), {}
        if addend is not None:
            total = network.insert_node(aten.add.Tensor, addend, addend, before=node.next, like=node)
            node.replace_all_uses_with(total)
            total.update_arg(0, node)


def tie_heads(network: Network) -> None:
    """Let a linear layer whose weight equals an embedding's table read that table, as in `x @ table.T`."""
    tables = [table for node in network.nodes if get_op(node) in TABLES for table in get_matrices(node)]
    for layer, table in itertools.product(network.layer_nodes, tables):
        weight = get_argument(layer, "weight")
        if weight is not table and _is_equal(network.get_constant(weight), network.get_constant(table)):
            layer.update_arg(1, table)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(first[rows].equal(second[rows]) for rows in iterate_row_chunks(first))
