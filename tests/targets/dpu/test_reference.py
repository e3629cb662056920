from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from quantizer import DataError, ExportError, FormatError, reference, vitis
from quantizer.core.qparams import Grid
from quantizer.graph.ops import OPS, SAVED_FUNCTIONS
from quantizer.reference import operations, windows
from quantizer.reference.fixed_point import FixedPoint
from quantizer.targets.dpu.reference import DPU_KERNELS
from tests.nets import Net, fit_batch_norms
from tests.targets.dpu.common import REFERENCE_DIRECTORY, load_reference_data, load_reference_model, quantize_for_dpu


def test_output_matches_vitis_ai(tmp_path):
    x = load_reference_data("input")
    vitis.read_files(REFERENCE_DIRECTORY, load_reference_model(), x).save(tmp_path)
    np.testing.assert_array_equal(reference.run(tmp_path, x.numpy())[0], load_reference_data("output"))


def test_every_tensor_matches_simulation(deep, tmp_path):
    network, x = deep[1].parts[""], torch.randn(3, 3, 40, 40)
    deep[1].save(tmp_path / "model")
    (output,) = reference.run(tmp_path / "model", x.numpy(), dump=tmp_path / "dump")
    simulated, nodes = {}, network.index_by_name()
    (expected,) = network.run([x], {nodes[n]: lambda value, n=n: simulated.update({n: value}) for n in network.qparams})
    np.testing.assert_array_equal(output, expected)
    assert len(np.unique(output)) > 10
    assert {path.name for path in (tmp_path / "dump").iterdir()} == {f"{name}.npy" for name in simulated}
    for name, value in simulated.items():
        int_data = np.load(tmp_path / "dump" / f"{name}.npy")
        assert int_data.dtype == np.int8
        np.testing.assert_array_equal(int_data * network.qparams[name].scale, value)


def run_mixed_ops(model, x):
    x = F.avg_pool2d(model.prelu(model.stem(F.pad(x, (1, 0, 0, 1)))), 3, 1, 1)
    left, right = F.relu(model.norm(x)).chunk(2, 1)
    x = torch.cat([F.hardtanh(model.left(left), -0.3, 0.7), F.silu(model.right(right)), x], 1)
    x = x * F.hardsigmoid(model.gate(x.mean((2, 3), keepdim=True)))
    x = F.interpolate(F.max_pool2d(x, 3, 2, ceil_mode=True), scale_factor=2) - F.leaky_relu(model.up(x[:, :, ::2, ::2]))
    x = F.pixel_shuffle(model.mix(x * 0.75 + 0.5), 2).permute(0, 2, 3, 1)
    return model.head(x.reshape(x.size(0), -1, 8)), x


