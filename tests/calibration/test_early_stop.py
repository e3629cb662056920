"""The float pass stops when more samples no longer change the estimated error, but sees every unusual sample."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from quantizer.calibration import early_stop
from quantizer.data.samples import MicroBatch
from quantizer.finetune import float_cache
from quantizer.resources.process_group import ProcessGroup
from quantizer.resources.tensor_cache import TensorCache
from tests.helpers import compute_fingerprint, measure_relative_error, quantize
from tests.nets import make_mlp

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture(autouse=True)
def _treat_as_large_network(monkeypatch):
    monkeypatch.setattr(float_cache, "_FORWARD_MACS", 0)
    monkeypatch.setattr("quantizer.data.samples._MAX_BATCH_SIZE", 8)


def make_samples(count):
    """Return sequences of vectors, so that each channel has many values in each sample."""
    return torch.randn(count, 32, 16)


def has_stopped_early(quantized):
    return any("no longer changed" in decision for decision in quantized.report.decisions)


@pytest.mark.parametrize("seed", range(20))
def test_schedule_has_each_batch_once_and_outliers_first(seed):
    generator, cache = random.Random(seed), TensorCache(10**9)
    torch.manual_seed(seed)
    tensors = list(torch.randn(generator.randint(30, 120), 4, 3, 5, 5))
    outlier_index = generator.randrange(len(tensors))
    tensors[outlier_index][generator.randrange(4)].view(-1)[generator.randrange(75)] = generator.choice([-12, 12])
    batches = [MicroBatch([cache.put(x)], len(x), held_out=False) for x in tensors]
    observed = batches[:: generator.randint(4, 12)]
    groups = list(early_stop.schedule_batches(SimpleNamespace(batches=batches), set(observed), ProcessGroup()))
    assert sorted(map(batches.index, [*observed, *itertools.chain(*groups)])) == list(range(len(batches)))
    assert batches[outlier_index] in [*observed, *groups[0]]
    assert len(groups[0]) >= len(observed)
    assert {3 * batches.index(batch) // len(batches) for batch in groups[0]} >= {0, 2}


def test_each_omitted_doubling_costs_less_than_the_tolerance(monkeypatch):
    max_ratio = early_stop.MAX_ERROR_GROWTH**2  # it stops at under a quarter of the samples
    model, data, unseen = make_mlp(), make_samples(1024).split(64), make_samples(256)
    stopped = quantize(model, data)
    monkeypatch.setattr(early_stop, "MAX_ERROR_GROWTH", 0)
    complete = quantize(model, data)
    assert has_stopped_early(stopped) and not has_stopped_early(complete)
    assert measure_relative_error(stopped, model, unseen) < max_ratio * measure_relative_error(complete, model, unseen)


@pytest.mark.parametrize("index", [300, 634, 1023])
def test_rare_large_sample_is_not_clipped(index):
    model, x = make_mlp(), make_samples(1024)
    x[index, 7, 3] = 15
    quantized = quantize(model, x.split(64))
    assert has_stopped_early(quantized)
    assert measure_relative_error(quantized, model, x[index : index + 1, [7] * 32]) < 0.08


def test_last_class_of_sorted_data_is_not_clipped():
    model, x = make_mlp(), make_samples(1024)
    x[-40:] += 6
    assert measure_relative_error(quantize(model, x.split(64)), model, x[-40:]) < 0.05


def test_clipped_held_out_sample_makes_the_pass_use_every_sample():
    model, x = make_mlp(), make_samples(1024)
    x[1] *= 6  # the second sample is held out
    quantized = quantize(model, x.split(64))
    assert "Held-out samples lay far outside" in str(quantized.report) and not has_stopped_early(quantized)


def test_budget_does_not_change_where_the_pass_stops():
    model, data = make_mlp(), make_samples(1024).split(64)
    first, second = (quantize(model, data, memory_budget=budget) for budget in ("600MB", "8GB"))
    assert has_stopped_early(first) and compute_fingerprint(first) == compute_fingerprint(second)


@pytest.mark.parametrize("options", [{"ranges": "minmax"}, {"finetune": "best"}])
def test_options_that_use_every_sample(options):
    assert not has_stopped_early(quantize(make_mlp(), make_samples(512).split(64), **options))


def test_vectors_need_more_samples():
    assert not has_stopped_early(quantize(make_mlp(), torch.randn(1024, 16).split(64)))


def test_every_token_is_observed():
    model = nn.Sequential(nn.Embedding(1000, 16), make_mlp()).eval()
    assert not has_stopped_early(quantize(model, torch.randint(1000, (512, 32)).split(64)))
