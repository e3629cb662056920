import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer import DataError, ExportError, FormatError, OptionError, Options
from quantizer.vitis import torch_quantizer
from quantizer.vitis.config import read_config
from tests.nets import Net
from tests.processes import ROOT
from tests.targets.dpu.common import REFERENCE_DIRECTORY, load_reference_data, load_reference_model
from tests.targets.dpu.test_vitis_files import ANY_JSON

EXAMPLE = Path(__file__).parents[3] / "examples" / "vitis_script.py"
FULL_CONFIG = {
    "convert_relu6_to_relu": False,
    "include_cle": False,
    "include_bias_corr": True,
    "target_device": "DPU",
    "quantizable_data_type": ["input", "weights", "bias", "activation"],
    "overall_quantize_config": {"bit_width": 8, "method": "diffs", "round_mode": "std_round", "narrow_range": False},
    "tensor_quantize_config": {"activation": {"round_mode": "half_up"}},
    "layer_quantize_config": [
        {
            "layer_type": None,
            "layer_name": "Reference::Reference/Sequential[down]/Conv2d[0]/ret.3",
            "tensor_quantize_config": {"weights": {"bit_width": 4}},
        },
        {"layer_type": "torch.nn.Conv2d", "tensor_quantize_config": {"weights": {"bit_width": 6}}},
    ],
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate_model(model, x):
    model = model.eval().to("cpu")
    return torch.cat([model(batch) for batch in x.split(4)])


def create_quantizer(mode, model=None, **keywords):
    return torch_quantizer(
        mode, model or load_reference_model(), (load_reference_data("input"),), device="cpu", **keywords
    )


def write_config(content, encoding="utf-8"):
    Path("config.json").write_text(json.dumps(content, indent=2), encoding=encoding, newline="\r\n")
    return Path("config.json")


@pytest.mark.parametrize("finetune", [False, True])
def test_test_mode_equals_calib_mode(finetune):
    model, data, x = load_reference_model(), load_reference_data("calibration"), load_reference_data("input")
    calib = create_quantizer("calib", model)
    quant_model = calib.quant_model
    if finetune:
        calib.fast_finetune(evaluate_model, (quant_model, data))
    evaluate_model(quant_model.train(), data[:6])
    calib.export_quant_config()
    expected = quant_model(x)
    assert 0 < (quant_model(data) - model(data)).norm() < 0.08 * model(data).norm()
    assert (calib.quantized.report.finetune, calib.quantized.report.samples) == (
        ("fast", len(data)) if finetune else (None, 6)
    )
    test = create_quantizer("test")
    assert torch.equal(evaluate_model(test.quant_model, x), expected)
    test.load_ft_param()
    assert torch.equal(test.quant_model(x), expected)
    shutil.rmtree("quantize_result/Reference_int")  # only the files that Vitis AI reads remain
    assert torch.equal(
        create_quantizer("test", quant_config_file="quantize_result/quant_config.json").quant_model(x), expected
    )


def test_edited_fix_position_is_applied():
    calib = create_quantizer("calib")
    calib.quantize(evaluate_model, (calib.quant_model, load_reference_data("calibration")))
    path = Path("quantize_result/quant_info.json")
    content = json.loads(path.read_text())
    content["output"]["Reference::nndct_dense_17"] = [[8, 1]]
    path.write_text(json.dumps(content))
    output = create_quantizer("test").quant_model(load_reference_data("input"))
    assert output.any()
    assert (output * 2).frac().eq(0).all()


def test_test_mode_reads_vitis_directory_and_state_dict_file():
    torch.save(load_reference_model().state_dict(), "weights.pth")
    test = create_quantizer(
        "test", type(load_reference_model())(), output_dir=REFERENCE_DIRECTORY, state_dict_file="weights.pth"
    )
    assert torch.equal(
        test.test(evaluate_model, (test.quant_model, load_reference_data("input"))), load_reference_data("output")
    )
    with pytest.raises(FormatError, match="equalized and did not save"):
        create_quantizer(
            "test", output_dir=REFERENCE_DIRECTORY, quant_config_file=write_config({"target_device": "DPU"})
        )
    with pytest.raises(FormatError, match="Run calib mode"):
        create_quantizer("test")


def test_input_kwargs_supply_the_example():
    x = load_reference_data("input")
    test = torch_quantizer(
        "test", load_reference_model(), input_kwargs={"x": x}, output_dir=REFERENCE_DIRECTORY, device="cpu"
    )
    assert torch.equal(test.quant_model(x), load_reference_data("output"))


def test_test_mode_loads_model_without_vitis_files():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)).eval(), torch.randn(8, 4)
    Path("quantize_result").mkdir()
    shutil.copy(REFERENCE_DIRECTORY / "quant_info.json", "quantize_result")
    calib = torch_quantizer("calib", net, x, device="cpu")
    calib.quant_model(x)
    with pytest.warns(UserWarning, match="LayerNorm"):
        calib.export_quant_config()
    assert torch.equal(torch_quantizer("test", net, x, device="cpu").quant_model(x), calib.quant_model(x))


