"""Find the quantizers that dominate an output error above `FALLBACK_THRESHOLD`, and propose a fallback for each.

From the cheapest: centering the input, 16 bits, float compute on integer weights, and float weights.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.annotation.settings import get_overrides
from quantizer.calibration.mixed_precision.fallback import Fallbacks, find_offsets
from quantizer.finetune.ablation import Ablation, Quantizer
from quantizer.graph.layers import get_weights
from quantizer.graph.nodes import get_name, get_numel
from quantizer.graph.ops import get_matrices
from quantizer.graph.patterns import get_consumers
from quantizer.options import Options

FALLBACK_THRESHOLD = 0.05  # an error that no ordinary quantizer of 8 bits causes by itself
SEVERE_ERROR = 0.2  # an error so large that even a model with most of its layers in float is better
_MAX_COUNT, _MAX_FRACTION = 4, 0.1  # of the quantizers get a fallback: the larger of these, but at most half
_MIN_GAIN = 2.0  # the ratio of the errors with and without the sensitive quantizers
# Above this error a smaller gain is accepted, and so are quantizers that cause less error than the others together.
LARGE_ERROR, _MIN_LARGE_ERROR_GAIN, _MIN_LARGE_ERROR_FRACTION = 2 * FALLBACK_THRESHOLD, 1.4, 0.3
# Measuring takes a few runs, so it is done only if a few quantizers dominate the estimates, or those are too low.
_CONCENTRATED, _UNEXPLAINED = 0.7, 2.0
_MIN_CLIPPING_FRACTION = 0.5  # of the squared error
_NEGLIGIBLE_CLIPPING_FRACTION = 0.25  # removing it cannot lower the error enough for another round to be adopted
_NEGLIGIBLE_ERROR = 0.015  # a fallback is sufficient if it leaves less
_MAX_WEIGHT_ERROR = 0.03  # that integer weights may still cause in a layer that computes in float
_LARGE_LAYER_FRACTION, _MAX_LARGE_WEIGHT_ERROR = 0.25, 0.1  # of all weights; such a layer in float doubles the file
_MIN_LARGE_LAYER_SIZE = 2**18  # weights; below this, bytes matter less than error
_SMALL_LAYER_FRACTION = 0.001  # of all weights; such a layer in float hardly changes the file's size


def has_harmful_outliers(ablation: Ablation, error: float) -> bool:
    """Return whether held-out samples lie far outside the ranges, and their clipping contributes to a large `error`."""
    if error <= FALLBACK_THRESHOLD or not ablation.calibration.clips_held_out:
        return False
    return bool(ablation.closed_loop) or ablation.clipping_error**2 > _NEGLIGIBLE_CLIPPING_FRACTION * error**2


def is_caused_by_clipping(ablation: Ablation, estimates: Mapping[Quantizer, float], error: float) -> bool:
    """Return whether `error` is far above the `estimates` because the held-out samples exceed the ranges."""
    if error <= FALLBACK_THRESHOLD or _is_explained(estimates, error) or ablation.closed_loop:
        return False
    return ablation.clipping_error**2 > _MIN_CLIPPING_FRACTION * error**2


def _is_explained(estimates: Mapping[Quantizer, float], error: float) -> bool:
    return error < _UNEXPLAINED * math.sqrt(sum(estimates.values()))


def propose_fallbacks(
    ablation: Ablation, estimates: Mapping[Quantizer, float], error: float, options: Options
) -> tuple[Fallbacks, float]:
    """Return the fallbacks, if any, for a measured `error`, and with them the error of the insensitive quantizers.

    `estimates` are the noise model's squared errors.
    """
    candidates = sorted(estimates, key=lambda quantizer: -estimates[quantizer])
    max_count = min(len(candidates) // 2, max(_MAX_COUNT, int(_MAX_FRACTION * len(candidates))))
    estimated = sum(estimates.values())
    annotation = ablation.calibration.annotation
    is_large_error = error > LARGE_ERROR and not annotation.is_low_bit
    is_large_error &= not annotation.target.integer_only  # where a float operation leaves the device
    leading = candidates[: max(max_count, _MAX_COUNT) if is_large_error else _MAX_COUNT]
    is_spread = sum(estimates[quantizer] for quantizer in leading) < _CONCENTRATED * estimated
    is_low_bit_error = (
        sum(estimates[x] / 4 ** max(0, 8 - ablation.get_bits(x)) for x in estimates)
        < (FALLBACK_THRESHOLD / _UNEXPLAINED) ** 2
    )
    is_explained = _is_explained(estimates, error)
    if error <= FALLBACK_THRESHOLD or not max_count or (is_explained and (is_spread or is_low_bit_error)):
        return Fallbacks(), error
    errors, other_error = ablation.find_sensitive_quantizers(candidates, _NEGLIGIBLE_ERROR, FALLBACK_THRESHOLD)
    fallbacks = {quantizer: _select_fallback(ablation, quantizer, options) for quantizer in list(errors)[:max_count]}
    # A float layer costs speed, so it takes more error to justify one than a 16-bit tensor.
    min_errors = {x: 2 * _NEGLIGIBLE_ERROR if fallbacks[x].float_names else 0 for x in fallbacks if fallbacks[x]}
    sensitive = [quantizer for quantizer in min_errors if errors[quantizer] > min_errors[quantizer]]
    if not sensitive or errors[sensitive[0]] < max(FALLBACK_THRESHOLD, error / _UNEXPLAINED / len(sensitive) ** 0.5):
        return Fallbacks(), other_error
    total = math.hypot(other_error, *errors.values())
    while sensitive:
        rest = math.hypot(other_error, *(x for quantizer, x in errors.items() if quantizer not in sensitive))
        if errors[sensitive[-1]] > rest and _MIN_GAIN * rest < total:  # each one exceeds the remaining error
            break
        is_significant = errors[sensitive[-1]] > max(FALLBACK_THRESHOLD, _MIN_LARGE_ERROR_FRACTION * rest)
        if is_large_error and is_significant and _MIN_LARGE_ERROR_GAIN * rest < total:
            break
        sensitive.pop()
    merged = functools.reduce(operator.or_, (fallbacks[quantizer] for quantizer in sensitive), Fallbacks())
    merged = _skip_small_float_layers(annotation, merged, options)
    return _drop_unused_promotions(annotation, merged), other_error


def _drop_unused_promotions(annotation: Annotation, fallbacks: Fallbacks) -> Fallbacks:
    """Remove the settings of tensors that `fallbacks` leave unquantized, because all that needs them is float."""
    floats, settings = set(fallbacks.float_names), dict(fallbacks.settings)
    for tensor in annotation.tensor_bits:
        if get_name(tensor) not in floats and floats.issuperset(map(get_name, annotation.find_dependent_ops(tensor))):
            settings.pop(get_name(tensor), None)
    return replace(fallbacks, settings=settings)


def propose_weight_fallbacks(
    annotation: Annotation, impacts: Mapping[Node, float], error: float, options: Options
) -> Fallbacks:
    """Return fallbacks for the embeddings and recurrent layers whose 8-bit weights cause most of a large `error`.

    `impacts` are their measured squared errors.
    """
    candidates = [x for x in impacts if annotation.weight_only[x] == 8 and not _has_weight_override(x, options)]
    tied_impacts = {x: sum(impacts[y] for y in impacts if get_matrices(y) == get_matrices(x)) for x in candidates}
    sensitive = [node for node in candidates if tied_impacts[node] > LARGE_ERROR**2]
    explains_error = sum(impacts[node] for node in sensitive) > error**2 * (1 - _MIN_GAIN**-2)
    return Fallbacks({get_name(node): {"skip": True} for node in sensitive if explains_error})


def _select_fallback(ablation: Ablation, quantizer: Quantizer, options: Options) -> Fallbacks:
    """Return what removes the quantizer's error, or nothing if that would contradict an override."""
    annotation, node = ablation.calibration.annotation, quantizer.node
    if quantizer.of_weights:
        return _compute_in_float(ablation, [node], options)
    if node in annotation.overridden:
        return Fallbacks()
    offsets = ablation.ranks.broadcast(find_offsets(ablation.calibration, node))
    if offsets is not None and ablation.measure_centered_error(node, offsets) < _NEGLIGIBLE_ERROR:
        return Fallbacks(centered={get_name(layer): offsets for layer in get_consumers(node)})
    can_promote = annotation.tensor_bits[node] < annotation.target.max_activation_bits == 16
    if can_promote and ablation.measure_error({quantizer}, bits=16) < _NEGLIGIBLE_ERROR:
        return Fallbacks({get_name(node): {"activation_bits": 16}})
    return _compute_in_float(ablation, sorted(annotation.find_dependent_ops(node)), options)


