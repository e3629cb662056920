"""Determine how the batches of a user's loader are passed to the model."""

import contextlib
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quantizer.core.decisions import Decision, DecisionKind
from quantizer.data.sequences import add_decoder_tokens
from quantizer.errors import DataError, summarize_error
from quantizer.graph.capture.programs import get_forward_parameters, takes_sequence
from quantizer.graph.pytree import map_leaves
from quantizer.graph.signature import Call

EMPTY_LOADER_MESSAGE = "The loader is empty: it gave no samples. A generator that was used before is exhausted."
_MAX_DTYPE_ATTEMPTS = 32
_LABEL = re.compile(r"(.*_)?(labels?|targets?|y|gt|class|classes)|(start|end)_positions|label_ids", re.IGNORECASE)
_PER_SAMPLE_INPUT = re.compile(r".*(len|size|time|step|index|id).*|t", re.IGNORECASE)
type Attempt = Callable[[Call], object]  # raises a DataError if the model does not accept the call


@dataclass(frozen=True)
class BatchAdapter:
    """One way to take a model's arguments from a batch."""

    decision: Decision | None  # to report, if it omits some of the batch
    read: Callable[[Any], Call]
    device: torch.device | None = None
    dtype: torch.dtype | None = None  # to which floats are converted
    float64_indices: tuple[int, ...] = ()  # of the tensors that are not converted
    host_indices: tuple[int, ...] = ()  # of the tensors that stay on the CPU

    def __call__(self, batch: Any) -> Call:
        try:
            call = self.read(batch)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise DataError(f"The model's inputs cannot be taken from this batch: {summarize_error(error)}") from error
        indices = itertools.count()

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                leaf = torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("="), order="C"))
            if not isinstance(leaf, Tensor):
                return leaf
            is_converted = (index := next(indices)) not in self.float64_indices and leaf.is_floating_point()
            device = torch.device("cpu") if index in self.host_indices else self.device
            leaf = leaf.detach().to(device, self.dtype if is_converted else None)
            return leaf.clone() if leaf.is_inference() else leaf

        return Call(map_leaves(convert, call.args), map_leaves(convert, dict(call.kwargs)))


def is_function(data: Any) -> bool:
    """Return whether `data` is a function that runs the model that it is given, rather than a loader."""
    return callable(data) and not hasattr(data, "__iter__") and not hasattr(data, "__getitem__")


def find_adapter(
    model: nn.Module, batch: Any, select: Callable[[Any], Any] | None, device: torch.device, attempt: Attempt
) -> BatchAdapter:
    """Return the likeliest adapter with which `attempt` raises no DataError. `select` is the user's `inputs=`."""
    candidates = [BatchAdapter(None, lambda x: create_call(select(x)))] if select else _list_adapters(model, batch)
    failures = []
    for candidate in candidates:
        try:
            return _choose_dtypes(replace(candidate, device=device, dtype=get_float_dtype(model)), batch, attempt)
        except DataError as error:
            failures.append(error)
    hint = " If the batch is not meant this way, pick the arguments with inputs=." if len(candidates) > 1 else ""
    raise DataError(f"Batch 0 of the loader: {failures[0]}{hint}") from failures[0]


def _choose_dtypes(adapter: BatchAdapter, batch: Any, attempt: Attempt) -> BatchAdapter:
    """Return the adapter that converts floats to the weights' dtype, but keeps float64 where the model accepts it."""
    tensors = replace(adapter, device=None, dtype=None)(batch).get_tensors()
    doubles = [index for index, x in enumerate(tensors) if x.dtype is torch.float64]
    lengths = tuple(i for i, x in enumerate(tensors) if i and x.is_cpu and x.ndim == 1 and not x.is_floating_point())
    del tensors
    if adapter.dtype not in (None, torch.float64):
        subsets = (x for count in range(len(doubles), 0, -1) for x in itertools.combinations(doubles, count))
        for candidate in (replace(adapter, float64_indices=x) for x in itertools.islice(subsets, _MAX_DTYPE_ATTEMPTS)):
            with contextlib.suppress(DataError):
                attempt(candidate(batch))
                return candidate
    try:
        attempt(adapter(batch))
    except DataError:
        if lengths and adapter.device and adapter.device.type != "cpu":  # `pack_padded_sequence` needs them on the CPU
            with contextlib.suppress(DataError):
                attempt((candidate := replace(adapter, host_indices=lengths))(batch))
                return candidate
        raise
    return adapter


def get_float_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the dtype of the model's float weights, if they have only one."""
    dtypes = {tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else None


def iterate_batches(loader: Any, max_samples: int) -> Iterator[Any]:
    if isinstance(loader, Tensor | np.ndarray | Mapping):
        return iter([loader])  # iterating would strip the batch dimension
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, Sized) and isinstance(getattr(loader, "sampler", None), Sized):
        check_sample_count(len(loader.sampler), max_samples)
    if isinstance(loader, str | bytes) or not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise DataError(f"The loader must be an iterable of batches or a function, not {type(loader).__name__}.")
    return iter(loader)


