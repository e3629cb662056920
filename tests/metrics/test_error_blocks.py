"""Slicing and buffering do not change the measured error."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantizer.metrics import output_error
from quantizer.metrics.output_error import ErrorAccumulator


def measure_error(actual, expected):
    accumulator = ErrorAccumulator()
    accumulator.add([[actual]], [expected], len(expected))
    return accumulator.compute_error()


@settings(max_examples=40)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.sampled_from([None, math.nan, math.inf]), st.booleans())
def test_slice_size_does_not_change_the_error(shape, invalid_value, is_expected_invalid):
    expected = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    actual = 1.01 * expected
    if invalid_value is not None:
        for tensor in (actual, expected)[: 1 + is_expected_invalid]:
            tensor.view(-1)[-1] = invalid_value
    unsliced = measure_error(actual, expected)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(output_error, "_SLICE_ELEMENTS", 2)
        assert measure_error(actual, expected) == pytest.approx(unsliced, rel=1e-6)
    assert (unsliced >= 1) == (invalid_value is not None and not is_expected_invalid)


def test_buffered_copy_ignores_later_writes():
    expected = torch.randn(4, 3)
    actual, accumulator = 1.01 * expected, ErrorAccumulator()
    error = measure_error(actual, expected)
    accumulator.add([[actual]], [expected], len(expected), copy=True)
    actual.zero_()
    expected.neg_()
    assert accumulator.compute_error() == error
