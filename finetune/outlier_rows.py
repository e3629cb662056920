"""Weight the tokens whose norm or inherited error is far from the median."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantizer.finetune.solvers.patches import LayerSamples

_MAX_NORM_RATIO = 4.0  # of a row's norm to the median one
_MAX_ERROR_GAIN = 64.0


def shrink_outlier_rows(rows: LayerSamples, norms: Sequence[Tensor], bias: Tensor) -> None:
    """Scale down, in place, each row of a linear layer that is far above the median in any of `norms` [rows].

    A language model's first token is hundreds of times larger than the others in the residual stream, and so is its
    error, although the next norm divides both. A row and its target, minus `bias`, are scaled together, which is the
    same as giving that row less weight.
    """
    limits = [_MAX_NORM_RATIO * norm.median() / norm for norm in norms if len(norm) and norm.median() > 0]
    if not limits:
        return
    weights = torch.stack(limits).amin(0)
    indices = (weights < 1).nonzero()[:, 0]
    weights, int_data = weights[indices, None], rows.int_data[0]
    inputs = (int_data[indices].float() - rows.zero_point) * weights + rows.zero_point
    int_data[indices] = (inputs if int_data.is_floating_point() else inputs.round()).to(int_data.dtype)
    rows.targets[0, indices] = torch.lerp(bias, rows.targets[0, indices], weights)


def compute_token_weights(sum_norms: Tensor) -> Tensor:
    """Return a weight for each row's squared error: above 1 where its residual sum is far below the median one.

    A fit to the sum spreads the skip connection's error over all tokens, and the next norm amplifies that in a small
    one, such as a class token.
    """
    gains = (sum_norms.median() / sum_norms).clamp_max(_MAX_ERROR_GAIN)
    return torch.where(gains > _MAX_NORM_RATIO, gains**2, 1)


def limit_token_weights(weights: Tensor, inherited_errors: Tensor) -> Tensor:
    """Lower `weights` where a row's weighted squared error in `inherited_errors` is far above the median one.

    Noise can switch a token's attention, such as a detector's query to another object. No fit corrects that. But a few
    such tokens hold most of the squared error, so a fit that gains slightly on them could harm all the others.
    """
    errors = weights * inherited_errors
    limit = _MAX_NORM_RATIO**2 * errors.median()
    return torch.where((errors > limit) & (limit > 0), weights * limit / errors, weights)
