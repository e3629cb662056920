"""Folds per-channel arithmetic with constants into the layer before it: BatchNorm, biases and layer scales."""

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.capture import torch_compat
from quantizer.graph.layers import count_output_channels, from_matrix, get_channel_axis, to_matrix
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_first_input, get_metadata, get_name, get_shape, is_constant
from quantizer.graph.ops import ADD, ITEM, MUL, SUB, Kind, get_kind, get_op, get_packet, scale_shift
from quantizer.graph.patterns import feeds_softmax, find_ancestors, get_consumers, get_sole_consumer

aten = torch.ops.aten
_BATCH_NORMS = (aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit_no_training)
# A constant this large is a mask. As a bias, it would dominate the layer's range.
_MAX_BIAS, _MAX_SOFTMAX_BIAS = 1e4, 32


class AffineFolding:
    """Gives layers new constants, so that other consumers of a shared weight keep the old ones."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._folded: dict[str, tuple[Node, Node | None]] = {}

    def fold_into(self, layer: Node, scale: Tensor | None, shift: Tensor | None, origin: object) -> None:
        """Give `layer` the weights that compute `scale * layer + shift`.

        Layers that share their weights and the `origin` of `scale` and `shift` also share the new constants.
        """
        key = str((layer.args[1:3], origin))
        if key not in self._folded:
            self._folded[key] = self._create_constants(layer, scale, shift)
        layer.args = (get_first_input(layer), *self._folded[key], *layer.args[3:])

    def _create_constants(self, layer: Node, scale: Tensor | None, shift: Tensor | None) -> tuple[Node, Node | None]:
        network, weight = self.network, get_argument(layer, "weight")
        bias = network.get_constant(get_argument(layer, "bias"))
        if scale is not None:
            matrix = to_matrix(layer, network.get_constant(weight))
            scaled = from_matrix(layer, matrix * scale.view(len(matrix), -1, 1))
            weight, bias = network.add_constant(scaled, get_name(weight), layer), None if bias is None else bias * scale
        if shift is not None:
            bias = shift.clone() if bias is None else bias + shift
        name = get_name(weight).removesuffix("weight") + "bias"
        return weight, None if bias is None else network.add_constant(bias, name, layer)


def fold_affine_ops(network: Network) -> None:
    """Fold each per-channel sum or product with a constant into the layer whose sole consumer it is.

    A scale after the last layer is kept unless a shift follows: it decodes results, such as boxes.
    """
    folding, upstream = AffineFolding(network), find_ancestors(network.layer_nodes)
    for layer in network.layer_nodes:
        while (node := get_sole_consumer(layer)) and (value := _get_channel_values(network, layer, node)) is not None:
            origin = (node.target, [a for a in node.args if a is not layer])
            if get_op(node) in (ADD, SUB):
                if not value.abs().max() < (_MAX_SOFTMAX_BIAS if feeds_softmax(node) else _MAX_BIAS):
                    break
                folding.fold_into(layer, None, value if get_op(node) is ADD else -value, origin)
            else:
                scale = value if get_op(node) is MUL else 1 / value
                has_shift = any(get_op(n) is ADD and any(map(is_constant, n.args)) for n in get_consumers(node))
                if not (node in upstream or has_shift) or not scale.isfinite().all():
                    break
                folding.fold_into(layer, scale, None, origin)
            node.replace_all_uses_with(layer)
            network.graph.erase_node(node)


def _get_channel_values(network: Network, layer: Node, node: Node) -> Tensor | None:
    """Return the constant that `node` combines with the result of `layer`, if it has one value per channel."""
    if get_kind(node) is not Kind.ELEMENTWISE or len(node.args) != 2 or node.kwargs:
        return None
    other = get_argument(node, 0 if get_op(node) in (ADD, MUL) and get_first_input(node) is not layer else 1)
    if not is_constant(other):
        return None
    value, rank, channels = network.get_constant(other), len(get_shape(layer)), count_output_channels(layer)
    sizes = (1,) * (rank - value.ndim) + tuple(value.shape)
    if value.ndim > rank or sizes[get_channel_axis(layer)] != value.numel() or value.numel() not in (1, channels):
        return None
    return None if value.is_complex() else value.float().flatten().expand(channels).contiguous()


def fold_batch_norms(network: Network) -> None:
    """Fold each BatchNorm that is the sole consumer of a layer, or of a concat of layers, along the channel axis.

    Any other becomes a per-channel scale and shift. One that uses batch statistics is unchanged.
    """
    folding = AffineFolding(network)
    for norm in network.nodes:
        if (result := _find_batch_norm_result(norm)) is None:
            continue
        scale, shift = _compute_scale_shift(network, norm)
        layers = _find_foldable_layers(norm)
        if not layers:
            result.replace_all_uses_with(_insert_scale_shift(network, norm, result, scale, shift))
            continue
        start = 0
        for layer in layers:
            end = start + count_output_channels(layer)
            folding.fold_into(layer, scale[start:end], shift[start:end], (norm.args[1:], start))
            start = end
        result.replace_all_uses_with(get_first_input(norm))
        if result is not norm:
            network.graph.erase_node(result)
        if not norm.users:
            network.graph.erase_node(norm)


def _insert_scale_shift(network: Network, norm: Node, result: Node, scale: Tensor, shift: Tensor) -> Node:
    shape, scope = (-1, *[1] * len(get_shape(result)[2:])), get_metadata(norm).scope
    weight = network.add_constant(scale.view(shape), f"{scope}.weight", norm)
    bias = network.add_constant(shift.view(shape), f"{scope}.bias", norm)
    return network.insert_node(scale_shift, get_first_input(norm), weight, bias, before=norm, like=result)


def _find_batch_norm_result(norm: Node) -> Node | None:
    """Return the node that holds the normalized tensor, if `norm` is a BatchNorm with running statistics."""
    if get_packet(norm) not in _BATCH_NORMS or get_argument(norm, "running_mean") is None:
        return None
    is_training = "training" in torch_compat.get_argument_names(norm.target) and get_argument(norm, "training")
    if is_training or not all(map(is_constant, filter(None, norm.args[1:5]))):
        return None
    if get_packet(norm) is aten.batch_norm:
        return norm
    item = get_sole_consumer(norm)
    return item if item and get_op(item) is ITEM and get_argument(item, 1) == 0 else None


def _compute_scale_shift(network: Network, norm: Node) -> tuple[Tensor, Tensor]:
    weight, bias, mean, variance = (network.get_constant(node) for node in norm.args[1:5])
    # A division, as in Vitis AI: with a reciprocal root, a few weights in a million would round the other way.
    scale = (1 if weight is None else weight) / (variance + get_argument(norm, "eps")).sqrt()
    return scale, (0 if bias is None else bias) - mean * scale


def _find_foldable_layers(norm: Node) -> list[Node]:
    x = get_first_input(norm)
    layers = [x]
    if get_kind(x) is Kind.CONCAT and get_argument(x, "dim") % len(get_shape(x)) == 1:
        layers = list(get_argument(x, "tensors"))
        if len(set(layers)) < len(layers) or any(get_sole_consumer(layer) is not x for layer in layers):
            return []
    has_channels_first = all(get_kind(n) is Kind.WEIGHTED and get_channel_axis(n) == 1 for n in layers)
    return layers if has_channels_first and get_sole_consumer(x) is norm else []
