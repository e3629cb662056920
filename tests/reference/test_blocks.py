"""The integer reference on dynamic inputs, block-wise weights and embeddings."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer import DataError, ExportError, reference
from quantizer.graph.ops import fake_quantize_rows
from quantizer.reference.blocks import expand_blocks, quantize_rows
from quantizer.reference.fixed_point import FixedPoint
from tests.helpers import quantize
from tests.nets import Net, make_chain

pytestmark = pytest.mark.usefixtures("without_gradients")


def assert_rows_match(actual, expected):
    """Most rows agree to float precision. In the others, a value next to a tie has rounded the other way."""
    expected = expected.numpy()
    errors = np.abs(actual - expected).max(-1) / np.abs(expected).max(-1)
    assert np.quantile(errors, 0.8) < 1e-4 and errors.max() < 0.02


@pytest.mark.parametrize(
    ("target", "width", "options", "settings"),
    [
        ("onnxruntime", 40, {}, {"dynamic": True}),  # a symmetric scale for each token
        ("onnxruntime", 40, {"activation_bits": None}, {"weight_bits": 8}),  # and for each 32 of its channels
        ("onnxruntime", 40, {"block_size": 16}, {"weight_bits": 3}),  # zero points, and a partial last block
        ("openvino", 32, {"block_size": 16}, {"weight_bits": 4}),  # inputs that are not quantized
        ("litert", 64, {"block_size": 32}, {"weight_bits": 4}),  # a zero point for each token
    ],
)
def test_linear_layers_match_simulation(target, width, options, settings, tmp_path):
    model = make_chain(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 9, bias=False))
    x = (torch.randn(16, 6, width) + 1) * torch.logspace(-1, 1, 6)[:, None]
    quantized = quantize(model, [x], target=target, overrides={"*": settings}, **options)
    quantized.save(tmp_path)
    x[0, 0] = 0
    assert not quantized.report.activations
    assert_rows_match(reference.run(tmp_path, x.numpy())[0], quantized(x))


@pytest.mark.parametrize("options", [{"block_size": 16}, {"activation_bits": None}])
def test_tied_embedding_matches_simulation(options, tmp_path):
    shift = 0.1 * torch.randn(24)  # without it, many values are exactly half of their block's largest, which is a tie
    model = Net(
        lambda m, x: m.head((m.table(x) + shift).relu()), table=nn.Embedding(50, 24), head=nn.Linear(24, 50, False)
    )
    model.head.weight, ids = model.table.weight, torch.randint(50, (16, 7))
    quantized = quantize(model, [ids], overrides={"head": {"weight_bits": 4}}, **options)
    quantized.save(tmp_path)
    assert_rows_match(reference.run(tmp_path, ids.numpy())[0], quantized(ids))
    with pytest.raises(DataError, match="array of integers"):
        reference.run(tmp_path, ids.float().numpy())
    for index in (-1, 50):
        with pytest.raises(ExportError, match=f"index {index} is"):
            reference.run(tmp_path, np.full((1, 7), index))


@settings(max_examples=40)
@given(st.integers(1, 40), st.sampled_from([(True, None), (True, 16), (False, None)]), st.integers(0, 2**31))
def test_rows_are_quantized_as_in_the_simulation(column_count, spec, seed):
    x = np.random.default_rng(seed).integers(-(2**20), 2**21, (3, column_count))
    blocks = quantize_rows(FixedPoint(x, 2.0**-20), *spec)
    actual = blocks.int_data * expand_blocks(blocks.scale, blocks.block_size, column_count)
    np.testing.assert_allclose(actual, fake_quantize_rows(torch.from_numpy(x * 2.0**-20), *spec), rtol=1e-12)
    assert np.ptp(blocks.int_data, axis=1).max() <= 255
