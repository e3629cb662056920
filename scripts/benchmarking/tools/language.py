"""Write one file of `pretrained language` in this process: `python -m benchmarking.tools.language MODEL FILE`.

The working directory holds `calibration.safetensors` and the file's source. It receives `FILE.onnx` and `report.json`.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import safetensors.torch
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.neural_compressor.weight_only import make_matmul_weight_only_node
from onnxruntime.quantization.onnx_model import ONNXModel
from torch import Tensor, nn

from benchmarking.language_files import BATCH_SIZE, BLOCK_SIZE, LANGUAGE_FILES, WEIGHT_BITS
from benchmarking.measures import measure_cost, time_float_pass
from benchmarking.tools.onnx_peers import INPUT, BatchReader, limit_runtime_threads

_INT8_ACCURACY_LEVEL = 4  # of MatMulNBits: its fastest kernels, which quantize the activations
_INT4_OPSET = 21
# The recipe of its command `auto-round-light`, in float32 and without compiling, which suit a CPU.
_AUTO_ROUND_LIGHT = {"iters": 50, "lr": 5e-3, "amp": False, "enable_torch_compile": False}


@dataclass(frozen=True)
class Request:
    model_name: str
    samples: Tensor  # token ids or waveforms, for calibration
    source_path: Path
    path: Path

    @property
    def batches(self) -> tuple[Tensor, ...]:
        return self.samples.split(BATCH_SIZE)

    def load_model(self) -> nn.Module:
        return load_model(self.model_name, self.samples.is_floating_point())

    def time_float_pass(self, model: nn.Module) -> dict[str, float]:
        """Extrapolate from two batches."""
        return {"float_pass_seconds": time_float_pass(model, self.batches[:2]) / 2 * len(self.batches)}


def load_model(name: str, is_speech: bool) -> nn.Module:
    import transformers  # here, since it takes seconds and the peers that read an ONNX file do not need it

    if is_speech:
        return transformers.AutoModelForCTC.from_pretrained(name, dtype=torch.float32).eval()
    if transformers.AutoConfig.from_pretrained(name).architectures[0].endswith("ForMaskedLM"):
        return transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).eval()


def export_float(request: Request) -> dict[str, Any]:
    model, shapes = request.load_model(), (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)
    settings = {"input_names": [INPUT], "opset_version": _INT4_OPSET, "external_data": False}
    report = request.time_float_pass(model)
    torch.onnx.export(model, request.batches[:1], request.path, dynamic_shapes=shapes, **settings)
    return report


def run_quantizer(request: Request, **options: Any) -> dict[str, Any]:
    from quantizer import quantize

    model = request.load_model()
    with measure_cost() as cost:
        quantized = quantize(model, request.batches, progress=False, **options)
    quantized.export(request.path)
    return asdict(cost) | request.time_float_pass(model)


def run_quantize_dynamic(request: Request) -> dict[str, Any]:
    """For speech, quantize only MatMul: the integer convolution is slower than float."""
    operators = ["MatMul"] if request.samples.is_floating_point() else None
    with measure_cost() as cost:
        quantize_dynamic(request.source_path, request.path, operators, per_channel=True, reduce_range=True)
    return asdict(cost)


def run_weight_only(request: Request, algorithm: str) -> dict[str, Any]:
    """Quantize every layer but the tied table, which the head reads through a Transpose."""
    with measure_cost() as cost:
        model = _quantize_weights(_load_with_matmuls(request.source_path).model, algorithm, request)
        onnx.save(model, request.path)
    return {} if algorithm == "gptq" else asdict(cost)  # see `_cache_session_outputs`


def run_weight_only_on_table(request: Request, algorithm: str) -> dict[str, Any]:
    """Quantize the head by `algorithm`, and the lookups by nearest rounding. The peer cannot tie the two."""
    with measure_cost() as cost:
        model = _load_with_matmuls(request.source_path)
        for node in [node for node in model.nodes() if node.op_type == "Transpose"]:
            if (table := model.get_initializer(node.input[0])) is not None:
                model.add_initializer(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table).T, node.output[0]))
                model.remove_node(node)
        with_head = _quantize_weights(model.model, algorithm, request)
        onnx.save(_quantize_weights(with_head, "rtn", request, "Gather"), request.path)
    return {} if algorithm == "gptq" else asdict(cost)


def _load_with_matmuls(path: Path) -> ONNXModel:
    """Load a file with MatMul in place of Gemm, which `MatMulNBitsQuantizer` would leave in float."""
    model = ONNXModel(onnx.load(path))
    model.replace_gemm_with_matmul()
    return model


def _quantize_weights(model: onnx.ModelProto, algorithm: str, request: Request, op: str = "MatMul") -> onnx.ModelProto:
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits  # here, since it configures the root logger

    configs = {
        "rtn": None,
        "hqq": nbits.HQQWeightOnlyQuantConfig(BLOCK_SIZE, WEIGHT_BITS),
        "k_quant": nbits.KQuantWeightOnlyQuantConfig(),
        "gptq": nbits.GPTQWeightOnlyQuantConfig(BatchReader(request.batches).feeds),
    }
    settings = {"accuracy_level": _INT8_ACCURACY_LEVEL, "op_types_to_quantize": (op,)}
    quantizer = nbits.MatMulNBitsQuantizer(model, WEIGHT_BITS, BLOCK_SIZE, algo_config=configs[algorithm], **settings)
    with _cache_session_outputs(model):
        quantizer.process()
    return quantizer.model.model


@contextmanager
def _cache_session_outputs(model: onnx.ModelProto) -> Iterator[None]:
    """Run each batch once, and keep the inputs of all layers of `model`.

    ONNX Runtime's GPTQ runs the whole model again for each layer: 120 float passes for SmolLM2. With this cache it
    writes the same file, but the time and the memory are no longer its own.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    names = list({node.input[0] for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights})
    run_session, outputs = onnxruntime.InferenceSession.run, dict[bytes, dict[str, np.ndarray]]()

    def run_once(session: Any, requested: list[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        if (key := feeds[INPUT].tobytes()) not in outputs:
            outputs[key] = dict(zip(names, run_session(session, names, feeds), strict=True))
        return [outputs[key][name] for name in requested]

    with mock.patch.object(onnxruntime.InferenceSession, "run", run_once):
        yield


def run_auto_round(request: Request) -> dict[str, Any]:
    """Tune in PyTorch. auto-round writes no ONNX, so its integers and scales replace the float file's MatMuls."""
    import transformers
    from auto_round import AutoRound

    model, tokenizer = request.load_model(), transformers.AutoTokenizer.from_pretrained(request.model_name)
    report = request.time_float_pass(model)
    # The exporter does not keep the layers' names, so they are found by their weights.
    names = {_identify_weight(x.detach().numpy()): name for name, x in model.named_parameters() if x.ndim == 2}
    count, length = request.samples.shape
    settings = {"dataset": list(request.samples.split(1)), "nsamples": count, "seqlen": length, **_AUTO_ROUND_LIGHT}
    with measure_cost() as cost:
        tuner = AutoRound(model, tokenizer, scheme="W4A16", group_size=BLOCK_SIZE, **settings)
        model, _ = tuner.quantize()
    file = _load_with_matmuls(request.source_path)
    for node in [node for node in file.nodes() if node.op_type == "MatMul"]:
        if (weight := file.get_initializer(node.input[1])) is not None:
            name = names[_identify_weight(onnx.numpy_helper.to_array(weight))]
            _replace_matmul(file, node, model.get_submodule(name.removesuffix(".weight")))
    file.clean_initializers()
    file.set_opset_import("com.microsoft", 1)
    file.topological_sort()
    onnx.save(file.model, request.path)
    return report | asdict(cost)


def _identify_weight(weight: np.ndarray) -> int:
    """Return a checksum that transposing `weight` does not change."""
    return int(weight.view(np.uint32).sum(dtype=np.uint64))


def _replace_matmul(file: ONNXModel, node: onnx.NodeProto, layer: nn.Module) -> None:
    """Replace `node` with a MatMulNBits that has the symmetric weights of auto-round's `layer`."""
    weight = layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T  # GPT-2's Conv1D
    blocks, scales = weight.reshape(-1, BLOCK_SIZE), layer.scale.reshape(-1, 1).float()
    integers = (blocks / scales).round()
    torch.testing.assert_close(integers.clamp(-8, 7) * scales, blocks)
    shape, unsigned = weight.T.shape, (integers + 8).to(torch.uint8).numpy()
    arguments = (WEIGHT_BITS, BLOCK_SIZE, shape[0] // BLOCK_SIZE, unsigned, scales.numpy(), None, _INT8_ACCURACY_LEVEL)
    replacement, initializers = make_matmul_weight_only_node(node, shape, *arguments)
    file.initializer_extend(initializers)
    file.remove_node(node)
    file.add_node(replacement)


def main(model_name: str, file_name: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    limit_runtime_threads()
    file, samples = LANGUAGE_FILES[file_name], safetensors.torch.load_file("calibration.safetensors")["samples"]
    request = Request(model_name, samples, Path(f"{file.source}.onnx"), Path(f"{file_name}.onnx"))
    Path("report.json").write_text(json.dumps(globals()[file.function](request, **file.settings)))


if __name__ == "__main__":
    main(*sys.argv[1:])
