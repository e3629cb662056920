"""Equivalents of the torchvision functions that branch on a data-dependent size or convert a dynamic size to float."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.capture.opaque_ops import BATCHED_NMS_PROXY
from quantizer.graph.capture.torch_compat import get_size_hint


def has_detection_modules(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("torchvision.models.detection.") for module in model.modules())


def _trace_batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return BATCHED_NMS_PROXY(boxes, scores, idxs, iou_threshold)


def _batch_images(transform: nn.Module, images: Sequence[Tensor], size_divisible: int = 32) -> Tensor:
    """Pad `images` to a common height and width that are multiples of `size_divisible`, and stack them."""
    shapes: list[Any] = [image.shape for image in images]
    largest = (functools.reduce(torch.sym_max, [shape[dim] for shape in shapes]) for dim in (1, 2))
    height, width = ((size + size_divisible - 1) // size_divisible * size_divisible for size in largest)
    padded = [nn.functional.pad(x[None], [0, width - x.shape[2], 0, height - x.shape[1]]) for x in images]
    return torch.cat(padded) if len(padded) > 1 else padded[0]


def _decode_boxes(coder: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    """Apply the regression outputs `rel_codes` to `boxes`, of which there may be none."""
    return coder.decode_single(rel_codes, torch.cat(list(boxes))).unflatten(1, (-1, 4))


def _flatten_anchors(layer: Tensor, batch_size: int, anchor_count: int, channel_count: int, *size: int) -> Tensor:
    """Reshape [N, A * C, H, W] to [N, H * W * A, C], without the divisions by H * W that slow tracing down."""
    return layer.unflatten(1, (-1, channel_count)).permute(0, 3, 4, 1, 2).flatten(1, 3)


def _setup_scales(
    features: Sequence[Tensor], image_shapes: Sequence[Sequence[int]], canonical_scale: int, canonical_level: int
) -> tuple[list[float], Any]:
    """Infer each feature map's scale from the example's sizes. The module also keeps those of its first call."""
    from torchvision.ops.poolers import LevelMapper

    image_height = max(get_size_hint(shape[0]) for shape in image_shapes)
    levels = [-round(math.log2(get_size_hint(feature.shape[-2]) / image_height)) for feature in features]
    return [2.0**-level for level in levels], LevelMapper(levels[0], levels[-1], canonical_scale, canonical_level)


SUBSTITUTES: dict[str, Callable[..., Any]] = {  # by the qualified name of the original function
    "torchvision.ops.boxes.batched_nms": _trace_batched_nms,
    "torchvision.ops.poolers._setup_scales": _setup_scales,
    "torchvision.models.detection.transform.GeneralizedRCNNTransform.batch_images": _batch_images,
    "torchvision.models.detection._utils.BoxCoder.decode": _decode_boxes,
    "torchvision.models.detection.rpn.permute_and_flatten": _flatten_anchors,
}
