"""The identity check: is a file an export of this model? It compares the file with a fresh export."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from quantizer.core.file_format import StoredTensor
from quantizer.errors import OptionError
from quantizer.util.files import find_data_files
from quantizer.validation.exported_file import BatchedSession, ExportedFile, allow_any_batch_size, write_temporary_file

_TOLERANCE = 1e-6  # between two decompositions of one operation, as in two opsets


def find_identity_problem(file: ExportedFile, inputs: Sequence[Tensor] = ()) -> str | None:
    """Return a message if `file` stores other tensors than a fresh export, or computes other outputs for `inputs`.

    Other metadata is allowed. Only `inputs` reveal an edit to the graph that stays within the numerical tolerance.
    """
    prefix = f"{file.path.name} is not an export of this model"
    try:
        with write_temporary_file(file.network, file.file_format, file.settings, file.path.name) as fresh_path:
            if all(_is_copy(x, file.path.with_name(x.name)) for x in (fresh_path, *find_data_files(fresh_path))):
                return None
            expected, actual = map(file.file_format.read_tensors, (fresh_path, file.path))
            if names := list(dict.fromkeys(_find_unmatched(expected, actual) + _find_unmatched(actual, expected))):
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                return f"{prefix}: it has other values for {names[0]}{others}."
            if inputs and not _has_same_outputs(file, fresh_path, inputs):
                return f"{prefix}: its outputs differ from those of a fresh export."
    except OptionError as error:  # the model does not take the file's shapes
        return f"{prefix}: it has other inputs. {error}"
    return None


def _is_copy(original: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(original, other, shallow=False)


def _find_unmatched(tensors: Sequence[StoredTensor], others: Sequence[StoredTensor]) -> list[str]:
    """Return the names of the `tensors` that have other contents in `others`, or are required and absent there."""
    names, contents, entries = {x.name for x in others}, {x.content for x in others}, set(others)
    differing = (x for x in tensors if x not in entries)
    return [x.name for x in differing if x.name in names or (x.is_required and x.content not in contents)]


def _has_same_outputs(file: ExportedFile, fresh_path: Path, inputs: Sequence[Tensor]) -> bool:
    file_format, paths, shapes = file.file_format, (fresh_path, file.path), file.settings.shapes or {}
    # Splitting a batch would hide a fixed batch size that was edited into the inputs alone.
    if isinstance(file.runner, BatchedSession) and len(set(map(file_format.read_output_batch_sizes, paths))) > 1:
        return False
    try:
        sessions = (file_format.open(path, optimize=False) for path in paths)
        expected, actual = (allow_any_batch_size(x, file.network, file_format, shapes)(inputs) for x in sessions)
    except Exception:  # OpenVINO accepts some files that are not valid ONNX
        return False
    pairs = zip(expected, actual, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, _TOLERANCE, _TOLERANCE, equal_nan=True) for a, b in pairs)
