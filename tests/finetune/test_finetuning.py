import statistics
from dataclasses import replace

import pytest
import torch
from torch import nn

from quantizer import OptionError, quantize
from quantizer.finetune import fitting
from quantizer.finetune.layer_reconstruction import LayerReconstruction, LayerSolution
from quantizer.finetune.solver_config import PRESETS, SolverConfig
from quantizer.finetune.solvers.ridge import Hessian
from tests.helpers import compute_fingerprint, measure_relative_error, measure_unseen_error, quantize_smooth
from tests.nets import InvertedResidual, Net
from tests.samples import make_smooth_images


def concatenate_weights(q):
    return torch.cat([layer.weight.int_data.flatten() for layer in q.parts[""].layers.values()])


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Tanh])
def test_finetuning_reduces_low_bit_error(activation):
    model = InvertedResidual(activation).eval()
    options = {"overrides": {"*": {"weight_bits": 4}}}
    assert measure_unseen_error(quantize_smooth(model, **options), model) < 0.65 * measure_unseen_error(
        quantize_smooth(model, finetune=None, **options), model
    )


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(8, 8, 3, groups=2), (8, 20)),
        (lambda: nn.Conv3d(8, 4, 2), (8, 4, 4, 4)),
        (lambda: nn.ConvTranspose2d(8, 4, 4, stride=2), (8, 5, 5)),
        (lambda: nn.ConvTranspose1d(8, 4, 3, groups=2), (8, 20)),
        (lambda: nn.Linear(24, 8), (10, 24)),
    ],
)
def test_each_layer_type_is_finetuned(layer, shape):
    model = nn.Sequential(layer()).eval()
    x = torch.randn(96, *[1] * len(shape)) + 0.2 * torch.randn(96, *shape)
    options = {"overrides": {"0": {"weight_bits": 3}}, "progress": False}
    tuned, baseline = (quantize(model, x[:64].split(8), finetune=mode, **options) for mode in ("fast", None))
    assert tuned.report.layers[0].finetuned
    assert (tuned(x[64:]) - model(x[64:])).norm() < 0.9 * (baseline(x[64:]) - model(x[64:])).norm()


def test_wide_layer_is_solved_in_blocks(monkeypatch):
    model, widths = InvertedResidual().eval(), []
    baseline = measure_unseen_error(quantize_smooth(model, weight_bits=3, activation_bits=16, finetune=None), model)
    hessian = Hessian.from_matrices
    monkeypatch.setitem(PRESETS, "fast", SolverConfig(block_size=50, scale_search_macs=0))
    monkeypatch.setattr(
        Hessian, "from_matrices", lambda matrices, *args: widths.append(matrices.shape[1]) or hessian(matrices, *args)
    )
    assert measure_unseen_error(quantize_smooth(model, weight_bits=3, activation_bits=16), model) < 0.7 * baseline
    assert max(widths) == 48


def test_harmful_fit_is_reverted(monkeypatch):
    model, solve = InvertedResidual().eval(), LayerReconstruction.solve

    def corrupt_solution(*args):
        solution = solve(*args)
        return LayerSolution(replace(solution.weight, int_data=solution.weight.int_data.flip(2)), solution.bias)

    monkeypatch.setattr(LayerReconstruction, "solve", corrupt_solution)
    q = quantize_smooth(model)
    assert not any(layer.finetuned for layer in q.report.layers)
    assert measure_unseen_error(q, model) < 0.04


def test_weight_of_inactive_input_is_preserved():
    model = nn.Sequential(nn.Linear(16, 8)).eval()
    x = torch.randn(128, 16) * (torch.arange(16) > 0)
    q = quantize(model, x.split(16), equalize=False, progress=False)
    layer = q.parts[""].layers["0"]
    assert (
        (layer.weight.int_data[:, 0] * layer.weight.scale - model[0].weight[:, 0]).abs() <= layer.weight.scale
    ).all()


