"""Treats each convolution and linear layer as a batch of matrices: [groups, outputs, kernel elements x inputs]."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.graph.compact_matrix import iterate_row_chunks
from quantizer.graph.kernels import to_fastest_layout
from quantizer.graph.nodes import get_argument, get_arguments, get_numel, get_shape
from quantizer.graph.ops import ADD, CONV, TABLES, Kind, count_macs, get_kind, get_matrices, get_op
from quantizer.graph.patterns import get_operands, get_sole_consumer
from quantizer.graph.wide_heads import sample_positions

ALL_OUTPUTS = slice(None)
_MACS_PER_OUTPUT = 200
_MIN_PATCH_WIDTH = 4  # a narrower patch takes longer to extract from an image than to multiply


def is_transposed(layer: Node) -> bool:
    return get_op(layer) is CONV and bool(get_argument(layer, "transposed"))


def get_groups(layer: Node) -> int:
    return get_argument(layer, "groups") if get_op(layer) is CONV else 1


def get_channel_axis(layer: Node) -> int:
    """Return the channel axis of the layer's input and output."""
    return 1 if get_op(layer) is CONV else len(get_shape(layer)) - 1


def get_kernel_size(layer: Node) -> tuple[int, ...]:
    return get_shape(get_argument(layer, "weight"))[2:]


