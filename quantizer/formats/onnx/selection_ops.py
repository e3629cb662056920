"""ONNX translations for selection by value: masks, sorting, extrema, NMS and RoI pools. All accept zero rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from quantizer.formats.onnx.any_type_ops import write_index, write_nonzero, write_where
from quantizer.formats.onnx.writer import Value, Writer, write_size
from quantizer.graph.nodes import get_argument
from quantizer.graph.ops import SIZE, SLICE, get_op, key_by_op
from quantizer.lowering.unsupported import require_supported

_UNLIMITED = 2**31 - 1  # boxes; OpenVINO and TensorRT read this input as int32


def _write_topk(w: Writer, x: Value, k: Any, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    require_supported(x.ndim)
    values, indices = w.add_multi_output_op("TopK", 2, x, [k], axis=dim, largest=int(largest))
    return values, indices.with_type(torch.int64, x.example_shape)


def _write_sort(w: Writer, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    require_supported(x.ndim)
    return _write_topk(w, x, write_size(w, x, dim), dim, descending)  # TopK puts the lower index first in a tie


def _write_extremum_index(suffix: str, w: Writer, x: Value, dim: Any, keepdim: bool = False) -> Value:
    require_supported(dim is not None and x.ndim)
    return w.add_op(f"Arg{suffix}", x, dtype=torch.int64, axis=dim % x.ndim, keepdims=int(keepdim))


def _write_extremum(suffix: str, w: Writer, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):  # the overload for two tensors
        return w.add_op(suffix, x, dim)
    require_supported(x.ndim)
    if dim is None:
        return w.add_op(f"Reduce{suffix}", x, keepdims=0)
    values = w.add_op(f"Reduce{suffix}", x, [dim % x.ndim], keepdims=int(keepdim))
    return values, _write_extremum_index(suffix, w, x, dim, keepdim)


def _write_masked_select(w: Writer, x: Value, mask: Value) -> Value:
    require_supported(x.example_shape == mask.example_shape and x.ndim)
    return write_index(w, x, [mask])


def _write_index_put(w: Writer, x: Value, indices: Sequence[Any], rows: Value, accumulate: bool = False) -> Value:
    index = indices[0]
    require_supported(len(indices) == 1 and not accumulate and index is not None and index.dtype is torch.int64)
    require_supported(index.ndim == 1 and rows.dtype is x.dtype and rows.ndim == x.ndim)
    require_supported(rows.example_shape == (*index.example_shape, *x.example_shape[1:]))
    return w.add_op("ScatterND", x, w.add_op("Unsqueeze", index, [1]), rows)


def _write_nms(w: Writer, boxes: Value, scores: Value, iou_threshold: float, *, limit: int = _UNLIMITED) -> Value:
    # In torchvision an inverted box overlaps nothing. ONNX would swap its corners, so it gets an area of zero.
    start, end = boxes.slice(1, 0, 2), boxes.slice(1, 2, 4)
    corners = w.add_op("Concat", start, w.add_op("Max", start, end), axis=1)
    batched = w.add_op("Unsqueeze", corners, [0]), w.add_op("Unsqueeze", scores, [0, 1])
    kept = w.add_op("NonMaxSuppression", *batched, [limit], w.add_literal([iou_threshold]), dtype=torch.int64)
    return w.add_op("Gather", kept, w.add_literal(2, torch.int64), axis=1)


def _write_batched_nms(w: Writer, boxes: Value, scores: Value, classes: Value, threshold: float, **limit: int) -> Value:
    """Shift each class's boxes into a disjoint region, so that one NMS serves all classes."""
    coordinates = w.add_op("Concat", w.add_op("Reshape", boxes, [-1]), w.add_literal([0.0]), axis=0)  # never empty
    span = w.add_op("ReduceMax", coordinates, keepdims=0) - w.add_op("ReduceMin", coordinates, keepdims=0) + 1.0
    offsets = w.add_op("Mul", w.add_op("Unsqueeze", classes.to(torch.float32), [1]), span)
    return _write_nms(w, w.add_op("Add", boxes, offsets), scores, threshold, **limit)


def find_nms_limit(nms: Node) -> int:
    """Return how many of the boxes that `nms` keeps are used. The runtime can stop at that many."""
    limits: list[Any] = []
    for user in nms.users:
        if get_op(user) is SLICE:
            limits.append(None if get_argument(user, "start") else get_argument(user, "end"))
        elif get_op(user) is SIZE and all(consumer.target is torch.sym_min for consumer in user.users):
            limits += [next((x for x in minimum.args if x is not user), None) for minimum in user.users]
        else:
            return _UNLIMITED
    return min(max(limits), _UNLIMITED) if all(type(x) is int and x > 0 for x in limits) else _UNLIMITED


def _write_roi_align(
    w: Writer, x: Value, rois: Value, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> Value:
    boxes, batch_indices = rois.slice(1, 1, 5), rois.select(1, 0).to(torch.int64)
    attributes: dict[str, Any] = {"coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel"}
    attributes |= {"output_height": height, "output_width": width, "sampling_ratio": max(0, sampling_ratio)}
    return w.add_op("RoiAlign", x, boxes, batch_indices, **attributes, spatial_scale=float(scale))


def _write_nonzero_tuple(w: Writer, x: Value) -> list[Value]:
    return [w.add_op("Gather", write_nonzero(w, x), w.add_literal(dim, torch.int64), axis=0) for dim in range(x.ndim)]


def _write_item(w: Writer, x: Value) -> Value:
    require_supported(not x.dtype.is_floating_point and x.dtype is not torch.bool)
    return w.add_op("Reshape", x.to(torch.int64), [1]).as_size()


_FLOAT_BY_NAME: dict[str, Any] = {
    "topk": _write_topk,
    "sort": _write_sort,
    "argsort": lambda w, x, dim=-1, descending=False, stable=None: _write_sort(w, x, dim, descending)[1],
    "max": partial(_write_extremum, "Max"),
    "min": partial(_write_extremum, "Min"),
    "argmax": partial(_write_extremum_index, "Max"),
    "argmin": partial(_write_extremum_index, "Min"),
    "nms": _write_nms,
    "roi_align": _write_roi_align,
}
_ANY_TYPE_BY_NAME: dict[str, Any] = {
    "nonzero argwhere": lambda w, x: w.add_op("Transpose", write_nonzero(w, x), perm=[1, 0]),
    "nonzero_numpy": _write_nonzero_tuple,
    "where": lambda w, mask, *values: write_where(w, mask, *values) if values else _write_nonzero_tuple(w, mask),
    "masked_select": _write_masked_select,
    "index_put": _write_index_put,
    "item": _write_item,
    "batched_nms": _write_batched_nms,
}
FLOAT_SELECTIONS, SELECTIONS = key_by_op(_FLOAT_BY_NAME), key_by_op(_ANY_TYPE_BY_NAME)
