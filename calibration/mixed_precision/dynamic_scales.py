"""Give a scale for each token, and centering, to the layer inputs where that removes enough error for its latency."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.annotation.linear_kernels import use_dynamic_scales
from quantizer.calibration.cost_model import (
    estimate_centering_time,
    estimate_dynamic_time,
    estimate_network_time,
)
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.noise_terms import make_error_function
from quantizer.calibration.qparams import create_distribution
from quantizer.calibration.ranges import choose_tensor_qparams
from quantizer.core.decisions import DecisionKind, make_decisions
from quantizer.graph.nodes import get_first_input, get_name
from quantizer.graph.patterns import get_consumers
from quantizer.resources.process_group import ProcessGroup

DYNAMIC_ERROR_PER_LATENCY = 10.0  # the fraction of squared error to remove for each fraction of latency added
_MIN_CENTERING_GAIN = 1.1  # of an input's squared error. Less is within the noise of the estimate
_FITTED_FRACTION = 0.3  # of the weights' modelled error, which is that of nearest rounding, that remains after a fit
Equalizer = Callable[[NoiseModel], Tensor]


def choose_dynamic_inputs(noise: NoiseModel, equalize: Equalizer, ranks: ProcessGroup) -> NoiseModel:
    """Return the noise model of an annotation with the chosen dynamic inputs and offsets."""
    annotation = noise.calibration.annotation
    candidates = annotation.dynamic_candidates
    all_dynamic = use_dynamic_scales(annotation, set(candidates))
    if not (inputs := all_dynamic.dynamic_inputs):
        return noise
    all_centered, static_scales = _center_inputs(all_dynamic, noise, inputs), equalize(noise)
    scales = equalize(noise.with_annotation(all_centered, static_scales)) if candidates else static_scales
    centered = noise.with_annotation(all_centered, scales)
    errors = _estimate_input_errors(centered, inputs, scales)
    uncentered = _estimate_input_errors(noise.with_annotation(all_dynamic, scales), inputs, scales)
    static = _estimate_input_errors(noise, candidates, static_scales)

    # Each input's options, as (added latency, squared error) by (is dynamic, is centered).
    options: dict[Node, dict[tuple[bool, bool], tuple[float, float]]] = {}
    for x in inputs:
        time = estimate_dynamic_time(annotation, x) if x in static else 0.0
        options[x] = {(False, False): (0.0, static[x])} if x in static else {}
        options[x][True, False] = (time, uncentered[x])
        if uncentered[x] > _MIN_CENTERING_GAIN * errors[x]:
            options[x][True, True] = (time + estimate_centering_time(annotation, x), errors[x])
    other_layers = {layer for layer in annotation.layers if get_first_input(layer) not in inputs}
    other_terms = [term for x, term in centered.activations.items() if x not in inputs]
    other_error = _estimate_weight_error(centered, other_layers, scales)
    other_error += make_error_function(other_terms)(scales, 1 / scales).item()
    choices = _select_options(options, other_error, estimate_network_time(annotation))
    choices = dict(zip(choices, ranks.broadcast(list(choices.values())), strict=True))
    tensors = [x for x in candidates if choices[x][0]]
    annotation = _center_inputs(
        use_dynamic_scales(annotation, set(tensors)), noise, [x for x in inputs if choices[x][1]]
    )
    layers = sorted(layer for layer in annotation.dynamic if get_first_input(layer) in annotation.offsets)
    decisions = make_decisions(DecisionKind.DYNAMIC, map(get_name, tensors))
    decisions += make_decisions(DecisionKind.CENTERED, map(get_name, layers))
    return noise.with_annotation(replace(annotation, decisions=annotation.decisions + decisions), scales)


def _select_options[Key](
    options: Mapping[Node, Mapping[Key, tuple[float, float]]], other_error: float, total_time: float
) -> dict[Node, Key]:
    """Select each input's option. What its latency must gain is a fraction of the total error that finally remains."""

    def select_option(x: Node, total_error: float) -> Key:
        def compute_cost(key: Key) -> float:
            time, error = options[x][key]
            return error + DYNAMIC_ERROR_PER_LATENCY * time / total_time * total_error

        return min(options[x], key=compute_cost)

    # From the least error upwards: from the most, many equally bad inputs would each be too small a fraction.
    previous_error, total_error = -1.0, 0.0
    while total_error > previous_error:
        choices = {x: select_option(x, total_error) for x in options}
        previous_error, total_error = total_error, other_error + sum(options[x][choices[x]][1] for x in options)
    return choices


def _estimate_input_errors(noise: NoiseModel, inputs: Collection[Node], scales: Tensor) -> dict[Node, float]:
    """Return the squared error of each input's quantizer and of its layers' weights, between which `scales` trade."""
    return {
        x: _estimate_weight_error(noise, get_consumers(x), scales) + _estimate_rounding_error(noise, x, scales)
        for x in inputs
    }


def _estimate_weight_error(noise: NoiseModel, layers: Collection[Node], scales: Tensor) -> float:
    terms = [term for layer, term in noise.weights.items() if layer in layers]
    return _FITTED_FRACTION * make_error_function(terms)(scales, 1 / scales).item()


def _estimate_rounding_error(noise: NoiseModel, x: Node, scales: Tensor) -> float:
    """Return the squared error of the quantizer of `x`. A static one's term overstates it, as it never clips."""
    annotation = noise.calibration.annotation
    if x not in annotation.tensor_bits:
        return make_error_function([noise.activations[x]])(scales, 1 / scales).item()
    distribution = create_distribution(noise, x, scales)
    return distribution.compute_error(choose_tensor_qparams(distribution, "output", annotation.get_tensor_spec(x), x))


def _center_inputs(annotation: Annotation, noise: NoiseModel, inputs: Collection[Node]) -> Annotation:
    return replace(annotation, offsets={x: noise.calibration.token_statistics[x].mean.float() for x in inputs})
