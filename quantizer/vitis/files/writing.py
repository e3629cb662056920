"""Write a quantized model as the files that Vitis AI's test mode reads."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from quantizer.core.node_annotation import NodeRole
from quantizer.core.qparams import Grid, to_fix_position
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.errors import ExportError
from quantizer.graph.nodes import get_name
from quantizer.graph.ops import BATCH_NORM, CONCAT, HARDSWISH, SOFTMAXES, Kind, get_kind, get_label, get_op
from quantizer.graph.patterns import get_consumers, get_operands
from quantizer.model import QuantizedModel, get_weight_shapes
from quantizer.util.files import format_json, replace_atomically
from quantizer.vitis.files.formats import BIAS_CORRECTIONS, PARAMETERS, QUANT_INFO, PathLike, read_quant_info
from quantizer.vitis.files.naming import Naming, get_parameter_nodes, get_parameter_path

CONFIG = "quant_config.json"
VITIS_FILES = (QUANT_INFO, PARAMETERS, BIAS_CORRECTIONS, CONFIG)
# With equalization on, Vitis AI would turn every ReLU6 into a ReLU.
_BASE_CONFIG = {"target_device": "DPU", "include_cle": False, "include_bias_corr": False}
_PROBABILITY_POSITION = 7


def write_files(
    quantized: QuantizedModel, folder: PathLike, model: nn.Module, *, like: PathLike | None = None
) -> list[Path]:
    """Write quant_info.json, param.pth, bias_corr.pth and quant_config.json for a model with target="dpu".

    `model` is the float model. `like` is a quant_info.json that Vitis AI wrote for it, to take node numbers from.
    """
    contents = build_file_contents(quantized, model, None if like is None else Path(like))
    with ExitStack() as temporary_files:  # no file is replaced until all are written
        for name, content in contents.items():
            with temporary_files.enter_context(replace_atomically(Path(folder) / name)).open("wb") as file:
                if name.endswith(".json"):
                    file.write(format_json(content).encode() + b"\n")
                else:
                    torch.save(content, file)
    return [Path(folder) / name for name in contents]


def build_file_contents(quantized: QuantizedModel, model: nn.Module, like: Path | None = None) -> dict[str, Any]:
    """Return the content of each file, by file name."""
    network = _get_dpu_network(quantized)
    naming = Naming(network, model)
    if get_weight_shapes(model) != {name: list(shape) for name, shape in quantized.architecture.items()}:
        raise ExportError(f"This {naming.model_name} is not the model that was quantized: its weight shapes differ.")
    reference = like and read_quant_info(like)
    if reference:
        keys, size_keys = naming.match_keys(reference.outputs), reference.size_keys
    else:
        keys = list(map(naming.get_key, naming.keyed_nodes))
        size_keys = [f"{naming.model_name}::{key}" for key in naming.numbering.list_size_keys()]
    output_positions = [_get_output_position(network, node) for node in naming.keyed_nodes]
    entries = zip([*keys, *size_keys], [*output_positions, *[None] * len(size_keys)], strict=True)
    outputs = {key: [[8, position]] for key, position in entries}
    positions: dict[str, Any] = {}
    state: dict[str, Tensor] = {}
    corrections: dict[str, list[float] | None] = {}
    for node in naming.parameterized:
        values = {}
        for role, value, scale in _dequantize_parameters(network, node):
            values[role] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            positions[naming.get_parameter_key(node, role)] = [[8, to_fix_position(scale)]]
        if get_op(node) is BATCH_NORM:  # Vitis AI keeps the module, so it gets identity statistics
            values["running_mean"] = torch.zeros_like(values["bias"])
            values["running_var"] = torch.ones_like(values["bias"])
            values["num_batches_tracked"] = torch.tensor(0)
        elif get_kind(node) is Kind.WEIGHTED:  # our biases are corrected already
            corrections[naming.get_key(node)] = [0.0] * len(values["bias"]) if "bias" in values else None
        state |= {f"module_{naming.numbering.get_number(node)}.{role}": value for role, value in values.items()}
    for node in naming.float_convs:
        for role, x in get_parameter_nodes(node).items():
            key = get_parameter_path(node, role).replace(".", "_")
            state[key] = network.get_constant(x).detach().cpu().contiguous()
    converts_silu = any(get_op(x) is HARDSWISH and call.name == "silu" for x, call in naming.numbering.calls.items())
    config = _BASE_CONFIG | ({"convert_silu_to_hswish": True} if converts_silu else {})
    # Even without finetuning, our weights are not the float model's, and only this flag lets them be loaded.
    flags = {"fast_finetuned": True, "bias_corrected": True, "version": "3.5.0+quantizer"}
    quant_info = {"param": positions, "output": outputs, "input": {}, **flags}
    return {QUANT_INFO: quant_info, PARAMETERS: state, BIAS_CORRECTIONS: corrections, CONFIG: config}


def _get_dpu_network(quantized: QuantizedModel) -> QuantizedNetwork:
    if quantized.report.target != "dpu":
        raise ExportError(f'Vitis AI\'s files need target="dpu", but this model is for {quantized.report.target}.')
    if "" not in quantized.parts:
        raise ExportError("Vitis AI's files need one graph, but this model was quantized in parts. See the report.")
    for node in quantized.parts[""].nodes:
        if quantized.parts[""].get_annotation(node).role is NodeRole.RESTORE:
            raise ExportError(
                f"{get_name(node)} restores a layer's offset in float, which Vitis AI's files cannot hold. "
                "Quantize with vitis.torch_quantizer, which rounds the layer's output as it is."
            )
    return quantized.parts[""]


def _get_output_position(network: QuantizedNetwork, node: Node) -> int:
    branches = [x for x in get_consumers(node) if network.get_annotation(x).role is NodeRole.BRANCH]
    qparams = next(filter(None, map(network.find_qparams, [node, *branches])), None)
    if qparams is None and get_op(node) is CONCAT and network.find_quantized_output(node):
        qparams = network.find_qparams(get_operands(node)[0])  # the inputs have the following activation's parameters
    if qparams is None and get_op(node) in SOFTMAXES:  # in a directory from release 0.1.0
        return _PROBABILITY_POSITION
    return to_fix_position(_require_int8(qparams, node).scale)


def _dequantize_parameters(network: QuantizedNetwork, node: Node) -> Iterator[tuple[str, Tensor, float]]:
    """Yield the role, the dequantized values and the scale of each parameter of `node`."""
    if layer := network.layers.get(get_name(node)):
        yield "weight", layer.weight.dequantize(), layer.weight.scale.item()
        if layer.bias is not None and layer.bias_scale is not None:
            yield "bias", layer.bias * layer.bias_scale, layer.bias_scale.item()
        return
    for role, constant in get_parameter_nodes(node).items():
        qparams = _require_int8(network.find_qparams(constant), node)
        yield role, qparams.fake_quantize(network.get_constant(constant)).flatten(), qparams.scale


def _require_int8(qparams: Grid | None, node: Node) -> Grid:
    if qparams is None or qparams.bits != 8:
        state = f"has {qparams.bits} bits here" if qparams else "stays float here, for the reason in the report"
        raise ExportError(f"Vitis AI gives 8 bits to {get_name(node)} ({get_label(node)}), which {state}.")
    return qparams
