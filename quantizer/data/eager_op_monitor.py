"""Monitor what the eager code around a model's partitions computes during calibration."""

from typing import Any

import torch
from torch import Tensor, nn

from quantizer.data.constant_inputs import DataFlow
from quantizer.graph.capture.module_state import collect_tensors
from quantizer.graph.capture.torch_compat import tree_leaves
from quantizer.graph.mac_counter import MacCounter
from quantizer.graph.ops import OPS, Trait


class EagerOpMonitor(MacCounter):
    """Counts the MACs of eager code, and records which tensors it reads and whether it makes discrete choices."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.tensor_names: set[str] = set()
        self.has_selection = False  # as a threshold, a top-k or NMS does
        self._tensors = collect_tensors(model)  # kept alive, so that their addresses are not reused
        self._names: dict[int, str] = {}
        for name, tensor in self._tensors.items():
            for address in _get_addresses(tensor):
                self._names.setdefault(address, name)
        self._is_active = False
        self.data_flow = DataFlow()

    def set_active(self, is_active: bool) -> None:
        if is_active and not self._is_active:
            self.__enter__()
        elif self._is_active and not is_active:
            self.__exit__(None, None, None)
        self._is_active = is_active

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        inputs, outputs = ([x for x in tree_leaves(xs) if isinstance(x, Tensor)] for xs in ((args, kwargs), result))
        self.tensor_names.update(self._names[key] for x in inputs for key in _get_addresses(x) if key in self._names)
        self.data_flow.propagate(name := func.__name__.partition(".")[0], inputs, outputs)
        if any(tensor.is_floating_point() and tensor.numel() > 1 for tensor in inputs):
            op = OPS.get(name)
            returns_indices = any(x.ndim and not (x.is_floating_point() or x.is_complex()) for x in outputs)
            self.has_selection |= returns_indices or (op is not None and Trait.DISCONTINUOUS in op.traits)
        return result


def _get_addresses(tensor: Tensor) -> list[int]:
    """Return the address of the object, and that of its memory, which `.data` shares."""
    has_memory = tensor.layout is torch.strided and tensor.numel() and type(tensor) in (Tensor, nn.Parameter)
    return [id(tensor), tensor.data_ptr()] if has_memory else [id(tensor)]
