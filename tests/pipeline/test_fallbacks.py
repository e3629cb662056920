"""Where a few quantizers dominate the error, the defaults take the cheapest fallback that removes it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer.calibration.mixed_precision.fallback import center_inputs
from quantizer.core.decisions import DecisionKind
from quantizer.graph import build
from tests.helpers import quantize
from tests.measure import compute_output_error, compute_relative_error
from tests.nets import Net

pytestmark = pytest.mark.usefixtures("without_gradients")


def build_tied_model(offset=0.0, gain=1.0):
    """Return a language model whose last norm has two channels with this offset and gain, as GPT-2's has."""
    model = Net(
        lambda m, ids: {"logits": m.norm((x := m.table(ids)) + m.block(x)) @ m.table.weight.T},
        table=nn.Embedding(300, 32),
        block=nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)),
        norm=nn.LayerNorm(32),
    )
    model.table.weight[:, :2] = 1 + 0.01 * torch.randn(300, 2)  # these channels shift whole rows of logits
    model.norm.bias[:2], model.norm.weight[:2] = offset, gain
    return model.eval()


def measure_logit_error(deployed, model):
    ids = torch.randint(300, (32, 12))
    actual, expected = (y - y.mean(-1, keepdim=True) for y in (deployed(ids)["logits"], model(ids)["logits"]))
    return compute_relative_error(actual, expected)


@pytest.mark.parametrize(
    ("target", "settings", "kind", "input_bits"),
    [
        ("onnxruntime", {"offset": 300}, DecisionKind.CENTERED, 8),
        ("tensorrt", {"offset": 300}, DecisionKind.CENTERED, 8),
        ("onnxruntime", {"gain": 60}, DecisionKind.PROMOTED, 16),
        ("tensorrt", {"gain": 50}, DecisionKind.WEIGHTS_ONLY, 32),
    ],
)
def test_tied_head_gets_the_cheapest_fallback(target, settings, kind, input_bits, decisions, monkeypatch):
    pytest.importorskip("onnxruntime")
    model, batches = build_tied_model(**settings), torch.randint(300, (64, 12)).split(8)
    assert measure_logit_error(quantize(model, batches, target=target).deployed(), model) < 0.06
    # Equalizing the table, or a scale for each token, would make the fallback unnecessary.
    monkeypatch.setattr("quantizer.calibration.equalization.scale_groups._can_scale_table", lambda *_: False)
    decisions.clear()
    quantized = quantize(model, batches, target=target, overrides={"Linear": {"dynamic": False}})
    head = quantized.report.layers[-1]
    assert (head.weight_bits, head.input_bits) == (8, input_bits) and kind in dict(decisions)
    assert measure_logit_error(quantized.deployed(), model) < 0.06


def test_a_tied_last_layer_and_its_table_keep_8_bits():
    quantized = quantize(build_tied_model(), torch.randint(300, (64, 12)).split(8), weight_bits=4)
    assert [layer.weight_bits for layer in quantized.report.layers] == [8, 8, 4, 4, 8]


def test_insensitive_model_gets_no_fallback():
    model = build_tied_model()
    quantized, ids = quantize(model, torch.randint(300, (64, 12)).split(8)), torch.randint(300, (32, 12))
    assert (
        quantized.report.quantized_share == 1
        and compute_output_error(quantized(ids)["logits"], model(ids)["logits"]) < 0.06
    )
    assert quantized.report.layers[-1].impact < 0.5  # a tied head's estimate is not multiplied by its width
    assert all(layer.input_bits == 8 for layer in quantized.report.layers[1:])


@settings(max_examples=8)
@given(st.sampled_from([1, 2, 4]), st.integers(1, 3), st.booleans())
def test_centering_keeps_the_float_result(groups, kernel_size, has_bias):
    layers = {name: nn.Conv2d(4, 8, kernel_size, groups=groups, bias=has_bias) for name in ("left", "right")}
    model, x = Net(lambda m, x: m.left(x) * m.right(x), **layers), torch.randn(2, 4, 6, 6)
    centered = center_inputs(build(model, x), dict.fromkeys(layers, torch.randn(4)))
    assert sum(op == "Sub" for _, op, _, _ in centered.list_operations()) == 1
    torch.testing.assert_close(centered(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("width", "is_skipped"), [(16, False), (256, True)])
def test_a_small_layer_that_computes_in_float_keeps_float_weights(width, is_skipped):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width))
    x = torch.randn(64, 4)
    x[:, 0] *= 3000  # this channel sets the range, and has no effect on the output
    model[0].weight[:, 0] = 0
    model[0].weight[:, 1:] *= 10
    quantized = quantize(model, x.split(8))
    assert ("0" in {entry.name for entry in quantized.report.floats}) is is_skipped
    assert compute_output_error(quantized(x), model(x)) < 0.05
