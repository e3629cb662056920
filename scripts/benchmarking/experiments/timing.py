"""Time whole calls and single steps."""

import contextlib
import itertools
import json
import resource
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from scaling import time_gpu_calls
from torch import Tensor, nn

from benchmarking.data import BATCH_SIZE, load_calibration_batches, load_model
from benchmarking.experiments.architectures import initialize_batch_norms
from benchmarking.jobs import MODEL_NAMES, QUANTIZER, Job
from benchmarking.measures import measure_cost, time_call, time_float_pass
from benchmarking.results import Row
from benchmarking.selection import get_input, select_models
from benchmarking.tools.onnx_peers import run_onnxruntime
from benchmarking.tools.own import run_quantizer
from quantizer import QuantizedModel, load, quantize
from quantizer.graph import build

_CNNS = list(MODEL_NAMES)[:4]
_REPEATS = 2  # the fastest counts
_DETECTORS = {
    "SSDLite-MobileNetV3": "ssdlite320_mobilenet_v3_large",
    "Faster R-CNN-MobileNetV3, 320": "fasterrcnn_mobilenet_v3_large_320_fpn",
}


def _time_job(job: Job, batches: list[Tensor], threads: int) -> tuple[float, float]:
    """Return the CPU seconds and the wall seconds of quantizing a model and writing its file."""
    run_tool = run_quantizer if job.tool == QUANTIZER else run_onnxruntime
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        result = run_tool(load_model(job.model), batches, job, Path(directory))
    torch.set_num_threads(1)
    costs = (result.cost, result.export_cost)
    return sum(cost.cpu_seconds for cost in costs), sum(cost.wall_seconds for cost in costs)


def compare_with_peer(arguments: Namespace) -> Iterator[Row]:
    batches = load_calibration_batches(get_input(arguments, "images"))
    runs = ((QUANTIZER, "fast", 1), ("onnxruntime", "min-max", 1), (QUANTIZER, "fast", 2))  # with the thread count
    for title in select_models(_CNNS, arguments):
        times = [_time_job(Job("w8a8", MODEL_NAMES[title], *tool), batches, n) for *tool, n in runs * _REPEATS]
        least = torch.tensor(times).view(_REPEATS, len(runs), 2).amin(0).tolist()
        (cpu, one_core_wall), (peer_cpu, _), (_, two_core_wall) = least
        speedup = one_core_wall / two_core_wall
        yield {"model": title, "cpu_seconds": cpu, "peer_seconds": peer_cpu, "two_core_speedup": speedup}


