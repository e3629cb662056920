"""Save each solved layer, so that an interrupted run can resume."""

import hashlib
import json
import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from quantizer.core.qtensor import QuantizedTensor
from quantizer.core.quantized_network import IntegerLayer
from quantizer.errors import FormatError
from quantizer.finetune.fitting import LayerErrors
from quantizer.util.digests import compute_digest
from quantizer.util.files import replace_atomically
from quantizer.util.records import decode_record, encode_record

_TENSORS = ("weight", "weight_scale", "bias", "bias_scale", "weight_zero_point")


class Checkpoint:
    """A directory that belongs to one model, one data set and one set of options."""

    def __init__(self, directory: str | os.PathLike[str], identity: dict[str, str], is_writer: bool) -> None:
        self._directory, self._is_writer, self._identity = Path(directory), is_writer, json.dumps(identity)
        path = self._directory / "checkpoint.json"
        if not path.exists():
            if is_writer:
                with replace_atomically(path) as temporary:
                    temporary.write_text(self._identity)
            return
        try:
            saved = json.loads(path.read_bytes())
            different = [field for field in identity if saved[field] != identity[field]]
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise FormatError(f"{path} is not a checkpoint. Set checkpoint to an empty directory.") from error
        if different:
            raise FormatError(
                f"The checkpoint in {directory} is from another run: it differs in its {different[0]}. "
                "Delete it or set checkpoint to another directory."
            )

    def load(self, key: str) -> tuple[IntegerLayer, LayerErrors] | None:
        """Return a saved layer, or None if its file is missing or damaged."""
        try:
            with safetensors.safe_open(self._get_path(key), "pt") as file:
                present = set(file.keys())
                tensors = {name: file.get_tensor(name).clone() for name in _TENSORS if name in present}
                metadata = file.metadata() or {}
        except (OSError, safetensors.SafetensorError):
            return None
        if metadata.get("sha256") != compute_digest(tensors.values(), metadata.get("details", "")):
            return None
        details = json.loads(metadata["details"])
        if "axis" not in details:  # written by release 0.3.0 or earlier
            return None
        weight = QuantizedTensor(
            tensors["weight"],
            tensors["weight_scale"],
            details["bits"],
            details["axis"],
            details.get("block_size"),
            tensors.get("weight_zero_point"),
        )
        layer = IntegerLayer(weight, tensors.get("bias"), tensors.get("bias_scale"), details["weights_only"])
        return layer, decode_record(LayerErrors, details["errors"])

    def save(self, key: str, layer: IntegerLayer, errors: LayerErrors) -> None:
        if self._is_writer:
            values = layer.weight.int_data, layer.weight.scale, layer.bias, layer.bias_scale, layer.weight.zero_point
            present = {name: tensor for name, tensor in zip(_TENSORS, values, strict=True) if tensor is not None}
            tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in present.items()}
            settings = {"bits": layer.weight.bits, "axis": layer.weight.axis, "weights_only": layer.weights_only}
            details = json.dumps({**settings, "block_size": layer.weight.block_size, "errors": encode_record(errors)})
            metadata = {"details": details, "sha256": compute_digest(tensors.values(), details)}
            with replace_atomically(self._get_path(key)) as temporary:
                temporary.write_bytes(safetensors.torch.save(tensors, metadata))

    def _get_path(self, key: str) -> Path:
        return self._directory / f"layer-{hashlib.sha256((self._identity + key).encode()).hexdigest()[:20]}.safetensors"