def test_seed_determines_result():
    model = InvertedResidual().eval()
    first, again, other = (concatenate_weights(quantize_smooth(model, weight_bits=4, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.strided(2)
@pytest.mark.parametrize("count", [1, 8, 32])
@pytest.mark.parametrize("bits", [4, 8])
def test_few_samples_do_not_increase_error(count, bits):
    model = InvertedResidual().eval()
    tuned, baseline = (
        measure_unseen_error(quantize_smooth(model, count, weight_bits=bits, finetune=mode), model)
        for mode in ("fast", None)
    )
    assert tuned <= baseline


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_best_is_independent_of_gradient_mode(context):
    model, options = InvertedResidual().eval(), {"overrides": {"*": {"weight_bits": 2}}, "finetune": "best"}
    expected = compute_fingerprint(quantize_smooth(model, 128, **options))
    with context():
        assert compute_fingerprint(quantize_smooth(model, 128, **options)) == expected


@pytest.mark.slow
def test_best_has_less_error_than_fast_on_average():
    """The gain is smaller than the variation between models, so a single model may be worse."""
    ratios = []
    for model in (InvertedResidual().eval() for _ in range(8)):
        fast, best = (
            measure_unseen_error(quantize_smooth(model, 128, overrides={"*": {"weight_bits": 2}}, finetune=mode), model)
            for mode in ("fast", "best")
        )
        ratios.append(best / fast)
    assert statistics.geometric_mean(ratios) < 1 and sum(ratio < 1 for ratio in ratios) > len(ratios) / 2


@pytest.mark.parametrize("target", ["onnxruntime", "dpu"])
def test_final_output_variance_is_restored(target, monkeypatch):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    x, options = torch.randn(256, 16, 32), {"overrides": {"[02]": {"weight_bits": 2}}, "progress": False}

    def measure_variance_loss():
        q = quantize(model, x[:128].split(8), target=target, **options)
        return abs(1 - (q(x[128:]).std((0, 1)).norm() / model(x[128:]).std((0, 1)).norm()).item())

    restored = measure_variance_loss()
    monkeypatch.setattr(fitting, "MIN_RESTORING_GAIN", torch.inf)
    assert restored < 0.5 * measure_variance_loss()


@pytest.mark.parametrize("target", ["onnxruntime", "dpu"])
def test_bias_correction_without_finetuning(target, monkeypatch):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)).eval(), torch.randn(512, 32, 16)
    with torch.no_grad():
        model[2].weight.abs_()  # so that the units' shifts add up
    options = {"overrides": {"0": {"weight_bits": 2}}, "finetune": None, "progress": False}

    def measure_mean_error():
        q = quantize(model, x[:256].split(8), target=target, **options)
        assert not any(layer.finetuned for layer in q.report.layers)
        return (q(x[256:]) - model(x[256:])).mean((0, 1)).norm()

    corrected = measure_mean_error()
    monkeypatch.setattr(LayerReconstruction, "correct_bias", lambda self, solution: solution)
    assert corrected < 0.6 * measure_mean_error()


@pytest.mark.parametrize("bits", range(2, 9))
def test_weight_bits_apply_except_to_end_layers(bits):
    layers = quantize_smooth(InvertedResidual().eval(), 16, weight_bits=bits).parts[""].layers
    assert [layer.weight.bits for layer in layers.values()] == [8, bits, bits, bits, 8]
    for layer in layers.values():
        limit, int_data = 2 ** (layer.weight.bits - 1), layer.weight.int_data
        assert -limit <= int(int_data.min()) <= int(int_data.max()) < limit


def test_more_activation_bits_reduce_error():
    model = InvertedResidual().eval()
    errors = [measure_unseen_error(quantize_smooth(model, activation_bits=bits), model) for bits in (4, 8, 16)]
    assert errors[0] > 1.1 * errors[1] > 2 * errors[2]


def test_overrides_by_type_glob_and_path():
    overrides = {nn.Conv2d: {"weight_bits": 6}, "de*": {"weight_bits": 3}, "expand": {"skip": True}}
    q = quantize_smooth(InvertedResidual().eval(), 16, overrides=overrides | {"head": {"activation_bits": 16}})
    widths = {layer.name: (layer.weight_bits, layer.input_bits) for layer in q.report.layers}
    assert widths == {"stem.0": (6, 8), "depthwise.0": (3, 8), "project": (6, 8), "head": (6, 16)}
    assert "expand.0" in [entry.name for entry in q.report.floats]


def test_max_error_selects_mixed_bit_widths():
    model = InvertedResidual().eval()
    tight, loose = (quantize_smooth(model, activation_bits=16, max_error=limit) for limit in (0.015, 0.06))
    assert tight.report.error <= 0.015
    assert loose.report.error <= 0.06
    assert loose.report.size < tight.report.size
    assert len({layer.weight_bits for layer in loose.report.layers}) > 1
    with pytest.raises(OptionError, match="cannot be met"):
        quantize_smooth(model, 16, max_error=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bit": 4}, "Did you mean 'weight_bits'"),
        ({"weight_bits": 1}, "weight_bits must be one of"),
        ({"weight_bits": True}, "weight_bits must be one of"),
        ({"activation_bits": 6}, "4, 8, 16"),
        ({"target": "tflite"}, "onnxruntime"),
        ({"finetune": "slow"}, "finetune"),
        ({"memory_budget": "lots"}, "memory_budget"),
        ({"memory_budget": -1}, "memory_budget"),
        ({"overrides": {"head": {"bits": 4}}}, "Unknown override"),
        ({"overrides": ["head"]}, "overrides must be"),
        ({"max_size": "1MB", "max_error": 0.1}, "not both"),
        ({"device": "nowhere"}, "cannot be used"),
    ],
)
def test_invalid_option_is_rejected_before_reading_data(options, message):
    loader = iter([make_smooth_images(2)])
    with pytest.raises(OptionError, match=message):
        quantize(InvertedResidual(), loader, **options)
    assert next(loader, None) is not None


