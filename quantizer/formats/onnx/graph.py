"""Build a network's ONNX graph node by node, which takes milliseconds where tracing takes seconds."""

import operator
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx import Node, map_arg

from quantizer.core.file_format import get_file_dtype
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.errors import ExportError
from quantizer.formats.onnx.any_type_ops import ANY_TYPE_TRANSLATIONS, SIZE_OPS, write_size_op
from quantizer.formats.onnx.fallback_exporter import FallbackExporter
from quantizer.formats.onnx.float_ops import FLOAT_TRANSLATIONS
from quantizer.formats.onnx.pools import write_adaptive_max_pool
from quantizer.formats.onnx.qdq import Qdq
from quantizer.formats.onnx.selection_ops import FLOAT_SELECTIONS, SELECTIONS, find_nms_limit
from quantizer.formats.onnx.writer import UNKNOWN_SIZE, Opaque, Value, Writer
from quantizer.graph import ops
from quantizer.graph.nodes import get_argument, get_metadata, get_name, get_node_dtype, get_numel, get_shape
from quantizer.lowering.unsupported import UnsupportedError, require_supported

aten = torch.ops.aten
_IR_VERSION = 10


def write_graph(network: QuantizedNetwork, dialect: type[Qdq], opset: int) -> ir.Model:
    """Return the network as a model in `opset`, which is 20 or 21."""
    signature = network.signature
    if any("complex" in dtype for dtype in signature.input_dtypes + signature.output_dtypes):
        raise ExportError("The model cannot be written as ONNX: it takes or returns complex numbers.")
    is_static = not any(network.dynamic_dims)
    is_only_batch_dynamic = network.batch_independent and all(dims == [0] for dims in network.dynamic_dims)
    is_data_dependent = any(get_metadata(node).data_dependent_dims for node in network.nodes)
    has_fixed_sizes = (is_static or is_only_batch_dynamic) and not is_data_dependent
    translations = FLOAT_TRANSLATIONS | FLOAT_SELECTIONS, ANY_TYPE_TRANSLATIONS | SELECTIONS
    writer = Writer(*translations, has_fixed_sizes, is_static and has_fixed_sizes)

    inputs: list[Any] = [_declare_input(writer, network, index) for index in range(len(network.inputs))]
    interpreter, outputs = _Interpreter(network, dialect, writer), list[ir.Value]()
    results: list[Any] = network.run(inputs, evaluate=interpreter.write_node)
    for value, dtype in zip(results, signature.output_dtypes, strict=True):
        result = value.to(get_file_dtype(dtype))
        is_distinct = result.value.producer() and result.value not in outputs
        outputs.append((result if is_distinct else writer.add_op("Identity", result)).value)
        outputs[-1].dtype, outputs[-1].shape = from_torch_dtype(result.dtype), ir.Shape([None] * result.ndim)

    nodes, initializers = writer.tape.nodes, writer.tape.initializers
    graph = ir.Graph([x.value for x in inputs], outputs, nodes=nodes, initializers=initializers, name="main_graph")
    graph.opset_imports.update({"": opset} | {node.domain: 1 for node in graph.all_nodes() if node.domain})
    interpreter.fallback.splice_into(graph, opset)
    model = ir.Model(graph, ir_version=_IR_VERSION)
    NameFixPass()(model)  # the fallback exporter's value names may collide with ours
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node, output in zip(network.outputs, outputs, strict=True):  # inference loses sizes at a Reshape
        sizes = get_metadata(node).shape
        if network.batch_independent and sizes and output.shape and not isinstance(output.shape[0], int):
            output.shape = ir.Shape(["batch", *(sizes if is_only_batch_dynamic else output.shape)[1:]])
    return model


def _declare_input(writer: Writer, network: QuantizedNetwork, index: int) -> Value:
    name, dtype = get_name(network.inputs[index]), get_file_dtype(network.signature.input_dtypes[index])
    example_shape, dynamic_dims = network.signature.example_shapes[index], network.dynamic_dims[index]
    shape = [f"{name}_dim{dim}" if dim in dynamic_dims else size for dim, size in enumerate(example_shape)]
    batch_axis = network.batch_axes[index] if network.batch_axes else 0 if network.batch_independent else None
    if batch_axis is not None and batch_axis in dynamic_dims:
        shape[batch_axis] = "batch"
    return Value(writer, ir.val(name, from_torch_dtype(dtype), shape), dtype, example_shape)


