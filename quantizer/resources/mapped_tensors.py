"""Move tensors that may never be read again to disk, in place. They stay valid, and occupy memory only if read."""

import contextlib
import mmap
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from quantizer.errors import BudgetError
from quantizer.resources.tensor_cache import SpillFile
from quantizer.util.digests import view_bytes

_MIN_MAPPED_BYTES = 2**16
_mapped_tensors = WeakTensorKeyDictionary()


def map_to_disk(tensors: Iterable[Tensor], spill_file: SpillFile) -> None:
    """Back the CPU `tensors` by an unlinked file in the directory of `spill_file`, if that has space for them."""
    selected = [x for x in tensors if x.nbytes >= _MIN_MAPPED_BYTES and x.is_contiguous() and x not in _mapped_tensors]
    with contextlib.suppress(BudgetError, OSError):  # they stay in memory
        if not selected or sum(x.nbytes for x in selected) > spill_file.get_max_size() - spill_file.size:
            return
        with tempfile.TemporaryFile(dir=spill_file.directory) as file:
            offsets = []
            for tensor in selected:
                offsets.append(file.tell())
                file.write(view_bytes(tensor))
                file.write(bytes(-file.tell() % mmap.PAGESIZE))
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for tensor, offset in zip(selected, offsets, strict=True):
            tensor.data = torch.frombuffer(mapping, dtype=tensor.dtype, count=tensor.numel(), offset=offset).view_as(
                tensor
            )
            _mapped_tensors[tensor] = mapping, offset


def load_into_memory(tensors: Iterable[Tensor]) -> None:
    """Reverse `map_to_disk`, so that a result does not depend on a file."""
    for tensor in tensors:
        if entry := _mapped_tensors.pop(tensor, None):
            mapping, offset = entry
            tensor.data = tensor.clone()
            if hasattr(mapping, "madvise"):  # or the pages would stay resident beside the copy
                mapping.madvise(mmap.MADV_DONTNEED, offset, tensor.nbytes)
