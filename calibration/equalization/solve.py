"""Choose the equalization scales that minimize the modelled noise of weights and activations together."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.cost_model import (
    compute_min_error_reduction,
    estimate_network_time,
    estimate_rescaling_times,
)
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.noise_terms import NORM_ORDER, Term, compute_gradients, make_error_function
from quantizer.calibration.equalization.scale_groups import ScaleGroups
from quantizer.calibration.gates import can_rescale_in_integers
from quantizer.calibration.norms import can_absorb_scales
from quantizer.core.decisions import Decision, DecisionKind, make_decisions
from quantizer.core.spec import Fixed
from quantizer.core.target import Rescaling, Sharing
from quantizer.graph.nodes import get_name
from quantizer.graph.ops import RELU6, Kind, get_kind, get_op, preserves_qparams
from quantizer.graph.patterns import get_consumers

_MAX_SCALE = 1024.0  # its reciprocal is the minimum
_MAX_ITERATIONS = 16
_CONVERGED_RATIO = 0.99  # an iteration that leaves this fraction of the error is the last
_MIN_REPORTED_LOG = 0.1  # of a scale that passes through a smooth activation


def equalize(noise: NoiseModel) -> tuple[Tensor, list[Decision]]:
    """Return the scale vector. A group that needs a multiplication keeps 1 unless its gain justifies the latency."""
    annotation, groups = noise.calibration.annotation, noise.calibration.scale_groups
    (lower, upper), rescaled = compute_scale_bounds(noise), find_rescaled_groups(noise)
    allowed = _find_allowed_groups(annotation, groups, rescaled)
    tensor_times = estimate_rescaling_times(annotation, groups)
    times = {group: sum(tensor_times[x] for x in dict.fromkeys(tensors)) for group, tensors in rescaled.items()}
    _fix_scales(groups, rescaled.keys() - allowed, lower, upper)
    terms: list[Term] = [*noise.activations.values(), *noise.weights.values(), *noise.activation_errors]
    scales = _minimize_error(terms, torch.ones_like(upper), lower, upper, _MAX_ITERATIONS)
    rejected = set()
    if allowed:
        total_error, group_terms = make_error_function(terms)(scales, 1 / scales), _index_by_group(groups, terms)
        total_time = estimate_network_time(annotation)
        for group in sorted(allowed):
            compute_error = make_error_function(group_terms[group])
            unscaled = scales.index_fill(0, groups.group_indices[group], 1)
            reduction = compute_error(unscaled, 1 / unscaled) - compute_error(scales, 1 / scales)
            if reduction <= compute_min_error_reduction(times[group], total_time) * total_error:
                rejected.add(group)
        _fix_scales(groups, rejected, lower, upper)
        scales = _minimize_error(terms, scales.clamp(lower, upper), lower, upper, _MAX_ITERATIONS // 4)
    smooth = [x for x in groups.smooth if scales[groups.get_scale_indices(x)].log().abs().max() > _MIN_REPORTED_LOG]
    names = (get_name(rescaled[group][0]) for group in sorted(allowed - rejected) if times[group])
    decisions = make_decisions(DecisionKind.RESCALED, names)
    return scales, decisions + make_decisions(DecisionKind.SCALED_THROUGH_ACTIVATION, map(get_name, smooth))


def compute_scale_bounds(noise: NoiseModel) -> tuple[Tensor, Tensor]:
    """Return the lower and the upper bound of each scale."""
    annotation, groups = noise.calibration.annotation, noise.calibration.scale_groups
    upper = torch.full((groups.scale_count,), _MAX_SCALE, dtype=torch.float64)
    lower = 1 / upper
    lower[0] = upper[0] = 1
    for node in groups.channels:
        if get_op(node) is RELU6 and node not in groups.scaled_at:  # a channel must stay below 6
            indices, maxima = groups.get_scale_indices(node), noise.estimate_range(node)[1]
            upper.scatter_reduce_(0, indices, 6 / maxima.clamp_min(6 / _MAX_SCALE), "amin")
            lower.scatter_reduce_(0, indices, (maxima >= 6).double(), "amax")
        if isinstance(annotation.constraints.get(annotation.get_qparams_root(node)), Fixed):
            _fix_scales(groups, groups.get_groups(node), lower, upper)
    for indices in (groups.get_scale_indices(x) for x in groups.smooth if not noise.find_preceding_layer(x)):
        upper[indices] = upper[indices].clamp_max(1)
    return lower, upper


def find_rescaled_groups(noise: NoiseModel) -> dict[int, list[Node]]:
    """Return the scale groups that need multiplications at run time, each with the tensors to multiply."""
    groups, rescaled = noise.calibration.scale_groups, dict[int, list[Node]]()
    for node in [*groups.scaled_at, *(x for x, _ in groups.unscaled_at)]:
        for group in groups.get_groups(node):
            rescaled.setdefault(group, []).append(node)
    return rescaled


def _find_allowed_groups(annotation: Annotation, groups: ScaleGroups, rescaled: Mapping[int, list[Node]]) -> set[int]:
    """Return the `rescaled` groups whose multiplications break no rule of the target."""
    target = annotation.target
    allowed = {group for group, tensors in rescaled.items() if all(map(annotation.can_rescale, tensors))}
    if target.rescaling is Rescaling.NONE:  # except where a concat runs in float anyway
        allowed = {group for group in allowed if annotation.split_concats.intersection(rescaled[group])}
    # A layer must read its input as it was quantized. No multiplication may come between tensors that share
    # quantization parameters, nor after a gate that it would turn float.
    sharing = {node for node in annotation.integer_ops if isinstance(target.rules.get(get_op(node)), Sharing)}
    blocked = {*map(annotation.get_fused_output, sharing), *annotation.constraints, *annotation.gates}
    blocked &= set(groups.scaled_at)
    blocked |= {x for x, consumer in groups.unscaled_at if consumer in sharing or _reads_int_data(consumer, annotation)}
    if target.rescaling is Rescaling.INTEGER:  # no float multiplication may come between integer operations
        exits = [(x, consumer) for x, consumer in groups.unscaled_at if consumer not in annotation.reasons]
        entries = [x for x in groups.scaled_at if x not in annotation.reasons]
        blocked |= {x for x, consumer in exits if not can_rescale_in_integers(annotation, consumer, groups.get_axis(x))}
        blocked |= {x for x in entries if not can_absorb_scales(x, groups.get_axis(x))}
    return allowed - {group for x in blocked for group in groups.get_groups(x)}


def _reads_int_data(node: Node, annotation: Annotation) -> bool:
    """Return whether `node` is a layer or a matmul, or passes its input's quantization parameters on to one."""
    if get_kind(node) in (Kind.WEIGHTED, Kind.MATMUL):
        return True
    passes_qparams = preserves_qparams(node) and node not in annotation.tensor_bits
    return passes_qparams and any(_reads_int_data(x, annotation) for x in get_consumers(node))


