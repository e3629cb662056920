"""Test which tensors share equalization scales, and that applying the scales changes no output."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer.calibration.equalization.scale_groups import find_scale_groups
from quantizer.calibration.equalization.solve import compute_scale_bounds
from quantizer.calibration.gates import lower_gates
from quantizer.calibration.prepare import create_float_layers, create_quantized_network, insert_rescaling
from quantizer.core.qparams import Grid
from quantizer.graph.layers import from_matrix
from quantizer.graph.nodes import get_argument, get_name
from tests.helpers import annotate_model, build_noise_model, get_sorted_names
from tests.nets import InvertedResidual, Mobile, Net, make_chain, make_conv
from tests.samples import make_images, make_smooth_images


def find_group_members(model, target="onnxruntime", **options):
    annotation = annotate_model(model, make_images(), target)
    groups, members = find_scale_groups(annotation, **options), {}
    for node in groups.channels:
        members.setdefault(tuple(groups.get_groups(node)), []).append(get_name(node))
    return groups, list(members.values())


def test_residual_sum_merges_groups():
    _, members = find_group_members(InvertedResidual().eval())
    assert members == [
        ["x"],
        ["stem.0", "stem.1", "project", "add"],
        ["expand.0", "expand.1"],
        ["depthwise.0", "depthwise.1"],
        ["head"],
    ]


def test_concat_concatenates_groups():
    layers = {"a": make_conv(3, 2), "b": make_conv(3, 5), "head": make_conv(7)}
    groups, _ = find_group_members(Net(lambda m, x: m.head(torch.cat([m.a(x), m.b(x)], 1)), **layers))
    nodes = {get_name(node): node for node in groups.channels}
    assert groups.get_groups(nodes["concat"]) == groups.get_groups(nodes["a"]) + groups.get_groups(nodes["b"])


def test_smooth_activation_groups_depend_on_target():
    model = make_chain(make_conv(), nn.Hardswish(), make_conv(4))
    groups, members = find_group_members(model, "openvino")
    assert ["0"] in members and get_sorted_names(groups.scaled_at) == ["input", "1"] and not groups.smooth
    groups, members = find_group_members(model)
    assert ["0", "1"] in members and get_sorted_names(groups.scaled_at) == ["input"] and not groups.smooth
    assert ("0", "1") in [(get_name(x), get_name(consumer)) for x, consumer in groups.unscaled_at]
    groups, members = find_group_members(model, "dpu")
    assert ["0", "1"] in members and get_sorted_names(groups.smooth) == ["1"]


@pytest.mark.parametrize(("calls", "untie_weights", "is_tied"), [(2, True, False), (2, False, True), (5, True, True)])
def test_tied_layers_have_no_scales(calls, untie_weights, is_tied):
    groups, _ = find_group_members(make_chain(*[make_conv(3, 3), nn.ReLU()] * calls), untie_weights=untie_weights)
    assert len(groups.tied) == calls * is_tied and groups.tied.isdisjoint(groups.channels)


@functools.cache
def build_mobile_noise():
    return build_noise_model(Mobile().eval(), make_smooth_images(16))


@given(st.integers(0, 10**6))
@settings(max_examples=10)
def test_scales_within_bounds_preserve_outputs(seed):
    noise, x = build_mobile_noise(), make_smooth_images(16)
    calibration = noise.calibration
    drawn = (
        torch.randn(calibration.scale_groups.scale_count, generator=torch.Generator().manual_seed(seed)).double().exp()
    )
    scales, network = drawn.clamp(*compute_scale_bounds(noise)), create_quantized_network(calibration.annotation)
    copies = insert_rescaling(network, calibration, scales, x.device)
    network.qparams = {get_name(copy): Grid(1, 0, 8, signed=False) for copy in copies.values()}
    lower_gates(network, calibration.annotation)
    network.qparams = {}
    for name, layer in create_float_layers(noise, scales).items():
        node = network.index_by_name()[name]
        network.set_constant(get_argument(node, "weight"), from_matrix(node, layer.compute_matrix()))
        network.set_constant(get_argument(node, "bias"), layer.compute_bias())
    torch.testing.assert_close(network.run([x])[0], calibration.network.run([x])[0], rtol=1e-4, atol=1e-5)
