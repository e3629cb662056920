"""Rewrites recurrent cells and stacks as one node per layer."""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from quantizer.graph.capture.torch_compat import get_argument_names
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument
from quantizer.graph.ops import LSTM, RECURRENT, get_op, get_packet

aten = torch.ops.aten
_CELLS = {getattr(aten, f"{op.name}_cell"): getattr(aten, op.name).input for op in RECURRENT}


def convert_cells_to_layers(network: Network) -> None:
    """Rewrite each cell as a layer that runs for one step."""
    for cell in (node for node in network.nodes if get_packet(node) in _CELLS):
        x, hx, *parameters = cell.args
        if (parameters[2] is None) != (parameters[3] is None):
            continue
        emit = partial(network.insert_node, before=cell)
        x, *states = (emit(aten.unsqueeze.default, tensor, 0) for tensor in (x, *_list_states(hx)))
        parameters = [parameter for parameter in parameters if parameter is not None]
        settings = (parameters, len(parameters) == 4, 1, 0.0, False, False, False)
        layer = emit(_CELLS[get_packet(cell)], x, states if states[1:] else states[0], *settings)
        final_states = [emit(operator.getitem, layer, 1 + index) for index in range(len(states))]
        final_states = [emit(aten.select.int, final, 0, 0) for final in final_states]
        if final_states[1:]:
            _replace_items(cell, final_states)
        else:
            cell.replace_all_uses_with(final_states[0])


def split_stacks(network: Network) -> None:
    """Give each layer of a stack its own node, so that it can have its own bit width and kernel."""
    for node in (node for node in network.nodes if get_op(node) in RECURRENT):
        if get_argument(node, "num_layers") > 1 and not (get_argument(node, "train") and get_argument(node, "dropout")):
            _replace_items(node, _insert_layers(network, node))


def _insert_layers(network: Network, stack: Node) -> list[Node]:
    """Insert one node per layer of `stack`, and return the output sequence and the final states."""
    emit = partial(network.insert_node, before=stack)
    arguments: dict[str, Any] = dict(zip(get_argument_names(stack.target), stack.args, strict=True))
    x, final_states = get_argument(stack, 0), []
    directions, count = 1 + arguments["bidirectional"], len(arguments["params"]) // arguments["num_layers"]
    for index in range(arguments["num_layers"]):
        start, end = index * directions, (index + 1) * directions
        states = [emit(aten.slice.Tensor, state, 0, start, end, 1) for state in _list_states(arguments["hx"])]
        overrides = {"hx": states if get_op(stack) is LSTM else states[0], "num_layers": 1}
        overrides["params"] = arguments["params"][index * count :][:count]
        layer = emit(stack.target, x, *list((arguments | overrides).values())[1:])
        x, *last = (emit(operator.getitem, layer, item) for item in range(1 + len(states)))
        final_states.append(last)
    return [x, *(emit(aten.cat.default, list(by_layer), 0) for by_layer in zip(*final_states, strict=True))]


def _list_states(states: Any) -> list[Node]:
    return [states] if isinstance(states, Node) else list(states)


def _replace_items(node: Node, results: list[Node]) -> None:
    for item in list(node.users):
        item.replace_all_uses_with(results[get_argument(item, 1)])
