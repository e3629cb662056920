"""Measure how noise in each channel changes the model's outputs, from gradients of random probes, without labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.token_statistics import TokenStatistics
from quantizer.graph.fused_attention import find_attention_chains, fuse_attention
from quantizer.graph.layers import to_rows
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_metadata, get_shape
from quantizer.graph.ops import Kind, get_kind
from quantizer.metrics.padding import find_input_mask, replace_padding
from quantizer.metrics.variance import OutputVariance
from quantizer.resources.budget import Resources

EPSILON = 1e-6  # a fraction that replaces zero, where the noise model needs a positive number
_NO_GRADIENT_ERROR = 1e-3  # the squared error assumed for noise as large as the tensor, if no gradient reaches it


@dataclass
class Sensitivity:
    """For each channel, the squared output error that noise of variance 1 causes."""

    all_elements: Tensor
    nonzero_elements: Tensor  # zero is always exactly representable, so rounding adds no noise to it

    def expand_channels(self, channel_count: int) -> Tensor:
        """Return `all_elements` for each of `channel_count` channels. A single value is the sum over all of them."""
        return self.all_elements.expand(channel_count) * (len(self.all_elements) / channel_count)


class _GradientAccumulator(torch.autograd.Function):
    """The identity, whose backward pass adds the squared gradient to `sums`: of all elements, and of nonzero ones."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int | None, sums: Tensor, has_zeros: bool) -> Tensor:
        ctx.axis, ctx.sums = axis, sums
        ctx.save_for_backward(*([x] if has_zeros else []))
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        squares = to_rows(gradient, ctx.axis).square()
        total = squares.sum(0)
        ctx.sums[0] += total
        for x in ctx.saved_tensors:
            total = squares.mul_(to_rows(x, ctx.axis).sign().abs_()).sum(0)
        ctx.sums[1] += total
        return gradient, None, None, None


class _TokenAccumulator(torch.autograd.Function):
    """The identity, whose backward pass adds the values and their gradient to `statistics`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, statistics: TokenStatistics) -> Tensor:
        ctx.statistics = statistics
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.statistics.add(*ctx.saved_tensors, gradient)
        return gradient, None


def measure_sensitivities(
    network: Network,
    axes: Mapping[Node, int | None],
    variances: Mapping[Node, OutputVariance],
    batches: Iterable[Sequence[Tensor]],
    resources: Resources,
    token_statistics: Mapping[Node, TokenStatistics],
) -> dict[Node, Sensitivity]:
    """Return the sensitivities of the nodes in `axes`, for the error at the tensors in `variances`.

    The same gradients complete `token_statistics`, whose nodes must be in `axes` too.
    """
    ranks, device = resources.ranks, resources.budget.device
    sums = {x: torch.zeros(2, 1 if axis is None else get_shape(x)[axis], device=device) for x, axis in axes.items()}
    probes: list[tuple[Tensor, Tensor]] = []

    def attach_probe(node: Node, batch_size: int, mask: Tensor | None, x: Tensor) -> Tensor:
        if node in axes:
            x = x if x.requires_grad else x.detach().requires_grad_()
            x = _GradientAccumulator.apply(x, axes[node], sums[node], get_kind(node) is not Kind.WEIGHTED)
        if node in token_statistics:
            x = _TokenAccumulator.apply(x, token_statistics[node])
        if node in variances and x.requires_grad:
            axis, variance = variances[node].get_channel_variances(x)
            variance = variance.view(-1, *[1] * (-1 - axis)) if axis else variance[0]
            probe = torch.randn(x.shape).sign().to(x.device)  # drawn on the CPU, so that devices agree
            probe *= (variance * x.numel() / batch_size * len(variances)).rsqrt().clamp_max(1e15).to(x)
            if variances[node].hint.is_shift_invariant and axis == variances[node].hint.axis:
                probe -= probe.mean(axis, keepdim=True)
            probes.append((replace_padding(x, mask), probe))
        return x

    sample_count, probed = 0, {*axes, *variances}
    evaluate = fuse_attention(network.evaluate_node, find_attention_chains(network.nodes), probed)
    for batch in batches:
        batch_size = len(batch[0]) if batch[0].ndim else 1
        sample_count += batch_size
        mask = find_input_mask(network, partial(list, batch))
        with torch.enable_grad():
            network.run(batch, {node: partial(attach_probe, node, batch_size, mask) for node in probed}, evaluate)
            _backpropagate(probes)
        probes.clear()
    sample_count = max(1, int(ranks.sum_scalar(sample_count)))
    for statistics in token_statistics.values():
        statistics.finalize(ranks, sample_count)
    sensitivities = {}
    for node, total in sums.items():
        total = ranks.all_reduce_sum(total.nan_to_num(0, 0, 0)).cpu().double() / sample_count
        if not total[0].any():  # no gradient reaches it, so all channels count equally
            total = total + _NO_GRADIENT_ERROR / total.shape[1] / max(get_metadata(node).abs_max, 1e-6) ** 2
        sensitivities[node] = Sensitivity(*(total + EPSILON * total[0].mean()))
    return sensitivities


def _backpropagate(probes: Sequence[tuple[Tensor, Tensor]]) -> None:
    try:
        if probes:
            torch.autograd.backward([x for x, _ in probes], [gradient for _, gradient in probes])
    except RuntimeError as error:  # the nodes before an op without a derivative keep sums of zero
        if not any(word in str(error) for word in ("derivative", "autograd", "backward")):
            raise
