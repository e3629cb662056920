"""Find the tensors whose channels can be scaled together without changing what the model computes."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.core.target import Rescaling
from quantizer.graph import ops
from quantizer.graph.layers import count_output_channels, get_channel_axis
from quantizer.graph.nodes import get_argument, get_first_input, get_shape
from quantizer.graph.ops import Kind, Trait, get_kind, get_op, has_trait
from quantizer.graph.patterns import get_consumers, get_operands

_MAX_COPIES = 4  # of a shared layer's weights, one fitted to each call. More would be larger than the float weights


@dataclass(frozen=True)
class Channels:
    """A tensor's channel axis, as runs of (group, number of adjacent elements that share each of its channels)."""

    axis: int
    runs: tuple[tuple[int, int], ...]


@dataclass
class ScaleGroups:
    """A union-find of scale groups: sets of tensors that share one vector of equalization scales.

    Layers absorb the scales into their weights. Anywhere else, entering or leaving a group takes a multiplication.
    The scales of all groups are concatenated into one vector, whose entry 0 is 1, for unscaled tensors.
    """

    sizes: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    channels: dict[Node, Channels] = field(default_factory=dict)
    scaled_at: list[Node] = field(default_factory=list)  # tensors that are multiplied before they are quantized
    unscaled_at: list[tuple[Node, Node]] = field(default_factory=list)  # (tensor, consumer that needs it unscaled)
    tied: set[Node] = field(default_factory=set)  # layers that share their weights, which must stay equal
    heads: list[Node] = field(default_factory=list)  # tied heads whose table takes the scales of their input
    smooth: list[Node] = field(default_factory=list)  # activations that scales pass through with some error

    def add_group(self, axis: int, size: int) -> Channels:
        self.sizes.append(size)
        self.parents.append(len(self.parents))
        return Channels(axis, ((len(self.sizes) - 1, 1),))

    def merge_groups(self, left: Node, right: Node) -> bool:
        """Merge the groups of two tensors if their layouts are equal, and return whether they are."""
        first, second = self.channels[left], self.channels[right]
        layouts = [[(self.sizes[group], repeat) for group, repeat in c.runs] for c in (first, second)]
        if first.axis != second.axis or layouts[0] != layouts[1]:
            return False
        for (one, _), (other, _) in zip(first.runs, second.runs, strict=True):
            self.parents[self.find_root(one)] = self.find_root(other)
        return True

    def find_root(self, group: int) -> int:
        while self.parents[group] != group:
            group = self.parents[group]
        return group

    def get_groups(self, node: Node) -> list[int]:
        return [self.find_root(group) for group, _ in self.channels[node].runs] if node in self.channels else []

    def get_axis(self, node: Node) -> int | None:
        return self.channels[node].axis if node in self.channels else None

    @property
    def smooth_groups(self) -> set[int]:
        return {group for node in self.smooth for group in self.get_groups(node)}

    @cached_property
    def group_indices(self) -> dict[int, Tensor]:
        """The indices of each root group in the scale vector. Valid once all groups are merged."""
        sizes = {group: size for group, size in enumerate(self.sizes) if self.parents[group] == group}
        return dict(zip(sizes, torch.arange(1, 1 + sum(sizes.values())).split([*sizes.values()]), strict=True))

    @property
    def scale_count(self) -> int:
        return 1 + sum(map(len, self.group_indices.values()))

    def get_scale_indices(self, node: Node) -> Tensor:
        """Return the index in the scale vector of each channel of `node`."""
        if node not in self.channels:
            return torch.zeros(1, dtype=torch.long)
        runs = self.channels[node].runs
        return torch.cat([self.group_indices[self.find_root(group)].repeat_interleave(count) for group, count in runs])

    def get_input_scale_indices(self, layer: Node) -> Tensor:
        x = get_first_input(layer)
        if (x, layer) in self.unscaled_at or x not in self.channels:
            return torch.zeros(get_shape(x)[get_channel_axis(layer)], dtype=torch.long)
        return self.get_scale_indices(x)


