"""Dispatches the calls of a module that takes a key-value cache to its graphs.

A model that generates has a decoder graph (graph/decoder.py). That is the part "" of a decoder-only model, and the part
`#decoder`, beside the encoder's, of an encoder-decoder model.

Any other module with a cache has two graphs, named by its path with `#first` for an empty cache, and with `#next` for
the steps after that. Each takes a fixed set of tensors, and `generate` omits the attention mask for prompts without
padding. That mask is filled in, so that the same graphs serve prompts with and without padding.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.errors import DataError
from quantizer.graph.capture.generation import (
    add_encoder_outputs,
    is_encoder_decoder,
    name_arguments,
    normalize_encoder_arguments,
)
from quantizer.graph.capture.programs import get_forward_parameters
from quantizer.graph.decoder import ENCODER_OUTPUTS, MASK, PAST
from quantizer.graph.pytree import get_tensor_paths, is_cache, unflatten
from quantizer.graph.signature import Call
from quantizer.partition.executed_network import Subgraph

PREFILL_SUFFIX, DECODE_SUFFIX, DECODER_PART = "#first", "#next", "#decoder"


def get_cache_suffix(call: Call) -> str:
    """Return the suffix that, after a module's path, names the part that takes `call`."""
    caches = [value for value in (*call.args, *call.kwargs.values()) if is_cache(value)]
    if not caches:
        return ""
    tensors = Call(tuple(caches), {}).get_tensors()
    is_filled = any(x.ndim and x.numel() for x in tensors)  # a sliding-window cache holds its size as a 0-d tensor
    return DECODE_SUFFIX if is_filled else PREFILL_SUFFIX


def get_module_path(part: str) -> str:
    return part.removesuffix(PREFILL_SUFFIX).removesuffix(DECODE_SUFFIX).removesuffix(DECODER_PART)


def find_encoder_path(model: nn.Module) -> str | None:
    """Return the path of the encoder, if `model` is an encoder-decoder model of the transformers library."""
    if not is_encoder_decoder(model):
        return None
    encoder = model.get_encoder()  # type: ignore[operator]
    return next((path for path, module in model.named_modules() if path and module is encoder), None)


def _has_decoder_mask(module: nn.Module) -> bool:
    """Return whether `module` is a decoder-only model, whose mask covers the cache and the new tokens."""
    is_decoder_only = getattr(getattr(module, "config", None), "is_encoder_decoder", None) is False
    return is_decoder_only and {MASK, "input_ids"} <= {x.name for x in get_forward_parameters(module)}


def _fill_attention_mask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Add a mask of ones, as a forward pre-hook, if `kwargs` have a cache and tokens. `generate` passes no `args`."""
    cache = next(filter(is_cache, kwargs.values()), None)
    tokens = next((x for x in map(kwargs.get, ("input_ids", "inputs_embeds")) if isinstance(x, Tensor)), None)
    if args or cache is None or tokens is None or kwargs.get(MASK) is not None:
        return args, kwargs
    length = int(cache.get_seq_length()) + tokens.shape[1]
    return args, kwargs | {MASK: torch.ones(len(tokens), length, dtype=torch.int64, device=tokens.device)}


def run_with_attention_masks(function: Callable[[nn.Module], Any], model: nn.Module) -> Any:
    """Call a calibration function, and fill in the mask of each call of `model` before that is recorded."""
    if not _has_decoder_mask(model):
        return function(model)
    with model.register_forward_pre_hook(_fill_attention_mask, with_kwargs=True, prepend=True):
        return function(model)


class EncoderDispatcher:
    """Replaces the `forward` of an encoder, which the model's `forward` and `generate` call with different flags."""

    def __init__(self, graph: Subgraph) -> None:
        self._graph = graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self._graph.signature
        arguments = signature.parameters.name_arguments(Call(args, kwargs))
        normalized, captured = normalize_encoder_arguments(arguments), dict(signature.inputs["dict"])
        # An earlier release captured the flags as they were passed, and a mask only if one was.
        arguments = {name: x for name, x in (arguments | normalized).items() if name in captured} | {
            name: x for name, x in normalized.items() if name in arguments
        }
        return self._graph.forward(**arguments)


