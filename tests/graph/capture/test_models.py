"""Capture of model types, call signatures and dynamic sizes."""

import dataclasses
import math
import typing

import pytest
import torch
from torch import nn

from quantizer.errors import CaptureError, DataError, OptionError
from quantizer.graph import build
from tests.helpers import (
    QUANTIZE_MATMULS,
    build_checked,
    get_layer_names,
    list_ops,
    measure_error,
    quantize,
    run_model,
    run_onnxruntime,
    save_and_load,
)
from tests.nets import Net, make_chain, make_conv, make_small_cnn
from tests.samples import make_images

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Pair(typing.NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclasses.dataclass
class Result:
    pair: Pair
    extras: dict
    nothing: None = None


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, shift, gain, double: bool = False):
        return self.fc(x + shift) * gain * (2 if double else 1)


def make_keywords(count=4):
    return {"x": torch.randn(count, 4), "shift": torch.randn(count, 4), "gain": torch.rand(count, 3)}


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda m, x: torch.export.export(m, (x,)), id="program"),
        pytest.param(lambda m, x: torch.export.export(m, (x,)).module(), id="program's module"),
        pytest.param(lambda m, x: torch.fx.symbolic_trace(m), id="fx"),
        pytest.param(lambda m, x: torch.compile(m), id="compiled"),
    ],
)
def test_traced_models_give_the_same_graph(convert, tmp_path):
    model, x, other_batch = make_small_cnn(), make_images(), make_images(3)
    traced = convert(model, x)
    network = build(traced, x)
    assert list_ops(network) == ["Conv", "Relu", "AdaptiveAvgPool", "Reshape", "Linear"]
    torch.testing.assert_close(network(other_batch), model(other_batch))
    q = quantize(traced, [(make_images(16), torch.zeros(16))])
    assert (
        get_layer_names(q) == ["0", "5"]
        and measure_error(save_and_load(q, traced, tmp_path, other_batch), model, other_batch) < 0.05
    )


def test_decomposed_program_with_static_batch():
    model, x = make_small_cnn(), make_images()
    q = quantize(torch.export.export(model, (x,)).run_decompositions(), [x, make_images()])
    assert get_layer_names(q) == ["0", "5"] and measure_error(q, model, x) < 0.05


def test_program_with_keyword_arguments():
    model, kwargs = Keywords(), make_keywords()
    x = kwargs.pop("x")
    program = torch.export.export(model, (x,), {**kwargs, "double": True})
    q = quantize(program, [make_keywords(32)])
    torch.testing.assert_close(q(x, **kwargs, double=True), model(x, **kwargs, double=True), rtol=0, atol=0.1)
    with pytest.raises(DataError, match="exported with True"):
        quantize(program, [{**make_keywords(), "double": False}])


def test_program_in_training_mode_is_rejected():
    with pytest.raises(CaptureError, match=r"eval\(\)"):
        build(torch.export.export(make_small_cnn().train(), (make_images(),)), make_images())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot create TorchScript")
def test_torchscript_is_rejected_with_its_replacement():
    traced = torch.jit.trace(make_small_cnn(), make_images())
    with pytest.raises(OptionError, match=r"The model is TorchScript.*torch\.export"):
        quantize(traced, [make_images()])
    with pytest.raises(OptionError, match="The submodule inner is TorchScript"):
        quantize(Net(lambda m, x: m.inner(x), inner=traced), [make_images()])


def test_non_module_is_rejected():
    with pytest.raises(OptionError, match=r"nn\.Module"):
        build(lambda x: x, make_images())


@pytest.mark.parametrize(
    ("layer", "name", "shape"), [(nn.Linear(4, 3), "linear", (4,)), (make_conv(), "conv", (3, 8, 8))]
)
def test_single_layer_model(layer, name, shape):
    q = quantize(layer, [torch.randn(32, *shape)])
    assert get_layer_names(q) == [name] and measure_error(q, layer, torch.randn(8, *shape)) < 0.08


def test_positional_and_keyword_calls_are_equivalent():
    model, kwargs = Keywords(), make_keywords()
    network = build_checked(
        model, kwargs, tuple(kwargs.values()), dict(reversed(kwargs.items())), {**kwargs, "double": False}
    )
    with pytest.raises(DataError, match="double=True"):
        network(**kwargs, double=True)


