import ast
import json
import math
import re
import shlex
from collections import OrderedDict
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from quantizer import ExportError, load, quantize
from quantizer.report import Report, text
from quantizer.report.records import format_overrides

SPECIAL_NAME = '<script>alert("[x]*")<\\script> & $\\frac{$ {{7}}'


def build_model(middle="middle"):
    torch.manual_seed(0)
    layers = [("stem", nn.Linear(12, 24)), ("a", nn.ReLU()), (middle, nn.Linear(24, 24)), ("b", nn.Tanh())]
    return nn.Sequential(
        OrderedDict([*layers, ("late", nn.Linear(24, 24)), ("c", nn.ReLU()), ("fc", nn.Linear(24, 6))])
    )


def make_data():
    return [torch.randn(512, 12, generator=torch.Generator().manual_seed(1))]


@pytest.fixture(scope="module")
def quantized():
    overrides = {"*script*": {"weight_bits": 3}}
    return quantize(build_model(SPECIAL_NAME), make_data(), overrides=overrides, progress=False)


@pytest.mark.parametrize(
    "options",
    [{"weight_bits": 4}, {"activation_bits": 4}, {}, {"target": "tensorrt"}, {"target": "dpu"}, {"target": "openvino"}],
    ids=str,
)
def test_top_suggestion_lowers_error(options):
    before = quantize(build_model(), make_data(), progress=False, **options).report
    after = quantize(
        build_model(), make_data(), progress=False, overrides=before.suggestions[0].overrides, **options
    ).report
    assert after.error < before.error
    if options.get("target") in ("tensorrt", "dpu"):
        assert "activation_bits" not in str(before.suggestions)


def test_printed_suggestion_escapes_names(quantized):
    line = next(line for line in str(quantized.report).splitlines() if "overrides=" in line)
    overrides = ast.literal_eval(line.strip().removeprefix("overrides="))
    report = quantize(build_model(SPECIAL_NAME), make_data(), weight_bits=4, overrides=overrides, progress=False).report
    assert [layer.weight_bits for layer in report.layers] == [8, 8, 4, 8]


@given(st.text())
def test_overrides_literal_survives_python_and_shell(name):
    overrides = {name: {"skip": True}}
    assert ast.literal_eval(*shlex.split(f"'{format_overrides(overrides)}'")) == overrides


def test_page_is_offline_and_escapes_names(quantized, tmp_path):
    tags, urls, texts = [], [], []

    class PageParser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            urls.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            texts.append(data)

    quantized.report.save(tmp_path / "report.html")
    PageParser().feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "script" not in tags and SPECIAL_NAME in texts
    assert len(urls) > 1 and all(address.startswith("data:image/") for address in urls)
    assert any("no integer form" in piece for piece in texts)


def test_json_and_manifest_hold_same_report(quantized, tmp_path):
    quantized.report.save(tmp_path / "report.json")
    entry = json.loads((tmp_path / "report.json").read_text())
    assert entry.pop("error") == quantized.report.error
    assert entry.pop("suggestions")[0]["overrides"] == quantized.report.suggestions[0].overrides
    assert Report.from_dict(entry) == quantized.report
    quantized.save(tmp_path / "saved")
    assert load(tmp_path / "saved").report == replace(quantized.report, seconds=None, peak_memory=None)
    with pytest.raises(ExportError, match="html"):
        quantized.report.save(tmp_path / "report.pdf")


def test_shares_sum_to_one_and_rank_low_bit_layer_first(quantized):
    shares = quantized.report.shares
    assert sum(share for _, share in shares) == pytest.approx(1, abs=1e-3)
    assert shares[0][0].name == SPECIAL_NAME and shares[0][1] > 0.4


def test_histograms_count_every_value(quantized):
    first = quantized.report.activations[0]
    assert sum(first.histogram) == pytest.approx((512 - quantized.report.parts[0].held_out) * 12, rel=0.01)


def test_large_report_is_truncated(quantized):
    part, names = quantized.report.parts[0], [f"blocks.{index}.conv" for index in range(100)]
    layers = [replace(part.layers[0], name=name, impact=index / 5000) for index, name in enumerate(names)]
    floats = [replace(part.floats[0], name=name) for name in names]
    decisions = [f"Kept in: {', '.join(names)}.", *(f"Something about {name}." for name in names), "\x1b[2J"]
    report = replace(quantized.report, parts=[replace(part, layers=layers, floats=floats)], decisions=decisions)
    lines = repr(report).splitlines()
    assert len(lines) < 55 and max(map(len, lines)) <= 120
    assert any(line.startswith(names[-1]) for line in lines) and "and 97 more" in str(report)
    complete = text.render_text(report, complete=True)
    assert all(f"\n{name} " in complete for name in names) and "\x1b" not in complete
    assert "Kept in: blocks.0.conv," in str(report) and "[...]" in str(report)
    assert decisions[0] in " ".join(complete.split())


def test_one_sample_gives_unknown_error(tmp_path):
    for options in ({}, {"overrides": {"*": {"skip": True}}}):
        report = quantize(nn.Linear(4, 2, bias=False), [torch.randn(1, 4)], progress=False, **options).report
        assert math.isnan(report.error) and report.uncertainty is None
        assert re.search(r"Output error +unknown", str(report))
        report.save(tmp_path / "report.html")
        report.save(tmp_path / "report.json")
        assert "unknown" in (tmp_path / "report.html").read_text()
        assert json.loads((tmp_path / "report.json").read_text())["error"] is None
