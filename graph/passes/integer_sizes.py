"""Computes resized image sizes in integers, for runtimes without float64.

Python computes `int(height * min(800 / a, 1333 / b))` in float64, and float32 can give a size that differs by one.
The exact result, `min(height * 800 // a, height * 1333 // b)`, is the same in every runtime. It is one more than
Python's where float64 falls just short of an integer.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_metadata, get_name
from quantizer.graph.ops import SIZE, get_op

Ratio = tuple[list[Any], list[Any]]  # the factors of the numerator and of the denominator
_INTEGER_OPS = (operator.add, operator.sub, operator.mul, operator.floordiv, torch.sym_min, torch.sym_max)
_RATIO_OPS = (torch.sym_float, torch.sym_min, operator.mul, operator.truediv)


def rewrite_sizes_as_integers(network: Network) -> None:
    """Rewrite each truncated minimum of ratios of sizes."""
    for node in network.nodes:
        if node.target in (math.trunc, math.floor) and (ratios := _parse_ratios(node.args[0])):
            insert = functools.partial(_insert_chain, network, node)
            quotients = [insert(operator.floordiv, [insert(operator.mul, side) for side in ratio]) for ratio in ratios]
            node.replace_all_uses_with(insert(torch.sym_min, quotients))
    network.remove_dead_nodes()


def _insert_chain(network: Network, before: Node, function: Any, operands: list[Any]) -> Any:
    """Insert the nodes that reduce `operands` with `function`, and return the last."""
    result, *others = operands or [1]
    for operand in others:
        result = network.insert_node(function, result, operand, before=before)
        get_metadata(result).name = f"{get_name(before)}.{result.name}"
    return result


def _is_integer(value: Any) -> bool:
    if not isinstance(value, Node):
        return isinstance(value, int)
    return get_op(value) is SIZE or (value.target in _INTEGER_OPS and all(map(_is_integer, value.args)))


def _parse_ratios(value: Any) -> list[Ratio]:
    """Return the ratios whose minimum is `value`, or an empty list if it has another form."""
    if _is_integer(value):
        return [([value], [])]
    if not isinstance(value, Node) or value.target not in _RATIO_OPS:
        return []
    if not all(operands := list(map(_parse_ratios, value.args))):
        return []
    if value.target in (torch.sym_float, torch.sym_min):
        return [ratio for ratios in operands for ratio in ratios]
    if value.target is operator.mul:
        return [(a[0] + b[0], a[1] + b[1]) for a in operands[0] for b in operands[1]]
    dividends, divisors = operands
    return [(a[0] + b[1], a[1] + b[0]) for a in dividends for b in divisors] if len(divisors) == 1 else []
