"""Replaces a GELU that the model spells out in arithmetic with the operation, which runtimes compute in one kernel."""

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.network import Network
from quantizer.graph.nodes import call_node, get_metadata
from quantizer.graph.ops import MUL, get_op

_ARITHMETIC = ("mul", "add", "div", "pow", "tanh", "erf")
_MAX_NODES = 10
_TOLERANCE = 1e-6  # allows for constants with six digits, and tells the two forms of GELU apart


def fuse_gelus(network: Network) -> None:
    """Find each GELU by its values, so that the order and the grouping of the arithmetic do not matter."""
    for end in (node for node in network.nodes if get_op(node) is MUL and not get_metadata(node).is_float64):
        nodes, inputs = [end], set(end.all_input_nodes)
        while len(inputs) > 1 or not any(get_op(node).name in ("tanh", "erf") for node in nodes):
            last = max(inputs, default=end)
            if len(nodes) == _MAX_NODES or get_op(last).name not in _ARITHMETIC or not last.users.keys() <= {*nodes}:
                break
            nodes.insert(0, last)
            inputs = inputs - {last} | {*last.all_input_nodes}
        else:
            x = next(iter(inputs))
            is_float = isinstance(traced := x.meta.get("val"), Tensor) and traced.is_floating_point()
            if is_float and (approximation := _find_approximation(x, nodes)):
                end.target, end.args, end.kwargs = torch.ops.aten.gelu.default, (x,), {"approximate": approximation}


def _find_approximation(x: Node, nodes: list[Node]) -> str | None:
    """Return the `approximate` argument of the GELU that `nodes` compute from `x`, or None if they compute none."""
    points = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-1e3, 1e3])]).double()
    values = {x: points}
    for node in nodes:
        values[node] = call_node(node, values)
    for approximation in ("none", "tanh"):
        expected = torch.nn.functional.gelu(points, approximate=approximation)
        if torch.allclose(values[nodes[-1]], expected, _TOLERANCE, _TOLERANCE):
            return approximation
    return None
