"""Runs a graph on meta tensors, to find its shapes for other input sizes."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.nodes import call_node, get_node_dtype, is_constant
from quantizer.graph.ops import LSTM_KERNELS, RECURRENT, get_op, make_recurrent_outputs

if TYPE_CHECKING:
    from quantizer.graph.network import Network


def run_without_data(network: "Network", nodes: Sequence[Node], shapes: Sequence[Sequence[int]]) -> dict[Node, Any]:
    """Return the values of the inputs and `nodes` as meta tensors and numbers. Those that need data are absent."""
    values: dict[Node, Any] = {}
    for node, shape, dtype in zip(network.inputs, shapes, network.signature.input_dtypes, strict=True):
        placeholder = torch.empty(list(shape), dtype=getattr(torch, dtype), device="meta")
        values[node] = placeholder.to(get_node_dtype(node)) if placeholder.is_floating_point() else placeholder
    for node in nodes:
        if is_constant(node) and isinstance(value := network.get_constant(node), Tensor):
            values[node] = value.to("meta")
        elif node.op == "call_function" and all(x in values for x in node.all_input_nodes):
            is_recurrent = get_op(node) in (*RECURRENT, *LSTM_KERNELS)  # it would run step by step
            with contextlib.suppress(Exception):  # torch has many errors for an operation that needs data
                values[node] = call_node(node, values, make_recurrent_outputs if is_recurrent else None)
    return values
