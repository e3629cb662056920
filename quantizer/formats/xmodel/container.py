"""Encodes and decodes an .xmodel, which is one protobuf message. Only the required part of its schema is declared."""

from functools import cache
from typing import Any

from quantizer.formats.xmodel.graph import XirGraph, XirOp
from quantizer.util.extras import import_extra

# Each message's fields, by number, as "name type". `[]` marks a repeated field, and `{}` a map from strings.
_MESSAGES = {
    "Graph": {1: "graph_name string", 5: "op_node OpNode[]", 10: "subg_root SubGraph", 11: "graph_attr AttrValue{}"},
    "OpNode": {
        1: "op_name string",
        2: "op_type string",
        3: "op_attr AttrValue{}",
        4: "args OpArg[]",
        5: "output_tensor Tensor",
    },
    "OpArg": {1: "arg_name string", 2: "arg_ops string[]"},
    "Tensor": {
        1: "tensor_name string",
        2: "tensor_dim uint32[]",
        5: "data_type int32",
        6: "tensor_bit_width int32",
        10: "tensor_attr AttrValue{}",
    },
    "SubGraph": {1: "subgraph_name string", 3: "op_name string[]"},
    "AttrValue": {
        4: "bool bool",
        5: "int int32",
        9: "float float",
        11: "str string",
        12: "bytes Bytes",
        14: "ints Ints",
        18: "floats Floats",
    },
    "Bytes": {1: "value bytes"},
    "Ints": {1: "value int32[]"},
    "Floats": {1: "value float[]"},
}
_FLOAT32 = {"data_type": 4, "tensor_bit_width": 32}


def encode_xir_graph(graph: XirGraph) -> bytes:
    message = _build_graph_class()(graph_name=graph.name)
    _write_attributes(message.graph_attr, graph.attributes)
    message.subg_root.subgraph_name = "root"
    message.subg_root.op_name.extend(op.name for op in graph.ops)
    for op in graph.ops:
        arguments = [{"arg_name": name, "arg_ops": names} for name, names in op.arguments.items()]
        tensor = {"tensor_name": op.name, "tensor_dim": op.shape, **_FLOAT32}
        node = message.op_node.add(op_name=op.name, op_type=op.kind, args=arguments, output_tensor=tensor)
        _write_attributes(node.op_attr, op.attributes)
        _write_attributes(node.output_tensor.tensor_attr, op.tensor_attributes)
    return message.SerializeToString(deterministic=True)


def decode_xir_graph(content: bytes) -> XirGraph:
    message, ops = _build_graph_class().FromString(content), []
    for node in message.op_node:
        tensor, arguments = node.output_tensor, {argument.arg_name: list(argument.arg_ops) for argument in node.args}
        attributes, tensor_attributes = _read_attributes(node.op_attr), _read_attributes(tensor.tensor_attr)
        ops.append(XirOp(node.op_name, node.op_type, list(tensor.tensor_dim), arguments, attributes, tensor_attributes))
    return XirGraph(message.graph_name, ops, _read_attributes(message.graph_attr))


def _write_attributes(stored: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if isinstance(value, bytes):
            stored[name].bytes.value = value
        elif isinstance(value, list):
            vector = stored[name].floats if value and isinstance(value[0], float) else stored[name].ints
            vector.SetInParent()
            vector.value.extend(value)
        else:
            setattr(stored[name], type(value).__name__, value)


def _read_attributes(stored: Any) -> dict[str, Any]:
    """Return the attributes whose types `_MESSAGES` declares."""
    attributes = {}
    for name in sorted(stored):
        if (kind := stored[name].WhichOneof("value")) in ("ints", "floats"):
            attributes[name] = list(getattr(stored[name], kind).value)
        elif kind:
            attributes[name] = stored[name].bytes.value if kind == "bytes" else getattr(stored[name], kind)
    return attributes


@cache
def _build_graph_class() -> Any:
    modules = ("descriptor_pb2", "descriptor_pool", "message_factory")
    descriptors, pools, factory = (import_extra(f"google.protobuf.{name}", "xmodel") for name in modules)
    kinds, file = descriptors.FieldDescriptorProto, descriptors.FileDescriptorProto(name="xir.proto", syntax="proto3")

    def add_field(message: Any, number: int, name: str, kind: str) -> None:
        is_repeated, kind = kind[-1] in "]}", kind.removesuffix("[]")
        if kind.endswith("{}"):
            entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry", options={"map_entry": True})
            add_field(entry, 1, "key", "string")
            add_field(entry, 2, "value", kind.removesuffix("{}"))
            kind = entry.name
        type_options = {"type": getattr(kinds, f"TYPE_{kind.upper()}")} if kind.islower() else {"type_name": kind}
        label = kinds.LABEL_REPEATED if is_repeated else kinds.LABEL_OPTIONAL
        oneof_index = 0 if message.oneof_decl else None
        message.field.add(name=name, number=number, label=label, oneof_index=oneof_index, **type_options)

    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        if title == "AttrValue":
            message.oneof_decl.add(name="value")
        for number, text in fields.items():
            add_field(message, number, *text.split())
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Graph"))
