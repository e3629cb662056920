import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from quantizer.core.qparams import Grid, quantize_to_range
from quantizer.core.spec import TensorSpec
from quantizer.finetune.solvers import patches, refinement
from quantizer.finetune.solvers.gptq import choose_initial_scale, round_kernels, round_with_hessian, run_gptq
from quantizer.finetune.solvers.patches import LayerSamples
from quantizer.finetune.solvers.ridge import Hessian
from quantizer.finetune.solvers.rounding import search_scale
from quantizer.graph import build
from quantizer.graph.kernels import has_int8_kernels
from quantizer.graph.layers import extract_patches, from_matrix, to_matrix, to_rows
from tests.helpers import measure_unseen_error, quantize_smooth
from tests.nets import InvertedResidual

SEEDS = st.integers(0, 10**6)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("half_even", [-2, -2, 0, 0, 2, 2]), ("half_up", [-2, -1, 0, 1, 2, 3]), ("half_away", [-3, -2, -1, 1, 2, 3])],
)
def test_rounding_ties(rounding, expected):
    assert quantize_to_range(torch.arange(-2.5, 3), 1.0, -128, 127, rounding).tolist() == expected


@given(SEEDS, st.floats(1e-4, 1e3), st.integers(0, 255))
def test_fake_quantize_is_idempotent_and_within_half_a_scale(seed, scale, zero_point):
    qparams = Grid(scale, zero_point, 8, signed=False)
    x = torch.randn(200, generator=torch.Generator().manual_seed(seed)) * scale * 150
    before = x.clone()
    y = qparams.fake_quantize(x)
    assert torch.equal(x, before)
    assert torch.equal(qparams.fake_quantize(y), y)
    assert (y - x.clamp(*qparams.value_range)).abs().max() <= qparams.scale * 0.5001
    assert qparams.fake_quantize(torch.tensor([3e9, 0.0])).tolist() == pytest.approx([qparams.value_range[1], 0])


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2),
        lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), groups=2),
        lambda: nn.Conv2d(4, 8, 3, padding=1, groups=4),
        lambda: nn.Conv2d(4, 6, 1, stride=2),
        lambda: nn.Conv3d(4, 2, 2, padding=1),
        lambda: nn.ConvTranspose1d(4, 6, 4, stride=2, padding=1),
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2, dilation=2),
        lambda: nn.ConvTranspose3d(4, 2, 2, stride=2),
    ],
)
def test_patches_times_matrix_equals_layer(layer):
    layer = layer()
    x = torch.randn(2, 4, *[5] * len(layer.kernel_size))
    node = build(layer, x).layer_nodes[0]
    y, weight = layer(x).detach(), layer.weight.detach()
    matrix = to_matrix(node, weight)
    patch_rows = extract_patches(node, x, y.shape, torch.arange(len(to_rows(y, 1))), 0)
    product = (patch_rows.transpose(0, 1) @ matrix.mT).transpose(0, 1).flatten(1) + layer.bias.detach()
    torch.testing.assert_close(product, to_rows(y, 1), atol=1e-5, rtol=1e-5)
    assert torch.equal(from_matrix(node, matrix), weight)


@pytest.mark.parametrize("integer_kernels", [False, True])
@pytest.mark.parametrize(("groups", "column_count"), [(1, 900), (1, 20), (5, 9)])
def test_products_equal_float64(groups, column_count, integer_kernels, monkeypatch):
    if integer_kernels and not has_int8_kernels(torch.device("cpu")):
        pytest.skip("needs VNNI")
    monkeypatch.setattr(patches, "has_int8_kernels", lambda _: integer_kernels)
    int_data = torch.randint(-128, 128, (groups, 301, column_count), dtype=torch.int8)
    sample, x = LayerSamples(int_data, -100, 0.03, torch.randn(groups, 301, 7)), (int_data.double() + 100) * 0.03
    matrix, bias, center = torch.randn(groups, 7, column_count), torch.randn(groups, 7), x.mean(1) + 0.1
    pairs = [
        (sample.input_sum, x.sum(1)),
        (sample.compute_gram(center.float()), (x - center[:, None]).mT @ (x - center[:, None])),
        (sample.compute_outputs(matrix, bias), x @ matrix.double().mT + bias[:, None]),
    ]
    for actual, expected in pairs:
        assert (actual - expected).norm() < 2e-4 * expected.norm()
    approximate, exact = sample.compute_outputs(matrix, bias, approximate=True), pairs[-1][1]
    assert (approximate - exact).norm() < 0.015 * (exact - exact.mean(1, keepdim=True)).norm()
    # Rounding the noise to 8 bits changes a correlation by 1% of its sampling error.
    sampling_error = ((x - x.mean(1, keepdim=True)).mT @ sample.targets.double()).norm()
    error = (sample.correlate_inputs(sample.targets) - x.mT @ sample.targets.double()).norm()
    assert error < (0.015 if integer_kernels else 2e-4) * sampling_error


