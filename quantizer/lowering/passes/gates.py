"""Per-channel affine functions, such as equalization scales, which writers turn into depthwise convolutions."""

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.graph import ops
from quantizer.graph.nodes import get_broadcast_shape, get_first_input, get_metadata, get_name, get_shape, is_constant


def get_channel_affine(node: Node, network: QuantizedNetwork) -> tuple[Tensor, Tensor] | None:
    """Return `(slopes, shifts)` if `node` computes `x * slopes + shifts` for each channel of a quantized map `x`."""
    shape = get_shape(node)
    if ops.get_op(node) not in (ops.MUL, ops.BATCH_NORM) or len(shape) < 3:
        return None
    channel_shape = (shape[1], *get_broadcast_shape(1, len(shape))[1:])
    is_per_channel = all(is_constant(x) and get_shape(x) == channel_shape for x in node.args[1:])  # type: ignore[arg-type]
    if not is_per_channel or not network.get_annotation(node).input_qparams:
        return None
    slopes, *shifts = (network.get_constant(x).flatten().cpu() for x in node.args[1:])
    return slopes, sum(shifts, torch.zeros_like(slopes))


def fuse_hard_sigmoids(network: QuantizedNetwork) -> None:
    """Merge each quantized hard sigmoid with the unquantized affine function before it, so that one kernel has both."""
    for node in network.graph.find_nodes(op="call_function", target=torch.ops.aten.hardsigmoid.default):
        producer, qparams = get_first_input(node), network.get_annotation(node).own_qparams
        if qparams and not network.find_qparams(producer) and (affine := get_channel_affine(producer, network)):
            like = network.get_constant(producer.args[1])
            slopes, shifts = (x.view_as(like).to(like.device) / 6 for x in affine)
            parameters = {"slopes": slopes, "shifts": shifts + 0.5}
            constants = [network.add_constant(x, f"{get_name(node)}.{role}", node) for role, x in parameters.items()]
            node.target, node.args = ops.scale_shift, (get_first_input(producer), *constants)
            if qparams.quantize_bounds(0, 1) != qparams.centered_range:  # otherwise, saturation does the clipping
                unclipped = network.insert_node(node.target, *node.args, before=node)
                get_metadata(unclipped).name += ".unclipped"
                node.target, node.args = torch.ops.aten.hardtanh.default, (unclipped, 0.0, 1.0)
