"""A flag at its effective default is the same call as one without the flag."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from quantizer import DataError, load, quantize
from quantizer.graph import build
from quantizer.partition.default_flags import record_default_flags


def build_classifier(hidden_size=16):
    config = transformers.BertConfig(
        vocab_size=64, hidden_size=hidden_size, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    return transformers.BertForSequenceClassification(config).eval(), {"input_ids": torch.randint(64, (16, 6))}


@pytest.mark.parametrize("calibration_flags", [{}, {"return_dict": True, "output_attentions": False}])
def test_transformers_flags_are_accepted_at_their_defaults_only(calibration_flags, tmp_path):
    model, batch = build_classifier()
    q = quantize(model, lambda m: m(**batch, **calibration_flags), progress=False)
    q.save(tmp_path)
    defaults = {"return_dict": True, "output_attentions": False, "output_hidden_states": False, "use_cache": True}
    for version in (q, load(tmp_path), load(tmp_path, model), q.deployed()):
        expected = version(**batch, **calibration_flags).logits
        for flags in ({}, defaults, {"output_hidden_states": None}, *({name: x} for name, x in defaults.items())):
            assert torch.equal(version(**batch, **flags).logits, expected)
        for flags in ({"return_dict": False}, {"output_hidden_states": True}, {"misspelt": False}):
            with pytest.raises(DataError, match="fixed when a model is quantized"):
                version(**batch, **flags)


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.normalize, self.temperature = nn.Linear(8, 4), True, 2.0

    def forward(self, x, normalize=None, clip: bool | None = None, temperature=None):
        x = self.layer(x)
        x = x.softmax(1) if (self.normalize if normalize is None else normalize) else x
        x = x.clamp(-1e6, 1e6) if clip else x
        return x if temperature is None else x / temperature


def test_effective_defaults_are_measured_on_the_model():
    x = torch.randn(16, 8)
    q = quantize(Flagged(), [x], progress=False)
    assert torch.equal(q(x, True, clip=False), q(x))
    # `clip` changes no value of this input, and the attribute `temperature` is not the argument's default.
    for flags in ({"normalize": False}, {"clip": True}, {"temperature": 2.0}):
        with pytest.raises(DataError):
            q(x, **flags)


class Swapped(nn.Module):
    """`swap` changes no operation and no shape, so only the values show its effect."""

    def __init__(self, effective_default):
        super().__init__()
        self.first, self.second, self.effective_default = nn.Linear(8, 8), nn.Linear(8, 8), effective_default

    def forward(self, x, swap: bool | None = None):
        a, b = self.first(x), self.second(x)
        return b - a if (self.effective_default if swap is None else swap) else a - b


@pytest.mark.parametrize("effective_default", [False, True])
def test_flags_that_change_only_the_values_of_large_tensors_are_detected(effective_default):
    model = Swapped(effective_default)
    network = build(model, torch.randn(2, 2**12, 8))
    record_default_flags(model, {"": network})
    assert network.signature.default_flags == {"swap": [effective_default]}


def test_search_does_not_compute_large_tensors_for_each_flag():
    model = build_classifier(hidden_size=128)[0]
    network = build(model, {"input_ids": torch.randint(64, (2, 128))})
    with FlopCounterMode(display=False) as search:
        record_default_flags(model, {"": network})
    with FlopCounterMode(display=False) as call:
        model(torch.randint(64, (2, 128)))
    assert network.signature.default_flags["output_hidden_states"] == [False, None]
    assert search.get_total_flops() < 4 * call.get_total_flops()


class Selector(nn.Module):
    """Selects the rows whose first two features are nearly equal, which noise hardly ever has."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False)
        nn.init.eye_(self.layer.weight)

    def forward(self, x, return_dict=None, double=None):
        y = self.layer(x)
        rows = y[(y[:, 0] - y[:, 1]).abs() < 1e-6]
        if double and len(rows):
            rows = 2 * rows
        return rows if return_dict is False else {"rows": rows}


def test_flags_of_a_graph_with_selection_are_measured_on_inputs_that_select_rows(tmp_path):
    model, x = Selector(), torch.randn(16, 4)
    x[:8, 1] = x[:8, 0]
    q = quantize(model, [x], progress=False)
    assert list(q.parts) == [""]
    assert torch.equal(q(x, return_dict=True, double=False)["rows"], q(x)["rows"])
    for flags in ({"return_dict": False}, {"double": True}):
        with pytest.raises(DataError, match="fixed when a model is quantized"):
            q(x, **flags)
    q.save(tmp_path / "measured")
    vars(q.parts[""].signature)["default_flags"] = None
    q.save(tmp_path / "unmeasured")
    assert load(tmp_path / "measured").parts[""].signature.default_flags == {"return_dict": [True], "double": [False]}
    # `load` has only synthetic inputs. They select nothing, so they cannot show which values are the defaults.
    assert load(tmp_path / "unmeasured", model).parts[""].signature.default_flags == {}


def test_load_finds_the_flags_of_a_directory_that_lacks_them(tmp_path):
    model, batch = build_classifier()
    q = quantize(model, [batch], progress=False)
    vars(q.parts[""].signature)["default_flags"] = None
    q.save(tmp_path)
    assert torch.equal(load(tmp_path, build_classifier()[0])(**batch, return_dict=True).logits, q(**batch).logits)
