"""Rebuild a quantized model from the files that Vitis AI, or `write_files`, wrote."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.prepare import create_quantized_network
from quantizer.core.decisions import format_decisions
from quantizer.core.dpu_arithmetic import same_convolution, use_hardware_arithmetic
from quantizer.core.qparams import Grid, make_fix_qparams
from quantizer.core.qtensor import QuantizedTensor
from quantizer.core.quantized_network import IntegerLayer, QuantizedNetwork, get_weight_axis
from quantizer.errors import FormatError
from quantizer.graph.capture.builder import build
from quantizer.graph.nodes import get_name
from quantizer.graph.ops import SILU, Kind, count_macs, get_kind, get_op
from quantizer.model import QuantizedModel, count_weight_bytes, get_weight_shapes
from quantizer.report.records import PartReport
from quantizer.report.report import Report
from quantizer.resources.isolation import isolate_torch_state
from quantizer.serialization.manifest import compute_saved_size, normalize_layouts
from quantizer.targets.dpu import TARGET
from quantizer.vitis.files import formats
from quantizer.vitis.files.formats import QUANT_INFO, PathLike, QuantInfo, read_dict
from quantizer.vitis.files.naming import Naming, get_parameter_nodes, get_parameter_path

_NUMBER = re.compile(r"_([0-9]{1,9})(?:\.\w+)?$")  # in "module_3.weight" and in "ResNet::nndct_conv2d_3"
Parameters = dict[str, Tensor]  # the "weight" and the "bias" of one node


def read_files(
    folder: PathLike,
    model: nn.Module,
    example: Any,
    *,
    bias_correction: bool = True,
    convert_silu_to_hswish: bool = False,
) -> QuantizedModel:
    """Return the model that Vitis AI's test mode computes from `folder` without equalization, at its fix positions.

    `example` is an input of the float `model`: a tensor, a tuple of arguments, or a dict of keywords.
    """
    directory = Path(folder)
    quant_info = formats.read_quant_info(directory / QUANT_INFO)
    with isolate_torch_state(seed=0):
        original = build(model, example)
        network = create_quantized_network(Annotation(original, TARGET, layers=dict.fromkeys(original.layer_nodes, 8)))
        for node in network.nodes if convert_silu_to_hswish else ():
            node.target = torch.ops.aten.hardswish.default if get_op(node) is SILU else node.target
        naming = Naming(network, model)
        keys = dict(zip(naming.keyed_nodes, naming.match_keys(quant_info.outputs), strict=True))
        for tensor, owner in naming.key_owners.items():
            network.qparams[get_name(tensor)] = make_fix_qparams(quant_info.outputs[keys[owner]])
        parameters = {
            node: {role: network.get_constant(x).cpu() for role, x in get_parameter_nodes(node).items()}
            for node in naming.parameterized
        }
        if quant_info.fast_finetuned:
            _load_parameters(directory / formats.PARAMETERS, parameters, network, naming.float_convs)
        if quant_info.bias_corrected and bias_correction:
            _correct_biases(directory / formats.BIAS_CORRECTIONS, parameters)
        for node, tensors in parameters.items():
            qparams = {role: _get_parameter_qparams(quant_info, naming, node, role) for role in tensors}
            _set_parameters(network, node, tensors, qparams)
        unsupported = {get_name(node) for node in naming.nodes if not naming.is_supported(node)}
        decisions = [f"The positions were read from {QUANT_INFO}, so no errors were measured."]
        decisions += format_decisions(use_hardware_arithmetic(network, unsupported))
        for node in naming.float_convs:
            node.target = same_convolution
        network.remove_dead_nodes()
        normalize_layouts(network)
    mac_count, size = count_macs(network.nodes), compute_saved_size([network], {})
    part = PartReport("", math.nan, 0, mac_count, mac_count, [], [], [])
    report = Report("dpu", None, 0, size, count_weight_bytes(model), [part], decisions=decisions)
    return QuantizedModel({"": network}, None, report, get_weight_shapes(model))


def _load_parameters(
    path: Path, parameters: Mapping[Node, Parameters], network: QuantizedNetwork, float_convs: Sequence[Node]
) -> None:
    """Update `parameters` from the file at `path`, and the constants of `float_convs` in `network`."""
    state = read_dict(path)
    weight_keys = _sort_layer_keys(path, [key for key in state if key.endswith(".weight")], len(parameters))
    for (node, tensors), weight_key in zip(parameters.items(), weight_keys, strict=True):
        for role, current in tensors.items():
            key = weight_key.removesuffix("weight") + role
            tensors[role] = _check_tensor(path, key, state.get(key), current, node)
    for node in float_convs:
        for role, constant in get_parameter_nodes(node).items():
            key, current = get_parameter_path(node, role).replace(".", "_"), network.get_constant(constant)
            network.set_constant(constant, _check_tensor(path, key, state.get(key), current, node).to(current.device))


def _correct_biases(path: Path, parameters: Mapping[Node, Parameters]) -> None:
    corrections = {key: entry for key, entry in read_dict(path).items() if entry is not None}
    layers = [node for node, tensors in parameters.items() if get_kind(node) is Kind.WEIGHTED and "bias" in tensors]
    for node, key in zip(layers, _sort_layer_keys(path, list(corrections), len(layers)), strict=True):
        entry, bias = corrections[key], parameters[node]["bias"]
        if isinstance(entry, list) and all(isinstance(item, float) for item in entry):
            entry = torch.tensor(entry)
        parameters[node]["bias"] = bias - _check_tensor(path, key, entry, bias, node)


def _sort_layer_keys(path: Path, keys: Sequence[str], layer_count: int) -> list[str]:
    numbers = {key: int(match[1]) for key in keys if (match := _NUMBER.search(key))}
    if len(numbers) != layer_count:
        raise FormatError(f"{path} is for another model: it has {len(numbers)} numbered layers, not {layer_count}.")
    return sorted(numbers, key=numbers.__getitem__)


def _check_tensor(path: Path, key: str, value: Any, current: Tensor, node: Node) -> Tensor:
    """Validate `value` as a replacement for `current`, and return it in float32 with that shape."""
    shapes = (current.shape, current.shape[:1]) if current.numel() == len(current) else (current.shape,)
    if not isinstance(value, Tensor) or value.shape not in shapes or value.layout is not torch.strided:
        raise FormatError(f"{path} is for another model: {key!r:.80} does not match {get_name(node)}.")
    if not value.is_floating_point() or not value.isfinite().all():
        raise FormatError(f"In {path}, {key!r:.80} does not hold finite floats.")
    return value.float().reshape(current.shape)


def _get_parameter_qparams(quant_info: QuantInfo, naming: Naming, node: Node, role: str) -> Grid:
    """Look up a parameter's fix position. Copies of a shared weight have its key plus a suffix that rises per call."""
    key, positions = f"{naming.model_name}::{get_parameter_path(node, role)}", quant_info.parameters
    if key not in positions:
        raise FormatError(f"{QUANT_INFO} is for another model: it has no position for {key}.")
    pattern, calls = re.compile(rf"{re.escape(key)}\.(-?\d+)"), naming.list_calls(node)
    suffixes = sorted(int(match[1]) for other in positions if (match := pattern.fullmatch(other)))
    keys = [key] * (len(calls) - len(suffixes)) + [f"{key}.{suffix}" for suffix in suffixes]
    return make_fix_qparams(positions[keys[calls.index(node)]], rounding=TARGET.weights.rounding)


def _set_parameters(network: QuantizedNetwork, node: Node, tensors: Parameters, qparams: Mapping[str, Grid]) -> None:
    if get_kind(node) is Kind.WEIGHTED:
        int_data = {role: qparams[role].quantize_centered(x).to(torch.int8).contiguous() for role, x in tensors.items()}
        scales = {role: torch.tensor([qparams[role].scale]) for role in tensors}
        weight = QuantizedTensor(int_data["weight"], scales["weight"], 8, get_weight_axis(node))
        network.set_layer(node, IntegerLayer(weight, int_data.get("bias"), scales.get("bias")))
        return
    for index, (role, original) in enumerate(get_parameter_nodes(node).items(), 1):
        tensor = tensors[role].to(network.get_constant(original).device)
        node.update_arg(index, constant := network.add_constant(tensor, f"{get_name(node)}.operand{index}", node))
        network.qparams[get_name(constant)] = qparams[role]
