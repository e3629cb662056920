"""Replacing a file keeps its permissions, and never locks a file that is being written."""

import os
import stat

import pytest
import torch
from torch import nn

from quantizer.util import files
from quantizer.util.files import replace_atomically
from tests.helpers import quantize
from tests.nets import make_seeded
from tests.samples import make_fixed_images

fcntl = pytest.importorskip("fcntl")
TEMPORARY_STEM = ".quantizer-0123456789abcdef"


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_text(path, text):
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def quantize_linear():
    return quantize(nn.Sequential(nn.Linear(8, 4)), [torch.randn(32, 8)])


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444, 0o755], ids=oct)
def test_replacement_keeps_the_mode_and_is_private_while_written(mode, tmp_path):
    write_text(path := tmp_path / "file", "old")
    path.chmod(mode)
    with replace_atomically(path) as temporary_path:
        assert get_mode(temporary_path) == 0o600
        temporary_path.write_text("new")
    assert (path.read_text(), get_mode(path), list(tmp_path.iterdir())) == ("new", mode, [path])


def test_new_file_has_the_default_mode(tmp_path):
    write_text(tmp_path / "file", "new")
    (tmp_path / "reference").write_text("new")
    assert get_mode(tmp_path / "file") == get_mode(tmp_path / "reference")


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="chown needs root")
def test_replacement_keeps_the_owner_and_group(tmp_path):
    write_text(path := tmp_path / "file", "old")
    os.chown(path, 1234, 5678)
    write_text(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_replacement_succeeds_where_permissions_cannot_be_set(tmp_path, monkeypatch):
    def raise_permission_error(*arguments):
        raise PermissionError

    write_text(path := tmp_path / "file", "old")
    monkeypatch.setattr(os, "fchmod", raise_permission_error)
    monkeypatch.setattr(os, "fchown", raise_permission_error)
    write_text(path, "new")
    assert path.read_text() == "new"


def test_save_keeps_the_modes_although_the_tensor_file_is_renamed(tmp_path):
    quantize_linear().save(tmp_path)
    manifest, old_tensor_file = sorted(tmp_path.iterdir())
    manifest.chmod(0o640)
    old_tensor_file.chmod(0o600)
    quantize_linear().save(tmp_path)
    _, new_tensor_file = sorted(tmp_path.iterdir())
    assert new_tensor_file != old_tensor_file
    assert (get_mode(manifest), get_mode(new_tensor_file)) == (0o640, 0o600)


def test_checkpoint_keeps_the_mode_of_a_rewritten_layer(tmp_path):
    quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path)
    path = min(tmp_path.glob("layer-*"))
    path.write_text("damaged")
    path.chmod(0o640)
    quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path)
    assert path.read_bytes() != b"damaged" and get_mode(path) == 0o640


def test_save_export_and_checkpoints_lock_only_empty_files(tmp_path, monkeypatch):
    """On an SMB mount flock is mandatory: I/O through another descriptor of a locked file fails."""
    flock, descriptors = fcntl.flock, []

    def record_lock(descriptor, operation):
        flock(descriptor, operation)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            descriptors.append(os.dup(descriptor))

    monkeypatch.setattr(fcntl, "flock", record_lock)
    quantized = quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path / "checkpoint")
    quantized.save(tmp_path / "saved")
    quantized.export(tmp_path / "model.onnx")
    locked_sizes = [os.fstat(descriptor).st_size for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    assert locked_sizes == [0] * sum(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("suffixes", [(".partial", ".lock"), (".partial",), (".lock",)], ids=str)
def test_files_of_a_killed_writer_are_removed(suffixes, tmp_path):
    for suffix in suffixes:
        (tmp_path / f"{TEMPORARY_STEM}{suffix}").touch()
    write_text(tmp_path / "file", "new")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_writer_retries_if_its_lock_file_is_removed_before_locking(tmp_path, monkeypatch):
    lock_file, lock_paths = files.lock_file, []

    def remove_first_lock_file(path, wait=True):
        lock_paths.append(path)
        if len(lock_paths) == 1:
            path.unlink()
        return lock_file(path, wait)

    monkeypatch.setattr(files, "lock_file", remove_first_lock_file)
    with replace_atomically(tmp_path / "file") as temporary_path:
        assert temporary_path == lock_paths[1].with_suffix(".partial") and lock_paths[1].exists()
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]