def find_scale_groups(annotation: Annotation, *, untie_weights: bool = True) -> ScaleGroups:
    """Follow each layer's output channels through the graph. `untie_weights` allows a few copies of shared weights."""
    weights = {layer: get_argument(layer, "weight") for layer in annotation.layers}
    calls, max_calls = Counter(weights.values()), _MAX_COPIES if untie_weights else 1
    tables = {get_first_input(node) for node in annotation.weight_only}
    groups = ScaleGroups(tied={x for x, weight in weights.items() if calls[weight] > max_calls or weight in tables})
    float_inputs = {get_first_input(x) for x in annotation.layers if x in annotation.dynamic | annotation.block_sizes}
    entries = {*annotation.tensor_bits, *(x for x in float_inputs if not annotation.find_quantized_tensor(x))}
    for node in annotation.network.nodes:
        scaled = [x for x in get_operands(node) if x in groups.channels]
        propagated: list[Node] = []  # the inputs that the node accepts with their scales
        if node in annotation.layers and node not in groups.tied:
            propagated = [x for x in scaled if groups.get_axis(x) == get_channel_axis(node)]
            groups.channels[node] = groups.add_group(get_channel_axis(node), count_output_channels(node))
        elif node in groups.tied and _can_scale_table(node, annotation):
            propagated = [x for x in scaled if groups.get_axis(x) == get_channel_axis(node)]
            groups.heads.append(node)
        elif scaled and node in annotation.gates and not has_trait(node, Trait.GATES):
            groups.channels[node] = groups.channels[get_first_input(node)]  # its gate reads the input unscaled
        elif scaled and _is_scaled_through(node, annotation):
            groups.channels[node], propagated = groups.channels[get_first_input(node)], scaled
            groups.smooth.append(node)
        elif scaled and (result := _propagate_channels(node, groups)):
            groups.channels[node], propagated = result
        elif node in entries and (axis := _find_entry_axis(node, groups, annotation)) is not None:
            groups.channels[node] = groups.add_group(axis, get_shape(node)[axis])
            groups.scaled_at.append(node)
        groups.unscaled_at += [(x, node) for x in scaled if x not in propagated]
    return groups


def _can_scale_table(layer: Node, annotation: Annotation) -> bool:
    """Return whether `layer` is the only head of its table, whose lookups a float multiplication can restore."""
    lookups = annotation.find_tied_lookups(layer)
    can_multiply = annotation.target.rescaling is Rescaling.FLOAT or layer in annotation.in_float
    return can_multiply and bool(lookups) and set(get_consumers(get_argument(layer, "weight"))) == {layer, *lookups}


def _is_scaled_through(node: Node, annotation: Annotation) -> bool:
    """Return whether `node` is a smooth activation on a target that cannot rescale around it."""
    return annotation.target.rescaling is Rescaling.NONE and has_trait(node, Trait.RELU_LIKE)


def _find_entry_axis(tensor: Node, groups: ScaleGroups, annotation: Annotation) -> int | None:
    """Return an axis along which `tensor` can start a group: a layer's channel axis, whose size is static."""
    if get_kind(tensor) is Kind.ACTIVATION and get_first_input(tensor) in groups.channels:
        return groups.get_axis(get_first_input(tensor))
    return next((get_channel_axis(x) for x in get_consumers(tensor) if x in annotation.layers), None)


def _propagate_channels(node: Node, groups: ScaleGroups) -> tuple[Channels, list[Node]] | None:
    """If `node` commutes with positive scales, return its channels and the inputs whose scales it propagates."""
    op, shape = get_op(node), get_shape(node)
    if op is ops.CONCAT:
        inputs, dim = list(get_argument(node, "tensors")), get_argument(node, "dim") % len(shape)
        if any(groups.get_axis(x) != dim for x in inputs):
            return None
        return Channels(dim, tuple(run for x in inputs for run in groups.channels[x].runs)), inputs
    if op in (ops.ADD, ops.SUB, ops.MUL):
        inputs = [x for x in get_operands(node) if x in groups.channels and _spans_channels(x, node, groups)]
        left, right = get_argument(node, 0), get_argument(node, 1)
        if op is ops.MUL:  # the scales of one operand propagate; x * x would square them
            inputs = [x for x in inputs if get_shape(x) == shape and left is not right]
            inputs = sorted(inputs, key=lambda x: has_trait(x, Trait.GATES))[:1]
        elif left not in inputs or right not in inputs or not groups.merge_groups(left, right):
            return None
        return (groups.channels[inputs[0]], inputs) if inputs else None
    x = get_first_input(node) if node.args else None
    if not isinstance(x, Node) or x not in groups.channels or not shape:
        return None
    channels = groups.channels[x]
    if op in ops.RESHAPES:
        return (reshaped, [x]) if (reshaped := _reshape_channels(node, channels)) else None
    axis = op.channel_axis(node, channels.axis)
    return None if axis is None else (Channels(axis, channels.runs), [x])


def _spans_channels(x: Node, node: Node, groups: ScaleGroups) -> bool:
    axis = groups.channels[x].axis
    return len(get_shape(x)) == len(get_shape(node)) and get_shape(x)[axis] == get_shape(node)[axis]


def _reshape_channels(node: Node, channels: Channels) -> Channels | None:
    before, after, axis = get_shape(get_first_input(node)), get_shape(node), channels.axis
    if after[: axis + 1] == before[: axis + 1]:
        return channels
    if axis == len(before) - 1 and after[-1] == before[-1]:
        return Channels(len(after) - 1, channels.runs)
    if after[:-1] == before[:axis] and all(get_op(consumer) is ops.LINEAR for consumer in get_consumers(node)):
        inner_size = math.prod(before[axis + 1 :])  # static, since the linear layer's column count is
        return Channels(axis, tuple((group, repeat * inner_size) for group, repeat in channels.runs))
    return None
