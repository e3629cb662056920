"""Models that cannot be captured whole. A part must never change what the model computes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from quantizer import load
from quantizer.errors import CaptureError, DataError, FormatError
from tests.helpers import get_layer_names, measure_error, quantize, run_model, run_onnxruntime, save_and_load
from tests.nets import Net, make_chain, make_conv
from tests.samples import make_images


def make_block(inputs=4):
    return make_chain(make_conv(inputs), nn.BatchNorm2d(4), nn.ReLU())


def make_branching(function, **members):
    """Return a model whose own code cannot be captured."""
    return Net(lambda m, x: function(m, x if x.abs().max() > 0 else -x), **members)


def make_routed():
    return Net(
        lambda m, x: (m.a if x.mean() > 0 else m.b)(m.stem(x)), stem=make_block(3), a=make_block(), b=make_block()
    )


def get_reasons(quantized):
    return {entry.name: entry.reason for entry in quantized.report.uncaptured}


def test_a_model_in_parts_runs_saves_loads_copies_and_exports(tmp_path):
    model, up, down = make_routed(), make_images(16) + 0.5, make_images(16) - 0.5
    quantized = quantize(model, [up, down])
    assert [part.name for part in quantized.report.parts] == ["stem", "a", "b"]
    assert get_layer_names(quantized) == ["stem.0", "a.0", "b.0"] and quantized.report.samples == 32
    assert "depends on the values" in get_reasons(quantized)["(the model)"]
    assert all(0 < measure_error(quantized, model, x) < 0.05 for x in (up, down))
    assert torch.equal(save_and_load(quantized, make_routed(), tmp_path, up)(down), quantized(down))
    assert torch.equal(copy.deepcopy(quantized)(up), quantized(up))
    with pytest.raises(FormatError, match="float model"):
        load(tmp_path / "saved")
    files = quantized.export_onnx(tmp_path / "model.onnx")
    assert [file.name for file in files] == ["model.stem.onnx", "model.a.onnx", "model.b.onnx"]
    x = make_images(3, 11)
    torch.testing.assert_close(run_onnxruntime(files[0], x)[0], quantized.parts["stem"](x), rtol=0, atol=0.1)


def test_a_branch_that_calibration_never_took_is_reported():
    model, down = make_routed(), make_images() - 0.5
    quantized = quantize(model, [make_images(16) + 0.5, make_images(16) + 0.1])
    assert "never called" in get_reasons(quantized)["b.0"] and measure_error(quantized, model, down) < 0.1


def run_through_numpy(m, x):
    return m.head(torch.from_numpy(np.flip(m.stem(x).detach().numpy(), 2).copy()))


def run_each_sample(m, x):
    return torch.cat([m.head(m.stem(sample[None])) for sample in x])


@pytest.mark.parametrize(
    "function",
    [
        run_through_numpy,
        run_each_sample,
        pytest.param(lambda m, x: m.head(m.stem(x)) * (2 if x.shape[0] == 1 else 1), id="batch of one"),
        pytest.param(lambda m, x: m.head(m.stem(x)) * (2 if len(x) > 20 else 1), id="large batch"),
        pytest.param(lambda m, x: m.head(m.stem(x)) * (2 if x.shape[2] > 8 else 1), id="image size"),
    ],
)
def test_host_model_keeps_its_control_flow(function):
    model = Net(function, stem=make_block(3), head=make_conv(4))
    quantized = quantize(model, [make_images(8), make_images(8, 10)])
    assert list(quantized.parts) == ["stem", "head"] and get_layer_names(quantized) == ["stem.0", "head"]
    assert all(measure_error(quantized, model, x) < 0.06 for x in (make_images(1), make_images(3, 12), make_images(24)))


def test_a_boolean_mask_between_layers_needs_no_parts():
    model = Net(lambda m, x: m.head((y := m.stem(x))[y.flatten(1).amax(1) > -1]), stem=make_block(3), head=make_conv(4))
    quantized = quantize(model, [make_images(8), make_images(8, 10)])
    assert list(quantized.parts) == [""] and get_layer_names(quantized) == ["stem.0", "head"]
    assert all(measure_error(quantized, model, x) < 0.06 for x in (make_images(1), make_images(3, 12), make_images(24)))


def test_nms_and_a_head_with_empty_inputs():
    nms = pytest.importorskip("torchvision.ops").nms

    def detect(m, x):
        rows = m.stem(x).flatten(2).mT.flatten(0, 1)
        keep = nms(torch.cat([rows[:, :2], rows[:, :2] + 1], 1), rows[:, 2], 0.5)
        return m.head(rows[keep if x.mean() > 0 else keep[:0]])

    quantized = quantize(Net(detect, stem=make_block(3), head=nn.Linear(4, 2)), [make_images() - 1, make_images() + 1])
    assert list(quantized.parts) == ["stem", "head"]
    assert len(quantized(make_images() - 1)) == 0 and len(quantized(make_images() + 1)) > 0


def keep_features(m, x):
    m.features = m.conv(x)
    return m.features.relu()


def record_size(m, x):
    m.size = x.shape[2]
    return m.conv(x)


def scale_input(m, x):
    return m.conv(x.mul_(3))


def append_to_input(m, maps):
    maps.append(m.conv(maps[0]))
    return maps[0]


def set_gain(m, x):
    m.inner.gain = float(x.shape[2])
    return m.inner(x)


@pytest.mark.parametrize(
    ("outer", "inner", "reason"),
    [
        (lambda m, x: m.inner(x) + m.inner.features, keep_features, "sets inner.features"),
        (lambda m, x: m.inner(x) * m.inner.size, record_size, "sets inner.size"),
        (lambda m, x: m.inner(x)[:, :3] + x, scale_input, "writes to its inputs"),
        (lambda m, x: (m.inner(maps := [x]), maps[1]), append_to_input, "writes to its inputs"),
        (set_gain, lambda m, x: m.conv(x) * m.gain, "sets its gain"),
    ],
)
def test_a_module_with_side_effects_stays_python(outer, inner, reason):
    model = make_branching(outer, inner=Net(inner, conv=make_conv()))
    quantized = quantize(model, [make_images(16), make_images(16, 6)])
    assert list(quantized.parts) == ["inner.conv"] and reason in get_reasons(quantized)["inner"]
    assert measure_error(quantized, model, make_images(3, 12)) < 0.05


def test_hooks_of_the_model_fire_once():
    model = make_branching(
        lambda m, x: (m.body(x), m.kept.pop()), body=make_chain(make_block(3), make_conv(4)), kept=[]
    )
    model.body[0].register_forward_hook(lambda module, args, output: model.kept.append(output))
    model.body[1].register_forward_hook(lambda module, args, output: output * 2)
    assert measure_error(quantize(model, [make_images(16)]), model, make_images()) < 0.05


def accumulate_total(m, x):
    m.total = m.total / 2 + m.conv(x).mean(0)
    return m.total


def count_calls(m, x):
    m.calls += 1
    return m.conv(x) * (1 if m.calls < 3 else -1)


@pytest.mark.parametrize("function", [accumulate_total, count_calls])
@pytest.mark.parametrize("buffers", [True, False])
def test_stateful_model_starts_from_the_original_state(function, buffers):
    model = Net(function, conv=make_conv(), **({} if buffers else {"total": 0, "calls": 0}))
    if buffers:
        model.register_buffer("total", torch.zeros(4, 8, 8))
        model.register_buffer("calls", torch.tensor(0))
    quantized = quantize(model, [make_images(16), make_images(16)])
    assert all(measure_error(quantized, model, make_images()) < 0.05 for _ in range(4))


def test_a_cache_does_not_split_the_model():
    def forward(m, x):
        if m.grid is None or m.grid.shape[0] != x.shape[3]:
            m.grid = torch.arange(x.shape[3])
        m.last = m.conv(x)
        return m.last + m.grid

    model = Net(forward, conv=make_conv(), grid=None)
    quantized = quantize(model, [make_images(16)])
    assert list(quantized.parts) == [""] and measure_error(quantized, model, make_images(2, 5)) < 0.05


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_shared_normalized_and_unhooked_modules(tmp_path):
    model = make_branching(
        lambda m, x: m.shared(m.shared(m.normed(x))[:, :, ::2]) * m.norm(m.gain),
        normed=nn.utils.weight_norm(make_conv()),
        shared=make_block(),
        norm=nn.LayerNorm(8),
        gain=nn.Parameter(torch.randn(8)),
    )
    quantized = quantize(model, [make_images(16)])
    assert list(quantized.parts) == ["normed", "shared"] and measure_error(quantized, model, make_images()) < 0.06
    model.gain.data.neg_()  # every weight comes from the saved directory
    save_and_load(quantized, model, tmp_path, make_images())


@pytest.mark.parametrize(("make", "parts"), [(make_routed, ["stem", "a"]), (lambda: make_block(3), [""])])
def test_evaluation_function_replaces_a_loader(make, parts):
    model, data, results = make(), [make_images(8) + 0.5, make_images(5) + 0.5], []

    @torch.inference_mode()
    def evaluate(recorded):
        results.extend(recorded.eval()(x) for x in data)

    quantized = quantize(model, evaluate)
    assert list(quantized.parts) == parts and quantized.report.samples == 13
    torch.testing.assert_close(results, [run_model(model, x)[0] for x in data])
    assert torch.equal(quantized(data[0]), quantize(model, data)(data[0]))


def test_an_evaluation_function_may_call_a_child():
    model = Net(lambda m, x: m.head(m.stem(x)), stem=make_block(3), head=make_conv(4))
    quantized = quantize(model, lambda recorded: recorded.stem(make_images(16)))
    assert list(quantized.parts) == ["stem"] and "never called" in get_reasons(quantized)["head"]
    assert list(quantize(model, lambda recorded: (recorded.stem(make_images()), recorded(make_images()))).parts) == [
        "",
        "stem",
    ]


def test_nothing_to_quantize_is_an_error():
    with pytest.raises(DataError, match="no samples"):
        quantize(make_block(3), lambda model: None)
    model = make_branching(lambda m, x: x @ m.weight, weight=nn.Parameter(torch.randn(8, 2)))
    with pytest.raises(CaptureError, match="depends on the values"):
        quantize(model, [make_images()])
