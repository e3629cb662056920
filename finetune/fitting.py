"""Fit one layer's integer weights to its sampled rows, and measure the errors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.calibrate import CalibrationResult
from quantizer.calibration.precision_sensitive import is_filterbank
from quantizer.calibration.prepare import FloatLayer
from quantizer.calibration.qparams import MAX_INT_BIAS
from quantizer.core.qparams import Grid
from quantizer.core.qtensor import QuantizedTensor
from quantizer.core.quantized_network import IntegerLayer, QuantizedNetwork, get_weight_axis
from quantizer.core.spec import Derived, TensorSpec
from quantizer.finetune.input_statistics import InputStatistics
from quantizer.finetune.layer_reconstruction import LayerReconstruction, LayerSolution
from quantizer.finetune.solver_config import SolverConfig, has_low_bit_input
from quantizer.finetune.solvers import refinement
from quantizer.finetune.solvers.patches import RowSplit
from quantizer.finetune.solvers.rounding import RoundedMatrix, search_scale
from quantizer.graph.layers import (
    count_output_channels,
    find_residual_add,
    from_matrix,
    get_kernel_size,
    get_next_activation,
)
from quantizer.graph.nodes import get_argument, get_first_input, get_name
from quantizer.graph.ops import RELU, RELU6, get_op
from quantizer.graph.patterns import find_nodes_after_selection, find_reachable, get_operands
from quantizer.util.records import declare_saved_keys

MIN_RESTORING_GAIN = 1.005  # of a final layer's standard deviation. A smaller loss of variance is not restored
_MAX_RESTORING_COST = 1.1  # the ratio by which restoring it may raise the squared error


@dataclass(frozen=True)
class LayerTask:
    original: FloatLayer
    config: SolverConfig | None  # None without finetuning
    spec: TensorSpec  # of the weights
    sensitivity: Tensor  # of each output channel, after equalization
    weights_only: bool  # whether it computes in float
    tied: bool
    table: str | None  # the name of the embedding's matrix, if the layer is a tied head
    reordered: bool  # whether its rows may not correspond to the float model's, as after a top-k
    final: bool  # whether no other layer follows it
    nonnegative: bool  # whether its inputs, weights and bias are never negative, and its outputs must not be
    noisy_relu: str | None  # the name of the ReLU that follows it, if the layer's input has fewer than 8 bits


@declare_saved_keys("inherited weights before after kept impact")
@dataclass(frozen=True)
class LayerErrors:
    """Relative RMS errors of a layer's output, on held-out rows."""

    inherited: float  # with float weights: the error from earlier layers and from quantizing the input
    weights: float  # from data-free rounding of the weights alone
    before: float  # with data-free rounding
    after: float  # with the final weights
    kept: bool  # whether finetuning had less error than data-free rounding
    impact: float  # the estimated squared error at the model's output from this layer's weights


@dataclass(frozen=True)
class _Candidate:
    """A solution as an integer layer, with its outputs and its weighted error on the held-out rows."""

    solution: LayerSolution
    layer: IntegerLayer
    outputs: Tensor
    error: float


def make_layer_tasks(
    calibration: CalibrationResult, originals: Mapping[str, FloatLayer], configs: Mapping[Node, SolverConfig]
) -> dict[str, LayerTask]:
    annotation, network, tasks = calibration.annotation, calibration.network, {}
    reordered, upstream = find_nodes_after_selection(network), find_reachable(annotation.layers, get_operands)
    for layer in annotation.layers:
        original, observer = originals[get_name(layer)], calibration.observers[get_first_input(layer)]
        sensitivity = calibration.sensitivities[layer].expand_channels(count_output_channels(layer))
        tasks[get_name(layer)] = LayerTask(
            original,
            configs.get(layer),
            annotation.get_weight_spec(layer),
            sensitivity / original.gains.double() ** 2,
            weights_only=layer in annotation.in_float,
            tied=layer in calibration.scale_groups.tied,
            table=get_name(get_argument(layer, "weight")) if annotation.find_tied_lookups(layer) else None,
            reordered=layer in reordered,
            final=layer not in upstream,
            nonnegative=bool((observer.low >= 0).all()) and is_filterbank(network, layer),
            noisy_relu=_find_noisy_relu(annotation, layer),
        )
    return tasks


def _find_noisy_relu(annotation: Annotation, layer: Node) -> str | None:
    relu = get_next_activation(layer)
    return get_name(relu) if relu and get_op(relu) in (RELU, RELU6) and has_low_bit_input(annotation, layer) else None