class DecoderDispatcher:
    """Replaces the `forward` of an encoder-decoder model, and runs its encoder unless the call has its outputs."""

    def __init__(self, model: nn.Module, graph: Subgraph) -> None:
        self._model, self._graph = model, graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._graph.forward(**add_encoder_outputs(self._model, name_arguments(self._model, Call(args, kwargs))))


class CacheDispatcher:
    """Replaces a module's `forward`, and dispatches each call to the graph for the state of its cache."""

    def __init__(self, module: nn.Module, graphs: Mapping[str, Subgraph], encoder: Subgraph | None = None) -> None:
        """`graphs` are by suffix. With the module's `encoder`, a call without a cache runs as a first step."""
        self._module, self._graphs, self._encoder = module, graphs, encoder

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        if graph := self._graphs.get(suffix := get_cache_suffix(call)):
            captured = dict(graph.signature.inputs["dict"])
            if MASK in captured and _has_decoder_mask(self._module):
                args, kwargs = _fill_attention_mask(self._module, args, kwargs)
            return graph.forward(*args, **_adapt_keywords(kwargs, captured))
        if not suffix and self._encoder and PREFILL_SUFFIX in self._graphs:
            return _encode_and_decode(self._encoder, self._graphs[PREFILL_SUFFIX], call)
        return type(self._module).forward(self._module, *args, **kwargs)  # whose float weights will warn


def _adapt_keywords(kwargs: Mapping[str, Any], captured: Collection[str]) -> dict[str, Any]:
    """Return `kwargs` as the release of transformers passed them with which a graph was `captured`."""
    adapted = dict(kwargs)
    if "cache" in adapted and PAST in captured:
        adapted[PAST] = adapted.pop("cache")
    if MASK in captured and adapted.get(MASK) is None and ENCODER_OUTPUTS in adapted:
        states = adapted[ENCODER_OUTPUTS][0]
        adapted[MASK] = states.new_ones(states.shape[:2], dtype=torch.int64)
    return adapted


Dispatcher = CacheDispatcher | EncoderDispatcher | DecoderDispatcher


def create_dispatcher(host: nn.Module, path: str, parts: Mapping[str, Subgraph]) -> Subgraph | Dispatcher:
    """Return the object whose `forward` replaces that of the module at `path`."""
    module, encoder_path = host.get_submodule(path), find_encoder_path(host)
    graphs = {name.removeprefix(path): graph for name, graph in parts.items() if get_module_path(name) == path}
    if DECODER_PART in graphs:
        return DecoderDispatcher(module, graphs[DECODER_PART])
    if list(graphs) == [""]:
        return EncoderDispatcher(graphs[""]) if path == encoder_path else graphs[""]
    return CacheDispatcher(module, graphs, None if path or not encoder_path else parts.get(encoder_path))


def _encode_and_decode(encoder: Subgraph, decoder: Subgraph, call: Call) -> Any:
    arguments = decoder.signature.parameters.name_arguments(call)
    arguments.pop("use_cache", None)  # a first step returns its cache in either case
    known = {*_list_arguments(encoder), *_list_arguments(decoder), *encoder.signature.parameters.ignored}
    if unknown := arguments.keys() - known:
        raise DataError(f"The model was calibrated by generating, which does not pass {min(unknown)}. Omit it.")
    if "encoder_outputs" not in arguments:
        arguments["encoder_outputs"] = _call_as_calibrated(encoder, normalize_encoder_arguments(arguments) | arguments)
    return _call_as_calibrated(decoder, arguments)


def _list_arguments(network: Subgraph) -> list[str]:
    return [*dict(network.signature.inputs["dict"]), *(network.signature.default_flags or ())]


def _call_as_calibrated(network: Subgraph, arguments: Mapping[str, Any]) -> Any:
    """Call `network` with those `arguments` that it takes. Omitted flags and the empty cache are as captured."""
    omitted = {name: template for name, template in network.signature.inputs["dict"] if name not in arguments}
    if missing := [name for name, template in omitted.items() if get_tensor_paths(template)]:
        raise DataError(f"The model was calibrated by generating, and needs {missing[0]} as generate passed it.")
    values = {name: unflatten(template, []) for name, template in omitted.items()}
    values |= {name: arguments[name] for name in _list_arguments(network) if name in arguments}
    call = network.signature.parameters.to_call(values)
    return network.forward(*call.args, **call.kwargs)
