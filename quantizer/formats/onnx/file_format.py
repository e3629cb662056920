"""The ONNX file of each target. Its writer needs optional packages, and is imported on use."""

import hashlib
import json
import pkgutil
import re
from pathlib import Path
from typing import Any

from quantizer.core.file_format import FileFormat, FileSettings, Session, StoredTensor
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.export.names import get_input_names
from quantizer.export.shapes import get_default_dynamic_dims, mask_dynamic_dims
from quantizer.formats.sessions import OnnxRuntimeSession, OpenVinoSession, import_onnxruntime, import_openvino
from quantizer.lowering.passes.attention import group_queries, split_cross_attention
from quantizer.lowering.passes.gates import fuse_hard_sigmoids
from quantizer.lowering.passes.layers import pad_depthwise_layers
from quantizer.util.extras import import_extra
from quantizer.util.files import has_header

_PRODUCER_HEADER = re.compile(rb"\x08.\x12\x09quantizer", re.DOTALL)
_NAMING_KEY = "quantizer.naming"
_UNPACKED_DTYPES = {"int4": "int8", "uint4": "uint8"}


class OnnxFormat(FileFormat):
    """A QDQ model, whose inputs and outputs are floats. By default, ONNX Runtime emulates the target's runtime."""

    suffix, has_opsets = ".onnx", True
    requirement = ("onnx_ir", "onnx")
    # The class that writes quantized tensors and layers in the form that this target's runtime fuses.
    dialect = "quantizer.formats.onnx.qdq:Qdq"

    def write(self, network: QuantizedNetwork, path: Path, settings: FileSettings, **metadata: str) -> None:
        from quantizer.formats.onnx.file import write_file

        metadata |= {_NAMING_KEY: json.dumps(settings.naming)} if settings.naming else {}
        dialect = pkgutil.resolve_name(self.dialect)
        write_file(self.apply_passes(network), dialect, path, settings.opset_version, metadata)

    def is_written_by_quantizer(self, path: Path) -> bool:
        return has_header(path, _PRODUCER_HEADER)

    def read_naming(self, path: Path) -> FileSettings:
        return FileSettings(**_get_naming(load_model(path)))

    def read_settings(self, network: QuantizedNetwork, path: Path) -> FileSettings:
        model, shapes = load_model(path), {}
        defaults = mask_dynamic_dims(network.signature.example_shapes, get_default_dynamic_dims(network, self))
        for name, value, default in zip(get_input_names(network), model.graph.inputs, defaults, strict=False):
            if self.static_shapes or _get_shape(value) != default:
                shapes[name] = _get_shape(value)
        return FileSettings(shapes, **_get_naming(model))

    def read_tensors(self, path: Path) -> list[StoredTensor]:
        """Require only the integer weights: a graph optimizer or another opset adds and removes other constants."""
        tensors = []
        for name, value in load_model(path).graph.initializers.items():
            if value.const_value is not None and not name.startswith("torch/"):  # torch.onnx only numbers its constants
                array = value.const_value.numpy()
                array = array.astype(_UNPACKED_DTYPES.get(array.dtype.name, array.dtype), copy=False)
                content = (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())
                tensors.append(StoredTensor(name, content, array.ndim > 1 and array.dtype in ("int8", "uint8")))
        return tensors

    def list_files(self, path: Path) -> list[Path]:
        tensors = (value.const_value for value in load_model(path).graph.initializers.values())
        return [path, *sorted({path.parent / tensor.location for tensor in tensors if hasattr(tensor, "location")})]

    def read_output_batch_sizes(self, path: Path) -> tuple[int | None, ...]:
        return tuple(next(iter(_get_shape(value)), None) for value in load_model(path).graph.outputs)

    def describe_runtime(self) -> str:
        return f"ONNX Runtime {import_onnxruntime().__version__}"

    def open(self, path: Path, *, optimize: bool = True, threads: int | None = None) -> Session:
        return OnnxRuntimeSession(path, optimize, threads, emulates_target=not self.runs_natively)


class OnnxRuntimeFormat(OnnxFormat):
    dialect = "quantizer.formats.onnx.dialects.onnxruntime:OnnxRuntimeQdq"
    passes = (pad_depthwise_layers, fuse_hard_sigmoids, group_queries, split_cross_attention)
    runs_natively = True


class OpenVinoFormat(OnnxFormat):
    dialect = "quantizer.formats.onnx.dialects.openvino:OpenVinoQdq"
    runs_natively = True

    def describe_runtime(self) -> str:
        return f"OpenVINO {import_openvino().__version__.partition('-')[0]}"

    def open(self, path: Path, *, optimize: bool = True, threads: int | None = None) -> Session:
        return OpenVinoSession(path, threads) if optimize else OnnxFormat().open(path, optimize=False)


class TensorRtFormat(OnnxFormat):
    dialect = "quantizer.formats.onnx.dialects.tensorrt:TensorRtQdq"


class DpuOnnxFormat(OnnxFormat):
    has_dynamic_shapes_by_default = False  # the DPU's arithmetic for a pool depends on its size


def load_model(path: Path) -> Any:
    return import_extra("onnx_ir", "onnx").load(path, format="protobuf")


def _get_naming(model: Any) -> dict[str, Any]:
    return json.loads(model.metadata_props.get(_NAMING_KEY, "{}"))


def _get_shape(value: Any) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in value.shape or ()]
