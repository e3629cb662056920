import pytest
import torch

from quantizer.core.qtensor import QuantizedTensor

INT_DATA = torch.tensor([[1, -2, 3, -4, 5], [-128, 127, 0, 1, -1]], dtype=torch.int8)


@pytest.mark.parametrize(
    ("scale", "axis", "block_size", "expected"),
    [
        ([0.5], 0, None, [[0.5, -1, 1.5, -2, 2.5], [-64, 63.5, 0, 0.5, -0.5]]),
        ([1.0, 2], 0, None, [[1, -2, 3, -4, 5], [-256, 254, 0, 2, -2]]),
        ([1.0, 2, 3, 4, 5], 1, None, [[1, -4, 9, -16, 25], [-128, 254, 0, 4, -5]]),
        ([[1.0, 2, 3], [4, 5, 6]], 1, 2, [[1, -2, 6, -8, 15], [-512, 508, 0, 5, -6]]),
    ],
    ids=["per_tensor", "per_row", "per_column", "blocks_with_remainder"],
)
def test_dequantize(scale, axis, block_size, expected):
    assert QuantizedTensor(INT_DATA, torch.tensor(scale), 8, axis, block_size).dequantize().tolist() == expected


def test_selected_rows_keep_their_scales_and_zero_points():
    zero_point = torch.tensor([[1, 0], [127, -1]], dtype=torch.int8)
    weight = QuantizedTensor(INT_DATA, torch.tensor([[1.0, 2], [3, 4]]), 8, 1, 3, zero_point)
    assert weight.dequantize().tolist() == [[0, -3, 2, -8, 10], [-765, 0, -381, 8, 0]]
    assert torch.equal(weight.select_rows(torch.tensor([1, 1, 0])).dequantize(), weight.dequantize()[[1, 1, 0]])
