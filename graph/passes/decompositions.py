"""Decomposes fused attention and einsum into matrix products, which can be quantized."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_arguments, get_first_input, get_metadata, get_shape, is_constant
from quantizer.graph.ops import device_of

aten = torch.ops.aten


def expand_attention(network: Network) -> None:
    masks: dict[Node, tuple[Node, Node]] = {}
    for node in network.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        query = get_first_input(node).meta.get("val")
        has_static_scale = node.kwargs.get("scale") or query is None or is_concrete_int(query.shape[-1])
        if has_static_scale and not get_argument(node, "dropout_p"):
            node.replace_all_uses_with(_decompose_attention(network, node, masks))


def _decompose_attention(network: Network, node: Node, masks: dict[Node, tuple[Node, Node]]) -> Node:
    """Return the decomposed result of `node`. `masks` caches the nodes derived from each mask, which layers share."""
    emit = partial(network.insert_node, before=node)
    query, key, value, mask, _, causal = get_arguments(node, *range(6))
    if node.kwargs.get("enable_gqa"):
        repeats = get_shape(query)[-3] // get_shape(key)[-3]
        key, value = (emit(aten.repeat_interleave.self_int, tensor, repeats, -3) for tensor in (key, value))
    scale = node.kwargs.get("scale") or get_shape(query)[-1] ** -0.5
    scores = emit(aten.mul.Tensor, emit(aten.matmul.default, query, emit(aten.transpose.int, key, -2, -1)), scale)
    if causal:
        sizes = [emit(aten.sym_size.int, tensor, len(get_shape(node)) - 2) for tensor in (query, key)]
        allowed = emit(aten.ones.default, sizes, dtype=torch.bool, device=emit(device_of, query))
        scores = emit(aten.add.Tensor, scores, _to_additive_mask(emit, emit(aten.tril.default, allowed, 0)))
    if mask is None:
        return emit(aten.matmul.default, emit(aten.softmax.int, scores, -1, None), value)
    if mask not in masks:
        traced_mask = network.get_constant(mask) if is_constant(mask) else mask.meta["val"]
        # A fully masked row gives zeros, as in the fused op. The mask shows such rows faster than the scores.
        additive_mask = _to_additive_mask(emit, mask) if traced_mask.dtype is torch.bool else mask
        is_attended = emit(aten.gt.Scalar, emit(aten.amax.default, additive_mask, [-1], True), -math.inf)
        additive_mask = emit(aten.where.ScalarOther, is_attended, additive_mask, 0.0)
        masks[mask] = additive_mask, emit(aten.to.dtype, is_attended, torch.float32, False, False, None)
    additive_mask, attended_rows = masks[mask]
    softmax = aten._safe_softmax.default if causal else aten.softmax.int
    weights = emit(softmax, emit(aten.add.Tensor, scores, additive_mask), -1, None)
    return emit(aten.mul.Tensor, emit(aten.matmul.default, weights, value), attended_rows)


def _to_additive_mask(emit: Callable[..., Node], allowed: Node) -> Node:
    """Convert the boolean mask `allowed` to an additive one. Runtimes add several times as fast as they select."""
    zeros = emit(aten.zeros_like.default, allowed, dtype=torch.float32)
    return emit(aten.where.ScalarOther, allowed, zeros, -math.inf)


def expand_einsums(network: Network) -> None:
    """Rewrite each einsum of two operands that is one matrix product, batched or not, between permutations."""
    for node in network.graph.find_nodes(op="call_function", target=aten.einsum.default):
        equation, tensors = get_argument(node, "equation"), get_argument(node, "tensors")
        terms, arrow, result = equation.replace(" ", "").partition("->")
        if not arrow or len(tensors) != 2:
            continue
        pairs = [(x, _expand_indices(term, x)) for x, term in zip(tensors, terms.split(","), strict=True)]
        (first, a), (second, b) = pairs[::-1] if is_constant(pairs[0][0]) else pairs
        result = _expand_indices(result, node)
        batch = [index for index in result if index in a and index in b]
        rows, columns = ([index for index in result if index not in other] for other in (b, a))
        summed = [index for index in a if index in b and index not in result]
        left, right = batch + rows + summed, batch + summed + columns
        if len(summed) != 1 or len(columns) != 1 or (batch and len(rows) != 1):
            continue
        if sorted(left) == sorted(a) and sorted(right) == sorted(b):
            factors = _insert_permute(network, first, a, left, node), _insert_permute(network, second, b, right, node)
            product = network.insert_node(aten.matmul.default, *factors, before=node)
            node.replace_all_uses_with(_insert_permute(network, product, batch + rows + columns, result, node))


def _expand_indices(term: str, tensor: Node) -> list[str]:
    """Return one index per dimension. Those under an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    ellipsis_rank = len(get_shape(tensor)) - len(before + after) if ellipsis else 0
    return [*before, *map(str, range(ellipsis_rank, 0, -1)), *after]


def _insert_permute(network: Network, x: Node, indices: list[str], target_indices: list[str], before: Node) -> Node:
    if indices == target_indices:
        return x
    order = [indices.index(index) for index in target_indices]
    permuted = network.insert_node(aten.permute.default, x, order, before=before)
    get_metadata(permuted).shape = tuple(get_shape(x)[dim] for dim in order)
    return permuted