def test_mixed_operations_are_exact(tmp_path):
    convs = {"stem": (3, 4, 2), "left": (2, 2, 1), "right": (2, 2, 1), "gate": (8, 8, 1), "mix": (8, 8, 1)}
    others = {"up": nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=2), "norm": nn.BatchNorm2d(4), "prelu": nn.PReLU(4)}
    x = torch.randn(16, 3, 8, 8)
    model = Net(
        run_mixed_ops, **{name: nn.Conv2d(*sizes) for name, sizes in convs.items()}, **others, head=nn.Linear(8, 3)
    )
    quantized = quantize_for_dpu(fit_batch_norms(model, x), x, overrides={"mix": {"weight_bits": 5}})
    quantized.save(tmp_path)
    for actual, expected in zip(reference.run(tmp_path, x.numpy()), quantized(x), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt"])
def test_other_targets_agree_within_one_unit(target, tmp_path):
    def run_residual(model, x):
        x = F.max_pool2d(F.relu(model.stem(x)), 2)
        x = F.relu(x + model.project(F.silu(model.depthwise(x))))
        return model.head(F.adaptive_avg_pool2d(x, 1).flatten(1))

    convs = {"stem": nn.Conv2d(3, 8, 3), "depthwise": nn.Conv2d(8, 8, 3, 1, 1, groups=8), "project": nn.Conv2d(8, 8, 1)}
    x = torch.randn(16, 3, 12, 12) * torch.tensor([30, 1, 0.1]).view(3, 1, 1)
    quantized = quantize_for_dpu(Net(run_residual, **convs, head=nn.Linear(8, 10)), x, target=target)
    quantized.save(tmp_path)
    expected = quantized(x).numpy()
    assert np.abs(reference.run(tmp_path, x.numpy())[0] - expected).max() <= np.ptp(expected) / 255


def test_unsupported_operations_are_named(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Softmax(1), nn.Linear(4, 2)).eval()
    quantize_for_dpu(model, torch.randn(8, 4), overrides={"4": {"skip": True}}).save(tmp_path)
    with pytest.raises(ExportError, match=r"LayerNorm \(1\), Softmax \(3\), Linear with float weights \(4\)"):
        reference.run(tmp_path, np.zeros((1, 4), np.float32))


def test_invalid_inputs_and_directories_raise(small, tmp_path):
    x = load_reference_data("input").numpy()
    with pytest.raises(FormatError, match="not a saved model"):
        reference.run(tmp_path, x)
    small[1].save(tmp_path)
    cases = {"takes 1 array": (x, x), "do not fit": (x[:, :2],), "finite": (x * np.nan,), "floats": (x.astype(int),)}
    for message, arrays in cases.items():
        with pytest.raises(DataError, match=message):
            reference.run(tmp_path, *arrays)


@given(st.integers(-(2**31), 2**31), st.integers(-8, 70), st.booleans())
def test_shifts_round_exactly(value, shift, tie):
    value = (2 * value + 1) << (shift - 1) if tie and 0 < shift < 25 else value
    exact, half = Fraction(value) / Fraction(2) ** shift, Fraction(1, 2)
    away = int(abs(exact) + half) * (1 if exact > 0 else -1)
    for rounding, expected in {"half_up": (exact + half) // 1, "half_even": round(exact), "half_away": away}.items():
        assert FixedPoint(np.array([value]), 1.0).rescale(2.0**shift, rounding).item() == expected


@given(st.integers(-(2**59), 2**59), st.floats(1e-9, 1))
def test_multipliers_never_overflow(value, ratio):
    assert FixedPoint(np.array([value]), ratio).rescale(1.0).item() == pytest.approx(
        value * ratio, rel=2e-7, abs=0.51 + 1e-7 * abs(value * ratio)
    )


@settings(max_examples=60)
@given(*(st.integers(1, maximum) for maximum in (3, 3, 3, 2, 2)), st.integers(0, 2), st.booleans(), st.booleans())
def test_windows_match_torch(rank, kernel, stride, dilation, groups, padding, ceil_mode, include):
    x = torch.randint(-128, 128, (2, 4, *(7, 6, 5)[:rank])).double()
    weight = torch.randint(-128, 128, (4, 4 // groups, *[kernel] * rank)).double()
    ints, (k, s, p, d) = (
        (x.long().numpy(), weight.long().numpy()),
        ([n] * rank for n in (kernel, stride, padding, dilation)),
    )
    extra = [stride - 1] * rank
    expected = torch.convolution(x, weight, None, s, p, d, False, [0] * rank, groups)
    np.testing.assert_array_equal(windows.convolve(*ints, s, p, d, groups), expected)
    expected = torch.convolution(x, weight, None, s, p, d, True, extra, groups)
    np.testing.assert_array_equal(windows.convolve_transposed(*ints, s, p, d, extra, groups), expected)
    sums, counts = windows.adaptive_sum_pool(ints[0], k)
    np.testing.assert_allclose(sums / counts, getattr(F, f"adaptive_avg_pool{rank}d")(x, k), atol=1e-9)
    assume(2 * padding <= kernel)
    expected = getattr(F, f"max_pool{rank}d")(x, k, s, p, d, ceil_mode)
    np.testing.assert_array_equal(windows.max_pool(ints[0], k, s, p, d, ceil_mode), expected)
    sums, counts = windows.sum_pool(ints[0], k, s, p, ceil_mode, include)
    np.testing.assert_allclose(sums / counts, getattr(F, f"avg_pool{rank}d")(x, k, s, p, ceil_mode, include), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("unflatten", (-1, [2, 3])),
        ("squeeze", ([0, 1],)),
        ("unsqueeze", (-2,)),
        ("transpose", (1, -1)),
        ("select", (2, -1)),
        ("narrow", (2, -3, 2)),
        ("split", (4, 3)),
        ("split_with_sizes", ([1, 3], 1)),
        ("unbind", (2,)),
        ("expand", ([2, 3, -1, -1, 6],)),
        ("repeat", ([2, 1, 1, 3],)),
        ("upsample_nearest2d", ([7, 11], None)),
        ("pad", ([1, 2, -1, 0], "constant", 3.0)),
        ("pad", ([1, 2, 2, 0], "reflect", None)),
        ("pad", ([1, 2, 2, 0], "replicate", None)),
        ("mean", ([1], False)),
    ],
)
def test_data_movement_matches_torch(name, args):
    x = torch.randint(-128, 128, (1, 4, 5, 6))
    actual = operations.KERNELS[OPS[name]](None, FixedPoint(x.numpy(), 0.5), *args)
    expected = getattr(torch.ops.aten, name)(x * 0.5, *args)
    for actual_item, expected_item in zip(
        *((actual, expected) if isinstance(actual, list) else ([actual], [expected])), strict=True
    ):
        np.testing.assert_array_equal(actual_item.dequantize(), expected_item.numpy(), strict=True)


TABLES = [
    (name, getattr(torch.ops.aten, name), operations.KERNELS[OPS[name]], 1)
    for name in ["sigmoid", "tanh", "silu", "mish", "gelu", "elu", "hardsigmoid", "hardswish"]
]
TABLES += [(name, SAVED_FUNCTIONS[name], kernel, 0) for name, kernel in DPU_KERNELS.items() if "hard" in name]


@pytest.mark.parametrize(("name", "function", "kernel", "max_difference"), TABLES, ids=[name for name, *_ in TABLES])
def test_tables_match_simulation(name, function, kernel, max_difference):
    """The DPU's own functions are exact. Others may differ from torch's in the last bit, and so by 1 at a tie."""
    args = [1.0] * 3 if name == "elu" else []
    for position in range(13):
        qparams, int_data = Grid(2.0**-position, 0, 8, True, "half_up"), np.arange(-128, 128)
        table = kernel(qparams, FixedPoint(int_data, qparams.scale, qparams), *args)
        expected = qparams.quantize_centered(function(torch.tensor(int_data).float() * qparams.scale, *args)).numpy()
        assert np.abs(table.int_data - expected).max() <= max_difference
