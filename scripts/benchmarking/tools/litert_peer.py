"""Run Google's converter and quantizer for LiteRT, and any tool's .tflite classifier."""

from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor, nn

from benchmarking.jobs import Job
from benchmarking.measures import measure_cost
from benchmarking.tools import ToolResult


class TfliteSession:
    """A file that takes one image with channels last, as floats or as int8.

    It has the `run` of quantizer's `Session`, but cannot derive from it: the peer's environment lacks quantizer.
    """

    def __init__(self, path: Path) -> None:
        self._interpreter = Interpreter(model_path=str(path), num_threads=1)
        self._interpreter.allocate_tensors()
        (self._input,), (self._output,) = self._interpreter.get_input_details(), self._interpreter.get_output_details()

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        image, (scale, zero_point) = arrays[0].transpose(0, 2, 3, 1), self._input["quantization"]
        image = (np.rint(image / scale) + zero_point).clip(-128, 127) if scale else image
        self._interpreter.set_tensor(self._input["index"], image.astype(self._input["dtype"], order="C"))
        self._interpreter.invoke()
        logits, (scale, zero_point) = self._interpreter.get_tensor(self._output["index"]), self._output["quantization"]
        return [(logits.astype(np.float32) - zero_point) * scale if scale else logits]

    def predict(self, batch: Tensor) -> Tensor:
        return torch.cat([torch.from_numpy(self.run([image.numpy()])[0]) for image in batch.split(1)])


def run_litert(model: nn.Module, batches: list[Tensor], job: Job, directory: Path) -> ToolResult:
    """Use the fully integer recipe."""
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    images = [image.permute(0, 2, 3, 1).contiguous() for batch in batches for image in batch.split(1)]
    float_path, path = directory / "float.tflite", directory / "quantized.tflite"
    with measure_cost() as export_cost:
        channels_last = litert_torch.to_channel_last_io(model, args=[0]).eval()
        litert_torch.convert(channels_last, (images[0],)).export(str(float_path))
    with measure_cost() as cost:
        tool = quantizer.Quantizer(str(float_path))
        tool.load_quantization_recipe(recipe.static_wi8_ai8())
        ranges = tool.calibrate({"serving_default": [{"args_0": image.numpy()} for image in images]}, num_threads=1)
        tool.quantize(ranges).export_model(str(path))
    return ToolResult(TfliteSession(path).predict, cost, export_cost, path)
