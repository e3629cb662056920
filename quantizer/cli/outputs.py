"""Reject, before a run starts, output paths that are unwritable or would overwrite the user's own files."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from quantizer.core.file_format import FileFormat
from quantizer.errors import ExportError
from quantizer.report import page
from quantizer.report.report import is_html_path
from quantizer.util.files import check_not_saved, has_header, replace_atomically

# The start of a report, in HTML or JSON.
_REPORT_HEADER = re.compile(
    rb'<!doctype html>.*<title>Quantization report</title>|\{\s+"error": \S+,\s+"suggestions"', re.DOTALL
)
_ZIP_COMMENT = b"written by quantizer"
# Files in other programs' formats cannot name their producer, so their directory records their checksums.
_CHECKSUMS_FILE = ".quantizer-written.json"


def check_directory(path: Path) -> None:
    """Reject a directory that is not writable. It is not created, so that a failed run leaves none."""
    nearest = next(directory for directory in (path, *path.absolute().parents) if os.path.lexists(directory))
    try:
        if not nearest.is_dir():
            raise ExportError(f"Cannot write in {path}: {nearest} is not a directory.")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ExportError(f"Cannot write in {path}: {error.strerror}.") from error


def check_export(path: Path, file_format: FileFormat, force: bool) -> None:
    file_format.require_packages()
    _check_file(path, force, file_format.is_written_by_quantizer)


def check_report(path: Path, force: bool) -> None:
    _check_file(path, force, lambda file: has_header(file, _REPORT_HEADER))
    if is_html_path(path):
        page.check_extra()


def check_arrays(path: Path, force: bool) -> None:
    def is_own_file(file: Path) -> bool:
        with zipfile.ZipFile(file) as archive:
            return archive.comment == _ZIP_COMMENT

    _check_file(path, force, is_own_file)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with replace_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        with zipfile.ZipFile(temporary_path, "a") as archive:
            archive.comment = _ZIP_COMMENT


def check_recorded(paths: Iterable[Path], force: bool) -> None:
    """Reject existing files, unless they match the checksums that `record_checksums` wrote."""
    for path in paths:
        _check_file(path, force, lambda file: _read_checksums(file.parent).get(file.name) == _compute_checksum(file))


def record_checksums(directory: Path, paths: Iterable[Path]) -> None:
    checksums = _read_checksums(directory) | {path.name: _compute_checksum(path) for path in paths}
    with replace_atomically(directory / _CHECKSUMS_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(checksums, indent=1))


def copy_recorded(source: Path, destination: Path, force: bool) -> None:
    """Copy the files under `source`, unless `check_recorded` rejects one, and record their checksums.

    None is replaced until all are copied, since an ONNX file is only valid with its own external data.
    """
    copies = {destination / path.relative_to(source): path for path in sorted(source.rglob("*")) if path.is_file()}
    check_recorded(copies, force)
    with contextlib.ExitStack() as stack:
        for path, original in copies.items():
            shutil.copyfile(original, stack.enter_context(replace_atomically(path)))
    for path in copies:
        record_checksums(path.parent, [path])


def _check_file(path: Path, force: bool, is_own_file: Callable[[Path], bool]) -> None:
    check_directory(path.parent)
    if path.is_dir():
        raise ExportError(f"Cannot write {path}: it is a directory.")
    check_not_saved(path)
    if force or not path.exists():
        return
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        if path.is_file() and is_own_file(path):
            return
    raise ExportError(f"{path} exists, and quantizer did not write it. Choose another name, or pass --force.")


def _read_checksums(directory: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((directory / _CHECKSUMS_FILE).read_bytes()))
    return {}


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
