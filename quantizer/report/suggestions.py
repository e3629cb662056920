"""Suggest the overrides that should lower the error most, from each quantizer's contribution to it."""

import glob
from collections.abc import Iterator
from dataclasses import replace

from quantizer.calibration.mixed_precision.precision_steps import make_weight_settings
from quantizer.core.registry import find_target
from quantizer.report.records import Overrides, ReportData, Suggestion
from quantizer.report.rows import index_shares_by_id

_MAX_SUGGESTIONS = 5
_MIN_FRACTION = 0.01
_MIN_DYNAMIC_GAIN = 0.5  # of an activation's error, for a scale for each token to be suggested instead of 16 bits


def merge_overrides(suggestions: list[Suggestion]) -> Overrides:
    overrides: Overrides = {}
    for suggestion in suggestions:
        for pattern, settings in suggestion.overrides.items():
            overrides.setdefault(pattern, {}).update(settings)
    return overrides


def suggest_overrides(report: ReportData) -> list[Suggestion]:
    total = sum(part.error**2 for part in report.parts)
    measured = [replace(p.remedy, share=p.remedy.share * p.error**2 / total) for p in report.parts if p.remedy]
    # Estimates fail where a few quantizers dominate the error, so they are capped at what the fallbacks leave.
    limit = 1 - sum(fallback.share for fallback in measured)
    candidates = _generate_candidates(report)
    estimated = [replace(x, share=share) for x in candidates if (share := min(x.share, limit)) >= _MIN_FRACTION]
    return sorted(measured + estimated, key=lambda candidate: -candidate.share)[:_MAX_SUGGESTIONS]


def _compute_reduction(bits: int, new_bits: int) -> float:
    """Return the fraction of the squared rounding error that `new_bits` remove. Each further bit leaves a quarter."""
    return 1 - 4.0 ** (bits - new_bits)


def _generate_candidates(report: ReportData) -> Iterator[Suggestion]:
    """Yield each change of one quantizer that the target allows: more bits, dynamic scales, or a skip."""
    target, shares = find_target(report.target), index_shares_by_id(report)
    for layer in report.layers:
        if layer.weight_bits < 8:
            share = shares[id(layer)] * _compute_reduction(layer.weight_bits, 8)
            settings = make_weight_settings(target, 8, layer.block_size)
            yield Suggestion({glob.escape(layer.name): settings}, share, "8-bit weights; a larger file")
    for layers, activation in ((part.layers, x) for part in report.parts for x in part.activations):
        bits = activation.bits * 2
        if (gain := activation.dynamic_gain or 0) >= _MIN_DYNAMIC_GAIN:
            overrides = {glob.escape(x.name): {"dynamic": True} for x in layers if x.input == activation.name}
            yield Suggestion(overrides, shares[id(activation)] * gain, "a scale for each token; slightly slower")
        elif bits <= target.max_activation_bits:
            share = shares[id(activation)] * _compute_reduction(activation.bits, bits)
            change = f"{bits}-bit activation" + ("; its layers may run in float" if bits > 8 else "")
            yield Suggestion({glob.escape(activation.name): {"activation_bits": bits}}, share, change)
    for layer in report.layers:
        if layer.weight_bits == 8 and len(report.layers) > 1 and layer.impact:
            # A skip also removes the quantizers of the tensors that only this layer needs quantized.
            share = shares[id(layer)] * (layer.skip_impact or layer.impact) / layer.impact
            change = f"float layer; {target.float_layer_cost}"
            yield Suggestion({glob.escape(layer.name): {"skip": True}}, share, change)
