"""Fallbacks that are decided before the fit, and the float pass that later rounds reuse."""

from collections import Counter

import pytest
import torch
from torch import nn

from quantizer.calibration import float_pass, probes
from quantizer.calibration.mixed_precision.fallback import Fallbacks
from quantizer.pipeline import fallback
from tests.helpers import compute_fingerprint, measure_relative_error, quantize
from tests.nets import Net, make_mlp
from tests.pipeline.test_loop import make_offset_mlp, spy_on

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def counts(monkeypatch):
    """Count the fits, the measurements of sensitivities, and the runs that reach the network's outputs."""
    counts, observe_batch, measure = Counter(), float_pass._FloatPass._observe_batch, probes.measure_sensitivities

    def count_batch(*args):
        outputs = observe_batch(*args)
        counts["whole batches"] += bool(outputs)
        return outputs

    monkeypatch.setattr(float_pass._FloatPass, "_observe_batch", count_batch)
    monkeypatch.setattr(probes, "measure_sensitivities", lambda *args: counts.update(["probes"]) or measure(*args))
    spy_on(monkeypatch, "finetune_network", lambda *_: counts.update(["fits"]))
    return counts


def make_normalized_model():
    """Return a model whose norm amplifies the rounding error of quiet samples."""
    return nn.Sequential(
        nn.Linear(16, 16, bias=False), nn.LayerNorm(16), *(nn.Linear(16, 16, bias=False) for _ in range(4))
    ).eval()


def make_quiet_and_loud_samples(count):
    return torch.randn(count, 16) * torch.tensor([0.1, 10])[torch.randint(2, (count, 1))]


@pytest.mark.parametrize(("min_macs", "fit_count"), [(0, 1), (fallback.MIN_SCREENED_MACS, 2)])
def test_fallback_reuses_the_float_pass(min_macs, fit_count, counts, monkeypatch):
    monkeypatch.setattr(fallback, "MIN_SCREENED_MACS", min_macs)
    model, unseen = make_normalized_model(), make_quiet_and_loud_samples(256)
    quantized = quantize(model, make_quiet_and_loud_samples(128).split(32))
    assert measure_relative_error(quantized, model, unseen) < 0.05
    assert (counts["fits"], counts["whole batches"]) == (fit_count, 2)  # one fitted micro-batch, and one held out


def test_centering_before_the_fit_repeats_the_float_pass(counts, monkeypatch):
    monkeypatch.setattr(fallback, "MIN_SCREENED_MACS", 0)
    model, x = make_offset_mlp(), torch.randn(256, 16) + 290
    quantized = quantize(model, x[:128].split(16))
    assert any("offsets" in decision for decision in quantized.report.decisions)
    assert measure_relative_error(quantized, model, x[128:]) < 0.05
    assert counts == {"fits": 1, "whole batches": 4, "probes": 2}


@pytest.mark.parametrize("options", [{"target": "dpu"}, {"equalize": False}, {"target": "litert"}])
def test_fallbacks_that_need_a_measured_gain_are_not_decided_early(options, monkeypatch):
    model, data = make_normalized_model(), make_quiet_and_loud_samples(128).split(32)
    expected = compute_fingerprint(quantize(model, data, **options))
    monkeypatch.setattr(fallback, "MIN_SCREENED_MACS", 0)
    assert compute_fingerprint(quantize(model, data, **options)) == expected


def test_overstated_estimates_cause_no_fallback(monkeypatch):
    monkeypatch.setattr(fallback, "MIN_SCREENED_MACS", 0)
    propose = fallback.propose_early_fallbacks

    def overstate_first_impact(ablation, noise, impacts, options):
        return propose(ablation, noise, impacts | {min(impacts): 100.0}, options)

    monkeypatch.setattr(fallback, "propose_early_fallbacks", overstate_first_impact)
    report = quantize(make_mlp(), torch.randn(128, 16).split(32)).report
    assert {activation.bits for activation in report.activations} == {8} and not report.floats


def test_float_pass_is_repeated_if_a_fallback_changes_the_inserted_operations(counts, monkeypatch):
    """A quantized product with attention weights computes on rescaled weights, and a float one does not."""
    proposals = iter([Fallbacks({"mat_mul@1": {"activation_bits": 16}}), Fallbacks()])
    monkeypatch.setattr(fallback, "_diagnose_attempt", lambda *_: next(proposals))
    layers = {name: nn.Linear(8, 8) for name in ("q", "k", "v", "out")}
    model = Net(lambda m, x: m.out((m.q(x) @ m.k(x).mT).softmax(-1) @ m.v(x)), **layers)
    quantize(model, torch.randn(32, 6, 8).split(8))
    assert (counts["fits"], counts["whole batches"]) == (2, 4)
