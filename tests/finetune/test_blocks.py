"""The solvers for block-wise weights."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from quantizer.core.spec import TensorSpec
from quantizer.finetune.solvers.blocks import round_blocks_with_hessian, round_without_data
from quantizer.finetune.solvers.ridge import Hessian

SEEDS = st.integers(0, 10**6)


def make_problem(seed, column_count, block_size):
    torch.manual_seed(seed)
    x = (torch.randn(1, 600, 4) @ torch.randn(4, column_count) + torch.randn(1, 600, column_count)).mul_(
        torch.rand(column_count) + 0.5
    )
    return x, torch.randn(1, 64, column_count), Hessian.from_matrices(x.mT @ x / 600, block_size)


@given(SEEDS, st.integers(2, 8), st.booleans(), st.integers(33, 80))
def test_gptq_beats_nearest_rounding_within_the_integer_range(seed, bits, symmetric, column_count):
    x, weights, hessian = make_problem(seed, column_count, 16)
    spec = TensorSpec(bits, symmetric=symmetric, per_channel=True, block_size=16, half_precision_scales=symmetric)
    weights[0, 0], weights[0, 1] = 0, weights[0, 1].abs()
    results = round_blocks_with_hessian(weights, hessian, spec, 6), round_without_data(weights, spec, None)
    for result in results:
        assert spec.quant_min <= result.int_data.min().item() and result.int_data.max().item() <= spec.quant_max
        assert (result.scale > 0).all() and not result.dequantize()[0, 0].any()
        assert (
            (result.zero_point is None)
            == symmetric
            == torch.equal(result.scale.half().bfloat16().float(), result.scale)
        )
    fitted, nearest = ((x @ (result.dequantize() - weights).mT).norm() for result in results)
    assert fitted < 0.85 * nearest


@given(SEEDS)
def test_more_scale_candidates_reduce_the_error(seed):
    x, weights, hessian = make_problem(seed, 128, 32)
    spec = TensorSpec(4, symmetric=False, per_channel=True, block_size=32)
    few, many = (round_blocks_with_hessian(weights, hessian, spec, count).dequantize() for count in (1, 16))
    assert (x @ (many - weights).mT).norm() < 0.97 * (x @ (few - weights).mT).norm()


def test_hessian_keeps_blocks_of_equal_sums_together():
    order = Hessian.from_matrices(torch.tensor([2.0, 1, 1, 2, 0.5]).diag()[None], 2).order
    assert order.tolist() == [[4, 1, 0, 2, 3]]
