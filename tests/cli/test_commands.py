import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from quantizer import api, load
from quantizer.cli.models import load_model


def test_quantize_verify_report_and_export_from_images(run, project):
    result = run("quantize nets.py:small images --no-resize -o out --report out/report.html")
    assert "12 images in images: not resized" in result.err
    assert all(word in result.out for word in ("Output error", "Size", "model.onnx", "report.html"))
    assert load("out").report.samples == 12
    assert "out/model.onnx" in run("verify out nets.py:small images --no-resize").err.replace("\\", "/")
    assert "W8A8" in run("report out").out
    run("report out -o again.json")
    assert json.loads(Path("again.json").read_text())["error"] == load("out").report.error
    run("export out --onnx again.onnx")
    assert Path("again.onnx").read_bytes() == Path("out/model.onnx").read_bytes()


def test_verify_exits_with_3_on_another_models_file(run, project):
    run("quantize nets.py:small x.npy -o out")
    run("quantize nets.py:colours x.npy -o other")
    run("verify out nets.py:small x.npy --onnx other/model.onnx", code=3)
    assert "from an earlier run" in run("quantize nets.py:small x.npy -o other --no-onnx").err
    run("verify other nets.py:small x.npy", code=3)


def test_evaluate_reads_labels_from_subdirectories_and_tables(run, project):
    run("quantize nets.py:colours images --no-resize -o out --no-onnx")
    assert not Path("out/model.onnx").exists()
    evaluate = "evaluate out nets.py:colours images --no-resize"
    assert re.search(r"top-1 +100.00% +100.00%", run(evaluate).out)
    Path("labels.csv").write_text("file,label\nr0.png,0\ng0.png,1\nb0.png,2\nb1.png,0\n")
    result = run(f"{evaluate} --labels labels.csv")
    assert re.search(r"top-1 +75.00% +75.00%", result.out)
    assert "no label: 8 images" in result.err
    Path("classes.txt").write_text("b_green\na_red\nc_blue\n")
    assert re.search(r"top-1 +33.33%", run(f"{evaluate} --classes classes.txt").out)
    Path("labels.csv").write_text("file,label\nr0.png,3\n")
    assert "classes are 0 to 2" in run(f"{evaluate} --labels labels.csv", code=1).err


def test_evaluate_runs_the_file_with_the_saved_preprocessing(run):
    run("quantize nets.py:colours images --shape 3x8x8 --mean 0.25 --std 2 -o out")
    result = run("evaluate out nets.py:colours images/a_red")
    assert "Running out/model.onnx in ONNX Runtime" in result.err
    assert "resized to 3x8x8, crop 1, mean 0.25, std 2" in result.err
    assert "top-1" not in result.out and "Same top class as float: 100" in result.out
    assert "mean 0.5, std 2" in run("verify out nets.py:colours images --mean 0.5").err
    np.savez("pairs.npz", a=np.random.rand(16, 2, 4).astype("f"), b=np.random.rand(16, 2, 5).astype("f"))
    run("quantize nets.py:Pair pairs.npz -o pair --input-names left_in right_in")
    error = re.fullmatch(r"output: error of ([\d.]+)% against float\n", run("evaluate pair nets.py:Pair pairs.npz").out)
    assert 0 < float(error[1]) < 5
    assert (
        "not an export of this model" in run("evaluate out nets.py:colours images --file pair/model.onnx", code=1).err
    )
    assert "simulation" in run("evaluate pair nets.py:Pair pairs.npz --simulate").err


def test_dpu_export_and_integer_reference(run, project):
    run("quantize nets.py:small x.npy -o out --target dpu --no-onnx")
    run("export out --vitis vitis --model nets.py:small")
    assert Path("vitis/quant_info.json").is_file()
    run("reference out x.npy -o y.npz --dump layers")
    assert np.array_equal(np.load("y.npz")["output0"], load("out")(torch.from_numpy(np.load("x.npy"))).numpy())
    assert any(Path("layers").iterdir())


def test_inspect_needs_no_data(run):
    out = run("inspect nets.py:small --shape 3x8x8 --weight-bits 4 --overrides", '{"6": {"skip": True}}').out
    assert re.search(r"^0 +Conv +W8A8 +8x6x6 +216 +7,776$", out, re.MULTILINE)
    assert re.search(r"^6 +Linear +float", out, re.MULTILINE)
    assert "skipped by an override" in out and "working memory" in out


def test_inspect_shows_blocks_and_dynamic_scales(run):
    Path("mlp.py").write_text("from torch import nn\nmodel = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))")
    overrides = '{"0": {"dynamic": True, "block_size": None, "weight_bits": 8}}'
    out = run("inspect mlp.py:model --shape 64 --weight-bits 4 --block-size 32 --overrides", overrides).out
    assert re.search(r"^0 +Linear +W8A8 dynamic +64", out, re.MULTILINE)
    assert re.search(r"^1 +Linear +W4A8 dynamic, block 32 +64", out, re.MULTILINE)
    assert "10.8 kB of weights" in out  # 2 x 4,096 and 2,048 bytes of integers, and 128 scales and zero points


def test_model_in_parts(run):
    assert "in 2 parts: body, head" in run("inspect nets.py:Branching --shape 3x8x8").out
    out = run("quantize nets.py:Branching x.npy -o out").out
    assert "model.body.onnx" in out and "Quantized in parts" in out
    run("verify out nets.py:Branching x.npy")
    assert "--model" in run("export out", code=2).err