class _Interpreter:
    """Dispatches each node to the dialect, and each unquantized operation to a translation or the fallback exporter."""

    def __init__(self, network: QuantizedNetwork, dialect: type[Qdq], writer: Writer) -> None:
        self._writer, self.fallback = writer, FallbackExporter(network, writer)
        self._dialect = dialect(network, writer, self._write_unquantized)

    def write_node(self, node: Node, values: Mapping[Node, Any]) -> Any:
        """Write `node`, and name the resulting ONNX nodes after it."""
        first_index = len(self._writer.tape.nodes)
        value = self._dialect.write_node(node, values)
        for index, onnx_node in enumerate(self._writer.tape.nodes[first_index:]):
            onnx_node.name = f"{get_name(node)}/{onnx_node.op_type}_{index}"
            for output_index, output in enumerate(onnx_node.outputs):
                output.name = f"{onnx_node.name}_output{output_index or ''}"
            if onnx_node.op_type == "Scan":
                _name_scan_body(onnx_node, get_name(node))
        if not isinstance(value, Value) or value.is_size:
            return value
        unknown_dims = get_metadata(node).data_dependent_dims
        shape = [UNKNOWN_SIZE if dim in unknown_dims else size for dim, size in enumerate(get_shape(node))]
        return value.with_type(value.dtype, shape)

    def _write_unquantized(self, node: Node, values: Mapping[Node, Any]) -> Any:
        if node.op == "placeholder":
            return values[node].to(get_node_dtype(node)) if values[node].dtype.is_floating_point else values[node]
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            require_supported(not any(isinstance(values[x], Opaque | torch.Tensor) for x in node.all_input_nodes))
            return self._translate_node(node, node.target, args, kwargs)
        except UnsupportedError:
            return self.fallback.add_node(node, values)

    def _translate_node(self, node: Node, function: Any, args: Any, kwargs: Any) -> Any:
        writer, op = self._writer, ops.get_op(node)
        if function is aten.item.default and _is_only_fill_value(node):
            return args[0].reshape([])  # a fill value can stay a tensor
        if function in SIZE_OPS:
            return write_size_op(writer, node, args)
        if op in (ops.NMS, ops.BATCHED_NMS):
            return writer.translate_op(function.__name__, *args, limit=find_nms_limit(node))
        if op in ops.ADAPTIVE_MAX_POOLS and all(get_argument(item, 1) == 0 for item in node.users):
            return [write_adaptive_max_pool(writer, op, *args[:2])]
        if writer.is_static and _is_total_over_unit_dim(node):
            total = writer.add_op("ReduceSum", writer.add_op("Reshape", args[0], [1, -1]), [1])
            return writer.add_op("Reshape", total, list(get_shape(node)))
        if function is ops.stable_topk:
            return writer.translate_op(ops.TOP_K.name, *args, **kwargs)
        if function is operator.getitem or (function in ops.SAVED_FUNCTIONS.values() and function is not ops.device_of):
            return function(*args, **kwargs)  # Python code that runs on the proxies
        return writer.translate_op(function.__name__, *args, **kwargs)


def _is_total_over_unit_dim(node: Node) -> bool:
    """Return whether `node` sums all of a float tensor that has a dimension of size 1, which HTP computes wrongly."""
    if ops.get_op(node).name != "sum" or get_numel(node) != 1 or node.kwargs:
        return False
    x, dims = get_argument(node, 0), get_argument(node, 1) if len(node.args) > 1 else None
    return get_metadata(x).is_float and len(dims or get_shape(x)) > 1 and 1 in get_shape(x)


def _is_only_fill_value(node: Node) -> bool:
    return all(user.target is aten.new_full.default and get_argument(user, "fill_value") is node for user in node.users)


def _name_scan_body(scan: ir.Node, layer_name: str) -> None:
    """Give the values in `scan` unique names, and its integer kernel `layer_name`."""
    body = scan.attributes["body"].as_graph()
    for index, value in enumerate([*body.inputs, *(output for node in body for output in node.outputs)]):
        value.name = f"{scan.name}/value{index}"
    for index, node in enumerate(body):
        node.name = layer_name if node.domain else f"{scan.name}/{node.op_type}_{index}"
