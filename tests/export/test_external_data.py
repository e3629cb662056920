"""Files that exceed their format's size limit, which these tests lower."""

import shutil
import stat
import threading
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from quantizer import ExportError
from quantizer.errors import MismatchError
from quantizer.formats import sessions
from quantizer.formats.onnx import saving
from quantizer.formats.tflite.file_format import LiteRtFormat
from quantizer.formats.xmodel.file_format import XmodelFormat
from tests.helpers import quantize, run_onnxruntime

SAMPLES = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


def quantize_mlp(seed=0, **options):
    torch.manual_seed(seed)
    layers = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)]
    return quantize(nn.Sequential(*layers).eval(), [SAMPLES], finetune=None, **options)


def read_directory(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(saving, "MAX_MESSAGE_BYTES", 1000)


@pytest.mark.parametrize("weight_bits", [4, 8])
def test_single_file_has_the_bytes_that_onnx_writes(weight_bits, tmp_path):
    (path,) = quantize_mlp(weight_bits=weight_bits).export(tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert ir.to_proto(ir.load(path)).SerializeToString() == path.read_bytes()


@pytest.mark.parametrize(("target", "weight_bits"), [("onnxruntime", 8), ("onnxruntime", 4), ("openvino", 8)])
def test_large_file_uses_external_data(target, weight_bits, tmp_path, request):
    pytest.importorskip(target)
    q = quantize_mlp(target=target, weight_bits=weight_bits)
    expected = run_onnxruntime(*q.export(tmp_path / "single.onnx"), SAMPLES)
    request.getfixturevalue("low_limit")
    path, data_path = q.export(tmp_path / "out" / "m[1].onnx")
    assert sorted(path.parent.iterdir()) == [path, data_path] and data_path.stat().st_size >= 2.5 * 64 * 64
    onnx.checker.check_model(path, full_check=True)
    torch.testing.assert_close(run_onnxruntime(path, SAMPLES), expected, rtol=0, atol=0)
    torch.testing.assert_close(q.deployed(path)(SAMPLES), q.deployed()(SAMPLES), rtol=0, atol=0)
    result = q.verify([SAMPLES], path)
    assert result.ok and len(result.integer_layers) == 3
    assert result.file_size == path.stat().st_size + data_path.stat().st_size
    assert "float" in q.report.describe_speed()


@pytest.mark.usefixtures("low_limit")
def test_identity_covers_the_data_file(tmp_path):
    q = quantize_mlp()
    path, data_path = q.export(tmp_path / "m.onnx")
    q.deployed(shutil.copy(path, tmp_path / "renamed.onnx"))
    content = bytearray(data_path.read_bytes())
    content[0] ^= 1
    data_path.write_bytes(content)
    with pytest.raises(MismatchError, match=r"other values for 0\.weight"):
        q.deployed(path)
    data_path.unlink()
    with pytest.raises(MismatchError, match=data_path.name):
        q.deployed(path)


def test_replacement_removes_only_its_own_old_data(tmp_path, monkeypatch, low_limit):
    first, second = quantize_mlp(0), quantize_mlp(1)
    others = first.export(tmp_path / "other.onnx")
    path, old_data_path = first.export(tmp_path / "m.onnx")
    assert first.export(path) == [path, old_data_path]
    path.chmod(0o640)
    paths = second.export(path)
    assert old_data_path not in paths and set(tmp_path.iterdir()) == {*paths, *others}
    assert [stat.S_IMODE(x.stat().st_mode) for x in paths] == [0o640, 0o640]
    monkeypatch.undo()
    assert second.export(path) == [path] and set(tmp_path.iterdir()) == {path, *others}


@pytest.mark.usefixtures("low_limit")
@pytest.mark.parametrize("failing_suffix", [".data", ".onnx"])
def test_interrupted_replacement_keeps_the_old_model(failing_suffix, tmp_path, monkeypatch):
    path, _ = quantize_mlp(0).export(tmp_path / "m.onnx")
    before, replace = read_directory(tmp_path), Path.replace

    def replace_or_fail(source, destination):
        assert all((tmp_path / name).read_bytes() == content for name, content in before.items())  # if killed here
        if destination.suffix == failing_suffix:
            raise OSError(28, "No space left on device")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(ExportError, match="No space left"):
        quantize_mlp(1).export(path)
    assert read_directory(tmp_path) == before


def test_directory_of_a_killed_export_is_removed(tmp_path):
    (directory := tmp_path / ".quantizer-0123456789abcdef.partial").mkdir()
    (directory / "m.onnx").touch()
    directory.with_suffix(".lock").touch()
    assert quantize_mlp().export(tmp_path / "m.onnx") == list(tmp_path.iterdir())


def test_heap_is_released_while_a_file_loads_and_not_afterwards(monkeypatch, tmp_path):
    is_released, threads = threading.Event(), set(threading.enumerate())

    def fail_after_release(*args, **kwargs):
        assert is_released.wait(timeout=60)
        raise RuntimeError("invalid file")

    monkeypatch.setattr(sessions, "release_free_heap", is_released.set)
    monkeypatch.setattr("onnxruntime.InferenceSession", fail_after_release)
    with pytest.raises(RuntimeError, match="invalid file"):
        sessions.OnnxRuntimeSession(tmp_path / "m.onnx")
    assert set(threading.enumerate()) <= threads


def test_oversized_litert_model_is_rejected_before_calibration(monkeypatch):
    assert LiteRtFormat.max_bytes < 2**31
    monkeypatch.setattr(LiteRtFormat, "max_bytes", 14000)
    quantize_mlp(target="litert")
    monkeypatch.setattr("quantizer.pipeline.job.run_pipeline", None)
    with pytest.raises(ExportError, match=r"at least 25\.3 kB, and a \.tflite file holds at most 14\.0 kB"):
        quantize_mlp(target="litert", overrides={"2": {"skip": True}})


def test_oversized_xmodel_warns_and_leaves_onnx(monkeypatch, tmp_path):
    assert XmodelFormat.max_bytes < 2**31
    monkeypatch.setattr(XmodelFormat, "max_bytes", 14000)
    with pytest.warns(UserWarning, match=r"at least 49\.9 kB, and a \.xmodel file holds at most 14\.0 kB"):
        q = quantize_mlp(target="dpu")
    q.export(tmp_path / "m.onnx")
    with pytest.raises(ExportError, match=r"at most 14\.0 kB"):
        q.export(tmp_path / "m.xmodel")
