"""A scale for each token, and centering: when they are chosen, and that the file computes them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from quantizer import OptionError
from quantizer.core.node_annotation import ComputeMode
from quantizer.graph.ops import compute_row_scales, fake_quantize_rows
from tests.helpers import list_ops, quantize, save_and_load
from tests.measure import compute_relative_error
from tests.nets import Net

pytestmark = pytest.mark.usefixtures("without_gradients")
WIDTH = 128


def make_block():
    """Return two layers, each followed by a norm that gives every token the same weight in the error."""

    def forward(m, x):
        return m.last_norm(m.second(m.norm(m.first(x))))

    linears = {"first": nn.Linear(WIDTH, WIDTH, bias=False), "second": nn.Linear(WIDTH, WIDTH)}
    return Net(forward, norm=nn.LayerNorm(WIDTH), last_norm=nn.LayerNorm(WIDTH), **linears)


def make_tokens(count=32, length=32, first_magnitude=1):
    x = torch.randn(count, length, WIDTH)
    x[:, 0] *= first_magnitude
    return x


def get_dynamic_names(quantized):
    network = quantized.parts[""]
    nodes = network.index_by_name()
    return [name for name in network.layers if network.get_annotation(nodes[name]).mode is ComputeMode.DYNAMIC]


@given(
    st.integers(0, 10**6), st.sampled_from([(True, None), (False, None), (True, 16), (True, 32)]), st.integers(1, 70)
)
def test_rows_are_rounded_independently_to_8_bits(seed, settings, width):
    generator = torch.Generator().manual_seed(seed)
    x = (torch.randn(5, width, generator=generator) + 1) * torch.tensor([1e-6, 1, 1e6, -1, 0])[:, None]
    rounded, scales = fake_quantize_rows(x, *settings), compute_row_scales(x, *settings)
    assert ((rounded - x).abs() <= 0.5001 * scales).all() and not rounded[4].any()
    integers = (rounded / scales).round()
    assert (integers.amax(1).clamp_min(0) - integers.amin(1).clamp_max(0)).max() <= 255
    assert torch.equal(fake_quantize_rows(x[1], *settings), rounded[1])


def test_only_the_input_with_unequal_tokens_becomes_dynamic(tmp_path):
    model, x, unseen = make_block(), *(make_tokens(first_magnitude=100) for _ in range(2))
    quantized = quantize(model, [x])
    assert get_dynamic_names(quantized) == ["first"] and "a scale for each token" in str(quantized.report)
    (path,) = save_and_load(quantized, model, tmp_path, unseen).export(tmp_path / "model.onnx")
    result = quantized.verify([unseen], path, model=model)
    assert result.ok and result.error < 0.025 and not result.float_layers, result


def test_equal_tokens_stay_static():
    assert not get_dynamic_names(quantize(make_block(), [make_tokens()]))


@pytest.mark.parametrize(
    "options", [{"overrides": {"first": {"dynamic": False}}}, {"equalize": False}, {"target": "openvino"}]
)
def test_dynamic_scales_can_be_ruled_out(options):
    assert not get_dynamic_names(quantize(make_block(), [make_tokens(first_magnitude=100)], **options))


@pytest.mark.parametrize("shape", [(WIDTH,), (3, WIDTH), (2, 2, WIDTH)])
def test_override_makes_layers_dynamic(shape):
    model, x = make_block(), torch.randn(64, *shape)
    quantized = quantize(model, [x], overrides={"Linear": {"dynamic": True}})
    assert get_dynamic_names(quantized) == ["first", "second"] and not quantized.report.activations
    unseen = x * torch.logspace(-3, 3, len(x)).view(-1, *[1] * len(shape))  # far outside any calibrated range
    unseen[0] = 0
    assert compute_relative_error(quantized(unseen), model(unseen)) < 0.03
    assert compute_relative_error(quantized.deployed()(unseen), quantized(unseen)) < 0.002
    assert not quantized.verify([x]).float_layers


@pytest.mark.parametrize(("norm", "subtraction_count"), [(nn.LayerNorm, 0), (nn.Identity, 1)])
def test_offsets_of_a_tied_head_are_subtracted(norm, subtraction_count):
    """No equalization helps where all channels have offsets. A LayerNorm's bias absorbs them."""

    def forward(m, ids):
        x = m.norm(m.mix(m.table(ids)))
        return x @ m.table.weight.T

    model = Net(forward, table=nn.Embedding(300, WIDTH), mix=nn.Linear(WIDTH, WIDTH), norm=norm(WIDTH))
    (model.norm if subtraction_count == 0 else model.mix).bias.data = 30 * torch.randn(WIDTH).sign()
    ids = torch.randint(300, (32, 16))
    quantized = quantize(model, [ids])
    assert list_ops(quantized.parts[""]).count("Sub") == subtraction_count
    mean = model(ids).mean((0, 1))
    assert compute_relative_error(quantized.deployed()(ids) - mean, model(ids) - mean) < 0.025


def test_target_without_kernel_is_rejected():
    with pytest.raises(OptionError, match="scale for each token"):
        quantize(make_block(), [make_tokens()], target="openvino", overrides={"first": {"dynamic": True}})
