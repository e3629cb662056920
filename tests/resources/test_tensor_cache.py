import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantizer import BudgetError
from quantizer.resources import tensor_cache
from quantizer.resources.tensor_cache import TensorCache


@pytest.fixture(autouse=True)
def treat_as_disk(monkeypatch):
    monkeypatch.setattr(tensor_cache, "is_in_memory", lambda directory: False)  # tmp_path itself may be in RAM


@given(
    shape=st.lists(st.integers(0, 4), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int8, torch.int64, torch.bool, torch.complex64]),
    data=st.data(),
)
def test_round_trip_through_memory_and_disk(tmp_path, shape, dtype, data):
    tensor = (torch.randn(shape) * 50).to(dtype).permute(data.draw(st.permutations(range(len(shape)))))
    if shape and data.draw(st.booleans()):
        tensor = tensor[::2]
    resident, spilled = (TensorCache(capacity, tmp_path).put(tensor).get() for capacity in (10**6, 0))
    assert torch.equal(resident, tensor)
    assert torch.equal(spilled, tensor)
    assert resident.stride() == spilled.stride()


@given(st.lists(st.one_of(st.integers(1, 3000), st.integers(-8, -1)), max_size=40))
def test_spill_file_reuses_freed_extents(tmp_path, sizes):
    cache, alive, peak_size = TensorCache(0, tmp_path), [], 0
    for size in sizes:
        if size > 0:
            tensor = torch.randint(256, (size,), dtype=torch.uint8)
            alive.append((tensor, cache.put(tensor)))
        elif alive:
            del alive[size % len(alive)]
        peak_size = max(peak_size, sum(len(tensor) for tensor, _ in alive))
    assert all(torch.equal(tensor, cached.get()) for tensor, cached in alive)
    assert cache.file.size == peak_size


def test_resize_spills_tensors(tmp_path):
    cache, tensors = TensorCache(10**7, tmp_path), torch.randn(4, 2**15)
    cached = [cache.put(tensor) for tensor in tensors]
    assert cache.file.size == 0
    cache.resize(tensors.nbytes // 3)
    assert 0 < cache.resident_bytes <= cache.capacity
    assert torch.equal(torch.stack([item.get() for item in cached]), tensors)
    del cached
    assert cache.resident_bytes == 0


@pytest.mark.skipif(os.name != "posix", reason="needs files without a name")
def test_spill_file_is_private_and_unlinked(tmp_path):
    cache = TensorCache(0, tmp_path)
    cache.put(torch.ones(10))
    status = os.fstat(cache.file._file.fileno())
    assert (status.st_nlink, status.st_mode & 0o077, status.st_size) == (0, 0, 40)
    assert not list(tmp_path.iterdir())


def test_spilling_stops_before_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=10**6))
    with pytest.raises(BudgetError, match=r"nearly full.*spill_folder"):
        TensorCache(0, tmp_path).put(torch.ones(10))
