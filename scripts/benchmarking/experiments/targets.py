"""Measure image classifiers in OpenVINO, on the DPU and at 4 bits."""

import contextlib
import copy
import gc
import itertools
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarking.data import load_calibration_batches, load_model, load_validation_batches
from benchmarking.experiments.architectures import ARCHITECTURES
from benchmarking.jobs import MODEL_NAMES, Job
from benchmarking.measures import compute_kl_divergence, predict, score_logits, time_call
from benchmarking.results import InputError, Row
from benchmarking.selection import get_input, select_models
from benchmarking.tools.onnx_peers import run_onnxruntime
from quantizer import quantize
from quantizer.core.registry import find_target
from quantizer.formats.xmodel.container import decode_xir_graph
from quantizer.targets.dpu.devices import find_device
from quantizer.targets.dpu.inspector import inspect_graph
from quantizer.validation.latency import measure_latencies

_RUNTIME_CALIBRATION_COUNT, _RUNTIME_VALIDATION_COUNT = 64, 128
_DPU = "DPUCZDX8G_ISA1_B4096"
_XMODELS = [*list(MODEL_NAMES)[:3], "torchvision/shufflenet_v2_x0_5", "U-Net", "ultralytics/yolov8n"]


def measure_runtimes(arguments: Namespace) -> Iterator[Row]:
    images, file_format = get_input(arguments, "images"), find_target(arguments.target).get_file_format()
    calibration = load_calibration_batches(images, _RUNTIME_CALIBRATION_COUNT)
    validation = torch.cat(load_validation_batches(images)[0])
    batches = validation[:: len(validation) // _RUNTIME_VALIDATION_COUNT][:_RUNTIME_VALIDATION_COUNT].clone().split(8)
    for title in select_models(MODEL_NAMES, arguments):
        model = load_model(MODEL_NAMES[title])
        quantized = quantize(model, calibration, target=arguments.target, progress=False)
        gc.collect()  # otherwise the export's time may include collecting what tracing left
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
            export_seconds = time_call(quantized.export, path := Path(directory, "model.onnx"))
            job = Job("w8a8", MODEL_NAMES[title], "onnxruntime", "min-max")
            peer = run_onnxruntime(model, calibration[:1], job, Path(directory))  # only its latency is measured
            sessions = [file_format.open(file) for file in (path, peer.file.with_name("float.onnx"), peer.file)]
            layers, expected = {layer.name for layer in quantized.report.layers}, predict(model, batches)
            latency, float_latency, peer_latency = measure_latencies(sessions, [batches[0][:1]], 30)
            yield {
                "model": title,
                "target": arguments.target,
                "runtime": file_format.describe_runtime(),
                "layers": len(layers),
                "integer_layers": len(layers & sessions[0].find_integer_layers()),
                "simulated_kl": compute_kl_divergence(expected, predict(quantized, batches)),
                "kl": compute_kl_divergence(expected, torch.cat([sessions[0]([batch])[0] for batch in batches])),
                "milliseconds": 1e3 * latency,
                "float_milliseconds": 1e3 * float_latency,
                "peer_milliseconds": 1e3 * peer_latency,
                "export_seconds": export_seconds,
            }


def measure_xmodels(arguments: Namespace) -> Iterator[Row]:
    if not shutil.which("xir"):
        raise InputError("xmodels needs the xir command, from Debian's libxir-utils")
    images = load_calibration_batches(get_input(arguments, "images"), 32)
    for title in select_models(_XMODELS, arguments):
        if title in MODEL_NAMES:
            model, batches = load_model(MODEL_NAMES[title]), images
        else:
            model, batches = ARCHITECTURES[title].build(batch_count=4)
        quantized = quantize(model, batches, target="dpu", progress=False)
        with tempfile.TemporaryDirectory() as directory:
            export_seconds = time_call(quantized.export, path := Path(directory, "model.xmodel"))
            verification = quantized.verify(batches[:1], path)
            inspection = inspect_graph(decode_xir_graph(path.read_bytes()), find_device(_DPU))
            yield {
                "model": title,
                "export_seconds": export_seconds,
                "is_loaded_by_xir": subprocess.run(["xir", "graph", path], capture_output=True).returncode == 0,
                "is_exact": not verification.unequal_values,
                "difference": verification.difference,
                "partitions": inspection.partitions,
                "cpu_operations": len(inspection.cpu_operations),
            }


def _load_images(arguments: Namespace) -> tuple[list[Tensor], list[Tensor], Tensor]:
    images = get_input(arguments, "images")
    return load_calibration_batches(images), *load_validation_batches(images)


def measure_silu_conversion(arguments: Namespace) -> Iterator[Row]:
    model, (calibration, batches, labels) = load_model(MODEL_NAMES["EfficientNet-B0"]), _load_images(arguments)
    with_hardswish, expected = copy.deepcopy(model), predict(model, batches)
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.SiLU)]:
        with_hardswish.set_submodule(name, nn.Hardswish())
    for variant, source, converts in (
        ("SiLU, on the CPU", model, False),
        ("Hardswish, swapped in the float model", with_hardswish, False),
        ("`convert_silu_to_hswish`", model, True),
    ):
        quantized = quantize(source, calibration, target="dpu", convert_silu_to_hswish=converts, progress=False)
        yield {"variant": variant} | score_logits(expected, predict(quantized, batches), labels)


def measure_w4a4(arguments: Namespace) -> Iterator[Row]:
    calibration, batches, labels = _load_images(arguments)
    for title, finetune in itertools.product(select_models(["ResNet-18", "MobileNetV2"], arguments), ("fast", "best")):
        model = load_model(MODEL_NAMES[title])
        quantized = quantize(model, calibration, weight_bits=4, activation_bits=4, finetune=finetune, progress=False)
        scores = score_logits(predict(model, batches), predict(quantized, batches), labels)
        yield {"model": title, "finetune": finetune} | scores
