"""Adjust equalization scales to power-of-two ranges, of which a tensor would otherwise waste up to half."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.noise_terms import compute_gradients, make_error_function
from quantizer.calibration.equalization.solve import compute_scale_bounds, find_rescaled_groups
from quantizer.calibration.prepare import FloatLayer, create_float_layers
from quantizer.calibration.qparams import create_distribution
from quantizer.calibration.ranges import CLIP_PENALTY, choose_tensor_qparams, get_clip_penalty
from quantizer.graph.layers import expand_to_columns
from quantizer.graph.nodes import get_first_input, get_name

_PHASE_COUNT = 12  # multipliers tried within one octave
_ROUNDS = 60  # of annealing
_TEMPERATURES = (0.2, 0.002)  # in its first and last round, as fractions of a group's minimum error
_LARGE_FRACTION, _MAX_LARGE_WEIGHTS = 1 / 8, 2**14  # limits on the weights whose clipping is counted
_RATIOS = 2 ** (-torch.arange(8, dtype=torch.float64)[:, None] / 4)  # by which a channel may shrink


@dataclass
class _ErrorTerm:
    """A tensor's error at each phase of the ratio between the multipliers of two scale groups."""

    numerator: int | None
    denominator: int | None
    errors: np.ndarray


def fill_ranges(noise: NoiseModel, scales: Tensor) -> Tensor:
    """Return the equalization `scales`, with each free group multiplied by the scalar that fills its ranges best.

    The scalar is a phase: a fraction of an octave.
    """
    annotation, groups = noise.calibration.annotation, noise.calibration.scale_groups
    lower, upper = compute_scale_bounds(noise)
    multipliers = {}  # for each scale group that is not fixed, its multiplier at each phase, if one is allowed
    fixed_groups = {*find_rescaled_groups(noise), *groups.smooth_groups}
    for group in sorted(groups.group_indices.keys() - fixed_groups):
        index = groups.group_indices[group]
        low, high = (lower[index] / scales[index]).max().item(), (upper[index] / scales[index]).min().item()
        # A multiplier and its half fill a range equally well.
        trials = [[2 ** (phase / _PHASE_COUNT - octave) for octave in (0, 1)] for phase in range(_PHASE_COUNT)]
        multipliers[group] = [next((f for f in pair if low * 0.999 <= f <= high * 1.001), None) for pair in trials]
    originals = create_float_layers(noise, scales, with_gain_shift=False)
    tensors = [x for x in annotation.tensor_bits if _get_sole_group(noise, x) in multipliers]
    terms = [_make_activation_term(noise, tensor, scales) for tensor in tensors]
    for layer in annotation.layers:
        if multipliers.keys() & {_get_sole_group(noise, layer), _get_sole_group(noise, get_first_input(layer))}:
            terms.append(_make_weight_term(noise, layer, originals[get_name(layer)]))
    scales = scales.clone()
    for group, phase in _anneal_phases(terms, multipliers).items():
        scales[groups.group_indices[group]] *= multipliers[group][phase] or 1
    return scales


def _get_sole_group(noise: NoiseModel, node: Node) -> int | None:
    scale_groups = set(noise.calibration.scale_groups.get_groups(node))
    return scale_groups.pop() if len(scale_groups) == 1 else None


def _compute_phase_errors(abs_max: float, levels: float, compute_error: Callable[[Tensor], Tensor]) -> np.ndarray:
    """Return a tensor's minimum error at each phase. Scaling it up equals quantizing it at a smaller scale."""
    covering = 2.0 ** math.ceil(math.log2(max(abs_max, 1e-30) / levels))
    candidates = 2 * covering * 2 ** (-torch.arange(4 * _PHASE_COUNT) / _PHASE_COUNT)
    return compute_error(candidates).view(-1, _PHASE_COUNT).amin(0).cpu().numpy()


def _make_activation_term(noise: NoiseModel, tensor: Node, scales: Tensor) -> _ErrorTerm:
    values, spec = create_distribution(noise, tensor, scales), noise.calibration.annotation.get_tensor_spec(tensor)
    levels, penalty = -spec.quant_min, get_clip_penalty("output", spec)

    def compute_error(candidates: Tensor) -> Tensor:
        clipping = sum(values.compute_clipping_error(candidates * bound) for bound in (levels - 1, -levels))
        return penalty * clipping + values.compute_rounding_error(candidates.double())

    errors = _compute_phase_errors(max(-values.low, values.high), levels, compute_error)
    return _ErrorTerm(_get_sole_group(noise, tensor), None, errors)


