import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from quantizer import DataError, ExportError
from quantizer.validation.exported_file import ExportedFile
from tests.export.common import calibrate_model, get_quantized_mobile
from tests.measure import compute_output_error
from tests.nets import Mobile
from tests.samples import make_large_images


def test_reports_agreement_layers_size_and_latency(tmp_path):
    model, q = get_quantized_mobile()
    (path,) = q.export_onnx(tmp_path / "m.onnx")
    x = make_large_images(seed=2)
    result = q.verify(x.split(6), path, model=model)
    with torch.no_grad():
        assert result.simulated_error == pytest.approx(compute_output_error(q(x), model(x)), rel=0.01)
    assert result.error == pytest.approx(result.simulated_error, rel=0.25)
    assert (result.ok, result.samples, result.file_size) == (True, 16, path.stat().st_size)
    assert result.latency > 0 and result.float_latency > 0
    assert all(text in str(result) for text in ("8 of 8", "same top class", "float:", "OK"))


class FailingSession:
    def run(self, arrays):
        raise RuntimeError("no float kernel")


def test_float_latency_is_omitted_only_if_the_runtime_fails(monkeypatch):
    q, data = get_quantized_mobile()[1], [make_large_images(2)]
    monkeypatch.setattr(ExportedFile, "open_variant", lambda file, network: FailingSession())
    result = q.verify(data)
    assert result.ok and result.latency > 0 and result.float_latency is None
    monkeypatch.setattr(ExportedFile, "open_variant", lambda file, network: {}["a bug in a writer"])
    with pytest.raises(KeyError, match="a bug in a writer"):
        q.verify(data)


@pytest.mark.parametrize(
    ("make_loader", "inputs"),
    [
        (lambda x: x, None),
        (lambda x: ((part.double().numpy(), np.zeros(len(part))) for part in x.split(4)), None),
        (lambda x: [{"image": x, "label": torch.zeros(6)}], None),
        (lambda x: [(x[:0], x[:0]), (-x, x)], lambda batch: batch[1]),
        (lambda x: lambda model: model(x), None),
    ],
    ids=["tensor", "generator of arrays", "dict", "inputs", "function"],
)
def test_accepts_every_loader_type(make_loader, inputs):
    result = get_quantized_mobile()[1].verify(make_loader(make_large_images(6)), inputs=inputs)
    assert result.ok and result.samples == 6


def change_one_weight(graph):
    tensor = next(tensor for tensor in graph.initializer if tensor.name == "project.weight")
    array = numpy_helper.to_array(tensor).copy()
    array.flat[0] ^= 1
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_operation(graph):
    next(node for node in graph.node if node.op_type == "Add").op_type = "Sub"


def perturb_attribute(graph):
    next(node for node in graph.node if node.op_type == "LeakyRelu").attribute[0].f += 0.01


def remove_node(graph):
    del graph.node[3]


def fix_input_batch_size(graph):
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    "tamper", [change_one_weight, change_operation, perturb_attribute, remove_node, fix_input_batch_size]
)
def test_tampered_file_fails(tamper, target, tmp_path):
    _, q = get_quantized_mobile(target)
    (path,) = q.export_onnx(tmp_path / "m.onnx")
    file = onnx.load(path)
    tamper(file.graph)
    onnx.save(file, path)
    result = q.verify([make_large_images()], path)
    assert not result.ok and "MISMATCH" in str(result)


def test_file_with_other_metadata_passes(tmp_path):
    _, q = get_quantized_mobile()
    (path,) = q.export_onnx(tmp_path / "m.onnx")
    file = onnx.load(path)
    file.doc_string = "version 2"
    onnx.save(file, path)
    assert q.verify([make_large_images()], path).ok


def test_foreign_invalid_or_missing_file_fails(tmp_path):
    _, q = get_quantized_mobile()
    torch.manual_seed(5)
    (path,) = calibrate_model(Mobile(), [make_large_images()]).export_onnx(tmp_path / "m.onnx")
    result = q.verify([make_large_images()], path)
    assert not result.ok and result.difference > result.tolerance
    path.write_text("not a model")
    assert "does not load" in str(q.verify([make_large_images()], path))
    with pytest.raises(ExportError, match="no file"):
        q.verify([make_large_images()], tmp_path / "absent.onnx")


@pytest.mark.parametrize("data", [[], [torch.zeros(2, 5, 16, 16)], [torch.full((2, 3, 16, 16), torch.nan)], "images/"])
def test_invalid_data_raises_data_error(data):
    with pytest.raises(DataError):
        get_quantized_mobile()[1].verify(data)


def test_tolerance_covers_rounding_ties_in_a_deep_network():
    model = nn.Sequential(*(m for i in range(24) for m in (nn.Conv2d(32 if i else 3, 32, 3, padding=1), nn.ReLU())))
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    result = calibrate_model(model, [make_large_images(8)], equalize=False).verify([make_large_images(32, seed=2)])
    assert result.ok and result.difference > 1e-3, result


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_accepts_other_float_dtypes(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).to(dtype)
    result = calibrate_model(model, [torch.randn(16, 8)]).verify([torch.randn(4, 8)], model=model)
    assert result.ok and 0 < result.error < 0.1, str(result)


def test_runtimes_load_without_telemetry():
    code = """if True:
        import os, sys
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)
        from quantizer.formats.sessions import import_onnxruntime
        from quantizer.formats.sessions import import_openvino
        assert "onnxruntime" not in sys.modules
        import_onnxruntime(), import_openvino()
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
    """
    subprocess.run([sys.executable, "-c", code], check=True)
