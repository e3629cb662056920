"""The qnn target, on the HTP backend that runs on the host."""

from functools import partial

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from quantizer.formats.onnx.dialects.qnn_file_format import HtpSession
from tests.export.common import get_quantized_mobile
from tests.export.operations import (
    FAMILIES,
    generate_fallback_ops,
)
from tests.helpers import quantize, save_and_load
from tests.nets import Net, make_chain, make_conv, make_unbalanced
from tests.samples import make_large_images, make_smooth_images
from tests.targets.edge import build_detector, export_operations, find_mismatches

pytestmark = pytest.mark.usefixtures("without_gradients")
quantize_for_qnn = partial(quantize, target="qnn")


def assert_one_partition(result):
    assert result.ok and (result.partitions, result.cpu_operations, result.float_layers) == (1, [], []), result


def is_on_htp(operation, x):
    """Exclude erf and dilated max pools, which HTP lacks, and attention, which amplifies its input's rounding."""
    captured = [cell.cell_contents for cell in getattr(operation, "__closure__", None) or ()]
    is_attention = "scaled_dot_product_attention" in getattr(getattr(operation, "__code__", None), "co_names", ())
    return (
        operation is not torch.erf
        and not is_attention
        and all(getattr(f, "keywords", {}).get("dilation", 1) == 1 for f in captured)
    )


@pytest.mark.parametrize(("seed", "bits"), [(0, 8), (1, 16)])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family is not generate_fallback_ops])
def test_htp_matches_simulation(family, seed, bits, tmp_path):
    q, path, x = export_operations(family, seed, "qnn", bits, tmp_path, is_on_htp)
    session = HtpSession(path)
    # HTP's tables for sigmoid, tanh and softmax err by up to 3 scales, and float operations run in float16.
    assert (session.find_problems(), find_mismatches(q, session, x, 3.01 if bits == 8 else 0.5, 0.01)) == ([], {})


def test_mobile_network_is_one_partition(tmp_path):
    model, q = get_quantized_mobile("qnn")
    (path,) = save_and_load(q, model, tmp_path, make_large_images(2)).export(tmp_path / "m.onnx")
    assert HtpSession(path).shapes == [(1, 3, 16, 16)] and not q.report.floats
    assert_one_partition(result := q.verify([make_large_images(8, seed=5)], path, model=model))
    assert result.latency is None  # it is an emulation
    (path,) = q.export(tmp_path / "m.onnx", shapes={"x": [3, 3, 24, 24]})
    assert HtpSession(path).shapes == [(3, 3, 24, 24)] and q.verify([make_large_images(4, 24)], path).ok


def test_sensitive_tensors_get_16_bits_unless_overridden(tmp_path):
    model, q = get_quantized_mobile("qnn")
    int8_model = quantize_for_qnn(
        model, make_large_images().split(8), finetune=None, overrides={"*": {"activation_bits": 8}}
    )
    promoted = [activation.name for activation in q.report.activations if activation.bits == 16]
    assert "classifier" in promoted and len(promoted) < len(q.report.activations) / 2
    assert q.report.error < 0.7 * int8_model.report.error and any("16 bits" in text for text in q.report.decisions)
    assert (
        onnx.load(int8_model.export(tmp_path / "m.onnx")[0]).opset_import[0].version <= 19
    )  # as Rockchip's tools need


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.SiLU])
def test_rescaled_gates_stay_on_htp(activation):
    model, x = make_unbalanced(activation), make_smooth_images(64)
    q = quantize_for_qnn(model, x.split(8))
    assert any("rescaled" in text for text in q.report.decisions) and not q.report.floats
    assert_one_partition(q.verify([x[:8]], model=model))


def test_transformer_is_one_partition():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=F.gelu, batch_first=True, norm_first=True)
    model, x = make_chain(nn.Linear(8, 16), layer, nn.Linear(16, 4)), torch.randn(32, 9, 8)
    q = quantize_for_qnn(model, [x])
    assert not q.report.floats and q.report.error < 0.03
    assert_one_partition(q.verify([x[:8]], model=model))


def test_detector_is_one_partition():
    model, x = build_detector(), make_smooth_images(32)
    assert_one_partition(quantize_for_qnn(model, x.split(8)).verify([x[:8]], model=model))


def test_tied_head_keeps_its_own_scales():
    model = Net(lambda m, x: m.head(m.table(x)), table=nn.Embedding(100, 32), head=nn.Linear(32, 100, bias=False))
    model.head.weight, tokens = model.table.weight, torch.randint(100, (16, 12))
    result = quantize_for_qnn(model, [tokens]).verify([tokens], model=model)
    assert result.ok and result.error < 0.05, result


def verify_lstm(x):
    model = Net(lambda m, x: m.head(m.lstm(x)[0]), lstm=nn.LSTM(8, 16, batch_first=True), head=nn.Linear(16, 4))
    return quantize_for_qnn(model, [x]).verify([x], model=model)


def test_lstm_is_one_partition():
    result = verify_lstm(3 * torch.randn(16, 6, 8))
    assert result.ok and result.partitions == 1, result


def test_verify_reports_float16_precision_loss():
    result = verify_lstm(0.1 * torch.randn(16, 6, 8))
    assert not result.ok and "the runtime's arithmetic" in result.problems[-1], result


def test_cpu_fallback_names_unsupported_op(tmp_path):
    model, x = make_chain(make_conv(), nn.MaxPool2d(2, dilation=2), make_conv(4)), make_smooth_images(8)
    q = quantize_for_qnn(model, [x])
    with pytest.warns(UserWarning, match=r"CPU fallback.*MaxPool"):
        (path,) = q.export(tmp_path / "m.onnx")
    result = q.verify([x], path)
    assert not result.ok and "MaxPool" in result.cpu_operations[0] and result.partitions == 2
