"""Fold equalization scales and offsets into a normalization's weight and bias, which costs nothing at run time."""

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_broadcast_shape, get_metadata, get_name, get_shape, is_constant
from quantizer.graph.ops import LAYER_NORM, MUL, RMS_NORM, get_op
from quantizer.graph.patterns import get_consumers

_WEIGHT_INDEX, _BIAS_INDEX = 2, 3  # in the arguments of a LayerNorm. An RMSNorm has the first


def _find_parameter_indices(node: Node) -> list[int]:
    """Return the indices of the arguments that the result is proportional to. A hand-written norm ends in a product."""
    if get_op(node) is MUL:
        return [index for index, x in enumerate(node.args) if is_constant(x)][:1]
    if get_op(node) not in (LAYER_NORM, RMS_NORM) or get_argument(node, _WEIGHT_INDEX) is None:
        return []
    has_bias = get_op(node) is LAYER_NORM and get_argument(node, _BIAS_INDEX) is not None
    return [_WEIGHT_INDEX, _BIAS_INDEX] if has_bias else [_WEIGHT_INDEX]


def can_absorb_scales(node: Node, axis: int | None) -> bool:
    """Return whether `node` is a normalization with constant parameters, one for each channel along `axis`."""
    parameters = [get_argument(node, index) for index in _find_parameter_indices(node)]
    has_vectors = all(
        is_constant(x) and get_metadata(x).is_float and get_shape(x) == get_shape(node)[-1:] for x in parameters
    )
    return bool(parameters) and has_vectors and axis == len(get_shape(node)) - 1


def absorb_scales(network: Network, norm: Node, scales: Tensor) -> None:
    for index, role in zip(_find_parameter_indices(norm), ("weight", "bias"), strict=False):
        value = network.get_constant(get_argument(norm, index))
        network.replace_constant(norm, index, value * scales.to(value), f"{get_name(norm)}.{role}")


def can_absorb_offsets(node: Node, layers: list[Node]) -> bool:
    """Return whether `node` is a LayerNorm that only the linear `layers` read."""
    is_norm = get_op(node) is LAYER_NORM and can_absorb_scales(node, len(get_shape(node)) - 1)
    return is_norm and set(get_consumers(node)) <= set(layers)


def subtract_offsets(network: Network, layers: list[Node], offsets: Tensor, axis: int) -> None:
    """Make `layers`, which have one input, read it minus `offsets`, which lie along `axis`."""
    x, first = get_argument(layers[0], 0), min(layers)
    if axis == len(get_shape(x)) - 1 and can_absorb_offsets(x, layers):
        bias = network.get_constant(get_argument(x, _BIAS_INDEX))
        network.replace_constant(x, _BIAS_INDEX, -offsets if bias is None else bias - offsets, f"{get_name(x)}.bias")
        return
    name, shape = f"{get_name(first)}.centered", get_broadcast_shape(axis, len(get_shape(x)))
    constant = network.add_constant(offsets.view(shape), f"{name}.offsets", first)
    difference = network.insert_node(torch.ops.aten.sub.Tensor, x, constant, before=first, like=x)
    get_metadata(difference).name = name
    for layer in layers:
        layer.update_arg(0, difference)
