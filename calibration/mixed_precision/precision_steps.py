"""List the changes that raise the precision of one layer or tensor, and rank them by error reduction for their cost."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.annotation.linear_kernels import use_dynamic_scales
from quantizer.calibration.annotation.settings import get_overrides, is_quantization_forced
from quantizer.calibration.cost_model import estimate_dynamic_time, estimate_kernel_time, estimate_network_time
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.noise_terms import make_error_function
from quantizer.calibration.mixed_precision.bit_allocation import BitAllocation, count_weight_bytes
from quantizer.calibration.mixed_precision.promotion import find_kernels
from quantizer.core.target import Target
from quantizer.graph.layers import get_weights
from quantizer.graph.nodes import get_first_input, get_name
from quantizer.graph.ops import get_op
from quantizer.options import Options

NodeSettings = Mapping[str, Mapping[str, Any]]  # as in `Fallbacks.settings`
_MIN_ERROR = 1e-12  # so that a quantizer with no estimated error still has steps, which come last
_MIN_COST = 1e-9
_ACTIVATION_SETTINGS = {"activation_bits", "dynamic"}
_SUPERSEDED_SETTINGS = {"skip": {"weight_bits", "weights_only", "dynamic"}, "weights_only": {"dynamic"}}


@dataclass(frozen=True)
class Change:
    """Settings that reduce one quantizer's error, and their estimated effects."""

    settings: NodeSettings
    gain: float  # the squared output error that they remove
    op_count: int  # of the operations whose precision changes
    added_bytes: int = 0
    added_time: float = 0.0


@dataclass(frozen=True)
class PrecisionChoices:
    """The possible changes to one partition, and the totals that their costs are relative to."""

    changes: Sequence[Sequence[Change]]  # the alternatives for each quantizer
    layer_count: int
    weight_bytes: int
    time: float  # estimated nanoseconds for all calibration samples, as in `Change.added_time`


@dataclass(frozen=True)
class PrecisionStep:
    partition: str
    settings: NodeSettings
    gain: float  # the squared output error that it removes after the earlier steps


