"""Write an ONNX model to disk one tensor at a time, with external data if it exceeds protobuf's size limit."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from quantizer.core.file_format import MAX_MESSAGE_BYTES
from quantizer.util.files import find_data_files, get_data_path, lock_file, replace_atomically

_MIN_DEFERRED_BYTES = 1024  # a smaller tensor may be a shape, which ONNX's shape inference must find in the graph
_ALIGNMENT = 2**16  # of large external tensors, so that every operating system can map them

Fragment = bytes | ir.TensorProtocol  # a tensor represents its raw data


def save_model(model: ir.Model, path: Path) -> None:
    """Write `model`, which is unusable afterwards, to `path` and if necessary to a data file beside it."""
    for stale_path in find_data_files(path):  # of an earlier attempt
        stale_path.unlink()
    tensors = {name: x.const_value for name, x in model.graph.initializers.items() if x.const_value is not None}
    large = {name: tensor for name, tensor in tensors.items() if tensor.nbytes > _MIN_DEFERRED_BYTES}
    if sum(tensor.nbytes for tensor in tensors.values()) > MAX_MESSAGE_BYTES:
        location = get_data_path(path, _hash_tensors(large.values())).name
        ir.save(model, path, "protobuf", location, size_threshold_bytes=_MIN_DEFERRED_BYTES, alignment=_ALIGNMENT)
    else:
        with path.open("wb") as file:
            for fragment in _serialize_lazily(model, large):
                file.write(fragment if isinstance(fragment, bytes) else fragment.tobytes())
    for value in model.graph.initializers.values():  # the graph has reference cycles, which would keep them alive
        value.const_value = None


def rename_data_file(path: Path, destination: Path) -> None:
    """Move the external data of the model at `path` to `destination`, or remove that file if the model has none.

    The data has both names while the model is replaced, so an interruption at any step leaves a model that loads.
    """
    with lock_file(path.parent):
        if not (sources := find_data_files(path)):
            destination.unlink(missing_ok=True)
            return
        model = ir.load(path, format="protobuf")
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            if isinstance(x := value.const_value, ir.ExternalTensor):
                arguments = destination.name, x.offset, x.length, x.dtype
                value.const_value = ir.ExternalTensor(*arguments, shape=x.shape, name=x.name or "")
        with replace_atomically(destination, permissions_from=path) as temporary_path:
            _link_or_copy(sources[0], temporary_path)
        with replace_atomically(path) as temporary_path:
            ir.save(model, temporary_path, "protobuf")
        sources[0].unlink()


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.unlink()
    try:
        destination.hardlink_to(source)
    except OSError:  # the file system has no hard links
        shutil.copy(source, destination)


def _hash_tensors(tensors: Iterable[ir.TensorProtocol]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.nbytes.to_bytes(8))
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def _serialize_lazily(model: ir.Model, deferred: dict[str, ir.TensorProtocol]) -> list[Fragment]:
    """Return the bytes that `ir.save` would write. That function holds two copies of all weights while it does."""
    for name, tensor in deferred.items():
        header = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
        model.graph.initializers[name].const_value = ir.TensorProtoTensor(header)
    proto = ir.to_proto(model)
    initializers = [
        _replace_field(x, "raw_data", [[deferred[x.name]]]) if x.name in deferred else [x.SerializeToString()]
        for x in proto.graph.initializer
    ]
    return _replace_field(proto, "graph", [_replace_field(proto.graph, "initializer", initializers)])


def _replace_field(message: Any, name: str, entries: Iterable[Sequence[Fragment]]) -> list[Fragment]:
    """Serialize `message` with `entries` as the contents of its length-delimited field `name`."""
    number, fields = message.DESCRIPTOR.fields_by_name[name].number, message.ListFields()
    before = type(message)(**{field.name: value for field, value in fields if field.number < number})
    after = type(message)(**{field.name: value for field, value in fields if field.number > number})
    fragments: list[Fragment] = [before.SerializeToString()]
    for entry in entries:
        size = sum(len(x) if isinstance(x, bytes) else x.nbytes for x in entry)
        fragments += [_encode_varint(number << 3 | 2) + _encode_varint(size), *entry]
    return [*fragments, after.SerializeToString()]


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
