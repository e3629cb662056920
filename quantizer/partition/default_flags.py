"""Find the flag values that mean the same as omitting the flag, although `forward` does not declare them.

A flag that defaults to None, or that `**kwargs` takes, gets its effective default inside the model. A value counts as
that default if the float module runs the same operations with it, and returns the same result.
"""

import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.batching import resize_batch
from quantizer.graph.capture.programs import get_forward_parameters
from quantizer.graph.capture.torch_compat import DispatchMode, get_schema, tree_leaves, unwrap_compiled
from quantizer.graph.capture.tracing import silence_tracing
from quantizer.graph.examples import generate_inputs
from quantizer.graph.network import Network
from quantizer.graph.postprocessing import has_postprocessing
from quantizer.graph.pytree import encode_constant, flatten, map_leaves, unflatten
from quantizer.graph.signature import Signature
from quantizer.partition.host_model import create_host_model
from quantizer.partition.kv_cache import get_module_path
from quantizer.resources.isolation import isolate_torch_state
from quantizer.util.digests import compute_digest

_CONFIG_FLAG = re.compile(r"(output|return)_\w+|use_cache")  # config fields that transformers takes through **kwargs
_INPUT_SEEDS = (0, 2)  # with the second, integer inputs such as masks and lengths take their maximum
_MIN_STUB_NUMEL = 2**14
_Stubs = dict[str, Any]  # by an operation's description, a function for each of its results that returns zeros


def record_default_flags(model: Any, parts: Mapping[str, Network], examples: Iterable[list[Tensor]] = ()) -> None:
    """Set `default_flags` in each signature that lacks them, by calling a copy of the float `model`.

    `examples` are flat inputs of a single graph, which are tried before synthetic ones.
    """
    if not isinstance(model := unwrap_compiled(model), nn.Module):
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    get_private_model = cache(partial(create_host_model, model))
    for name, network in parts.items():
        path = get_module_path(name)
        if network.signature.default_flags is not None or path not in modules:
            continue
        candidates, flags = _list_candidates(modules[path]), {}
        if candidates and (private_model := get_private_model()) is not None:
            with isolate_torch_state(seed=0), silence_tracing():
                flags = _find_default_flags(private_model.get_submodule(path), network, candidates, examples)
        network.signature = replace(network.signature, default_flags=flags)


def _list_candidates(module: nn.Module) -> dict[str, list[Any]]:
    """Return the values that may be each flag's effective default, the likeliest first."""
    configs = list({id(x.config): x.config for x in module.modules() if "config" in vars(x)}.values())
    parameters = get_forward_parameters(module)
    candidates: dict[str, list[Any]] = {x.name: [] for x in parameters if x.default is None}
    if any(x.kind is x.VAR_KEYWORD for x in parameters):
        declared = {x.name for x in parameters}
        names = {name for config in configs for name in dir(config) if _CONFIG_FLAG.fullmatch(name)}
        candidates |= {name: [] for name in sorted(names - declared)}
    for name, values in candidates.items():
        settings = (getattr(owner, name, None) for owner in (module, *configs))
        values += dict.fromkeys(x for x in settings if type(x) in (bool, int, float, str) and encode_constant(x) == x)
    for parameter in parameters:
        may_be_boolean = parameter.annotation is inspect.Parameter.empty or "bool" in str(parameter.annotation)
        if parameter.default is None and may_be_boolean:
            candidates[parameter.name] += [x for x in (False, True) if x not in candidates[parameter.name]]
    return {name: values for name, values in candidates.items() if values}


def _find_default_flags(
    module: nn.Module, network: Network, candidates: Mapping[str, list[Any]], examples: Iterable[list[Tensor]]
) -> dict[str, list[Any]]:
    signature = network.signature
    if not has_postprocessing(network) and (defaults := _search_with_stubs(module, network, candidates)) is not None:
        return defaults
    synthetic = (generate_inputs(network, signature.example_shapes, seed) for seed in _INPUT_SEEDS)
    for tensors in itertools.chain(examples, synthetic):
        run = partial(_record_run, module, network, tensors, None)
        if run({}) is not None:  # the first call also fills the module's caches
            return _select_defaults(run, signature, candidates)[0]
    return {}


