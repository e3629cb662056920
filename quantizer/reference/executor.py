"""Execute the graph of a manifest. It reads only the manifest and the tensor file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import safetensors.numpy
import torch

from quantizer.core.qparams import Grid
from quantizer.core.registry import find_target
from quantizer.core.target import Target
from quantizer.errors import DataError, ExportError, QuantizationError, summarize_error
from quantizer.graph.codec import decode_signature
from quantizer.graph.ops import OPS, Kind, Op
from quantizer.graph.pytree import decode_constant
from quantizer.reference.blocks import Blocks, expand_blocks
from quantizer.reference.fixed_point import FixedPoint
from quantizer.reference.operations import KERNELS, PYTHON_KERNELS
from quantizer.serialization.directory import convert_decoding_errors, read_manifest, read_tensor_file
from quantizer.serialization.packing import unpack_weights
from quantizer.util.files import replace_atomically
from quantizer.util.records import decode_record


def run(folder: str | os.PathLike[str], *arrays: Any, dump: str | os.PathLike[str] | None = None) -> list[np.ndarray]:
    """Return the float32 outputs of the model saved in `folder`, for one array per input.

    With `dump`, that directory gets the integers of every quantized activation, as `<name>.npy`.
    """
    path = Path(folder)
    manifest = read_manifest(path)
    with convert_decoding_errors(path, passthrough=QuantizationError):
        if [part["module"] for part in manifest["parts"]] != [""]:
            raise ExportError(f"{path} holds a model in parts, which cannot run without their host model.")
        tensors = safetensors.numpy.load(read_tensor_file(path, manifest))
        program = _Program(manifest["parts"][0], tensors, find_target(manifest["target"]))
    return program.run([np.asarray(array) for array in arrays], None if dump is None else Path(dump))


def list_dump_paths(directory: Path, dump: Path) -> list[Path]:
    """Return the files that `run` writes into `dump`."""
    parts = read_manifest(directory)["parts"]
    return [_get_dump_path(dump, name) for part in parts for name in part["grids"] if name not in part["constants"]]


class _Program:
    def __init__(self, part: Mapping[str, Any], tensors: Mapping[str, np.ndarray], target: Target) -> None:
        *self.nodes, self.output = part["graph"]
        self.signature = decode_signature(part["signature"])
        self.qparams = {name: decode_record(Grid, entry) for name, entry in part["grids"].items()}
        self.kernels = _find_kernels(self.nodes, part["layers"], target)
        self.constants: dict[str, Any] = {
            name: self._encode_array(name, tensors[key]) for name, key in part["constants"].items()
        }
        shapes = {node["name"]: node.get("shape") for node in self.nodes}
        for name, entry in part.get("matrices", {}).items():
            self.constants[name] = _decode_matrix(entry, shapes[name], tensors)
        self.layers = {name: _decode_layer(layer, tensors) for name, layer in part["layers"].items()}

    def run(self, arrays: list[np.ndarray], dump: Path | None) -> list[np.ndarray]:
        inputs = [node["name"] for node in self.nodes if node["op"] == "Input"]
        self._check_inputs(inputs, arrays)
        values = self.constants | {name: self._encode_array(name, x) for name, x in zip(inputs, arrays, strict=True)}
        last_consumer = {name: x["name"] for x in (*self.nodes, self.output) for name in _list_inputs(x.get("args"))}
        for node in self.nodes:
            name = node["name"]
            if "function" in node:
                values[name] = self._compute_node(node, values)
            if dump is not None and name in self.qparams and name not in self.constants:
                _dump_tensor(dump, name, values[name].int_data, self.qparams[name])
            for input_name in _list_inputs(node.get("args")):
                if last_consumer[input_name] == name:
                    values.pop(input_name, None)
        return [value.dequantize() for value in _decode_argument(self.output["args"], values)]

    def _check_inputs(self, names: list[str], arrays: list[np.ndarray]) -> None:
        if len(arrays) != len(names):
            raise DataError(f"The model takes {len(names)} arrays ({', '.join(names)}), not {len(arrays)}.")
        placeholders = []
        for name, array, dtype in zip(names, arrays, self.signature.input_dtypes, strict=True):
            kinds, description = ("iu", "integers") if "int" in dtype else ("f", "finite floats")
            if array.dtype.kind not in kinds or not array.size or not np.isfinite(array).all():
                raise DataError(f"The input {name} must be a non-empty array of {description}.")
            placeholders.append(torch.empty(array.shape, dtype=getattr(torch, dtype), device="meta"))
        self.signature.bind_inputs(self.signature.to_call(placeholders))

    def _encode_array(self, name: str, array: np.ndarray) -> FixedPoint:
        if name in self.qparams:
            return FixedPoint.from_qparams(self.qparams[name], array)
        if not np.isfinite(array).all():
            raise ExportError(f"The constant {name} holds Inf or NaN, which integers cannot represent.")
        return FixedPoint.from_float(array)

    def _compute_node(self, node: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
        name, op = node["name"], _find_op(node["function"])
        args = _decode_argument(node["args"], values)
        kwargs = {key: _decode_argument(value, values) for key, value in node["kwargs"].items()}
        if name in self.layers:
            args[1:3] = self.layers[name]
        product_inputs = args[: {Kind.WEIGHTED: 1, Kind.MATMUL: 2}.get(op.kind, 0)] if op else ()
        has_blocks = any(isinstance(x, Blocks) for x in args)
        if not has_blocks and any(x.qparams is None for x in product_inputs):
            raise ExportError(f"The integer reference lacks {node['op']} of a tensor that is not quantized ({name}).")
        try:
            return self.kernels[name](self.qparams.get(name), *args, **kwargs)
        except (TypeError, ValueError, IndexError) as error:
            reason = summarize_error(error)
            raise ExportError(f"The integer reference cannot run {node['op']} ({name}): {reason}") from error


def _find_op(function: str) -> Op | None:
    """Return the definition of `function`, a name in a manifest."""
    library, name, *_ = function.split(".")
    return OPS.get(name) if library in ("aten", "quantizer") else None


def _find_kernels(nodes: list[dict[str, Any]], layers: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """Return the kernel of each node, or raise an ExportError that lists all operations without one."""
    extra_kernels, kernels, missing = {**PYTHON_KERNELS, **target.get_reference_kernels()}, {}, dict[str, str]()
    for node in (node for node in nodes if "function" in node):
        name, op = node["name"], _find_op(node["function"])
        kernels[name] = KERNELS.get(op) if op else extra_kernels.get(node["function"])
        if kernels[name] is None:
            missing.setdefault(node["op"], name)
        elif op and op.kind is Kind.WEIGHTED and name not in layers:
            missing.setdefault(f"{node['op']} with float weights", name)
    if missing:
        listing = ", ".join(f"{op} ({name})" for op, name in missing.items())
        raise ExportError(f"The integer reference lacks these operations: {listing}.")
    return kernels


def _unpack_integers(packed: np.ndarray, bits: int, shape: Sequence[int]) -> np.ndarray:
    return unpack_weights(torch.tensor(packed), bits, shape).numpy().astype(np.int64)


def _decode_matrix(entry: Mapping[str, Any], shape: Sequence[int], tensors: Mapping[str, np.ndarray]) -> Blocks:
    """Return a matrix with a scale for each row or block."""
    int_data = _unpack_integers(tensors[entry["codes"]], entry["bits"], shape)
    block_size = entry.get("block_size", shape[1])
    scale = tensors[entry["scale"]].astype(np.float64).reshape(shape[0], -(-shape[1] // block_size))
    if "zero_point" in entry:
        zero_point = _unpack_integers(tensors[entry["zero_point"]], entry["bits"], scale.shape)
        int_data -= expand_blocks(zero_point, block_size, shape[1])
    return Blocks(int_data, scale, block_size)


def _decode_layer(layer: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> list[Any]:
    """Return the weight, with a scale for the tensor, each channel or each block, and the bias."""
    bits, shape, scale = layer["weight_bits"], layer["weight_shape"], layer["weight_scale"]
    weight: Blocks | FixedPoint
    if "block_size" in layer:
        weight = _decode_matrix({**layer, "codes": layer["weight"], "bits": bits, "scale": scale}, shape, tensors)
    else:
        weight = FixedPoint(_unpack_integers(tensors[layer["weight"]], bits, shape), tensors[scale].astype(np.float64))
    if layer["bias"] is None:
        return [weight, None]
    if layer["bias_scale"] is None:
        return [weight, FixedPoint.from_float(tensors[layer["bias"]])]
    bias, bias_scale = tensors[layer["bias"]], tensors[layer["bias_scale"]]
    return [weight, FixedPoint(bias.astype(np.int64), bias_scale.astype(np.float64))]


def _list_inputs(argument: Any) -> list[str]:
    if isinstance(argument, list):
        return [name for item in argument for name in _list_inputs(item)]
    return [argument["node"]] if isinstance(argument, dict) and "node" in argument else []


def _decode_argument(argument: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_decode_argument(item, values) for item in argument]
    # A layer's own constants have no value here: its integers replace them.
    return values.get(argument["node"]) if _list_inputs(argument) else decode_constant(argument)


def _get_dump_path(directory: Path, name: str) -> Path:
    return directory / f"{quote(name, safe='@')}.npy"


def _dump_tensor(directory: Path, name: str, centered_values: np.ndarray, qparams: Grid) -> None:
    dtype = f"{'' if qparams.signed else 'u'}int{max(8, qparams.bits)}"
    with replace_atomically(_get_dump_path(directory, name)) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, (centered_values + qparams.zero_point).astype(dtype))
