"""Fit a head for a large vocabulary in chunks of its outputs, which are independent given its inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.core.quantized_network import IntegerLayer, QuantizedNetwork
from quantizer.finetune.fitting import LayerErrors, LayerTask, fit_layer
from quantizer.finetune.input_statistics import InputStatistics
from quantizer.finetune.solvers.patches import RowSplit
from quantizer.graph.layers import get_matrix_shape
from quantizer.graph.nodes import get_first_input, get_shape
from quantizer.graph.ops import LINEAR, get_op

_MAX_WHOLE_WEIGHTS, _CHUNK_WEIGHTS = 2**24, 2**22


def count_chunk_outputs(layer: Node) -> int:
    """Return how many outputs of each group are fitted at once, if the weights have a scale for each output."""
    _, outputs, columns = get_matrix_shape(layer)
    is_token_layer = get_op(layer) is LINEAR and len(get_shape(layer)) == 3
    is_large = outputs > columns and outputs * columns > _MAX_WHOLE_WEIGHTS
    return max(1, _CHUNK_WEIGHTS // columns) if is_token_layer and is_large else outputs


def shares_inputs(layer: Node) -> bool:
    """Return whether the layer's Hessians may serve a later linear layer, or several chunks of its own outputs."""
    readers = [x for x in get_first_input(layer).users if get_op(x) is LINEAR and x >= layer]
    return get_op(layer) is LINEAR and (len(readers) > 1 or count_chunk_outputs(layer) < get_matrix_shape(layer)[1])


def fit_in_chunks(
    quantized: QuantizedNetwork, node: Node, task: LayerTask, rows: RowSplit, inputs: InputStatistics
) -> tuple[IntegerLayer, LayerErrors]:
    """Return what `fit_layer` does, without a float32 copy of all of a large head's weights."""
    output_count, step = get_matrix_shape(node)[1], count_chunk_outputs(node)
    if step == output_count or not task.spec.per_channel:
        return fit_layer(quantized, node, task, rows, inputs)
    layers, errors, energies = [], [], []
    for outputs in (slice(start, start + step) for start in range(0, output_count, step)):
        chunk = replace(task, original=task.original.select_outputs(outputs), sensitivity=task.sensitivity[outputs])
        fitted, held_out = (replace(subset, targets=subset.targets[..., outputs]) for subset in rows)
        layer, error = fit_layer(quantized, node, chunk, (fitted, held_out), inputs)
        layers.append(replace(layer, weight=quantized.matrices[task.table]) if task.table else layer)
        errors.append(error)
        unscaled = held_out.targets / chunk.original.gains.to(held_out.targets)
        energies.append(inputs.ranks.sum_scalar(unscaled.square_().sum().item()))
    return _join_layers(layers, shares_weight=bool(task.table)), _join_errors(errors, energies)


def _join_layers(layers: Sequence[IntegerLayer], *, shares_weight: bool) -> IntegerLayer:
    """With `shares_weight`, each of `layers` already has the whole matrix."""
    weight = layers[0].weight if shares_weight else _concatenate_fields([layer.weight for layer in layers])
    return replace(_concatenate_fields(layers), weight=weight)


def _concatenate_fields[Record](records: Sequence[Record]) -> Record:
    names = [name for name, value in vars(records[0]).items() if isinstance(value, Tensor)]
    return replace(records[0], **{name: torch.cat([getattr(x, name) for x in records]) for name in names})  # type: ignore[type-var]


def _join_errors(errors: Sequence[LayerErrors], energies: Sequence[float]) -> LayerErrors:
    """Combine relative errors, given the sum of squares of each chunk's float outputs."""

    def combine(name: str) -> float:
        total = sum(getattr(error, name) ** 2 * energy for error, energy in zip(errors, energies, strict=True))
        return math.sqrt(total / max(sum(energies), 1e-60))

    inherited, weights, before, after = map(combine, ("inherited", "weights", "before", "after"))
    return LayerErrors(inherited, weights, before, after, any(x.kept for x in errors), sum(x.impact for x in errors))
