"""The OpenVINO dialect, which writes a transformer's feed-forward layers as convolutions. No result changes.

Without VNNI, OpenVINO's integer matrix product is no faster than float, and its convolution is twice as fast. The
transposes cost part of that gain, so only pairs of layers are rewritten: their large hidden tensor needs none.
"""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from quantizer.formats.onnx.qdq import Qdq, dequantize_linear
from quantizer.formats.onnx.writer import Value
from quantizer.graph.nodes import get_argument, get_first_input, get_shape, is_constant
from quantizer.graph.ops import LINEAR, MUL, Kind, get_kind, get_op


class OpenVinoQdq(Qdq):
    def is_matmul(self, layer: Node) -> bool:
        return super().is_matmul(layer) and not (self._follows_linear(layer) or self._precedes_linear(layer))

    def write_op(self, node: Node, values: Mapping[Node, Any]) -> Any:
        if _scales_channels(node) and self._follows_linear(node) and self._precedes_linear(node):
            values = {**values, get_argument(node, 1): values[get_argument(node, 1)].reshape([-1, 1, 1])}
        return super().write_op(node, values)

    def write_layer(self, layer: Node, x: Value) -> Value:
        reads_nchw, returns_nchw = self._follows_linear(layer), self._precedes_linear(layer)
        if not (reads_nchw or returns_nchw):
            return super().write_layer(layer, x)
        w, (int_data, *qparams) = self.writer, self.get_initializers(layer, "weight")
        weight = dequantize_linear(w.add_op("Unsqueeze", int_data, [2, 3]), *qparams, axis=0)
        x = x if reads_nchw else w.add_op("Transpose", w.add_op("Unsqueeze", x, [1]), perm=[0, 3, 1, 2])
        result = w.add_op("Conv", x, weight, self.write_bias(layer))
        return result if returns_nchw else w.add_op("Squeeze", w.add_op("Transpose", result, perm=[0, 2, 3, 1]), [1])

    def _follows_linear(self, node: Node) -> bool:
        """Return whether an unbranched chain of elementwise operations leads from a token linear layer to `node`."""
        if not self._is_chain_member(node) or len((x := get_first_input(node)).users) > 1:
            return False
        return self._is_token_linear(x) or self._follows_linear(x)

    def _precedes_linear(self, node: Node) -> bool:
        if not self._is_chain_member(node) or len(node.users) != 1:
            return False
        (user,) = node.users
        return self._is_token_linear(user) or self._precedes_linear(user)

    def _is_token_linear(self, node: Node) -> bool:
        """Return whether `node` is an int8 linear layer on [batch, tokens, channels]."""
        return self.network.is_int8_layer(node) and get_op(node) is LINEAR and len(get_shape(node)) == 3

    def _is_chain_member(self, node: Node) -> bool:
        is_activation = get_kind(node) is Kind.ACTIVATION and len(node.all_input_nodes) == 1
        return is_activation or _scales_channels(node) or self._is_token_linear(node)


def _scales_channels(node: Node) -> bool:
    return get_op(node) is MUL and is_constant(get_argument(node, 1)) and len(get_shape(get_argument(node, 1))) == 1