class ChangeFinder:
    """Finds the changes to an annotation that its target allows, and that contradict no override."""

    def __init__(
        self, noise: NoiseModel, scales: Tensor, options: Options, example_count: float, *, allows_float: bool
    ) -> None:
        """`example_count` is the size of all calibration samples, in multiples of the network's example."""
        self._noise, self._scales, self._allows_float = noise, scales, allows_float
        self._annotation = annotation = noise.calibration.annotation
        self._float_annotation = replace(annotation, integer_ops=set(), dynamic={})
        self._sample_count = example_count * annotation.network.example_batch_size
        self._overrides = {node: get_overrides(node, options) for node in annotation.network.nodes}
        pinned = [node for node, settings in self._overrides.items() if settings.keys() & _ACTIVATION_SETTINGS]
        tensors = (tensor for node in pinned for tensor in annotation.find_adjacent_tensors(node))
        self._pinned_roots = annotation.find_qparams_roots(tensors)
        # The operations whose compute mode an override fixes, directly or through one of their tensors.
        self._pinned_ops = {*pinned, *(node for node, x in self._overrides.items() if is_quantization_forced(x))}
        self._tensors_by_root = defaultdict(list)
        for tensor in annotation.tensor_bits:
            self._tensors_by_root[root := annotation.get_qparams_root(tensor)].append(tensor)
            if root in self._pinned_roots:
                self._pinned_ops |= annotation.find_dependent_ops(tensor)

    def list_choices(self, layers: Mapping[Node, float], tensors: Mapping[Node, float]) -> PrecisionChoices:
        """`layers` and `tensors` map each to its squared output error. A dynamic layer's includes its input's."""
        annotation, errors, changes, tied = self._annotation, dict(layers), [], defaultdict(list)
        dynamic_errors = estimate_dynamic_errors(self._noise, self._scales)
        for x in annotation.dynamic_inputs:
            consumers = sorted(annotation.dynamic.keys() & x.users)
            errors |= {layer: errors[layer] - dynamic_errors[x] / len(consumers) for layer in consumers}
            changes.append(list(self._generate_float_change(consumers, dynamic_errors[x])))
        for node in sorted(annotation.weight_bits):
            tied[get_weights(node)[0]].append(node)
        changes += [list(self._generate_weight_changes(x, sum(errors[node] for node in x))) for x in tied.values()]
        changes += [list(self._generate_tensor_changes(x, tensors[x], dynamic_errors.get(x))) for x in tensors]
        weight_bytes = sum(self._count_bytes(first) for first, *_ in tied.values())
        return PrecisionChoices(changes, len(annotation.weight_bits), weight_bytes, self._estimate_total_time())

    def _generate_weight_changes(self, nodes: Sequence[Node], error: float) -> Iterator[Change]:
        """Yield the changes to `nodes`, which share their weights."""
        annotation, first, error = self._annotation, nodes[0], max(_MIN_ERROR, error)
        spec, overridden = annotation.get_weight_spec(first), {key for x in nodes for key in self._overrides[x]}
        size = self._count_bytes(first)
        for bits in (bits for bits in (4, 8) if bits > spec.bits):
            settings = make_weight_settings(annotation.target, bits, spec.block_size)
            if overridden.isdisjoint(settings):
                gain = error * (1 - (spec.half_range / annotation.get_weight_spec(first, bits).half_range) ** 2)
                yield Change(_make_settings(nodes, **settings), gain, len(nodes), self._count_bytes(first, bits) - size)
        if self._allows_float and not overridden and self._pinned_ops.isdisjoint(nodes):
            added_bytes, time = count_weight_bytes(first, 32) - size, self._estimate_float_time(nodes)
            yield Change(_make_settings(nodes, skip=True), error, len(nodes), added_bytes, time)

    def _generate_tensor_changes(self, tensor: Node, error: float, dynamic_error: float | None) -> Iterator[Change]:
        annotation, error = self._annotation, max(_MIN_ERROR, error)
        yield from self._generate_bit_width_changes(tensor, error)
        nodes = sorted(annotation.find_dependent_ops(tensor))
        if dynamic_error is not None and self._allows_float and self._pinned_ops.isdisjoint(nodes):
            time = self._sample_count * estimate_dynamic_time(annotation, tensor)
            yield Change(_make_settings(nodes, dynamic=True), error - dynamic_error, len(nodes), 0, time)
        yield from self._generate_float_change(nodes, error)

    def _generate_bit_width_changes(self, tensor: Node, error: float) -> Iterator[Change]:
        """A node's `activation_bits` apply to its adjacent tensors, and to all that share their parameters."""
        annotation, target, current = self._annotation, self._annotation.target, self._annotation.tensor_bits[tensor]
        roots = annotation.find_qparams_roots(annotation.find_adjacent_tensors(tensor))
        kernels = self._find_kernels(x for root in roots for x in self._tensors_by_root[root])
        allows_16_bits = self._allows_float or not any(get_op(node) in target.int8_only_ops for node in kernels)
        for bits in (8, 16) if allows_16_bits else (8,):
            if current < bits <= target.max_activation_bits and self._pinned_roots.isdisjoint(roots):
                gain, time = error * (1 - 4.0 ** (current - bits)), self._estimate_16_bit_time(kernels) * (bits > 8)
                yield Change(_make_settings([tensor], activation_bits=bits), gain, len(kernels), 0, time)

    def _generate_float_change(self, nodes: Sequence[Node], error: float) -> Iterator[Change]:
        """Yield the change to float compute for `nodes`, if it is allowed. Layers keep their integer weights."""
        if self._allows_float and nodes and self._pinned_ops.isdisjoint(nodes):
            settings = {get_name(x): {"weights_only" if x in self._annotation.layers else "skip": True} for x in nodes}
            yield Change(settings, max(_MIN_ERROR, error), len(nodes), 0, self._estimate_float_time(nodes))

    def _count_bytes(self, node: Node, bits: int | None = None) -> int:
        spec = self._annotation.get_weight_spec(node, bits)
        return count_weight_bytes(node, spec.bits, spec)

    def _estimate_total_time(self) -> float:
        annotation = self._annotation
        per_token = {get_first_input(layer) for layer, spec in annotation.dynamic.items() if not spec.block_size}
        time = estimate_network_time(annotation) + sum(estimate_dynamic_time(annotation, x) for x in sorted(per_token))
        promoted = [tensor for tensor, bits in annotation.tensor_bits.items() if bits > 8]
        return self._sample_count * time + self._estimate_16_bit_time(self._find_kernels(promoted))

    def _estimate_float_time(self, nodes: Iterable[Node]) -> float:
        """Return the time that `nodes` add by computing in float."""
        before, after = self._annotation, self._float_annotation
        return self._sample_count * sum(estimate_kernel_time(after, x) - estimate_kernel_time(before, x) for x in nodes)

    def _estimate_16_bit_time(self, kernels: Sequence[Node]) -> float:
        """Return the time that 16-bit tensors add to `kernels`: as much again, or on a CPU that of float compute."""
        annotation, overhead = self._annotation, self._annotation.target.costs.call_overhead
        if not annotation.target.integer_only:
            return self._estimate_float_time(kernels)
        return self._sample_count * sum(estimate_kernel_time(annotation, node) - overhead for node in kernels)

    def _find_kernels(self, tensors: Iterable[Node]) -> list[Node]:
        return sorted(find_kernels(self._annotation, list(tensors)))


