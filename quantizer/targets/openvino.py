"""Intel's OpenVINO: unsigned activations with a zero point, and float biases."""

import math
from dataclasses import replace

from torch.fx import Node

from quantizer.core.spec import X86_MAX_WEIGHT, TensorSpec
from quantizer.core.target import BlockKernel, Costs, Target
from quantizer.formats.onnx.file_format import OpenVinoFormat
from quantizer.graph.layers import is_depthwise
from quantizer.graph.nodes import get_shape


class OpenVino(Target):
    name = "openvino"
    has_float64 = False
    activations = TensorSpec(signed=False, symmetric=False)
    bias = None
    max_activation_bits, min_weight_bits = 16, 4
    quantizes_skips = True
    block_kernel = BlockKernel(TensorSpec(symmetric=False), (16, 32, 64, 128, 256))
    formats = (OpenVinoFormat(),)
    # Elementwise operations are fused into the layers.
    costs = Costs(call_overhead=300, float_element=0.03, integer_element=0.03)

    def can_rescale(self, tensor: Node) -> bool:
        """Reject a 1x1 feature map: with that multiplication fused, an AVX-512 convolution is wrong at batch size 1."""
        return len(get_shape(tensor)) < 3 or math.prod(get_shape(tensor)[2:]) > 1

    def get_weight_spec(self, layer: Node, bits: int) -> TensorSpec:
        spec = super().get_weight_spec(layer, bits)
        return spec if is_depthwise(layer) else replace(spec, largest_code=X86_MAX_WEIGHT)


TARGET = OpenVino()
