"""The policy for `max_drop`: raise the precision of the fewest layers until the user's metric is close to float's."""

import copy
import functools
import math
import sys
from collections.abc import Mapping
from dataclasses import replace

from quantizer.calibration.mixed_precision.precision_steps import (
    ChangeFinder,
    NodeSettings,
    PrecisionChoices,
    merge_settings,
    rank_steps,
)
from quantizer.core.decisions import DecisionKind, FloatReason
from quantizer.core.target import FallbackPolicy
from quantizer.errors import OptionError
from quantizer.graph.capture.copying import copy_frozen_model
from quantizer.model import QuantizedModel
from quantizer.pipeline.assembly import Assembler
from quantizer.pipeline.metric_search import select_steps
from quantizer.pipeline.plan import Attempt, MetricSearch, Partition, Plan, Result, SearchInputs, Trial
from quantizer.pipeline.user_metric import UserMetric
from quantizer.report.collect import describe_changes
from quantizer.report.records import MetricReport, PartReport
from quantizer.util.text import format_count


def add_search_inputs(plan: Plan, attempts: list[Attempt]) -> list[Attempt]:
    """Return `attempts` with the possible changes to each result, if there is a metric."""
    if plan.metric is None:
        return attempts
    pairs = zip(plan.active, attempts, strict=True)
    return [replace(attempt, result=_extend_result(plan, partition, attempt)) for partition, attempt in pairs]


def _extend_result(plan: Plan, partition: Partition, attempt: Attempt) -> Result:
    # Trials keep these promotions, since a new selection could lower the precision of some tensors.
    decisions = (x for x in attempt.result.decisions if x.kind is DecisionKind.SENSITIVE_PROMOTED)
    partition = replace(partition, promoted=[name for decision in decisions for name in decision.names])
    # Only the baseline's calibration is kept. It serves every trial that changes nothing but weight bit widths.
    partition = replace(partition, calibrated=None if plan.search else attempt.calibrated)
    inputs = SearchInputs(partition, _list_choices(plan, partition, attempt))
    return replace(attempt.result, report=_correct_report(plan, partition, attempt.result.report), search_inputs=inputs)


def _list_choices(plan: Plan, partition: Partition, attempt: Attempt) -> PrecisionChoices:
    annotation, ranks, impacts = attempt.ablation.calibration.annotation, plan.resources.ranks, attempt.impacts
    allows_float = plan.may_add_floats and annotation.target.float_fallback is FallbackPolicy.ALLOWED
    noise = attempt.calibrated.noise.with_annotation(annotation)
    count = ranks.sum_scalar(partition.samples.example_count)
    finder = ChangeFinder(noise, attempt.ablation.scales, plan.options, count, allows_float=allows_float)
    layers = {quantizer.node: impacts[quantizer] for quantizer in impacts if quantizer.of_weights}
    tensors = {quantizer.node: impacts[quantizer] for quantizer in impacts if not quantizer.of_weights}
    return ranks.broadcast(finder.list_choices(layers, tensors))


def _correct_report(plan: Plan, partition: Partition, report: PartReport) -> PartReport:
    """Return a trial's `report` with the reason for its float operations, and with the baseline's clipping error."""
    if plan.search and partition.fallbacks.observes_held_out:
        baseline = plan.search.baseline.results[partition.name].report
        report = replace(report, uncertainty=max(report.uncertainty or 0, baseline.uncertainty or 0))
    skipped = {name for name, settings in partition.raised.items() if "skip" in settings}
    floats = [replace(x, reason=FloatReason.MAX_DROP.value) if x.name in skipped else x for x in report.floats]
    return replace(report, floats=floats)


