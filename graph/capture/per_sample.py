"""Recognizes models that return a list with one independent entry for each sample, as detectors do."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.capture.model_runner import perturb_values
from quantizer.graph.capture.module_state import ModuleState
from quantizer.graph.pytree import flatten, map_leaves
from quantizer.graph.row_matching import compute_row_distances
from quantizer.graph.signature import Call, Parameters

_TOLERANCE = 0.01  # relative, for a row and for a layer's sum of squares
_MAX_UNMATCHED_FRACTION = 0.1  # of the rows: the batch size changes float rounding, which can reorder near ties


def take_first_sample(arguments: Mapping[str, Any], *, as_list: bool) -> dict[str, Any] | None:
    """Return `arguments` with only the first sample, or None unless the first argument holds all the tensors.

    That argument is a list of 3-d images or a batched tensor. With `as_list`, a 4-d tensor stands for a list.
    """
    if not arguments or Call(tuple(arguments.values())[1:], {}).get_tensors():
        return None
    name, batch = next(iter(arguments.items()))
    if isinstance(batch, Tensor) and batch.ndim and len(batch) and not (as_list and batch.ndim == 4):
        return {**arguments, name: batch[:1].contiguous()}
    images = list(batch) if isinstance(batch, list | tuple) or (isinstance(batch, Tensor) and batch.ndim) else []
    if images and all(isinstance(image, Tensor) and image.ndim == 3 for image in images):
        return {**arguments, name: [images[0].contiguous()]}
    return None


def is_per_sample(model: nn.Module, parameters: Parameters, sample: Mapping[str, Any]) -> bool:
    """Return whether a batch of two gives the list entries that its samples give separately.

    `sample` comes from `take_first_sample`. The layers' outputs are compared too, since the entries may be empty.
    """
    name, first = next(iter(sample.items()))
    second = map_leaves(perturb_values, first)
    pair = first + second if isinstance(first, list) else torch.cat([first, second])
    runs = []
    for batch in (first, second, pair):
        result, squared_sums = _run_model(model, parameters.to_call({**sample, name: batch}))
        if type(result) is not list or len(result) != len(batch):
            return False
        runs.append((flatten(result, allow_objects=True)[0], squared_sums))
    (first_outputs, first_sums), (second_outputs, second_sums), (pair_outputs, pair_sums) = runs
    expected_outputs, expected_sums = first_outputs + second_outputs, first_sums + second_sums
    if len(pair_outputs) != len(expected_outputs) or not all(map(_has_same_rows, pair_outputs, expected_outputs)):
        return False
    return all(abs(pair_sums[x] - expected_sums[x]) <= _TOLERANCE * expected_sums[x] for x in pair_sums | expected_sums)


def _run_model(model: nn.Module, call: Call) -> tuple[Any, Counter[nn.Module]]:
    """Return the model's result, or None if it fails, and the sum of squares of each layer's outputs."""
    squared_sums = Counter[nn.Module]()

    def accumulate_squares(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            squared_sums[layer] += output.float().square().nansum().item()  # type: ignore[assignment]

    call, result = call.copy(), None
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ModuleState(model).restore)
        for module in model.modules():
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                cleanup.enter_context(module.register_forward_hook(accumulate_squares))
        with contextlib.suppress(Exception):  # the model may require a fixed number of samples
            result = model(*call.args, **call.kwargs)
    return result, squared_sums


def _has_same_rows(actual: Tensor, expected: Tensor) -> bool:
    distances = compute_row_distances(actual, expected)
    return bool((distances > _TOLERANCE).sum() <= _MAX_UNMATCHED_FRACTION * len(distances))
