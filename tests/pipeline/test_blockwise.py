"""Block-wise weights and weight-only quantization, from the options to the file in its runtime."""

import json

import onnx
import pytest
import torch
from torch import nn

from quantizer import FormatError, OptionError, load
from quantizer.formats.sessions import OpenVinoSession
from tests.helpers import compute_fingerprint, measure_error, quantize, save_and_load
from tests.measure import compute_relative_error
from tests.nets import Net, make_small_cnn
from tests.samples import make_smooth_images

pytestmark = pytest.mark.usefixtures("without_gradients")
VOCABULARY = 600


def make_decoder(width=64):
    """Return a language model with a tied head, whose hidden channels are correlated."""

    def forward(m, ids):
        x = m.table(ids)
        x = x + m.down(nn.functional.gelu(m.up(m.norm(x))))
        return m.head(m.final(x))

    layers = {"up": nn.Linear(width, 2 * width), "down": nn.Linear(2 * width, width, bias=False)}
    norms = {"norm": nn.LayerNorm(width), "final": nn.RMSNorm(width)}
    model = Net(
        forward, table=nn.Embedding(VOCABULARY, width), head=nn.Linear(width, VOCABULARY, False), **layers, **norms
    )
    model.table.weight.data = (torch.randn(VOCABULARY, 6) @ torch.randn(6, width) + 0.5 * model.table.weight.data) / 16
    model.head.weight = model.table.weight
    return model


def make_ids(count=48, length=24):
    return torch.randint(VOCABULARY, (count, length))


def list_op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def get_weights(quantized):
    network = quantized.parts[""]
    return {name: layer.weight for name, layer in network.layers.items()} | network.matrices


@pytest.mark.parametrize(
    ("target", "bits", "block_size", "width"),
    [
        ("onnxruntime", 4, 32, 64),
        ("onnxruntime", 4, 16, 40),  # an odd number of blocks, the last one partial
        ("onnxruntime", 2, 16, 64),
        ("onnxruntime", 6, 64, 120),
        ("onnxruntime", 8, 32, 64),
        ("openvino", 4, 32, 64),
        ("openvino", 7, 16, 48),
    ],
)
def test_file_and_saved_directory_equal_simulation(target, bits, block_size, width, tmp_path):
    model, ids = make_decoder(width), make_ids(4, 9)
    overrides = {"head": {"weight_bits": bits}}
    quantized = quantize(
        model, [make_ids()], target=target, weight_bits=bits, block_size=block_size, overrides=overrides
    )
    for weight in get_weights(quantized).values():
        assert (weight.bits, weight.block_size) == (bits, block_size)
        assert -(2 ** (bits - 1)) <= weight.int_data.min().item() < weight.int_data.max().item() < 2 ** (bits - 1)
    (path,) = save_and_load(quantized, model, tmp_path, ids).export(tmp_path / "model.onnx")
    onnx.checker.check_model(path)
    assert compute_relative_error(quantized.deployed(path)(ids), quantized(ids)) < 0.002
    assert measure_error(quantized, model, ids) < 2.2 / 2**bits + 0.005
    weight_count = sum(x.numel() for x in model.parameters())  # which counts the tied table once
    assert path.stat().st_size < 1.25 * weight_count * ((0.5 if bits <= 4 else 1) + 5 / block_size) + 12_000
    if target == "onnxruntime":
        assert list_op_types(path).count("MatMulNBits") == 3 and not quantized.verify([ids], path).float_layers


def test_tied_table_keeps_8_bits_by_default():
    weights = get_weights(quantize(make_decoder(), [make_ids()], weight_bits=4, block_size=32))
    forms = {name: (weight.bits, weight.block_size) for name, weight in weights.items()}
    assert forms == {"up": (4, 32), "down": (4, 32), "head": (8, None), "head.weight": (8, None)}
    assert torch.equal(weights["head"].int_data, weights["head.weight"].int_data)


@pytest.mark.parametrize(
    "overrides",
    [{"head": {"weight_bits": 3}}, {"head": {"weight_bits": 3}, "up": {"skip": True}, "down": {"skip": True}}],
)
def test_finetuning_beats_nearest_rounding(overrides):
    model, ids, unseen = make_decoder(), make_ids(96), make_ids()
    options = {"weight_bits": 3, "block_size": 32, "overrides": overrides}
    fitted, nearest = (quantize(model, [ids], finetune=mode, **options) for mode in ("fast", None))
    assert measure_error(fitted, model, unseen) < 0.9 * measure_error(nearest, model, unseen)


def test_blocks_confine_large_weights():
    model = Net(lambda m, x: m.layer(x), layer=nn.Linear(256, 32))
    model.layer.weight.data[:, 0] *= 30
    x, options = torch.randn(256, 256), {"overrides": {"layer": {"weight_bits": 4}}, "equalize": False}
    x[:, 0] /= 30
    blocks, rows = (quantize(model, [x], block_size=size, **options) for size in (16, None))
    assert measure_error(blocks, model, x) < 0.6 * measure_error(rows, model, x)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt"])
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_only(target, bits, tmp_path):
    model, ids = make_decoder(40), make_ids(4, 9)
    quantized = quantize(model, [make_ids()], target=target, weight_bits=bits, activation_bits=None)
    (path,) = quantized.export(tmp_path / "model.onnx")
    assert not quantized.report.activations and "QuantizeLinear" not in list_op_types(path)
    assert compute_relative_error(quantized.deployed(path)(ids), quantized(ids)) < 0.002
    assert path.stat().st_size < sum(x.numel() for x in model.parameters()) * 1.7 + 12_000


