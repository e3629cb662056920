"""Measure the latency of files in their runtime."""

import math
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantizer.core.file_format import FileFormat, FileSettings, Session
from quantizer.core.node_annotation import NodeRole
from quantizer.core.quantized_network import QuantizedNetwork, wrap_float_network
from quantizer.errors import ExportError, MismatchError, MissingExtraError
from quantizer.export.files import Parts, export_parts
from quantizer.graph.examples import find_runnable_inputs, generate_shape_groups
from quantizer.graph.nodes import get_first_input
from quantizer.graph.ops import LSTM_ARGUMENT_COUNT, LSTM_KERNELS, get_op
from quantizer.validation.exported_file import (
    describe_runtime_error,
    open_session,
    to_file_inputs,
    write_temporary_file,
)

_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS_PER_FILE = 4, 200, 0.25
_MIN_SLOWDOWN = 1.05  # a smaller ratio to the float latency may be noise
MAX_FLOAT_BYTES = 10**9  # a larger float file is not written and loaded only to be timed


def measure_latencies(sessions: Sequence[Session], tensors: Sequence[Tensor], rounds: int = _MIN_ROUNDS) -> list[float]:
    """Return each session's minimum latency in seconds, over at least `rounds` rounds, and more for fast files.

    The sessions alternate, so that background load affects all of them equally.
    """
    arrays, latencies = [tensor.contiguous().numpy() for tensor in tensors], [math.inf] * len(sessions)
    deadline = time.perf_counter() + _SECONDS_PER_FILE * len(sessions)
    for round_index in range(max(rounds, _MAX_ROUNDS)):
        for index, session in enumerate(sessions):
            # The first run fills the caches.
            latencies[index] = min(latencies[index], _time_run(session, arrays), _time_run(session, arrays))
        if round_index + 1 >= rounds and time.perf_counter() > deadline:
            break
    return latencies


def _time_run(session: Session, arrays: list[np.ndarray]) -> float:
    start = time.perf_counter()
    try:
        session.run(arrays)
    except Exception as error:  # each runtime has error types of its own
        raise MismatchError(f"A file that is timed fails in its runtime: {describe_runtime_error(error)}") from error
    return time.perf_counter() - start


def open_unchecked_export(network: QuantizedNetwork, path: Path, threads: int | None = None) -> Session:
    """Write a file that is only to be timed, and load it."""
    file_format = network.target.get_file_format()
    with warnings.catch_warnings(action="ignore"):
        export_parts({"": network}, path, file_format, check=None)
    return open_session(file_format, path, path.name, threads)


def build_float_proxy(network: QuantizedNetwork) -> QuantizedNetwork:
    """Return a network with the float model's latency. It lacks the equalization scales, so its outputs are wrong."""
    result = wrap_float_network(network, network.target)
    for node in result.nodes:
        if get_op(node) in LSTM_KERNELS:
            node.target, node.args, node.kwargs = torch.ops.aten.lstm.input, node.args[:LSTM_ARGUMENT_COUNT], {}
        elif result.get_annotation(node).role is not NodeRole.OPERATION:
            node.replace_all_uses_with(get_first_input(node))
    result.remove_dead_nodes()
    return result


def describe_slowdown(latency: float, float_latency: float) -> str | None:
    """Return a warning text if `latency` exceeds `float_latency` by more than noise."""
    if latency <= _MIN_SLOWDOWN * float_latency:
        return None
    return (
        f"This file is slower than float here: {latency * 1e3:.3g} ms against {float_latency * 1e3:.3g} ms. "
        'Quantize with placement="fastest" (--placement fastest) to keep in float the layers that are faster in float.'
    )


def describe_latency(parts: Parts, paths: list[Path], file_format: FileFormat) -> str | None:
    """Return a sentence on the latency of the files and of float for one synthetic sample, or None if it is unknown."""
    if not file_format.runs_natively or sum(x.count_float_bytes() for x in parts.values()) > MAX_FLOAT_BYTES:
        return None
    totals = torch.zeros(2, dtype=torch.float64)
    for network, path in zip(parts.values(), paths, strict=False):  # data files come last
        example_shapes, *resized_groups = generate_shape_groups(network, 1)
        single_sample = resized_groups[0] if resized_groups and (network.is_batched or network.batch_axes) else []
        if (example := find_runnable_inputs(network, single_sample + example_shapes)) is None:
            return None
        try:
            with write_temporary_file(build_float_proxy(network), file_format, FileSettings()) as float_path:
                sessions = [open_session(file_format, x, x.name, threads=1) for x in (path, float_path)]
                totals += torch.tensor(measure_latencies(sessions, to_file_inputs(network, example[0])))
        except (ExportError, MissingExtraError):  # the file may take other sizes only
            return None
    latency, float_latency = totals.tolist()
    summary = f"One sample takes {latency * 1e3:.3g} ms here, and {float_latency * 1e3:.3g} ms in float."
    return describe_slowdown(latency, float_latency) or summary
