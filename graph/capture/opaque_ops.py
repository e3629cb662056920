"""Traces opaque proxies for operations that the tracer would decompose to infer the shapes of their results.

Unrolling a recurrent layer would fix the sequence length, and the others would take half of a trace's time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from quantizer.graph.capture.torch_compat import get_schema, is_symbolic
from quantizer.graph.ops import RECURRENT, batched_nms, make_recurrent_outputs

aten = torch.ops.aten
_ORIGINALS: dict[Any, Any] = {}  # by their proxies


def _make_same_shape(x: Tensor, *settings: Any) -> Tensor:
    return torch.empty_like(x)


def _make_kept_indices(boxes: Tensor, *arguments: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _define_nms_proxy(name: str, parameters: str) -> Any:
    torch.library.define(f"quantizer::{name}", f"({parameters}) -> Tensor")
    torch.library.register_fake(f"quantizer::{name}", _make_kept_indices)
    return getattr(torch.ops.quantizer, name).default


def _define_proxy(original: Any, make_outputs: Callable[..., Any]) -> Any:
    """Define an operation with the schema of `original`, whose fake implementation is `make_outputs`."""
    name = original.__name__.partition(".")[0]
    torch.library.define(f"quantizer::{name}", "(" + str(get_schema(original)).partition("(")[2])
    torch.library.register_fake(f"quantizer::{name}", make_outputs)
    _ORIGINALS[proxy := getattr(torch.ops.quantizer, name).default] = original
    return proxy


_BATCH_NORM = _define_proxy(aten.batch_norm.default, _make_same_shape)
_RECURRENT = {op.name: _define_proxy(getattr(aten, op.name).input, make_recurrent_outputs) for op in RECURRENT}
BATCHED_NMS_PROXY = _define_nms_proxy("batched_nms", "Tensor boxes, Tensor scores, Tensor classes, float iou_threshold")
_ORIGINALS[BATCHED_NMS_PROXY] = batched_nms
# torchvision tells the tracer that NMS keeps at least two boxes, which would freeze a branch on fewer.
_NMS_PROXY = _define_nms_proxy("nms", "Tensor dets, Tensor scores, float iou_threshold")
_UNTRACEABLE = (*_RECURRENT.values(), BATCHED_NMS_PROXY, _NMS_PROXY)  # their originals must not be traced again
_ACTIVATIONS = {  # by the function, and by whether it works in place
    (getattr(nn.functional, name), in_place): _define_proxy(getattr(aten, name + suffix).default, make_outputs)
    for name in ("hardtanh", "hardswish", "hardsigmoid", "silu")
    for in_place, suffix, make_outputs in ((False, "", _make_same_shape), (True, "_", lambda x, *settings: x))
}
_POOL_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"max_pool": torch.amax, "avg_pool": torch.mean}


def _is_global_pool(
    rank: int, x: Any = None, kernel_size: Any = None, stride: Any = None, padding: Any = 0, *rest: Any, **options: Any
) -> bool:
    """Return whether a pool's window is its input's dynamic spatial size. Tracing that pool would fix the size."""
    window = (list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size]) * rank
    if not isinstance(x, Tensor) or not any(map(is_symbolic, window)) or padding != 0 or rest:
        return False
    if options.get("dilation", 1) != 1 or options.get("return_indices") or options.get("divisor_override"):
        return False
    return list(map(str, window[:rank])) == list(map(str, x.shape[-rank:]))  # as text, which adds no guard


class OpaqueOpMode(TorchFunctionMode):
    """Traces proxies instead of the operations above. Like any mode, it acts on its own thread only."""

    def __init__(self, max_rank: int) -> None:
        """Trace a global pool over up to `max_rank` dimensions as a reduction."""
        super().__init__()
        self._pool_ranks = {f"{name}{rank}d": rank for name in _POOL_REDUCTIONS for rank in range(1, max_rank + 1)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is nn.functional.batch_norm and len(args) == 3 and not kwargs["training"]:
            weight, bias, momentum, eps = (kwargs[name] for name in ("weight", "bias", "momentum", "eps"))
            return _BATCH_NORM(args[0], weight, bias, *args[1:], False, momentum, eps, False)
        if len(args) == 1 and (proxy := _ACTIVATIONS.get((func, kwargs.get("inplace", False)))):
            return proxy(*args, *(value for name, value in kwargs.items() if name != "inplace"))
        if name.startswith("nms") and str(func).startswith("torchvision.nms"):
            _ORIGINALS[_NMS_PROXY] = torch.ops.torchvision.nms.default
            return _NMS_PROXY(*args, **kwargs)
        if (rank := self._pool_ranks.get(name)) and _is_global_pool(rank, *args, **kwargs):
            return _POOL_REDUCTIONS[name[:-2]](args[0], list(range(-rank, 0)), keepdim=True)
        proxy = _RECURRENT.get(name.removesuffix(".input"))
        is_padded = len(args) > 3 and isinstance(args[3], bool)  # a packed sequence has other arguments
        return (proxy if proxy and is_padded else func)(*args, **kwargs)


def restore_originals(program: ExportedProgram, *, is_final: bool) -> ExportedProgram:
    """Replace the proxies in `program` with their originals. Unless `is_final`, only those that can be retraced."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:  # type: ignore[union-attr]
            if node.target in _ORIGINALS and (is_final or node.target not in _UNTRACEABLE):
                node.target = _ORIGINALS[node.target]
    return program
