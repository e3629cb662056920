"""Every form of loader is accepted, and the caller's model and data are not modified."""

import collections
import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from quantizer import QuantizationError
from quantizer.errors import DataError
from tests.helpers import measure_error, quantize, save_and_load
from tests.nets import Net, make_chain, make_conv, make_small_cnn
from tests.samples import make_images

Sample = collections.namedtuple("Sample", "image label")


def make_mlp():
    return make_chain(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))


def make_labels(x):
    return torch.zeros(len(x), dtype=torch.long)


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    model, data = make_mlp(), torch.randn(22, 4)
    return model, data, quantize(model, [data])(data)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda d: DataLoader(TensorDataset(d, make_labels(d)), 8), id="DataLoader, short last batch"),
        pytest.param(lambda d: DataLoader(TensorDataset(d), 1), id="batch size 1"),
        pytest.param(lambda d: (x for x in d.split(8)), id="generator"),
        pytest.param(lambda d: d, id="one tensor"),
        pytest.param(lambda d: [d[:0], d[:5], d[:0], d[5:]], id="empty batches"),
        pytest.param(lambda d: [(x.double().numpy(), make_labels(x).numpy()) for x in d.split(8)], id="NumPy"),
        pytest.param(lambda d: [(x, torch.randn(len(x), 3), ["a.png"] * len(x)) for x in d.split(8)], id="triples"),
        pytest.param(lambda d: [Sample(x, make_labels(x)) for x in d.split(8)], id="named tuples"),
        pytest.param(lambda d: [{"image": x, "label": make_labels(x), "file": ["a"]} for x in d.split(8)], id="dicts"),
        pytest.param(lambda d: [({"input": x}, make_labels(x)) for x in d.split(8)], id="(dict, label)"),
        pytest.param(lambda d: [x.clone().requires_grad_() * 1 for x in d.split(8)], id="with gradients"),
        pytest.param(lambda d: (b.copy_(x) for b in [torch.empty(11, 4)] for x in d.split(11)), id="reused buffer"),
    ],
)
def test_every_form_of_the_same_data_gives_the_same_model(reference, make):
    model, data, expected = reference
    quantized = quantize(model, make(data))
    assert quantized.report.samples == len(data) and torch.equal(quantized(data), expected)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, mask=None, labels=None):
        assert labels is None
        return self.fc(x if mask is None else x * mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda x, mask: (x, mask),
        lambda x, mask: (x, mask, make_labels(x)),
        lambda x, mask: ((x, mask), make_labels(x)),
        lambda x, mask: {"labels": make_labels(x), "mask": mask, "x": x, "index": make_labels(x)},
        lambda x, mask: collections.UserDict(x=x, mask=mask),
    ],
)
def test_several_inputs(make):
    model, example = TwoInputs(), (torch.randn(32, 4), torch.rand(32, 4))
    assert measure_error(quantize(model, [make(*example)]), model, example) < 0.05


def test_key_that_the_model_ignores_is_optional_afterwards(tmp_path):
    class Lenient(TwoInputs):
        def forward(self, x, **kwargs):
            return super().forward(x, kwargs["mask"])

    model, needed = Lenient(), {"x": torch.randn(32, 4), "mask": torch.rand(32, 4)}
    batch = {**needed, "token_type_ids": torch.zeros(32, 4, dtype=torch.long)}
    quantized = save_and_load(quantize(model, [batch]), model, tmp_path, batch)
    assert (
        measure_error(quantized, model, batch) < 0.05
        and torch.equal(quantized(**batch), quantized(**needed))
        and len(quantized.parts[""].inputs) == 2
    )


def test_a_label_is_not_taken_for_an_optional_input():
    model, x = TwoInputs(), torch.randn(4, 4)
    quantized = quantize(model, [(x, make_labels(x))])
    assert measure_error(quantized, model, x) < 0.05 and "the first 1" in quantized.report.decisions[0]