def _skip_small_float_layers(annotation: Annotation, fallbacks: Fallbacks, options: Options) -> Fallbacks:
    """Add float weights for the small layers that compute in float after `fallbacks`, where they cost no speed."""
    if annotation.target.integer_only:
        return fallbacks
    promoted = [x for x in annotation.tensor_bits if "activation_bits" in fallbacks.settings.get(get_name(x), ())]
    names = {*fallbacks.float_names, *(get_name(node) for x in promoted for node in annotation.find_dependent_ops(x))}
    limit = _SMALL_LAYER_FRACTION * _count_weights(annotation)
    small = [x for x in annotation.layers if get_name(x) in names and get_numel(get_weights(x)[0]) < limit]
    return fallbacks | Fallbacks({get_name(x): {"skip": True} for x in small if not _has_weight_override(x, options)})


def _count_weights(annotation: Annotation) -> int:
    return sum(map(get_numel, {get_weights(layer)[0] for layer in annotation.weight_bits}))


def _has_weight_override(node: Node, options: Options) -> bool:
    return bool(get_overrides(node, options).keys() & {"skip", "weight_bits"})


def _compute_in_float(ablation: Ablation, nodes: Sequence[Node], options: Options) -> Fallbacks:
    if any(_has_weight_override(node, options) for node in nodes):
        return Fallbacks()
    keys = {get_name(x): "weights_only" if _keeps_integer_weights(ablation, x) else "skip" for x in nodes}
    return Fallbacks({name: {key: True} for name, key in keys.items()})


def _keeps_integer_weights(ablation: Ablation, node: Node) -> bool:
    annotation = ablation.calibration.annotation
    if annotation.target.integer_only or node not in annotation.layers:
        return False
    total = _count_weights(annotation)
    is_large = get_numel(get_weights(node)[0]) > _LARGE_LAYER_FRACTION * total > _MIN_LARGE_LAYER_SIZE
    return ablation.measure_weight_only_error(node) < (_MAX_LARGE_WEIGHT_ERROR if is_large else _MAX_WEIGHT_ERROR)
