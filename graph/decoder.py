"""The calling convention of a decoder graph, which computes a prompt and each later step with one set of weights.

The graph takes the keys and values of all earlier tokens, none for a prompt, and returns them extended. Its inputs and
outputs have optimum's names. `DecoderInterface` converts between those and the calls of a transformers model.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.errors import DataError
from quantizer.graph.pytree import Template, is_cache, unflatten
from quantizer.util.extras import import_extra
from quantizer.util.records import declare_saved_keys

TOKENS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
ENCODER_STATES, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
PAST, PRESENT, LOGITS = "past_key_values", "present", "logits"
ENCODER_OUTPUTS = "encoder_outputs"
_RESULT_FLAGS = ("use_cache", "return_dict", "logits_to_keep", "cache_position")  # which the graph does not depend on
_DYNAMIC_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def find_cache(values: Iterable[Any]) -> Any:
    return next(filter(is_cache, values), None)


def is_unset_flag(name: str, value: Any) -> bool:
    """Return whether passing `value` as the argument `name` of a transformers model equals omitting it."""
    return value is None or (value is False and name.startswith("output_"))


def is_cross_attention(cache_name: str) -> bool:
    return ".encoder." in cache_name


def get_cache_layers(cache: Any, cross_attention: bool = False) -> list[Any]:
    """Return the self-attention or the cross-attention layers of a cache."""
    return getattr(cache, "cross_attention_cache" if cross_attention else "self_attention_cache", cache).layers


def is_dynamic_cache(cache: Any) -> bool:
    """Return whether each layer of `cache` holds plain keys and values, which grow with each token."""
    parts = [x for x in vars(cache).values() if is_cache(x)] or [cache]
    return all(type(x).__name__ in _DYNAMIC_LAYERS for part in parts for x in getattr(part, "layers", [part]))


def read_cache_tensor(cache: Any, cache_name: str) -> Tensor | None:
    """Return the tensor that the graph calls `cache_name`, such as "0.key", or None if `cache` lacks it."""
    layers, index = get_cache_layers(cache, is_cross_attention(cache_name)), int(cache_name.partition(".")[0])
    tensor = getattr(layers[index], f"{cache_name.rpartition('.')[2]}s") if index < len(layers) else None
    return tensor if tensor is not None and tensor.numel() else None


@declare_saved_keys(
    "input_names cache_shapes windows cache_argument result returns_cache positions_skip_padding passed_names"
)
@dataclass(frozen=True)
class DecoderInterface:
    input_names: list[str]  # of the graph's inputs before the cache
    # The head count and the head size of each cache tensor, by a name such as "0.key" or "0.encoder.key".
    cache_shapes: dict[str, list[int]]
    # Each layer's sliding window. The graph's cache keeps all tokens, and its attention mask applies the window.
    windows: list[int | None]
    cache_argument: str  # the parameter of `forward`
    result: Template  # of the model. Its tensors are the logits, then the encoder's states
    returns_cache: bool  # the default of `use_cache`
    positions_skip_padding: bool = False  # whether the default position ids count only the unmasked tokens
    passed_names: list[str] = field(default_factory=list)  # those of `input_names` that calibration passed

    @property
    def has_encoder(self) -> bool:
        return ENCODER_STATES in self.input_names

    def get_argument_name(self, input_name: str) -> str:
        """Return the parameter of the model's `forward` for one of the graph's `input_names`."""
        if not self.has_encoder:
            return input_name
        return {ENCODER_STATES: ENCODER_OUTPUTS, ENCODER_MASK: MASK}.get(input_name, f"decoder_{input_name}")

    def to_graph_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the model's named `arguments`, and fill in those that are omitted. Raise a DataError for others."""
        self._check_arguments(arguments)
        cache, tokens = find_cache(arguments.values()), arguments[self.get_argument_name(TOKENS)]
        past_length = 0 if cache is None else int(cache.get_seq_length())
        mask_shape = (len(tokens), past_length + tokens.shape[1])
        defaults = {MASK: torch.ones(mask_shape, dtype=torch.int64, device=tokens.device)}
        values = {TOKENS: tokens, MASK: self._read_integers(arguments, MASK, defaults[MASK])}
        counts = (values if self.positions_skip_padding else defaults)[MASK].cumsum(1)
        defaults[POSITIONS] = (counts[:, past_length:] - 1).clamp(min=0)
        values[POSITIONS] = self._read_integers(arguments, POSITIONS, defaults[POSITIONS])
        for name in defaults.keys() - self.input_names:
            if not torch.equal(values[name], defaults[name]):
                raise DataError(f"The model was calibrated without {self.get_argument_name(name)}. Calibrate with it.")
        if self.has_encoder:
            values[ENCODER_STATES] = states = arguments[ENCODER_OUTPUTS][0]
            if (mask := arguments.get(MASK)) is not None and ENCODER_MASK not in self.input_names:
                raise DataError(f"The model was calibrated without {MASK}. Calibrate with it.")
            values[ENCODER_MASK] = (states.new_ones(states.shape[:2]) if mask is None else mask).long()
        past = {name: self._read_past(cache, name, tokens, past_length) for name in self.cache_shapes}
        return {**{name: values[name] for name in self.input_names}, PAST: past}

    def _check_arguments(self, arguments: Mapping[str, Any]) -> None:
        known = {*map(self.get_argument_name, (TOKENS, MASK, POSITIONS, *self.input_names)), MASK, *_RESULT_FLAGS}
        for name, value in arguments.items():
            if is_cache(value):
                if not is_dynamic_cache(value) or hasattr(value, "cross_attention_cache") != self.has_encoder:
                    raise DataError(f"The decoder graph takes the default cache of generate, not {value!r:.80}.")
            elif name not in known and not is_unset_flag(name, value):
                raise DataError(
                    f"The model was calibrated without {name}. The set of arguments and the values of non-tensor "
                    "arguments are fixed when a model is quantized. Calibrate with the arguments that will be used."
                )
        tokens = arguments.get(name := self.get_argument_name(TOKENS))
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point() or not tokens.shape[1]:
            raise DataError(f"{name} must be an integer tensor of shape [batch, tokens], with at least one token.")
        if self.has_encoder and arguments.get(ENCODER_OUTPUTS) is None:
            raise DataError(f"The decoder graph needs {ENCODER_OUTPUTS}.")
        if isinstance(kept := arguments.get("logits_to_keep"), Tensor) and kept.ndim != 1:
            raise DataError("logits_to_keep must be an integer or a tensor of one dimension.")

    def _read_integers(self, arguments: Mapping[str, Any], input_name: str, default: Tensor) -> Tensor:
        if (value := arguments.get(name := self.get_argument_name(input_name))) is None:
            return default
        if not isinstance(value, Tensor) or value.shape not in (default.shape, (1, default.shape[1])):
            actual = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise DataError(f"{name} must be a tensor of shape {list(default.shape)}, not {actual}.")
        return value.long().expand_as(default)

    def _read_past(self, cache: Any, name: str, tokens: Tensor, past_length: int) -> Tensor:
        head_count, head_size = self.cache_shapes[name]
        if cache is None or (tensor := read_cache_tensor(cache, name)) is None:
            return torch.zeros(len(tokens), head_count, 0, head_size, device=tokens.device)
        evicted_count = 0 if is_cross_attention(name) else past_length - tensor.shape[2]  # by a sliding window
        return nn.functional.pad(tensor, (0, 0, evicted_count, 0)) if evicted_count else tensor

    def to_model_arguments(self, graph_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the named arguments with which the float model computes the same logits as the graph."""
        arguments = {self.get_argument_name(name): graph_arguments[name] for name in self.input_names}
        if self.has_encoder:
            outputs = import_extra("transformers.modeling_outputs", "huggingface")
            arguments[ENCODER_OUTPUTS] = outputs.BaseModelOutput(last_hidden_state=arguments[ENCODER_OUTPUTS])
        if any(tensor.shape[2] for tensor in graph_arguments[PAST].values()):
            arguments[self.cache_argument] = self._create_cache(graph_arguments[PAST], [None] * len(self.windows))
        return arguments | {"use_cache": True}

    def to_model_result(self, arguments: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
        """Extend the cache in the model's named `arguments` by the graph's `outputs`, and return the model's result."""
        cache, use_cache = find_cache(arguments.values()), arguments.get("use_cache", self.returns_cache)
        if cache is not None:
            self._extend_cache(cache, outputs[PRESENT])
        elif use_cache:
            cache = self._create_cache(outputs[PRESENT], self.windows)
        kept = arguments.get("logits_to_keep")
        tensors = [outputs[LOGITS][:, kept if isinstance(kept, Tensor) else slice(-(kept or 0), None)]]
        tensors += [arguments[ENCODER_OUTPUTS][0]] if self.has_encoder else []
        result = unflatten(self.result, tensors, {self.cache_argument: cache if use_cache else None})
        return result.to_tuple() if arguments.get("return_dict") is False else result

    def _pair_tensors(self, tensors: Mapping[str, Tensor], cross_attention: bool) -> list[tuple[Tensor, Tensor]]:
        """Return the keys and the values of each layer."""
        selected = [tensors[name] for name in self.cache_shapes if is_cross_attention(name) == cross_attention]
        return list(zip(selected[::2], selected[1::2], strict=True))

    def _create_cache(self, tensors: Mapping[str, Tensor], windows: Sequence[int | None]) -> Any:
        caches = import_extra("transformers.cache_utils", "huggingface")
        cache = caches.DynamicCache()
        cache.layers += [caches.DynamicSlidingWindowLayer(x) if x else caches.DynamicLayer() for x in windows]
        cache = caches.EncoderDecoderCache(cache, caches.DynamicCache()) if self.has_encoder else cache
        self._extend_cache(cache, tensors)
        return cache

    def _extend_cache(self, cache: Any, present: Mapping[str, Tensor]) -> None:
        past_length = int(cache.get_seq_length())
        for index, pair in enumerate(self._pair_tensors(present, False)):
            getattr(cache, "self_attention_cache", cache).update(*(x[:, :, past_length:] for x in pair), index)
        for index, (keys, values) in enumerate(self._pair_tensors(present, True)):
            if keys.shape[2]:  # only the step that computes them returns them
                cache.cross_attention_cache.update(keys, values, index)
                cache.is_updated[index] = True

    def resize_inputs(
        self, example: Sequence[Sequence[int]], batch_size: int, token_count: int, past_length: int
    ) -> list[list[int]]:
        """Return the input shapes of a step. The encoder's states keep the length that they have in `example`."""
        shapes = {name: list(shape[1:]) for name, shape in zip(self.input_names, example, strict=False)}
        shapes |= {TOKENS: [token_count], POSITIONS: [token_count], MASK: [past_length + token_count]}
        cross_length = shapes[ENCODER_STATES][0] if self.has_encoder and past_length else 0
        return [[batch_size, *shapes[name]] for name in self.input_names] + [
            [batch_size, head_count, cross_length if is_cross_attention(name) else past_length, head_size]
            for name, (head_count, head_size) in self.cache_shapes.items()
        ]
