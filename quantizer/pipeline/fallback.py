"""The precision fallback policy: quantize again with fallbacks where a few quantizers dominate a large error."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from quantizer.calibration.annotation.states import find_accumulated_tensors
from quantizer.calibration.mixed_precision.fallback import MIN_STANDARDIZED_ERROR, Fallbacks, find_layers_to_standardize
from quantizer.core.target import FallbackPolicy
from quantizer.finetune.diagnosis import (
    FALLBACK_THRESHOLD,
    SEVERE_ERROR,
    has_harmful_outliers,
    is_caused_by_clipping,
    propose_fallbacks,
    propose_weight_fallbacks,
)
from quantizer.finetune.screening import propose_early_fallbacks
from quantizer.graph.nodes import get_name
from quantizer.options import Options
from quantizer.pipeline.plan import Attempt, Draft, Partition, Plan, Result, searches_bit_widths
from quantizer.report.records import Suggestion

MIN_SCREENED_MACS = 1e11  # of the float pass. A faster one waits for the measured error, which is more reliable
_MAX_ROUNDS = 3  # one large error can mask the next
_MIN_ACCUMULATION = 1.5  # of the closed loop's error to a single step's, for a state to count as its cause
_MAX_ERROR_RATIO = 0.75  # of the errors with and without a fallback, for it to be adopted


def add_early_fallbacks(plan: Plan, drafts: Sequence[Draft]) -> Plan | None:
    """Add the fallbacks for a severe estimated error before the fit, where a round is too slow to be discarded."""
    if plan.search or plan.history or searches_bit_widths(plan.options) or not plan.options.equalize:
        return None
    (partition,), (draft,) = plan.active, drafts
    samples, calibration = partition.samples, draft.noise.calibration
    annotation, target = calibration.annotation, calibration.annotation.target
    is_allowed = target.allows_precision_fallback and target.float_fallback is FallbackPolicy.ALLOWED
    if partition.fallbacks or not is_allowed or annotation.is_low_bit or calibration.clips_held_out:
        return None
    if plan.resources.ranks.broadcast(calibration.sample_count < samples.count_within_macs(MIN_SCREENED_MACS)):
        return None
    impacts = {tensor: activation.impact for tensor, activation in draft.activations.items()}
    proposal, other_error = propose_early_fallbacks(draft.ablation, draft.noise, impacts, plan.options)
    if not proposal or 2 * len(proposal.float_names) > len(annotation.layers):
        return None
    partition = partition.with_fallbacks(proposal, draft.calibrated.observed)
    return plan.retry(active=[replace(partition, screened_error=other_error)])


def add_fallbacks(plan: Plan, attempts: Sequence[Attempt]) -> Plan | None:
    if plan.search or not attempts or len(plan.history) == _MAX_ROUNDS or not plan.retries_left:
        return None
    proposals = [_diagnose_attempt(plan, *pair) for pair in zip(plan.active, attempts, strict=True)]
    active = [
        partition.with_fallbacks(proposal, attempt.calibrated.observed) if proposal else partition
        for partition, attempt, proposal in zip(plan.active, attempts, proposals, strict=True)
    ]
    return plan.retry(active=active, history=[*plan.history, [x.result for x in attempts]]) if any(proposals) else None


def _diagnose_attempt(plan: Plan, partition: Partition, attempt: Attempt) -> Fallbacks:
    """Return further fallbacks that may remove the attempt's error. An error within `max_error` needs none."""
    options, ablation, error = partition.options, attempt.ablation, attempt.result.report.error
    calibration, annotation = ablation.calibration, ablation.calibration.annotation
    if options.max_error is not None and error <= options.max_error:
        return Fallbacks()
    if has_harmful_outliers(ablation, error):
        return Fallbacks(observes_held_out=True)
    if error <= partition.screened_error:  # another search would find the same quantizers insensitive
        return Fallbacks()
    estimates = dict(zip(attempt.impacts, ablation.ranks.broadcast(list(attempt.impacts.values())), strict=True))
    measured = {x.node: estimates.pop(x) for x in attempt.impacts if x.of_weights and x.node in annotation.weight_only}
    if fallbacks := propose_weight_fallbacks(annotation, measured, error, options):
        return fallbacks
    error = math.sqrt(max(0, error**2 - sum(measured.values())))  # of the other quantizers
    if not partition.fallbacks.observes_held_out and is_caused_by_clipping(ablation, estimates, error):
        return Fallbacks(observes_held_out=True)
    standardization, layers = annotation.target.standardization, {}
    may_standardize = plan.may_add_floats and options.equalize and standardization is not FallbackPolicy.NEVER
    if may_standardize and not partition.fallbacks.standardized:
        layers = ablation.ranks.broadcast(find_layers_to_standardize(calibration, ablation.qparams, ablation.scales))
    standardized = Fallbacks(standardized=layers)
    if layers and error > MIN_STANDARDIZED_ERROR and standardization is FallbackPolicy.ALLOWED:
        return standardized
    fallbacks, _ = propose_fallbacks(ablation, estimates, error, options)
    if layers and error > SEVERE_ERROR and (not fallbacks or fallbacks.float_names):  # 16 bits are not enough
        return replace(standardized, settings={name: {"skip": True} for name in standardized.restore_names})
    loop = attempt.result.report.closed_loop
    if loop and error > max(FALLBACK_THRESHOLD, _MIN_ACCUMULATION * loop.single_step_error):
        promoted = {get_name(tensor): {"activation_bits": 16} for tensor in find_accumulated_tensors(annotation)}
        # If no few tensors dominate, or before an operation leaves the device, promote all that feed a recurrence.
        return Fallbacks(promoted) if promoted and (not fallbacks or fallbacks.float_names) else fallbacks
    return fallbacks


