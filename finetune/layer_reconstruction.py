"""Reconstruct one layer: reduce the statistics of its rows over all ranks, and pass them to the solvers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantizer.core.spec import TensorSpec
from quantizer.finetune.input_statistics import InputStatistics
from quantizer.finetune.outlier_rows import limit_token_weights
from quantizer.finetune.solver_config import SolverConfig
from quantizer.finetune.solvers import blocks, gptq, refinement
from quantizer.finetune.solvers.patches import LayerSamples, RowSplit
from quantizer.finetune.solvers.ridge import Hessian
from quantizer.finetune.solvers.rounding import RoundedMatrix, concatenate_matrices, enforce_pair_limit

_FULL_UPDATE_SAMPLES = 7  # with fewer samples, only a proportional fraction of an update is applied
_MAX_UNEXPLAINED_FRACTION = 0.5  # of the targets' variance, for a solution whose own variance is restored
_MAX_REFINEMENT_ROWS = 6144
_HALF_MEAN_SAMPLES = 8  # with this many samples, half of a mean error is corrected


@dataclass
class LayerSolution:
    weight: RoundedMatrix
    bias: Tensor  # [groups, outputs]

    @property
    def matrix(self) -> Tensor:
        return self.weight.dequantize()


class LayerReconstruction:
    """A layer's float parameters, and the rows whose float outputs it must reproduce from quantized inputs."""

    def __init__(
        self,
        matrix: Tensor,
        bias: Tensor | None,
        spec: TensorSpec,
        importance: Tensor,
        rows: RowSplit,
        inputs: InputStatistics,
    ) -> None:
        """`bias` is None if the layer cannot have one. `importance` is the weight of each output's error."""
        self.matrix, self.spec, self.importance = matrix, spec, importance
        self.rows, self.held_out = rows
        self.inputs, self.sample_count, self.ranks = inputs, inputs.sample_count, inputs.ranks
        self.row_count, self.has_bias = inputs.row_count, bias is not None
        self.input_mean = self.ranks.all_reduce_sum(self.rows.input_sum) / self.row_count * self.has_bias
        self.bias = matrix.new_zeros(matrix.shape[:2]) if bias is None else bias
        self.exact_outputs = self.held_out.compute_outputs(matrix, self.bias)  # with the float weights
        self.token_weights = self.held_out.token_weights
        if self.token_weights is not None:
            inherited = (self.exact_outputs - self.held_out.targets).square_()[0] @ importance[0]
            self.token_weights = limit_token_weights(self.token_weights, inherited)
        # The fraction of a mean error to correct. The mean of a few samples is mostly noise.
        self.mean_shrinkage = self.sample_count / (self.sample_count + _HALF_MEAN_SAMPLES)

    def sum_weighted(self, per_output: Tensor) -> float:
        """Return the sum over ranks and outputs, weighted by `importance`."""
        return (self.ranks.all_reduce_sum(per_output).double() * self.importance).sum().nan_to_num(torch.inf).item()

    def sum_held_out(self, values: Tensor) -> float:
        """Return `sum_weighted` of `values` [groups, held-out rows, outputs], with tokens weighted too."""
        return self.sum_weighted(values.sum(1) if self.token_weights is None else self.token_weights @ values)

    def round_data_free(self, kernel_elements: int, *, tied: bool) -> LayerSolution:
        """Round the float weights without a fit. If they are `tied`, nothing that differs between calls is used."""
        importance = torch.ones_like(self.importance) if tied else self.importance
        return self.use_weight(blocks.round_without_data(self.matrix, self.spec, importance, kernel_elements))

    def use_weight(self, weight: RoundedMatrix) -> LayerSolution:
        """Return `weight`, with a bias that corrects the mean error of its rounding."""
        return self._make_solution(weight, self._compute_output_mean(self))

    def correct_bias(self, solution: LayerSolution) -> LayerSolution:
        """Return `solution` with a bias that also removes the mean error inherited from earlier layers."""
        fitted, held_out = (self._compute_mean_residual(rows) for rows in (self.rows, self.held_out))
        shrinkage = self.compute_shrinkage(fitted, held_out, self.sum_weighted)
        return replace(solution, bias=solution.bias + fitted * shrinkage * self.mean_shrinkage)

    def solve(self, config: SolverConfig) -> LayerSolution:
        """Refit the weights to the quantized inputs and round them with GPTQ, one slice of columns at a time."""
        slices = self._split_columns(config.block_size)
        mean_residual = self._compute_mean_residual(self.rows)
        output_mean = self._compute_output_mean(self) + mean_residual * self.mean_shrinkage
        residuals = []  # of the fitted and the held-out rows: initially, the error inherited from earlier layers
        # Regressing the targets themselves saves their product with the float weights, which the Hessian then replaces.
        regresses_targets = len(slices) == 1 and self.rows.is_product_slow(self.matrix)
        if config.refits:
            if regresses_targets:
                inherited = self.rows.targets - (self._compute_output_mean(self) + mean_residual)[:, None]
            else:
                outputs = self.rows.compute_outputs(self.matrix, self.bias + mean_residual)
                inherited = outputs.neg_().add_(self.rows.targets)
                del outputs
            held_out_residual = self.held_out.targets - self.exact_outputs
            residuals = [inherited, held_out_residual.sub_(mean_residual[:, None] * self.mean_shrinkage)]
        results: list[RoundedMatrix] = []
        shares_scale = len(slices) > 1 and not self.spec.block_size
        scale = gptq.choose_data_free_scale(self.matrix, self.spec, self.importance) if shares_scale else None
        for columns in slices:
            rows = self.rows.select(columns=columns) if len(slices) > 1 else self.rows
            matrix = refitted = self.matrix[..., columns].contiguous()
            mean = self.input_mean[:, columns]
            hessian = self.inputs.get_hessian(rows, columns, mean, self.spec.block_size, is_centered=self.has_bias)
            if residuals:
                held_out = self.held_out.select(columns=columns) if len(slices) > 1 else self.held_out
                update = self._regress(rows, residuals[0], hessian, matrix if regresses_targets else None)
                predicted = _predict_centered(held_out, update, mean)
                update *= self.compute_shrinkage(predicted, residuals[1], self.sum_held_out)
                refitted = update.add_(matrix)
            results.append(self._round_slice(refitted, hessian, scale, config))
            if residuals and len(results) < len(slices):  # the next slice corrects this one's error
                update = results[-1].dequantize().sub_(matrix)
                for residual, subset in zip(residuals, (rows, held_out), strict=True):
                    residual -= _predict_centered(subset, update, mean)
        if self.spec.block_size:
            return self._make_solution(concatenate_matrices(results, 2), output_mean)
        int_data = torch.empty_like(self.matrix, dtype=torch.int8)
        for columns, result in zip(slices, results, strict=True):
            int_data[..., columns] = result.int_data
        return self._make_solution(replace(results[0], int_data=enforce_pair_limit(int_data, self.spec)), output_mean)

    def refine_for_relu(self, solution: LayerSolution, limit: float) -> LayerSolution:
        """Fit each output's scale and bias to the error after a ReLU whose quantized output saturates at `limit`."""
        rows = self.rows.select(slice(None, None, -(-self.row_count // _MAX_REFINEMENT_ROWS)))
        centered, mean = _predict_centered(rows, solution.matrix, self.input_mean), self._compute_output_mean(solution)
        moments = self.ranks.all_reduce_sum(refinement.compute_moments(centered, mean, rows.targets, limit))
        with_gain, weight = self.spec.per_channel and not self.spec.power_of_two, solution.weight
        gain, shift = refinement.solve_gain_and_shift(moments, with_gain=with_gain)
        if with_gain:
            scale = weight.scale * (1 + self.mean_shrinkage * gain[..., None])
            weight = replace(weight, scale=blocks.round_scales(scale, self.spec))
        return self._make_solution(weight, mean + self.mean_shrinkage * shift)

    def _split_columns(self, max_count: int) -> list[slice]:
        """Return slices of about `max_count` columns. They hold whole blocks of weights, or else are interleaved.

        Interleaving keeps the kernel elements of an input channel, which correlate most, in one slice.
        """
        column_count, block_size = self.matrix.shape[2], self.spec.block_size
        slice_count = -(-column_count // max_count)
        if not block_size:
            return [slice(first, None, slice_count) for first in range(slice_count)]
        width = -(-column_count // (slice_count * block_size)) * block_size
        return [slice(first, first + width, 1) for first in range(0, column_count, width)]

    def estimate_restoring_gain(self, solution: LayerSolution, held_out_outputs: Tensor) -> float:
        """Return the ratio of the targets' standard deviation to that of `solution`, shrunk if samples are few.

        Each least-squares fit reduces the variance of its outputs. At the end of a network this adds up: a classifier
        is less confident, and an image has less contrast. Restoring the variance hardly changes the squared error.
        """
        mean = self._compute_output_mean(solution)[:, None]

        def compute_energy(fitted: Tensor, held_out: Tensor) -> float:
            return self.sum_weighted((fitted - mean).square_().sum(1) + (held_out - mean).square_().sum(1))

        error, energy = (
            self.sum_weighted((self.held_out.targets - x).square_().sum(1)) for x in (held_out_outputs, mean)
        )
        if not error < _MAX_UNEXPLAINED_FRACTION * energy:  # as with constant inputs, whose variances are only noise
            return 1.0
        expected = compute_energy(self.rows.targets, self.held_out.targets)
        actual = compute_energy(self.rows.compute_outputs(solution.matrix, solution.bias), held_out_outputs)
        return (expected / actual) ** (self.mean_shrinkage / 2) if 0 < actual < expected < math.inf else 1.0

    def restore_variance(self, solution: LayerSolution, gain: float) -> LayerSolution:
        """Return a solution whose outputs deviate `gain` times as much from their mean."""
        output_mean = self._compute_output_mean(solution)
        if not self.spec.power_of_two:
            scale = blocks.round_scales(solution.weight.scale * gain, self.spec)
            return self._make_solution(replace(solution.weight, scale=scale), output_mean)
        matrix = solution.matrix * gain
        scale = gptq.choose_data_free_scale(matrix, self.spec, self.importance)
        return self._make_solution(RoundedMatrix(self.spec.quantize(matrix, scale), scale), output_mean)

    def compute_shrinkage(self, predicted: Tensor, residual: Tensor, sum_values: Callable[[Tensor], float]) -> float:
        """Return the fraction of an update to apply: the regression of the held-out `residual` on its prediction."""
        covariance, energy = (sum_values(predicted * other) for other in (residual, predicted))
        limit = min(self.sample_count / _FULL_UPDATE_SAMPLES, 1)
        return min(max(covariance / energy, 0), limit) if 0 < energy < math.inf else 0

    def _make_solution(self, weight: RoundedMatrix, output_mean: Tensor) -> LayerSolution:
        """Return `weight`, with the bias that makes `output_mean` the mean of the outputs."""
        return LayerSolution(weight, output_mean - weight.multiply_vectors(self.input_mean))

    def _compute_output_mean(self, layer: "LayerSolution | LayerReconstruction") -> Tensor:
        return layer.bias + (layer.matrix @ self.input_mean[..., None])[..., 0]

    def _regress(self, rows: LayerSamples, residuals: Tensor, hessian: Hessian, matrix: Tensor | None) -> Tensor:
        """Return the ridge regression of `residuals`, minus any centered outputs of `matrix`, as a weight update."""
        right = self.ranks.all_reduce_sum(rows.correlate_inputs(residuals)).div_(self.row_count)
        if matrix is None:
            return self.ranks.map_shards(lambda shard: [hessian.solve(right[..., shard])], right.shape[2])[0]
        # With the Hessian H = C + D of the covariance C, H⁻¹(right - C Wᵀ) = H⁻¹(right + D Wᵀ) - Wᵀ.
        right += (matrix * hessian.damping[:, None]).mT
        return self.ranks.map_shards(lambda shard: [hessian.solve(right[..., shard])], right.shape[2])[0].sub_(matrix)

    def _round_slice(
        self, matrix: Tensor, hessian: Hessian, scale: Tensor | None, config: SolverConfig
    ) -> RoundedMatrix:
        """Round `matrix` with GPTQ. Its scales are searched for if `scale` is None."""
        if self.spec.block_size:
            return blocks.round_blocks_with_hessian(matrix, hessian, self.spec, config.block_scale_count)
        spec, count = self.spec, 1
        if scale is None:
            scale, count = gptq.choose_initial_scale(matrix, hessian, spec, self.importance, config.scale_search_macs)
        scales = scale.expand(*matrix.shape[:2], 1)

        def round_shard(shard: slice) -> tuple[Tensor, Tensor]:
            return gptq.round_with_hessian(matrix[:, shard], hessian, spec, scales[:, shard], count, config.passes)

        int_data, best_scale = self.ranks.map_shards(round_shard, matrix.shape[1])
        return RoundedMatrix(int_data.to(torch.int8), best_scale if count > 1 else scale)

    def _compute_mean_residual(self, rows: LayerSamples) -> Tensor:
        """Return the mean of the targets minus the outputs with float weights."""
        count = max(1, self.ranks.sum_scalar(len(rows)))
        total = self.ranks.all_reduce_sum(rows.targets.sum(1) - (self.matrix @ rows.input_sum[..., None])[..., 0])
        return (total / count - self.bias) * self.has_bias


def _predict_centered(rows: LayerSamples, update: Tensor, input_mean: Tensor) -> Tensor:
    """Return the change of the outputs about their mean that an `update` of the weights causes."""
    return rows.compute_outputs(update, -(update @ input_mean[..., None])[..., 0], approximate=True)