def test_exports():
    net = Net(
        lambda n, x: n.head(n.pool(n.conv(x).relu()).view(x.size(0), -1)),
        conv=nn.Conv2d(3, 4, 3),
        pool=nn.AdaptiveAvgPool2d(1),
        head=nn.Linear(4, 3),
    )
    x = torch.randn(5, 3, 7, 7)
    calib = torch_quantizer("calib", net, x[:1], device="cpu")
    calib.quant_model(x)
    calib.deploy(evaluate_model, (calib.quant_model, x), "pt2")
    program = torch.export.load("quantize_result/Net_int.pt2").module()
    for batch in (x, x[:1]):
        assert torch.equal(program(batch), calib.quant_model(batch))
    assert str(ROOT).encode() not in Path("quantize_result/Net_int.pt2").read_bytes()
    with pytest.raises(ExportError, match="export_program"):
        calib.export_torch_script()
    for keywords in ({"opset_version": 11}, {"native_onnx": False}, {"dump_layers": True}, {"opt_graph": True}):
        with pytest.raises(OptionError, match=next(iter(keywords))):
            calib.export_onnx_model(**keywords)
    with pytest.raises(OptionError, match="after calibration has ended"):
        calib.fast_finetune(evaluate_model, (calib.quant_model, x))
    runtime = pytest.importorskip("onnxruntime")
    calib.export_onnx_model("onnx", check_model=True)
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (output,) = runtime.InferenceSession("onnx/Net_int.onnx", options).run(None, {"x": x.numpy()})
    assert torch.equal(torch.tensor(output), calib.quant_model(x))


def test_running_the_float_model_raises_data_error():
    model = load_reference_model()
    with pytest.raises(DataError, match="not the float model"):
        create_quantizer("calib", model).fast_finetune(evaluate_model, (model, load_reference_data("input")))


@pytest.mark.parametrize(
    "keywords",
    [{"bitwidth": 4}, {"mix_bit": True}, {"app_deploy": "ASR"}, {"qat_proc": True}, {"finetun": 1}],
)
def test_unsupported_arguments_are_rejected(keywords):
    with pytest.raises(OptionError, match=f"(?i){next(iter(keywords))}"):
        create_quantizer("calib", **keywords)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_is_converted_to_options(encoding):
    overrides = {"Conv2d": {"weight_bits": 6}, "down.0": {"weight_bits": 4}}
    options = read_config(write_config(FULL_CONFIG, encoding)).options
    assert options == {"equalize": False, "overrides": overrides, "weight_bits": 8}


def test_config_layer_name_overrides_layer_type():
    calib = create_quantizer("calib", quant_config_file=write_config(FULL_CONFIG))
    calib.quant_model(load_reference_data("input"))
    weight_bits = {layer.name: layer.weight_bits for layer in calib.quantized.report.layers}
    assert (weight_bits["project"], weight_bits["down.0"], weight_bits["head"]) == (6, 4, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_device": "CPU"}, 'target="onnxruntime"'),
        ({"include_cl": True}, "Did you mean 'include_cle'"),
        ({"include_cle": "false"}, 'must be true or false, not "false"'),
        ({"convert_relu6_to_relu": True}, "replace the modules"),
        ({"overall_quantize_config": {"per_channel": True}}, "per_channel in overall_quantize_config must be false"),
        ({"tensor_quantize_config": {"activation": {"round_mode": "half_even"}}}, '"half_up"'),
        ({"layer_quantize_config": [{}]}, "layer_type or a layer_name"),
    ],
)
def test_unsupported_config_is_rejected(change, message):
    with pytest.raises(OptionError, match=rf"config\.json: .*{message}"):
        create_quantizer("calib", quant_config_file=write_config(FULL_CONFIG | change))


def list_entries(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from list_entries(value[key])


@settings(max_examples=150)
@given(st.integers(0, len(list(list_entries(FULL_CONFIG))) - 1), ANY_JSON)
def test_any_config_is_valid_or_rejected(index, value):
    content = json.loads(json.dumps(FULL_CONFIG))
    container, key = list(list_entries(content))[index]
    container[key] = value
    try:
        options = read_config(write_config(content)).options
    except OptionError as error:
        assert "config.json" in str(error)
    else:
        assert Options(**options).weight_bits == 8


def test_example_script(monkeypatch, capsys):
    pytest.importorskip("onnx")
    for arguments in (["calib"], ["test", "--deploy"]):
        monkeypatch.setattr("sys.argv", ["script", *arguments, "--fast_finetune"])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    calib, test = capsys.readouterr().out.splitlines()
    assert calib == test
    assert float(test.split()[-1]) > 0.9
    assert Path("quantize_result/Sequential_int.onnx").is_file()
