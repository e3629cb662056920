"""Passes that keep the float attention of a decoder graph from copying its key-value cache at each step."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.graph.decoder import is_cross_attention
from quantizer.graph.nodes import get_argument, get_first_input, get_metadata, get_name, get_shape
from quantizer.graph.ops import CONCAT, MUL, get_op, skip_layout_ops
from quantizer.graph.patterns import get_consumers

aten = torch.ops.aten


def group_queries(network: QuantizedNetwork) -> None:
    """Stack the queries that share a key-value head as rows of one product, instead of repeating that head."""
    for product, transpose, repeated in _find_attention_products(network):
        (batch_size, head_count, token_count, column_count), left = get_shape(product), get_first_input(product)
        if (shared := _match_repeated_heads(repeated)) is None or token_count != get_shape(network.inputs[0])[1]:
            continue
        insert, group_count = partial(_insert_node, network, product), get_shape(shared)[1]
        grouped_shape = (batch_size, group_count, head_count // group_count * token_count)
        # Sizes of the first input, unlike those of `left`, are computed once for all layers.
        batch, tokens = (insert(f"size{dim}", None, aten.sym_size.int, network.inputs[0], dim) for dim in (0, 1))
        sizes = [batch, group_count, insert("rows", None, operator.mul, tokens, head_count // group_count), -1]
        product.update_arg(
            0, insert("grouped", (*grouped_shape, get_shape(left)[3]), aten.reshape.default, left, sizes)
        )
        (transpose or product).replace_input_with(repeated, shared)
        end, sizes = _skip_scaling(network, product), [batch, head_count, tokens, -1]
        restored = insert("heads", get_shape(product), aten.reshape.default, left, sizes)
        end.append(restored)
        end.replace_all_uses_with(restored)
        restored.update_arg(0, end)
        get_metadata(product).shape = get_metadata(end).shape = (*grouped_shape, column_count)


def split_cross_attention(network: QuantizedNetwork) -> None:
    """Multiply by the cached and by the new cross-attention tensors separately, instead of concatenating them.

    One of the two is empty at each step, so the concatenation would only copy the other.
    """
    decoder = network.signature.decoder
    names = [*decoder.input_names, *decoder.cache_shapes] if decoder else []
    cached = {node for name, node in zip(names, network.inputs, strict=False) if is_cross_attention(name)}
    for product, transpose, concat in _find_attention_products(network):
        tensors = get_argument(concat, "tensors") if get_op(concat) is CONCAT else []
        if len(tensors) != 2 or skip_layout_ops(tensors[0]) not in cached:
            continue
        insert, left, parts = partial(_insert_node, network, product), get_first_input(product), []
        length = insert("length", None, aten.sym_size.int, tensors[0], 2)
        for role, right, bounds in zip(("cached", "new"), tensors, ((0, length), (length, None)), strict=True):
            if transpose:
                factors = left, insert(f"{role}_keys", get_shape(transpose), aten.transpose.int, right, 2, 3)
            else:
                factors = insert(f"{role}_weights", get_shape(left), aten.slice.Tensor, left, 3, *bounds, 1), right
            parts.append(insert(role, get_shape(product), aten.matmul.default, *factors))
        product.target, product.args = (aten.cat.default, (parts, 3)) if transpose else (aten.add.Tensor, tuple(parts))


def _find_attention_products(network: QuantizedNetwork) -> Iterator[tuple[Node, Node | None, Node]]:
    """Yield each float attention product of a decoder, the transpose of its keys if any, and its keys or values."""
    if not network.signature.decoder:
        return
    for product in network.graph.find_nodes(op="call_function", target=aten.matmul.default):
        left, right = get_argument(product, 0), get_argument(product, 1)
        if len(get_shape(left)) != 4 or len(get_shape(right)) != 4:
            continue
        is_transposed = right.target is aten.transpose.int and {dim % 4 for dim in right.args[1:]} == {2, 3}
        factor = get_first_input(right) if is_transposed else right
        is_float = not any(map(network.find_quantized_tensor, (product, left, right)))
        if is_float and get_consumers(right) == [product] and len(get_consumers(factor)) == 1:
            yield product, right if is_transposed else None, factor


def _match_repeated_heads(node: Node) -> Node | None:
    """Return the tensor [batch, heads, tokens, size] of which `node` repeats each head."""
    chain = [node]
    for target in (aten.reshape.default, aten.expand.default, aten.unsqueeze.default):
        if chain[-1].target is not target:
            return None
        chain.append(get_first_input(chain[-1]))
    _, expanded, unsqueezed, shared = map(get_shape, chain)
    if len(shared) != 4 or unsqueezed != (*shared[:2], 1, *shared[2:]):
        return None
    return chain[-1] if get_shape(node) == (shared[0], shared[1] * expanded[2], *shared[2:]) else None


def _skip_scaling(network: QuantizedNetwork, product: Node) -> Node:
    """Return the multiplication of `product` by a number, which runtimes fuse into it, or else `product`."""
    user, *others = product.users
    is_scaling = not others and get_op(user) is MUL and user.all_input_nodes == [product]
    return user if is_scaling and not network.find_quantized_tensor(user) else product


def _insert_node(
    network: QuantizedNetwork, product: Node, role: str, shape: tuple[int, ...] | None, target: Any, *args: Any
) -> Node:
    """Insert, before `product` and named after it, a float tensor of `shape`, or a size if that is None."""
    node = network.insert_node(target, *args, before=product)
    metadata = get_metadata(node)
    metadata.name, metadata.shape, metadata.is_float = f"{get_name(product)}.{role}", shape, shape is not None
    return node
