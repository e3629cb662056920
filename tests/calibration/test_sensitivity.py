"""Compare sensitivities with the measured error of added noise."""

import pytest
import torch
from torch import nn

from quantizer.graph.nodes import get_broadcast_shape
from quantizer.metrics.output_error import OutputError
from quantizer.resources.process_group import ProcessGroup
from tests.helpers import build_noise_model
from tests.nets import Net, make_chain, make_conv
from tests.samples import make_smooth_images


def measure_noise_error(calibration, node, x, deviations):
    """Return the squared output error when each channel of `node` gets noise with these standard `deviations`."""
    network, variances = calibration.network, calibration.float_outputs.variances
    hooks = {node: lambda y: y + torch.randn_like(y) * deviations.view(get_broadcast_shape(1, y.ndim))}
    error = OutputError(variances)
    error.add(network.run([x], hooks)[1:], network.run([x])[1:], len(x))
    return error.finalize(ProcessGroup()).error ** 2


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_sensitivity_predicts_error_of_noise(activation):
    model = make_chain(make_conv(3, 4), activation(), make_conv(4, 8), activation(), make_conv(8, 3))
    x = make_smooth_images(32)
    model[2].weight.data *= torch.tensor([0.5, 1, 2, 4]).view(4, 1, 1)
    calibration = build_noise_model(model, x).calibration
    node = calibration.network.index_by_name()["1"]
    measured = [measure_noise_error(calibration, node, x, 1e-3 * channel) / 1e-6 for channel in torch.eye(4)]
    assert calibration.sensitivities[node].all_elements.tolist() == pytest.approx(measured, rel=0.3)


def test_nonzero_sensitivity_excludes_zeros():
    model = make_chain(nn.Linear(8, 64, bias=False), nn.ReLU(), nn.Linear(64, 4))
    calibration = build_noise_model(model, torch.randn(64, 16, 8)).calibration
    actual = calibration.sensitivities[calibration.network.index_by_name()["1"]]
    assert (actual.nonzero_elements.sum() / actual.all_elements.sum()).item() == pytest.approx(0.5, abs=0.05)


def test_sensitivity_is_independent_of_output_scale():
    first, last, x = make_conv(), make_conv(4), make_smooth_images(16)
    actual = []
    for scale, offset in ((1, 0), (1000, 5000)):
        torch.manual_seed(0)
        model = Net(
            lambda m, x, scale=scale, offset=offset: m.last(m.first(x).relu()).sin() * scale + offset,
            first=first,
            last=last,
        )
        calibration = build_noise_model(model, x).calibration
        actual.append(calibration.sensitivities[calibration.network.index_by_name()["relu"]].all_elements)
    torch.testing.assert_close(*actual, rtol=0.1, atol=0)


def test_unused_channel_has_small_positive_sensitivity():
    model = make_chain(make_conv(), nn.ReLU(), make_conv(4))
    model[2].weight.data[:, 0] = 0
    calibration = build_noise_model(model, make_smooth_images(16)).calibration
    unused, *others = calibration.sensitivities[calibration.network.index_by_name()["1"]].all_elements
    assert 0 < unused < 0.05 * min(others)
