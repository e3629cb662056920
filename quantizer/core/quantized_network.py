"""The quantized network: finetuning fills it in, the simulation runs it, and every saved or exported file holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from quantizer.core.node_annotation import ComputeMode, NodeAnnotation
from quantizer.core.qparams import Grid
from quantizer.core.qtensor import QuantizedTensor
from quantizer.core.quantized_storage import QuantizedStorage
from quantizer.core.target import Target
from quantizer.graph.kernels import to_fastest_layout
from quantizer.graph.layers import get_next_activation, is_transposed
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_name
from quantizer.graph.ops import EMBEDDING, LINEAR, allocates_output, get_op
from quantizer.graph.patterns import find_qparams_origin
from quantizer.graph.signature import Signature


@dataclass(frozen=True)
class IntegerLayer:
    """The final parameters of a convolution or linear layer. All are on the CPU."""

    weight: QuantizedTensor
    bias: Tensor | None  # integer, or float if there is no scale
    bias_scale: Tensor | None
    weights_only: bool = False  # whether it computes in float, on an input that need not be quantized

    def dequantize_bias(self) -> Tensor | None:
        return self.bias if self.bias is None or self.bias_scale is None else self.bias.float() * self.bias_scale

    def replace_int_data(self, int_data: Tensor) -> "IntegerLayer":
        return replace(self, weight=replace(self.weight, int_data=int_data))

    def select_outputs(self, indices: Sequence[int]) -> "IntegerLayer":
        """Return the layer with the output channels at `indices`. It must not be a transposed convolution."""

        def select(tensor: Any) -> Any:
            return tensor if tensor is None or len(tensor) == 1 else tensor[list(indices)]

        weight = replace(self.weight, int_data=select(self.weight.int_data), scale=select(self.weight.scale))
        return replace(self, weight=weight, bias=select(self.bias), bias_scale=select(self.bias_scale))


def get_weight_axis(layer: Node) -> int:
    """Return the axis of the weight that has per-channel scales."""
    return int(is_transposed(layer))


class QuantizedNetwork(Network):
    """A network with quantization parameters and integer weights. Running it simulates the target."""

    def __init__(self, signature: Signature, target: Target) -> None:
        super().__init__(fx.Graph(), signature)
        self.target = target
        self.qparams: dict[str, Grid] = {}  # by the name of the node whose output is quantized
        self.layers: dict[str, IntegerLayer] = {}
        self.matrices: dict[str, QuantizedTensor] = {}  # by the name of the constant

    def copy(self) -> "QuantizedNetwork":
        other = QuantizedNetwork(self.signature, self.target)
        self.copy_into(other)
        other.qparams, other.layers, other.matrices = dict(self.qparams), dict(self.layers), dict(self.matrices)
        return other

    def get_annotation(self, node: Node) -> NodeAnnotation:
        return NodeAnnotation(self, node)

    def evaluate_node(self, node: Node, values: Mapping[Node, Any]) -> Any:
        value, qparams = self.compute_node(node, values), self.get_annotation(node).own_qparams
        if qparams is None:
            return value
        return qparams.fake_quantize(value, overwrite=allocates_output(node) and not value.requires_grad)

    def find_quantized_tensor(self, node: Node) -> Node | None:
        """Return `node`, or the producer whose quantization parameters its values still have."""
        return find_qparams_origin(node, lambda tensor: get_name(tensor) in self.qparams)

    def find_qparams(self, node: Node) -> Grid | None:
        tensor = self.find_quantized_tensor(node)
        return self.qparams[get_name(tensor)] if tensor else None

    def find_quantized_output(self, node: Node) -> Node | None:
        """Return `node`, or else the activation that follows it, whichever is quantized."""
        return next((x for x in (node, get_next_activation(node)) if x and get_name(x) in self.qparams), None)

    def is_int8_layer(self, node: Node) -> bool:
        """Return whether `node` is an integer layer whose input has at most 8 bits."""
        return self.is_integer_layer(node) and self.get_input_qparams(node).bits <= 8

    def is_integer_layer(self, node: Node) -> bool:
        """Return whether `node` is a convolution or linear layer with an integer kernel."""
        return get_name(node) in self.layers and self.get_annotation(node).mode is ComputeMode.STATIC

    def get_input_qparams(self, layer: Node) -> Grid:
        qparams = self.get_annotation(layer).input_qparams
        assert qparams is not None, "annotation quantizes the input of every integer layer"
        return qparams

    def list_compact_tensors(self) -> list[Tensor]:
        """Return the integers, scales and zero points of the weights that are dequantized at each use."""
        storages = (module for module in self.constants.children() if isinstance(module, QuantizedStorage))
        return list({id(tensor): tensor for storage in storages for tensor in storage.list_host_tensors()}.values())

    def set_matrix(self, constant: Node, matrix: QuantizedTensor) -> None:
        self.matrices[get_name(constant)] = matrix
        self.set_constant(constant, dequantize_constant(self, constant, matrix))

    def set_layer(self, node: Node, layer: IntegerLayer) -> None:
        self.layers[get_name(node)] = layer
        weight, bias = get_argument(node, "weight"), get_argument(node, "bias")
        self.set_constant(weight, dequantize_constant(self, weight, layer.weight))
        if bias is not None and (value := layer.dequantize_bias()) is not None:
            self.set_constant(bias, value.to(self.get_constant(weight).device))


def is_dequantized_at_use(network: Network, constant: Node) -> bool:
    return all(get_op(user) in (LINEAR, EMBEDDING) for user in constant.users) and network.should_be_compact(constant)


def dequantize_constant(network: Network, constant: Node, weight: QuantizedTensor) -> Tensor:
    """Return `weight` as a value for `constant`. In a large network, it is dequantized at each use instead."""
    device = network.get_constant(constant).device
    if is_dequantized_at_use(network, constant):
        return QuantizedStorage(weight, device).to_matrix()
    return to_fastest_layout(weight.dequantize()).to(device)


def wrap_float_network(network: Network, target: Target) -> QuantizedNetwork:
    """Return a copy of `network` with nothing quantized, so that `target`'s formats can write it."""
    result = QuantizedNetwork(network.signature, target)
    network.copy_into(result)
    return result
