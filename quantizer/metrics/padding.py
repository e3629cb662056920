"""Exclude the tokens that `attention_mask` masks from the error measure.

A model's outputs at those positions are never read, and can be ten times as sensitive to rounding as the others.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantizer.graph.decoder import MASK, TOKENS
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_name
from quantizer.graph.wide_heads import count_sampled_positions, sample_positions


def find_token_mask(arguments: Mapping[str, Any]) -> Tensor | None:
    """Return which `input_ids` are not padding, or None unless `arguments` have a tokenizer's mask with padding."""
    tokens, mask, decoder_tokens = map(arguments.get, (TOKENS, MASK, f"decoder_{TOKENS}"))
    if not (isinstance(tokens, Tensor) and isinstance(mask, Tensor) and tokens.ndim == mask.ndim == 2):
        return None
    if mask.is_floating_point() or mask.dtype is torch.bool:  # these have several conventions
        return None
    if getattr(decoder_tokens, "shape", None) == tokens.shape:  # an output could belong to either sequence
        return None
    mask = mask[:, -tokens.shape[1] :] != 0  # the earlier positions are in a cache
    return None if mask.all() else mask


def find_input_mask(network: Network, load_inputs: Callable[[], Sequence[Tensor]]) -> Tensor | None:
    """Like `find_token_mask`, for a graph. Its inputs are loaded only if one of them is a mask."""
    names = [get_name(node).rpartition(".")[2] for node in network.inputs]
    return find_token_mask(dict(zip(names, load_inputs(), strict=True))) if MASK in names else None


def replace_padding(output: Tensor, mask: Tensor | None) -> Tensor:
    """Return an `output` [samples, positions, channels] in which each sample's unmasked positions repeat to fill it.

    The shape stays, so every sample keeps its weight. Any other `output` is returned as it is.
    """
    if mask is None or output.ndim != 3:
        return output
    if output.shape[1] == count_sampled_positions(max(1, output.shape[2])):
        mask = sample_positions(mask, output.shape[1])
    if output.shape[:2] != mask.shape:
        return output
    mask = mask.to(output.device)
    mask = mask | ~mask.any(1, keepdim=True)
    unmasked_first = mask.byte().argsort(dim=1, descending=True, stable=True)
    indices = unmasked_first.gather(1, torch.arange(mask.shape[1], device=mask.device) % mask.sum(1, keepdim=True))
    return output[torch.arange(len(output), device=mask.device)[:, None], indices]