def _make_weight_term(noise: NoiseModel, layer: Node, original: FloatLayer) -> _ErrorTerm:
    term, matrix = noise.weights[layer], original.compute_matrix().abs_().cpu()
    rows = term.sensitivity / original.gains.view_as(term.sensitivity) ** 2
    columns = expand_to_columns(layer, term.variance.flatten() * original.input_scales**2)[:, 0]
    columns = columns * term.variance.shape[1] / columns.shape[1]  # the variance was summed over the kernel
    total, abs_max = (rows.sum(1) * columns.sum(1)).sum(), matrix.max().item()
    group, row, column = (matrix > abs_max * _LARGE_FRACTION).nonzero().unbind(1)
    large, order = matrix[group, row, column].topk(min(len(group), _MAX_LARGE_WEIGHTS))
    costs = (rows[group, row] * columns[group, column])[order]

    def compute_error(candidates: Tensor) -> Tensor:
        clipped = (large - candidates[:, None] * term.levels).clamp_min(0).double()
        return 2 * clipped.square() @ costs + total * candidates.double() ** 2 / 12

    errors = _compute_phase_errors(abs_max, term.levels, compute_error)
    return _ErrorTerm(_get_sole_group(noise, layer), _get_sole_group(noise, get_first_input(layer)), errors)


def _anneal_phases(terms: list[_ErrorTerm], multipliers: dict[int, list[float | None]]) -> dict[int, int]:
    """Choose each group's phase by simulated annealing. Weights couple groups, so a greedy search stalls."""
    generator, phases = np.random.default_rng(0), dict.fromkeys(multipliers, 0)
    terms = [term for term in terms if term.numerator != term.denominator]
    group_terms = {group: [x for x in terms if group in (x.numerator, x.denominator)] for group in multipliers}
    for temperature in [*np.geomspace(*_TEMPERATURES, _ROUNDS), 0, 0]:
        for group, adjacent in group_terms.items():
            trials: dict[int | None, Any] = {**phases, group: np.arange(_PHASE_COUNT)}  # type: ignore[dict-item]
            cost = np.zeros(_PHASE_COUNT)
            for term in adjacent:
                cost += term.errors[(trials.get(term.numerator, 0) - trials.get(term.denominator, 0)) % _PHASE_COUNT]
            cost -= temperature * cost.min() * generator.gumbel(size=_PHASE_COUNT)
            phases[group] = int(np.where([option is None for option in multipliers[group]], np.inf, cost).argmin())
    return phases


def shrink_channels(noise: NoiseModel, scales: Tensor) -> Tensor:
    """Shrink the channels that overflow a range, where that costs less than clipping them.

    This is for the scale groups with a smooth activation, which cannot be scaled as a whole. With the ranges fixed,
    channels are independent, so each gets the best of a few smaller `scales`.
    """
    annotation, groups = noise.calibration.annotation, noise.calibration.scale_groups
    free = groups.smooth_groups - find_rescaled_groups(noise).keys()
    if not free:
        return scales
    trials = scales * _RATIOS
    _, rising, falling = compute_gradients(make_error_function(noise.weights.values()), scales)
    costs = (rising * _RATIOS**2 + falling / _RATIOS**2) / 2
    for term in noise.activation_errors:
        term_scales = trials[:, term.indices]
        costs.index_add_(1, term.indices, term.compute_channel_errors(term_scales, 1 / term_scales))
    for tensor in (x for x in annotation.tensor_bits if free.intersection(groups.get_groups(x))):
        values, index = create_distribution(noise, tensor, scales), groups.get_scale_indices(tensor)
        qparams = choose_tensor_qparams(values, "output", annotation.get_tensor_spec(tensor), tensor)
        rounding = noise.activations[tensor].sensitivity / trials[:, index] ** 2 * qparams.scale**2 / 12
        clipping = sum(values.compute_channel_clipping(bound / _RATIOS[:, 0].float()) for bound in qparams.value_range)
        costs.index_add_(1, index, rounding + CLIP_PENALTY * clipping)
    costs[1:].masked_fill_(trials[1:] < compute_scale_bounds(noise)[0], torch.inf)
    index = torch.cat([groups.group_indices[group] for group in sorted(free)])
    return scales.index_put([index], trials.gather(0, costs.argmin(0, keepdim=True))[0, index])
