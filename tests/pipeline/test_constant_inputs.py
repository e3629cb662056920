"""In a partitioned model, an argument that is constant in calibration must not set the ranges of later partitions."""

import pytest
import torch
from torch import nn

from quantizer import DataError
from tests.helpers import measure_error, quantize
from tests.nets import make_partitioned

pytestmark = pytest.mark.usefixtures("without_gradients")


def write_into_buffer(m, x, state):
    buffer = torch.empty(len(x), 16)
    buffer[:, :8], buffer[:, 8:] = m.stem(x)[:, :8], state[:, 8:]
    return m.head(buffer)


FLOWS = {
    "eager code": lambda m, x, state: m.head(m.stem(x) + 2 * state),
    "partition": lambda m, x, state: m.head(m.stem(x) + m.on_state(state)),
    "module without layers": lambda m, x, state: m.head(m.stem(x) + m.activation(state)),
    "view": write_into_buffer,
}


def make_model(forward):
    layers = {name: nn.Linear(16, 16) for name in ("stem", "on_state", "head")}
    return make_partitioned(forward, activation=nn.PReLU(), norm=nn.LayerNorm(16), **layers)


def quantize_with_constant(model, value, **options):
    calls = [(x, torch.full((8, 16), value)) for x in torch.randn(8, 8, 16)]
    return quantize(model, calls, inputs=lambda batch: batch, **options)


def get_input_bits(quantized):
    return {layer.name: layer.input_bits for layer in quantized.report.layers}


@pytest.mark.parametrize("flow", FLOWS)
def test_values_derived_from_a_constant_state_are_not_clipped(flow):
    model = make_model(FLOWS[flow])
    quantized = quantize_with_constant(model, 0.0)
    assert measure_error(quantized, model, (torch.randn(32, 16), 5 * torch.randn(32, 16))) < 0.02
    assert get_input_bits(quantized)["stem"] == 8


def test_integer_target_rejects_values_derived_from_a_constant_state():
    with pytest.raises(DataError, match="same value in every calibration sample"):
        quantize_with_constant(make_model(FLOWS["eager code"]), 0.0, target="litert")


@pytest.mark.parametrize(
    ("forward", "value"),
    [
        pytest.param(lambda m, x, mask: m.head(m.stem(x) * mask), 1.0, id="multiplicative mask"),
        pytest.param(lambda m, x, mask: m.head((m.stem(x) + mask).softmax(-1)), 0.0, id="additive mask"),
        pytest.param(lambda m, x, state: m.head(m.norm(m.stem(x) + state)), 0.0, id="normalized"),
        pytest.param(lambda m, x, state: m.head(m.stem(x) + torch.ones_like(state)), 0.0, id="shape only"),
    ],
)
def test_values_with_a_known_range_stay_quantized(forward, value):
    assert get_input_bits(quantize_with_constant(make_model(forward), value)) == {"stem": 8, "head": 8}


def test_state_that_is_zero_only_in_the_first_call_is_calibrated():
    calls = [(torch.randn(8, 16), torch.randn(8, 16) * bool(index)) for index in range(8)]
    quantized = quantize(make_model(FLOWS["eager code"]), calls, inputs=lambda batch: batch)
    assert get_input_bits(quantized) == {"stem": 8, "head": 8}
