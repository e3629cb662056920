"""Change the cache inputs of a decoder graph for its file: remove them, or let empty ones have any shape."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.graph.decoder import ENCODER_MASK, ENCODER_STATES, MASK, POSITIONS, TOKENS, DecoderInterface
from quantizer.graph.examples import generate_inputs
from quantizer.graph.nodes import get_argument, get_metadata, get_name, get_shape
from quantizer.graph.ops import CONCAT, get_op

aten = torch.ops.aten
_EXAMPLE_BATCH_SIZE, _EXAMPLE_TOKEN_COUNT = 2, 4


def accept_any_empty_cache(network: QuantizedNetwork, input_names: Collection[str]) -> QuantizedNetwork:
    """Return a copy of `network` whose cache inputs in `input_names` may have any head count and size while empty."""
    result = network.copy()
    shapes, dynamic_dims = list(network.signature.shapes), list(network.dynamic_dims)
    first_operation = result.inputs[-1].next
    for index, node in enumerate(result.inputs):
        if get_name(node) in input_names:
            (_, head_count, _, head_size), users = shapes[index], list(node.users)
            sizes = [
                result.insert_node(aten.sym_size.int, node, dim, before=first_operation, like=node) for dim in (0, 2)
            ]
            shape = [sizes[0], head_count, sizes[1], head_size]
            reshaped = result.insert_node(aten.reshape.default, node, shape, before=first_operation, like=node)
            for inserted, role in zip((*sizes, reshaped), ("batch", "length", "heads"), strict=True):
                get_metadata(inserted).name += f".{role}"
            for user in users:
                user.replace_input_with(node, reshaped)
            shapes[index], dynamic_dims[index] = [None] * 4, list(range(4))
    result.signature, result.dynamic_dims = replace(network.signature, shapes=shapes), dynamic_dims
    return result


def remove_cache(network: QuantizedNetwork, decoder: DecoderInterface) -> QuantizedNetwork:
    """Return a copy of `network` that takes only the inputs that calibration passed. It computes the others."""
    result = network.copy()
    inputs = dict(zip([*decoder.input_names, *decoder.cache_shapes], result.inputs, strict=True))
    start = result.inputs[-1].next

    def emit(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = result.insert_node(target, *args, before=start, like=inputs[TOKENS], **kwargs)
        get_metadata(node).name = f"{get_name(inputs[TOKENS])}.{node.name}"
        return node

    def emit_ones(like: Node, dtype: torch.dtype) -> Node:
        return emit(aten.new_ones.default, like, [emit(aten.sym_size.int, like, dim) for dim in (0, 1)], dtype=dtype)

    def emit_default(name: str) -> Node:
        if name in (MASK, ENCODER_MASK):
            return emit_ones(inputs[TOKENS if name == MASK else ENCODER_STATES], torch.int64)
        if name == POSITIONS:
            is_masked = decoder.positions_skip_padding and MASK in decoder.passed_names
            mask = inputs[MASK] if is_masked else emit_ones(inputs[TOKENS], torch.int64)
            counts = emit(aten.cumsum.default, emit(aten.to.dtype, mask, torch.float32, False, False, None), 1)
            positions = emit(aten.relu.default, emit(aten.sub.Tensor, counts, 1.0))
            return emit(aten.to.dtype, positions, torch.int64, False, False, None)
        for concat in [user for user in inputs[name].users if get_op(user) is CONCAT]:
            concat.target, concat.args = aten.alias.default, (get_argument(concat, "tensors")[-1],)
        (head_count, head_size), batch_size = decoder.cache_shapes[name], emit(aten.sym_size.int, inputs[TOKENS], 0)
        return emit(aten.new_zeros.default, inputs[TOKENS], [batch_size, head_count, 0, head_size], dtype=torch.float32)

    for name in (name for name in inputs if name not in decoder.passed_names):
        inputs[name].replace_all_uses_with(emit_default(name))
        result.graph.erase_node(inputs[name])
    _select_inputs(result, decoder)
    result.record_metadata(generate_inputs(result, result.signature.example_shapes, seed=0))
    return result


def _select_inputs(network: QuantizedNetwork, decoder: DecoderInterface) -> None:
    """Reduce all that `network` records for each input to the inputs in `decoder.passed_names`."""
    signature, names = network.signature, decoder.passed_names

    def select[T](items: list[T]) -> list[T]:
        return [items[decoder.input_names.index(name)] for name in names] if items else []

    token_count = min(get_shape(network.inputs[0])[1], _EXAMPLE_TOKEN_COUNT)
    example_shapes = decoder.resize_inputs(signature.example_shapes, _EXAMPLE_BATCH_SIZE, token_count, past_length=0)
    lengths = [index for index, name in enumerate(names) if name in (MASK, POSITIONS)]
    network.signature = replace(
        signature,
        inputs={"dict": [[name, {"tensor": index}] for index, name in enumerate(names)]},
        input_dtypes=select(signature.input_dtypes),
        shapes=select(signature.shapes),
        guards=[["Equality", ["size", index, dim], ["size", 0, dim]] for index in lengths for dim in (0, 1)],
        example_shapes=select(example_shapes),
        decoder=None,
    )
    network.dynamic_dims, network.input_statistics = select(network.dynamic_dims), select(network.input_statistics)
    network.batch_axes, network.shape_range = select(network.batch_axes or []) or None, None
