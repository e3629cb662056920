"""Check a partitioned model from end to end, since the host model can amplify the partitions' errors."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from quantizer.data.model_calls import RecordedCalls
from quantizer.finetune.diagnosis import FALLBACK_THRESHOLD
from quantizer.graph.network import Network
from quantizer.graph.pytree import flatten, get_tensor_paths
from quantizer.metrics.output_error import ErrorMeasurement, OutputError
from quantizer.metrics.output_kinds import OutputHint, infer_hint_from_name
from quantizer.metrics.padding import find_token_mask, replace_padding
from quantizer.metrics.variance import VarianceObserver
from quantizer.partition.host_model import copy_with_parts
from quantizer.pipeline.plan import Result
from quantizer.resources.process_group import ProcessGroup
from quantizer.resources.tensor_cache import TensorCache

_MIN_AMPLIFICATION = 4.0  # of a partition's own error, for the partition to stay float
_MAX_CANDIDATES = 16  # partitions that are measured alone


class _IncomparableError(Exception):
    """A call cannot be repeated, or its outputs differ in their number or shapes."""


class _EndToEndError:
    """Runs the recorded calls through the float model once, and then through the model with quantized partitions."""

    def __init__(self, host_model: nn.Module, calls: RecordedCalls, cache: TensorCache) -> None:
        self._host_model, self._calls = host_model, calls
        self._hints: list[OutputHint] = []
        self._expected = [[cache.put(x.clone()) for x in outputs] for outputs, _ in self._run_calls({})]
        if len({len(outputs) for outputs in self._expected}) != 1 or not self._expected[0]:
            raise _IncomparableError
        observer = VarianceObserver(self._hints)
        for outputs, (_, count) in zip(self._expected, calls, strict=True):
            observer.add([cached.get() for cached in outputs], count)
        self._variances = observer.finalize(ProcessGroup())

    def measure_error(self, partitions: Mapping[str, Network]) -> ErrorMeasurement:
        error = OutputError(self._variances, with_metrics=True)
        for (actual, count), expected in zip(self._run_calls(partitions), self._expected, strict=True):
            if [x.shape for x in actual] != [cached.shape for cached in expected]:
                raise _IncomparableError
            error.add(actual, [cached.get() for cached in expected], count)
        return error.finalize(ProcessGroup())

    def _run_calls(self, partitions: Mapping[str, Network]) -> Iterator[tuple[list[Tensor], int]]:
        model = copy_with_parts(self._host_model, partitions)
        for call, count in self._calls:
            torch.default_generator.manual_seed(0)  # the same random numbers in every run
            try:
                outputs, template = flatten(model(*call.args, **call.kwargs), allow_objects=True)
            except Exception as error:  # from the host model, on a call outside its original context
                raise _IncomparableError from error
            paths = get_tensor_paths(template)
            floats = {index: x for index, x in enumerate(outputs) if x.is_floating_point() or x.is_complex()}
            self._hints = [infer_hint_from_name(paths[index] or "output", x.shape) for index, x in floats.items()]
            mask = find_token_mask(call.kwargs)
            yield [replace_padding(x, mask) for x in floats.values()], count


def check_end_to_end(
    host_model: nn.Module, results: Mapping[str, Result], calls: RecordedCalls, cache: TensorCache, may_stay_float: bool
) -> tuple[ErrorMeasurement, list[str]] | None:
    """Return the model's error and the partitions left in float (never all), or None if outputs cannot be compared."""
    partitions = {name: result.network for name, result in results.items()}
    errors = {name: result.report.error for name, result in results.items() if may_stay_float}
    with contextlib.suppress(_IncomparableError), torch.random.fork_rng([]):
        check = _EndToEndError(host_model, calls, cache)
        measured = check.measure_error(partitions)
        if measured.error <= 2 * FALLBACK_THRESHOLD:
            return measured, []
        alone = {x: check.measure_error({x: partitions[x]}).error for x in list(errors)[:_MAX_CANDIDATES]}
        sensitive = [x for x in alone if alone[x] > max(FALLBACK_THRESHOLD, _MIN_AMPLIFICATION * errors[x])]
        if 0 < len(sensitive) <= len(partitions) // 2:
            without = check.measure_error({name: partitions[name] for name in partitions if name not in sensitive})
            if 2 * without.error < measured.error:
                return without, sensitive
        return measured, []
    return None
