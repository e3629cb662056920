"""Convert Vitis AI's JSON configuration to keywords of `quantize`."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantizer.errors import OptionError
from quantizer.options import WEIGHT_BITS, check_known_key
from quantizer.vitis.files.formats import read_json

_ROLES = ("input", "weights", "bias", "activation")
_BOOLEANS = (True, False)
_DPU_ONLY = 'The DPU allows nothing else; quantize(..., target="onnxruntime") has float scales.'
_OTHER_TARGETS = 'For a CPU or GPU, call quantize(..., target="onnxruntime", "openvino" or "tensorrt").'
# For each key, the supported values and the remedy for any other.
Rules = Mapping[str, tuple[tuple[Any, ...], str]]
_TOP_LEVEL: Rules = {
    "target_device": (("DPU",), _OTHER_TARGETS),
    "convert_relu6_to_relu": ((False,), "ReLU6 runs on the DPU. To change it, replace the modules in the float model."),
    "onnx_opset_version": ((-1, *range(13, 22)), "Omit it to get the lowest sufficient opset."),
    **dict.fromkeys(("include_cle", "include_bias_corr", "convert_silu_to_hswish"), (_BOOLEANS, "")),
    # Inputs of concats and pools are always aligned, and the other two have no effect in Vitis AI either.
    **dict.fromkeys(("change_concat_input_fix", "change_pool_input_fix"), (_BOOLEANS, "")),
    **dict.fromkeys(("keep_first_last_layer_accuracy", "keep_add_layer_accuracy"), (_BOOLEANS, "")),
}
_SETTINGS: Rules = {
    "datatype": (("int",), _DPU_ONLY),
    "bit_width": ((8,), "Only weights can have fewer bits: set them under tensor_quantize_config."),
    "method": (("diffs", "maxmin"), "For another way to choose ranges, pass ranges= to torch_quantizer."),
    "round_mode": (("std_round", "half_up"), _DPU_ONLY),
    "scale_type": (("poweroftwo", "power_of_two"), _DPU_ONLY),
    "calib_statistic_method": (("modal",), "Remove it: statistics are pooled over all batches."),
    **dict.fromkeys(("symmetry", "signed"), ((True,), _DPU_ONLY)),
    **dict.fromkeys(("per_channel", "narrow_range"), ((False,), _DPU_ONLY)),
}
_BY_ROLE: Mapping[str, Rules] = {
    "weights": {"round_mode": (("std_round",), _DPU_ONLY), "bit_width": (WEIGHT_BITS, "")},
    "bias": {"round_mode": (("std_round",), _DPU_ONLY)},
    "activation": {"round_mode": (("half_up",), _DPU_ONLY)},
    "input": {},
}
_BLOCKS = ("quantizable_data_type", "overall_quantize_config", "tensor_quantize_config")


@dataclass(frozen=True)
class Config:
    options: dict[str, Any] = field(default_factory=dict)
    bias_correction: bool = True
    opset: int = -1  # the lowest sufficient one


def read_config(path: Path) -> Config:
    content = read_json(path)
    try:
        top = _check_block(content, _TOP_LEVEL, "the file", (*_BLOCKS, "layer_quantize_config"))
        if "target_device" not in top:
            raise OptionError('The file lacks "target_device": "DPU".')
        layers = top.get("layer_quantize_config", [])
        if not isinstance(layers, list):
            raise OptionError("layer_quantize_config must be a list.")
        options = {"equalize": top.get("include_cle", True), "overrides": _parse_overrides(layers)}
        options |= _parse_bit_widths(top)
        options |= {key: top[key] for key in top.keys() & {"convert_silu_to_hswish"}}
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from error
    return Config(options, top.get("include_bias_corr", True), top.get("onnx_opset_version", -1))


def _check_block(block: Any, rules: Rules, location: str, other_keys: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(block, dict):
        raise OptionError(f"{location} must hold a JSON object, not {json.dumps(block):.60}.")
    for key, value in block.items():
        check_known_key(key, [*rules, *other_keys], f"key in {location}:")
        allowed, remedy = rules.get(key, ((value,), ""))
        if key in rules and not any(type(value) is type(choice) and value == choice for choice in allowed):
            choices = " or ".join(map(json.dumps, allowed))
            raise OptionError(f"{key} in {location} must be {choices}, not {json.dumps(value):.60}. {remedy}".strip())
    return block


def _parse_bit_widths(block: Mapping[str, Any]) -> dict[str, int]:
    """Validate the settings of the file or of one layer. Return `weight_bits`, the only one with an effect."""
    roles = block.get("quantizable_data_type", [])
    if not isinstance(roles, list) or any(role not in _ROLES for role in roles):
        raise OptionError(f"quantizable_data_type must be a list of {', '.join(_ROLES)}.")
    overall = block.get("overall_quantize_config", {})
    _check_block(overall, _SETTINGS, "overall_quantize_config", ["percentage"])
    tensors = _check_block(block.get("tensor_quantize_config", {}), {}, "tensor_quantize_config", _ROLES)
    for role, settings in tensors.items():
        _check_block(settings, {**_SETTINGS, **_BY_ROLE[role]}, f"tensor_quantize_config.{role}", ["percentage"])
    bits = (overall | tensors.get("weights", {})).get("bit_width")
    return {"weight_bits": bits} if bits else {}


def _parse_overrides(layers: list[Any]) -> dict[str, dict[str, int]]:
    by_type, by_name = {}, {}
    for layer in layers:
        _check_block(layer, {}, "layer_quantize_config", (*_BLOCKS, "layer_type", "layer_name"))
        match layer:
            case {"layer_name": str(scope)}:  # "ResNet::ResNet/Sequential[layer1]/BasicBlock[0]/Conv2d[conv1]/ret.3"
                by_name[".".join(re.findall(r"\[([^][]*)]", scope)) or scope] = _parse_bit_widths(layer)
            case {"layer_type": str(layer_type)}:
                by_type[layer_type.rpartition(".")[2]] = _parse_bit_widths(layer)
            case _:
                raise OptionError("Each item of layer_quantize_config needs a layer_type or a layer_name.")
    return {pattern: options for pattern, options in (by_type | by_name).items() if options}
