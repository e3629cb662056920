"""Snapshots of module state, and the comparison that frozen attributes share with them."""

import copy
import math
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from quantizer.graph.capture.module_state import ModuleState, is_equal

VALUE_PAIRS = {
    "number": (1, 1.5),
    "bytes": (b"a", b"b"),
    "nan": (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 2])),
    "dtype": (torch.ones(2), torch.ones(2).double()),
    "layout": (torch.eye(2), torch.eye(2).to_sparse()),
    "sparse": (torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse()),
    "meta": (torch.ones(2, device="meta"), torch.ones(3, device="meta")),
    "array": (np.zeros(2), np.zeros((2, 1))),
    "nested": ({"a": [deque([1]), ("x",)]}, {"a": [deque([1]), ["x"]]}),
}


@pytest.mark.parametrize(("value", "other"), VALUE_PAIRS.values(), ids=VALUE_PAIRS)
def test_value_equals_its_copy_only(value, other):
    assert is_equal(value, copy.deepcopy(value)) and not is_equal(value, other)


def test_parameters_compare_by_identity():
    weight = nn.Parameter(torch.ones(2))
    assert is_equal([weight], [weight]) and not is_equal(weight, copy.deepcopy(weight))


def test_change_to_sparse_buffer_is_found_and_restored():
    module = nn.Module()
    module.register_buffer("adjacency", torch.eye(3).to_sparse())
    state = ModuleState(module)
    assert state.find_change() is None
    module.adjacency.mul_(2)
    assert state.find_change() == "adjacency"
    state.restore()
    assert torch.equal(module.adjacency.to_dense(), torch.eye(3))
