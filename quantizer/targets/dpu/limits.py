"""The DPU's limits on fix positions. A tensor at position p has the scale 2**-p."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.core.decisions import Decision, DecisionKind, make_decisions
from quantizer.core.qparams import make_fix_qparams, to_fix_position
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.graph import ops
from quantizer.graph.layers import get_next_activation
from quantizer.graph.nodes import get_first_input, get_name, is_constant
from quantizer.graph.ops import Kind, Trait, get_kind, get_op, has_trait
from quantizer.graph.patterns import get_operands

MAX_FIX_POSITION = {4: 12, 8: 12, 16: 15}  # by the tensor's bits
_MAX_SHIFT = 16  # of a layer's result and of its bias
_MAX_ELEMENTWISE_SHIFT = 15
_MAX_GATE_SHIFT = 14  # from a hard sigmoid's input to its output
_GATE_POSITION = 7  # of a sigmoid's output


@dataclass(frozen=True)
class _Limit:
    """position[tensor] <= position[other] + slack; or, without `other`, position[tensor] >= slack."""

    tensor: str
    other: str | None
    slack: int
    soft: bool = False  # it can also be met by clipping a layer's weights


def find_covering_position(values: Tensor) -> int:
    """Return the highest 8-bit position at which no finite value is clipped by more than half the scale."""
    low, high = (bound.item() for bound in values.float().nan_to_num(0, 0, 0).aminmax())
    scale = max(low / -128.5, high / 127.5)
    return min(math.floor(-math.log2(scale)), MAX_FIX_POSITION[8]) if scale > 0 else MAX_FIX_POSITION[8]


def quantize_constants(network: QuantizedNetwork, node: Node) -> None:
    """Quantize the constant operands of an integer operation to 8 bits."""
    if get_kind(node) is not Kind.ELEMENTWISE and get_op(node) is not ops.PRELU:
        return
    for index, operand in enumerate(node.args):
        if is_constant(operand) or not isinstance(operand, Node):
            value = network.get_constant(operand) if is_constant(operand) else torch.tensor(operand)
            constant = network.add_constant(value.float(), f"{get_name(node)}.operand{index}", node)
            node.update_arg(index, constant)
            network.qparams[get_name(constant)] = make_fix_qparams(find_covering_position(value), "half_away")


def enforce_limits(network: QuantizedNetwork, nodes: list[Node], max_positions: Mapping[str, int]) -> list[Decision]:
    """Move activations' positions until every shift of `nodes` is possible. `max_positions` are the weights'."""
    before = {name: to_fix_position(qparams.scale) for name, qparams in network.qparams.items()}
    limits = [limit for node in nodes for limit in _generate_limits(network, node, max_positions)]
    # Only weights above 127 give a negative slack, and only a cycle of limits through one has no solution.
    solvable = [limit for limit in limits if not limit.soft or limit.slack >= 0]
    after = _solve_positions(before, limits) or _solve_positions(before, solvable)
    moved = [name for name in after if after[name] != before[name]]
    for name in moved:
        network.qparams[name] = replace(network.qparams[name], scale=2.0 ** -after[name])
    return make_decisions(DecisionKind.POSITIONS_MOVED, moved, device="DPU")


def _solve_positions(requested: Mapping[str, int], limits: Sequence[_Limit]) -> dict[str, int]:
    """Return the highest positions within `limits`, or {}. Exceeding `requested` clips, so only a floor does that."""
    relative = [(limit.tensor, limit.other, limit.slack, limit.soft) for limit in limits if limit.other]
    floors: dict[str, float] = dict.fromkeys(requested, -math.inf)
    pending = [(limit.tensor, limit.slack) for limit in limits if limit.other is None]
    while pending:
        raised, floor = pending.pop()
        if floor > floors[raised]:
            floors[raised] = floor
            pending += [(other, floor - slack) for name, other, slack, soft in relative if name == raised and not soft]
    positions = {tensor: int(max(position, floors[tensor])) for tensor, position in requested.items()}
    for _ in range(len(positions) + 1):  # Bellman-Ford
        previous = dict(positions)
        for tensor, other, slack, _soft in relative:
            positions[tensor] = int(max(min(positions[tensor], positions[other] + slack), floors[tensor]))
        if positions == previous:
            return positions
    return {}


def _generate_limits(network: QuantizedNetwork, node: Node, max_positions: Mapping[str, int]) -> Iterator[_Limit]:
    """Yield the limits of one operation. Those on a minimum or a sum are tightened to limits on pairs."""
    input_nodes = (x for x in node.all_input_nodes if x in get_operands(node) or is_constant(x))
    tensors = [tensor for tensor in map(network.find_quantized_tensor, input_nodes) if tensor]
    last = network.find_quantized_tensor(network.find_quantized_output(node) or node)
    if last is None or not tensors:
        return
    inputs, output, op = [get_name(tensor) for tensor in tensors], get_name(last), get_op(node)
    if get_kind(node) is Kind.WEIGHTED:
        yield _Limit(output, inputs[0], max_positions[get_name(node)], soft=True)  # shift_cut >= 0
    elif op is ops.HARDSIGMOID:
        yield _Limit(inputs[0], None, 0)
        yield _Limit(output, None, _GATE_POSITION)
        yield _Limit(output, inputs[0], _MAX_GATE_SHIFT)
    elif op is ops.HARDSWISH:
        yield _Limit(inputs[0], None, 0)
        yield from _limit_gate_product(inputs[0], _GATE_POSITION, output)
    elif op in (ops.ADD, ops.SUB, ops.MUL):
        yield from _limit_differences([*inputs, output], _MAX_ELEMENTWISE_SHIFT)  # shift_read and shift_write
        for gate, x in (tensors, tensors[::-1]) if op is ops.MUL and len(tensors) == 2 else ():
            if has_trait(gate, Trait.GATES):
                yield _Limit(get_name(gate), None, _GATE_POSITION)
                yield from _limit_gate_product(get_name(x), max(_get_position(network, gate), _GATE_POSITION), output)
    elif get_kind(node) in (Kind.CONCAT, Kind.MAX_POOL, Kind.AVERAGE) or op is ops.MAXIMUM:
        yield from (limit for x in inputs for limit in _limit_differences([x, output], 0))


def _limit_differences(tensors: Sequence[str], slack: int) -> Iterator[_Limit]:
    return (_Limit(tensor, other, slack) for tensor in tensors for other in tensors if tensor != other)


def _limit_gate_product(x: str, max_gate_position: int, output: str) -> Iterator[_Limit]:
    """Yield the limits of a swish: 0 <= position[x] + the gate's position - position[output] <= 15."""
    yield _Limit(output, x, _GATE_POSITION)
    yield _Limit(x, output, _MAX_ELEMENTWISE_SHIFT - max_gate_position)


