"""NVIDIA's TensorRT: signed activations with no zero point. It places the quantizers of outputs itself."""

from dataclasses import replace

from torch.fx import Node

from quantizer.core.spec import TensorSpec
from quantizer.core.target import Costs, Target
from quantizer.formats.onnx.file_format import TensorRtFormat
from quantizer.graph.layers import is_transposed


class TensorRt(Target):
    name = "tensorrt"
    activations = TensorSpec()
    bias = None
    has_float64 = False
    quantizes_skips = True
    formats = (TensorRtFormat(),)
    # Estimates: tensor cores multiply integers far faster, and elementwise work is fused into the layers.
    costs = Costs(0, layer_mac=0.003, matmul_mac=0.003, float_element=0.03, integer_element=0.03, conversion=0)

    def get_weight_spec(self, layer: Node, bits: int) -> TensorSpec:
        return replace(self.weights, bits=bits, per_channel=not is_transposed(layer))


TARGET = TensorRt()
