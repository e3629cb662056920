"""Helpers shared by the ONNX tests."""

import copy
import functools

import onnx
import torch
from onnx import numpy_helper

from quantizer import quantize
from quantizer.formats.sessions import OnnxRuntimeSession
from tests.nets import Mobile
from tests.samples import make_large_images

TARGETS = ("onnxruntime", "openvino", "tensorrt", "dpu")


def calibrate_model(model, batches, **options):
    return quantize(model.eval(), batches, **{"finetune": None, "progress": False, **options})


@functools.cache
def _quantize_mobile(target):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Mobile().eval()
    return model, calibrate_model(model, make_large_images().split(8), target=target)


def get_quantized_mobile(target="onnxruntime"):
    """Return a copy of the float model and of its quantized model."""
    return copy.deepcopy(_quantize_mobile(target))


def run_onnx(path, *tensors, optimize=True):
    return OnnxRuntimeSession(path, optimize)(tensors)


def read_initializers(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