def _search_with_stubs(
    module: nn.Module, network: Network, candidates: Mapping[str, list[Any]]
) -> dict[str, list[Any]] | None:
    """Search without computing large tensors. Return the result if real calls on one sample confirm it."""
    signature, stubs = network.signature, _Stubs()
    single = resize_batch(signature.example_shapes, network.get_batch_axes(), 1)
    real_shapes = single if network.batch_axes and signature.accepts_shapes(single) else signature.example_shapes
    for seed in _INPUT_SEEDS:
        run_real = partial(_record_run, module, network, generate_inputs(network, real_shapes, seed), None)
        if (expected := run_real({})) is not None:
            break
    run = partial(_record_run, module, network, generate_inputs(network, signature.example_shapes, seed), stubs)
    if expected is None or run({}) is None or (stubs and run({}) is None):  # the first call records the stubs
        return None
    defaults, changes = _select_defaults(run, signature, candidates)
    with_none = changes | {name: None for name, values in defaults.items() if None in values}
    for flags in [changes, with_none][: bool(changes) + (with_none != changes)] if stubs else ():
        # The first real call may have filled the module's caches.
        if (actual := run_real(flags)) != expected and actual != (expected := run_real({})):
            return None
    return defaults


def _select_defaults(
    run: Callable[[Mapping[str, Any]], Any], signature: Signature, candidates: Mapping[str, list[Any]]
) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """Return each flag's defaults, and the changes to the captured call that apply the first of each.

    One flag is tried after another. Accepted changes stay in the call, so that flags which interact are found.
    """
    captured, declared_defaults = dict(signature.inputs["dict"]), signature.parameters.defaults
    expected, changes, defaults = run({}), dict[str, Any](), dict[str, list[Any]]()
    for name, values in candidates.items():
        if isinstance(captured.get(name), dict):  # a tensor or a container
            continue
        if name in captured and run(changes | {name: inspect.Parameter.empty}) != expected:
            continue
        accepted = [captured[name]] if name in captured else []
        if accepted in ([], [None]):
            accepted += next(([x] for x in values if run(changes | {name: x}) == expected), [])
        if name not in declared_defaults and None not in accepted and run(changes | {name: None}) == expected:
            accepted.append(None)
        if accepted:
            defaults[name] = accepted
            changes[name] = inspect.Parameter.empty if name in captured else accepted[0]
    return defaults, changes


def _record_run(
    module: nn.Module, network: Network, tensors: list[Tensor], stubs: _Stubs | None, changes: Mapping[str, Any]
) -> Any:
    """Return the operations and the result of the captured call with `changes`, or None if the module raises.

    A change to `inspect.Parameter.empty` omits that argument. A call that selects no rows also gives None, since it may
    skip the code that reads a flag.
    """
    signature, device = network.signature, next(module.parameters(), torch.zeros(0)).device
    try:
        named = unflatten(signature.inputs, [x.to(device, copy=True) for x in tensors]) | dict(changes)
        named = {name: value for name, value in named.items() if value is not inspect.Parameter.empty}
        call = signature.parameters.to_call(named)
        with _OperationRecorder(stubs) as recorder:
            result = module(*call.args, **call.kwargs)
        if recorder.has_empty_result and has_postprocessing(network):
            return None
        outputs, template = flatten(result, allow_objects=True)
        return recorder.operations, template, compute_digest(outputs)
    except Exception:  # the user's code may raise anything for a value that it does not take
        return None


class _OperationRecorder(DispatchMode):
    """Lists each operation with its scalar arguments and the shapes of its tensors."""

    def __init__(self, stubs: _Stubs | None) -> None:
        """An operation in `stubs` returns zeros. Each other one that allocates a large result is added to `stubs`."""
        super().__init__()
        self._stubs = stubs
        self.operations: list[str] = []
        self.has_empty_result = False  # whether an operation has made an empty tensor from tensors that are not

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        description = f"{func}{[(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]}"
        self.operations.append(description)
        if self._stubs and description in self._stubs:
            return map_leaves(operator.call, self._stubs[description])
        result = func(*args, **(kwargs or {}))
        if self._stubs is not None and _can_stub(func, result):
            self._stubs[description] = map_leaves(_make_zeros_factory, result)
        if isinstance(result, Tensor) and not result.numel():
            self.has_empty_result |= min((x.numel() for x in leaves if isinstance(x, Tensor)), default=0) > 0
        return result


def _can_stub(func: Any, result: Any) -> bool:
    """Return whether `result` consists of new float tensors, of which one is large, and whose shapes are static."""
    outputs, schema = tree_leaves(result), get_schema(func)
    if not all(isinstance(x, Tensor) and x.is_floating_point() and x.layout is torch.strided for x in outputs):
        return False
    if schema is None or any(x.alias_info for x in schema.arguments) or torch.Tag.dynamic_output_shape in func.tags:
        return False
    return any(x.numel() >= _MIN_STUB_NUMEL for x in outputs)


def _make_zeros_factory(x: Tensor) -> Callable[[], Tensor]:
    return partial(torch.zeros_like, torch.empty_like(x, device="meta"), device=x.device)
