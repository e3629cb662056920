"""Assign to the nodes of our graph the numbers that they have in Vitis AI's graph."""

import re
from collections.abc import Mapping, Sequence

from torch.fx import Node

from quantizer.errors import ExportError
from quantizer.graph import ops
from quantizer.graph.nodes import get_name
from quantizer.graph.ops import Kind, get_kind, get_label, get_op
from quantizer.vitis.files.calls import TracedCall

# Data movement calls that are one node each in Vitis AI. Our graph may have none for them, or several.
_DATA_MOVEMENT = {"contiguous", "clone", "view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose"}
_DATA_MOVEMENT |= {"getitem", "expand", "repeat", "pixel_shuffle", "pixel_unshuffle"}
# Those with an unknown node count. The tracer records a chunk or a split as slices if it knows the count.
_UNCOUNTABLE = {"detach", "float", "to", "type", "view_as", "expand_as", "unflatten", "narrow", "select", "unbind", "t"}
_UNCOUNTABLE |= {"chunk", "split", "split_with_sizes", "tensor_split"}
# Patterns of call names, and the names of the operations that they become in our graph.
_OP_NAMES = {
    r"conv(_transpose)?\dd": "convolution",
    r"[ir]?(add|sub|mul)": r"\1",
    r"[ir]?truediv|div": "div",
    r"relu6|clamp|clip": "hardtanh",
    r"batch_norm": "scale_shift",
    r"concat(enate)?": "cat",
    r"interpolate|upsample\w*": "resize",
    r"adaptive_max_pool\dd": "amax",
}
_FIRST_COPY_SUFFIX = 1 - 2**63  # Vitis AI counts from this, before it removes nodes, to name copies of a shared weight
LIKE_REMEDY = "Export an xmodel directly, or pass a quant_info.json of Vitis AI's for this model as like=."


class Numbering:
    """Node numbers. A call with an unknown node count starts a segment, whose offset only a real file can supply."""

    def __init__(self, nodes: Sequence[Node], calls: Sequence[TracedCall]) -> None:
        """Match `nodes`, the operations of our graph in order, with `calls`."""
        counted = [call for call in calls if not call.is_removed]
        computing = [x for x in counted if not x.is_size and x.name not in _DATA_MOVEMENT | _UNCOUNTABLE]
        self.calls = _match_calls([node for node in nodes if get_kind(node) is not Kind.LAYOUT], computing)
        for name in ("transpose", "expand", "repeat"):  # these can have keys
            op_nodes, op_calls = [x for x in nodes if get_op(x).name == name], [x for x in counted if x.name == name]
            self.calls |= dict(zip(op_nodes, op_calls, strict=True)) if len(op_nodes) == len(op_calls) else {}
        self._trace_indices = {call: index for index, call in enumerate(calls, 1)}
        self._indices = {call: index for index, call in enumerate(counted)}
        self._segments, self._uncountable = dict[TracedCall, int](), list[TracedCall]()
        for call in counted:
            if not call.is_one_node or call.name in _UNCOUNTABLE:
                self._uncountable.append(call)
            self._segments[call] = len(self._uncountable)
        self._offsets = {0: 0}

    def align_numbers(self, numbers: Mapping[Node, int]) -> None:
        """Derive the offsets of the segments from the known `numbers` of some nodes."""
        for node, number in numbers.items():
            if call := self.calls.get(node):
                segment, start = self._segments[call], self._indices[call]
                # The shift is nonzero if another release of Vitis AI or torch counts an earlier call differently.
                shift = number - start - self._offsets.setdefault(segment, number - start)
                for other, index in self._indices.items():
                    if self._segments[other] == segment and index >= start:
                        self._indices[other] += shift

    def get_number(self, node: Node) -> int:
        if node not in self.calls:
            raise make_export_error(f"its number for {get_name(node)} ({get_label(node)}) cannot be determined")
        return self._get_call_number(self.calls[node], get_name(node))

    def get_copy_suffix(self, layer: Node) -> int:
        """Return the suffix of the parameter names for a later call of a shared convolution."""
        offset = self.get_number(layer) - self._indices[self.calls[layer]]
        return _FIRST_COPY_SUFFIX + self._trace_indices[self.calls[layer]] + offset

    def list_size_keys(self) -> list[str]:
        """Return the types and numbers of arithmetic on sizes, which has keys without fix positions."""
        calls = [call for call in self._indices if call.is_size and call.name in ("add", "mul") and call.is_one_node]
        return [f"nndct_elemwise_{call.name}_{self._get_call_number(call, call.name)}" for call in calls]

    def _get_call_number(self, call: TracedCall, name: str) -> int:
        if (segment := self._segments[call]) not in self._offsets:
            cause = self._uncountable[segment - 1]
            raise ExportError(
                f"Vitis AI's number for {name} cannot be determined: before it, the model's {cause.name}"
                f"{' on sizes' * cause.is_size} may become several nodes. {LIKE_REMEDY}"
            )
        return self._indices[call] + self._offsets[segment]


def _match_calls(nodes: Sequence[Node], calls: Sequence[TracedCall]) -> dict[Node, TracedCall]:
    matched, remaining = {}, list(calls)
    for node in nodes:
        if get_op(node) is ops.PAD and remaining and remaining[0].is_same:
            continue  # our graph splits this off the convolution that follows
        if not remaining or not _is_match(node, remaining[0]):
            name = remaining[0].name if remaining else "nothing"
            raise make_export_error(f"it has {name} where our graph, after folding and rewriting, has {get_name(node)}")
        matched[node] = remaining.pop(0)
    if remaining:
        raise make_export_error(f"it has {remaining[0].name}, which our graph has folded into another operation")
    return matched


def _is_match(node: Node, call: TracedCall) -> bool:
    names = (match.expand(name) for pattern, name in _OP_NAMES.items() if (match := re.fullmatch(pattern, call.name)))
    name, op = next(names, call.name), get_op(node)
    if op in ops.RESIZES + ops.NEAREST_RESIZES:
        return name == "resize"
    aliases = {"same_convolution": "convolution", "hardswish": "silu", "rsub": "sub", "relu": "hardtanh"}
    return name in (op.name, aliases.get(op.name)) or (op in ops.MATMULS and name in ("matmul", "bmm", "mm"))


def make_export_error(reason: str) -> ExportError:
    return ExportError(f"Vitis AI's files cannot describe this model: {reason}. Export an xmodel directly.")
