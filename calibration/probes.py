"""Select the tensors and the samples whose gradients are measured, and keep the results by name for later rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.equalization.scale_groups import ScaleGroups
from quantizer.calibration.sensitivity import Sensitivity, measure_sensitivities
from quantizer.calibration.token_statistics import TokenStatistics
from quantizer.data.samples import Samples
from quantizer.graph.layers import find_tied_embeddings, get_next_activation
from quantizer.graph.nodes import get_name, get_shape
from quantizer.metrics.variance import OutputVariance
from quantizer.resources.budget import Resources
from quantizer.resources.tensor_cache import offload_saved_tensors

MAX_PROBE_SAMPLES = 16  # on which sensitivities are measured
_MAX_PROBE_MACS = 1.5e10  # a network that would need more is probed on fewer samples
_MIN_PROBE_SAMPLES = (3, 6)  # for a small and for a large calibration set


@dataclass(frozen=True)
class Probes:
    """Gradient statistics of the float network. They hold for every annotation of it."""

    sensitivities: Mapping[tuple[str, int | None], Sensitivity]  # by name and channel axis
    token_statistics: Mapping[str, TokenStatistics]

    def select_sensitivities(self, annotation: Annotation, groups: ScaleGroups) -> dict[Node, Sensitivity]:
        """Return copies, which the caller may modify."""
        found = {x: self.sensitivities[get_name(x), axis] for x, axis in _list_axes(annotation, groups).items()}
        return {x: Sensitivity(found[x].all_elements.clone(), found[x].nonzero_elements.clone()) for x in found}

    def select_token_statistics(self, annotation: Annotation, groups: ScaleGroups) -> dict[Node, TokenStatistics]:
        return {x: self.token_statistics[get_name(x)] for x in _list_token_inputs(annotation, groups)}


def measure_probes(
    annotation: Annotation,
    groups: ScaleGroups,
    variances: Sequence[OutputVariance],
    samples: Samples,
    resources: Resources,
    earlier: Probes | None,
) -> Probes:
    """Return `earlier` if it has all that `annotation` needs. `variances` are those of the measured tensors."""
    axes, token_inputs, ranks = _list_axes(annotation, groups), _list_token_inputs(annotation, groups), resources.ranks
    has_axes = earlier and all((get_name(x), axis) in earlier.sensitivities for x, axis in axes.items())
    if earlier and has_axes and all(get_name(x) in earlier.token_statistics for x in token_inputs):
        return earlier
    tokens = {x: TokenStatistics(get_shape(x)[-1], resources.budget.device) for x in token_inputs}
    by_tensor = dict(zip(annotation.measured_tensors, variances, strict=True))
    total_count = ranks.sum_scalar(sum(batch.count for batch in samples.batches))
    min_count = min(max(_MIN_PROBE_SAMPLES[0], total_count / MAX_PROBE_SAMPLES), _MIN_PROBE_SAMPLES[1])
    count = min(MAX_PROBE_SAMPLES, max(min_count, samples.count_within_macs(_MAX_PROBE_MACS)))
    with offload_saved_tensors(samples.cache):
        inputs = (batch.load() for batch in samples.select_batches(count / ranks.world_size))
        sensitivities = measure_sensitivities(annotation.network, axes, by_tensor, inputs, resources, tokens)
    resources.budget.enforce_budget()
    return Probes(
        {(get_name(x), axis): sensitivities[x] for x, axis in axes.items()}, {get_name(x): tokens[x] for x in tokens}
    )


def _list_token_inputs(annotation: Annotation, groups: ScaleGroups) -> list[Node]:
    """Return the possible dynamic inputs, and the lookups in tied tables."""
    lookups = [x for head in groups.heads for x in find_tied_embeddings(head)]
    return sorted({*annotation.dynamic_inputs, *annotation.dynamic_candidates, *lookups})


def _list_axes(annotation: Annotation, groups: ScaleGroups) -> dict[Node, int | None]:
    """Return the channel axis of each tensor that needs a sensitivity."""
    axes = {after: groups.get_axis(x) for x in annotation.tensor_bits if (after := get_next_activation(x))}
    tensors = (*annotation.tensor_bits, *annotation.layers, *groups.smooth, *_list_token_inputs(annotation, groups))
    return axes | {x: groups.get_axis(x) for x in tensors}
