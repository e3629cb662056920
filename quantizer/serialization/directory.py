"""Write and read a saved directory: `manifest.json`, and the safetensors file that it names."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.core.registry import find_target
from quantizer.errors import ExportError, FormatError, summarize_error
from quantizer.report.report import Report
from quantizer.serialization.manifest import TensorTable, decode_part, encode_part
from quantizer.util.files import MANIFEST, TENSOR_FILE, format_json, lock_directory, replace_atomically

FORMAT, VERSION = "quantizer", 4  # each version only adds to the one before
_MAX_MANIFEST_BYTES = 2**25


@dataclass
class SavedModel:
    parts: Mapping[str, QuantizedNetwork]
    float_state: Mapping[str, Tensor]
    report: Report
    architecture: Mapping[str, list[int]]
    unsaved_checksum: str | None = None  # for a model in parts: of its tensors that are not in `float_state`
    notes: Mapping[str, Any] = field(default_factory=dict)  # see docs/format.md


def write_directory(path: Path, saved: SavedModel) -> None:
    """Save a model in `path`. Replacing the manifest is the only step that changes which model it holds."""
    text, name, data = serialize_model(saved)
    if len(text) > _MAX_MANIFEST_BYTES:
        raise ExportError(f"The graph is too large to save: its manifest would take {len(text)} bytes.")
    tensor_file = path / name
    with lock_directory(path):
        current = check_replaceable(path)
        _remove_tensor_files(path, keep=current)  # those of saves that were killed
        try:
            with replace_atomically(tensor_file, saving=True, permissions_from=current) as temporary_path:
                temporary_path.write_bytes(data)
            with replace_atomically(path / MANIFEST, saving=True) as temporary_path:
                temporary_path.write_bytes(text)
        finally:  # whichever manifest is there now keeps its tensors
            _remove_tensor_files(path, keep=check_replaceable(path), known=(current, tensor_file))


def serialize_model(saved: SavedModel) -> tuple[bytes, str, bytes]:
    """Return the manifest, and the name and content of the tensor file."""
    table = TensorTable()
    content = {
        "target": saved.report.target,
        "parts": [encode_part(name, network, table) for name, network in saved.parts.items()],
        "float_state": {name: table.add(name, tensor) for name, tensor in saved.float_state.items()},
        "unsaved_state_sha256": saved.unsaved_checksum,
        "architecture": saved.architecture,
        "notes": dict(saved.notes),
        "report": replace(saved.report, seconds=None, peak_memory=None).to_dict(),
    }
    data = safetensors.torch.save({name: tensor.clone() for name, tensor in table.tensors.items()})
    checksum = hashlib.sha256(data).hexdigest()
    tensors = {"file": (name := _get_tensor_file_name(checksum)), "bytes": len(data), "sha256": checksum}
    manifest = {"format": FORMAT, "version": VERSION, "tensors": tensors, **content}
    return (format_json({**manifest, "sha256": _hash_manifest(manifest)}) + "\n").encode(), name, data


def read_directory(path: Path, allow_ops: Collection[str] = ()) -> SavedModel:
    manifest = read_manifest(path)
    data = read_tensor_file(path, manifest)
    with convert_decoding_errors(path):
        # Copied, for torch's own alignment: kernels may sum in another order without it.
        tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(data).items()}
        del data
        target = find_target(manifest["target"])
        parts = {str(part["module"]): decode_part(part, target, tensors, allow_ops) for part in manifest["parts"]}
        if not parts or len(parts) != len(manifest["parts"]):
            raise ValueError("its parts are missing or overlap")
        float_state = {name: tensors[key] for name, key in manifest["float_state"].items()}
        report, architecture = Report.from_dict(manifest["report"]), dict(manifest["architecture"].items())
        checksum, notes = manifest.get("unsaved_state_sha256"), dict(manifest.get("notes", {}))
        return SavedModel(parts, float_state, report, architecture, checksum, notes)


def read_report(path: Path) -> Report:
    manifest = read_manifest(path)
    with convert_decoding_errors(path):
        return Report.from_dict(manifest["report"])


def read_metadata(path: Path) -> dict[str, Any]:
    manifest = read_manifest(path)
    with convert_decoding_errors(path):
        return dict(manifest.get("notes", {}))


@contextmanager
def convert_decoding_errors(path: Path, passthrough: type[Exception] = FormatError) -> Iterator[None]:
    """Raise a FormatError for any error in decoding the manifest in `path`, except a `passthrough` error."""
    try:
        yield
    except passthrough:
        raise
    except Exception as error:
        raise FormatError(f"{path / MANIFEST} does not describe a model: {summarize_error(error)}") from error


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = _parse_manifest(path / MANIFEST)
    version = manifest.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        is_newer = isinstance(version, int) and version > VERSION
        advice = "It was saved by a newer quantizer: upgrade." if is_newer else "The file is damaged."
        raise FormatError(f"{path / MANIFEST} has format version {version!r:.40}; the latest is {VERSION}. {advice}")
    try:
        is_intact = manifest.pop("sha256", None) == _hash_manifest(manifest)
    except RecursionError:
        is_intact = False
    if not is_intact:
        raise FormatError(f"{path / MANIFEST} was edited or damaged: its checksum does not match.")
    return manifest


def read_tensor_file(path: Path, manifest: Mapping[str, Any]) -> bytes:
    match manifest.get("tensors"):
        case {"file": str(name), "bytes": size, "sha256": checksum} if TENSOR_FILE.fullmatch(name):
            file = path / name
        case _:
            raise FormatError(f"{path / MANIFEST} names no tensor file.")
    if not file.is_file():
        raise FormatError(f"{file} is missing.")
    if (actual := file.stat().st_size) != size:
        raise FormatError(f"{file} is truncated or from another save: it has {actual} bytes, not {size!r:.40}.")
    try:
        if _hash_file(file) == checksum:  # streamed, so that a wrong file is never in memory
            return file.read_bytes()
    except OSError as error:
        raise FormatError(f"{file} cannot be read: {error.strerror}.") from error
    raise FormatError(f"{file} is damaged or from another save: its checksum does not match.")


def check_replaceable(path: Path) -> Path | None:
    """Return the tensor file of the model saved in `path`. Raise an ExportError for another program's manifest."""
    if not (path / MANIFEST).exists():
        return None
    try:
        name = str(_parse_manifest(path / MANIFEST)["tensors"]["file"])
    except (FormatError, KeyError, TypeError) as error:
        message = f"{path / MANIFEST} is damaged or not from an earlier save. Remove it or choose another directory."
        raise ExportError(message) from error
    return path / name if TENSOR_FILE.fullmatch(name) else None


