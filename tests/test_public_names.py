"""The names that the user docs show. Removing or renaming one needs an upgrade step in CHANGELOG.md."""

import dataclasses
import inspect
import pkgutil

import pytest

from tests.helpers import quantize_smooth
from tests.nets import make_small_cnn

MEMBERS = {
    "quantizer": "quantize load graph Options QuantizedModel Verification FloatWeightsWarning QuantizationError "
    "OptionError DataError CaptureError BudgetError FormatError ExportError MissingExtraError",
    "quantizer:Options": "target weight_bits activation_bits finetune placement overrides max_size max_error ranges "
    "equalize convert_silu_to_hswish inputs memory_budget spill_folder checkpoint max_samples distributed device seed "
    "progress",
    "quantizer:QuantizedModel": "save export export_onnx deployed verify",
    "quantizer:Verification": "ok problems difference tolerance unequal_values error simulated_error top1_agreement "
    "integer_layers float_layers latency float_latency file_size facts device cpu_operations partitions cycles",
    "quantizer.graph": "build Network",
    "quantizer.graph.ops": "CONV SIGMOID CONCAT",
    "quantizer.graph.patterns": "find_chains",
    "quantizer.reference": "run",
    "quantizer.vitis": "torch_quantizer dump_xmodel Inspector read_files write_files run_xmodel",
    "quantizer.vitis:Inspector": "inspect",
    "quantizer.vitis:torch_quantizer": "quantized fast_finetune load_ft_param export_quant_config export_onnx_model "
    "export_xmodel export_program quantize test deploy",
    "quantizer.core.registry": "register_target",
    "quantizer.core.spec": "TensorSpec Free Fixed Shared Derived",
    "quantizer.core.spec:TensorSpec": "bits signed symmetric per_channel power_of_two rounding grid largest_code",
    "quantizer.core.spec:Fixed": "low high",
    "quantizer.core.spec:Shared": "leader",
    "quantizer.core.target": "Target Sharing",
    "quantizer.core.target:Sharing": "FROM_INPUT FROM_OUTPUT",
    "quantizer.core.target:Target": "weights rules integer_only formats costs",
}
PARAMETERS = {
    "quantizer:quantize": "model calib_loader",
    "quantizer:load": "path model allow_ops",
    "quantizer:QuantizedModel.save": "path",
    "quantizer:QuantizedModel.export": "path in_parts",
    "quantizer:QuantizedModel.export_onnx": "path in_parts",
    "quantizer:QuantizedModel.deployed": "path",
    "quantizer:QuantizedModel.verify": "data model",
    "quantizer.graph:build": "model example",
    "quantizer.reference:run": "folder dump",
    "quantizer.vitis:run_xmodel": "path",
    "quantizer.vitis:write_files": "folder model like",
    "quantizer.vitis:torch_quantizer.fast_finetune": "run_fn run_args",
}


def list_missing(names, value):
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return [name for name in names.split() if name not in fields and not hasattr(value, name)]


@pytest.mark.parametrize("path", MEMBERS)
def test_documented_members_exist(path):
    assert list_missing(MEMBERS[path], pkgutil.resolve_name(path)) == []


@pytest.mark.parametrize("path", PARAMETERS)
def test_documented_parameters_exist(path):
    assert set(PARAMETERS[path].split()) <= set(inspect.signature(pkgutil.resolve_name(path)).parameters)


def test_documented_report_fields_exist():
    quantized = quantize_smooth(make_small_cnn(), weight_bits=4, overrides={"0": {"skip": True}})
    report = quantized.report
    report_fields = (
        "error uncertainty parts_error whole_error measure size float_size quantized_share seconds peak_memory "
        "placement decisions verdict outputs save"
    )
    layer_fields = (
        "name weight_bits input_bits input weight_error inherited_error error_before error_after finetuned impact"
    )
    assert list(quantized.parts) == [""]
    assert list_missing(report_fields, report) == []
    assert list_missing(layer_fields, report.layers[0]) == []
    assert list_missing("name error clipped range impact", report.activations[0]) == []
    assert list_missing("name op reason", report.floats[0]) == []
    assert list_missing("name error held_out layers activations floats", report.parts[0]) == []
    assert list_missing("overrides share change", report.suggestions[0]) == []
