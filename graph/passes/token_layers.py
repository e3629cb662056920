"""Lets a linear layer read tokens as they are, where the model flattens them to a matrix and back around it."""

from torch import Tensor
from torch.fx import Node

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_first_input, get_metadata, get_shape
from quantizer.graph.ops import LINEAR, RESHAPES, get_op


def unflatten_linears(network: Network) -> None:
    """Remove such a pair of reshapes, so that the layer's input scales can be folded into the norm before them."""
    for layer in network.layer_nodes:
        flat, restored = get_first_input(layer), next(iter(layer.users))
        if get_op(layer) is not LINEAR or len(layer.users) > 1 or not {get_op(flat), get_op(restored)} <= {*RESHAPES}:
            continue
        x = get_first_input(flat)
        before, after = _get_traced_sizes(x), _get_traced_sizes(restored)
        keeps_channels = get_shape(x)[-1:] == get_shape(flat)[-1:] and get_shape(restored)[-1:] == get_shape(layer)[-1:]
        if before and after and before[:-1] == after[:-1] and keeps_channels and before[-1].isdigit():
            layer.update_arg(0, x)
            restored.replace_all_uses_with(layer)
            get_metadata(layer).shape, layer.meta["val"] = get_shape(restored), restored.meta["val"]


def _get_traced_sizes(node: Node) -> list[str]:
    """Return the sizes as expressions, which are equal only if the sizes are equal for every input."""
    value = node.meta.get("val")
    return list(map(str, value.shape)) if isinstance(value, Tensor) else []