def _fix_scales(groups: ScaleGroups, fixed_groups: Iterable[int], lower: Tensor, upper: Tensor) -> None:
    for group in fixed_groups:
        lower[groups.group_indices[group]] = upper[groups.group_indices[group]] = 1


def _index_by_group(groups: ScaleGroups, terms: list[Term]) -> dict[int, list[Term]]:
    """Return the `terms` that depend on each group's scales."""
    group_ids = torch.full((groups.scale_count,), -1)
    for group, indices in groups.group_indices.items():
        group_ids[indices] = group
    group_terms: dict[int, list[Term]] = {group: [] for group in [-1, *groups.group_indices]}
    for term in terms:
        for group in group_ids[term.indices].unique().tolist():
            group_terms[group].append(term)
    return group_terms


def _minimize_error(terms: list[Term], scales: Tensor, lower: Tensor, upper: Tensor, iterations: int) -> Tensor:
    """Balance the rising and the falling gradient of each scale. The error is convex in their logarithms."""
    compute_error, previous_error = make_error_function(terms), torch.inf
    for _ in range(iterations if terms else 0):
        error, rising, falling = compute_gradients(compute_error, scales)
        ratio = (falling + 1e-300) / (rising + 1e-300)
        scales = (scales * ratio.nan_to_num(1) ** (1 / (NORM_ORDER + 2))).clamp(lower, upper)
        if previous_error * _CONVERGED_RATIO < error <= previous_error:
            break
        previous_error = error
    return scales
