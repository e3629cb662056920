import pytest
import torch

from quantizer.validation.output_distances import OutputComparison


def make_detections(*rows):
    table = torch.tensor(rows).view(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}


def test_detections_are_matched_in_any_order():
    near, far, low_score = [0, 0, 10, 10, 0.9, 1], [50, 50, 60, 60, 0.8, 2], [5, 5, 9, 9, 0.1, 1]
    expected = [
        make_detections(near, far, low_score),
        make_detections(near),
        make_detections(near),
        make_detections(near),
    ]
    shifted, other_class = [6, 0, 16, 10, 0.9, 1], [0, 0, 10, 10, 0.9, 2]
    actual = [
        make_detections(far, [1, 0, 10, 10, 0.6, 1]),
        make_detections(shifted),
        make_detections(other_class),
        make_detections(),
    ]
    comparison = OutputComparison()
    comparison.add(actual, expected, 4)
    assert comparison.format_lines() == ["Detections kept: 2 of the 5 that float scores above 0.5"]


def test_each_output_is_scored_by_its_kind():
    x, comparison = torch.tensor([[-1.0], [1.0]]).repeat(200, 1), OutputComparison()
    expected = {"depth": x, "class": torch.zeros(400, dtype=torch.long), "kept": x[:3]}
    comparison.add({"depth": x + 0.1, "class": (torch.arange(400) < 100).long(), "kept": x[:2]}, expected, 400)
    depth, classes, kept = comparison.format_lines()
    assert float(depth.removeprefix("depth: error of ").partition("%")[0]) == pytest.approx(10, rel=0.01)
    assert classes == "class: 25.00% of its values differ from float"
    assert kept == "kept: not comparable with float on 400 samples"