def meet_max_drop(
    plan: Plan, metric: UserMetric, results: Mapping[str, Result], assembler: Assembler
) -> Plan | QuantizedModel:
    """Evaluate `results`. Return the plan for the next trial, or else the smallest trial that met `max_drop`."""
    trial = _evaluate_results(metric, results, assembler)
    if (search := plan.search) is None:
        steps = rank_steps({name: _get_inputs(result).choices for name, result in results.items()})
        search = MetricSearch(steps, baseline=trial)
    drop = metric.float_value - trial.value
    drops, best = {**search.drops, search.selected: drop}, trial if drop <= metric.max_drop else search.best
    if plan.resources.progress:
        summary = f"{trial.value:.6g} ({metric.float_value:.6g} in float)"
        print(f"Metric with {format_count(len(search.selected), 'precision step')}: {summary}.", file=sys.stderr)
    if (selected := select_steps([step.gain for step in search.steps], drops, metric.max_drop)) is not None:
        search = replace(search, best=best, drops=drops, selected=selected)
        return _plan_trial(replace(plan, search=search), search, metric, trial, assembler)
    if best is None:
        raise OptionError(_describe_failure(plan, metric, drops))
    best.saved.report.metric = _describe_search(metric, search.baseline, best, len(drops))
    return assembler.create_model(best.saved)


def _evaluate_results(metric: UserMetric, results: Mapping[str, Result], assembler: Assembler) -> Trial:
    """Assemble `results` and evaluate a copy, since the metric may modify its argument."""
    saved = assembler.assemble(results)
    host_model = None if assembler.host_model is None else copy_frozen_model(assembler.host_model)
    private = replace(saved, parts=copy.deepcopy(saved.parts), report=copy.deepcopy(saved.report))
    return Trial(results, saved, metric.evaluate(replace(assembler, host_model=host_model).create_model(private)))


def _plan_trial(
    plan: Plan, search: MetricSearch, metric: UserMetric, last: Trial, assembler: Assembler
) -> Plan | QuantizedModel:
    """Return a plan that runs only the partitions for which no kept trial has a result with the selected steps."""
    finished, changed = dict(search.baseline.results), []  # new results replace these, which keeps their order
    for name, baseline in search.baseline.results.items():
        selected = (search.steps[index] for index in search.selected if search.steps[index].partition == name)
        raised: NodeSettings = functools.reduce(merge_settings, (step.settings for step in selected), {})
        known = (trial.results[name] for trial in (search.baseline, search.best, last) if trial)
        if result := next((x for x in known if _get_inputs(x).partition.raised == raised), None):
            finished[name] = result
        else:
            changed.append(_get_inputs(baseline).partition.with_raised(raised))
    if not changed:
        return meet_max_drop(plan, metric, finished, assembler)
    plan = replace(plan, finished=finished, history=(), is_placement_final=False)
    return replace(plan, active=changed[:1], pending=changed[1:])


def _get_inputs(result: Result) -> SearchInputs:
    assert result.search_inputs is not None, "`add_search_inputs` sets them if there is a metric"
    return result.search_inputs


def _describe_search(metric: UserMetric, baseline: Trial, best: Trial, trial_count: int) -> MetricReport:
    before, after = (sum(_get_inputs(x).choices.time for x in trial.results.values()) for trial in (baseline, best))
    return MetricReport(
        metric.max_drop,
        metric.float_value,
        baseline.value if math.isfinite(baseline.value) else None,
        best.value,
        trial_count + 1,
        *describe_changes(baseline.saved.report, best.saved.report),
        best.saved.report.size - baseline.saved.report.size,
        round(after / before - 1, 4),
    )


def _describe_failure(plan: Plan, metric: UserMetric, drops: Mapping[range, float]) -> str:
    drop = min(drops.values())
    best = f"at best {metric.float_value - drop:.6g}, a drop of {drop:.6g}" if math.isfinite(drop) else "NaN or Inf"
    limits = f"the {plan.options.target} target" + (" and the overrides allow" if plan.options.overrides else " allows")
    return (
        f"max_drop={metric.max_drop} cannot be met: metric gives {metric.float_value:.6g} for the float model, and "
        f"{best} up to the highest precision that {limits}. Raise max_drop, or change the overrides."
    )
