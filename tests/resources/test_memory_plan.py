"""Compare the memory plan with the tensors that a run allocates. Unlike resident memory, that is deterministic."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantizer.pipeline import stages
from quantizer.resources.budget import Budget
from tests.helpers import quantize


class AllocationTracker(TorchDispatchMode):
    """Tracks the peak bytes of the live storages that operations have allocated."""

    def __init__(self):
        super().__init__()
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for key in (outputs := index_storages(result)).keys() - index_storages((args, kwargs)).keys():
            self.add_bytes(outputs[key].nbytes())
            weakref.finalize(outputs[key], self.add_bytes, -outputs[key].nbytes())
        return result

    def add_bytes(self, count):
        self.live_bytes += count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def wrap_function(self, function):
        def run_tracked(*args, **kwargs):
            with self:
                return function(*args, **kwargs)

        return run_tracked


def index_storages(values):
    tensors = (x for x in tree_leaves(values) if torch.is_tensor(x) and x.layout is torch.strided)
    return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}


@pytest.mark.parametrize("finetune", [None, "fast", "best"])
def test_plan_bounds_allocated_tensors(finetune, monkeypatch):
    tracker, plans, reserve = AllocationTracker(), [], Budget.reserve
    monkeypatch.setattr(
        Budget, "reserve", lambda self, plan, *a, **k: plans.append(plan) or reserve(self, plan, *a, **k)
    )
    for name in ("observe_partition", "compute_statistics", "finetune_network"):
        monkeypatch.setattr(stages, name, tracker.wrap_function(getattr(stages, name)))
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 1)).eval()
    quantize(model, torch.randn(48, 3, 64, 64).split(8), finetune=finetune, weight_bits=4)
    plan = plans[-1]
    planned_bytes = max(plan.workspace, plan.solver) + plan.retained + plan.cache
    assert tracker.peak_bytes <= planned_bytes <= 4 * tracker.peak_bytes
