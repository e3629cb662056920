"""The pipeline loop: run the stages on a plan until no policy returns another plan."""

from quantizer.model import QuantizedModel
from quantizer.pipeline.assembly import Assembler, collect_results, start_next_partition
from quantizer.pipeline.fallback import add_early_fallbacks, add_fallbacks, select_results
from quantizer.pipeline.fastest import choose_placement, switch_to_float, time_results
from quantizer.pipeline.limits import meet_max_error, meet_max_size, raise_weight_bits
from quantizer.pipeline.max_drop import add_search_inputs, meet_max_drop
from quantizer.pipeline.plan import Plan
from quantizer.pipeline.stages import draft_partitions, fit_drafts


def run_pipeline(state: Plan | QuantizedModel, assembler: Assembler) -> QuantizedModel:
    """Run rounds from the plan `state`. The caller must keep no reference to it, or its samples are never freed."""
    while isinstance(state, Plan):
        state = _run_round(state, assembler)
    return state


def _run_round(plan: Plan, assembler: Assembler) -> Plan | QuantizedModel:
    """Return the next plan, or else the model. Policies read only values that are equal on all ranks."""
    plan = choose_placement(plan)
    drafts = draft_partitions(plan)
    if next_plan := add_early_fallbacks(plan, drafts):
        return next_plan
    attempts = add_search_inputs(plan, fit_drafts(plan, drafts))
    del drafts
    plan = plan.keep_calibrations(attempts)
    if next_plan := raise_weight_bits(plan, attempts) or add_fallbacks(plan, attempts):
        return next_plan
    results = select_results(plan, attempts)
    del attempts
    results = time_results(plan, results)
    if next_plan := switch_to_float(plan, results) or start_next_partition(plan, results):
        return next_plan
    if plan.metric is not None:
        return meet_max_drop(plan, plan.metric, collect_results(plan, results), assembler)
    saved = assembler.assemble(collect_results(plan, results))
    return meet_max_size(plan, results, saved) or meet_max_error(plan, saved.report) or assembler.create_model(saved)
