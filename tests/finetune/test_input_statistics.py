"""Hessians that several layers share, and the regression that uses the Hessian in place of a product."""

import pytest
import torch
from torch import nn

from quantizer.core.spec import TensorSpec
from quantizer.finetune import input_statistics
from quantizer.finetune.input_statistics import InputStatistics
from quantizer.finetune.layer_reconstruction import LayerReconstruction
from quantizer.finetune.solver_config import PRESETS
from quantizer.finetune.solvers.patches import LayerSamples
from quantizer.resources.process_group import ProcessGroup
from tests.helpers import compute_fingerprint, quantize
from tests.nets import Net

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4, "block_size": 16}])
def test_layers_with_one_input_share_a_hessian_and_keep_their_result(options, monkeypatch):
    sizes, make_hessian = [], input_statistics.make_damped_hessian
    monkeypatch.setattr(
        input_statistics, "make_damped_hessian", lambda x, *args: sizes.append(x.shape[1]) or make_hessian(x, *args)
    )
    layers = {name: nn.Linear(32, 48) for name in "qkv"} | {"out": nn.Linear(48, 8)}
    model, data = Net(lambda m, x: m.out(m.q(x) * m.k(x).sigmoid() * m.v(x)), **layers), torch.randn(64, 8, 32).split(8)
    expected = compute_fingerprint(quantize(model, data, **options))
    assert sizes == [32, 48]
    monkeypatch.setattr(InputStatistics, "describes", lambda *_: False)
    assert compute_fingerprint(quantize(model, data, **options)) == expected
    assert sizes[2:] == [32, 32, 32, 48]


def test_rows_that_differ_in_one_value_share_nothing():
    rows = LayerSamples(torch.randn(1, 20, 4), 0, 1.0, torch.zeros(1, 20, 2))
    statistics = InputStatistics(rows, 5, ProcessGroup(), is_shared=True)
    other = LayerSamples(rows.int_data.clone(), 0, 1.0, torch.ones(1, 20, 3))
    assert statistics.describes(other, 5) and not statistics.describes(other, 6)
    other.int_data[0, 7, 1] += 1
    assert not statistics.describes(other, 5)


@pytest.mark.parametrize("seed", range(6))
def test_regression_of_the_targets_equals_that_of_the_residuals(seed, monkeypatch):
    torch.manual_seed(seed)
    has_bias, matrix = seed % 2, torch.randn(1, 24, 32)
    x = torch.randn(1, 600, 32) @ torch.randn(32, 32) * torch.logspace(-1, 1, 32) + 10 * has_bias
    bias = torch.randn(1, 24) * has_bias
    targets = x @ (matrix + 0.05 * torch.randn_like(matrix)).mT + bias + torch.randn(1, 600, 24)
    rows, refitted = LayerSamples(x, 0, 1.0, targets), []
    split, round_slice = (rows.select(slice(500)), rows.select(slice(500, None))), LayerReconstruction._round_slice
    monkeypatch.setattr(
        LayerReconstruction, "_round_slice", lambda self, x, *args: refitted.append(x) or round_slice(self, x, *args)
    )
    for is_slow in (False, True):
        monkeypatch.setattr(LayerSamples, "is_product_slow", lambda *_, is_slow=is_slow: is_slow)
        inputs, spec = InputStatistics(split[0], 50, ProcessGroup(), is_shared=False), TensorSpec(8, per_channel=True)
        LayerReconstruction(matrix, bias if has_bias else None, spec, torch.ones(1, 24), split, inputs).solve(
            PRESETS["fast"]
        )
    assert (refitted[1] - refitted[0]).norm() < 2e-3 * (refitted[0] - matrix).norm()