def check_sample_count(samples: int, max_samples: int) -> None:
    if samples > max_samples:
        raise DataError(
            f"The loader gives more than max_samples={max_samples:,} samples; is it endless? A few hundred are enough: "
            "take some with itertools.islice, or raise max_samples."
        )


def create_call(value: Any) -> Call:
    """Convert what `inputs=` returns: a mapping of keywords, a tuple of arguments, or a single argument."""
    if isinstance(value, Mapping):
        return Call((), dict(value))
    return Call(value if type(value) is tuple else (value,), {})


def _list_adapters(model: nn.Module, batch: Any) -> list[BatchAdapter]:
    """Return the possible interpretations of `batch`, the likeliest first."""
    if (completed := add_decoder_tokens(model, batch)) is not batch:
        return [_wrap_adapter(x, partial(add_decoder_tokens, model)) for x in _list_adapters(model, completed)]
    parameters = get_forward_parameters(model)
    unsplit = BatchAdapter(None, lambda batch: Call((batch,), {}))
    if isinstance(batch, Mapping):
        return [*_list_mapping_adapters(parameters, batch), unsplit]
    if not isinstance(batch, tuple | list) or not batch:
        return [unsplit]
    likeliest = _count_arguments(parameters, batch)
    counts = [likeliest, *(count for count in range(len(batch), 0, -1) if count != likeliest)][:4]
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    found = [_take_items(len(batch), x) for x in counts if is_variadic or x <= len(_get_positional(parameters))]
    if isinstance(batch[0], Mapping | tuple | list):  # (inputs, label), with several inputs
        nested = [_wrap_adapter(adapter, operator.itemgetter(0)) for adapter in _list_adapters(model, batch[0])]
        has_named_key = isinstance(batch[0], Mapping) and any(p.name in batch[0] for p in parameters)
        found = nested + found if has_named_key else found + nested
    return [unsplit, *found] if _is_one_argument(parameters, batch) else [*found, unsplit]


def _take_items(item_count: int, count: int) -> BatchAdapter:
    decision = Decision(DecisionKind.ITEMS_PASSED, details={"items": item_count, "count": count})
    return BatchAdapter(decision if item_count > 1 else None, lambda batch: Call(tuple(batch[:count]), {}))


def _wrap_adapter(adapter: BatchAdapter, convert: Callable[[Any], Any]) -> BatchAdapter:
    return BatchAdapter(adapter.decision, lambda batch: adapter.read(convert(batch)))


def _is_one_argument(parameters: list[inspect.Parameter], batch: Any) -> bool:
    """Return whether `batch` is the sequence that the model takes, as in `forward(self, views: list[Tensor])`."""
    annotation = parameters[0].annotation if parameters else None
    if hasattr(batch, "_fields") and annotation in (type(batch), type(batch).__name__):
        return True
    arrays = all(isinstance(item, Tensor | np.ndarray) and item.ndim > 1 for item in batch)
    return arrays and takes_sequence(parameters)


def _get_positional(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _count_arguments(parameters: list[inspect.Parameter], batch: Any) -> int:
    """Count the items that are arguments: the required ones, and optional ones until one looks like a label."""
    positional = _get_positional(parameters)
    for index, item in enumerate(batch):
        parameter = positional[index] if index < len(positional) else None
        if index == 0 or (parameter and parameter.default is parameter.empty):
            continue
        is_array = isinstance(item, Tensor | np.ndarray)
        one_per_sample = is_array and item.ndim <= 1
        if parameter is None:
            if one_per_sample or not any(p.kind is p.VAR_POSITIONAL for p in parameters):
                return index
        elif (
            _LABEL.fullmatch(parameter.name)
            or (is_array and parameter.default is not None)
            or (one_per_sample and not _PER_SAMPLE_INPUT.fullmatch(parameter.name))
        ):
            return index
    return len(batch)


def _list_mapping_adapters(parameters: list[inspect.Parameter], batch: Mapping[Any, Any]) -> list[BatchAdapter]:
    names = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    required = {name for name, p in names.items() if p.default is p.empty}
    unlabelled = [key for key in batch if key in required or not _LABEL.fullmatch(str(key))]
    texts = [key for key, x in batch.items() if isinstance(x, list | tuple) and all(isinstance(y, str) for y in x)]
    data = [key for key in unlabelled if key not in texts]
    known = [key for key in unlabelled if key in names]
    arrays = [key for key in data if isinstance(batch[key], Tensor | np.ndarray)]

    def create_adapter(keys: list[Any], to_call: Callable[[dict[Any, Any]], Call]) -> BatchAdapter:
        decision = Decision(DecisionKind.KEYS_PASSED, list(map(str, keys))) if len(keys) < len(batch) else None
        return BatchAdapter(decision, lambda batch: to_call({key: batch[key] for key in keys}))

    found = [create_adapter(known, create_call)] if known else []
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        found.insert(0, create_adapter([key for key in data if key in known or key in arrays], create_call))
    found.append(create_adapter(data, lambda picked: Call((picked,), {})))
    samples = [key for key in arrays if batch[key].ndim > 1]
    if len(samples) == 1:
        found.append(create_adapter(samples, lambda picked: Call(tuple(picked.values()), {})))
    return found
