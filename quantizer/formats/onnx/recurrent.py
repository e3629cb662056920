"""ONNX translations for recurrent layers. torch's exporter would unroll them, which fixes the sequence length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantizer.formats.onnx.writer import Value, Writer, write_size
from quantizer.lowering.unsupported import require_supported

_GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}  # torch's index for each of ONNX's gates


def write_recurrent(op_type: str, attributes: Any, w: Writer, x: Value, *arguments: Any) -> list[Value]:
    """Write one ONNX node for each stacked layer."""
    require_supported(len(arguments) == 8 and isinstance(arguments[2], bool))  # a packed sequence has other arguments
    hidden, params, has_biases, layer_count, dropout, training, bidirectional, batch_first = arguments
    states, directions, stride = hidden if op_type == "LSTM" else [hidden], 1 + bidirectional, 4 if has_biases else 2
    require_supported(len(params) == layer_count * directions * stride and not (dropout and training))  # no projection
    attributes = {name: value * directions if isinstance(value, list) else value for name, value in attributes.items()}
    final_states, x = [], x.transpose(0, 1) if batch_first else x
    for start in range(0, layer_count * directions, directions):
        layer = params[start * stride : (start + directions) * stride]
        weights = [_stack_directions(w, op_type, layer[index::stride]) for index in (0, 1)]
        initial = [state.slice(0, start, start + directions) if layer_count > 1 else state for state in states]
        constants = [*weights, _stack_biases(w, op_type, layer, stride), None]
        write = partial(_write_layer, op_type, attributes, layer[1].example_shape[1], directions, constants, [], w)
        x, *final = _write_with_nonempty_batch(w, write, [x, *initial])
        final_states.append(final)
    joined = [w.add_op("Concat", *x, axis=0) if layer_count > 1 else x[0] for x in zip(*final_states, strict=True)]
    return [x.transpose(0, 1) if batch_first else x, *joined]


def write_dynamic_lstm(w: Writer, matrices: Sequence[tuple[Value, Value]], x: Value, *arguments: Any) -> list[Value]:
    """Write ONNX Runtime's DynamicQuantizeLSTM. `matrices` holds the integer data and the scales of each matrix."""
    states, params, has_biases, _, _, _, bidirectional, batch_first, *per_sample = arguments
    weights, qparams, directions, (row_count, size) = [], [], 1 + bidirectional, matrices[1][0].example_shape
    for index in (0, 1):  # the input matrices, then the hidden ones
        int_data, scales = (_stack_directions(w, "LSTM", x) for x in zip(*matrices[index::2], strict=True))
        weights.append(w.add_op_once("Transpose", int_data, perm=[0, 2, 1]))
        qparams += [scales, w.add_op_once("Expand", w.add_literal(0, torch.int8), [directions, row_count])]
    constants = [*weights, _stack_biases(w, "LSTM", params, 4 if has_biases else 2), None]
    write_kernel = partial(_write_layer, "DynamicQuantizeLSTM", {}, size, directions, constants, [None, *qparams])
    write = partial(_scan_samples, w, write_kernel) if any(per_sample) else partial(write_kernel, w)
    x, *final = _write_with_nonempty_batch(w, write, [x.transpose(0, 1) if batch_first else x, *states])
    return [x.transpose(0, 1) if batch_first else x, *final]


def _scan_samples(w: Writer, write_body: Callable[..., list[Value]], *inputs: Value) -> list[Value]:
    """Write a Scan that runs `write_body` on each sample alone. All inputs and outputs have the batch on axis 1."""
    body = Writer({}, {}, w.has_fixed_sizes, w.is_static)
    body.add_literal = w.add_literal  # type: ignore[method-assign]  # the body reads the outer graph's initializers
    shape = inputs[0].example_shape
    samples = [Value(body, ir.val(f"sample{i}", ir.DataType.FLOAT), torch.float32, shape) for i in range(len(inputs))]
    results = write_body(body, *(body.add_op("Unsqueeze", sample, [1]) for sample in samples))
    outputs = [body.add_op("Squeeze", result, [1]).value for result in results]
    for output in outputs:
        output.dtype = ir.DataType.FLOAT
    graph = ir.Graph([sample.value for sample in samples], outputs, nodes=body.tape.nodes, name="per_sample")
    attributes: dict[str, Any] = {"body": graph, "num_scan_inputs": len(inputs)}
    batches = [x.transpose(0, 1).value for x in inputs]
    stacked = w.tape.op_multi_out("Scan", batches, attributes, num_outputs=len(outputs))
    return [Value(w, value, torch.float32, shape).transpose(0, 1) for value in stacked]


def _write_with_nonempty_batch(w: Writer, write: Callable[..., list[Value]], inputs: Sequence[Value]) -> list[Value]:
    """Call `write` with an empty batch, on axis 1, padded to one sample: ONNX Runtime aborts the process on none."""
    if w.is_static:
        return write(*inputs)
    # It also aborts on an empty sequence, which torch rejects. Reading the first step turns that into an error.
    batch_size = write_size(w, w.add_op("Gather", inputs[0], [0], axis=0), 1)
    padding = w.add_op("Sub", w.add_op("Max", batch_size, 1), batch_size)
    results = write(*(w.add_op("Pad", x, [0, 0, 0, 0, padding, 0]) for x in inputs))
    return [result.slice(1, 0, batch_size) for result in results]


def _stack_directions(w: Writer, op_type: str, tensors: Sequence[Value]) -> Value:
    """Stack each direction's tensor on a new first dimension, with the gates in ONNX's order. Runtimes fold this."""
    shape, order = tensors[0].example_shape, _GATE_ORDERS[op_type]
    size = shape[0] // len(order)
    gates = [w.add_op_once("Slice", x, [gate * size], [(gate + 1) * size], [0]) for x in tensors for gate in order]
    return w.add_op_once("Reshape", w.add_op_once("Concat", *gates, axis=0), [len(tensors), *shape])


def _stack_biases(w: Writer, op_type: str, params: Sequence[Value], stride: int) -> Value | None:
    """Return the biases in ONNX's layout. `stride` is the number of `params` for each direction."""
    biases = [_stack_directions(w, op_type, params[index::stride]) for index in range(2, stride)]
    return w.add_op_once("Concat", *biases, axis=1) if biases else None


def _write_layer(
    op_type: str, attributes: Any, size: int, directions: int, constants: Any, qparams: Any, w: Writer, *data: Value
) -> list[Value]:
    """Write one node for `data`, a sequence and its initial states. Return [steps, batch, features] and the states."""
    attributes = attributes | {"hidden_size": size, "direction": "bidirectional" if directions > 1 else "forward"}
    domain, output_count = "" if op_type in _GATE_ORDERS else "com.microsoft", 3 if "LSTM" in op_type else 2
    inputs = [None if x is None else x.value for x in (data[0], *constants, *data[1:], *qparams)]
    outputs = w.tape.op_multi_out(op_type, inputs, attributes, num_outputs=output_count, domain=domain)
    sequence, *states = (Value(w, value, torch.float32, data[0].example_shape) for value in outputs)
    if directions == 1:
        return [w.add_op("Squeeze", sequence, [1]), *states]
    transposed = w.add_op("Transpose", sequence, perm=[0, 2, 1, 3])
    return [w.add_op("Reshape", transposed, [0, 0, directions * size]), *states]