def test_a_list_or_a_dict_as_the_one_argument():
    class Views(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = make_conv()

        def forward(self, views: list[torch.Tensor]):
            return self.conv(views[0]) + self.conv(views[1])

    model, views = Views(), [make_images(), make_images()]
    assert measure_error(quantize(model, [views]), model, (views,)) < 0.05
    model, batch = Net(lambda m, b: m.conv(b["a"] + b["b"]), conv=make_conv()), {"a": make_images(), "b": make_images()}
    assert measure_error(quantize(model, [batch]), model, (batch,)) < 0.05


def test_inputs_picks_the_arguments(reference):
    model, data, expected = reference
    assert torch.equal(quantize(model, [(make_labels(data), data)], inputs=lambda batch: batch[1])(data), expected)


def test_integer_inputs_of_varying_length_set_no_range():
    model = make_chain(nn.Embedding(1000, 4), nn.Linear(4, 3))
    quantized = quantize(model, [torch.randint(1000, (8, length)) for length in (1, 9, 5)])
    assert measure_error(quantized, model, torch.randint(1000, (2, 20))) < 0.08
    assert [activation.name for activation in quantized.report.activations] == ["0"]


def make_batch_with(value):
    x = torch.randn(4, 4)
    x[2, 1] = value
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (list, "loader is empty"),
        (lambda: iter(()), "loader is empty"),
        (lambda: DataLoader(TensorDataset(torch.randn(3, 4)), 8, drop_last=True), "loader is empty"),
        (lambda: None, "must be an iterable"),
        (lambda: "photos/", "must be an iterable"),
        (lambda: [make_batch_with(torch.nan)], "Batch 0.*NaN"),
        (lambda: [make_batch_with(0), make_batch_with(torch.inf)], "Batch 1.*Inf"),
        (lambda: [torch.randn(4, 5)], "Batch 0.*4x5"),
        (lambda: [torch.randn(4, 4), torch.randn(4, 5)], "Batch 1.*4x5"),
        (lambda: [torch.ones(4, 4, dtype=torch.uint8)], "uint8"),
        (lambda: [{"x": make_batch_with(0)}, {"z": make_batch_with(0)}], "Batch 1.*'x'"),
        (lambda: [["a sentence"]], "Batch 0"),
        (lambda: [None], "Batch 0"),
        (lambda: itertools.repeat(make_batch_with(0)), "endless"),
    ],
)
def test_bad_loaders_are_rejected_with_the_cause(make, message):
    with pytest.raises(DataError, match=message):
        quantize(make_mlp(), make(), max_samples=100)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bad_weights_are_named(value):
    model = make_mlp()
    model[2].weight.data[0, 0] = value
    with pytest.raises(QuantizationError, match=r"2\.weight holds (NaN|Inf)"):
        quantize(model, [torch.randn(4, 4)])


def test_model_that_computes_nan_is_rejected():
    with pytest.raises(DataError, match="NaN"):
        quantize(Net(lambda m, x: m.fc(x.log()), fc=nn.Linear(4, 3)), [torch.randn(4, 4)])


@pytest.mark.parametrize("whole", [True, False])
def test_the_callers_model_data_and_generators_are_untouched(whole):
    def forward(m, x):
        x *= 2
        return m.body(m.drop(x if whole or x.any() else -x))

    model, data = Net(forward, body=make_small_cnn(), drop=nn.Dropout()).train(), [make_images(16)]
    model.body[5].eval().requires_grad_(False)

    def get_state():
        modules = [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return modules, [(p.requires_grad, p.grad) for p in model.parameters()], generators, torch.is_grad_enabled()

    before, tensors = get_state(), copy.deepcopy((model.state_dict(), data))
    quantized = quantize(model, data)
    assert get_state() == before
    torch.testing.assert_close((model.state_dict(), data), tensors, rtol=0, atol=0)
    assert measure_error(quantized, model.eval(), make_images()) < 0.05