def _run_python(*arguments: object) -> tuple[float, float]:
    """Return the CPU seconds and the wall seconds of a new interpreter with `arguments`."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with measure_cost() as cost:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start, cost.wall_seconds


def time_command(arguments: Namespace) -> Iterator[Row]:
    images, code = get_input(arguments, "images") / "calib", "import quantizer.cli.commands, timm, onnx, onnxruntime"
    import_seconds = min(_run_python("-c", code)[1] for _ in range(_REPEATS))
    for title in select_models(_CNNS[:2], arguments):
        with tempfile.TemporaryDirectory() as directory:
            flags = ("--samples", 256, "-o", directory, "--report", report := Path(directory, "report.json"))
            _, wall = _run_python("-m", "quantizer", "quantize", MODEL_NAMES[title], images, *flags)
            call_seconds = json.loads(report.read_text())["seconds"]
        yield {"model": title, "wall_seconds": wall, "import_seconds": import_seconds, "call_seconds": call_seconds}


def _draw_images(count: int) -> Sequence[Tensor]:
    return torch.randn(count, 3, 224, 224).split(BATCH_SIZE)


def _load_photos(arguments: Namespace, count: int, size: int) -> Sequence[Tensor]:
    images = torch.cat(load_calibration_batches(get_input(arguments, "images"), count))
    return nn.functional.interpolate(images, size, mode="bilinear").split(1)


def _time_model(model: nn.Module, batches: Sequence[Any], path: Path) -> tuple[QuantizedModel, Row]:
    """Quantize `model` and export it to `path`."""
    with measure_cost() as cost:
        quantized = quantize(model.eval(), batches, progress=False)
    return quantized, {
        "cpu_seconds": cost.cpu_seconds,
        "float_passes": cost.cpu_seconds / time_float_pass(model, batches),
        "export_seconds": time_call(quantized.export, path),
        # The report's peak, unlike the process's, does not count heap that an earlier model freed as in use.
        "added_megabytes": (quantized.report.peak_memory or 0) / 1e6,
    }


def time_large_models(arguments: Namespace) -> Iterator[Row]:
    # With timm's default, the last BatchNorm of each block would be zero, and so would the block's output.
    create_resnet, load_photos = partial(timm.create_model, zero_init_last=False), partial(_load_photos, arguments)
    cases: dict[str, Callable[[], tuple[nn.Module, Sequence[Tensor]]]] = {
        "ResNet-18, 256 images": lambda: (create_resnet("resnet18"), _draw_images(256)),
        "ResNet-50, 256 images": lambda: (create_resnet("resnet50"), _draw_images(256)),
        "ResNet-152, 256 images": lambda: (create_resnet("resnet152"), _draw_images(256)),
        "VGG-11, 64 images": lambda: (timm.create_model("vgg11"), load_photos(64, 224)),
        "BERT-base, 128 texts of 128 tokens": lambda: (
            transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased"),
            torch.randint(1000, 20000, (128, 128)).split(BATCH_SIZE),
        ),
        "DETR, 16 images of 320x320": lambda: (
            transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50"),
            load_photos(16, 320),
        ),
        "DeepLabV3-MobileNetV3, 16 images of 1024x1024": lambda: (
            torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None),
            load_photos(16, 1024),
        ),
    }
    for title in select_models(cases, arguments):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as directory:
            yield {"model": title} | _time_model(*cases[title](), Path(directory, "model.onnx"))[1]


def time_detectors(arguments: Namespace) -> Iterator[Row]:
    images = torch.cat(load_calibration_batches(get_input(arguments, "images"), 64)).sigmoid()  # must be in [0, 1]
    batches = [list(batch) for batch in images.split(4)]
    for title in select_models(_DETECTORS, arguments):
        torch.manual_seed(0)
        model = torchvision.models.get_model(_DETECTORS[title], weights_backbone=None).eval()
        initialize_batch_norms(model, (batches[0],))
        with tempfile.TemporaryDirectory() as directory:
            quantized, row = _time_model(model, batches, path := Path(directory, "model.onnx"))
            result = quantized.verify(batches[:1], path, model=model)
        latencies = {"milliseconds": 1e3 * result.latency, "float_milliseconds": 1e3 * result.float_latency}
        yield {"model": title} | row | latencies


def time_startup(arguments: Namespace) -> Iterator[Row]:
    for code in ("import torch", "from quantizer import quantize"):
        yield {"step": f"`{code}`", "cpu_seconds": _run_python("-c", code)[0]}
    yield {"step": "`quantizer --help`", "cpu_seconds": _run_python("-m", "quantizer", "--help")[0]}
    channels = itertools.pairwise((3, 16, 32, 32, 64))
    blocks = (nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in channels)
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()
    for call in ("first", "second"):
        seconds = time_call(quantize, model, torch.randn(64, 3, 32, 32).split(BATCH_SIZE), progress=False)
        yield {"step": f"Five layers and 64 samples, {call} call", "cpu_seconds": seconds}


def time_steps(arguments: Namespace) -> Iterator[Row]:
    for title in select_models(_CNNS[:2], arguments):
        model, batches = load_model(MODEL_NAMES[title]), _draw_images(32)
        quantized = quantize(model, batches, progress=False)
        with tempfile.TemporaryDirectory() as directory:
            yield {
                "model": title,
                "cpu_seconds": time_call(quantize, model, batches, progress=False),
                "capture_seconds": time_call(build, model, batches[0][:2]),
                "forward_passes": time_float_pass(quantized, batches) / time_float_pass(model, batches),
                "save_seconds": time_call(quantized.save, directory),
                "load_seconds": time_call(load, directory, model),
                "export_seconds": time_call(quantized.export, Path(directory, "model.onnx")),
            }


def time_gpu(arguments: Namespace) -> Iterator[Row]:
    return time_gpu_calls()
