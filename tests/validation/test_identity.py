"""The identity check, through `deployed`, in every file format."""

import copy

import onnx
import pytest
import torch
from torch import nn

from quantizer import ExportError, quantize

FORMATS = [("onnxruntime", "onnx"), ("litert", "tflite"), ("dpu", "xmodel")]


def quantize_linear_layers(model, target="onnxruntime"):
    data = torch.randn(32, model[0].in_features, generator=torch.Generator().manual_seed(0))
    return quantize(model, [data], target=target, finetune=None, equalize=False, progress=False)


@pytest.mark.parametrize(("target", "suffix"), FORMATS)
def test_file_of_another_model_is_rejected(target, suffix, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    quantized, edited = quantize_linear_layers(model, target), copy.deepcopy(model)
    edited[2].weight.data[0, 0] += 0.1
    cases = [
        (edited, "other values for"),
        (nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4)), "other inputs"),
        (nn.Sequential(model[0], nn.ReLU(), nn.Identity(), nn.Linear(8, 4)), "other values for"),
    ]
    for other_model, reason in cases:
        (path,) = quantize_linear_layers(other_model, target).export(tmp_path / f"model.{suffix}")
        with pytest.raises(ExportError, match=f"not an export of this model: it has {reason}"):
            quantized.deployed(path)


def test_extra_weight_is_rejected_although_the_fresh_export_shares_its_name(tmp_path):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    model[1].weight.data = model[0].weight.data.clone()
    quantized = quantize_linear_layers(model)
    (path,) = quantized.export(tmp_path / "model.onnx")
    file = onnx.load(path)
    assert "1.weight" not in [tensor.name for tensor in file.graph.initializer]
    file.graph.initializer.append(onnx.numpy_helper.from_array(torch.ones(8, 8, dtype=torch.int8).numpy(), "1.weight"))
    onnx.save(file, path)
    with pytest.raises(ExportError, match=r"other values for 1\.weight"):
        quantized.deployed(path)


def test_other_opset_and_renamed_weight_are_accepted(tmp_path):
    quantized, x = quantize_linear_layers(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4))), torch.randn(4, 8)
    (path,) = quantized.export(tmp_path / "model.onnx", opset_version=21)
    file = onnx.load(path)
    next(tensor for tensor in file.graph.initializer if tensor.name == "0.weight").name = "renamed"
    for node in file.graph.node:
        node.input[:] = ["renamed" if name == "0.weight" else name for name in node.input]
    onnx.save(file, path)
    torch.testing.assert_close(quantized.deployed(path)(x), quantized(x), rtol=0, atol=0.02)