def get_matrix_shape(layer: Node) -> tuple[int, int, int]:
    """Return the number of groups, of outputs per group, and of weights per output."""
    first, second, *kernel = get_shape(get_argument(layer, "weight"))
    groups = get_groups(layer)
    outputs, inputs = (second, first // groups) if is_transposed(layer) else (first // groups, second)
    return groups, outputs, inputs * math.prod(kernel)


def count_output_channels(layer: Node) -> int:
    return math.prod(get_matrix_shape(layer)[:2])


def estimate_runtime_macs(layer: Node) -> int:
    """Return the MAC count that takes as long as the layer and its activation on the network's example."""
    return count_macs([layer]) + _MACS_PER_OUTPUT * get_numel(layer) + 1


def is_depthwise(layer: Node) -> bool:
    groups, outputs, column_count = get_matrix_shape(layer)
    return groups > 1 and outputs == 1 and column_count == math.prod(get_kernel_size(layer))


def is_matrix_product(layer: Node) -> bool:
    """Return whether `layer` is a dense convolution whose patches are a reshape of its input."""
    if get_op(layer) is not CONV or is_transposed(layer) or get_groups(layer) > 1:
        return False
    stride, padding, dilation = get_arguments(layer, "stride", "padding", "dilation")
    return get_kernel_size(layer) == tuple(stride) and not any(padding) and set(dilation) == {1}


def is_patch_embedding(layer: Node) -> bool:
    return is_matrix_product(layer) and get_kernel_size(layer)[-1] >= _MIN_PATCH_WIDTH


def get_weights(node: Node) -> list[Node]:
    """Return the weight constants of a layer, an embedding or a recurrent layer."""
    return [get_argument(node, "weight")] if get_kind(node) is Kind.WEIGHTED else get_matrices(node)


def is_standard_recurrent(layer: Node) -> bool:
    """Return whether a recurrent layer has constant weights and no projection: two matrices per direction."""
    return len(get_matrices(layer)) == 2 * (1 + get_argument(layer, "bidirectional"))


def find_tied_embeddings(layer: Node) -> list[Node]:
    """Return the embeddings whose table is the weight of `layer`, which is then a tied head."""
    return [user for user in get_argument(layer, "weight").users if get_op(user) in TABLES]


def get_next_activation(node: Node) -> Node | None:
    """Return the node's sole consumer if that is an activation."""
    consumer = get_sole_consumer(node)
    return consumer if consumer and get_kind(consumer) is Kind.ACTIVATION and consumer.args[0] is node else None


def to_matrix(layer: Node, weight: Tensor, outputs: slice = ALL_OUTPUTS) -> Tensor:
    """Return the `outputs` of each group. Of a `CompactMatrix`, only those are converted."""
    if weight.ndim == 2:
        return weight[outputs][None]
    grouped = weight.unflatten(0, (get_groups(layer), -1))
    return (grouped.transpose(1, 2) if is_transposed(layer) else grouped).movedim(2, -1).flatten(2)[:, outputs]


def iterate_matrix_chunks(layer: Node, weight: Tensor) -> Iterator[Tensor]:
    """Yield `to_matrix` for consecutive outputs: a few at a time for a linear layer, and otherwise all."""
    return (to_matrix(layer, weight, x) for x in (iterate_row_chunks(weight) if weight.ndim == 2 else [ALL_OUTPUTS]))


def from_matrix(layer: Node, matrix: Tensor) -> Tensor:
    grouped = matrix.unflatten(2, (*get_kernel_size(layer), -1)).movedim(-1, 2)
    return to_fastest_layout((grouped.transpose(1, 2) if is_transposed(layer) else grouped).flatten(0, 1))


def expand_to_columns(layer: Node, per_input_channel: Tensor) -> Tensor:
    """Repeat `per_input_channel` for each kernel element: [groups, 1, kernel elements x inputs]."""
    return per_input_channel.view(get_groups(layer), 1, -1).repeat(1, 1, math.prod(get_kernel_size(layer)))


def to_rows(x: Tensor, axis: int | None) -> Tensor:
    """Reshape `x` to [positions, channels]. If the channel `axis` is None, there is one channel."""
    return x.reshape(-1, 1) if axis is None else x.movedim(axis, -1).reshape(-1, x.shape[axis])


def extract_patches(layer: Node, x: Tensor, output_shape: Sequence[int], positions: Tensor, fill: float) -> Tensor:
    """Return the inputs of the outputs at `positions`: [positions, groups, kernel elements x inputs].

    `positions` index `to_rows` of the output. Padding has the value `fill`. Only the selected rows are unfolded.
    """
    if get_op(layer) is not CONV and x.ndim == 3:
        x = sample_positions(x, output_shape[1])  # a wide head's output may have fewer
    rows = to_rows(x, get_channel_axis(layer))
    groups, _, column_count = get_matrix_shape(layer)
    if get_op(layer) is not CONV or (x.shape[2:] == tuple(output_shape[2:]) and _is_pointwise(layer)):
        return rows.index_select(0, positions).view(len(positions), groups, column_count)
    spatial = output_shape[2:]
    index = (positions // math.prod(spatial))[:, None]
    valid = torch.ones_like(index, dtype=torch.bool)
    for dim, (size, kernel_size) in enumerate(zip(x.shape[2:], get_kernel_size(layer), strict=True)):
        stride, padding, dilation = (get_argument(layer, setting)[dim] for setting in ("stride", "padding", "dilation"))
        output_coordinate = (positions // math.prod(spatial[dim + 1 :]) % spatial[dim])[:, None]
        offsets = torch.arange(-padding, kernel_size * dilation - padding, dilation, device=x.device)
        if is_transposed(layer):  # an input lies only at each multiple of the stride
            distance = output_coordinate - offsets
            coordinate = (distance // stride).masked_fill_(distance % stride != 0, -1)
        else:
            coordinate = offsets.add(output_coordinate, alpha=stride)
        is_inside = coordinate == coordinate.clamp(0, size - 1)
        index = coordinate[:, None, :].add(index[:, :, None], alpha=size).flatten(1)
        valid = (valid[:, :, None] & is_inside[:, None, :]).flatten(1)
    gathered = rows.index_select(0, (index * valid).flatten())
    if x.is_cpu:
        gathered.index_fill_(0, (~valid).flatten().nonzero()[:, 0], fill)
    else:  # `nonzero` would wait for the device
        gathered.masked_fill_(~valid.view(-1, 1), fill)
    return gathered.view(*index.shape, groups, rows.shape[1] // groups).transpose(1, 2).flatten(2)


def _is_pointwise(layer: Node) -> bool:
    stride, padding = get_arguments(layer, "stride", "padding")
    return set(get_kernel_size(layer)) == set(stride) == {1} and not any(padding)


def find_residual_add(layer: Node) -> Node | None:
    """Return the Add of the layer's output and an earlier tensor. Fitting the layer to the sum corrects both."""
    add = get_sole_consumer(layer)
    if add is None or get_op(add) is not ADD or add.kwargs or len(get_operands(add)) != 2:
        return None
    has_equal_shapes = all(get_shape(x) == get_shape(add) for x in get_operands(add))
    return add if has_equal_shapes and max(get_operands(add)) is layer else None
