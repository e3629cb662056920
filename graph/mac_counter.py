"""Counts the multiply-accumulates of any torch code, from the kernels that it calls."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.capture.torch_compat import DispatchMode, tree_leaves

# Matrix products, with the argument index of their first operand.
_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm"), 0)
_PRODUCTS |= dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1)
# Kernels that apply each weight at every position of their result. Other libraries' ops are assumed to do so.
_FUSED_LAYERS = ("rnn", "_trilinear", "conv_tbc", "_native_multi_head_attention", "_transformer_encoder_layer")


class MacCounter(DispatchMode):
    """While the mode is active, `macs` counts the multiply-accumulates of every operation on this thread."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.higher_order.cond:
            predicate, if_true, if_false, operands = args
            with self:
                return (if_true if predicate else if_false)(*operands)
        if hasattr(func, "decompose"):  # in inference mode, `linear` and the like arrive undecomposed
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = func(*args, **(kwargs or {}))
        first = next((leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)), None)
        if first is not None and first.numel() and hasattr(func, "overloadpacket"):
            self.macs += _count_kernel_macs(func.namespace, func.overloadpacket.__name__, args, first)
        return result


def _count_kernel_macs(library: str, name: str, args: Sequence[Any], result: Tensor) -> int:
    if library != "aten" or any(word in name for word in _FUSED_LAYERS):
        weights = [x for x in tree_leaves(args) if isinstance(x, nn.Parameter) and x.ndim > 1]
        return sum(_count_weight_macs(weight, result) for weight in weights)
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        return left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
    if name in ("convolution", "_convolution"):
        x, weight, transposed = args[0], args[1], args[6]
        return (x if transposed else result).numel() * math.prod(weight.shape[1:])
    if "scaled_dot_product" in name:
        query, key = args[:2]
        return (query.numel() + result.numel()) * key.shape[-2]
    return result.numel() * args[0].shape[-1] if name in ("_cdist_forward", "_euclidean_dist") else 0


def _count_weight_macs(weight: Tensor, result: Tensor) -> int:
    """Return the MACs of applying a matrix to each row of `result`, or a kernel to each of its elements."""
    if weight.ndim == 2:
        return weight.numel() * math.prod(result.shape[:-1])
    return result.numel() * math.prod(weight.shape[1:])
