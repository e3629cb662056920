"""The policy for `placement="fastest"`: time each segment in integers and in float, in the target's runtime."""

import itertools
import tempfile
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from torch.fx import Node

from quantizer.calibration.annotation import annotate_network
from quantizer.core.decisions import Decision, DecisionKind, make_decisions
from quantizer.core.file_format import Session
from quantizer.core.quantized_network import QuantizedNetwork, wrap_float_network
from quantizer.core.registry import find_target
from quantizer.graph.network import Network
from quantizer.graph.nodes import find_last_consumers, get_metadata, get_name, get_numel, is_constant
from quantizer.graph.ops import TABLES, count_macs, get_op
from quantizer.graph.postprocessing import attach_postprocessing
from quantizer.pipeline.plan import Partition, Plan, Result
from quantizer.pipeline.synthetic_networks import create_synthetic_network
from quantizer.validation.exported_file import to_file_inputs
from quantizer.validation.latency import measure_latencies, open_unchecked_export

_MAX_SEGMENTS = 12
_MACS_PER_ELEMENT = 20  # the cost of writing one element
_MAX_SEGMENT_RATIO = 0.99  # of the latencies with and without a change of one segment, for it to be kept
_MAX_FLOAT_RATIO = 0.97  # of a file's latency to the float file's, for it to count as faster


def choose_placement(plan: Plan) -> Plan:
    """Return the plan with `in_float` set, from synthetic networks, for the active partitions that lack it."""
    if plan.options.placement != "fastest" or plan.active[0].in_float is not None:
        return plan
    active = [replace(x, in_float=_run_timer(plan, x, _Timer.search_placement)) for x in plan.active]
    return replace(plan, active=active)


def time_results(plan: Plan, results: Sequence[Result]) -> Sequence[Result]:
    """Return the active partitions' `results`, timed against the float network."""
    if plan.options.placement != "fastest":
        return results
    return [_time_result(plan, *pair) for pair in zip(plan.active, results, strict=True)]


def switch_to_float(plan: Plan, results: Sequence[Result]) -> Plan | None:
    """Quantize again with float compute where the finished file is no faster than the float one."""
    if plan.is_placement_final or not any(result.is_slower_than_float for result in results):
        return None
    active, has_changed = [], False
    for partition, result in zip(plan.active, results, strict=True):
        in_float = frozenset().union(*_list_segments(partition)) if result.is_slower_than_float else partition.in_float
        has_changed |= in_float != partition.in_float
        active.append(partition.reset(in_float))
    return plan.retry(active=active, history=(), is_placement_final=True) if has_changed else None


def _time_result(plan: Plan, partition: Partition, result: Result) -> Result:
    latency, float_latency = _run_timer(plan, partition, lambda timer: timer.compare_with_float(result.network))
    runtime = result.network.target.get_file_format().describe_runtime()
    details = {"runtime": runtime, "latency": 1e3 * latency, "float_latency": 1e3 * float_latency}
    names = [layer.name for layer in result.report.layers if layer.name in (partition.in_float or ())]
    in_float = make_decisions(DecisionKind.WEIGHTS_ONLY, names, why="that is faster here")
    decisions = [Decision(DecisionKind.TIMED, details=details), *in_float, *result.decisions]
    return replace(result, decisions=decisions, is_slower_than_float=latency >= _MAX_FLOAT_RATIO * float_latency)


class _Timer:
    """Times whole files of one partition, on one thread and, if the batch size is dynamic, on one sample."""

    def __init__(self, partition: Partition, directory: Path) -> None:
        self._partition, self._samples, self._directory = partition, partition.samples, directory

    def search_placement(self) -> frozenset[str]:
        """Start from integers or from float, whichever is faster, and switch each segment that gains by it."""
        segments = _list_segments(self._partition)
        starts = [frozenset[str](), frozenset[str]().union(*segments)]
        sessions = list(map(self._open_synthetic, starts))
        integer_latency, float_latency = self._time_sessions(sessions)
        index = int(integer_latency > _MAX_FLOAT_RATIO * float_latency)
        in_float, best = starts[index], sessions[index]
        del sessions
        for segment in segments if len(segments) > 1 else ():
            other = self._open_synthetic(in_float ^ segment)
            trials = (self._time_sessions([best, other]) for _ in range(2))
            if all(after < _MAX_SEGMENT_RATIO * before for before, after in trials):
                in_float, best = in_float ^ segment, other
            del other
        return in_float

    def compare_with_float(self, network: QuantizedNetwork) -> list[float]:
        """Return the latencies of `network` and of the float network, in seconds."""
        float_network = wrap_float_network(self._samples.network, network.target)
        return self._time_sessions([self._open_session(network), self._open_session(float_network)])

    def _open_synthetic(self, in_float: frozenset[str]) -> Session:
        options, ends = self._partition.options, self._partition.first_and_last
        annotation = annotate_network(self._samples.network, find_target(options.target), options, ends, None, in_float)
        return self._open_session(create_synthetic_network(annotation))

    def _open_session(self, network: QuantizedNetwork) -> Session:
        network = attach_postprocessing(network, self._samples.complete_network)
        path = self._directory / (uuid.uuid4().hex + network.target.get_file_format().suffix)
        session = open_unchecked_export(network, path, threads=1)
        weakref.finalize(session, path.unlink, missing_ok=True)
        return session

    def _time_sessions(self, sessions: Sequence[Session]) -> list[float]:
        network = self._samples.complete_network
        tensors = self._samples.batches[0].load()[: len(network.inputs)]
        tensors = [x[:1] for x in tensors] if self._samples.network.batch_independent else tensors
        return measure_latencies(sessions, to_file_inputs(network, tensors))


def _run_timer[T](plan: Plan, partition: Partition, measure: Callable[[_Timer], T]) -> T:
    """Return what `measure` gives on the first rank."""
    ranks = plan.resources.ranks
    with tempfile.TemporaryDirectory() as directory:
        result = ranks.run_synchronized(lambda: None if ranks.rank else measure(_Timer(partition, Path(directory))))
    return cast("T", ranks.broadcast(result))


def _list_segments(partition: Partition) -> list[frozenset[str]]:
    """Return, for each segment, the names of the nodes that may compute in float."""
    network = partition.samples.network
    pinned = network.pinned_names | {get_name(node) for node in network.nodes if get_op(node) in TABLES}
    return [frozenset(map(get_name, nodes)) - pinned for nodes in split_into_segments(network)]


def split_into_segments(network: Network) -> list[list[Node]]:
    """Split the nodes into runs of about equal MAC count. Each starts at a layer before which little data is live."""
    nodes, layers = network.nodes, {node for node in network.nodes_with_weights if get_op(node) not in TABLES}
    last_consumers, live_count, macs, starts = find_last_consumers(nodes), 0, 0, []
    sizes = {node: get_numel(node) * (get_metadata(node).is_float and not is_constant(node)) for node in nodes}
    for index, node in enumerate(nodes):
        if node in layers:
            starts.append((macs, live_count, index))
        macs += count_macs([node]) + _MACS_PER_ELEMENT * sizes[node]
        live_count += sizes[node] - sum(sizes[x] for x in node.all_input_nodes if last_consumers[x] is node)
    if len(starts) > _MAX_SEGMENTS:
        windows = itertools.groupby(starts, lambda start: round(start[0] * (_MAX_SEGMENTS - 1) / max(1, macs)))
        starts = [starts[0], *(min(window, key=lambda start: start[1]) for key, window in windows if key)]
    cuts = [0, *(index for *_, index in starts[1:]), len(nodes)]
    return [nodes[start:end] for start, end in itertools.pairwise(cuts)]
