"""Find the float inputs that have the same value in every calibration sample, and what is computed from them."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_shape
from quantizer.graph.value_growth import NORMALIZATIONS, PRODUCTS
from quantizer.resources.process_group import ProcessGroup
from quantizer.util.digests import compute_digest

_UNIFORM_PREFIX = "="  # of the key of a tensor whose elements are all equal
_BARRIERS = {name.strip("_") for name in NORMALIZATIONS}
# A constant argument's position and key, or a partition's name and the index of one of its outputs.
Source = tuple[int, str] | tuple[str, int]


class ConstantArguments:
    """Tracks the float tensors among the model's arguments that have one value for all samples so far."""

    def __init__(self) -> None:
        self.keys: dict[int, str] | None = None  # by the tensor's index

    def add(self, tensors: Sequence[Tensor]) -> None:
        indices = [index for index in range(len(tensors)) if self.keys is None or index in self.keys]
        keys = {index: _identify_value(tensors[index], may_be_state=index > 0) for index in indices}
        self.keys = {i: key for i, key in keys.items() if key and (self.keys is None or self.keys[i] == key)}

    def gather_keys(self, ranks: ProcessGroup) -> set[tuple[int, str]]:
        """Return the positions and keys of the values that are constant on every rank that has data."""
        by_rank = [set(keys.items()) for keys in ranks.all_gather(self.keys) if keys is not None]
        return set.intersection(*by_rank) if by_rank else set()


def find_constant_inputs(
    network: Network, batches: Iterable[Sequence[Tensor]], ranks: ProcessGroup, allowed_keys: Collection[str] | None
) -> list[int]:
    """Return the indices of the inputs that hold one number throughout, or one state that the network also returns.

    For a submodule, `allowed_keys` are those of the model's constant arguments: no other input can change later.
    Any other input that repeats, such as a table of positions, has its full range in calibration.
    """
    output_shapes = set(map(get_shape, network.outputs))
    may_be_state = [
        get_shape(node) in output_shapes and (index > 0 or allowed_keys is not None)
        for index, node in enumerate(network.inputs)
    ]
    values: list[set[str | None]] = [set() for _ in network.inputs]  # None for a tensor that varies within itself
    sample_count = 0
    for tensors in batches:
        pending = [index for index, seen in enumerate(values) if len(seen) < 2 and None not in seen]
        if not pending:
            break
        sample_count += network.count_samples([tensor.shape for tensor in tensors])
        for index in (index for index in pending if tensors[index].numel()):
            values[index].add(_identify_value(tensors[index], may_be_state[index]))
    merged = [set().union(*seen) for seen in zip(*ranks.all_gather(values), strict=True)]
    if ranks.sum_scalar(sample_count) < 2:  # one sample cannot show that a state repeats
        merged = [{x for x in seen if x and x.startswith(_UNIFORM_PREFIX)} for seen in merged]
    keys = {index: key for index, seen in enumerate(merged) if len(seen) == 1 and (key := seen.pop())}
    return [index for index, key in keys.items() if allowed_keys is None or key in allowed_keys]


def _identify_value(tensor: Tensor, may_be_state: bool) -> str | None:
    """Return a key for the value that all samples in `tensor` share, or None if there is none."""
    if not tensor.is_floating_point() or tensor.is_sparse or not tensor.numel():
        return None
    if tensor.min() == tensor.max():
        return f"{_UNIFORM_PREFIX}{tensor.max().item() + 0.0}"
    if not may_be_state:
        return None
    is_repeated = False
    for axis in range(min(2, tensor.ndim - 1)):  # either may be the batch axis
        if torch.equal(tensor, (first := tensor.narrow(axis, 0, 1)).expand_as(tensor)):
            tensor, is_repeated = first, True
    return compute_digest([tensor.detach().flatten()]) if is_repeated else None


class DataFlow:
    """Labels each float tensor in eager code with its sources: by storage, so views and in-place ops keep them."""

    def __init__(self) -> None:
        self.input_sources: dict[tuple[str, int], set[Source]] = defaultdict(set)  # by partition and input index
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, set[Source]] = weakref.WeakKeyDictionary()
        self.is_active = False

    def start_call(self, tensors: Sequence[Tensor], constants: Mapping[int, str]) -> None:
        """Label the model's `tensors` that hold one number. `constants` has the keys of those that have not varied."""
        self._sources.clear()
        self.is_active = bool(constants)
        for position, key in constants.items():
            if key.startswith(_UNIFORM_PREFIX):
                self.add_sources(tensors[position : position + 1], [(position, key)])

    def record_inputs(self, partition: str, tensors: Sequence[Tensor]) -> None:
        for index, tensor in enumerate(tensors if self.is_active else ()):
            self.input_sources[partition, index] |= self._get_sources([tensor])

    def propagate(self, op_name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        name = op_name.strip("_").removeprefix("native_")
        if not self.is_active or name in _BARRIERS or name.endswith("_like") or name.startswith("new_"):
            return
        if name.endswith("_as") or "attention" in name:  # the other inputs give a shape, a dtype or attention weights
            inputs = inputs[2:3] if "attention" in name else inputs[:1]
        sources = self._get_sources(inputs)
        if name in ("mul", "div", *PRODUCTS):  # a factor that is always 1 is a mask, which only makes values smaller
            sources = {source for source in sources if source[1] != f"{_UNIFORM_PREFIX}1.0"}
        self.add_sources(outputs, sources)

    def add_sources(self, tensors: Sequence[Tensor], sources: Iterable[Source]) -> None:
        for storage in _get_storages(tensors):
            self._sources.setdefault(storage, set()).update(sources)

    def _get_sources(self, tensors: Sequence[Tensor]) -> set[Source]:
        return {source for storage in _get_storages(tensors) for source in self._sources.get(storage, ())}


def _get_storages(tensors: Sequence[Tensor]) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tensors if x.is_floating_point() and x.layout is torch.strided]
