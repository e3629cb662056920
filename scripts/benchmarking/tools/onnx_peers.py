"""Run the peers that quantize ONNX files: ONNX Runtime, NNCF and AMD Quark."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_dynamic, quantize_static
from torch import Tensor, nn

from benchmarking.jobs import Job
from benchmarking.measures import Cost, Predictor, measure_cost
from benchmarking.tools import ToolResult

INPUT = "input"


class BatchReader(CalibrationDataReader):
    """Feed decoded batches to a calibrator."""

    def __init__(self, batches: Sequence[Tensor]) -> None:
        self.feeds = [{INPUT: batch.numpy()} for batch in batches]
        self.rewind()

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._remaining, None)

    def rewind(self) -> None:
        self._remaining = iter(self.feeds)


def export_float(model: nn.Module, example: Tensor, path: Path) -> Cost:
    """Export with PyTorch's default exporter and a dynamic batch size."""
    with measure_cost() as cost:
        shapes = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(model, (example,), path, input_names=[INPUT], dynamic_shapes=shapes, external_data=False)
    return cost


def open_predictor(path: Path, optimize: bool = True) -> Predictor:
    """Run a file in ONNX Runtime on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda batch: torch.from_numpy(session.run(None, {name: batch.numpy()})[0])


@functools.cache
def limit_runtime_threads() -> None:
    """Give every later ONNX Runtime session as many threads as PyTorch has.

    The peers open sessions with no setting for threads, and idle threads spin, which would inflate their CPU time.
    """
    original = onnxruntime.InferenceSession.__init__

    def initialize(self: Any, model: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        original(self, model, options, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = initialize


def _run_peer(
    quantize_file: Callable[[Path, Path], object], model: nn.Module, example: Tensor, directory: Path
) -> ToolResult:
    """Export `model` as float.onnx in `directory`, and measure `quantize_file(float_path, path)`."""
    limit_runtime_threads()
    float_path, path = directory / "float.onnx", directory / "quantized.onnx"
    export_cost = export_float(model, example, float_path)
    with measure_cost() as cost:
        quantize_file(float_path, path)
    return ToolResult(open_predictor(path), cost, export_cost, path)


def run_onnxruntime(model: nn.Module, batches: list[Tensor], job: Job, directory: Path) -> ToolResult:
    """Quantize the weights per channel, in the reduced range that is correct without VNNI too."""
    settings = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}

    def quantize_file(*paths: Path) -> None:
        if job.method == "dynamic":  # its integer convolution is slower than float, so that is omitted
            quantize_dynamic(*paths, ["MatMul", "Gemm"], **settings)
        else:
            quantize_static(*paths, BatchReader(batches), QuantFormat.QDQ, activation_type=QuantType.QUInt8, **settings)

    return _run_peer(quantize_file, model, batches[0], directory)


def run_nncf(model: nn.Module, batches: list[Tensor], job: Job, directory: Path) -> ToolResult:
    """Use the mixed preset: symmetric weights and asymmetric activations."""
    import nncf

    dataset, preset = nncf.Dataset(BatchReader(batches).feeds), nncf.QuantizationPreset.MIXED

    def quantize_file(float_path: Path, path: Path) -> None:
        onnx.save(nncf.quantize(onnx.load(float_path), dataset, preset=preset, subset_size=len(batches)), path)

    return _run_peer(quantize_file, model, batches[0], directory)


def run_quark(model: nn.Module, batches: list[Tensor], job: Job, directory: Path) -> ToolResult:
    """Use the power-of-two preset with AdaRound, at its default settings."""
    from quark.onnx import ModelQuantizer
    from quark.onnx.quantization.config import Config, get_default_config

    def quantize_file(*paths: Path) -> None:
        config = Config(global_quant_config=get_default_config(job.method))
        ModelQuantizer(config).quantize_model(*map(str, paths), BatchReader(batches))

    result = _run_peer(quantize_file, model, batches[0], directory)
    # The graph simulates the DPU's arithmetic, which the runtime's fused kernels would replace with their own.
    return ToolResult(open_predictor(result.file, optimize=False), result.cost, result.export_cost)
