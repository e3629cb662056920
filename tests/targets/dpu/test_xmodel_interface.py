"""An xmodel's output selection and names, and when a batch is split into several runs."""

import pytest
import torch
from torch import nn

from quantizer import DataError, vitis
from quantizer.formats.xmodel.container import decode_xir_graph, encode_xir_graph
from tests.helpers import quantize
from tests.nets import Net
from tests.targets.dpu.common import assert_xir_loads, quantize_for_dpu

pytestmark = pytest.mark.usefixtures("without_gradients")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.boxes = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1)

    def forward(self, first, second):
        return {"scores": self.scores(first), "boxes": self.boxes(second)}


@pytest.mark.parametrize(
    ("options", "expected_sources"),
    [
        ({"output_names": ["boxes", "scores"]}, {"boxes": "scores", "scores": "boxes"}),
        ({"outputs": ["boxes"]}, {"boxes": "boxes"}),
        ({"outputs": ["boxes", "scores"]}, {"boxes": "boxes", "scores": "scores"}),
        (
            {"outputs": ["scores"], "output_names": {"scores": "logits"}, "input_names": ["a", "b"]},
            {"logits": "scores"},
        ),
    ],
    ids=["swapped_names", "one_output", "reordered", "all_options"],
)
def test_output_options_apply_to_the_file_and_to_deployed(options, expected_sources, tmp_path):
    inputs = torch.randn(4, 3, 5, 5), torch.randn(4, 3, 5, 5)
    q = quantize(TwoHeads(), [inputs], target="dpu", inputs=lambda batch: batch)
    (path,) = q.export(tmp_path / "model.xmodel", **options)
    assert_xir_loads(path)
    assert [op.name for op in decode_xir_graph(path.read_bytes()).outputs] == list(expected_sources)
    expected = {name: q(*inputs)[source] for name, source in expected_sources.items()}
    torch.testing.assert_close(q.deployed(path)(*inputs), expected, rtol=0, atol=0)


def remove_graph_attributes(path):
    graph = decode_xir_graph(path.read_bytes())
    graph.attributes.clear()
    path.write_bytes(encode_xir_graph(graph))


@pytest.mark.parametrize("has_attributes", [True, False])
@pytest.mark.parametrize("mix", [lambda y: y.mean(0, keepdim=True), lambda y: y.softmax(0)], ids=["mean", "softmax"])
def test_a_batch_whose_samples_interact_is_not_split(mix, has_attributes, tmp_path):
    model = Net(lambda m, x: mix(m.head(m.stem(x).relu().mean((2, 3)))), stem=nn.Conv2d(3, 8, 1), head=nn.Linear(8, 4))
    frames = torch.randn(32, 3, 6, 6)
    q = quantize(model, frames.split(4), target="dpu")
    for frame_count in (1, 4):
        (path,) = q.export(tmp_path / "model.xmodel", shapes={"x": [frame_count, 3, 6, 6]})
        if not has_attributes:
            remove_graph_attributes(path)
        torch.testing.assert_close(q.deployed(path)(frames[:frame_count]), q(frames[:frame_count]))
        with pytest.raises(DataError, match=f"takes only {frame_count}x3x6x6"):
            q.deployed(path)(frames[:8])
        with pytest.raises(DataError, match=f"takes only {frame_count}x3x6x6"):
            vitis.run_xmodel(path, frames[:8])


@pytest.mark.parametrize(("batch_size", "has_attributes"), [(1, True), (2, True), (1, False), (2, False)])
def test_a_batch_of_independent_samples_is_split(batch_size, has_attributes, tmp_path):
    x = torch.randn(5, 3, 6, 6)
    q = quantize_for_dpu(Net(lambda m, x: m.conv(x).mean((2, 3)), conv=nn.Conv2d(3, 4, 1)), x)
    (path,) = q.export(tmp_path / "model.xmodel", shapes={"x": [batch_size, 3, 6, 6]})
    if not has_attributes:
        remove_graph_attributes(path)
    assert torch.equal(q.deployed(path)(x), q(x))