def estimate_dynamic_errors(noise: NoiseModel, scales: Tensor) -> dict[Node, float]:
    """Return the squared output error with a scale for each token, of each input that has one or could have one."""
    annotation = use_dynamic_scales(noise.calibration.annotation, set(noise.calibration.annotation.dynamic_candidates))
    terms = noise.with_annotation(annotation).activations if annotation.dynamic else {}
    return {x: make_error_function([terms[x]])(scales, 1 / scales).item() for x in annotation.dynamic_inputs}


def make_weight_settings(target: Target, bits: int, block_size: int | None) -> dict[str, Any]:
    """Return the settings for weights of `bits` bits. Blocks are given up if the target's kernel takes fewer bits."""
    if block_size and target.block_kernel and bits > target.block_kernel.weights.bits:
        return {"weight_bits": bits, "block_size": None, "activation_bits": None}  # the input stays float
    return {"weight_bits": bits}


def _make_settings(nodes: Iterable[Node], **settings: Any) -> NodeSettings:
    return {get_name(node): settings for node in nodes}


def set_weight_bits(annotation: Annotation, settings: NodeSettings) -> Annotation:
    """Return `annotation` with the `weight_bits` in `settings`. Its calibration stays valid."""
    bits = [settings.get(get_name(x), {}).get("weight_bits", bits) for x, bits in annotation.weight_bits.items()]
    return BitAllocation(bits, 0, 0.0).apply_to(annotation)


def merge_settings(first: NodeSettings, second: NodeSettings) -> NodeSettings:
    """Return the settings that give each node the higher precision of the two."""
    merged = dict(first)
    for name, added in second.items():
        current = first.get(name, {})
        higher = {key: max(current[key], added[key]) for key in added if current.get(key) and added[key]}
        settings = {**current, **added, **higher}
        superseded = {x for key in settings for x in _SUPERSEDED_SETTINGS.get(key, ())}
        merged[name] = {key: value for key, value in settings.items() if key not in superseded}
    return merged


def rank_steps(partitions: Mapping[str, PrecisionChoices]) -> list[PrecisionStep]:
    """Return the steps up to the highest precision, by descending gain for their cost. Each changes some setting.

    A cost is the sum of three fractions: of the layers changed, of the weight bytes added and of the time added.
    """
    layer_count = max(1, sum(choices.layer_count for choices in partitions.values()))
    weight_bytes = max(1, sum(choices.weight_bytes for choices in partitions.values()))
    time = sum(choices.time for choices in partitions.values())

    def compute_cost(change: Change) -> float:
        return change.op_count / layer_count + change.added_bytes / weight_bytes + change.added_time / time

    ranked = [
        (ratio, PrecisionStep(name, change.settings, gain))
        for name, choices in partitions.items()
        for alternatives in choices.changes
        for ratio, change, gain in _walk_convex_hull(alternatives, compute_cost)
    ]
    steps: list[PrecisionStep] = []
    applied: dict[str, NodeSettings] = defaultdict(dict)
    for _, step in sorted(ranked, key=lambda pair: -pair[0]):
        if (settings := merge_settings(applied[step.partition], step.settings)) == applied[step.partition]:
            steps[-1] = replace(steps[-1], gain=steps[-1].gain + step.gain)
        else:
            applied[step.partition] = settings
            steps.append(step)
    return steps


def _walk_convex_hull(
    alternatives: Sequence[Change], compute_cost: Callable[[Change], float]
) -> Iterator[tuple[float, Change, float]]:
    """Yield each next change with the most added gain for its added cost, after that ratio and before that gain."""
    gain = cost = 0.0
    while better := [change for change in alternatives if change.gain > gain]:
        ratios = [(change.gain - gain) / max(_MIN_COST, compute_cost(change) - cost) for change in better]
        best = better[ratios.index(max(ratios))]
        yield max(ratios), best, best.gain - gain
        gain, cost = best.gain, compute_cost(best)
