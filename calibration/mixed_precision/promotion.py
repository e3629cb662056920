"""Give 16 bits to the few tensors that cause most of the error, on a target where that costs little."""

from collections import defaultdict
from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.cost_model import compute_min_error_reduction, estimate_kernel_time, estimate_network_time
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.noise_terms import ActivationNoise, make_error_function
from quantizer.core.decisions import DecisionKind, make_decisions
from quantizer.graph.nodes import get_name

_TIME_BUDGET = 0.1  # the fraction of the network's time that is spent on any tensors with enough of the error
_MAX_TENSOR_FRACTION = 0.2
_MIN_ERROR_FRACTION = 0.01  # of the remaining squared error, which a tensor must cause


def select_tensors_to_promote(noise: NoiseModel, scales: Tensor) -> list[str]:
    """Return the names of the 8-bit outputs, and of the tensors whose promotion removes most error for its time."""
    annotation, terms = noise.calibration.annotation, noise.activations
    errors = ActivationNoise.combine_terms(list(terms.values()))(scales, 1 / scales).tolist() if terms else []
    tensor_errors, by_root = dict(zip(terms, errors, strict=True)), defaultdict(list)
    for tensor in terms:
        by_root[annotation.get_qparams_root(tensor)].append(tensor)
    groups = [x for x in by_root.values() if annotation.tensor_bits[x[0]] == 8 and annotation.overridden.isdisjoint(x)]
    # Outputs become floats in any case, and 8 bits would cause ties among them.
    output_roots = annotation.find_qparams_roots(annotation.measured_tensors)
    selected = [x for group in groups if annotation.get_qparams_root(group[0]) in output_roots for x in group]
    groups = [group for group in groups if group[0] not in selected]
    gains = [(sum(tensor_errors[x] for x in group), group, find_kernels(annotation, group)) for group in groups]
    remaining_error = sum(errors) - sum(tensor_errors[x] for x in selected)
    remaining_error += make_error_function(noise.weights.values())(scales, 1 / scales).item()
    total_time, overhead = estimate_network_time(annotation), annotation.target.costs.call_overhead
    spare_time, promoted_kernels = _TIME_BUDGET * total_time, find_kernels(annotation, selected)

    def estimate_added_time(kernels: set[Node]) -> float:  # a kernel takes twice as long with any 16-bit tensor
        return 1 + sum(estimate_kernel_time(annotation, node) - overhead for node in kernels - promoted_kernels)

    def compute_min_gain(kernels: set[Node]) -> float:
        time = estimate_added_time(kernels)
        return _MIN_ERROR_FRACTION if time <= spare_time else compute_min_error_reduction(time, total_time)

    while candidates := [x for x in gains if x[0] > compute_min_gain(x[2]) * remaining_error]:
        gain, tensors, kernels = best = max(candidates, key=lambda x: x[0] / estimate_added_time(x[2]))
        gains.remove(best)
        remaining_error, spare_time = remaining_error - gain, spare_time - estimate_added_time(kernels)
        promoted_kernels |= kernels
        selected += tensors
        if len(gains) <= (1 - _MAX_TENSOR_FRACTION) * len(groups):
            break
    return [get_name(tensor) for tensor in sorted(selected)]


def promote_tensors(annotation: Annotation, names: list[str]) -> Annotation:
    tensor_bits = {x: 16 if get_name(x) in names else bits for x, bits in annotation.tensor_bits.items()}
    decisions = annotation.decisions + make_decisions(DecisionKind.SENSITIVE_PROMOTED, names)
    return replace(annotation, tensor_bits=tensor_bits, decisions=decisions)


def find_kernels(annotation: Annotation, tensors: list[Node]) -> set[Node]:
    """Return the integer operations that write or read `tensors`."""
    return {op for x in tensors for op in annotation.find_integer_producers(x) | annotation.find_integer_consumers(x)}
