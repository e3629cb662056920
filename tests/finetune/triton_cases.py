"""Solve the same problems with the Triton kernels and with the torch paths.

Run as a module under TRITON_INTERPRET=1, it prints the fraction of differing values for each case, as JSON.
"""

import json
import warnings
from functools import partial
from unittest import mock

import torch

from quantizer.core.spec import TensorSpec
from quantizer.finetune.solvers import kernel_launch
from quantizer.finetune.solvers.blocks import round_blocks_with_hessian
from quantizer.finetune.solvers.gptq import round_kernels, round_with_hessian
from quantizer.finetune.solvers.ridge import Hessian


def make_problem(shape, device, block_size=None):
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator)
    groups, _, columns = shape
    x = draw(groups, 300, 4) @ draw(4, columns) + draw(groups, 300, columns)
    matrix = draw(shape)
    matrix[0, 0], matrix[0, 1] = 0, matrix[0, 1].abs()
    return matrix.to(device), Hessian.from_matrices((x.mT @ x / 300).to(device), block_size)


def solve_rows(shape, bits, count, passes, device):
    matrix, hessian = make_problem(shape, device)
    scale = matrix.new_full((*shape[:2], 1), 2.5 / 2 ** (bits - 1))  # which clips some weights
    return round_with_hessian(matrix, hessian, TensorSpec(bits, per_channel=True), scale, count, passes)


def solve_ties(device):
    values = torch.arange(-13.5, 13, device=device)[: 3 * 8].view(1, 8, 3)
    return [round_kernels(values, 3, TensorSpec(4))]


def solve_blocks(shape, spec, count, device):
    result = round_blocks_with_hessian(*make_problem(shape, device, spec.block_size), spec, count)
    return [x for x in (result.int_data, result.scale, result.zero_point) if x is not None]


CASES = {
    "rows": partial(solve_rows, (1, 12, 134), 8, 1, 0),
    "groups with scale search and descent": partial(solve_rows, (2, 7, 5), 4, 3, 1),
    "ties": solve_ties,
    "blocks": partial(solve_blocks, (1, 20, 20), TensorSpec(4, symmetric=False, per_channel=True, block_size=8), 3),
    "blocks with half scales": partial(
        solve_blocks, (1, 12, 24), TensorSpec(4, per_channel=True, block_size=12, half_precision_scales=True), 3
    ),
}


def measure_difference(name, device):
    """Return the largest fraction of values, over the results of a case, in which the two paths differ."""
    with mock.patch.object(kernel_launch, "can_use_triton", return_value=False):
        expected = CASES[name](device)
    with mock.patch.object(kernel_launch, "can_use_triton", return_value=True) as gate, warnings.catch_warnings():
        warnings.filterwarnings("error", "Triton cannot")
        actual = CASES[name](device)
    assert gate.called and not kernel_launch._failed_kernels
    pairs = zip(actual, expected, strict=True)
    return max((~torch.isclose(a.float(), b.float(), rtol=1e-5, atol=0)).float().mean().item() for a, b in pairs)


if __name__ == "__main__":
    from quantizer.finetune.solvers import triton_kernels

    triton_kernels.OUTPUT_TILE = 16  # as on a GPU, so that a launch has several programs
    print(json.dumps({name: measure_difference(name, "cpu") for name in CASES}))
