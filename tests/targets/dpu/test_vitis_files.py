import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from quantizer import ExportError, FormatError, load, vitis
from quantizer.vitis.files.formats import read_quant_info
from tests.nets import Net, fit_batch_norms
from tests.targets.dpu.common import REFERENCE_DIRECTORY, load_reference_data, load_reference_model, quantize_for_dpu


def read_json(directory, name="quant_info.json"):
    return json.loads((directory / name).read_text())


def list_keys(content):
    return {table: list(content[table]) for table in ("param", "output", "input")}


def test_vitis_fix_positions_reproduce_its_output():
    x = load_reference_data("input")
    quantized = vitis.read_files(REFERENCE_DIRECTORY, load_reference_model(), x)
    assert torch.equal(quantized(x), load_reference_data("output"))
    assert "no errors were measured" in str(quantized.report)


def test_fix_positions_round_trip(tmp_path):
    model = load_reference_model()
    vitis.write_files(vitis.read_files(REFERENCE_DIRECTORY, model, load_reference_data("input")), tmp_path, model)
    for table in ("param", "output", "input"):
        assert read_json(tmp_path)[table] == read_json(REFERENCE_DIRECTORY)[table]


def test_files_match_vitis_layout(small, tmp_path):
    model, quantized = small
    vitis.write_files(quantized, tmp_path, model)
    content = read_json(tmp_path)
    assert list_keys(content) == list_keys(read_json(REFERENCE_DIRECTORY))
    assert content["fast_finetuned"] is True
    state = torch.load(tmp_path / "param.pth", weights_only=True)
    layers = {1: "stem.0", 4: "depthwise.0", 6: "project", 8: "left.0", 10: "right.0", 13: "down.0", 17: "head"}
    assert list(state) == [f"module_{number}.{role}" for number in layers for role in ("weight", "bias")]
    for number, path in layers.items():
        assert state[f"module_{number}.weight"].shape == model.get_submodule(path).weight.shape
        for role in ("weight", "bias"):
            int_data = state[f"module_{number}.{role}"] * 2 ** content["param"][f"Reference::{path}.{role}"][0][1]
            assert int_data.dtype is torch.float32
            assert torch.equal(int_data, int_data.round().clamp(-128, 127))
    corrections = torch.load(tmp_path / "bias_corr.pth", weights_only=True)
    assert corrections["Reference::nndct_depthwise_conv2d_4"] == [0.0] * 8
    assert len(corrections) == len(layers)


def test_loaded_model_round_trips_through_files(deep, tmp_path):
    model, quantized = deep
    quantized.save(tmp_path / "saved")
    vitis.write_files(load(tmp_path / "saved"), tmp_path, model)
    x = torch.randn(2, 3, 40, 40)
    assert torch.equal(vitis.read_files(tmp_path, model, x)(x), quantized(x))
    if type(model).__name__ == "ResNet":
        assert list_keys(read_json(tmp_path)) == list_keys(read_json(REFERENCE_DIRECTORY, "resnet18_quant_info.json"))


def forward_with_branches(net, x):
    x = F.relu(net.norm(torch.cat([x, net.prelu(net.first(x))], 1)))
    x = net.shared(F.silu(net.shared(x)))
    x = torch.cat([F.interpolate(F.max_pool2d(x, 2), scale_factor=2), torch.cat([x, net.up(x)], 1)], 1)
    return net.head(x.view(x.size(0), -1))


@pytest.fixture(scope="module")
def branched():
    torch.manual_seed(0)
    x = torch.randn(64, 2, 4, 4)
    convs = {"first": nn.Conv2d(2, 2, 1), "shared": nn.Conv2d(4, 4, 1, bias=False), "up": nn.ConvTranspose2d(4, 4, 1)}
    net = Net(forward_with_branches, **convs, norm=nn.BatchNorm2d(4), prelu=nn.PReLU(2), head=nn.Linear(192, 3))
    return fit_batch_norms(net, x), quantize_for_dpu(net, x), x


def test_fusion_groups_match_vitis(branched, tmp_path):
    net, quantized, x = branched
    vitis.write_files(quantized, tmp_path, net)
    expected = "nndct_input_0 nndct_conv2d_1 nndct_concat_3 nndct_relu_5 nndct_conv2d_6 aten_silu_7 nndct_conv2d_8"
    expected += " nndct_maxpool_9 nndct_concat_13 nndct_dense_16"  # 14 is the size that the view asks for
    assert [key.removeprefix("Net::") for key in read_json(tmp_path)["output"]] == expected.split()
    assert {"Net::norm.bias", "Net::prelu.weight", f"Net::shared.weight.{10 - 2**63}"} <= read_json(tmp_path)[
        "param"
    ].keys()
    assert torch.load(tmp_path / "bias_corr.pth", weights_only=True)["Net::nndct_conv2d_6"] is None
    state = torch.load(tmp_path / "param.pth", weights_only=True)
    nn.BatchNorm2d(4).load_state_dict({k.removeprefix("module_4."): v for k, v in state.items() if "_4." in k})
    assert torch.equal(vitis.read_files(tmp_path, net, x)(x), quantized(x))