def test_container_arguments_and_results(tmp_path):
    def forward(m, batch):
        y = m.fc(batch["pair"].left) + m.fc(batch["list"][0]) * batch["result"].extras["gain"]
        return Result(Pair(y, batch["pair"].right), {"best": [y.shape[1], (y * 2,)], "name": "logits"})

    def make_batch():
        pair = Pair(torch.randn(16, 4), torch.randint(5, (16,)))
        return ({"pair": pair, "list": [torch.randn(16, 4)], "result": Result(None, {"gain": 2.0})},)

    model, example = Net(forward, fc=nn.Linear(4, 3)), make_batch()
    q = quantize(model, [example, make_batch()], inputs=lambda batch: batch)
    result = save_and_load(q, model, tmp_path, example)(*example)
    assert list(q.parts) == [""] and measure_error(q, model, example) < 0.05
    assert (type(result), type(result.pair), result.nothing) == (Result, Pair, None)
    assert (result.extras["best"][0], result.extras["name"]) == (3, "logits")


def test_hugging_face_model_returns_its_cache(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()

    def make_text(count, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (count, 1))
        return {"input_ids": torch.randint(50, (count, length)), "attention_mask": mask.long()}

    q = quantize(
        model, [{**make_text(8, length), "labels": torch.zeros(8)} for length in (6, 9)], overrides=QUANTIZE_MATMULS
    )
    example = make_text(1, 12)
    actual, expected = save_and_load(q, model, tmp_path, example)(**example), model(**example)
    assert list(q.parts) == [""] and q.report.quantized_share == 1 and measure_error(q, model, example) < 0.1
    assert type(actual) is type(expected) and actual.loss is None and actual.past_key_values.get_seq_length() == 12


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_non_float32_dtypes(dtype):
    model = Net(lambda m, x: (y := m.cnn(x), y.float().softmax(1)), cnn=make_small_cnn()).to(dtype)
    q = quantize(model, [make_images(16)])
    assert list(q.parts) == [""] and measure_error(q, model, make_images().to(dtype)) < 0.05


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda m, x: m.conv(x).reshape(len(x), -1), id="len"),
        pytest.param(lambda m, x: m.conv(x) + m.conv.bias[:, None, None].expand(len(x), -1, -1, -1), id="expand"),
        pytest.param(lambda m, x: m.conv(x).mean((2, 3), keepdim=True).squeeze(), id="squeeze"),
        pytest.param(lambda m, x: m.conv(x) / x.shape[0], id="divide"),
        pytest.param(lambda m, x: m.conv(x) / int(x.shape[2]), id="int"),
    ],
)
@pytest.mark.parametrize("count", [1, 4])
def test_batch_size_is_dynamic_for_any_example(function, count):
    build_checked(Net(function, conv=make_conv()), make_images(count), make_images(1), make_images(2), make_images(7))


@pytest.mark.parametrize(("calibration_sizes", "test_sizes"), [([32], [17, 8, 5]), ([8, 20], [32, 8])])
def test_image_size_is_dynamic(calibration_sizes, test_sizes):
    model = make_chain(*(nn.Conv2d(3, 3, 3, 2, 1) for _ in range(3)), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    q = quantize(model, [make_images(8, size) for size in calibration_sizes])
    assert all(measure_error(q, model, make_images(2, size)) < 0.1 for size in test_sizes)


@pytest.mark.parametrize(("branch", "size"), [(lambda x: x.shape[2] > 10, 12), (lambda x: x.shape[3] == 1, 1)])
def test_untraced_size_branch_is_rejected(branch, size):
    network = build_checked(
        Net(lambda m, x: m.conv(x) * (2 if branch(x) else 1), conv=make_conv()), make_images(), make_images(2, 9)
    )
    with pytest.raises(DataError, match="do not fit"):
        network(make_images(2, size))


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [True, False])
def test_recurrent_sequence_length_is_dynamic(cell, batch_first):
    rnn = cell(4, 6, batch_first=batch_first, bidirectional=batch_first)
    model = Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=rnn, fc=nn.Linear(6 * (1 + batch_first), 3))
    q = quantize(model, [torch.randn(8, 5, 4), torch.randn(7, 9, 4)])
    assert list(q.parts) == [""] and measure_error(q, model, torch.randn(3, 11, 4)) < 0.05
    assert q.parts[""].batch_independent == batch_first
    assert q.report.quantized_share == 1


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_encoder_with_masks(batch_first, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first).eval()

    def make_batch(count, length):
        x = torch.randn(count, length, 8)
        padding = torch.arange(length) >= torch.randint(1, length + 1, (count, 1))
        causal = nn.Transformer.generate_square_subsequent_mask(length)
        return x if batch_first else x.transpose(0, 1), causal, torch.zeros(count, length).masked_fill(padding, -1e9)

    q, example = quantize(encoder, [make_batch(16, 5), make_batch(16, 7)], overrides=QUANTIZE_MATMULS), make_batch(3, 9)
    assert list(q.parts) == [""] and q.report.quantized_share == 1
    torch.testing.assert_close(q(*example), encoder(*example), rtol=0, atol=0.2)
    assert all(max(map(abs, activation.seen)) < 100 for activation in q.report.activations)
    (actual,) = run_onnxruntime(*q.export_onnx(tmp_path / "model.onnx"), *example)
    torch.testing.assert_close(actual, q(*example), rtol=0, atol=0.1)


