"""Lets the private copy of a large model share the user's weights, with copy-on-write."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.graph.capture.torch_compat import DispatchMode, get_schema, get_storage_key, tree_leaves

_MIN_TOTAL_BYTES = 2**27  # smaller models are copied, which is faster than intercepting their operations
_MIN_WEIGHT_BYTES = 2**16


def find_shareable_weights(model: Any, device: torch.device) -> list[nn.Parameter]:
    """Return the parameters that a copy of `model` on `device` should share."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    on_device = torch.empty(0, device=device).device  # with its index
    plain = [x for x in parameters if type(x) is nn.Parameter and _has_storage(x) and not x.is_inference()]
    weights = [x for x in plain if x.device == on_device and x.nbytes >= _MIN_WEIGHT_BYTES]
    return weights if sum(weight.nbytes for weight in weights) >= _MIN_TOTAL_BYTES else []


class SharedWeights(DispatchMode):
    """While the mode is active, an operation that would write to a shared weight first moves it to private memory."""

    supports_higher_order_operators = True

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        super().__init__()
        # By the id of the original, for `copy_model`. Unlike `detach`, `data` has its own version counter.
        self.substitutes = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in weights}
        self._private_storages: dict[object, Any] = dict.fromkeys(map(get_storage_key, self.substitutes.values()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, get_schema(func)
        if schema is not None and schema.is_mutable:
            values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
            written = [values.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write]
            self._move_to_private_memory(x for x in tree_leaves(written) if isinstance(x, Tensor))
        return func(*args, **kwargs)

    def _move_to_private_memory(self, tensors: Iterable[Tensor]) -> None:
        """Move each of `tensors` that is a view of a shared weight to private memory, together with that weight."""
        for tensor in tensors:
            if _has_storage(tensor) and (key := get_storage_key(tensor)) in self._private_storages:
                if self._private_storages[key] is None:
                    self._private_storages[key] = tensor.untyped_storage().clone()
                for view in (tensor, *(x for x in self.substitutes.values() if get_storage_key(x) == key)):
                    view.set_(self._private_storages[key], view.storage_offset(), view.shape, view.stride())


def unshare_tensors(tensors: Iterable[Tensor], model: Any) -> None:
    """Give private memory to those of `tensors` that share it with a parameter of `model`."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    keys = {get_storage_key(weight) for weight in parameters if _has_storage(weight)}
    for tensor in tensors:
        if _has_storage(tensor) and get_storage_key(tensor) in keys:
            tensor.data = tensor.data.clone()


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
