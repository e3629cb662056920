"""The immutable plan that the stages run, and what they return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.float_pass import Observations
from quantizer.calibration.mixed_precision.bit_allocation import BitAllocation
from quantizer.calibration.mixed_precision.fallback import Fallbacks
from quantizer.calibration.mixed_precision.precision_steps import (
    NodeSettings,
    PrecisionChoices,
    PrecisionStep,
    merge_settings,
)
from quantizer.core.decisions import Decision
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.data.samples import Samples
from quantizer.finetune.ablation import Ablation, Quantizer
from quantizer.finetune.checkpoint import Checkpoint
from quantizer.finetune.float_cache import FloatCache
from quantizer.finetune.moments import HeadMoments
from quantizer.options import Options
from quantizer.pipeline.user_metric import UserMetric
from quantizer.report.records import ActivationReport, PartReport
from quantizer.resources.budget import Resources
from quantizer.serialization.directory import SavedModel

MAX_RETRIES = 16  # for each partition, of all policies together


@dataclass(frozen=True)
class Observed:
    """The results of the float pass."""

    observations: Observations
    float_cache: FloatCache
    heads: HeadMoments
    node_names: frozenset[
        str
    ]  # of the annotated network. With another inserted operation, a name may have other values


@dataclass(frozen=True)
class Calibrated:
    """The results of the stages that do not depend on the weight bit widths."""

    noise: NoiseModel
    observed: Observed
    finetune: str | None  # the option, unless there are too few samples
    allocations: Sequence[BitAllocation] = ()  # from the most bits to the fewest, with `max_size` or `max_error`
    activation_noise: float = 0.0  # the estimated squared output error that no allocation changes


@dataclass(frozen=True)
class Partition:
    """A captured network with its samples and settings. The name is empty if it is the whole model."""

    name: str
    samples: Samples
    options: Options
    first_and_last: tuple[bool, bool]  # whether it holds the model's first layers, and its last
    in_float: frozenset[str] | None = None  # the operations that are faster in float, once they have been timed
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    screened_error: float = 0.0  # that was measured for the other quantizers, if `fallbacks` were chosen before a fit
    raised: NodeSettings = field(default_factory=dict)  # the settings that `max_drop` adds to the fallbacks
    promoted: list[str] | None = None  # the tensors that got 16 bits by their error, once `max_drop` has fixed them
    calibrated: Calibrated | None = None  # from an earlier round, for these `in_float`, `fallbacks` and `settings`
    observed: Observed | None = None  # from an earlier round with the same float network, and other settings

    @property
    def settings(self) -> NodeSettings:
        """The settings for annotation. Raised weight bit widths are applied after calibration, so it can be reused."""
        raised = {name: {key: x[key] for key in x if key != "weight_bits"} for name, x in self.raised.items()}
        return merge_settings(self.fallbacks.settings, {name: x for name, x in raised.items() if x})

    def with_fallbacks(self, fallbacks: Fallbacks, observed: Observed) -> Partition:
        """Return the partition with further `fallbacks`. It keeps `observed` if they change only the annotation."""
        kept = None if replace(fallbacks, settings={}) else observed
        return replace(self, fallbacks=self.fallbacks | fallbacks, calibrated=None, observed=kept)

    def with_raised(self, raised: NodeSettings) -> Partition:
        """Return the partition with `raised`. It keeps its calibration if that changes only weight bit widths."""
        partition = replace(self, raised=raised)
        if partition.settings == self.settings:
            return partition
        return replace(partition, calibrated=None, observed=self.calibrated.observed if self.calibrated else None)

    def reset(self, in_float: frozenset[str] | None) -> Partition:
        """Return the partition with `in_float` and no fallbacks. It keeps its calibration if that changes nothing."""
        calibrated = self.calibrated if in_float == self.in_float and not self.fallbacks else None
        return replace(
            self, in_float=in_float, fallbacks=Fallbacks(), screened_error=0.0, calibrated=calibrated, observed=None
        )


@dataclass(frozen=True)
class SearchInputs:
    """What `max_drop` needs to quantize a partition again."""

    partition: Partition
    choices: PrecisionChoices


@dataclass(frozen=True)
class Result:
    network: QuantizedNetwork
    report: PartReport
    decisions: list[Decision]
    fallbacks: Fallbacks
    estimated_size: int  # bytes in the saved directory, with `max_size`
    is_slower_than_float: bool = False
    search_inputs: SearchInputs | None = None  # with a metric


@dataclass(frozen=True)
class Draft:
    """One partition with its equalization scales and quantization parameters, before its layers are fitted."""

    calibrated: Calibrated
    allocation_index: int
    estimated_size: int
    noise: NoiseModel  # with the allocation's bit widths
    network: QuantizedNetwork
    ablation: Ablation
    activations: Mapping[Node, ActivationReport]
    tail_error: float
    decisions: list[Decision]


@dataclass(frozen=True)
class Attempt:
    """One partition's result, with the intermediate values that the policies need."""

    result: Result
    calibrated: Calibrated
    allocation_index: int
    ablation: Ablation
    impacts: Mapping[Quantizer, float]  # squared output errors


@dataclass(frozen=True)
class Trial:
    """An assembled model, and the value of the user's metric for it."""

    results: Mapping[str, Result]
    saved: SavedModel
    value: float


@dataclass(frozen=True)
class MetricSearch:
    steps: Sequence[PrecisionStep]
    baseline: Trial  # with no steps
    best: Trial | None = None  # the one with the fewest steps that met `max_drop`
    drops: Mapping[range, float] = field(default_factory=dict)  # of the finished trials, by their indices into `steps`
    selected: range = range(0)  # the steps of the current trial


@dataclass(frozen=True)
class Plan:
    """What the next round runs, and what the policies must remember of earlier rounds.

    Partitions run one at a time, so that each one's samples and statistics are freed before the next is calibrated.
    With `max_size` they are all active together, since they share that limit.
    """

    options: Options
    resources: Resources
    checkpoint: Checkpoint | None
    may_add_floats: bool  # whether a result may hold float operations that the model does not have
    retries_left: int
    metric: UserMetric | None = None
    active: Sequence[Partition] = ()
    pending: Sequence[Partition] = ()
    initial: Sequence[Partition] = ()  # all of them, if `max_error` may have to start again
    reserved_bytes: int = 0  # of `max_size`, for all that is saved outside the partitions
    finished: Mapping[str, Result] = field(default_factory=dict)
    restart_count: int = 0  # after the assembled model missed `max_size` or `max_error`
    is_placement_final: bool = False
    history: Sequence[Sequence[Result]] = ()  # of the active partitions, with fewer fallbacks
    misses: Sequence[tuple[int, float]] = ()  # the allocations that exceeded `max_error`, each with its error
    search: MetricSearch | None = None  # once the metric has evaluated the first result

    def retry(self, misses: Sequence[tuple[int, float]] = (), **changes: Any) -> Plan | None:
        """Return the plan for another attempt, or None if none is left."""
        if not self.retries_left:
            return None
        return replace(self, misses=misses, retries_left=self.retries_left - 1, **changes)

    def keep_calibrations(self, attempts: Sequence[Attempt]) -> Plan:
        """Return the plan with the calibrations of `attempts`, if a later round may only change the bit widths."""
        if not (attempts and searches_bit_widths(self.options)):
            return self
        pairs = zip(self.active, attempts, strict=True)
        return replace(self, active=[replace(partition, calibrated=x.calibrated) for partition, x in pairs])


def searches_bit_widths(options: Options) -> bool:
    return bool(options.max_size or options.max_error)
