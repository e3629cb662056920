"""GPTQ (Frantar et al., 2022): round weights one by one, and compensate each error with those not yet rounded."""

import torch
from torch import Tensor

from quantizer.core.spec import TensorSpec
from quantizer.finetune.solvers.kernel_launch import launch_kernel
from quantizer.finetune.solvers.ridge import Hessian
from quantizer.finetune.solvers.rounding import enforce_pair_limit, search_scale, split_outputs
from quantizer.graph.kernels import compute_grouped_linear

_BLOCK_SIZE = 64  # columns whose errors are propagated together
# Error feedback cancels rounding errors better than clipping errors, so low-bit scales are enlarged by this ratio.
HEADROOM = 1.12
MAX_SCALE_CANDIDATES, MAX_SEARCH_ELEMENTS = 32, 2**22  # scales for each row, and weights over all candidates
_LOW_BIT_SEARCH_RANGE, _SEARCH_RANGE = (0.88, 1.3), (0.98, 1.12)  # as multiples of the initial scale
_MACS_PER_WEIGHT = 200  # the cost of rounding one weight, without propagating its error
MAX_SCALE_CHANGE = 0.2  # relative, once the integers are chosen
_DATA_FREE_GAIN_RANGE = (0.8, 1.25)  # of the correction that data-free rounding applies to a low-bit scale
_KERNEL_CORRELATION = 0.6  # assumed between the inputs within one kernel


def count_rounding_macs(weight_count: int, columns: int) -> int:
    return weight_count * (columns + _MACS_PER_WEIGHT)


