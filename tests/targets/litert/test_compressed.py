"""Dynamic layers, block-wise weights and weight-only quantization, in LiteRT itself."""

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch import nn

from quantizer.errors import MismatchError, OptionError
from quantizer.formats.tflite import flatbuffer
from quantizer.formats.tflite.session import LiteRtSession
from tests.helpers import measure_error, quantize, save_and_load
from tests.nets import Net, make_chain
from tests.targets.litert.kernel_rules import read_operators

pytestmark = pytest.mark.usefixtures("without_gradients")
LAYER_KINDS = {"FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL"}
VOCABULARY_SIZE, WIDTH = 800, 64


def export_model(model, x, output_directory, **options):
    """Return the quantized model and its file, having checked that they agree."""
    quantized = quantize(model.eval(), [x], target="litert", **options)
    (path,) = save_and_load(quantized, model, output_directory, x).export(output_directory / "model.tflite")
    expected, (actual,) = quantized(x), LiteRtSession(path)([x])
    errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.median() < 1e-5 and errors.max() < 0.01  # a value next to a tie may round the other way
    return quantized, path


def find_builtin_kinds(path):
    """Return the kinds of the operators that XNNPACK leaves to LiteRT's own kernels."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    # A delegate is listed after the operators that it replaces, so it becomes the producer of their outputs.
    producers = {index: operator for operator in interpreter._get_ops_details() for index in operator["outputs"]}
    kinds, pending = set(), [output["index"] for output in interpreter.get_output_details()]
    while pending:
        if operator := producers.pop(pending.pop(), None):
            kinds.add(operator["op_name"])
            pending.extend(operator["inputs"])
    return kinds - {"DELEGATE"}


def list_weight_types(path):
    layers = [operator for operator in read_operators(path) if operator.kind == "FULLY_CONNECTED"]
    return [flatbuffer.TYPE_NAMES[operator.inputs[1].type] for operator in layers]


def make_mlp(*sizes):
    return make_chain(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:], bias=False))


def make_language_model():
    def run_model(m, ids):
        x = m.table(ids)
        heads = m.qkv(m.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + m.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return m.head(m.final(x + m.down(F.gelu(m.up(x)))))

    sizes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}
    members = {name: nn.Linear(*size) for name, size in sizes.items()}
    members |= {"table": nn.Embedding(VOCABULARY_SIZE, WIDTH), "head": nn.Linear(WIDTH, VOCABULARY_SIZE, bias=False)}
    model = Net(run_model, norm=nn.LayerNorm(WIDTH), final=nn.RMSNorm(WIDTH), **members)
    model.head.weight = model.table.weight
    return model


@pytest.mark.parametrize(
    ("sizes", "bits", "block_size", "expected_types"),
    [
        ((64, 96, 10), 8, None, ["int8", "int8"]),
        ((64, 33, 1), 4, None, ["int4", "int8"]),  # rows of 33 weights do not start at byte boundaries
        ((64, 96, 1), 4, 32, ["int4", "int4"]),
        ((128, 64, 7), 2, 64, ["int4", "int4"]),
        ((128, 128, 7), 3, 128, ["int4", "int4"]),
        ((256, 256, 7), 4, 256, ["int4", "int4"]),
    ],
)
def test_xnnpack_runs_dynamic_layers(sizes, bits, block_size, expected_types, tmp_path):
    model, x = make_mlp(*sizes), torch.randn(16, 3, sizes[0]) * torch.tensor([0.01, 1, 30])[:, None]
    options = {"activation_bits": None, "block_size": block_size, "overrides": {"*": {"weight_bits": bits}}}
    quantized, path = export_model(model, x, tmp_path, **options)
    assert list_weight_types(path) == expected_types and not find_builtin_kinds(path)
    versions = {operator.version for operator in read_operators(path) if operator.kind == "FULLY_CONNECTED"}
    assert versions == {14 if block_size else 12}
    result = quantized.verify([x], path)
    assert result.ok and len(result.integer_layers) == 2 and "not Micro" in str(result), result
    assert "FULLY_CONNECTED" not in LiteRtSession(path).list_float_operators()


@pytest.mark.parametrize("table_bits", [4, 8])
def test_language_model_stores_its_tied_table_once(table_bits, tmp_path):
    model, ids = make_language_model(), torch.randint(VOCABULARY_SIZE, (16, 8))
    overrides = {"head": {"weight_bits": 4}} if table_bits == 4 else {}
    quantized, path = export_model(model, ids, tmp_path, weight_bits=4, block_size=32, overrides=overrides)
    assert list_weight_types(path) == ["int4"] * 4 + [f"int{table_bits}"]
    assert not find_builtin_kinds(path) & LAYER_KINDS and measure_error(quantized, model, ids) < 0.6 / table_bits
    tables = [
        x for operator in read_operators(path) for x in operator.inputs if list(x.shape) == [*model.head.weight.shape]
    ]
    assert len(tables) == 2 and tables[0].buffer == tables[1].buffer
    assert not quantized.verify([ids], path).float_layers


def test_convolutions_compute_in_float_on_int8_weights(tmp_path):
    convolutions = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.ConvTranspose2d(32, 256, 2, 2)
    model = make_chain(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 4))
    quantized, path = export_model(model, x := torch.randn(16, 3, 8, 8), tmp_path, activation_bits=None)
    assert not find_builtin_kinds(path) and path.stat().st_size < 1.4 * sum(map(torch.numel, model.parameters()))
    result = quantized.verify([x], path)
    assert result.ok and (result.float_layers, result.integer_layers) == (["0", "1", "2"], ["5"]), result


@pytest.mark.parametrize(("block_size", "is_dynamic"), [(32, True), (32, False), (None, True)])
def test_linear_layer_after_a_static_convolution(block_size, is_dynamic):
    model = make_chain(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 8))
    overrides = {"3": {"weight_bits": 4, "block_size": block_size, "dynamic": is_dynamic}}
    quantized = quantize(model, [x := torch.randn(16, 3, 6, 6)], target="litert", overrides=overrides)
    result = quantized.verify([x], model=model)
    assert result.ok and result.error < 0.1 and result.float_layers == ([] if is_dynamic else ["3"]), result


def test_unrolled_layer_dequantizes_each_matrix_once(tmp_path):
    model = Net(lambda m, x: m.head(m.gru(x)[0]), gru=nn.GRU(8, 16, batch_first=True), head=nn.Linear(16, 4))
    _, path = export_model(model, torch.randn(8, 5, 8), tmp_path, activation_bits=None)
    assert [operator.kind for operator in read_operators(path)].count("DEQUANTIZE") == 2


def test_verify_detects_a_changed_block_scale(tmp_path):
    x, overrides = torch.randn(16, 64), {"*": {"weight_bits": 4}}
    quantized, path = export_model(make_mlp(64, 32, 8), x, tmp_path, block_size=32, overrides=overrides)
    content = bytearray(path.read_bytes())
    content[content.index(quantized.parts[""].layers["0"].weight.scale.half().numpy().tobytes()) + 1] ^= 4
    path.write_bytes(content)
    with pytest.raises(MismatchError, match=r"0\.weight_scale"):
        quantized.deployed(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 4, "block_size": 16}, "no fast kernel for block_size=16. Use one of 32, 64"),
        ({"weight_bits": 4, "block_size": 64}, "must divide the 96 columns"),
        ({"block_size": 32}, "at most 4 bits"),
    ],
)
def test_slow_or_unsupported_blocks_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        quantize(make_mlp(96, 64, 8), [torch.randn(8, 96)], target="litert", **options)
