"""Passes that change the shapes or the channel order of layers, to suit a runtime's kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.graph.layers import get_groups, get_kernel_size, is_depthwise, is_transposed
from quantizer.graph.nodes import get_argument, get_first_input, get_metadata, get_name, get_shape, is_constant
from quantizer.graph.ops import ADD, CONV, MUL, OPS, SIZE, Kind, computes, get_kind, get_op
from quantizer.graph.patterns import get_operands, get_sole_consumer
from quantizer.lowering.geometry import dilate_kernel

_PADDED_KERNEL_SIZES = {(3, 3), (5, 5), (7, 7)}
_ALIGNMENT = 16


def dilate_kernels(network: QuantizedNetwork, lacks_dilation: Callable[[Node], bool]) -> None:
    """Replace the dilation and output padding of each integer layer that `lacks_dilation` by zeros in its kernel."""
    for node in filter(lacks_dilation, filter(network.is_integer_layer, network.layer_nodes)):
        layer, (*others, dilation, transposed, output_padding, groups) = network.layers[get_name(node)], node.args
        network.set_layer(node, layer.replace_int_data(dilate_kernel(layer.weight.int_data, dilation, output_padding)))
        node.args = (*others, [1], transposed, [0], groups)


@computes(OPS["pixel_shuffle"], "quantizer.depth_to_space")
def depth_to_space(x: Tensor, factor: int) -> Tensor:
    """Apply a pixel shuffle in LiteRT's channel order, where the channels of each output pixel are contiguous."""
    return torch.pixel_shuffle(x.unflatten(1, (factor**2, -1)).transpose(1, 2).flatten(1, 2), factor)


def fold_pixel_shuffles(network: QuantizedNetwork) -> None:
    """Reorder the channels of a convolution before a pixel shuffle for DEPTH_TO_SPACE, which saves a transpose."""
    for node in network.graph.find_nodes(op="call_function", target=torch.ops.aten.pixel_shuffle.default):
        source, factor = get_first_input(node), get_argument(node, 1)
        while get_kind(source) is Kind.ACTIVATION and get_sole_consumer(source) and len(source.all_input_nodes) == 1:
            source = get_first_input(source)
        layer = network.layers.get(get_name(source))
        is_dense = get_op(source) is CONV and get_groups(source) == 1 and not is_transposed(source)
        if layer and is_dense and len(get_shape(node)) == 4 and get_sole_consumer(source):
            channels = torch.arange(len(layer.weight.int_data)).view(-1, factor**2).T.flatten()
            network.set_layer(source, layer.select_outputs(channels.tolist()))
            node.target = depth_to_space


def pad_depthwise_layers(network: QuantizedNetwork) -> None:
    """Add unused channels to depthwise layers, since ONNX Runtime's fast kernels take multiples of 16.

    The adjacent dense layers get the same channels, so the file needs no Pad or Slice.
    """
    for node in network.layer_nodes:
        channels = get_shape(node)[1] if get_kernel_size(node) in _PADDED_KERNEL_SIZES and is_depthwise(node) else 0
        if channels > _ALIGNMENT and channels % _ALIGNMENT and (tensors := _find_coupled_tensors(node, network)):
            _add_channels(network, tensors, -channels % _ALIGNMENT)


def is_dense_int8_conv(node: Node, network: QuantizedNetwork) -> bool:
    return _is_int8_conv(node, network) and get_groups(node) == 1


def _is_int8_conv(node: Node, network: QuantizedNetwork) -> bool:
    return get_op(node) is CONV and not is_transposed(node) and network.is_int8_layer(node)


def _find_coupled_tensors(depthwise: Node, network: QuantizedNetwork) -> set[Node]:
    """Return the tensors between the dense layers around `depthwise`, or none if one of them cannot be padded."""
    tensors, pending = set[Node](), [depthwise]
    while pending:
        if (node := pending.pop()) in tensors:
            continue
        tensors.add(node)
        is_dense = is_dense_int8_conv(node, network)
        if get_shape(node)[1:2] != get_shape(depthwise)[1:2] or not (is_dense or _is_channelwise(node, network)):
            return set()
        pending += [] if is_dense else get_operands(node)
        for user in node.users:
            reads_other_size = get_op(user) is SIZE and get_argument(user, 1) % len(get_shape(node)) != 1
            if not reads_other_size and not is_dense_int8_conv(user, network):
                pending.append(user)
    return tensors


def _is_channelwise(node: Node, network: QuantizedNetwork) -> bool:
    """Return whether `node` computes each channel independently, and all of its parameters can be padded."""
    if any(len(get_shape(x)) != 4 for x in (node, *get_operands(node))):
        return False
    if get_kind(node) is Kind.WEIGHTED:
        return _is_int8_conv(node, network) and is_depthwise(node)
    if get_op(node) in (ADD, MUL):
        parameters = [x for x in node.all_input_nodes if x not in get_operands(node)]
        return all(is_constant(x) and len(x.users) == 1 and len(get_shape(x)) == 3 for x in parameters)
    is_pool = get_kind(node) in (Kind.AVERAGE, Kind.MAX_POOL) and get_op(node).channel_axis(node, 1) == 1
    return (is_pool or get_kind(node) is Kind.ACTIVATION) and len(node.all_input_nodes) == 1


def _add_channels(network: QuantizedNetwork, tensors: set[Node], extra_count: int) -> None:
    for node in sorted(tensors):
        batch_size, channels, *sizes = get_shape(node)
        get_metadata(node).shape = (batch_size, channels + extra_count, *sizes)
        indices = [*range(channels), *[-1] * extra_count]  # copies of the last channel have valid scales
        if layer := network.layers.get(get_name(node)):
            if get_groups(node) > 1:
                node.update_arg(len(node.args) - 1, len(indices))
            network.set_layer(node, layer.select_outputs(indices))
        else:
            for constant in (x for x in node.all_input_nodes if is_constant(x) and get_shape(x)[0] == channels):
                network.set_constant(constant, network.get_constant(constant)[indices])
    for consumer in network.layer_nodes:
        if get_first_input(consumer) in tensors and get_groups(consumer) == 1:
            layer = network.layers[get_name(consumer)]
            int_data = pad(layer.weight.int_data, [0, 0, 0, 0, 0, extra_count])
            network.set_layer(consumer, layer.replace_int_data(int_data))
