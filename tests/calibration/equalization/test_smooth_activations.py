"""Test equalization through hardswish and SiLU, for targets that cannot rescale around them."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer.calibration.equalization.smooth_activations import ActivationFit
from quantizer.graph import build
from tests.calibration.test_ranges import observe_batches
from tests.helpers import measure_unseen_error, quantize_smooth

NODES = {activation: build(activation(), torch.randn(2, 3)).operations[0] for activation in (nn.Hardswish, nn.SiLU)}


@given(st.sampled_from(list(NODES)), st.floats(-4, 4), st.floats(0.1, 3), st.floats(0.2, 12))
@example(nn.Hardswish, 0.0, 0.1, 3.75)
@settings(max_examples=30)
def test_gain_and_shift_do_not_increase_error(activation, mean, deviation, scale):
    """The fit gives unseen inputs around the observed range the weight of one sample, so the error includes them."""
    x = mean + deviation * torch.randn(64, 1, 20, generator=torch.Generator().manual_seed(0))
    observer = observe_batches([x], 1, 1)
    gain, shift = ActivationFit(NODES[activation], observer).fit_gain_shift(torch.tensor([scale]))
    below, above = (2 * tail.item() + 0.5 for tail in observer.estimate_tails())
    x = torch.cat([x, torch.linspace(x.min() - below, x.max() + above, 20).view(1, 1, 20)])
    function = activation()
    fitted_error, unfitted_error = ((function(scale * y) / scale - function(x)).norm() for y in (gain * x + shift, x))
    assert fitted_error <= 1.1 * unfitted_error + 2e-3 * x.numel() ** 0.5


def test_narrow_input_range_has_small_upscaling_error():
    x = torch.randn(64, 2, 20) * torch.tensor([[0.2], [3.0]]) + torch.tensor([[1.2], [0.0]])
    narrow_error, wide_error = ActivationFit(NODES[nn.Hardswish], observe_batches([x], 1, 2)).compute_upscaling_error()
    assert narrow_error < 0.05 * wide_error


@pytest.mark.parametrize("finetune", ["fast", None])
def test_equalization_reduces_error_of_low_magnitude_channel(finetune):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Hardswish(), nn.Conv2d(2, 4, 1)).eval()
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([[0.05, 0.05, 0.05], [2, -2, 1]]).view(2, 3, 1, 1))
        model[0].bias.copy_(torch.tensor([1.2, 0]))
        model[2].weight.copy_(torch.tensor([[1, 0.03], [-1, 0.02], [0.5, -0.03], [-0.7, 0.01]]).view(4, 2, 1, 1))
        model[2].bias.copy_(-0.84 * model[2].weight[:, 0, 0, 0])
    equalized, unequalized = (
        measure_unseen_error(quantize_smooth(model, target="dpu", finetune=finetune, equalize=e), model)
        for e in (True, False)
    )
    assert equalized < 0.75 * unequalized
