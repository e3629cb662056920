"""Precision fallbacks: changes to a network and its annotation that remove a large error."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.calibrate import CalibrationResult
from quantizer.calibration.norms import subtract_offsets
from quantizer.calibration.prepare import compute_centered_bias
from quantizer.calibration.qparams import compute_min_input_scale
from quantizer.core.decisions import Decision, DecisionKind, make_decisions
from quantizer.core.node_annotation import SCALES_SUFFIX
from quantizer.core.qparams import Grid
from quantizer.core.spec import Derived
from quantizer.graph.layers import count_output_channels, get_channel_axis, is_transposed
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_broadcast_shape, get_first_input, get_metadata, get_name, get_shape
from quantizer.graph.ops import CONV, get_op, scale_shift
from quantizer.graph.passes.affine import AffineFolding
from quantizer.graph.patterns import find_reachable, get_consumers, get_operands

MIN_STANDARDIZED_ERROR = 0.02  # that quantizing a last layer's output must cause, for the layer to be standardized
_MIN_SCALE_GAIN = 4.0  # by which standardizing must reduce that output's scale
_MAX_BIAS_PENALTY = 8  # by which a large bias may increase the weight scale, before the layer is standardized
_RESTORED_SUFFIX = ".restored"  # ends the name of the float node after such a layer


@dataclass(frozen=True)
class Fallbacks:
    # As in overrides, by exact name. With "weights_only", a layer computes in float on integer weights.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    standardized: Mapping[str, Tensor] = field(default_factory=dict)  # each layer's center and spread: [2, channels]
    centered: Mapping[str, Tensor] = field(default_factory=dict)  # the offsets to subtract from each layer's input
    observes_held_out: bool = False  # whether the held-out samples set ranges too

    def __bool__(self) -> bool:
        return bool(self.settings or self.standardized or self.centered or self.observes_held_out)

    def __or__(self, other: "Fallbacks") -> "Fallbacks":
        floats = {name: self.settings[name] for name in self.float_names if "skip" not in other.settings.get(name, ())}
        return Fallbacks(
            {**self.settings, **other.settings, **floats},  # 16 bits never replace float
            {**self.standardized, **other.standardized},
            {**other.centered, **self.centered},  # later offsets would be those of the centered input
            self.observes_held_out or other.observes_held_out,
        )

    @property
    def float_names(self) -> list[str]:
        """The operations that compute in float."""
        return [name for name, settings in self.settings.items() if settings.keys() & {"skip", "weights_only"}]

    @property
    def restore_names(self) -> list[str]:
        """The nodes that `standardize_layers` inserts, which a user's overrides cannot name."""
        return [name + _RESTORED_SUFFIX for name in self.standardized]

    @property
    def overrides(self) -> dict[str, dict[str, Any]]:
        """The nearest settings that a user can pass."""
        floats = self.float_names
        return {glob.escape(name): {"skip": True} if name in floats else dict(x) for name, x in self.settings.items()}

    @property
    def decisions(self) -> list[Decision]:
        def find_names(setting: str) -> list[str]:
            return [name for name in self.settings if setting in self.settings[name] and name not in self.restore_names]

        cause = "integer compute caused a large error"
        return [
            *([Decision(DecisionKind.HELD_OUT_OBSERVED)] if self.observes_held_out else []),
            *make_decisions(DecisionKind.CENTERED, self.centered),
            *make_decisions(DecisionKind.STANDARDIZED, self.standardized),
            *make_decisions(DecisionKind.PROMOTED, find_names("activation_bits")),
            *make_decisions(DecisionKind.WEIGHTS_ONLY, find_names("weights_only"), why=cause),
            *make_decisions(DecisionKind.LEFT_FLOAT, find_names("skip")),
        ]


def standardize_layers(network: Network, layers: Mapping[str, Tensor]) -> Network:
    """Return a network in which each of `layers` computes (y - center) / spread, and a float node restores y."""
    network = network.copy() if layers else network
    nodes = network.index_by_name()
    for name, (center, spread) in layers.items():
        layer = nodes[name]
        center, spread = (x.to(network.get_constant(get_argument(layer, "weight"))) for x in (center, spread))
        AffineFolding(network).fold_into(layer, 1 / spread, -center / spread, name)
        shape, after = get_broadcast_shape(get_channel_axis(layer), len(get_shape(layer))), layer.next
        named = {SCALES_SUFFIX: spread, ".offsets": center}
        restored_name = name + _RESTORED_SUFFIX
        constants = [network.add_constant(x.view(shape), restored_name + suffix, after) for suffix, x in named.items()]
        restored = network.insert_node(scale_shift, *constants[:1], *constants, before=after, like=layer)
        get_metadata(restored).name = restored_name
        layer.replace_all_uses_with(restored)
        restored.update_arg(0, layer)
        network.remove_dead_nodes()
    return network


