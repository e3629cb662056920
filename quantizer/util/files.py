"""Atomic file replacement, file locks, and readable JSON."""

import glob
import json
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from quantizer.errors import ExportError

MANIFEST = "manifest.json"
# The name holds a hash, so a new save never overwrites the tensors that the old manifest needs.
TENSOR_FILE = re.compile(r"parameters-[0-9a-f]{12}\.safetensors")
_TEMPORARY_FILE = re.compile(r"\.quantizer-[0-9a-f]{16}\.(partial|lock)")
_DEFAULT_MODE, _OWNER_ONLY_MODE = 0o666, 0o600


@contextmanager
def replace_atomically(path: Path, *, saving: bool = False, permissions_from: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path in the same directory, which replaces `path` once the block has succeeded.

    The result has the mode, owner and group of `permissions_from`, by default `path`, if that file exists.
    Only `saving` a model may replace the files of a saved directory.
    """
    if not saving:
        check_not_saved(path)
    with _convert_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_files(path.parent)
        previous_status = _get_file_status(permissions_from or path)
        with _reserve_temporary_path(path.parent) as temporary_path:
            temporary_path.touch(_OWNER_ONLY_MODE if previous_status else _DEFAULT_MODE)
            yield temporary_path
            _commit_file(temporary_path, path, previous_status)


@contextmanager
def replace_with_data_files(path: Path) -> Iterator[Path]:
    """Like `replace_atomically`, for a file that may refer to data files, which `get_data_path` names.

    The yielded path has the name of `path`, in a private directory. Replacing `path` is the only step that changes
    which data it refers to. The data files of earlier versions are removed afterwards.
    """
    check_not_saved(path)
    with _convert_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_files(path.parent)
        with _reserve_temporary_path(path.parent) as directory:
            directory.mkdir(stat.S_IRWXU)
            yield (staged_path := directory / path.name)
            new_data = {x: path.with_name(x.name) for x in find_data_files(staged_path)}
            with lock_file(path.parent) if new_data or find_data_files(path) else nullcontext():
                old_data, previous_status = set(find_data_files(path)), _get_file_status(path)
                try:
                    for source, destination in (*new_data.items(), (staged_path, path)):
                        _commit_file(source, destination, previous_status)
                finally:  # whichever version is there now keeps its data
                    used_data = old_data if staged_path.exists() else set(new_data.values())
                    for unused_path in {*old_data, *new_data.values()} - used_data:
                        with suppress(OSError):  # Windows refuses while a process maps it
                            unused_path.unlink()


def get_data_path(path: Path, checksum: str) -> Path:
    """Return the path of a data file of `path`. With its `checksum` in its name, it never replaces other data."""
    return path.with_name(f"{path.name}.{checksum[:12]}.data")


def find_data_files(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.data"))


def _commit_file(source: Path, destination: Path, previous_status: os.stat_result | None) -> None:
    with source.open("rb+") as file:
        if previous_status:
            _copy_permissions(previous_status, file.fileno())
        os.fsync(file.fileno())
    source.replace(destination)


def _remove_temporary_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory`, and remove its file or directory afterwards.

    A locked `.lock` file of the same stem marks the path as in use. The file itself is never locked: on an SMB mount,
    flock is mandatory, so I/O through any other descriptor would fail.
    """
    while True:
        lock_path = directory / f".quantizer-{secrets.token_hex(8)}.lock"
        temporary_path = lock_path.with_suffix(".partial")
        try:
            lock_path.touch()
            with ExitStack() as stack:
                with suppress(FileNotFoundError):
                    stack.enter_context(lock_file(lock_path))
                if lock_path.exists():  # another writer's cleanup can remove it before it is locked
                    stack.callback(_remove_temporary_path, temporary_path)
                    yield temporary_path
                    return
        finally:
            lock_path.unlink(missing_ok=True)


def _get_file_status(path: Path) -> os.stat_result | None:
    """Return the status of `path`, or None if it is not a regular file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _copy_permissions(source: os.stat_result, descriptor: int) -> None:
    """Apply the group, owner and mode of `source`, as far as the file system and the user's privileges allow."""
    if sys.platform == "win32":  # its mode is only the read-only flag, and a read-only file cannot be replaced
        return
    for owner, group in ((-1, source.st_gid), (source.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(source.st_mode))


def check_not_saved(path: Path) -> None:
    """Raise an ExportError if `path` is the manifest or the tensor file of a saved directory."""
    name = path.name.lower()  # some file systems ignore case
    if (name == MANIFEST or TENSOR_FILE.fullmatch(name)) and path.is_file():
        siblings = [file.name for file in path.parent.glob("parameters-*") if TENSOR_FILE.fullmatch(file.name)]
        if siblings and path.with_name(MANIFEST).exists():
            raise ExportError(f"{path} belongs to a saved model, and is never overwritten. Choose another name.")


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create a directory, and block other quantizer processes from saving to it until the block ends."""
    with _convert_os_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        with lock_file(path):
            yield


@contextmanager
def lock_file(path: Path, wait: bool = True) -> Iterator[bool]:
    """Yield whether the lock was acquired. It ends with its process; Windows and some network mounts have none."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        is_locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


def _remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files and lock files of killed processes, whose locks have been released."""
    for path in directory.glob(".quantizer-*"):
        if _TEMPORARY_FILE.fullmatch(path.name):
            lock_path = path.with_suffix(".lock")
            # Without a lock file, `path` is from an earlier release, which locked the temporary file itself.
            with suppress(OSError), lock_file(lock_path if lock_path.exists() else path, wait=False) as abandoned:
                if abandoned:
                    _remove_temporary_path(path.with_suffix(".partial"))
                    lock_path.unlink(missing_ok=True)


@contextmanager
def _convert_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror or error}") from error


def format_json(value: Any, depth: int = 0) -> str:
    """Return JSON with one record, such as a layer, on each line."""
    nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))
    if depth > 3 or not nested or not value:
        return json.dumps(value)
    if isinstance(value, dict):
        brackets, lines = "{}", [f"{json.dumps(key)}: {format_json(item, depth + 1)}" for key, item in value.items()]
    else:
        brackets, lines = "[]", [format_json(item, depth + 1) for item in value]
    indent = "\n" + " " * depth
    return brackets[0] + ",".join(f"{indent} {line}" for line in lines) + indent + brackets[1]


def has_header(path: Path, pattern: re.Pattern[bytes]) -> bool:
    with path.open("rb") as file:
        return bool(pattern.match(file.read(1024)))
