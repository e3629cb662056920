"""Networks with an annotation's structure and synthetic parameters, whose latency is that of calibrated ones."""

import math

import torch
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.gates import lower_gates
from quantizer.calibration.prepare import create_quantized_network, insert_dynamic_quantizers
from quantizer.core.qparams import Grid
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.core.spec import Fixed
from quantizer.finetune.fitting import make_integer_layer
from quantizer.finetune.layer_reconstruction import LayerSolution
from quantizer.finetune.solvers.blocks import round_without_data
from quantizer.finetune.weight_only import can_use_lstm_kernel, round_matrix_data_free
from quantizer.graph.layers import count_output_channels, to_matrix
from quantizer.graph.nodes import get_argument, get_metadata, get_name
from quantizer.graph.ops import Trait, get_active_range, get_matrices, has_trait, use_dynamic_lstm


def create_synthetic_network(annotation: Annotation) -> QuantizedNetwork:
    """Return the network with data-free rounding, ranges from one example, and no equalization."""
    network = create_quantized_network(annotation)
    network.outputs = network.outputs[: len(network.signature.output_dtypes)]
    roots = {get_name(tensor): annotation.get_qparams_root(tensor) for tensor in annotation.tensor_bits}
    network.qparams = {name: _estimate_qparams(annotation, root) for name, root in roots.items()}
    lower_gates(network, annotation)
    insert_dynamic_quantizers(network, annotation, {})
    copies = network.index_by_name()
    for layer, bits in annotation.layers.items():
        copy, spec = copies[get_name(layer)], annotation.get_weight_spec(layer)
        matrix = to_matrix(copy, network.get_constant(get_argument(copy, "weight")))
        solution = LayerSolution(
            round_without_data(matrix, spec, matrix.new_ones(matrix.shape[:2])),
            torch.ones(count_output_channels(layer)),
        )
        is_float = layer in annotation.in_float
        network.set_layer(copy, make_integer_layer(network, copy, bits, solution, weights_only=is_float))
    for node in annotation.weight_only:
        if can_use_lstm_kernel(annotation, node):
            use_dynamic_lstm(copies[get_name(node)])
        for constant in (copies[get_name(x)] for x in get_matrices(node) if get_name(x) not in network.matrices):
            matrix = network.get_constant(constant)
            network.set_matrix(constant, round_matrix_data_free(matrix, annotation.get_weight_spec(node)))
    network.remove_dead_nodes()
    return network


def _estimate_qparams(annotation: Annotation, tensor: Node) -> Grid:
    spec, abs_max = annotation.get_tensor_spec(tensor), get_metadata(tensor).abs_max
    high = abs_max if 0 < abs_max < math.inf else 1.0
    low, high = (0.0, min(high, get_active_range(tensor)[1])) if has_trait(tensor, Trait.RECTIFIES) else (-high, high)
    low, high = (0.0, 1.0) if has_trait(tensor, Trait.GATES) else (low, high)
    low, high = (spec.grid.low, spec.grid.high) if isinstance(spec.grid, Fixed) else (low, high)
    return spec.make_qparams((high - low) / 2**spec.bits, low)
