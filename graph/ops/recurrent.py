"""Recurrent layers. After normalization each node is one layer of a stack, and a cell is a layer of one step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from quantizer.errors import DataError
from quantizer.graph.nodes import get_arguments, get_shape
from quantizer.graph.ops.definition import OPS_BY_FUNCTION, Op, computes, define_ops


def _get_matrices(node: Node) -> list[Node]:
    """Return, for each direction, the input weights, the hidden weights and any projection weights."""
    params, layer_count = get_arguments(node, "params", "num_layers")
    return [x for x in params if len(get_shape(x)) == 2] if layer_count == 1 else []


RECURRENT = LSTM, *_ = define_ops("lstm gru rnn_tanh rnn_relu", matrices=_get_matrices)
LSTM_ARGUMENT_COUNT = 9  # of `aten.lstm`


def make_recurrent_outputs(x: Tensor, hx: Any, *settings: Any, **_: Any) -> tuple[Tensor, ...]:
    """Return uninitialized results for a recurrent layer with the arguments of `aten.lstm`."""
    states, bidirectional = [hx] if isinstance(hx, Tensor) else hx, settings[5]
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return output, *(state.new_empty(state.shape) for state in states)


@computes(Op("dynamic_lstm", LSTM.label, matrices=_get_matrices), "quantizer.dynamic_lstm")
def dynamic_lstm(
    x: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    per_sample: bool = False,
) -> tuple[Tensor, ...]:
    """Compute one layer of `aten.lstm` as an integer kernel does: the input and each state are rounded to 8 bits.

    With `per_sample`, each sample has its own ranges. Without it, as in older saved graphs, the batch shares them.
    """
    sequence = _fake_quantize(x.transpose(0, 1) if batch_first else x, 1 if per_sample else None)
    return _run_lstm(sequence, hx, params, has_biases, bidirectional, batch_first, None, 0 if per_sample else None)


def use_dynamic_lstm(node: Node) -> None:
    """Turn an `aten.lstm` node into the integer kernel, with ranges for each sample."""
    node.target, node.args = dynamic_lstm, (*node.args[:LSTM_ARGUMENT_COUNT], True)


def is_per_sample_lstm(node: Node) -> bool:
    return node.target is dynamic_lstm and any(node.args[LSTM_ARGUMENT_COUNT:])


@computes(Op("static_lstm", LSTM.label, matrices=_get_matrices), "quantizer.static_lstm")
def static_lstm(
    x: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    hidden_step: float,
) -> tuple[Tensor, ...]:
    """Simulate an LSTM kernel with an 8-bit hidden state of scale `hidden_step`, and 16-bit gates and cell state."""
    sequence = x.transpose(0, 1) if batch_first else x
    return _run_lstm(sequence, hx, params, has_biases, bidirectional, batch_first, hidden_step)


LSTM_KERNELS = OPS_BY_FUNCTION[dynamic_lstm], OPS_BY_FUNCTION[static_lstm]
GATE_ABS_MAX, CELL_ABS_MAX = 8, 64  # of the static kernel


def _run_lstm(
    sequence: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    bidirectional: bool,
    batch_first: bool,
    hidden_scale: float | None,
    state_batch_axis: int | None = None,
) -> tuple[Tensor, ...]:
    def saturate(x: Tensor, abs_max: float) -> Tensor:
        return x.clamp(-abs_max, abs_max) if hidden_scale else x

    if not sequence.shape[0]:
        raise DataError("A recurrent layer needs a sequence length of at least 1.")
    count, sequences, final_states = len(params) // (1 + bidirectional), [], []
    for direction in range(1 + bidirectional):
        input_weight, hidden_weight, *biases = params[direction * count :][:count]
        bias = biases[0] + biases[1] if has_biases else None
        inputs = saturate(linear(sequence, input_weight, bias), GATE_ABS_MAX)
        hidden, cell, outputs = hx[0][direction], hx[1][direction], []
        for gates in inputs.flip(0) if direction else inputs:
            state = hidden if hidden_scale else _fake_quantize(hidden, state_batch_axis)
            gates = torch.addmm(gates, state, hidden_weight.T)
            input_gate, forget_gate, cell_gate, output_gate = saturate(gates, GATE_ABS_MAX).chunk(4, 1)
            cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), cell_gate.tanh())
            cell = saturate(cell, CELL_ABS_MAX)
            hidden = output_gate.sigmoid() * cell.tanh()
            if hidden_scale:
                hidden = (hidden / hidden_scale).round().clamp(-128, 127) * hidden_scale
            outputs.append(hidden)
        sequences.append(torch.stack(outputs[::-1] if direction else outputs, int(batch_first)))
        final_states.append((hidden, cell))
    return torch.cat(sequences, 2), *map(torch.stack, zip(*final_states, strict=True))


def compute_dynamic_scale(x: Tensor, batch_axis: int | None = None) -> Tensor:
    """Return the 8-bit scale that covers zero and all of `x`, or each sample along `batch_axis`."""
    low, high = _compute_range(x, batch_axis)
    return (high - low).clamp_min(1e-30) / 255


def _compute_range(x: Tensor, batch_axis: int | None) -> tuple[Tensor, Tensor]:
    dims = [dim for dim in range(x.ndim) if dim != batch_axis]
    return x.amin(dims, keepdim=True).clamp_max(0), x.amax(dims, keepdim=True).clamp_min(0)


def _fake_quantize(x: Tensor, batch_axis: int | None) -> Tensor:
    if not x.numel():
        return x
    scale = compute_dynamic_scale(x, batch_axis)
    quant_min = (_compute_range(x, batch_axis)[0] / scale).round()
    return (x / scale).round().clamp(quant_min, quant_min + 255) * scale
