"""Model the squared output error as a function of the equalization scales. See docs/noise_model.md."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.calibrate import CalibrationResult
from quantizer.calibration.equalization.noise_terms import (
    NORM_ORDER,
    ActivationError,
    ActivationNoise,
    WeightNoise,
)
from quantizer.calibration.equalization.smooth_activations import ActivationFit
from quantizer.graph.blocks import split_blocks
from quantizer.graph.layers import get_channel_axis, get_kernel_size, get_matrix_shape, get_next_activation, to_matrix
from quantizer.graph.nodes import get_argument, get_first_input
from quantizer.graph.ops import LINEAR, RELU6, get_active_range, get_op

_DOWNSCALING_ERROR = 0.4  # the squared error of each value near zero, when a smooth activation's input is halved
_UPSCALING_WEIGHT = 10.0  # a smooth activation's error is systematic, so it counts more than noise
_MIN_FRACTION = 0.01  # added to each channel's fraction of values near zero; also of the median input variance
_DYNAMIC_LEVELS = 254
_BLOCK_RANGE_RATIO = 2  # of a token's largest magnitude to that of a typical block of it
_MAX_ROWS = 256  # of a per-channel weight matrix: a sample of the rows estimates their mean error
_MAX_LINEAR_WEIGHTS, _MIN_ROWS = 2**23, 32  # the samples of all linear layers together stay in memory, as float64


def count_sampled_rows(layers: Iterable[Node]) -> int:
    """Return how many rows of each weight matrix the model keeps, at most."""
    column_count = sum(get_matrix_shape(layer)[2] for layer in layers if get_op(layer) is LINEAR)
    return min(max(_MAX_LINEAR_WEIGHTS // max(1, column_count), _MIN_ROWS), _MAX_ROWS)


class NoiseModel:
    """An error term for each quantizer of a calibrated network."""

    def __init__(self, calibration: CalibrationResult) -> None:
        self.calibration = calibration
        # The equalization scales near which the terms of dynamic inputs are exact.
        self._reference_scales = torch.ones(calibration.scale_groups.scale_count, dtype=torch.float64)
        annotation, smooth = calibration.annotation, calibration.scale_groups.smooth
        self.activations = {tensor: self._make_activation_noise(tensor) for tensor in annotation.tensor_bits}
        self.activations |= {x: self._make_dynamic_noise(x) for x in annotation.dynamic_inputs}
        row_count = count_sampled_rows(annotation.layers)
        self.weights = {layer: self._make_weight_noise(layer, row_count) for layer in annotation.layers}
        observers = {node: calibration.observers[get_first_input(node)] for node in smooth}
        self.fits = {node: ActivationFit(node, observers[node], annotation.substitutes.get(node)) for node in smooth}
        self.activation_errors = [self._make_activation_error(node) for node in smooth]

    def with_annotation(self, annotation: Annotation, reference_scales: Tensor | None = None) -> Self:
        """Return a copy for an `annotation` that differs only in its bit widths, dynamic inputs or decisions."""
        model, bits, get_spec = copy.copy(self), annotation.tensor_bits, annotation.get_weight_spec
        model._reference_scales = self._reference_scales if reference_scales is None else reference_scales
        model.calibration = replace(self.calibration, annotation=annotation)
        model.activations = {
            x: replace(term, levels=2 ** bits[x] - 1) for x, term in self.activations.items() if x in bits
        }
        model.activations |= {x: model._make_dynamic_noise(x) for x in annotation.dynamic_inputs}
        model.weights = {x: replace(term, levels=get_spec(x).half_range) for x, term in self.weights.items()}
        return model

    def estimate_range(self, node: Node) -> tuple[Tensor, Tensor]:
        """Return each channel's range below and above zero, limited to the next activation's active range."""
        observer, sample_count = self.calibration.observers[node], self.calibration.sample_count
        observed = torch.stack([-observer.low, observer.high]).double().clamp_min(0)
        sides = observed + torch.stack(observer.estimate_tails())
        below, above = (side + side.max() / (2 * sample_count) for side in sides)  # unseen data has a wider range
        if activation := get_next_activation(node):
            low, high = get_active_range(activation)
            below, above = below.clamp_max(max(-low, 0)), above.clamp_max(max(high, 0))
        return below, above.clamp_max(6 if get_op(node) is RELU6 else torch.inf)

    def find_preceding_layer(self, activation: Node) -> Node | None:
        """Return the layer whose weights and bias can scale and shift the input of a smooth `activation`, if any."""
        layer = get_first_input(activation)
        if layer not in self.weights or layer in self.calibration.scale_groups.tied:
            return None
        return layer if get_argument(layer, "bias") is not None and get_next_activation(layer) is activation else None

    def _make_activation_noise(self, tensor: Node) -> ActivationNoise:
        annotation, ranges = self.calibration.annotation, torch.stack(self.estimate_range(tensor))
        if annotation.target.activations.symmetric:
            ranges = ranges.amax(0).expand_as(ranges)
        indices = self.calibration.scale_groups.get_scale_indices(tensor)
        sensitivity = self.calibration.sensitivities[tensor].nonzero_elements
        return ActivationNoise(indices, ranges, sensitivity, 2 ** annotation.tensor_bits[tensor] - 1)

    def _make_dynamic_noise(self, x: Node) -> ActivationNoise:
        annotation, statistics = self.calibration.annotation, self.calibration.token_statistics[x]
        layer = min(annotation.dynamic.keys() & x.users)
        indices = self.calibration.scale_groups.get_input_scale_indices(layer)
        levels = _DYNAMIC_LEVELS * (_BLOCK_RANGE_RATIO if annotation.dynamic[layer].block_size else 1)
        ranges = statistics.estimate_ranges(
            self._reference_scales[indices], NORM_ORDER, centered=x in annotation.offsets
        )
        return ActivationNoise(indices, ranges.expand(2, -1), statistics.sensitivity, levels)

    def _make_activation_error(self, node: Node) -> ActivationError:
        fit, sensitivity = self.fits[node], self.calibration.sensitivities[node].all_elements
        indices = self.calibration.scale_groups.get_scale_indices(node)
        downscaling = (fit.compute_nonlinear_fraction() + _MIN_FRACTION) * _DOWNSCALING_ERROR
        upscaling = fit.compute_upscaling_error() * _UPSCALING_WEIGHT
        best = fit.find_best_scales() if node in self.calibration.annotation.substitutes else torch.ones(len(indices))
        return ActivationError(indices, sensitivity * downscaling, sensitivity * upscaling, best)

    def _make_weight_noise(self, layer: Node, row_count: int) -> WeightNoise:
        calibration, (groups, outputs, _) = self.calibration, get_matrix_shape(layer)
        spec = calibration.annotation.get_weight_spec(layer)
        stride = -(-outputs // row_count) if spec.per_channel else 1
        columns = calibration.scale_groups.get_input_scale_indices(layer).view(groups, -1)
        rows = calibration.scale_groups.get_scale_indices(layer).expand(groups * outputs).reshape(groups, -1)
        weight = calibration.network.get_constant(get_argument(layer, "weight"))
        matrix = to_matrix(layer, weight, slice(None, None, stride)).abs()
        abs_max = max(matrix.max().item(), 1e-30)
        powers = matrix.double().div_(abs_max).clamp_min_(1e-8)
        for _ in range(NORM_ORDER.bit_length() - 1):  # far faster than pow
            powers.square_()
        powers = powers.unflatten(2, (-1, columns.shape[1])).sum(2).cpu()
        observer = calibration.observers[get_first_input(layer)]
        variance = observer.compute_variance()
        if observer.axis != get_channel_axis(layer):
            variance = variance.mean().expand(columns.numel())
        if (statistics := calibration.token_statistics.get(get_first_input(layer))) and statistics.sensitivity.any():
            variance = statistics.compute_power(centered=True)  # in which outlier tokens count by their effect
        variance = variance + calibration.estimate_lookup_variance(layer)
        variance = (variance + _MIN_FRACTION * variance.median()).view(groups, -1) * math.prod(get_kernel_size(layer))
        sensitivity = calibration.sensitivities[layer].expand_channels(groups * outputs).reshape(groups, -1)
        rows, sensitivity = rows[:, ::stride], sensitivity[:, ::stride] * stride
        if spec.block_size:  # each block is a group with a range of its own. Padding has index 0 and no variance
            columns, variance = (split_blocks(x[0], spec.block_size) for x in (columns, variance))
            powers = split_blocks(powers[0], spec.block_size).transpose(0, 1).contiguous()
            rows, sensitivity = (x.expand(len(columns), -1) for x in (rows, sensitivity))
        return WeightNoise(columns, rows, powers, abs_max, variance, sensitivity, spec.half_range, spec.per_channel)