def fit_layer(
    quantized: QuantizedNetwork, node: Node, task: LayerTask, rows: RowSplit, inputs: InputStatistics
) -> tuple[IntegerLayer, LayerErrors]:
    """Return the better of data-free rounding and a fit."""
    matrix, held_out = task.original.compute_matrix(), rows[1]
    bias = task.original.compute_bias().view(matrix.shape[:2])
    for subset in rows if task.reordered else ():  # it can only be fitted to its own float weights
        subset.targets = subset.compute_outputs(matrix, bias)
    importance = task.sensitivity.to(matrix).expand(bias.numel()).reshape(bias.shape)
    spec = _limit_weight_spec(quantized, node, task, bias)
    optional_bias = None if get_argument(node, "bias") is None else bias
    problem = LayerReconstruction(matrix, optional_bias, spec, importance, rows, inputs)

    def evaluate_solution(solution: LayerSolution) -> _Candidate:
        layer = make_integer_layer(quantized, node, task.spec.bits, solution, weights_only=task.weights_only)
        final_bias = bias if (rounded := layer.dequantize_bias()) is None else rounded.to(bias).view_as(bias)
        outputs = held_out.compute_outputs(solution.matrix, final_bias)
        errors = refinement.compute_errors(outputs, held_out.targets, _find_relu_limit(quantized, task))
        return _Candidate(solution, layer, outputs, problem.sum_held_out(errors))

    baseline, *others = map(evaluate_solution, _propose_solutions(problem, quantized, node, task))
    if find_residual_add(task.original.node) and (qparams := quantized.qparams.get(get_name(node))):
        others = [x for x in others if not _saturates_output(problem, x, baseline, qparams)]
    best = min([baseline, *others], key=lambda candidate: candidate.error)
    kept = bool(task.config) and best is not baseline
    can_restore = task.final and not task.tied and not task.nonnegative
    if can_restore and (gain := problem.estimate_restoring_gain(best.solution, best.outputs)) > MIN_RESTORING_GAIN:
        restored = evaluate_solution(problem.restore_variance(best.solution, gain))
        best = restored if restored.error < _MAX_RESTORING_COST * best.error else best
    return best.layer, _measure_errors(problem, task.original.gains, baseline.outputs, best.outputs, kept)


def _find_relu_limit(quantized: QuantizedNetwork, task: LayerTask) -> float | None:
    """Return the largest value that the task's `noisy_relu` can give, or None without such a ReLU."""
    if task.noisy_relu is None:
        return None
    return qparams.value_range[1] if (qparams := quantized.qparams.get(task.noisy_relu)) else math.inf


def _saturates_output(problem: LayerReconstruction, candidate: _Candidate, baseline: _Candidate, qparams: Grid) -> bool:
    """Return whether a fit to a residual sum gives outputs far beyond `qparams`, the layer's own output range.

    A branch that is much smaller than the skip connection's error cannot correct that error.
    """
    low, high = qparams.value_range
    energies = torch.stack([x.outputs.double().square().sum() for x in (candidate, baseline)])
    energy, baseline_energy = problem.ranks.all_reduce_sum(energies).tolist()
    return energy > max(2 * baseline_energy, problem.ranks.sum_scalar(baseline.outputs.numel()) * (high - low) ** 2)


def _propose_solutions(
    problem: LayerReconstruction, quantized: QuantizedNetwork, node: Node, task: LayerTask
) -> list[LayerSolution]:
    """Return the data-free solution, followed by a fitted one if the layer and the data allow it."""
    can_correct_bias = (task.table or not task.tied) and problem.sample_count > 1
    if task.table:  # which `WeightOnlyLayers` has fitted already
        baseline = problem.use_weight(
            _to_rounded_matrix(
                quantized.matrices[task.table].select_rows(task.original.outputs), task.spec, problem.matrix.device
            )
        )
        return [baseline, problem.correct_bias(baseline)] if can_correct_bias else [baseline]
    if task.nonnegative:  # a fit, or an error propagated to the next weight, could cross zero
        nearest = replace(problem.round_data_free(1, tied=task.tied), bias=problem.bias)
        corrected = problem.correct_bias(nearest).bias.clamp(problem.bias / 2, problem.bias * 2)
        return [nearest, replace(nearest, bias=corrected)] if can_correct_bias else [nearest]
    baseline = problem.round_data_free(math.prod(get_kernel_size(node)), tied=task.tied)
    if task.config and not task.tied and problem.row_count > 1:
        solution, limit = problem.solve(task.config), _find_relu_limit(quantized, task)
        return [baseline, problem.refine_for_relu(solution, limit) if limit and problem.has_bias else solution]
    return [baseline, problem.correct_bias(baseline)] if can_correct_bias else [baseline]


