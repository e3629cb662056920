"""The TensorRT dialect. Its parser accepts int8 constants only through DequantizeLinear, and no dilated max pool."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx import Node

from quantizer.errors import ExportError
from quantizer.formats.onnx.qdq import Qdq
from quantizer.formats.onnx.writer import Value, Writer
from quantizer.graph.nodes import get_argument, get_first_input, get_name
from quantizer.graph.ops import MAX_POOLS, get_op
from quantizer.lowering.geometry import build_windows, expand_setting

_POOLS_WITH_INDICES = [getattr(torch.ops.aten, f"max_pool{rank}d_with_indices").default for rank in (1, 2, 3)]
_END_OF_AXIS = 2**31 - 1
_DATA_MOVEMENT = {"Gather", "GatherElements", "GatherND", "Slice", "Expand", "Tile", "Transpose"}
_DATA_MOVEMENT |= {"Reshape", "Squeeze", "Unsqueeze", "Identity"}


class TensorRtQdq(Qdq):
    @staticmethod
    def rewrite_graph(graph: ir.Graph) -> None:
        """Read the model's own int8 constants through a DequantizeLinear with a scale of 1, which is exact."""
        literals = [node.outputs[0] for node in graph if node.op_type == "Constant"]
        for constant in (*graph.initializers.values(), *literals):
            uses = [use for use in constant.uses() if use.node.op_type not in ("QuantizeLinear", "DequantizeLinear")]
            if constant.dtype is ir.DataType.INT8 and uses:
                scale = ir.val(f"{constant.name}/scale", const_value=ir.tensor(np.ones((), np.float32)))
                zero_point = ir.val(f"{constant.name}/zero_point", const_value=ir.tensor(np.zeros((), np.int8)))
                graph.register_initializer(scale)
                graph.register_initializer(zero_point)
                graph.append(dequantize := ir.node("DequantizeLinear", [constant, scale, zero_point]))
                _redirect_to_float(uses, dequantize.outputs[0])
                graph.sort()

    def dequantize_weight(self, int_data: Value, scale: Value, axis: int) -> Value:
        w, shape = self.writer, list(scale.example_shape)
        zero_point = w.add_literal(torch.zeros(shape).tolist(), torch.int8, name=f"int8_zeros{shape}")
        return w.add_op_once("DequantizeLinear", int_data, scale, zero_point, dtype=torch.float32, axis=axis)

    def write_embedding(self, table: Node, indices: Value) -> Value:
        return self.writer.add_op("Gather", self.dequantize_weight(*self.get_matrix(table), 0), indices, axis=0)

    def write_op(self, node: Node, values: Mapping[Node, Any]) -> Any:
        is_max_pool = get_op(node) in MAX_POOLS or node.target in _POOLS_WITH_INDICES
        if not is_max_pool or set(expand_setting(dilation := get_argument(node, "dilation"), 1)) == {1}:
            return super().write_op(node, values)
        x, has_dynamic_window = values[get_first_input(node)], len(node.all_input_nodes) > 1
        if node.target in _POOLS_WITH_INDICES or has_dynamic_window or not isinstance(x, Value):
            raise ExportError(
                f"TensorRT has no max pool with dilation={dilation}, and {get_name(node)} cannot be rewritten as "
                "slices, since it returns indices or computes its window at run time."
            )
        return _write_dilated_max_pool(self.writer, node, x)


def _redirect_to_float(uses: Sequence[tuple[ir.Node, int]], value: ir.Value) -> None:
    """Make `uses` of an int8 tensor read `value`, its float32 copy. Cast back only where the dtype affects a result."""
    value.dtype = ir.DataType.FLOAT
    for node, index in uses:
        output = node.outputs[0]
        is_signed_cast = node.op_type == "Cast" and "UINT" not in ir.DataType(node.attributes["to"].as_int()).name
        if is_signed_cast or node.op_type == "Shape":
            node.replace_input_with(index, value)
        elif node.op_type in _DATA_MOVEMENT and not output.is_graph_output():
            node.replace_input_with(index, value)
            _redirect_to_float(list(output.uses()), output)
        else:
            node.prepend(cast := ir.node("Cast", [value], {"to": ir.DataType.INT8}))
            node.replace_input_with(index, cast.outputs[0])


def _write_dilated_max_pool(w: Writer, pool: Node, x: Value) -> Value:
    """Write `pool` as one maximum of strided slices for each spatial axis. The input's sizes may be dynamic."""
    settings = [get_argument(pool, name) for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    windows = build_windows(get_op(pool).rank, *settings)
    for axis, window in enumerate(windows, x.ndim - len(windows)):
        if any(window.padding):
            pads = [amount * (dim == axis) for amount in window.padding for dim in range(x.ndim)]
            x = w.add_op("Pad", x, pads, torch.finfo(torch.float32).min)
        slices = [
            w.add_op("Slice", x, [offset], [offset + 1 - window.span or _END_OF_AXIS], [axis], [window.stride])
            for offset in range(0, window.span, window.dilation)
        ]
        x = w.add_op("Max", *slices) if len(slices) > 1 else slices[0]
    return x
