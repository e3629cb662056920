"""Rewrites equivalent operations to one canonical form, and removes identity operations."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from quantizer.graph.capture import torch_compat
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_arguments, get_first_input, get_shape
from quantizer.graph.ops import Trait, device_of, get_packet, has_trait
from quantizer.graph.patterns import find_chains

aten = torch.ops.aten
_COPIES = (aten.clone, aten.contiguous, aten.detach, aten.alias, aten.lift_fresh_copy)
_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.view_as, aten.reshape_as, aten.flatten, aten.expand)
_MAX_INDEX = 2**63 - 1


def fill_arguments(network: Network) -> None:
    """Pass every positional argument by position, defaults included."""
    for node in network.nodes:
        if schema := torch_compat.get_schema(node.target):
            kwargs = dict(node.kwargs)
            missing = [a for a in schema.arguments[len(node.args) :] if not a.kwarg_only]
            node.args = (*node.args, *(kwargs.pop(a.name, a.default_value) for a in missing))
            node.kwargs = kwargs


def drop_identities(network: Network) -> None:
    """Remove dropout in eval mode, copies, casts between float types, and views and slices that keep the shape."""
    for node in network.nodes:
        if node.op == "call_function" and _is_identity(node):
            node.replace_all_uses_with(get_first_input(node))


def _is_identity(node: Node) -> bool:
    op = get_packet(node)
    if op in _COPIES:
        return True
    if op in _DROPOUTS:
        return not (get_argument(node, "p") and get_argument(node, "train"))
    if op is aten.slice:
        start, end, step = get_arguments(node, "start", "end", "step")
        return not start and end in (None, _MAX_INDEX) and step == 1
    if op is aten.pad:
        return not any(get_argument(node, "pad"))
    if not has_trait(node, Trait.CASTS) and op not in _RESHAPES:
        return False
    before, after = get_first_input(node).meta.get("val"), node.meta.get("val")
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return False
    same_dtype = before.dtype == after.dtype or (before.is_floating_point() and after.is_floating_point())
    return same_dtype and str(before.shape) == str(after.shape)  # as text, so that dynamic sizes must match as symbols


def unpin_device(network: Network) -> None:
    """Create new tensors on the input's device, rather than on the traced one."""
    device = network.insert_node(device_of, network.inputs[0], before=network.inputs[-1].next)
    device.meta = {}
    for node in network.nodes:
        arguments = (node.args, node.kwargs)
        node.args, node.kwargs = map_aggregate(arguments, lambda x: device if isinstance(x, torch.device) else x)


def _rewrite_clamp(node: Node) -> tuple[Any, ...] | None:
    x, low, high = (*node.args, None)[:3]
    value = get_first_input(node).meta.get("val")
    if not (isinstance(value, Tensor) and value.is_floating_point() and isinstance(low, int | float)):
        return None
    if isinstance(high, int | float):
        return (aten.hardtanh.default, x, low, high)
    return (aten.relu.default, x) if low == 0 and high is None else None


def _rewrite_baddbmm(node: Node, network: Network) -> tuple[Any, ...] | None:
    addend, alpha, beta = get_argument(node, 0), node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    product = network.insert_node(aten.matmul.default, *node.args[1:], before=node)
    node.kwargs = {}
    if beta == 0:
        return (aten.mul.Tensor, product, alpha)
    terms = ((addend, beta), (product, alpha))
    scaled = (x if factor == 1 else network.insert_node(aten.mul.Tensor, x, factor, before=node) for x, factor in terms)
    return (aten.add.Tensor, *scaled)


def _expand_pool_sizes(node: Node, *indices: int) -> tuple[Any, ...]:
    """Return a 2-d pool whose arguments at `indices` give a size for both dimensions."""
    args: list[Any] = list(node.args)
    args[2] = args[2] or args[1]  # the stride defaults to the kernel size
    return (node.target, *([*value, *value][:2] if index in indices else value for index, value in enumerate(args)))


# Each returns the new operation and its arguments, or None to keep the node.
_REWRITES: dict[Any, Callable[[Any, Network], tuple[Any, ...] | None]] = {
    # A view can fail where a reshape cannot, once tensors are laid out channels-last.
    aten.view.default: lambda n, _: (aten.reshape.default, *n.args),
    aten._unsafe_view.default: lambda n, _: (aten.reshape.default, *n.args),
    aten.view_as.default: lambda n, _: (aten.reshape_as.default, *n.args),
    aten.relu6.default: lambda n, _: (aten.hardtanh.default, get_first_input(n), 0.0, 6.0),
    aten.clamp.default: lambda n, _: _rewrite_clamp(n),
    aten.clip.default: lambda n, _: _rewrite_clamp(n),
    aten.clamp_min.default: lambda n, _: _rewrite_clamp(n),
    aten.concat.default: lambda n, _: (aten.cat.default, *n.args),
    aten.concatenate.default: lambda n, _: (aten.cat.default, *n.args),
    aten._softmax.default: lambda n, _: (aten.softmax.int, *n.args[:2], None),
    aten._log_softmax.default: lambda n, _: (aten.log_softmax.int, *n.args[:2], None),
    aten._adaptive_avg_pool2d.default: lambda n, _: (aten.adaptive_avg_pool2d.default, *n.args),
    aten.constant_pad_nd.default: lambda n, _: (aten.pad.default, *n.args[:2], "constant", get_argument(n, 2)),
    aten.add.Scalar: lambda n, _: (aten.add.Tensor, *n.args[:2]) if get_argument(n, 2) == 1 else None,
    aten.sub.Scalar: lambda n, _: (aten.sub.Tensor, *n.args[:2]) if get_argument(n, 2) == 1 else None,
    aten.mul.Scalar: lambda n, _: (aten.mul.Tensor, *n.args),
    aten.div.Scalar: lambda n, _: (aten.div.Tensor, *n.args),
    aten.numpy_T.default: lambda n, _: (aten.permute.default, get_first_input(n), list(range(len(get_shape(n))))[::-1]),
    aten.mT.default: lambda n, _: (aten.transpose.int, get_first_input(n), -1, -2),
    aten.swapaxes.default: lambda n, _: (aten.transpose.int, *n.args),
    aten.max_pool2d.default: lambda n, _: _expand_pool_sizes(n, 1, 2, 3, 4),
    aten.avg_pool2d.default: lambda n, _: _expand_pool_sizes(n, 1, 2, 3),
    aten.baddbmm.default: _rewrite_baddbmm,
}


def rewrite_global_max_pools(network: Network) -> None:
    """Rewrite an adaptive max pool with an output size of 1 and unused indices as `amax`."""
    for pool, item in find_chains(network, (aten.adaptive_max_pool1d, aten.adaptive_max_pool2d), operator.getitem):
        if set(get_argument(pool, "output_size")) == {1} and get_argument(item, 1) == 0:
            dims = [-1] if pool.target is aten.adaptive_max_pool1d.default else [-2, -1]
            item.target, item.args = aten.amax.default, (get_first_input(pool), dims, True)


def canonicalize_ops(network: Network) -> None:
    for node in network.nodes:
        if node.target in _REWRITES and (rewritten := _REWRITES[node.target](node, network)):
            node.target, node.args = rewritten[0], rewritten[1:]
