"""Turns the calibration data of a generating model into whole sequences, which its decoder computes in one pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.capture.generation import can_generate, is_encoder_decoder, name_arguments, uses_cache
from quantizer.graph.decoder import (
    ENCODER_OUTPUTS,
    POSITIONS,
    TOKENS,
    DecoderInterface,
    find_cache,
    is_cross_attention,
    read_cache_tensor,
)
from quantizer.graph.signature import Call

# The maximum length of the sequence that is generated for a sample with only the encoder's inputs, and of a trial.
GENERATED_LENGTH, TRIAL_LENGTH = 32, 6
_DECODER_TOKENS = f"decoder_{TOKENS}"
_DECODER_INPUTS = {_DECODER_TOKENS, "decoder_inputs_embeds", "labels", ENCODER_OUTPUTS}


def add_decoder_tokens(model: nn.Module, batch: Any) -> Any:
    """Return `batch` with its target text as the decoder's input, if that is all that an encoder-decoder lacks."""
    labels = batch.get("labels") if isinstance(batch, Mapping) and _DECODER_TOKENS not in batch else None
    is_text = isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()
    if labels is None or not is_text or not is_encoder_decoder(model):
        return batch
    config: Any = model.config
    tokens = nn.functional.pad(labels, (1, -1), value=config.decoder_start_token_id or 0)
    return {**batch, _DECODER_TOKENS: tokens.where(tokens >= 0, config.pad_token_id or 0)}


def lacks_decoder_inputs(model: nn.Module, call: Call) -> bool:
    """Return whether `call` has only the encoder's inputs of a model that can generate the rest."""
    if not can_generate(model) or not is_encoder_decoder(model) or not uses_cache(model, call):
        return False
    return _DECODER_INPUTS.isdisjoint(name_arguments(model, call))


def generate_greedily(model: Any, call: Call, max_length: int = GENERATED_LENGTH) -> None:
    """Make the calls of `model` that generate sequences from the encoder's inputs in `call`."""
    limits = (getattr(model.config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    settings = {"max_length": min(filter(None, (max_length, *limits))), "max_new_tokens": None, "min_new_tokens": None}
    settings |= {"min_length": 0, "num_beams": 1, "do_sample": False}
    with torch.no_grad():
        model.generate(**name_arguments(model, call), **settings, num_return_sequences=1)


class SequenceJoiner:
    """Joins the steps of a generation into the graph's inputs for the whole sequences, with an empty cache.

    Beam search reorders the rows between steps, so each row is identified by its last value in the cache.
    """

    def __init__(self, interface: DecoderInterface) -> None:
        self._names = [*interface.input_names, *interface.cache_shapes]
        self._last_name = [name for name in interface.cache_shapes if not is_cross_attention(name)][-1]
        self._cache_names = set(interface.cache_shapes)
        self._pending: dict[str, Tensor] = {}
        self._last_values: Tensor | None = None  # of each pending sequence
        self.is_continued = False  # whether the latest step has extended the pending sequences

    def add_step(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Take the graph's inputs for one step, and return those of the sequences that it does not continue."""
        step = dict(zip(self._names, tensors, strict=True))
        rows = self._match_rows(step[self._last_name])
        self.is_continued, self._last_values = rows is not None, None
        if rows is None:
            finished, emptied = self.flush(), set(filter(is_cross_attention, self._cache_names))
        else:
            finished, emptied = [], self._cache_names
            for name in step.keys() & {TOKENS, POSITIONS}:
                step[name] = torch.cat([self._pending[name][rows], step[name]], 1)
        self._pending = {name: (x[:, :, :0].float() if name in emptied else x).clone() for name, x in step.items()}
        return finished

    def _match_rows(self, past: Tensor) -> Tensor | None:
        """Return the pending sequence that each row of `past` holds, or None if it holds others."""
        if self._last_values is None or past.shape[2] != self._pending[TOKENS].shape[1]:
            return None
        is_equal = (past[:, None, :, -1] == self._last_values).flatten(2).all(2)
        if len(past) == len(self._last_values) and is_equal.diagonal().all():
            return torch.arange(len(past), device=past.device)
        return is_equal.int().argmax(1) if is_equal.any(1).all() else None

    def record_result(self, result: Any) -> None:
        """Take the float model's result for the latest step."""
        cache = find_cache(result.values() if isinstance(result, Mapping) else result or ())
        values = None if cache is None else read_cache_tensor(cache, self._last_name)
        is_whole = self._pending and not self._pending[self._last_name].shape[2]
        self._last_values = values[:, :, -1].clone() if values is not None and is_whole else None

    def flush(self) -> list[list[Tensor]]:
        """Return the inputs of the pending sequences, if there are any."""
        pending, self._pending, self._last_values = self._pending, {}, None
        return [list(pending.values())] if pending else []
