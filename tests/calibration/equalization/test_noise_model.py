"""Compare the noise model with its formulas in docs/noise_model.md, and with the measured rounding error."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantizer.calibration.equalization.noise_terms import NORM_ORDER, ActivationNoise, WeightNoise, make_error_function
from quantizer.calibration.equalization.solve import equalize
from quantizer.calibration.prepare import create_float_layers
from quantizer.calibration.qparams import choose_all_qparams, create_distribution
from quantizer.finetune.ablation import Ablation, Quantizer
from quantizer.resources.process_group import ProcessGroup
from tests.helpers import build_noise_model
from tests.nets import InvertedResidual, make_unbalanced
from tests.samples import make_smooth_images


def compute_norm(x, dim=-1):
    return torch.linalg.vector_norm(x, NORM_ORDER, dim)


def draw_positive(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(shape, generator=generator, dtype=torch.float64) + 0.1 for shape in shapes]


@given(st.integers(0, 10**6))
def test_activation_noise_formula(seed):
    scales, ranges, sensitivity = draw_positive(seed, 5, (2, 5), 5)
    scale = compute_norm(scales * ranges).sum() / 255
    actual = make_error_function([ActivationNoise(torch.arange(5), ranges, sensitivity, 255)])(scales, 1 / scales)
    assert actual.item() == pytest.approx((scale**2 / 12 * (sensitivity / scales**2).sum()).item())


@given(st.integers(0, 10**6), st.booleans())
def test_weight_noise_formula(seed, per_channel):
    scales, weights, variance, sensitivity = draw_positive(seed, 7, (3, 4), 4, 3)
    inputs, outputs = scales.split([4, 3])
    scaled = outputs[:, None] * weights / inputs
    weight_scales = (compute_norm(scaled) if per_channel else compute_norm(scaled.flatten())) / 64
    expected = (weight_scales**2 / 12 * sensitivity / outputs**2).sum() * (variance * inputs**2).sum()
    indices = torch.arange(7)[None].split([4, 3], 1)
    term = WeightNoise(*indices, weights[None] ** NORM_ORDER, 1.0, variance[None], sensitivity[None], 64, per_channel)
    assert make_error_function([term])(scales, 1 / scales).item() == pytest.approx(expected.item())


def estimate_error(terms, scales):
    return make_error_function(terms)(scales, 1 / scales).sqrt().item()


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_predicts_rounding_error_within_a_factor_of_two(target):
    noise = build_noise_model(InvertedResidual().eval(), make_smooth_images(64), target)
    scales, _ = equalize(noise)
    tensors = {x: x for x in noise.calibration.annotation.tensor_bits}
    distributions = {x: create_distribution(noise, x, scales) for x in tensors}
    qparams = choose_all_qparams(noise.calibration, "output", distributions, tensors)
    ablation = Ablation(noise.calibration, scales, qparams, create_float_layers(noise, scales), ProcessGroup())
    for terms, of_weights in ((noise.activations, False), (noise.weights, True)):
        measured = ablation.measure_error({Quantizer(node, of_weights) for node in terms})
        assert 0.5 < estimate_error(terms.values(), scales) / measured < 2


def test_equalization_finds_a_minimum():
    noise = build_noise_model(make_unbalanced(), make_smooth_images(32))
    (scales, _), terms = equalize(noise), [*noise.activations.values(), *noise.weights.values()]
    minimum = estimate_error(terms, scales)
    assert minimum < 0.3 * estimate_error(terms, torch.ones_like(scales))
    index = noise.calibration.scale_groups.get_scale_indices(noise.calibration.network.index_by_name()["expand.0"])
    for _ in range(20):
        perturbed = scales.index_put([index], scales[index] * (0.5 * torch.randn(len(index))).exp())
        assert estimate_error(terms, perturbed) > minimum


def test_one_bit_less_quadruples_weight_noise():
    noise = build_noise_model(InvertedResidual().eval(), make_smooth_images(16), "tensorrt")
    annotation, layer = noise.calibration.annotation, next(iter(noise.weights))
    ones = torch.ones(noise.calibration.scale_groups.scale_count, dtype=torch.float64)
    seven_bit = noise.with_annotation(replace(annotation, layers=dict.fromkeys(annotation.layers, 7)))
    errors = [estimate_error([model.weights[layer]], ones) ** 2 for model in (noise, seven_bit)]
    assert annotation.layers[layer] == 8 and seven_bit.calibration.annotation.layers[layer] == 7
    assert errors[1] / errors[0] == pytest.approx(4, rel=0.01)