def test_multihead_attention_with_a_padding_mask():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model = Net(lambda m, x, mask: m.attention(x, x, x, key_padding_mask=mask), attention=attention)
    example = (torch.randn(16, 5, 8), torch.arange(5) >= torch.randint(1, 6, (16, 1)))
    q = quantize(model, [example], overrides=QUANTIZE_MATMULS)
    assert list(q.parts) == [""] and q.report.quantized_share == 1 and measure_error(q, model, example) < 0.05


def test_cond_keeps_both_branches(tmp_path):
    model = Net(lambda m, x: torch.cond(x.mean() > 0, torch.sin, torch.cos, (m.conv(x),)), conv=make_conv())
    q = save_and_load(quantize(model, [make_images() + 1, make_images() - 1]), model, tmp_path, make_images())
    x = make_images()
    for shift, function in ((1, torch.sin), (-1, torch.cos)):
        assert (q(x + shift) - function(model.conv(x + shift))).abs().mean() < 0.02
    assert list(q.parts) == [""] and "cond" in q.report.floats[-1].reason


def test_near_ties_do_not_prevent_capture():
    model = Net(lambda m, x: m.norm(m.conv(x)).argmax(1), conv=make_conv(), norm=nn.BatchNorm2d(4))
    model.norm.bias.data = torch.full((4,), 1e4)  # few mantissa bits remain to distinguish the classes
    x = make_images(2, 64)
    assert 0.98 < (build(model, x)(x) == model(x)).float().mean() <= 1


def test_top_k_keeps_its_fields(tmp_path):
    model, x = Net(lambda m, x: m.fc(x).topk(2), fc=nn.Linear(4, 5)), torch.randn(32, 4)
    top_k = save_and_load(quantize(model, [x]), model, tmp_path, x)(x)
    assert (top_k.values - model(x).values).abs().max() < 0.05 and top_k.indices.dtype is torch.long


def test_random_operations_stay_random():
    model = Net(lambda m, x: m.fc(x) + torch.randn(3), fc=nn.Linear(4, 3))
    network, x = build(model, torch.randn(2, 4)), torch.randn(2, 4)
    assert not torch.equal(network(x), network(x))


def test_hooks_that_close_over_the_model():
    model = Net(lambda m, x: (m.body(x), m.kept["early"]), body=make_small_cnn(), kept={})
    model.body[2].register_forward_hook(lambda module, args, output: model.kept.update(early=output))
    q = quantize(model, [make_images(16)])
    assert not model.kept
    assert list(q.parts) == [""] and measure_error(q, model, make_images()) < 0.05


def test_outputs_share_no_memory_with_inputs_or_each_other():
    model, x = Net(lambda m, x: (x.clone()[:, :2], y := m.fc(x), y.clone()), fc=nn.Linear(4, 3)), torch.ones(1, 4)
    first, second, third = build(model, x)(x)
    first.zero_(), second.zero_()
    assert x.all() and torch.equal(third, run_model(model, x)[2])


def test_sizes_with_complex_expressions_are_static_until_they_vary():
    def pad_same(m, x):
        rows, columns = (max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
        return m.conv(nn.functional.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]))

    model = make_chain(*(Net(pad_same, conv=nn.Conv2d(3, 3, 3, 2)) for _ in range(4)))
    assert build_checked(model, make_images(2, 64), make_images(3, 64)).signature.shapes == [[None, 3, 64, 64]]
    assert measure_error(quantize(model, [make_images(8, 64), make_images(8, 49)]), model, make_images(2, 80)) < 0.05


def test_packed_sequences():
    def forward(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(m.embed(x), lengths, batch_first=True, enforce_sorted=False)
        return m.fc(m.rnn(packed)[1][0][-1])

    model = Net(forward, embed=nn.Linear(4, 4), rnn=nn.LSTM(4, 6), fc=nn.Linear(6, 3))
    first, second = ((torch.randn(16, length, 4), torch.randint(1, length, (16,))) for length in (5, 9))
    q = quantize(model, [first], inputs=lambda batch: batch)
    assert get_layer_names(q) == ["embed", "fc"] and measure_error(q, model, second) < 0.05


def test_recurrent_model_exports_with_dynamic_length(tmp_path):
    model = Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.LSTM(4, 6, batch_first=True), fc=nn.Linear(6, 3))
    q, x = quantize(model, [torch.randn(8, 5, 4), torch.randn(7, 9, 4)]), torch.randn(3, 11, 4)
    (actual,) = run_onnxruntime(*q.export_onnx(tmp_path / "model.onnx"), x)
    torch.testing.assert_close(actual, q(x), rtol=0, atol=0.02)