def _to_rounded_matrix(table: QuantizedTensor, spec: TensorSpec, device: torch.device) -> RoundedMatrix:
    scale = table.scale.view(1, len(table.scale), -1)[:, : None if spec.per_channel else 1]
    zero_point = None if table.zero_point is None else table.zero_point[None].to(device)
    return RoundedMatrix(table.int_data[None].to(device), scale.to(device), zero_point, table.block_size)


def _measure_errors(
    problem: LayerReconstruction, gains: Tensor, baseline: Tensor, final: Tensor, kept: bool
) -> LayerErrors:
    """Compare the held-out outputs with float weights, with `baseline` weights and with `final` weights."""
    exact, targets, ranks = problem.exact_outputs, problem.held_out.targets, problem.ranks
    differences = (exact - targets, baseline - exact, baseline - targets, final - targets, targets)
    squares = ranks.all_reduce_sum(torch.stack([difference.square().sum(1) for difference in differences])).double()
    *errors, energy = (squares / gains.to(squares).view_as(squares[0]) ** 2).sum((1, 2)).tolist()
    inherited, weights, before, after = (math.sqrt(error / max(energy, 1e-60)) for error in errors)
    # A fit also changes weights on purpose, which is not noise, so the baseline's error is an upper bound.
    noise = min(problem.sum_weighted((final - exact).square().sum(1)), (squares[1] * problem.importance).sum().item())
    return LayerErrors(inherited, weights, before, after, kept, noise / max(1, ranks.sum_scalar(len(problem.held_out))))


def _limit_weight_spec(quantized: QuantizedNetwork, node: Node, task: LayerTask, bias: Tensor) -> TensorSpec:
    target, spec = quantized.target, task.spec
    if task.weights_only:
        return spec
    if target.bias and isinstance(target.bias.grid, Derived) and not task.tied:  # a tiny scale would overflow the bias
        input_scale = quantized.get_input_qparams(node).scale
        min_scale = (bias.abs()[..., None] / (input_scale * MAX_INT_BIAS)).clamp_min(spec.min_scale)
        spec = replace(spec, min_scale=min_scale if spec.per_channel else min_scale.amax())
    return target.limit_weight_spec(spec, quantized, node, bias)


def to_quantized_matrix(rounded: RoundedMatrix, bits: int) -> QuantizedTensor:
    """Convert a solver's result with one group, and a scale for each row or block."""
    int_data, scale = rounded.int_data[0].to("cpu", torch.int8).contiguous(), rounded.scale[0].cpu().contiguous()
    if not rounded.block_size:
        return QuantizedTensor(int_data, scale.flatten(), bits)
    zero_point = None if rounded.zero_point is None else rounded.zero_point[0].cpu().contiguous()
    return QuantizedTensor(int_data, scale, bits, 1, rounded.block_size, zero_point)


def make_integer_layer(
    quantized: QuantizedNetwork, node: Node, bits: int, solution: LayerSolution, *, weights_only: bool = False
) -> IntegerLayer:
    rounded, bias = solution.weight, solution.bias.flatten().cpu()
    int_data, scale = (
        from_matrix(node, rounded.int_data).to("cpu", torch.int8).contiguous(),
        rounded.scale.flatten().cpu(),
    )
    weight = (
        to_quantized_matrix(rounded, bits)
        if rounded.block_size
        else QuantizedTensor(int_data, scale, bits, get_weight_axis(node))
    )
    if get_argument(node, "bias") is None:
        return IntegerLayer(weight, None, None, weights_only)
    if weights_only or (spec := quantized.target.get_bias_spec(quantized, node, scale)) is None:
        return IntegerLayer(weight, bias, None, weights_only)
    if isinstance(spec.grid, Derived):
        bias_scale = scale * quantized.get_input_qparams(node).scale
        int_bias = replace(spec, largest_code=2 * MAX_INT_BIAS).quantize(bias.double(), bias_scale.double())
    else:
        bias_scale = search_scale(bias.view(1, 1, -1), spec, torch.ones(1, len(bias)), torch.ones(1, 1)).flatten()
        int_bias = spec.quantize(bias, bias_scale)
    return IntegerLayer(weight, int_bias.to(torch.int8 if spec.bits <= 8 else torch.int32), bias_scale)
