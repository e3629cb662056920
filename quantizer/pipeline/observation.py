"""Annotate a partition and run its float pass, or reuse that of an earlier round."""

import math
from dataclasses import replace
from functools import partial

from torch.fx import Node

from quantizer.calibration.annotation import Annotation, annotate_network
from quantizer.calibration.early_stop import can_stop_early
from quantizer.calibration.float_pass import Hooks, observe_tensors
from quantizer.calibration.mixed_precision.fallback import center_inputs, standardize_layers
from quantizer.core.registry import find_target
from quantizer.data.samples import MicroBatch
from quantizer.finetune.float_cache import FloatCache, choose_row_counts, choose_sample_count, limit_blockwise_samples
from quantizer.finetune.moments import HeadMoments
from quantizer.finetune.solver_config import is_coarse
from quantizer.graph.nodes import get_metadata, get_name
from quantizer.graph.ops import IDENTITY, get_op
from quantizer.metrics.padding import find_input_mask
from quantizer.pipeline.plan import Observed, Partition, Plan, searches_bit_widths


def observe_partition(plan: Plan, partition: Partition, finetune: str | None) -> tuple[Annotation, Observed]:
    annotation, observed = _run_float_pass(plan, partition, finetune)
    if observed.observations.contradicts_annotation:  # which was made from the magnitudes of one example
        for node in partition.samples.network.nodes:
            metadata = get_metadata(node)
            metadata.abs_max = observed.observations.magnitudes.get(get_name(node), metadata.abs_max)
        del annotation, observed
        return _run_float_pass(plan, partition, finetune)
    return annotation, observed


def _run_float_pass(plan: Plan, partition: Partition, finetune: str | None) -> tuple[Annotation, Observed]:
    samples, fallbacks, options, ranks = partition.samples, partition.fallbacks, plan.options, plan.resources.ranks
    network = standardize_layers(center_inputs(samples.network, fallbacks.centered), fallbacks.standardized)
    target, in_float = find_target(options.target), partition.in_float or ()
    annotation = annotate_network(network, target, options, partition.first_and_last, partition.settings, in_float)
    observe = partial(
        observe_tensors,
        annotation,
        samples,
        plan.resources,
        untie_weights=options.max_size is None,
        observes_held_out=fallbacks.observes_held_out,
    )
    names = frozenset(get_name(x) for x in annotation.network.nodes[:-1] if get_op(x) is not IDENTITY)
    if (
        (earlier := partition.observed)
        and earlier.node_names == names
        and earlier.float_cache.has_rows(annotation.layers)
    ):
        return annotation, replace(earlier, observations=observe(earlier=earlier.observations))

    row_counts, fitted, required = _select_samples(plan, annotation, partition, finetune)
    float_cache = FloatCache(row_counts, fitted, samples.cache, ranks)
    heads = HeadMoments(annotation, plan.resources.budget.device)

    def get_hooks(batch: MicroBatch) -> Hooks:
        if batch not in float_cache.batches:
            return {}
        return heads.add_hooks(batch, float_cache.make_hooks(batch, find_input_mask(network, batch.load)))

    observations = observe(get_hooks=get_hooks, required=required)
    heads.finalize(ranks)
    return annotation, Observed(observations, float_cache, heads, names)


def _select_samples(
    plan: Plan, annotation: Annotation, partition: Partition, finetune: str | None
) -> tuple[dict[Node, int], list[MicroBatch], set[MicroBatch] | None]:
    """Return each layer's row count, the micro-batches of the fit, and those after which the float pass may stop."""
    samples, options, ranks = partition.samples, plan.options, plan.resources.ranks
    coarse = {layer for layer in annotation.layers if searches_bit_widths(options) or is_coarse(annotation, layer)}
    is_low_bit = searches_bit_widths(options) or annotation.is_low_bit
    row_counts = choose_row_counts(annotation, finetune, coarse)
    max_count = limit_blockwise_samples(annotation, row_counts, samples, ranks) if finetune == "fast" else math.inf

    def select_batches(preset: str | None) -> list[MicroBatch]:
        count = choose_sample_count(samples, preset, coarse=bool(coarse), low_bit=is_low_bit)
        selected = set(samples.select_batches(min(count, max_count) / ranks.world_size))
        return [batch for batch in samples.batches if batch.held_out or batch in selected]

    fitted = select_batches(finetune)
    required = {*fitted, *select_batches(finetune or "fast")}
    # Clipped held-out samples show that the ranges have not converged.
    may_stop = options.ranges == "output" and not partition.fallbacks.observes_held_out
    # The first check follows a doubling of the required samples.
    may_stop = may_stop and any(ranks.all_gather(2 * len(required) < len(samples.batches)))
    return row_counts, fitted, required if may_stop and all(ranks.all_gather(can_stop_early(samples))) else None