def find_layers_to_standardize(
    calibration: CalibrationResult, qparams: Mapping[Node, Grid], scales: Tensor
) -> dict[str, Tensor]:
    """Return the center and spread of the last layers that lose precision to an offset or to unequal channels."""
    annotation, found = calibration.annotation, {}
    for layer in sorted(annotation.layers.keys() - find_reachable(annotation.layers, get_operands)):
        if (output := annotation.get_fused_output(layer)) in qparams:
            affine = _standardize_output(calibration, output, qparams[output], scales)
        else:
            affine = _extract_large_bias(calibration, layer, qparams)
        is_tied = len(get_argument(layer, "weight").users) > 1
        if affine is not None and affine.shape[1] == count_output_channels(layer) and not is_tied:
            found[get_name(layer)] = affine
    return found


def _standardize_output(calibration: CalibrationResult, tensor: Node, qparams: Grid, scales: Tensor) -> Tensor | None:
    """Return each channel's center and spread, if quantizing relative to those would remove a large error."""
    observer, costs = calibration.observers[tensor], calibration.sensitivities[tensor].all_elements / 12
    low, high = observer.low, observer.high
    center = ((high + low) / 2).where((low < 0) | (4 * low > high), 0)  # values that start at zero must not cross it
    spread = high - center
    spread = spread.where(spread > 0, center.abs().clamp_min(1e-20) * 1e-6)
    before = costs @ (qparams.scale / scales[calibration.scale_groups.get_scale_indices(tensor)]) ** 2
    after = costs @ (spread.double() / 2 ** (qparams.bits - 2)) ** 2
    is_useful = before > max(MIN_STANDARDIZED_ERROR**2, _MIN_SCALE_GAIN**2 * after)
    return torch.stack([center, spread]) if is_useful else None


def _extract_large_bias(calibration: CalibrationResult, layer: Node, qparams: Mapping[Node, Grid]) -> Tensor | None:
    """Return the center and spread that remove the layer's bias, if it is so large that it makes the weights coarse."""
    annotation, network = calibration.annotation, calibration.network
    tensor, spec = annotation.find_input_tensor(layer), annotation.target.bias
    if not (spec and isinstance(spec.grid, Derived) and tensor and layer in annotation.integer_ops):
        return None
    if qparams[tensor].scale * _MAX_BIAS_PENALTY >= compute_min_input_scale(network, layer):  # 0 without a bias
        return None
    bias = network.get_constant(get_argument(layer, "bias")).cpu()
    return torch.stack([bias, torch.ones_like(bias)])


def find_offsets(calibration: CalibrationResult, tensor: Node) -> Tensor | None:
    """Return the middle of each channel's range, or None unless the layers that read `tensor` can absorb an offset."""
    annotation, observer = calibration.annotation, calibration.observers[tensor]
    # The subtraction runs in float, so `tensor` must come from float operations.
    if annotation.target.integer_only or annotation.find_integer_producers(tensor):
        return None
    for layer in get_consumers(tensor):
        if layer not in annotation.layers or observer.axis != get_channel_axis(layer):
            return None
        if get_op(layer) is CONV and (is_transposed(layer) or any(get_argument(layer, "padding"))):
            return None  # the padding would then represent the offset instead of zero
    return (observer.low + observer.high) / 2


def center_inputs(network: Network, offsets: Mapping[str, Tensor]) -> Network:
    """Return a network in which each layer in `offsets` reads its input minus those, and its bias compensates."""
    network = network.copy() if offsets else network
    groups: dict[tuple[Node, int], list[Node]] = {}  # layers with one input share one subtraction
    for layer in (node for node in network.layer_nodes if get_name(node) in offsets):
        groups.setdefault((get_first_input(layer), get_channel_axis(layer)), []).append(layer)
    for (_, axis), layers in groups.items():
        offset = offsets[get_name(layers[0])].to(network.get_constant(get_argument(layers[0], "weight")).device)
        subtract_offsets(network, layers, offset, axis)
        for layer in layers:
            network.replace_constant(layer, 2, compute_centered_bias(network, layer, offset), f"{get_name(layer)}.bias")
    network.remove_dead_nodes()
    return network