def test_several_inputs_by_name(run):
    np.savez("pair.npz", b=np.random.default_rng(0).normal(size=(9, 5)), a=np.ones((9, 4)), labels=np.arange(9))
    run("quantize nets.py:Pair pair.npz -o out --no-onnx")
    assert load("out")(torch.ones(1, 4), torch.ones(1, 5)).shape == (1, 3)
    assert "--shape" in run("inspect nets.py:Pair --shape 4", code=1).err
    assert "right" in run("inspect nets.py:Pair pair.npz").out


def test_flags_override_the_config_file(run):
    Path("q.toml").write_text('target = "openvino"\nweight_bits = 4\nfinetune = "none"\n[images]\nresize = false\n')
    run("quantize nets.py:small images -o out --no-onnx --config q.toml --weight-bits 6 --samples 5")
    report = load("out").report
    assert (report.target, report.finetune, report.samples) == ("openvino", None, 5)
    assert [layer.weight_bits for layer in report.layers] == [8, 6, 8]


def test_pt2_file(run):
    model, x = load_model("nets.py:small", None).model, torch.from_numpy(np.load("x.npy"))
    torch.export.save(torch.export.export(model, (x[:2],), dynamic_shapes=({0: torch.export.Dim.AUTO},)), "m.pt2")
    run("quantize m.pt2 x.npy -o out")
    assert torch.allclose(load("out")(x), model(x), atol=0.02)
    assert "8x6x6" in run("inspect m.pt2").out
    assert "top-1" in run("evaluate out m.pt2 images --no-resize").out
    run("verify out m.pt2 x.npy")


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("nets.py:small missing -o out", 1, "missing: No such file"),
        ("nets.py:small nets.py -o out", 1, "holds no images"),
        ("nets.py:small x.npy -o x.npy/out", 1, "x.npy is not a directory"),
        ("nets.py:small x.npy -o out --onnx images", 1, "it is a directory"),
        ("nets.py:small x.npy -o out --onnx out", 2, "must differ"),
        ("nets.py:small x.npy -o out --report r.pdf", 1, ".html or .json"),
        ("nets.py:small x.npy -o foreign", 1, "manifest.json"),
        ("nets.py:small x.npy -o out --max-samples 3", 1, "--samples"),
        ("nets.py:small x.npy -o out --mean 0.5", 2, "are for images"),
        ("nets.py:small x.npy -o out --memory-budget lots", 2, "memory_budget"),
        ("nets.py:small x.npy -o out --weight-bits 9", 2, "invalid choice"),
        ("nets.py:small x.npy -o out --overrides [1]", 2, "must be a mapping"),
        ("nets.py:small images -o out --std 0", 2, "positive"),
        ("nets.py:smal x.npy -o out", 2, "Did you mean 'small'?"),
        ("nets.py x.npy -o out", 2, "nets.py:build"),
        ("nets.py:broken x.npy -o out", 1, "ZeroDivisionError"),
        ("nets.py:nothing x.npy -o out", 2, "not an nn.Module"),
        ("missing.pt2 x.npy -o out", 1, "no file missing.pt2"),
        ("x.npy x.npy -o out", 1, "not a .pt2 file"),
    ],
)
def test_invalid_arguments_are_rejected_before_quantizing(run, monkeypatch, line, code, message):
    monkeypatch.setattr(api, "quantize", lambda *args, **kwargs: pytest.fail("quantize was called"))
    Path("foreign").mkdir()
    Path("foreign/manifest.json").write_text("{}")
    assert message in run(f"quantize {line}", code=code).err
    assert not Path("out").exists()


def test_missing_extra_is_rejected_before_the_model_loads(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    assert ".[onnx]" in run("quantize nets.py:broken x.npy -o out", code=1).err


def test_error_names_a_corrupt_image(run):
    file = Path("images/c_blue/b3.png")
    file.write_bytes(file.read_bytes()[:100])
    assert "b3.png cannot be read" in run("quantize nets.py:small images --no-resize -o out", code=1).err


def test_interrupt_exits_with_130_and_writes_nothing(run, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(api.Job, "finish", interrupt)
    assert run("quantize nets.py:small x.npy -o out", code=130).err.endswith("interrupted\n")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("quantize nets.py:small x.npy -o new", "new/model.onnx"),
        ("quantize nets.py:small x.npy -o new --report r.html", "r.html"),
        ("quantize nets.py:Branching x.npy -o new", "new/model.head.onnx"),
        ("export out --onnx m.onnx", "m.onnx"),
        ("export out --vitis v --model nets.py:small", "v/quant_info.json"),
        ("report out -o r.json", "r.json"),
        ("reference out x.npy -o y.npz", "y.npz"),
        ("reference out x.npy --dump d", "d/input.npy"),
    ],
)
def test_only_force_overwrites_a_file_that_the_command_did_not_write(line, name, run, project):
    run("quantize nets.py:small x.npy -o out --target dpu --no-onnx")
    (project / name).parent.mkdir(exist_ok=True)
    (project / name).write_text("the user's own")
    assert "--force" in run(line, code=1).err and (project / name).read_text() == "the user's own"
    run(line, "--force")
    assert (project / name).read_bytes() != b"the user's own"
    run(line)  # the file is now quantizer's own


def test_force_does_not_overwrite_a_saved_model(run, project):
    run("quantize nets.py:small x.npy -o out")
    (project / "link").symlink_to("out")
    tensors = next((project / "out").glob("parameters-*")).name
    for line in (
        "report out -o link/manifest.json",
        f"export out --onnx out/{tensors}",
        "reference out x.npy -o out/manifest.json",
    ):
        assert "belongs to a saved model" in run(line, "--force", code=1).err
    run("verify out nets.py:small x.npy")