def test_progress_shows_layer_and_remaining_time(capsys):
    quantize(InvertedResidual().eval(), make_smooth_images(16).split(8))
    output = capsys.readouterr().err
    assert "Finetuning depthwise.0" in output
    assert "left" in output


def test_layer_after_top_k_is_fitted_to_its_float_weights():
    class Selecting(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.head = nn.Linear(16, 1), nn.Linear(16, 16)

        def forward(self, x):
            order = self.score(x).topk(200, dim=1).indices
            return self.head(x.gather(1, order.expand(-1, -1, 16)))

    model = Selecting().eval()
    layer = quantize(model, torch.randn(32, 256, 16).split(8), equalize=False, progress=False).parts[""].layers["head"]
    dequantized = layer.weight.int_data * layer.weight.scale[:, None]
    assert (dequantized - model.head.weight).norm() < 0.02 * model.head.weight.norm()


@torch.no_grad()
def test_tiny_residual_branch_is_not_fitted_beyond_its_output_range():
    def forward(m, x):
        y = m.stem(x)
        return m.head(y + m.branch(x))

    model = Net(forward, stem=nn.Linear(64, 8), branch=nn.Linear(64, 8), head=nn.Linear(8, 4))
    for parameter in model.branch.parameters():
        parameter *= 1e-6
    overrides = {"stem": {"weight_bits": 3}}  # an error that the branch could predict from `x`
    network = quantize(model, [torch.randn(512, 64)], target="litert", overrides=overrides).parts[""]
    input_scale = network.get_input_qparams(network.index_by_name()["branch"]).scale
    # XNNPACK crashes on a requantization factor of 256 or more.
    assert network.layers["branch"].weight.scale.max() * input_scale / network.qparams["branch"].scale < 1


@pytest.mark.parametrize("finetune", ["fast", None])
def test_fit_to_a_residual_sum_does_not_harm_a_small_class_token(finetune):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    # Its class tokens are initialized to zeros.
    ast = transformers.ASTModel(transformers.ASTConfig(**sizes, max_length=36, num_mel_bins=36))
    model = Net(lambda m, x: m.ast(x).pooler_output, ast=ast).eval()
    data, unseen = torch.randn(20, 36, 36).split(2), torch.randn(32, 36, 36)
    # A solution that is chosen by the absolute error of all tokens gives over 0.09.
    assert measure_relative_error(quantize(model, data, finetune=finetune), model, unseen) < 0.06


def test_few_tokens_with_a_large_inherited_error_do_not_decide_the_fit():
    errors = []
    for seed in range(4):
        torch.manual_seed(seed)
        # The softmax selects one channel, and noise switches it in about 1% of the tokens.
        layers = {"score": nn.Linear(16, 8), "head": nn.Linear(8, 4)}
        model = Net(lambda m, x: m.head((m.score(x) * 1000).softmax(-1)), **layers).eval()
        data, unseen = torch.randn(16, 300, 16).split(4), torch.randn(8, 300, 16)
        actual, expected = quantize(model, data, equalize=False)(unseen), model(unseen)
        errors.append((actual - expected).norm(dim=2).median() / expected.norm(dim=2).median())
    assert sum(errors) / len(errors) < 0.0044  # equal weights for all tokens give 0.0056


@pytest.mark.parametrize(("bits", "expected"), [(8, []), (4, [24])])
def test_only_a_layer_between_a_4_bit_input_and_a_relu_is_refined(bits, expected, monkeypatch):
    output_counts, refine = [], LayerReconstruction.refine_for_relu

    def record_refinement(problem, solution, limit):
        output_counts.append(solution.bias.numel())
        return refine(problem, solution, limit)

    monkeypatch.setattr(LayerReconstruction, "refine_for_relu", record_refinement)
    # The first two layers and the last one read 8 bits, and no ReLU follows the third.
    body = [nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 20), nn.Tanh(), nn.Linear(20, 24)]
    quantize(nn.Sequential(*body, nn.ReLU(), nn.Linear(24, 4)), [torch.randn(64, 8)], activation_bits=bits)
    assert output_counts == expected
