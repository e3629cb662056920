"""A target that the source does not know: signed activations with zero points, and fixed and shared parameters."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from quantizer import load, reference
from quantizer.calibration.target_hooks import TargetHooks
from quantizer.core import registry
from quantizer.core.qparams import Grid
from quantizer.core.registry import register_target
from quantizer.core.spec import Fixed, Free, Shared, TensorSpec
from quantizer.core.target import Sharing, Target
from quantizer.errors import ExportError, FormatError, OptionError
from quantizer.graph.ops import AVERAGES, CONCAT, CONV, LINEAR, MUL, SIGMOID
from tests.helpers import annotate_model, quantize, run_model, save_and_load
from tests.measure import compute_normalized_error
from tests.nets import Net, make_conv
from tests.samples import make_smooth_images


class Toy(Target):
    name = "toy"
    activations = TensorSpec(symmetric=False)
    weights = TensorSpec(per_channel=True, largest_code=127)
    max_activation_bits = 16
    rules = {CONV: Free(), LINEAR: Free(), MUL: Free(), SIGMOID: Fixed(0, 1), CONCAT: Sharing.FROM_OUTPUT}  # noqa: RUF012
    rules |= dict.fromkeys(AVERAGES, Sharing.FROM_INPUT)
    integer_only = True


@pytest.fixture(autouse=True)
def register_toy_target():
    register_target(Toy())


def build_gated_model():
    """The gate has fixed parameters and `stem` has other consumers, so the concat must requantize both."""

    def forward(m, x):
        x = m.stem(x).relu()
        gate = m.gate(x).sigmoid()
        return m.head(F.avg_pool2d(torch.cat([m.left(x * gate), m.right(x).relu(), gate, x], 1), 3))

    return Net(
        forward,
        stem=make_conv(3, 8),
        gate=make_conv(8, 8),
        left=make_conv(8, 4),
        right=make_conv(8, 4),
        head=make_conv(24, 5),
    )


@pytest.mark.parametrize("options", [{}, {"finetune": None}, {"overrides": {"left": {"activation_bits": 16}}}], ids=str)
def test_custom_target_round_trip(options, tmp_path):
    model, x = build_gated_model(), make_smooth_images(16, seed=1)
    quantized = quantize(model, make_smooth_images(64).split(8), target="toy", **options)
    network = save_and_load(quantized, model, tmp_path, x).parts[""]
    qparams, nodes = network.qparams, network.index_by_name()
    assert compute_normalized_error(*run_model(quantized, x), *run_model(model, x)) < 0.03
    assert all(item.signed for item in qparams.values()) and qparams["relu"].zero_point == -128
    assert qparams["sigmoid"] == Grid(1 / 256, -128, 8, signed=True)
    input_qparams = {network.find_qparams(node) for node in nodes["concat"].all_input_nodes}
    assert input_qparams == {qparams["concat"]} == {qparams["avg_pool"]} and qparams["concat"].zero_point != 0
    assert qparams["relu"] != qparams["concat"]
    assert max(layer.weight.int_data.int().abs().max() for layer in network.layers.values()) == 127
    assert "Target toy" in str(quantized.report) and not quantized.report.floats
    differences = (reference.run(tmp_path / "saved", x)[0] - quantized(x).numpy()) / qparams["head"].scale
    assert abs(differences).max() < 1.01 and abs(differences).mean() < 0.02


def test_tensor_specs_follow_rules():
    annotation = annotate_model(build_gated_model(), make_smooth_images(2), "toy")
    nodes = annotation.network.index_by_name()
    assert annotation.get_tensor_spec(nodes["relu"]).grid == annotation.get_tensor_spec(nodes["concat"]).grid == Free()
    assert annotation.get_tensor_spec(nodes["sigmoid"]).grid == Fixed(0, 1)
    for name in ("left", "relu@1", "sigmoid.for.concat", "relu.for.concat", "avg_pool"):
        assert annotation.get_tensor_spec(nodes[name]).grid == Shared(nodes["concat"])


def test_export_without_format_raises(tmp_path):
    quantized = quantize(build_gated_model(), [make_smooth_images(8)], target="toy")
    with pytest.raises(ExportError, match="toy target writes no file"):
        quantized.export_onnx(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_duplicate_target_name_raises():
    with pytest.raises(OptionError, match="already"):
        register_target(Toy())


def test_load_names_unregistered_target(tmp_path):
    quantize(build_gated_model(), [make_smooth_images(8)], target="toy").save(tmp_path)
    del registry._TARGETS["toy"]
    with pytest.raises(FormatError, match="target 'toy'"):
        load(tmp_path)


@given(st.sampled_from([4, 8, 16]), st.booleans(), st.floats(-100, 0), st.floats(0.01, 100))
def test_asymmetric_qparams_cover_range_and_zero(bits, signed, low, high):
    item = TensorSpec(bits, signed, symmetric=False).make_qparams((high - low) / (2**bits - 1), low)
    assert item.value_range == pytest.approx((low, high), abs=0.51 * item.scale)
    assert item.quant_range[0] <= item.zero_point <= item.quant_range[1]


def test_only_targets_mention_target_names():
    """The default of `target=` and the entry points for Vitis AI are the exceptions."""
    from tests.graph.capture.test_private_api import ROOT, SOURCE

    target_name = re.compile("|".join(f'"{name}"' for name in registry.TARGET_NAMES))
    import_of_extra = re.compile(
        r"\b(import_extra|requirement = )\(.*?\)"
    )  # packages and extras share their targets' names
    texts = {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in SOURCE}
    found = {path for path, text in texts.items() if target_name.search(import_of_extra.sub("", text))}
    assert {path for path in found if not path.startswith(("quantizer/targets/", "quantizer/vitis/"))} == {
        "quantizer/options.py"
    }


def test_register_target_rejects_block_size():
    class Blockwise(Toy):
        name = "blockwise"
        weights = TensorSpec(per_channel=True, block_size=32)

    with pytest.raises(OptionError, match="block_size=32"):
        register_target(Blockwise())


# The members that `Target` had before any was renamed, apart from `name` and `activations`, which have no default.
RELEASED_MEMBERS = (
    "weights bias widest_activations narrowest_weights narrowest_activations widens_costliest rules narrow_ops "
    "fused_activations quantizes_skips adds_bias integer_only end_to_end has_float32 integer_gates whole_gates "
    "lstm_kernel costs formats float_layer_cost has_integer_form activation_spec weight_spec limit_weights bias_spec "
    "may_rescale adjust_factors adapt reference_kernels inspect file_format"
)


@pytest.mark.parametrize("old_name", [name for name in RELEASED_MEMBERS.split() if not hasattr(Target, name)])
def test_register_target_rejects_renamed_member(old_name):
    outdated_base = type("OutdatedBase", (Toy,), {old_name: None})
    with pytest.raises(OptionError, match=rf"'outdated' defines the obsolete member {old_name}\.") as caught:
        register_target(type("Outdated", (outdated_base,), {"name": "outdated"})())
    message = str(caught.value)
    new_name = re.search(r"Rename it to (\w+)", message)[1]
    assert hasattr(TargetHooks if "TargetHooks" in message else Target, new_name)
    assert "outdated" not in registry.TARGET_NAMES


@pytest.mark.parametrize("hook_name", [name for name in vars(TargetHooks) if not name.startswith("_")])
def test_register_target_rejects_hook_without_its_base_class(hook_name):
    members = {"name": "hooked", hook_name: getattr(TargetHooks, hook_name)}
    with pytest.raises(OptionError, match=rf"'hooked' defines {hook_name}, which is never called\..*TargetHooks"):
        register_target(type("Hooked", (Toy,), members)())
    register_target(type("Hooked", (Toy, TargetHooks), members)())
    assert "hooked" in registry.TARGET_NAMES


def test_register_target_accepts_current_and_custom_members():
    class Extended(Toy, TargetHooks):
        name = "extended"
        firmware_version = 2

        def adapt_network(self, network, annotation, layers):
            return []

    register_target(target := Extended())
    assert registry.find_target("extended") is target
