"""Convert a user's loader into calls of a quantized model."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.data import loader
from quantizer.data.sequences import TRIAL_LENGTH, generate_greedily, lacks_decoder_inputs
from quantizer.errors import DataError, QuantizationError, summarize_error
from quantizer.export.files import Parts
from quantizer.graph.pytree import flatten
from quantizer.graph.signature import Call, Signature
from quantizer.options import Options
from quantizer.partition.host_model import assemble_model, copy_with_parts
from quantizer.partition.kv_cache import DECODER_PART, get_module_path

InputsFunction = Callable[[Any], Any]  # the user's `inputs`, which selects the model's arguments from a batch


def compute_flat_outputs(model: nn.Module, call: Call) -> list[Tensor]:
    return flatten(call_model(model, call), allow_objects=True)[0]


def call_model(model: Callable[..., Any], call: Call) -> Any:
    """Return the result of `model` for a copy of `call`, which the model may modify."""
    call = call.copy()
    try:
        return model(*call.args, **call.kwargs)
    except QuantizationError:
        raise
    except Exception as error:
        raise DataError(f"The model fails on this batch: {summarize_error(error)}") from error


def read_calls(
    host_model: nn.Module | None, parts: Parts, data: Any, inputs: InputsFunction | None, float_model: nn.Module | None
) -> Iterator[tuple[str, Call]]:
    """Yield each call that `data` makes of the quantized model, with the path of its module."""
    model = assemble_model(host_model, parts)
    device = next(model.parameters(), torch.zeros(0)).device

    paths = {"", *map(get_module_path, parts)}

    def try_call(call: Call) -> None:
        if DECODER_PART in parts and lacks_decoder_inputs(model, call):
            call_model(lambda *args, **kwargs: generate_greedily(model, Call(args, kwargs), TRIAL_LENGTH), call)
            return
        compute_flat_outputs(assemble_model(host_model, parts), call)  # with a new state
        if float_model is not None and not signature:  # a part takes any float dtype, and the float model may not
            compute_flat_outputs(copy_with_parts(float_model, {}), call)

    if loader.is_function(data):
        yield from _record_calls(model, paths, data)
        return
    signature = model.signature if isinstance(model, QuantizedNetwork) else None
    declaring_module, adapter = _declare_arguments(signature) if signature else model, None
    for batch in loader.iterate_batches(data, Options.max_samples):
        adapter = adapter or loader.find_adapter(declaring_module, batch, inputs, device, try_call)
        call = adapter(batch)
        if DECODER_PART in parts and lacks_decoder_inputs(model, call):
            yield from _record_calls(model, paths, partial(generate_greedily, call=call))
            continue
        if signature is None:
            yield "", call
            continue
        for graph_call in signature.split_call(call):  # with the dtypes that the model was captured with
            tensors = zip(signature.bind_inputs(graph_call), signature.input_dtypes, strict=True)
            yield "", signature.to_call([x.to(getattr(torch, dtype)) for x, dtype in tensors])


def _record_calls(model: nn.Module, paths: Collection[str], function: Callable[[Any], Any]) -> list[tuple[str, Call]]:
    """Return the outermost calls that `function` makes of the modules at `paths`."""
    calls: list[tuple[str, Call]] = []
    stack: list[str] = []

    def enter_module(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not stack:
            calls.append((path, Call(args, kwargs).copy()))
        stack.append(path)

    def exit_module(*_: Any) -> None:
        stack.pop()

    with contextlib.ExitStack() as hooks:
        for path in paths:
            module = model.get_submodule(path)
            hooks.enter_context(module.register_forward_pre_hook(partial(enter_module, path), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(exit_module, always_call=True))
        function(model)
    return calls


def _declare_arguments(signature: Signature) -> nn.Module:
    """Return a module whose `forward` declares the captured arguments, for the loader to match batches with."""
    names = [name if name.isidentifier() else f"input{i}" for i, (name, _) in enumerate(signature.inputs["dict"])]

    def forward() -> None: ...

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    if signature.decoder:  # only the tokens are required, and the cache has another form
        optional = signature.decoder.input_names[1:]
        parameters[1:] = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in optional]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module = nn.Module()
    module.forward = forward
    return module
