"""Create the quantized network from the float one, and the float layers that its layers are fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.calibrate import CalibrationResult
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.scale_groups import ScaleGroups
from quantizer.calibration.norms import absorb_scales, can_absorb_scales, subtract_offsets
from quantizer.core.node_annotation import SCALES_SUFFIX
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.core.spec import DynamicSpec
from quantizer.graph import layers
from quantizer.graph.layers import count_output_channels, find_residual_add
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_broadcast_shape, get_first_input, get_metadata, get_name, get_shape
from quantizer.graph.ops import fake_quantize_rows


@dataclass(frozen=True)
class FloatLayer:
    """A float layer with the equalization scales applied: what the corresponding quantized layer should compute."""

    float_network: Network
    node: Node
    input_scales: Tensor
    output_scales: Tensor
    scale_groups: ScaleGroups
    gain_shift: Tensor | None = None  # applied to each output before its scale, if a smooth activation follows
    input_offsets: Tensor | None = None  # subtracted from the input before its scales are applied
    outputs: slice = field(default_factory=lambda: layers.ALL_OUTPUTS)  # the rows of the weights that it stands for

    def select_outputs(self, outputs: slice) -> "FloatLayer":
        """Return the part of a whole linear layer that computes `outputs`."""
        gain_shift = None if self.gain_shift is None else self.gain_shift[:, outputs]
        return replace(self, outputs=outputs, output_scales=self.output_scales[outputs], gain_shift=gain_shift)

    @property
    def gains(self) -> Tensor:
        """The quantized layer's outputs are the float one's times `gains`, plus `shifts`."""
        return self.output_scales if self.gain_shift is None else self.output_scales * self.gain_shift[0]

    @property
    def shifts(self) -> Tensor:
        return self.output_scales * (0 if self.gain_shift is None else self.gain_shift[1])

    def compute_matrix(self) -> Tensor:
        """Return the scaled weights, as [groups, outputs, kernel elements x inputs]."""
        weight = self.float_network.get_constant(get_argument(self.node, "weight"))
        matrix = layers.to_matrix(self.node, weight, self.outputs)
        rows = self.gains.to(matrix.device).view(len(matrix), -1, 1)
        return (matrix * rows).div_(layers.expand_to_columns(self.node, self.input_scales.to(matrix.device)))

    @property
    def is_residual_scaled(self) -> bool:
        """Whether the residual Add that follows works on scaled values too."""
        return find_residual_add(self.node) in self.scale_groups.channels

    def compute_bias(self) -> Tensor:
        bias = self.float_network.get_constant(get_argument(self.node, "bias"))
        bias = None if bias is None else bias[self.outputs]
        if self.input_offsets is not None:
            bias = compute_centered_bias(self.float_network, self.node, self.input_offsets, self.outputs)
        device = self.float_network.get_constant(get_argument(self.node, "weight")).device
        return self.gains.to(device) * (0 if bias is None else bias) + self.shifts.to(device)


def compute_centered_bias(
    network: Network, layer: Node, offsets: Tensor, outputs: slice = layers.ALL_OUTPUTS
) -> Tensor:
    """Return the bias with which `layer` gives the same `outputs` on its input minus `offsets`."""
    weight, bias = (network.get_constant(get_argument(layer, name)) for name in ("weight", "bias"))
    columns = layers.expand_to_columns(layer, offsets.to(weight.device)).double().mT
    chunks = layers.iterate_matrix_chunks(layer, weight if outputs == layers.ALL_OUTPUTS else weight[outputs])
    shift = torch.cat([rows.double() @ columns for rows in chunks], 1)
    return (shift.flatten() + (0 if bias is None else bias[outputs])).float()


def create_quantized_network(annotation: Annotation) -> QuantizedNetwork:
    """Return a copy in which each layer has its own weight, and a bias unless that would cost time."""
    quantized = QuantizedNetwork(annotation.network.signature, annotation.target)
    annotation.network.copy_into(quantized)
    nodes = quantized.index_by_name()
    for node, function in annotation.substitutes.items():
        nodes[get_name(node)].target = function
    for original in annotation.layers:
        layer = nodes[get_name(original)]
        for index, role in enumerate(("weight", "bias"), 1):
            constant, name = get_argument(layer, index), f"{get_name(layer)}.{role}"
            if constant is not None and len(constant.users) > 1:
                quantized.replace_constant(layer, index, quantized.get_constant(constant), name)
            elif constant is None and annotation.has_bias(original):
                zeros = quantized.get_constant(get_argument(layer, "weight")).new_zeros(count_output_channels(layer))
                quantized.replace_constant(layer, index, zeros, name)
    return quantized


def create_float_layers(noise: NoiseModel, scales: Tensor, *, with_gain_shift: bool = True) -> dict[str, FloatLayer]:
    annotation, scale_groups, scales = noise.calibration.annotation, noise.calibration.scale_groups, scales.float()
    fits = {noise.find_preceding_layer(node): fit for node, fit in noise.fits.items() if with_gain_shift}
    float_layers = {}
    for layer in annotation.layers:
        input_scales = scales[scale_groups.get_input_scale_indices(layer)]
        output_scales = scales[scale_groups.get_scale_indices(layer)]
        gain_shift = fits[layer].fit_gain_shift(output_scales) if layer in fits else None
        output_scales = output_scales.expand(count_output_channels(layer))
        offsets = annotation.offsets.get(get_first_input(layer)) if layer in annotation.dynamic else None
        float_layers[get_name(layer)] = FloatLayer(
            annotation.network, layer, input_scales, output_scales, scale_groups, gain_shift, offsets
        )
    return float_layers


def insert_rescaling(
    quantized: Network, calibration: CalibrationResult, scales: Tensor, device: torch.device
) -> dict[Node, Node]:
    """Add the multiplications at the borders of scale groups, and return each quantized tensor's new node."""
    scale_groups, copies = calibration.scale_groups, quantized.index_by_name()
    nodes = dict(copies)

    def insert_product(float_node: Node, suffix: str, values: Tensor, axis: int) -> Node | None:
        if (values.float() == 1).all():
            return None
        x = nodes[get_name(float_node)]
        after, name = quantized.inputs[-1].next if x.op == "placeholder" else x.next, f"{get_name(x)}.{suffix}"
        shape = get_broadcast_shape(axis, len(get_shape(x)))
        constant = quantized.add_constant(values.float().view(shape).to(device), name + SCALES_SUFFIX, after)
        product = quantized.insert_node(torch.ops.aten.mul.Tensor, x, constant, before=after, like=x)
        get_metadata(product).name = name
        return product

    def multiply_result(float_node: Node, suffix: str, values: Tensor, axis: int) -> None:
        if product := insert_product(float_node, suffix, values, axis):
            x = nodes[get_name(float_node)]
            x.replace_all_uses_with(product)
            product.update_arg(0, x)
            nodes[get_name(float_node)] = product

    for head in scale_groups.heads:  # the table's columns are divided by the scales of the head's input
        for lookup in layers.find_tied_embeddings(head):
            multiply_result(
                lookup, "restored", scales[scale_groups.get_input_scale_indices(head)], len(get_shape(lookup)) - 1
            )
    for tensor in scale_groups.scaled_at:
        values, axis = scales[scale_groups.get_scale_indices(tensor)], scale_groups.channels[tensor].axis
        if can_absorb_scales(tensor, axis):
            absorb_scales(quantized, copies[get_name(tensor)], values)
        else:
            multiply_result(tensor, "scaled", values, axis)
    unscaled: dict[Node, Node | None] = {}
    for x, consumer in scale_groups.unscaled_at:
        if x not in unscaled:
            values = scales[scale_groups.get_scale_indices(x)].reciprocal()
            unscaled[x] = insert_product(x, "unscaled", values, scale_groups.channels[x].axis)
        if product := unscaled[x]:
            copies[get_name(consumer)].replace_input_with(nodes[get_name(x)], product)
    return {tensor: nodes[get_name(tensor)] for tensor in calibration.annotation.tensor_bits}


def insert_dynamic_quantizers(quantized: Network, annotation: Annotation, originals: Mapping[str, FloatLayer]) -> None:
    """Center and quantize the input of each dynamic layer. `originals` have any offsets and scales."""
    nodes, groups = quantized.index_by_name(), dict[tuple[Node, DynamicSpec], list[Node]]()
    for layer, spec in sorted(annotation.dynamic.items()):
        groups.setdefault((get_first_input(nodes[get_name(layer)]), spec), []).append(nodes[get_name(layer)])
    for (_, spec), group in groups.items():
        first, original = group[0], originals.get(get_name(group[0]))
        if original and original.input_offsets is not None:
            device = quantized.get_constant(get_argument(first, "weight")).device
            offsets = (original.input_offsets * original.input_scales).to(device)
            subtract_offsets(quantized, group, offsets, layers.get_channel_axis(first))
        x = get_first_input(first)
        rounded = quantized.insert_node(fake_quantize_rows, x, spec.symmetric, spec.block_size, before=first, like=x)
        get_metadata(rounded).name = f"{get_name(first)}.input"
        for layer in group:
            layer.update_arg(0, rounded)