def test_simulation_includes_the_input_rounding_of_the_runtime():
    """A large input channel with zero weights costs no accuracy in float, and much in ONNX Runtime's kernel."""
    model, x = Net(lambda m, x: m.layer(x), layer=nn.Linear(64, 32)), torch.randn(128, 64)
    model.layer.weight.data[:, 0], x[:, 0] = 0, 200 * x[:, 0]
    options = {"activation_bits": None, "equalize": False}
    rounded, exact = (
        quantize(model, [x], overrides=overrides, **options) for overrides in ({}, {"*": {"dynamic": False}})
    )
    assert measure_error(rounded, model, x) > 5 * measure_error(exact, model, x)
    for quantized in (rounded, exact):
        assert compute_relative_error(quantized.deployed()(x), quantized(x)) < 0.002


def test_float_compute_on_blocks(tmp_path):
    model, ids = make_decoder(40), make_ids(4, 9)
    overrides = {"*": {"dynamic": False}, "head": {"weight_bits": 4}}
    quantized = quantize(model, [make_ids()], weight_bits=4, block_size=16, overrides=overrides)
    assert compute_relative_error(quantized.deployed()(ids), quantized(ids)) < 1e-5


def test_convolutions_have_no_blocks():
    model, x = make_small_cnn(), make_smooth_images(32)
    with_blocks, without_activations = quantize(model, [x], block_size=32), quantize(model, [x], activation_bits=None)
    assert all(bool(weight.block_size) == (weight.int_data.ndim == 2) for weight in get_weights(with_blocks).values())
    assert with_blocks.report.activations and not without_activations.report.activations
    for quantized in (with_blocks, without_activations):
        assert quantized.verify([x], model=model).ok and measure_error(quantized, model, x) < 0.03


def test_first_convolution_keeps_8_bits():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(1152, 4))
    layers = quantize(model, [make_smooth_images(8)], weight_bits=4, block_size=32).report.layers
    assert (layers[0].weight_bits, layers[1].weight_bits) == (8, 4)


def test_overrides_set_block_sizes():
    overrides = {"up": {"block_size": None}, "down": {"block_size": 16}, "table": {"block_size": 64}}
    weights = get_weights(quantize(make_decoder(), [make_ids()], block_size=32, overrides=overrides))
    assert {name: x.block_size for name, x in weights.items()} == {
        "up": None,
        "down": 16,
        "head": 64,
        "head.weight": 64,
    }


def test_limits_cover_blocks(tmp_path):
    model, ids = make_decoder(128), make_ids()
    quantize(model, [ids], block_size=16).save(tmp_path / "full")
    full_size = sum(path.stat().st_size for path in (tmp_path / "full").iterdir())
    quantize(model, [ids], block_size=16, max_size=int(0.7 * full_size)).save(tmp_path / "small")
    assert 0.6 * full_size < sum(path.stat().st_size for path in (tmp_path / "small").iterdir()) <= 0.7 * full_size
    limited = quantize(model, [ids], block_size=16, max_error=0.08)
    assert limited.report.error <= 0.08 and max(x.bits for x in get_weights(limited).values()) < 8


def test_checkpoint_restores_blocks(tmp_path):
    model, ids, options = make_decoder(), make_ids(), {"weight_bits": 4, "block_size": 32, "checkpoint": tmp_path}
    first, second = (quantize(model, [ids], **options) for _ in range(2))
    assert compute_fingerprint(first) == compute_fingerprint(second) and torch.equal(first(ids), second(ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 96}, "no fast kernel for block_size=96. Use one of 16, 32"),
        ({"block_size": 0}, "positive integer"),
        ({"overrides": {"up": {"block_size": 8}}}, "block_size=8"),
        ({"overrides": {"norm": {"block_size": 32}}}, "would do nothing"),
        ({"block_size": 32, "target": "dpu"}, "no block-wise weights"),
        ({"block_size": 64, "target": "openvino"}, "must divide the 96 columns .* Pass block_size=32"),
        ({"activation_bits": None, "target": "qnn"}, "computes in integers"),
    ],
)
def test_unsupported_settings_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        quantize(make_decoder(96), [make_ids()], **options)


@pytest.mark.parametrize("block_size", [0, 16, 2**40, "32"])
def test_load_rejects_wrong_block_size(block_size, tmp_path):
    quantize(make_decoder(), [make_ids(8)], block_size=32).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["parts"][0]["layers"]["up"]["block_size"] = block_size
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(FormatError):
        load(tmp_path)


@pytest.mark.parametrize("options", [{"block_size": 32}, {"activation_bits": None}])
def test_openvino_keeps_4_bit_weights(options, tmp_path):
    overrides = {"up": {"weight_bits": 4}, "head": {"weight_bits": 4}}
    quantized = quantize(
        make_decoder(), [make_ids(8)], target="openvino", weight_bits=4, overrides=overrides, **options
    )
    (path,) = quantized.export(tmp_path / "model.onnx")
    ops = OpenVinoSession(path)._model.get_runtime_model().get_ops()
    layers = [op for op in ops if op.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
    assert [op.get_input_element_type(1).bitwidth for op in layers] == [4, 4, 4]
