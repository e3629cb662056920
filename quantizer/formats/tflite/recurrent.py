"""LiteRT's integer LSTM kernel. A pass has unrolled the other recurrent layers."""

from dataclasses import replace
from typing import Any

import torch

from quantizer.core.qparams import Grid
from quantizer.formats.tflite.arithmetic import Q15_QPARAMS, emit_binary
from quantizer.formats.tflite.builder import Result, Value, emit
from quantizer.formats.tflite.data_movement import emit_concat, emit_flip, emit_slice
from quantizer.formats.tflite.layers import Weights
from quantizer.graph.ops import CELL_ABS_MAX, GATE_ABS_MAX
from quantizer.lowering.passes.recurrent import split_directions


def lower_static_lstm(out: Result, x: Value, hx: Any, params: Any, *settings: Any, hidden_step: float) -> list[Value]:
    """Return the output sequence and the final hidden state."""
    has_biases, *_, bidirectional, batch_first = settings
    x, sequences, states = (x.transpose(0, 1) if batch_first else x).to_layout(), [], []
    for direction, pairs in enumerate(split_directions(params, has_biases, bidirectional)):
        weights, flipped_dims = [Weights.from_parameters(*pair, x) for pair in pairs], [0] if direction else []
        sequence = _emit_lstm_kernel(emit_flip(x, flipped_dims), weights, Grid(hidden_step, 0, 8, signed=True))
        states.append(emit_slice(sequence, 0, -1))
        sequences.append(emit_flip(sequence, flipped_dims))
    sequence = emit_concat(sequences, 2)
    return [sequence.transpose(0, 1) if batch_first else sequence, emit_concat(states, 0)]


def _emit_lstm_kernel(x: Value, weights: list[Weights], hidden_qparams: Grid) -> Value:
    builder, (step_count, batch_size), size = x.builder, x.shape[:2], weights[1].data.shape[1]
    # The kernel would carry its states over to the next call, so each call first fills them with zeros.
    column, zeros = emit_slice(emit_slice(x, 0, 0, 1), 2, 0, 1).reshape((batch_size, 1)), torch.zeros(batch_size, size)
    hidden = emit_binary("MUL", column, builder.create_constant(zeros, hidden_qparams), hidden_qparams)
    # QUANTIZE from int8 needs runtime 2.21, Ethos-U has no CAST, and LiteRT runs a MUL of constants only once.
    cell = builder.create_constant(zeros, Q15_QPARAMS)
    cell = emit("QUANTIZE", [cell], replace(cell, qparams=replace(Q15_QPARAMS, scale=CELL_ABS_MAX * Q15_QPARAMS.scale)))
    hidden.tensor.is_variable = cell.tensor.is_variable = True
    bias = sum((y.bias.cpu() for y in weights if y.bias is not None), torch.zeros(4 * size))
    input_weights, biases = _create_gate_tensors(replace(weights[0], bias=bias), x)
    hidden_weights = _create_gate_tensors(weights[1], hidden)[0]
    inputs = [x, *input_weights, *hidden_weights, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4]
    options = {"fusedActivationFunction": 4, "timeMajor": True}  # 4 is tanh
    like, shape = replace(x, qparams=hidden_qparams), (step_count, batch_size, size)
    sequence = emit("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, like, shape, **options)
    gate_qparams = [replace(Q15_QPARAMS, scale=GATE_ABS_MAX * Q15_QPARAMS.scale)] * 4
    builder.operators[-1].intermediates = [builder.create_tensor([0], y) for y in (*gate_qparams, hidden_qparams)]
    return sequence


def _create_gate_tensors(weights: Weights, x: Value) -> list[Any]:
    """Return the four gates' weight tensors and their bias tensors. Each gate has a single scale."""
    gates = [replace(gate, scale=gate.scale[:1]) for gate in weights.split_outputs(4)]  # type: ignore[index]
    return list(zip(*(gate.create_tensors(x) for gate in gates), strict=True))
