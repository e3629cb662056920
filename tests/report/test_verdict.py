"""The report's metrics fit each output, and describe new data."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer import DataError, load
from quantizer.metrics.output_error import OutputError
from quantizer.metrics.output_kinds import OutputHint, OutputKind
from quantizer.metrics.variance import VarianceObserver
from quantizer.resources.process_group import ProcessGroup
from tests.helpers import quantize
from tests.measure import compute_output_error
from tests.nets import Net, make_mlp, make_partitioned
from tests.samples import make_blurred_images

pytestmark = pytest.mark.usefixtures("without_gradients")


def build_head(postprocess, output_count=24, wrap=Net):
    body = make_mlp(16, output_count)
    body[-1].weight *= 30
    return wrap(lambda m, x: postprocess(m.body(x)), body=body)


def compute_kl_divergence(actual_logits, expected_logits):
    log_q, log_p = actual_logits.double().log_softmax(-1), expected_logits.double().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("postprocess", "kind", "to_logits"),
    [
        (lambda y: y, "logits", lambda y: y),
        (lambda y: {"logits": y + 100 * y[:, :1]}, "logits", lambda y: y["logits"]),
        (lambda y: y.softmax(1), "probabilities", torch.log),
        (lambda y: y.log_softmax(1), "log-probabilities", lambda y: y),
    ],
)
def test_distribution_metrics(postprocess, kind, to_logits, tmp_path):
    model, x = build_head(postprocess), torch.randn(2000, 16)
    quantized = quantize(model, [torch.randn(1024, 16)])
    (output,) = quantized.report.outputs
    actual, expected = to_logits(quantized(x)), to_logits(model(x))
    assert output.kind == kind and output.cosine is None and output.error < 0.05
    assert output.kl_divergence == pytest.approx(compute_kl_divergence(actual, expected), rel=0.5)
    assert output.top1_agreement == pytest.approx(
        (actual.argmax(1) == expected.argmax(1)).float().mean().item(), abs=0.06
    )
    assert str(quantized.report).startswith("Good: ") and "top-1 agreement" in quantized.report.verdict
    quantized.save(tmp_path)
    assert load(tmp_path).report.outputs == [output]


@pytest.mark.parametrize("wrap", [Net, make_partitioned])
@pytest.mark.parametrize("postprocess", [F.normalize, lambda y: {"text_embeds": y}], ids=["unit norm", "name"])
def test_embedding_metrics_with_common_direction(postprocess, wrap):
    model, x = build_head(postprocess, wrap=wrap), torch.randn(2000, 16)
    model.body[-1].bias += 8 * torch.randn(24)
    quantized = quantize(model, torch.randn(512, 16).split(4))
    actual, expected = (next(iter(y.values())) if isinstance(y, dict) else y for y in (quantized(x), model(x)))
    true_error = ((actual - expected).square().mean() / expected.var(0).mean()).sqrt().item()
    (output,) = quantized.report.outputs
    assert output.kind == "embedding" and output.error == pytest.approx(true_error, rel=0.35)
    assert 1 - output.cosine == pytest.approx(1 - F.cosine_similarity(actual, expected).mean().item(), rel=0.6)


def test_verdict_follows_worst_output(tmp_path):
    model = Net(
        lambda m, x: {"logits": m.first(x), "boxes": m.second(x) + 50}, first=make_mlp(), second=make_mlp(16, 4)
    )
    verdicts = [
        quantize(model, [torch.randn(256, 16)], overrides={"second.*": {"weight_bits": bits}}, finetune=None).report
        for bits in (8, 2)
    ]
    assert [report.verdict.split(":")[0] for report in verdicts] == ["Good", "Poor"]
    assert "boxes (values): error" in str(verdicts[1]) and "logits (logits): top-1" in str(verdicts[1])
    pytest.importorskip("matplotlib")
    verdicts[1].save(tmp_path / "report.html")
    assert verdicts[1].verdict in (tmp_path / "report.html").read_text()


def test_page_has_latency_after_export(tmp_path):
    pytest.importorskip("matplotlib")
    quantized, page = quantize(make_mlp(), [torch.randn(64, 16)]), tmp_path / "report.html"
    quantized.report.save(page)
    assert " ms " not in page.read_text()
    quantized.export(tmp_path / "model.onnx")
    quantized.report.save(page)
    assert " ms " in page.read_text()


@settings(max_examples=20)
@given(st.integers(2, 200), st.floats(0, 100), st.floats(0, 100))
def test_metrics_ignore_logit_shifts(class_count, float_shift, error_shift):
    expected, noise = torch.randn(2, 32, 5, class_count, dtype=torch.float64)
    shifts = torch.randn(2, 32, 5, 1, dtype=torch.float64)

    def measure_output(actual, expected):
        observer = VarianceObserver([OutputHint("logits", OutputKind.LOGITS)])
        observer.add([expected], len(expected))
        error = OutputError(observer.finalize(ProcessGroup()), with_metrics=True)
        error.add([actual], [expected], len(expected))
        return error.finalize(ProcessGroup()).outputs[0]

    unshifted, shifted_expected = measure_output(expected + 0.1 * noise, expected), expected + float_shift * shifts[0]
    shifted = measure_output(shifted_expected + 0.1 * noise + error_shift * shifts[1], shifted_expected)
    assert (shifted.error, shifted.kl_divergence) == pytest.approx((unshifted.error, unshifted.kl_divergence), rel=0.01)


def test_held_out_samples_set_no_range():
    x = torch.randn(64, 16).clamp(-2, 2)
    x[1, 0] = 2.8  # the second sample is held out
    assert quantize(make_mlp(), [x], equalize=False).report.activations[0].seen[1] <= 2


def test_clipped_held_out_samples_extend_ranges_and_uncertainty():
    model, x = make_mlp(), torch.randn(64, 16)
    x[1::8] *= 6
    quantized = quantize(model, [x])
    assert compute_output_error(quantized(x), model(x)) < 0.05 and quantized.report.uncertainty > 0.2
    assert "Held-out samples lay far outside" in str(quantized.report)


def test_clipping_of_a_small_channel_extends_the_ranges_without_a_search(monkeypatch):
    model, x = nn.Linear(16, 8), torch.randn(64, 16)
    x[:, 0] *= 100
    model.weight.data[:, 0] /= 100
    x[1::8, 1:] *= 8  # held out, and below the magnitude of channel 0
    monkeypatch.delattr("quantizer.finetune.ablation.Ablation.find_sensitive_quantizers")
    quantized = quantize(model, [x])
    assert compute_output_error(quantized(x), model(x)) < 0.05 and quantized.report.uncertainty > 0.1


def test_held_out_outliers_that_cause_no_error_start_no_second_round(monkeypatch):
    model = Net(lambda m, x, y: m.a(x) + m.b(y) / 100, a=nn.Linear(16, 8), b=nn.Linear(16, 8))
    x, y = torch.randn(2, 64, 16)
    y[1::8] *= 3  # held out
    monkeypatch.delattr("quantizer.pipeline.plan.Partition.with_fallbacks")
    assert quantize(model, [(x, y)], overrides={"a": {"weight_bits": 3}}).report.error > 0.05


def test_uncertainty_covers_heavy_tails():
    def draw_samples(count):
        return torch.distributions.StudentT(4.0).sample((count, 16))

    covered_count = 0
    for model in (make_mlp() for _ in range(12)):
        quantized, x = quantize(model, [draw_samples(256)], finetune=None), draw_samples(4000)
        covered_count += (
            abs(compute_output_error(quantized(x), model(x)) - quantized.report.error) <= quantized.report.uncertainty
        )
    assert covered_count >= 9


@pytest.mark.parametrize("index", [1, 4], ids=["held out", "fitted"])
@pytest.mark.parametrize("is_spike", [False, True], ids=["unnormalized", "spike"])
def test_outlier_sample_is_excluded(index, is_spike):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1)).eval()
    calibration, x = make_blurred_images(64), make_blurred_images(32)
    calibration[index] = (
        calibration[index].index_fill(2, torch.tensor([0]), 1e5) if is_spike else calibration[index] * 255
    )
    quantized = quantize(model, [calibration], max_error=0.05)
    assert (
        compute_output_error(quantized(x), model(x)) < 0.07
        and "Outliers were excluded" in quantized.report.decisions[0]
    )


def test_outlier_output_adds_no_variance():
    expected = torch.randn(64, 10)
    population = torch.cat([expected, 300 * torch.randn(1, 10)])
    assert compute_output_error(expected + 0.5 * torch.randn(64, 10), expected, population) == pytest.approx(
        0.5, rel=0.2
    )


def normalize_by_cubic_mean(m, x):
    hidden = m.first(x)
    return m.last(hidden * (hidden.abs().pow(3).mean(-1, keepdim=True) + 1e-6) ** (-1 / 3))


def test_float16_overflow_names_operation():
    model = Net(normalize_by_cubic_mean, first=nn.Linear(8, 32), last=nn.Linear(32, 4))
    with pytest.raises(DataError, match=r"pow.*float16, which overflows"):
        quantize(model, [torch.randn(128, 8) * 500], target="qnn")


def test_error_includes_float16_rounding():
    model = Net(lambda m, x: (m.body(x).cumsum(1) + 3000).sin(), body=make_mlp())
    errors = [quantize(model, [torch.randn(256, 16)], target=name).report.error for name in ("onnxruntime", "qnn")]
    assert errors[0] < 0.1 and errors[1] > 0.5
