"""Test the Winograd kernel, and the float pass that uses it."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer import quantize
from quantizer.calibration import fast_layers
from quantizer.graph import build, winograd


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(0, 5), st.integers(1, 6), st.integers(1, 19), st.integers(1, 19)),
    has_bias=st.booleans(),
    pass_elements=st.sampled_from([1, 2000, 2**19]),
)
def test_winograd_equals_direct_convolution(shape, has_bias, pass_elements):
    gains = torch.tensor([1e-4, 1, 1e4])  # the error of each output must be small relative to its magnitude
    x, weight = torch.randn(shape), torch.randn(3, shape[1], 3, 3) * gains.view(-1, 1, 1, 1)
    bias = torch.randn(3) * gains if has_bias else None
    with mock.patch.object(winograd, "_PASS_ELEMENTS", pass_elements):
        result = winograd.convolve(x, winograd.transform_weight(weight), bias)
    expected = torch.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(*(y / gains.view(-1, 1, 1) for y in (result, expected)), rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("layer", "size", "is_faster"),
    [
        (lambda: nn.Conv2d(64, 64, 3, padding=1), 14, True),
        (lambda: nn.Conv2d(64, 64, 3, padding=1), 5, False),
        (lambda: nn.Conv2d(32, 64, 3, padding=1), 14, False),
        (lambda: nn.Conv2d(64, 64, 3), 14, False),
        (lambda: nn.Conv2d(64, 64, 3, 2, 1), 28, False),
        (lambda: nn.Conv2d(64, 64, 3, padding=1, dilation=2), 14, False),
        (lambda: nn.Conv2d(128, 128, 3, padding=1, groups=2), 14, False),
        (lambda: nn.ConvTranspose2d(64, 64, 3, padding=1), 14, False),
    ],
)
def test_winograd_layer_selection(layer, size, is_faster):
    layer = layer()
    (node,) = build(layer, torch.randn(2, layer.in_channels, size, size)).layer_nodes
    assert winograd.is_faster(node, growth=4) is is_faster


def test_winograd_gives_the_same_ranges(monkeypatch):
    monkeypatch.setattr("quantizer.data.samples._MAX_BATCH_SIZE", 8)
    model = nn.Sequential(*(x for c in (3, 64, 64) for x in (nn.Conv2d(c, 64, 3, padding=1), nn.ReLU()))).eval()
    batches, scales, errors = torch.randn(24, 3, 12, 12).split(8), [], []
    for has_kernel in (False, True):
        monkeypatch.setattr(fast_layers, "has_only_avx2", lambda device, answer=has_kernel: answer)
        with mock.patch.object(winograd, "convolve", wraps=winograd.convolve) as spy:
            q = quantize(model, batches, progress=False)
        assert spy.called is has_kernel
        scales.append([qparams.scale for qparams in q.parts[""].qparams.values()])
        errors.append(q.report.error)
    assert scales[1] == pytest.approx(scales[0], rel=0.02)
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
