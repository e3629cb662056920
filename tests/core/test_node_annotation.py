import pytest
import torch
from torch import nn

from quantizer import load
from quantizer.core.node_annotation import ComputeMode, NodeRole
from tests.helpers import quantize, quantize_smooth
from tests.nets import Net, make_conv, make_mlp, make_unbalanced


def get_modes(network):
    return {name: network.get_annotation(node).mode for name, node in network.index_by_name().items()}


@pytest.mark.parametrize(
    ("target", "lstm_mode"),
    [("onnxruntime", ComputeMode.DYNAMIC), ("openvino", ComputeMode.WEIGHT_ONLY), ("litert", ComputeMode.STATIC)],
)
def test_modes_follow_target_and_survive_reload(target, lstm_mode, tmp_path):
    model = Net(
        lambda m, x: m.skipped(m.linear(m.rnn(x)[0])),
        rnn=nn.LSTM(16, 64, batch_first=True),
        linear=nn.Linear(64, 32),
        skipped=nn.Linear(32, 4),
    )
    quantized = quantize(model, [torch.randn(48, 5, 16)], target=target, overrides={"skipped": {"skip": True}})
    quantized.save(tmp_path)
    modes = get_modes(quantized.parts[""])
    assert [modes[name] for name in ("rnn.lstm", "linear", "skipped")] == [
        lstm_mode,
        ComputeMode.STATIC,
        ComputeMode.FLOAT,
    ]
    assert get_modes(load(tmp_path).parts[""]) == modes


def test_annotation_follows_edits_of_its_own_network():
    model = nn.Sequential(make_conv(3, 8), nn.ReLU(), make_conv(8, 8))
    original = quantize_smooth(model, target="litert").parts[""]
    network = original.copy()
    nodes = network.index_by_name()
    annotation = network.get_annotation(nodes["0"])
    assert (annotation.own_qparams, annotation.fused_activation) == (None, nodes["1"])
    assert (annotation.input_qparams, annotation.output_qparams) == (network.qparams["input"], network.qparams["1"])

    del network.qparams["1"], network.layers["0"]
    assert (annotation.mode, annotation.fused_activation, annotation.output_qparams) == (ComputeMode.FLOAT, None, None)
    assert get_modes(original)["0"] is ComputeMode.STATIC


def list_inserted_roles(quantized):
    network = quantized.parts[""]
    roles = {name: network.get_annotation(node).role for name, node in network.index_by_name().items()}
    return {name: role for name, role in roles.items() if role is not NodeRole.OPERATION}


def test_roles_identify_inserted_nodes():
    assert list_inserted_roles(quantize_smooth(make_unbalanced(nn.SiLU)))["expand.0.unscaled"] is NodeRole.RESCALE
    model = make_mlp().requires_grad_(False)
    model[-1].bias += 1000
    roles = list_inserted_roles(quantize(model, [torch.randn(128, 16)], target="dpu"))
    assert roles == {f"{len(model) - 1}.restored": NodeRole.RESTORE}
