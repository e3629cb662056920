"""Check the calls of the whole model, and record a few of them for the end-to-end check."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantizer.errors import CaptureError, DataError
from quantizer.graph.pytree import Template, flatten, unflatten
from quantizer.graph.signature import Call
from quantizer.resources.process_group import ProcessGroup
from quantizer.resources.tensor_cache import CachedTensor, TensorCache
from quantizer.util.digests import compute_digest

_CHECKED_SAMPLES = 12  # from each end of the data. Calls stay in their order, for a model with state


def count_samples(call: Call, what: str = "The calibration data") -> int:
    """Check that the values of `call` are finite, and return its number of samples. `what` names it in an error."""
    tensors = call.get_tensors()
    for tensor in tensors:
        check_finite(tensor, what)
    if (images := _get_image_list(call)) is not None:
        return len(images)
    return len(tensors[0]) if tensors and tensors[0].ndim else 1


def _get_image_list(call: Call) -> Sequence[Tensor] | None:
    """Return the first argument, if it is a list of images as a detector takes."""
    first = next(iter((*call.args, *call.kwargs.values())), None)
    is_listed = isinstance(first, list | tuple) and all(isinstance(x, Tensor) and x.ndim == 3 for x in first)
    return first if is_listed else None


def check_finite(tensor: Tensor, what: str) -> None:
    """Raise a DataError for NaN or Inf. An additive attention mask, all 0 and -Inf, passes."""
    if tensor.is_floating_point() and not math.isfinite(tensor.sum().item()):  # another dtype would copy `tensor`
        is_mask = tensor.ndim > 1 and ((tensor == 0) | (tensor == -torch.inf)).all()
        if not is_mask and not tensor.isfinite().all():
            raise DataError(f"{what} holds {'NaN' if tensor.isnan().any() else 'Inf'}.")


class DuplicateSampleCheck:
    """Rejects data whose samples are all the same. It stops hashing once two differ."""

    def __init__(self) -> None:
        self._digests: set[str] = set()
        self._sample_count, self._is_all_zeros = 0, True

    def add(self, call: Call, count: int) -> None:
        self._sample_count += count
        for sample in _iterate_samples(call, count) if len(self._digests) < 2 else ():
            self._digests.add(compute_digest(sample))
            self._is_all_zeros &= not any(x.to_dense().any() for x in sample)
            if len(self._digests) > 1:
                return

    def check(self, ranks: ProcessGroup) -> None:
        state = (self._digests, self._sample_count, self._is_all_zeros)
        digests, counts, zeros = zip(*ranks.all_gather(state), strict=True)
        if len(set().union(*digests)) == 1 and (all(zeros) or sum(counts) > 1):
            what = "it is all zeros" if all(zeros) else f"its {sum(counts):,} samples are all the same"
            raise DataError(f"The calibration data has no variety: {what}. Give samples like those the model will see.")


def _iterate_samples(call: Call, count: int) -> Iterator[Sequence[Tensor]]:
    if (images := _get_image_list(call)) is not None:
        return ([image] for image in images)
    tensors = call.get_tensors()
    return ([x[index] if x.shape[:1] == (count,) else x for x in tensors] for index in range(count))


class RecordedCalls:
    """The first and the last few calls."""

    def __init__(self, cache: TensorCache) -> None:
        self._cache = cache
        self._first: list[tuple[int, Template, list[CachedTensor]]] = []
        self._last: collections.deque[tuple[int, Template, list[CachedTensor]]] = collections.deque()

    def add(self, call: Call, count: int) -> None:
        with contextlib.suppress(CaptureError):  # an argument that cannot be copied
            tensors, template = flatten((call.args, dict(call.kwargs)))
            is_early = sum(entry[0] for entry in self._first) < _CHECKED_SAMPLES
            cached = [self._cache.put(tensor.to_dense().clone()) for tensor in tensors]
            (self._first if is_early else self._last).append((count, template, cached))
            while self._last and sum(entry[0] for entry in self._last) - self._last[0][0] >= _CHECKED_SAMPLES:
                self._last.popleft()

    def __iter__(self) -> Iterator[tuple[Call, int]]:
        """Yield a copy of each call, with its number of samples."""
        for count, template, cached in (*self._first, *self._last):
            yield Call(*unflatten(template, [tensor.get().clone() for tensor in cached])), count