def test_int8_and_float_kernels_give_equal_error(monkeypatch):
    model = InvertedResidual().eval()
    fast = quantize_smooth(model)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert not has_int8_kernels(torch.device("cpu"))
    assert measure_unseen_error(quantize_smooth(model), model) == pytest.approx(
        measure_unseen_error(fast, model), rel=0.1
    )


@given(SEEDS, st.sampled_from([(1, 150), (12, 9)]))
def test_gptq_beats_nearest_rounding_on_correlated_inputs(seed, shape):
    torch.manual_seed(seed)
    groups, column_count = shape
    x = torch.randn(groups, 400, 1) + 0.3 * torch.randn(groups, 400, column_count)
    hessian, spec = Hessian.from_matrices(x.mT @ x / 400), TensorSpec(4, per_channel=True)
    weights = torch.rand(groups, 40, column_count) * 12 - 6
    rounded_values = hessian.unsort_columns(run_gptq(hessian.sort_columns(weights), hessian.factor, spec))
    assert torch.equal(rounded_values, rounded_values.round().clamp(-8, 7))
    assert (x @ (rounded_values - weights).mT).norm() < 0.75 * (x @ (weights.round() - weights).mT).norm()


def test_batched_solve_equals_per_group_solve():
    x, weights = torch.randn(4, 50, 9) * torch.rand(4, 1, 9), torch.randn(4, 3, 9) * 3

    def round_weights(x, weights):
        hessian = Hessian.from_matrices(x.mT @ x)
        return hessian.unsort_columns(
            run_gptq(hessian.sort_columns(weights), hessian.factor, TensorSpec(4, per_channel=True))
        )

    assert torch.equal(
        round_weights(x, weights), torch.cat([round_weights(x[g, None], weights[g, None]) for g in range(4)])
    )


def test_errors_within_a_kernel_cancel():
    weights = torch.randn(1, 20, 9 * 6) * 10
    rounded = (round_kernels(weights, 9, TensorSpec()), weights.round())
    actual, nearest = ((rounded_values - weights).unflatten(2, (9, 6)).sum(2).norm() for rounded_values in rounded)
    assert actual < 0.6 * nearest


def test_scale_search_ignores_inactive_inputs():
    matrix, columns = torch.randn(1, 8, 64), torch.ones(1, 64)
    matrix[..., 0], columns[:, 0] = 6, 0
    spec, outputs = TensorSpec(4, per_channel=True), torch.ones(1, 8)
    assert (search_scale(matrix, spec, columns, outputs) < search_scale(matrix, spec, columns + 1e3, outputs)).all()


@given(SEEDS, st.sampled_from([(1, 100), (6, 9)]))
def test_rounding_again_never_raises_the_error(seed, shape):
    torch.manual_seed(seed)
    groups, column_count = shape
    x = torch.randn(groups, 300, 3) @ torch.randn(groups, 3, column_count) + torch.randn(groups, 300, column_count)
    weights, hessian = torch.randn(groups, 20, column_count), Hessian.from_matrices(x.mT @ x / 300)
    errors = []
    spec = TensorSpec(3, per_channel=True)
    for passes in (0, 2):
        start = choose_initial_scale(weights, hessian, spec, torch.ones(groups, 20), macs=0)
        rounded_values, scale = round_with_hessian(weights, hessian, spec, *start, passes)
        assert torch.equal(rounded_values, rounded_values.round().clamp(-4, 3))
        errors.append((x @ (rounded_values * scale - weights).mT).norm(dim=1))
    assert (errors[1] <= errors[0] * 1.0001).all()
    assert errors[1].sum() < errors[0].sum()


@given(SEEDS, st.sampled_from([2.0, float("inf")]))
def test_refinement_lowers_the_error_after_a_relu(seed, limit):
    torch.manual_seed(seed)
    # The least-squares prediction of sparse targets: it has their mean, and the noise is independent of it.
    centered, mean = torch.randn(2, 4000, 3), torch.full((2, 3), -1.0)
    targets = centered + mean[:, None] + torch.randn_like(centered)
    moments = refinement.compute_moments(centered, mean, targets, limit)
    gain, shift = refinement.solve_gain_and_shift(moments, with_gain=True)
    before, after = (
        refinement.compute_errors(outputs, targets, limit).sum(1)
        for outputs in (centered + mean[:, None], centered * (1 + gain[:, None]) + (mean + shift)[:, None])
    )
    assert (after < before).all() and after.sum() < 0.98 * before.sum()
    assert not refinement.solve_gain_and_shift(moments, with_gain=False)[0].any()
