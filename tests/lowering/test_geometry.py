"""Window geometry and kernel rewrites, against torch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from quantizer.lowering.geometry import build_windows, dilate_kernel


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_explicit_padding_reproduces_max_pool(ceil_mode):
    for size, kernel, stride, dilation in itertools.product(range(7, 12), (1, 2, 3, 4), (1, 2, 3, 5), (1, 2)):
        for padding in range(kernel // 2 + 1):
            x = torch.randn(1, 1, size)
            expected = F.max_pool1d(x, kernel, stride, padding, dilation, ceil_mode)
            (window,) = build_windows(1, kernel, stride, padding, dilation, ceil_mode)
            for candidate in (window, window.trim_padding(size)):
                actual = F.max_pool1d(F.pad(x, candidate.padding, value=-math.inf), kernel, stride, 0, dilation)
                assert torch.equal(actual, expected), candidate
                assert candidate.count_outputs(size) == expected.shape[-1]


def test_dilated_kernel_replaces_dilation_and_output_padding():
    x, weight = torch.randn(2, 4, 5, 6), torch.randn(4, 3, 3, 2)
    expected = F.conv_transpose2d(x, weight, stride=(2, 3), padding=1, output_padding=(1, 2), dilation=(2, 1))
    actual = F.conv_transpose2d(x, dilate_kernel(weight, (2, 1), (1, 2)), stride=(2, 3), padding=1)
    torch.testing.assert_close(actual, expected)
