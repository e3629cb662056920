"""Estimate latencies from the target's `Costs`, and the error reduction that justifies added latency."""

from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.equalization.scale_groups import ScaleGroups
from quantizer.calibration.gates import can_rescale_in_integers
from quantizer.calibration.norms import can_absorb_offsets, can_absorb_scales
from quantizer.graph.nodes import get_numel
from quantizer.graph.ops import HARDSWISH, Kind, count_macs, get_kind, get_op
from quantizer.graph.patterns import get_consumers

ERROR_PER_LATENCY = 40.0  # the fraction of squared error to remove for each fraction of latency added
_DYNAMIC_INPUT_PASSES = 3  # for the magnitudes, their maximum and the division
_MIN_REDUCTION = 0.003
_MAX_REDUCTION = 0.5  # justifies any change, even in a small network where it adds a large fraction of the latency


def compute_min_error_reduction(added_ns: float, total_ns: float) -> float:
    """Return the fraction of squared output error that a change must remove to justify `added_ns` on `total_ns`."""
    return min(_MIN_REDUCTION + ERROR_PER_LATENCY * added_ns / total_ns, _MAX_REDUCTION) if added_ns else 0.0


def estimate_network_time(annotation: Annotation) -> float:
    """Return the latency for one sample, without any rescaling."""
    fused = {annotation.get_fused_output(node) for node in annotation.integer_ops} - annotation.integer_ops
    kernels = [x for x in annotation.network.operations if get_kind(x) is not Kind.LAYOUT and x not in fused]
    return max(sum(estimate_kernel_time(annotation, node) for node in kernels), annotation.target.costs.call_overhead)


def estimate_kernel_time(annotation: Annotation, node: Node) -> float:
    costs, is_integer = annotation.target.costs, node in annotation.integer_ops or node in annotation.dynamic
    batch_time = count_macs([node]) * (costs.layer_mac if is_integer else costs.float_mac)
    batch_time += get_numel(node) * (costs.integer_element if is_integer else costs.float_element)
    return costs.call_overhead + batch_time / annotation.network.example_batch_size


def estimate_dynamic_time(annotation: Annotation, x: Node) -> float:
    """Return the latency for one sample that a scale for each token of `x` adds to a static one."""
    passes = [x] * _DYNAMIC_INPUT_PASSES + get_consumers(x)  # each layer's output is multiplied by the scales
    return sum(_estimate_float_time(annotation, tensor) for tensor in passes)


def estimate_centering_time(annotation: Annotation, x: Node) -> float:
    """Return the latency for one sample of subtracting offsets from the input `x` of linear layers."""
    layers = [consumer for consumer in get_consumers(x) if consumer in annotation.layers]
    return 0.0 if can_absorb_offsets(x, layers) else _estimate_float_time(annotation, x)


def _estimate_float_time(annotation: Annotation, x: Node, *, converts: bool = False) -> float:
    """Return the latency of a float operation on `x`. If it `converts`, there is a conversion on either side."""
    costs = annotation.target.costs
    element_time = costs.float_element + converts * 2 * costs.conversion
    return (
        costs.call_overhead * (1 + 2 * converts) + element_time * get_numel(x) / annotation.network.example_batch_size
    )


def estimate_rescaling_times(annotation: Annotation, groups: ScaleGroups) -> dict[Node, float]:
    """Return the latency for one sample of each run-time multiplication by equalization scales, by its operand."""
    target, costs, batch_size = annotation.target, annotation.target.costs, annotation.network.example_batch_size
    integer_outputs = {annotation.get_fused_output(x) for x in annotation.integer_ops if target.has_integer_kernel(x)}
    times: dict[Node, float] = {}

    for x, consumer in groups.unscaled_at:
        time = costs.call_overhead + costs.integer_element * get_numel(x) / batch_size
        if not can_rescale_in_integers(annotation, consumer, groups.get_axis(x)):
            time = _estimate_float_time(annotation, x, converts=consumer in annotation.integer_ops)
        elif get_op(consumer) in target.native_gates:  # one kernel becomes a gate and a multiplication
            time *= 2
        elif get_op(consumer) is HARDSWISH:  # this replaces the kernel that its gate needs in any case
            time -= costs.call_overhead + costs.integer_add * get_numel(x) / batch_size
        times[x] = max(times.get(x, 0), time)
    for x in groups.scaled_at:
        is_free = can_absorb_scales(x, groups.get_axis(x))
        time = 0.0 if is_free else _estimate_float_time(annotation, x, converts=x in integer_outputs)
        times[x] = times.get(x, 0) + time
    return times