def test_like_supplies_node_numbers(small, tmp_path):
    text = (REFERENCE_DIRECTORY / "quant_info.json").read_text().replace("dense_17", "dense_19")
    (tmp_path / "vitis.json").write_text(text)
    vitis.write_files(small[1], tmp_path, small[0], like=tmp_path / "vitis.json")
    assert list_keys(read_json(tmp_path)) == list_keys(json.loads(text))
    assert list(torch.load(tmp_path / "param.pth", weights_only=True))[-3:-1] == ["module_13.bias", "module_19.weight"]


def test_bias_corrections_are_subtracted(small, tmp_path):
    model, quantized = small
    x = load_reference_data("input")
    vitis.write_files(quantized, tmp_path, model)
    state = torch.load(tmp_path / "param.pth", weights_only=True)
    corrections = torch.load(tmp_path / "bias_corr.pth", weights_only=True)
    torch.save(state | {"module_17.bias": state["module_17.bias"] + 0.25}, tmp_path / "param.pth")
    torch.save(corrections | {"Reference::nndct_dense_17": [0.25] * 10}, tmp_path / "bias_corr.pth")
    assert torch.equal(vitis.read_files(tmp_path, model, x)(x), quantized(x))
    assert not torch.equal(vitis.read_files(tmp_path, model, x, bias_correction=False)(x), quantized(x))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda n, x: n.b(n.a(x)), {"target": "openvino"}, 'need target="dpu"'),
        (
            lambda n, x: n.b(n.a(x)),
            {"overrides": {"b": {"skip": True}}, "equalize": False},
            r"b \(Linear\), which stays float",
        ),
        (lambda n, x: n.b(n.a(x)), {"activation_bits": 16}, "has 16 bits"),
        (lambda n, x: n.b(n.a(x).relu() * 2), {"equalize": False}, "constant operand"),
        (lambda n, x: n.a(x) + 300 * n.b.bias, {}, "restores a layer's offset"),
        (lambda n, x: n.a(n.a(x)), {}, "shares its weight"),
    ],
)
def test_unsupported_model_is_rejected_without_writing(function, options, message, tmp_path):
    net = Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    with pytest.raises(ExportError, match=message):
        vitis.write_files(quantize_for_dpu(net, torch.randn(8, 4), **options), tmp_path, net)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nndct_relu6_5", "nndct_relu_5", "has Reference::nndct_relu_5 where this model has Reference::nndct_relu6 "),
        ("Reference::nndct_input", "Other::nndct_input", "does not name a node of Reference"),
        ("head.bias", "tail.bias", "no position for Reference::head.bias"),
        ("[[8,9]]", "[[8,null]]", "never calibrated"),
        ("[[8,9]]", "[[8,0.1,0,3.0]]", "CPU or GPU"),
        ('"output"', "", "not valid JSON"),
    ],
)
def test_mismatched_quant_info_is_rejected(old, new, message, tmp_path):
    (tmp_path / "quant_info.json").write_text((REFERENCE_DIRECTORY / "quant_info.json").read_text().replace(old, new))
    with pytest.raises(FormatError, match=message):
        vitis.read_files(tmp_path, load_reference_model(), load_reference_data("input"))


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_corrupt_parameters_are_rejected_without_running_code(branched, tmp_path):
    net, quantized, x = branched
    vitis.write_files(quantized, tmp_path, net)
    state = torch.load(tmp_path / "param.pth", weights_only=True)
    cases = {
        "more than tensors": MakesDirectory(tmp_path / "created"),
        "does not match first": state | {"module_1.weight": torch.zeros(3)},
        "finite": state | {"module_1.bias": torch.full((2,), torch.nan)},
        "0 numbered layers": {"first.weight": state["module_1.weight"]},
    }
    for message, content in cases.items():
        torch.save(content, tmp_path / "param.pth")
        with pytest.raises(FormatError, match=message):
            vitis.read_files(tmp_path, net, x)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_quant_info_accepts_bom_and_utf16(encoding, tmp_path):
    text = json.dumps(read_json(REFERENCE_DIRECTORY), indent="\t", sort_keys=True)
    (tmp_path / "quant_info.json").write_text(text, encoding=encoding, newline="\r\n")
    x = load_reference_data("input")
    assert torch.equal(vitis.read_files(tmp_path, load_reference_model(), x)(x), load_reference_data("output"))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-200, 200) | st.just(8) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60)
@given(key=st.sampled_from(["param", "output", "input", "fast_finetuned", "entry"]), value=ANY_JSON)
def test_any_quant_info_is_read_or_rejected(key, value, tmp_path):
    change = {"output": {"Reference::nndct_input_0": [[8, value]]}} if key == "entry" else {key: value}
    (tmp_path / "quant_info.json").write_text(json.dumps(read_json(REFERENCE_DIRECTORY) | change))
    try:
        quant_info = read_quant_info(tmp_path / "quant_info.json")
    except FormatError as error:
        assert "quant_info.json" in str(error)
    else:
        assert all(
            type(position) is int for position in (*quant_info.outputs.values(), *quant_info.parameters.values())
        )
