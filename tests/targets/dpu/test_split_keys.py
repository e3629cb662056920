"""Node numbers after a chunk or a split, which Vitis AI traces as slices. The `chunk` fixture is its real output."""

import json

import pytest
import torch
from torch import nn

from quantizer import ExportError, vitis
from tests.nets import Net
from tests.targets.dpu.common import quantize_for_dpu

pytestmark = pytest.mark.usefixtures("without_gradients")


def quantize_with(operation, channel_count):
    """Return a model with `operation` between two convolutions, its quantized model and its input."""
    model = Net(lambda m, x: m.head(operation(m.stem(x))), stem=nn.Conv2d(3, 6, 1), head=nn.Conv2d(channel_count, 2, 1))
    x = torch.randn(8, 3, 4, 4)
    return model, quantize_for_dpu(model, x, finetune=None), x


def read_output_keys(directory):
    return list(json.loads((directory / "quant_info.json").read_text())["output"])


@pytest.mark.parametrize(
    ("split", "node_count"),
    [
        (lambda y: y.chunk(2, 1), 3),
        (lambda y: torch.chunk(y, 3, dim=1), 4),
        (lambda y: y.chunk(4, 1), 4),  # six channels give only three slices
        (lambda y: y.split(4, 1), 3),
        (lambda y: torch.split(y, [1, 2, 3], dim=1), 3),
        (lambda y: y.split((2, 4), 1), 2),
    ],
)
def test_each_slice_and_the_axis_size_are_counted(split, node_count, tmp_path):
    model, q, x = quantize_with(lambda y: torch.cat(split(y)[::-1], 1), 6)
    vitis.write_files(q, tmp_path, model)
    assert read_output_keys(tmp_path)[-2:] == [
        f"Net::nndct_concat_{2 + node_count}",
        f"Net::nndct_conv2d_{3 + node_count}",
    ]
    assert torch.equal(vitis.read_files(tmp_path, model, x)(x), q(x))


@pytest.mark.parametrize(("index", "expected_number"), [(0, 3), (1, 4)])
def test_unused_slices_are_not_counted(index, expected_number, tmp_path):
    model, q, _ = quantize_with(lambda y: y.chunk(2, 1)[index], 3)
    vitis.write_files(q, tmp_path, model)
    assert read_output_keys(tmp_path)[-1] == f"Net::nndct_conv2d_{expected_number}"


@pytest.mark.parametrize(
    "split",
    [
        lambda y: [item.unsqueeze(1) for item in y.unbind(1)],
        lambda y: y.split_with_sizes([2, 4], 1),
        lambda y: y[:, :, 1:].chunk(2, 1),
        lambda y: [item[:, :, 1:] for item in y.chunk(2, 1)],
    ],
    ids=["unbind", "split_with_sizes", "chunk_of_slice", "slice_of_chunk"],
)
def test_an_unknown_node_count_is_rejected(split, tmp_path):
    model, q, _ = quantize_with(lambda y: torch.cat(split(y)[::-1], 1), 6)
    with pytest.raises(ExportError, match="may become several nodes"):
        vitis.write_files(q, tmp_path, model)
    assert not list(tmp_path.iterdir())