def _get_position(network: QuantizedNetwork, tensor: Node) -> int:
    qparams = network.find_qparams(tensor)
    assert qparams is not None
    return to_fix_position(qparams.scale)


def _get_layer_positions(network: QuantizedNetwork, layer: Node) -> tuple[int, int]:
    output = network.find_quantized_output(layer) or layer
    return _get_position(network, get_first_input(layer)), _get_position(network, output)


def get_weight_position_range(network: QuantizedNetwork, layer: Node, bias: Tensor) -> tuple[int, int]:
    """Return the range of a layer's weight position, from 0 <= shift_cut <= 16 and shift_bias <= 16."""
    before, after = _get_layer_positions(network, layer)
    maximum = min(after - before + _MAX_SHIFT, find_covering_position(bias) - before + _MAX_SHIFT, MAX_FIX_POSITION[8])
    return after - before, max(maximum, after - before)


def get_bias_position_range(network: QuantizedNetwork, layer: Node, weight_position: int) -> tuple[int, int]:
    """Return the range of a layer's bias position, from the bounds on shift_bias."""
    before, after = _get_layer_positions(network, layer)
    product, activation = before + weight_position, get_next_activation(layer)
    leaky = activation is not None and get_op(activation) is ops.LEAKY_RELU
    min_shift = 0 if leaky else min(0, product - after - _MAX_SHIFT)
    return product - _MAX_SHIFT, max(min(product - min_shift, MAX_FIX_POSITION[8]), product - _MAX_SHIFT)
