"""Recognizes the generating models of the transformers library, and completes their calls."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.capture.programs import get_forward_parameters
from quantizer.graph.decoder import ENCODER_OUTPUTS, MASK, TOKENS, find_cache, is_unset_flag
from quantizer.graph.signature import Call, Parameters

_ENCODER_EMBEDDINGS = "inputs_embeds"


def can_generate(model: nn.Module) -> bool:
    return hasattr(model, "config") and hasattr(type(model), "can_generate") and bool(type(model).can_generate())  # type: ignore[attr-defined]


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False)) and hasattr(model, "get_encoder")


def takes_text(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", None) == TOKENS


def name_arguments(module: nn.Module, call: Call) -> dict[str, Any]:
    return Parameters.from_parameters(get_forward_parameters(module)).name_arguments(call)


def uses_cache(model: nn.Module, call: Call) -> bool:
    """Return whether a generating `model` reads or returns a key-value cache in `call`."""
    arguments = name_arguments(model, call)
    use_cache = arguments.get("use_cache", getattr(model.config, "use_cache", True))
    return bool(use_cache) or find_cache(arguments.values()) is not None


def ignores_mask(module: nn.Module, arguments: Mapping[str, Any]) -> bool:
    """Return whether `module` never reads its attention mask, as Whisper does not: it runs with a non-tensor one."""
    try:
        module(**{**arguments, MASK: object()})
    except Exception:  # whatever the first use of the mask raises
        return False
    return True


def add_encoder_outputs(model: nn.Module, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the named `arguments` of `model`, with its encoder's inputs replaced by the encoder's outputs."""
    if not is_encoder_decoder(model) or arguments.get(ENCODER_OUTPUTS) is not None:
        return dict(arguments)
    consumed = (model.main_input_name, _ENCODER_EMBEDDINGS)
    inputs = {name: value for name, value in arguments.items() if name in (*consumed, MASK)}
    outputs = model.get_encoder()(**inputs)  # type: ignore[operator]
    return {name: value for name, value in arguments.items() if name not in consumed} | {ENCODER_OUTPUTS: outputs}


def normalize_encoder_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return an encoder's named `arguments` in the one form that `forward` and `generate` both reduce to."""
    named = {name: x for name, x in arguments.items() if not is_unset_flag(name, x)}
    if named.get("return_dict") is True:
        del named["return_dict"]
    if isinstance(tokens := named.get(TOKENS), Tensor) and MASK not in named:  # generate omits it without padding
        named[MASK] = torch.ones_like(tokens, dtype=torch.int64)
    return named
