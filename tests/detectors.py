"""Small torchvision detectors with random weights, and a comparison of their results."""

import pytest
import torch
from torch import nn

detection = pytest.importorskip("torchvision.models.detection")
ops = pytest.importorskip("torchvision.ops")


class Pyramid(nn.Module):
    """A backbone with feature maps at strides 4 and 8."""

    def __init__(self, out_channels):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
        self.out_channels = out_channels

    def forward(self, x):
        fine = self.first(x)
        return {"0": fine, "1": self.second(fine)}


def build_detector(name, score_threshold=0.05):
    """Return a detector whose scores are spread widely enough for their order to survive quantization."""
    sizes = {"min_size": 48, "max_size": 80}
    anchors = detection.anchor_utils.AnchorGenerator(((8,), (24,)), ((1.0,),) * 2)
    if name == "ssd":
        boxes = detection.anchor_utils.DefaultBoxGenerator([[2], [2]])
        model = detection.ssd.SSD(Pyramid([8, 8]), boxes, (32, 32), num_classes=3, score_thresh=score_threshold)
    elif name == "retinanet":
        model = detection.RetinaNet(Pyramid(8), 3, anchor_generator=anchors, score_thresh=score_threshold, **sizes)
    else:
        model = detection.FasterRCNN(
            Pyramid(8),
            rpn_anchor_generator=anchors,
            rpn_post_nms_top_n_test=40,
            box_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=16, canonical_level=3),
            box_head=detection.faster_rcnn.TwoMLPHead(72, 32),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 3),
            box_score_thresh=score_threshold,
            **sizes,
        )
    for path, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
            nn.init.zeros_(module.bias)
            module.weight.data *= 0.1 if "bbox" in path or "regression_head.module_list" in path else 1
    return model.eval()


def compute_recall(actual, expected):
    """Return the fraction of the expected detections that have one of the same class within a pixel."""
    is_near = (expected["boxes"][:, None] - actual["boxes"]).abs().amax(2) < 1
    matches = is_near & (expected["labels"][:, None] == actual["labels"])
    return (matches & ((expected["scores"][:, None] - actual["scores"]).abs() < 0.05)).any(1).float().mean().item()


def draw_image_lists(device=None):
    """Return calibration batches of 1 to 3 images, of different sizes."""
    sizes = [[(40 + 8 * index, 64 - 3 * position) for position in range(1 + index % 3)] for index in range(6)]
    return [[torch.rand(3, *size, device=device) for size in batch] for batch in sizes]
