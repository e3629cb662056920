"""A change to an attribute of the result takes effect or raises."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from quantizer import OptionError, load, quantize
from tests.detectors import build_detector, draw_image_lists

pytestmark = pytest.mark.usefixtures("without_gradients")


@dataclasses.dataclass
class Config:
    gain: float = 2.0


class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layer, self.config, self.floor, self.limits = nn.Linear(8, 4), config, -1.0, {"max": 3.0}
        self.register_buffer("offset", torch.tensor(0.5))

    def forward(self, x):
        return (self.layer(x) * self.config.gain + self.offset).clamp(self.floor, self.limits["max"])

    def set_floor(self, floor):
        self.floor = floor


class Scorer(nn.Module):
    def __init__(self, in_parts):
        super().__init__()
        self.config = Config()
        self.head, self.in_parts, self.threshold, self.top_count, self.call_count = Head(self.config), in_parts, 0, 1, 0

    def forward(self, x):
        scores = self.head(-x if self.in_parts and x.max() < 0 else x)
        return scores.clamp_min(self.threshold)

    def set_threshold(self, threshold):
        self.threshold = threshold

    def predict(self, x):
        self.call_count += 1
        return self(x).topk(self.top_count).indices

    def run_with_floor(self, x, floor):
        previous, self.head.floor = self.head.floor, floor
        try:
            return self(x)
        finally:
            self.head.floor = previous


def build_versions(in_parts, directory):
    model, x = Scorer(in_parts).eval(), torch.randn(32, 8)
    q = quantize(model, [x], progress=False)
    assert list(q.parts) == ["head" if in_parts else ""]
    q.save(directory)
    return model, x, [copy.deepcopy(q), load(directory, model), q.deployed(), q]


def test_attribute_of_the_code_around_the_parts_takes_effect(tmp_path):
    model, x, versions = build_versions(True, tmp_path)
    for q in versions:
        assert q(x).min() == 0
        q.threshold = 0.25
        assert q(x).min() == q.threshold == 0.25
        q.set_threshold(0.5)
        assert q(x).min() == 0.5
    assert versions[-1].deployed()(x).min() == 0.5
    assert model.threshold == 0


def test_attribute_of_a_whole_graph_raises(tmp_path):
    _, _, versions = build_versions(False, tmp_path)
    for q in (*versions, load(tmp_path), load(tmp_path).deployed()):
        with pytest.raises(OptionError, match="threshold cannot be"):
            q.threshold = 0.25
    for q in versions:
        with pytest.raises(OptionError, match="threshold cannot be changed"):
            q.set_threshold(0.25)
        assert q.threshold == 0
        q.threshold = 0.0


@pytest.mark.parametrize("in_parts", [False, True])
def test_nested_change_raises_and_is_undone(in_parts, tmp_path):
    model, x, versions = build_versions(in_parts, tmp_path)
    changes = [
        lambda q: setattr(q.head, "floor", 0.5),
        lambda q: q.head.set_floor(0.5),
        lambda q: q.run_with_floor(x, 0.5),
        lambda q: setattr(q.config, "gain", 3.0),
        lambda q: setattr(q, "head", nn.Identity()),
        lambda q: setattr(q.head, "layer", nn.Identity()),
        lambda q: setattr(q.head, "offset", torch.tensor(1.0)),
        lambda q: delattr(q.head, "floor"),
        lambda q: q.head.layer.bias.data.zero_(),
        lambda q: setattr(q.head.layer.bias, "data", torch.zeros(4)),
        lambda q: (q.head.limits.update(max=1.0), q(x)),
        lambda q: (q.head.offset.fill_(1.0), q(x)),
    ]
    float_result = model(x)
    for q in versions:
        expected = q(x)
        for change in changes:
            with pytest.raises(OptionError, match="cannot be changed"):
                change(q)
            assert torch.equal(q(x), expected)
        assert (q.head.floor, q.config, q.head.limits, q.head.offset) == (-1, Config(), {"max": 3}, 0.5)
    versions[-1].head.limits["max"] = 1.0
    with pytest.raises(OptionError, match=r"head\.limits"):
        versions[-1].export(tmp_path / "model.onnx")
    assert torch.equal(model(x), float_result)


@pytest.mark.parametrize("in_parts", [False, True])
def test_attribute_that_no_graph_reads_takes_effect(in_parts, tmp_path):
    _, x, versions = build_versions(in_parts, tmp_path)
    for q in versions:
        q.top_count, q.head.description = 3, "scores"
        assert q.predict(x).shape == (32, 3)
        assert (q.call_count, q.head.description) == (1, "scores")
        assert isinstance(q.head, Head) and dataclasses.asdict(q.config) == {"gain": 2.0}
        config = copy.deepcopy(q.config)
        config.gain = 1.0
        assert type(config) is Config and q.config.gain == 2


class Table(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, table = nn.Linear(8, 4), torch.randn(2048, 4)
        if kind == "buffer":
            self.register_buffer("table", table)
        else:
            self.table = table.numpy() if kind == "array" else table

    def forward(self, x):
        return self.layer(x) + torch.as_tensor(self.table[0])


@pytest.mark.parametrize("kind", ["buffer", "tensor", "array"])
def test_in_place_edit_of_a_large_tensor_raises_until_it_is_restored(kind):
    model, x = Table(kind), torch.randn(32, 8)
    quantized = quantize(model, [x], progress=False)
    for q in (copy.deepcopy(quantized), quantized.deployed(), quantized):
        expected = q(x)
        q.table[0] += 1
        for _ in range(2):
            with pytest.raises(OptionError, match=r"table cannot be changed.*restore its values"):
                q(x)
        q.table[0] = model.table[0]
        assert torch.equal(q(x), expected)


def test_setting_that_the_code_passes_into_a_part_raises():
    class Passing(Scorer):
        def forward(self, x):
            self.head.floor = self.threshold
            return self.head(-x if x.max() < 0 else x)

    x = torch.randn(32, 8)
    q = quantize(Passing(True), [x], progress=False)
    assert q(x).min() == 0
    with pytest.raises(OptionError, match="threshold cannot be changed"):
        q.threshold = 0.5


def test_thresholds_of_a_detector_raise():
    batches = draw_image_lists()[:2]
    q = quantize(build_detector("ssd"), batches, inputs=lambda batch: (batch,), finetune=None, progress=False)
    assert list(q.parts) == [""]
    for name in ("score_thresh", "nms_thresh", "detections_per_img"):
        with pytest.raises(OptionError, match=f"{name} cannot be changed"):
            setattr(q, name, 1)
    with pytest.raises(OptionError, match=r"transform\.image_mean"):
        q.transform.image_mean = [0.0, 0.0, 0.0]