def select_results(plan: Plan, attempts: Sequence[Attempt]) -> Sequence[Result]:
    """Return the results of the best round of the active partitions.

    Fallbacks count only if a complete round gains by them. Those that may not be adopted become a suggestion.
    """
    rounds = [*plan.history, *filter(None, [[attempt.result for attempt in attempts]])]
    best, clipping_errors = rounds[0], [0.0] * len(plan.active)
    for previous, results in itertools.pairwise(rounds):
        for index, (before, after) in enumerate(zip(previous, results, strict=True)):
            if after.fallbacks.observes_held_out and not before.fallbacks.observes_held_out:
                clipping_errors[index] = before.report.error - after.report.error
        if _compute_rms_error(results) < _MAX_ERROR_RATIO * _compute_rms_error(best):
            if _may_adopt(plan.options, rounds[0], results):
                best = list(map(_include_clipping_error, results, clipping_errors))
            else:
                best = list(map(_suggest_fallbacks, best, results))
    return best


def _may_adopt(options: Options, baseline: Sequence[Result], results: Sequence[Result]) -> bool:
    """Return whether the fallbacks of `results` may be exported: not with equalize=False, or if the device lacks them.

    A fully integer target leaves an operation in float only where that turns a severe error into a small one.
    """
    target = results[0].network.target
    settings = [x for result in results for x in result.fallbacks.settings.values()]
    if not settings:
        return True
    if not options.equalize or not target.allows_precision_fallback:
        return False
    is_severe = _compute_rms_error(baseline) > SEVERE_ERROR
    if target.float_fallback is not FallbackPolicy.ALLOWED and any("skip" in x for x in settings):
        is_last_resort = is_severe and _compute_rms_error(results) < FALLBACK_THRESHOLD
        return target.float_fallback is FallbackPolicy.LAST_RESORT and is_last_resort
    before, after = (sum(len(result.report.layers) for result in group) for group in (baseline, results))
    return 2 * after >= before or is_severe


def _compute_rms_error(results: Sequence[Result]) -> float:
    return math.hypot(*(result.report.error for result in results)) / math.sqrt(len(results))


def _include_clipping_error(result: Result, error: float) -> Result:
    """Raise the uncertainty to `error`, since new data may be clipped as the held-out samples were."""
    uncertainty = max(result.report.uncertainty or 0, error)
    return replace(result, report=replace(result.report, uncertainty=uncertainty)) if error > 0 else result


def _suggest_fallbacks(result: Result, better: Result) -> Result:
    fallbacks = better.fallbacks
    is_overrides = fallbacks.settings and fallbacks.settings.keys().isdisjoint(fallbacks.restore_names)
    if not (is_overrides and better.report.error < result.report.error):
        return result
    gain = round(1 - (better.report.error / result.report.error) ** 2, 4)
    remedy = Suggestion(fallbacks.overrides, gain, "tried and measured; float compute or 16-bit activations")
    return replace(result, report=replace(result.report, remedy=remedy))
