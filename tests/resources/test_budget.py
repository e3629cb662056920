"""Test the budget's logic. `scripts/benchmark.py memory` measures resident memory."""

import itertools
import re
import shutil
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

from quantizer import BudgetError, DataError
from quantizer.resources import memory_usage, tensor_cache
from quantizer.resources.budget import Budget, MemoryPlan
from quantizer.resources.tensor_cache import SpillFile, TensorCache
from tests.helpers import compute_fingerprint, quantize
from tests.nets import Branching, Residual, make_seeded
from tests.processes import read_output, start_python
from tests.samples import make_fixed_images


@pytest.fixture
def spill_files(monkeypatch):
    """Make every cache spill all its tensors, and return the spill files."""
    files, write, resize = set(), SpillFile.write, TensorCache.resize
    monkeypatch.setattr(tensor_cache, "is_in_memory", lambda directory: False)
    monkeypatch.setattr(TensorCache, "resize", lambda cache, capacity: resize(cache, 0))
    monkeypatch.setattr(SpillFile, "write", lambda file, data: files.add(file) or write(file, data))
    return files


def count_batches(batches, reads):
    for batch in batches:
        reads.append(1)
        yield batch


def parse_suggested_budget(error):
    return re.search(r'"(\d+MB)"', str(error))[1]


@pytest.mark.parametrize(("model_type", "finetune"), [(Residual, "fast"), (Residual, "best"), (Branching, "fast")])
def test_spilling_does_not_change_result(model_type, finetune, request, tmp_path):
    expected = compute_fingerprint(quantize(make_seeded(model_type), make_fixed_images().split(8), finetune=finetune))
    files = request.getfixturevalue("spill_files")
    assert (
        compute_fingerprint(
            quantize(make_seeded(model_type), make_fixed_images().split(8), finetune=finetune, spill_folder=tmp_path)
        )
        == expected
    )
    assert [file._file.closed for file in files] == [True]


def test_batch_size_does_not_change_result():
    assert (
        len(
            {
                compute_fingerprint(quantize(make_seeded(), iter(make_fixed_images(140).split(size))))
                for size in (1, 7, 140)
            }
        )
        == 1
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_interrupted_run_leaves_no_file_or_thread(spill_files, tmp_path, error):
    def generate_batches():
        yield make_fixed_images(200)
        raise error

    with pytest.raises(error):
        quantize(make_seeded(), generate_batches(), spill_folder=tmp_path)
    assert [file._file.closed for file in spill_files] == [True]
    assert not list(tmp_path.iterdir())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("quantizer")]


def test_tiny_budget_is_rejected_before_copying_model():
    class Uncopyable(Residual):
        def __deepcopy__(self, memo):
            pytest.fail("copied")

    reads = []
    with pytest.raises(BudgetError, match="estimated peak") as rejection:
        quantize(make_seeded(Uncopyable), count_batches(make_fixed_images().split(4), reads), memory_budget="1MB")
    assert len(reads) == 1
    assert (
        quantize(
            make_seeded(), make_fixed_images().split(4), memory_budget=parse_suggested_budget(rejection.value)
        ).report.samples
        == 24
    )


def test_suggested_budget_suffices_in_new_process():
    code = """
import sys
from tests.helpers import quantize
from tests.nets import make_seeded
from tests.samples import make_fixed_images
print(quantize(make_seeded(), iter(make_fixed_images(24, 96).split(4)), memory_budget=sys.argv[1]).report.samples)
"""
    reads = []
    with pytest.raises(
        BudgetError, match="estimated peak"
    ) as rejection:  # here, where the tracer may be loaded already
        quantize(make_seeded(), count_batches(make_fixed_images(24, 96).split(4), reads), memory_budget="160MB")
    assert len(reads) == 1
    assert read_output(start_python("-c", code, parse_suggested_budget(rejection.value))) == "24\n"


def test_no_disk_is_needed_if_caches_fit(monkeypatch):
    monkeypatch.setattr(tensor_cache, "is_in_memory", lambda directory: True)
    assert quantize(make_seeded(), [make_fixed_images()]).report.samples == 24
    monkeypatch.setattr(memory_usage, "get_available_host_bytes", lambda: 8 * 10**9)
    budget = Budget(None, None, torch.device("cpu"))
    budget.reserve(MemoryPlan(10**8, 0, cache=6 * 10**9))  # more than the default keeps in memory when it has a disk
    assert budget.cache.capacity >= 6 * 10**9
    with pytest.raises(BudgetError, match="held in RAM"):
        budget.reserve(MemoryPlan(10**8, 0, cache=9 * 10**9))
    budget.close()


def test_insufficient_disk_is_rejected_after_one_batch(monkeypatch, tmp_path):
    class CountingList(list):
        def __iter__(self):
            return count_batches(super().__iter__(), reads)

    reads = []
    monkeypatch.setattr(tensor_cache, "is_in_memory", lambda directory: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=10**8))
    with pytest.raises(BudgetError, match=r"caches need .* of disk.*memory_budget="):
        quantize(
            make_seeded(), CountingList([make_fixed_images(8, 96)] * 5000), memory_budget="1GB", spill_folder=tmp_path
        )
    assert len(reads) == 1


def test_unplanned_memory_shrinks_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(tensor_cache, "is_in_memory", lambda directory: False)
    unplanned = [0]
    budget = Budget(500 * 10**6, tmp_path, torch.device("cpu"))
    monkeypatch.setattr(budget, "measure_usage", lambda: unplanned[0] + budget.cache.resident_bytes)
    budget.reserve(MemoryPlan(10**7))
    cached = budget.cache.put(torch.ones(10**6))
    budget.enforce_budget()
    assert budget.cache.file.size == 0
    unplanned[0] = 480 * 10**6
    budget.enforce_budget()
    assert (budget.cache.resident_bytes, cached.get().sum()) == (0, 10**6)
    budget.close()


def test_free_heap_does_not_grow_to_the_size_of_a_later_solve(monkeypatch):
    monkeypatch.setattr(memory_usage, "get_available_host_bytes", lambda: 16 * 10**9)
    usage, budget = [0], Budget(None, None, torch.device("cpu"))
    monkeypatch.setattr(budget, "measure_usage", lambda: sum(usage))
    monkeypatch.setattr(memory_usage, "release_free_heap", usage.clear)
    budget.reserve(MemoryPlan(10**7, solver=2 * 10**9))
    for _ in range(40):  # each micro-batch leaves free blocks in the heap
        usage.append(30 * 10**6)
        budget.enforce_budget(streaming=True)
        assert sum(usage) < 200 * 10**6
    budget.close()


def test_invalid_spill_folder_is_rejected_before_reading(tmp_path):
    (tmp_path / "file").touch()
    reads = []
    with pytest.raises(BudgetError, match="spill_folder"):
        quantize(make_seeded(), count_batches([make_fixed_images()], reads), spill_folder=tmp_path / "file")
    assert not reads


def test_batches_are_released_after_reading():
    storages, alive = [], []

    def generate_batches():
        for seed in range(30):
            alive.append(sum(storage() is not None for storage in storages))
            batch = make_fixed_images(2, seed=seed)
            storages.append(weakref.ref(batch.untyped_storage()))
            yield batch

    quantize(make_seeded(), generate_batches(), finetune=None)
    assert 0 < max(alive) <= 3


def test_infinite_loader_hits_max_samples():
    with pytest.raises(DataError, match="max_samples=300"):
        quantize(make_seeded(), itertools.repeat(make_fixed_images()), max_samples=300)