def _parse_manifest(file: Path) -> dict[str, Any]:
    try:
        if not file.is_file():
            raise FormatError(f"{file.parent} is not a saved model: it has no {MANIFEST}.")
        if file.stat().st_size > _MAX_MANIFEST_BYTES:
            raise FormatError(f"{file} is larger than {_MAX_MANIFEST_BYTES // 2**20} MiB, the limit for a manifest.")
        manifest = json.loads(file.read_bytes())
    except OSError as error:
        raise FormatError(f"{file} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is truncated or damaged: {summarize_error(error)}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FormatError(f"{file} is not a quantizer manifest.")
    return manifest


def _remove_tensor_files(path: Path, keep: Path | None, known: Collection[Path | None] = ()) -> None:
    """Remove the tensor files that are `known` or named after the hash of their content, except `keep`."""
    for file in path.glob("parameters-*.safetensors"):
        if file != keep and TENSOR_FILE.fullmatch(file.name) and file.is_file():
            with suppress(OSError):
                if file in known or file.name == _get_tensor_file_name(_hash_file(file)):
                    file.unlink()


def _get_tensor_file_name(checksum: str) -> str:
    return f"parameters-{checksum[:12]}.safetensors"


def _hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _hash_manifest(manifest: Mapping[str, Any]) -> str:
    """Hash the parsed content, so that line endings and indentation do not matter."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