def count_scale_candidates(weight_count: int, columns: int, macs: float) -> int:
    """Return the number of scales at which each row can be rounded within `macs` multiply-accumulates."""
    affordable = macs // count_rounding_macs(weight_count, columns)
    return int(max(1, min(MAX_SCALE_CANDIDATES, affordable, MAX_SEARCH_ELEMENTS // weight_count)))


def choose_initial_scale(
    matrix: Tensor, hessian: Hessian, spec: TensorSpec, importance: Tensor, macs: float
) -> tuple[Tensor, int]:
    """Return a scale to round at, and the number of candidates around it that `macs` allows."""
    scale = search_scale(matrix, spec, hessian.unsort_columns(hessian.diagonal[:, None])[:, 0], importance)
    if not spec.per_channel:
        return scale, 1
    return scale * (HEADROOM if spec.is_low_bit else 1), count_scale_candidates(matrix.numel(), matrix.shape[2], macs)


def round_with_hessian(
    matrix: Tensor, hessian: Hessian, spec: TensorSpec, scale: Tensor, count: int = 1, passes: int = 0
) -> tuple[Tensor, Tensor]:
    """Return the integers and the scale of `matrix`, whose rows are independent.

    Each row tries `count` scales around `scale`. Each weight is then rounded again, given the others, `passes` times.
    """
    matrix = hessian.sort_columns(matrix)
    values, scale = _round_rows(matrix, hessian, spec, scale, count)
    for _ in range(passes):  # coordinate descent
        descent = compute_grouped_linear(matrix / scale - values, hessian.matrices).div_(hessian.diagonal[:, None])
        values = run_gptq(values, hessian.matrices, spec, descent)
    return hessian.unsort_columns(values), scale


def round_data_free(
    matrix: Tensor, spec: TensorSpec, importance: Tensor, kernel_size: int = 1
) -> tuple[Tensor, Tensor]:
    """Return int8 values and their scale, from the weights alone. `kernel_size` counts a kernel's elements."""
    scale = choose_data_free_scale(matrix, spec, importance)
    blocks = split_outputs(matrix)
    scales = scale.expand(*matrix.shape[:2], 1).split([block.shape[1] for block in blocks], 1)
    rounded, gains, one = [], [], matrix.new_ones(())
    for exact in map(torch.div, blocks, scales):
        values = round_kernels(exact, kernel_size, spec) if kernel_size > 1 else spec.quantize(exact, one)
        rounded.append(enforce_pair_limit(values.to(torch.int8), spec))
        if spec.is_low_bit and spec.per_channel:
            # Clipping reduces every layer's gain. Without a refit to correct that, the signal would decay with depth.
            gains.append(exact.square().sum(2, keepdim=True) / (exact * values).sum(2, keepdim=True))
    if gains:
        scale = scale * torch.cat(gains, 1).nan_to_num_(1, 1, 1).clamp_(*_DATA_FREE_GAIN_RANGE)
    return torch.cat(rounded, 1), scale


def choose_data_free_scale(matrix: Tensor, spec: TensorSpec, importance: Tensor) -> Tensor:
    scale = search_scale(matrix, spec, matrix.new_ones(len(matrix), matrix.shape[2]), importance)
    return scale * HEADROOM if spec.is_low_bit and spec.per_channel else scale


def round_kernels(values: Tensor, kernel_size: int, spec: TensorSpec) -> Tensor:
    """Round without data such that the errors within each kernel cancel, as adjacent inputs are correlated."""
    groups, outputs, _ = values.shape
    correlation = torch.full((kernel_size, kernel_size), _KERNEL_CORRELATION, device=values.device).fill_diagonal_(1)
    kernels = values.unflatten(2, (kernel_size, -1)).mT.reshape(1, -1, kernel_size)
    rounded = run_gptq(kernels, torch.linalg.cholesky(correlation)[None], spec)
    return rounded.reshape(groups, outputs, -1, kernel_size).mT.flatten(2)


def _round_rows(matrix: Tensor, hessian: Hessian, spec: TensorSpec, scale: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Round each row at `count` scales, keep the best, and refit that scale to its integers."""
    if count == 1:
        return run_gptq(matrix / scale, hessian.factor, spec), scale
    groups, outputs, columns = matrix.shape
    multiples = torch.linspace(*(_LOW_BIT_SEARCH_RANGE if spec.is_low_bit else _SEARCH_RANGE), count).to(scale)
    scales = scale[:, :, None] * multiples[:, None]
    values = run_gptq((matrix[:, :, None] / scales).flatten(1, 2), hessian.factor, spec)
    rounded = compute_grouped_linear(values, hessian.factor.mT).reshape(groups, outputs, count, columns).mul_(scales)
    error = (matrix @ hessian.factor)[:, :, None] - rounded
    projection = (error * rounded).sum(3, keepdim=True)
    gain = projection / rounded.square_().sum(3, keepdim=True)
    gain.nan_to_num_(0, 0, 0).clamp_(-MAX_SCALE_CHANGE, MAX_SCALE_CHANGE)
    best = (error.square_().sum(3, keepdim=True) - gain * projection).argmin(2, keepdim=True)
    values = values.reshape(groups, outputs, count, columns).gather(2, best.expand(-1, -1, -1, columns))
    return values[:, :, 0], (scales * (1 + gain)).gather(2, best)[:, :, 0]


def run_gptq(values: Tensor, factor: Tensor, spec: TensorSpec, descent: Tensor | None = None) -> Tensor:
    """Return integers near `values`, under the Hessian `factor @ factorᵀ`.

    Columns are rounded from last to first, and each error is propagated to the remaining columns. This is GPTQ in its
    LDL form, which needs no inverse. Only the lower triangle of `factor` is read. `descent` is the initial feedback.
    """
    exact = values.permute(2, 0, 1).contiguous()  # [columns, groups, outputs]
    adjusted = exact.clone()
    if descent is not None:
        adjusted += descent.permute(2, 0, 1)
    arguments = (adjusted, exact, factor, *exact.shape, *factor.stride(), float(spec.quant_min), float(spec.quant_max))
    if not launch_kernel("round_columns", exact.shape[1], exact.shape[2], *arguments, COLUMN_TILE=_BLOCK_SIZE):
        _round_columns(adjusted, exact, factor, spec)
    return adjusted.permute(1, 2, 0)


def _round_columns(adjusted: Tensor, exact: Tensor, factor: Tensor, spec: TensorSpec) -> None:
    """Overwrite `adjusted` [columns, groups, outputs] with its integers, and `exact` with their errors."""
    diagonal = factor.diagonal(dim1=1, dim2=2)
    for end in range(len(exact), 0, -_BLOCK_SIZE):
        start = max(0, end - _BLOCK_SIZE)
        block, errors = adjusted[start:end], exact[start:end]
        feedback = factor[:, start:end, :end] / diagonal[:, None, :end]
        block_feedback = feedback[..., start:].tril(-1).permute(1, 2, 0)[..., None].contiguous()
        for column, error, weight in reversed(list(zip(block, errors, block_feedback, strict=True))):
            error -= column.round_().clamp_(spec.quant_min, spec.quant_max)
            block.addcmul_(weight, error)
        if start:
            adjusted[:start].transpose(0, 1).baddbmm_(feedback[..., :start].mT, errors.transpose(0, 1))
