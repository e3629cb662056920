import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from quantizer.calibration.observers import AbsMaxObserver, Observer
from quantizer.calibration.ranges import Distribution, choose_range
from quantizer.core.spec import TensorSpec
from quantizer.resources.process_group import ProcessGroup
from tests.helpers import measure_unseen_error, quantize_smooth
from tests.nets import InvertedResidual, make_unbalanced


def observe_batches(batches, axis=None, channels=1, fine=False):
    observer = Observer(axis, channels, torch.device("cpu"), fine=fine)
    for batch in batches:
        observer(batch)
    observer.finalize(ProcessGroup())
    return observer


def compute_range(x, method, bits=8):
    distribution = Distribution(observe_batches([x], fine=method == "entropy"), torch.ones(1), x.numel(), torch.ones(1))
    return choose_range(distribution, method, TensorSpec(bits, signed=False, symmetric=False))


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 40))
def test_observer_counts_and_extremes(seed, samples, size):
    torch.manual_seed(seed)
    x = torch.randn(samples, 3, size, size) * torch.tensor([1e-3, 1, 50]).view(3, 1, 1)
    observer = observe_batches(x.split(2), axis=1, channels=3)
    assert observer.counts.sum(1).tolist() == [samples * size * size] * 3
    assert torch.equal(observer.low, x.amin((0, 2, 3)))
    assert torch.equal(observer.high, x.amax((0, 2, 3)))


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 4))
def test_observer_top_extremes_match_topk(seed, sample_count, batch_size):
    x = torch.randint(-4, 5, (sample_count, 3, 2), generator=torch.Generator().manual_seed(seed)).float()  # with ties
    extremes = torch.cat([torch.zeros(2, 2, 3), torch.stack([-x.amin(2), x.amax(2)], 1)])
    assert torch.equal(observe_batches(x.split(batch_size), 1, 3).top_extremes, extremes.topk(2, 0).values)


def test_abs_max_observer_covers_all_calls_and_layouts():
    observer, x = AbsMaxObserver(), torch.rand(100, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    x[7, 1, 2, 3] = -9
    for batch in (x[:0], *x.split(1), torch.tensor(2.0)):
        observer(batch)
    assert observer.magnitude == 9


def test_observer_is_unbiased_and_has_constant_size():
    x = torch.randn(64, 2, 32, 32) * torch.tensor([0.1, 3]).view(2, 1, 1)
    few, many = observe_batches(x[:2].split(1), 1, 2), observe_batches(x.split(1), 1, 2)
    assert many.compute_variance().tolist() == pytest.approx([0.01, 9], rel=0.1)
    sizes = [[v.shape for v in vars(observer).values() if torch.is_tensor(v)] for observer in (few, many)]
    assert sizes[0] == sizes[1]


def test_tail_estimate():
    bounded, unbounded = torch.rand(64, 500), torch.empty(64, 500).exponential_()
    assert observe_batches([bounded]).estimate_tails()[1].item() < 0.01
    assert observe_batches([unbounded]).estimate_tails()[1].item() == pytest.approx(1, abs=0.5)


def test_outlier_handling_of_each_method():
    x = torch.randn(8, 50_000)
    x[0, 0] = 40
    assert compute_range(x, "minmax") == (x.min().item(), 40)
    assert compute_range(x, "percentile") == pytest.approx((-3.7, 3.7), abs=0.5)
    assert 3 < compute_range(x, "entropy")[1] < 12
    assert compute_range(x, "mse", bits=4)[1] < 8 < compute_range(x, "mse")[1]


@pytest.mark.parametrize("method", ["output", "mse", "percentile", "entropy", "minmax"])
def test_error_of_each_method(method):
    model = InvertedResidual().eval()
    assert measure_unseen_error(quantize_smooth(model, ranges=method), model) < 0.04


def test_default_range_excludes_inactive_region():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.Conv2d(8, 4, 1)).eval()
    with torch.no_grad():
        model[0].weight *= 10
        model[0].bias -= 15
    results = {method: quantize_smooth(model, ranges=method, equalize=False) for method in ("output", "mse")}
    lows = {method: q.parts[""].qparams["0"].value_range[0] for method, q in results.items()}
    assert lows["mse"] < -30
    assert -6 < lows["output"] < -2.5


@pytest.mark.parametrize(
    ("target", "activation"),
    [
        ("onnxruntime", nn.ReLU),
        ("onnxruntime", nn.SiLU),
        ("tensorrt", nn.ReLU),
        ("dpu", nn.ReLU),
        ("dpu", nn.Hardswish),
    ],
)
def test_equalization_reduces_error_of_unbalanced_channels(target, activation):
    model = make_unbalanced(activation)
    equalized, unequalized = (
        measure_unseen_error(quantize_smooth(model, target=target, equalize=equalize), model)
        for equalize in (True, False)
    )
    assert equalized < 0.8 * unequalized


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU])
def test_equalization_preserves_outputs(activation):
    model = make_unbalanced(activation)
    assert measure_unseen_error(quantize_smooth(model, activation_bits=16), model) < 0.006


@pytest.mark.parametrize("rectified", [False, True])
def test_observer_zero_count_is_unbiased(rectified):
    x = torch.randn(256, 8, 16, 16).relu()
    observer = Observer(1, 8, torch.device("cpu"), rectified=rectified)
    for batch in x.split(4):
        observer(batch)
    observer.finalize(ProcessGroup())
    _, values, counts = observer.nonempty_bins
    assert counts[values != 0].sum() / x.numel() == pytest.approx(0.5, abs=0.04)
    assert torch.equal(observer.high, x.amax((0, 2, 3)))


@given(st.integers(-30, 30), st.booleans())
def test_histogram_is_independent_of_batch_order(exponent, fine):
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(2**13, 4, generator=generator) * 3.0**power for power in (exponent, 0, exponent // 2)]
    observers = []
    for order in (batches, batches[::-1]):
        observers.append(Observer(1, 4, torch.device("cpu"), fine=fine))
        for batch in order:
            observers[-1](batch)
        observers[-1].finalize(ProcessGroup())
    forward, backward = (observer.counts.view(4, 2, -1) for observer in observers)
    first_normal_bin = (
        forward.shape[2] // 16
    )  # below it lie float16's subnormal numbers, a ten-thousandth of the largest
    assert observers[0].scale == observers[1].scale and torch.equal(
        forward[..., first_normal_bin:], backward[..., first_normal_bin:]
    )
