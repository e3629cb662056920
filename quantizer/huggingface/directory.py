"""Write the directory of `save_pretrained`. No file is replaced until all are written, and no foreign file is."""

import contextlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import nn

from quantizer.core.file_format import FileFormat
from quantizer.core.registry import find_target
from quantizer.errors import ExportError
from quantizer.export.files import Parts, export_parts
from quantizer.formats.onnx.file_format import OnnxFormat
from quantizer.huggingface.layout import (
    DECODER_FILE,
    MODEL_FILE,
    get_optimum_data_path,
    select_file_names,
    select_interface,
)
from quantizer.huggingface.side_files import collect_preprocessor_files, create_side_files, find_transformer
from quantizer.options import Options
from quantizer.partition.float_weights import SAVE_ADVICE
from quantizer.partition.host_model import copy_with_parts
from quantizer.report.report import Report
from quantizer.util.files import replace_atomically
from quantizer.validation.numerics import check_file

_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


def write_pretrained(directory: Path, model: nn.Module | None, parts: Parts, report: Report) -> list[Path]:
    """Write `parts` and the configuration of the float `model`. Return the paths, the ONNX files first."""
    file_format = select_pretrained_format(report.target)
    model = None if model is None else copy_with_parts(model, parts)
    if model is None or (transformer := find_transformer(model)) is None:
        raise ExportError(
            "save_pretrained needs a model of transformers or sentence-transformers, which load() must be given too. "
            f"For other models: {SAVE_ADVICE}"
        )
    file_format.require_packages()
    file_names = select_file_names(model, parts, report)
    settings = select_interface(transformer, parts, file_names, is_wrapped=transformer is not model)
    contents = create_side_files(model, transformer)
    if transformer is model:
        contents |= collect_preprocessor_files(transformer.config, directory)
    side_files = {directory / name: content for name, content in contents.items()}
    paths = {part: directory / name for part, name in file_names.items()}
    _check_replaceable(directory, paths.values(), side_files, file_format)
    with contextlib.ExitStack() as stack:
        for path, content in side_files.items():
            if not _has_content(path, content):
                stack.enter_context(replace_atomically(path)).write_bytes(content)
        export_parts(parts, paths, file_format, settings, check=check_file)
    return [*paths.values(), *_rename_data_files(paths.values()), *side_files]


def _rename_data_files(onnx_paths: Collection[Path]) -> list[Path]:
    """Give the external data of `onnx_paths` optimum's names, and return the data files."""
    from quantizer.formats.onnx.saving import rename_data_file  # it needs the onnx extra

    for path in onnx_paths:
        rename_data_file(path, get_optimum_data_path(path))
    return list(filter(Path.exists, map(get_optimum_data_path, onnx_paths)))


def select_pretrained_format(target_name: str) -> FileFormat:
    """Return the target's ONNX format, or raise an ExportError if optimum could not run its files."""
    formats = find_target(target_name).formats
    if not formats or not isinstance(formats[0], OnnxFormat) or any(x.static_shapes for x in formats):
        raise ExportError(
            f"save_pretrained writes ONNX files with dynamic sizes, which the {target_name} target does not have. "
            f"Quantize with target={Options().target!r}. Otherwise: {SAVE_ADVICE}"
        )
    return formats[0]


def _check_replaceable(
    directory: Path, onnx_paths: Collection[Path], side_files: Mapping[Path, bytes], file_format: FileFormat
) -> None:
    """Raise an ExportError if writing would change a file that is not from an earlier `save_pretrained`."""
    if directory.exists() and not directory.is_dir():
        raise ExportError(f"{directory} is a file. Pass the path of a directory.")

    def is_own_export(path: Path) -> bool:
        return path.is_file() and file_format.is_written_by_quantizer(path)

    foreign_paths = [path for path in onnx_paths if not is_own_export(path)]
    conflicts = list(filter(Path.exists, [*foreign_paths, *map(get_optimum_data_path, foreign_paths)]))
    has_float_model = any(any(directory.glob(pattern)) for pattern in _WEIGHT_PATTERNS)
    is_own_directory = not has_float_model and any(is_own_export(directory / x) for x in (MODEL_FILE, DECODER_FILE))
    for path, content in side_files.items():
        if path.exists() and not (is_own_directory and path.is_file()) and not _has_content(path, content):
            conflicts.append(path)
    if conflicts:
        raise ExportError(f"{conflicts[0]} belongs to another model, and is never overwritten. Use another directory.")


def _has_content(path: Path, content: bytes) -> bool:
    """Return whether the file at `path` equals `content`, in a JSON file apart from its layout and version stamp."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        existing, stamp = path.read_bytes(), {"transformers_version": None}
        return existing == content or json.loads(existing) | stamp == json.loads(content) | stamp
    return False
