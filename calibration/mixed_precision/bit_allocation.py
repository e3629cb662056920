"""Choose each layer's weight bit width from the noise model, without running the model."""

import heapq
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.calibrate import CalibrationResult
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.noise_terms import make_error_function
from quantizer.core.spec import Derived, TensorSpec
from quantizer.graph.codec import encode_graph
from quantizer.graph.layers import count_output_channels, get_weights
from quantizer.graph.nodes import get_name, get_numel, get_shape, is_constant
from quantizer.options import WEIGHT_BITS
from quantizer.util.records import encode_record

# Below 4 bits the errors are no longer small, and the output error exceeds the noise model's by these factors.
_LOW_BIT_PENALTY = {2: 4.0, 3: 1.5}
_REPORT_BYTES = 1500  # of a partition's report, whatever its size
# For a layer, a quantized tensor, a rescaled tensor and a constant: its entries' bytes, and how often they name it.
_ENTRY_SIZES = ((750, 14), (450, 5), (300, 6), (100, 3))


@dataclass(frozen=True)
class BitAllocation:
    bits: list[int]  # in the order of `Annotation.weight_bits`
    size: int  # bytes of integer weights
    noise: float  # squared output error, from the weights alone

    def apply_to(self, annotation: Annotation) -> Annotation:
        bits = dict(zip(annotation.weight_bits, self.bits, strict=True))
        layers, weight_only = ({x: bits[x] for x in nodes} for nodes in (annotation.layers, annotation.weight_only))
        return replace(annotation, layers=layers, weight_only=weight_only)


def count_weight_bytes(node: Node, bits: int, spec: TensorSpec | None = None) -> int:
    """Return the bytes of the node's integers. If `spec` has blocks, their scales and zero points are included."""
    total = sum(-(-get_numel(weight) * bits // 8) for weight in get_weights(node))
    if spec and spec.block_size:
        rows, columns = get_shape(get_weights(node)[0])
        block_count = rows * -(-columns // spec.block_size)
        total += 4 * block_count + (0 if spec.symmetric else -(-block_count * bits // 8))
    return total


def estimate_overhead_bytes(calibration: CalibrationResult) -> int:
    """Estimate what a partition adds to a saved directory, other than its integer weights."""
    annotation, network, scale_groups = calibration.annotation, calibration.network, calibration.scale_groups
    layers, bias = annotation.layers, annotation.target.bias
    matrices = {matrix for node in annotation.weight_only for matrix in get_weights(node)}
    constants = [node for node in network.nodes if is_constant(node) and not node.users.keys() <= layers.keys()]
    rescaled = {*scale_groups.scaled_at, *(x for x, _ in scale_groups.unscaled_at)}
    total = _REPORT_BYTES + len(json.dumps([encode_graph(network), encode_record(network.signature)]))
    total += sum(getattr(network.get_constant(node), "nbytes", 0) for node in constants if node not in matrices)
    total += sum(4 * len(scale_groups.get_scale_indices(x)) for x in rescaled)
    if annotation.target.weights.per_channel:  # tied layers share these scales too
        total += 4 * sum(count_output_channels(x) for x, *_ in _group_tied_weights(calibration) if x in layers)
    total += sum(4 * get_shape(matrix)[0] for matrix in matrices if matrix.users.keys().isdisjoint(layers))
    bias_bytes = 4 if bias is None else bias.bits // 8 + 4 * isinstance(bias.grid, Derived)
    total += bias_bytes * sum(map(count_output_channels, layers))
    described = ([*layers, *matrices], annotation.tensor_bits, rescaled, constants)
    for nodes, (entry_bytes, name_count) in zip(described, _ENTRY_SIZES, strict=True):
        total += sum(entry_bytes + name_count * len(get_name(node)) for node in nodes)
    return total


def _group_tied_weights(calibration: CalibrationResult) -> list[list[Node]]:
    """Group the nodes with quantized weights by the integer tensor that they will read."""
    annotation, groups = calibration.annotation, dict[object, list[Node]]()
    for node, bits in annotation.weight_bits.items():
        can_share = node in calibration.scale_groups.tied or node in annotation.weight_only
        key = (get_weights(node)[0], bits, annotation.get_weight_spec(node, 8)) if can_share else node
        groups.setdefault(key, []).append(node)
    return list(groups.values())


def list_allocations(noise: NoiseModel, scales: Tensor, measured: Mapping[Node, float]) -> list[BitAllocation]:
    """Return allocations from the annotated bit widths down. Each removes the bit that adds least error per byte.

    `measured` holds the squared output errors of 8-bit weights for which the noise model has no term.
    """
    annotation, groups = noise.calibration.annotation, _group_tied_weights(noise.calibration)
    bits, specs = annotation.weight_bits, {node: annotation.get_weight_spec(node) for node in annotation.weight_bits}
    levels = {(x, count): annotation.get_weight_spec(x, count).half_range for x in bits for count in WEIGHT_BITS}
    unit_errors = {node: squared * levels[node, 8] ** 2 for node, squared in measured.items()}  # with one level
    for layer, term in noise.weights.items():
        unit_errors[layer] = make_error_function([term])(scales, 1 / scales).item() * term.levels**2

    def estimate_error(layer: Node, bit_width: int) -> float:
        return unit_errors[layer] / levels[layer, bit_width] ** 2 * _LOW_BIT_PENALTY.get(bit_width, 1)

    def push_candidate(index: int) -> None:
        group, bit_width = groups[index], bits[groups[index][0]]
        if annotation.fixed_bit_layers.isdisjoint(group) and bit_width > WEIGHT_BITS[0]:
            added = sum(estimate_error(layer, bit_width - 1) - estimate_error(layer, bit_width) for layer in group)
            heapq.heappush(candidates, (added / count_weight_bytes(group[0], 8), index))

    def create_allocation() -> BitAllocation:
        size = sum(count_weight_bytes(first, bits[first], specs[first]) for first, *_ in groups)
        return BitAllocation(list(bits.values()), size, sum(map(estimate_error, bits, bits.values())))

    candidates: list[tuple[float, int]] = []
    for index in range(len(groups)):
        push_candidate(index)
    allocations = [create_allocation()]
    while candidates:
        _, index = heapq.heappop(candidates)
        bits |= {layer: bits[layer] - 1 for layer in groups[index]}
        push_candidate(index)
        allocations.append(create_allocation())
    return allocations


def select_within_size(partitions: Sequence[Sequence[BitAllocation]], max_bytes: int) -> list[int]:
    """Return an index into each partition's allocations: the least noise within `max_bytes`, or else the smallest."""
    indices = [0] * len(partitions)

    def compute_noise_per_byte(partition: int) -> float:
        current, smaller = partitions[partition][indices[partition] : indices[partition] + 2]
        return (smaller.noise - current.noise) / max(1, current.size - smaller.size)

    while sum(allocations[index].size for allocations, index in zip(partitions, indices, strict=True)) > max_bytes:
        reducible = [i for i, allocations in enumerate(partitions) if indices[i] + 1 < len(allocations)]
        if not reducible:
            break
        indices[min(reducible, key=compute_noise_per_byte)] += 1
    return indices
