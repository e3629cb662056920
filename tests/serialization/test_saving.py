import contextlib
import copy
import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantizer import ExportError, FormatError, OptionError, load
from quantizer.options import CHOICES
from quantizer.serialization import directory
from quantizer.serialization.packing import pack_weights, unpack_weights
from quantizer.util.digests import compute_digest
from quantizer.util.files import replace_atomically
from quantizer.util.text import parse_bytes
from tests.helpers import compute_fingerprint, quantize
from tests.nets import Branching, Residual, make_seeded
from tests.processes import ROOT, read_output, start_python
from tests.samples import make_fixed_images


class Wide(nn.Sequential):
    def __init__(self):
        blocks = [(nn.Conv2d(inputs, 64, 3, padding=1), nn.SiLU()) for inputs in (3, 64, 64, 64)]
        super().__init__(*sum(blocks, ()), nn.Conv2d(64, 4, 1))


class Strided(nn.Module):
    """Float constants in layouts that a file does not keep."""

    def __init__(self):
        super().__init__()
        self.conv, self.skipped = nn.Conv2d(3, 40, 1), nn.Linear(40, 40)
        self.skipped.weight.data = self.skipped.weight.data.T
        self.offset = nn.Parameter(torch.randn(1, 40, 8, 8).contiguous(memory_format=torch.channels_last))

    def forward(self, x):
        return self.skipped((self.offset * self.conv(x).sin()).sum((2, 3)))


@pytest.fixture(scope="module")
def quantized():
    return quantize(make_seeded(), [make_fixed_images()], overrides={"mix": {"weight_bits": 3}})


@pytest.fixture(scope="module")
def other():
    return quantize(make_seeded(seed=1), [make_fixed_images()])


@pytest.fixture
def saved(quantized, tmp_path):
    quantized.save(tmp_path / "saved")
    return tmp_path / "saved"


def get_tensor_file(path):
    (file,) = path.glob("parameters-*")
    return file


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def write_signed_manifest(path, manifest):
    """Write an edited `manifest` with a matching checksum."""
    manifest.pop("sha256", None)
    (path / "manifest.json").write_text(json.dumps(manifest | {"sha256": directory._hash_manifest(manifest)}))


@given(bits=st.integers(2, 8), shape=st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_packing_matches_documented_bit_stream(bits, shape):
    int_data = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)
    stream = sum(value % 2**bits << index * bits for index, value in enumerate(int_data.flatten().tolist()))
    assert pack_weights(int_data, bits).numpy().tobytes() == stream.to_bytes(-(-int_data.numel() * bits // 8), "little")
    assert torch.equal(unpack_weights(pack_weights(int_data, bits), bits, shape), int_data)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((Residual, {"target": target}) for target in CHOICES["target"]),
        *(
            (Residual, {"overrides": {"mix": {"weight_bits": bits}, "head": {"weight_bits": bits + 1}}})
            for bits in (2, 4, 6)
        ),
        (Residual, {"activation_bits": 16}),
        (Strided, {"overrides": {"skipped": {"skip": True}}}),
        (Branching, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_round_trip_is_bit_exact(tmp_path, kind, options):
    quantized = quantize(make_seeded(kind), [make_fixed_images()], **options)
    quantized.save(tmp_path / "first")
    loaded = load(tmp_path / "first", make_seeded(kind, seed=9))  # its weights must not matter
    for x in (make_fixed_images(1, seed=3), make_fixed_images(9, seed=4)):
        assert torch.equal(loaded(x), quantized(x))
    loaded.save(tmp_path / "second")
    assert read_files(tmp_path / "second") == read_files(tmp_path / "first")


@pytest.mark.parametrize(
    ("version", "bit_widths"), [(1, [(8, 8), (8, 8), (3, 8), (8, 8)]), (2, [(5, 32), (8, 8), (8, 8), (8, 32)])]
)
def test_each_format_version_loads(version, bit_widths):
    path = ROOT / f"tests/fixtures/format{version}"
    expected, loaded = safetensors.torch.load_file(path / "expected.safetensors"), load(path)
    assert json.loads((path / "manifest.json").read_text())["version"] == version
    # One or two units of the output scale, where a processor rounds a tie differently.
    torch.testing.assert_close(loaded(expected["input"]), expected["output"], rtol=0, atol=2e-2)
    assert [(layer.weight_bits, layer.input_bits) for layer in loaded.report.layers] == bit_widths


def test_documented_fields_give_weights(saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    tensors = safetensors.numpy.load_file(saved / manifest["tensors"]["file"])
    part = manifest["parts"][0]
    layer, network = part["layers"]["head"], load(saved).parts[""]
    weight = tensors[layer["weight"]] * tensors[layer["weight_scale"]][:, None]
    np.testing.assert_array_equal(weight, network.get_constant(network.index_by_name()["head"].args[1]))
    assert tensors[layer["bias"]].dtype == np.int32
    input_scale = part["grids"][layer["input_grid"]]["scale"]
    np.testing.assert_allclose(tensors[layer["bias_scale"]], tensors[layer["weight_scale"]] * input_scale, rtol=1e-6)


@pytest.mark.parametrize("kind", [Residual, Branching])
def test_directory_holds_no_sample_or_path(tmp_path, kind):
    data = make_fixed_images()
    quantize(make_seeded(kind), [data], checkpoint=tmp_path / "layers").save(tmp_path / "saved")
    everything = b"".join(read_files(tmp_path / "saved").values())
    assert not any(row.numpy().tobytes() in everything for row in data.view(-1, 2))
    for path in (tmp_path, ROOT / "tests", Path(torch.__file__).parent):
        assert json.dumps(str(path))[1:-1].encode() not in everything


def test_tied_weights_are_stored_once(tmp_path):
    layer = nn.Linear(64, 64)
    model = nn.Sequential(*[layer, nn.Tanh()] * 12)
    quantized = quantize(model, [torch.randn(40, 64)])
    quantized.save(tmp_path)
    weights = [t for t in safetensors.torch.load_file(get_tensor_file(tmp_path)).values() if t.numel() == 64 * 64]
    assert (len(quantized.report.layers), len(weights)) == (12, 1)
    assert torch.equal(load(tmp_path)(x := torch.randn(3, 64)), quantized(x))


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "dpu"])
def test_max_size_bounds_directory_tightly(tmp_path, target):
    quantize(make_seeded(Wide), [make_fixed_images()], max_size="110kB", target=target, finetune=None).save(tmp_path)
    assert 90_000 < sum(map(len, read_files(tmp_path).values())) <= 110_000


@pytest.mark.parametrize("kind", [Residual, Branching])
def test_reported_minimum_size_is_feasible(tmp_path, kind):
    with pytest.raises(OptionError, match="cannot be met") as caught:
        quantize(make_seeded(kind), [make_fixed_images()], max_size=1000)
    min_size = re.search(r"least is (.*B)", str(caught.value))[1]
    quantize(make_seeded(kind), [make_fixed_images()], max_size=min_size).save(tmp_path)
    assert sum(map(len, read_files(tmp_path).values())) <= parse_bytes(min_size, "least")


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("writes", [0, 1])
def test_failed_save_keeps_previous_model(saved, other, monkeypatch, fault, writes):
    before, allowed, write = read_files(saved), iter(range(writes)), Path.write_bytes

    def fail_halfway(path, data):
        if next(allowed, None) is None:
            write(path, data[: len(data) // 2])
            raise fault
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fail_halfway)
    with pytest.raises(ExportError if isinstance(fault, OSError) else KeyboardInterrupt):
        other.save(saved)
    assert read_files(saved) == before


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_save_keeps_previous_model_and_is_cleaned_up(saved, quantized, other, tmp_path):
    """The process that is killed also shows that a fresh one computes the same bits."""
    script = """
import os, pathlib, signal, sys, quantizer
from quantizer.util.digests import compute_digest
from tests.samples import make_fixed_images
other = quantizer.load(sys.argv[1])
print(compute_digest([other(make_fixed_images())]), flush=True)
replace = pathlib.Path.replace
pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), signal.SIGKILL) if b.suffix == ".json" else replace(a, b)
other.save(sys.argv[2])
"""
    foreign = ["notes.txt", ".notes.partial", "parameters-0123456789ab.safetensors"]
    for name in foreign:
        (saved / name).write_text("mine")
    before = read_files(saved)
    other.save(tmp_path / "other")
    process = start_python("-c", script, tmp_path / "other", saved)
    assert read_output(process).strip() == compute_digest([other(make_fixed_images())])
    assert process.returncode == -signal.SIGKILL
    assert len(read_files(saved)) == len(before) + 3  # its tensors, and its manifest's temporary file and lock file
    assert compute_fingerprint(load(saved)) == compute_fingerprint(quantized)
    quantized.save(saved)
    assert read_files(saved) == before
    other.save(saved)
    assert read_files(saved).keys() == {*foreign, *read_files(tmp_path / "other")}


def test_cleanup_keeps_temporary_file_in_use(tmp_path):
    with replace_atomically(tmp_path / "slow") as slow:
        slow.write_text("slow")
        with replace_atomically(tmp_path / "quick") as quick:
            quick.write_text("quick")
    assert read_files(tmp_path) == {"slow": b"slow", "quick": b"quick"}


def test_unrelated_manifest_is_not_overwritten(quantized, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(ExportError):
            quantized.save(path)
    assert read_files(tmp_path) == {"manifest.json": b'{"name": "a web app"}'}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("manifest", None, "no manifest.json"),
        ("manifest", lambda data: data[:-40], "truncated"),
        ("manifest", lambda data: data.replace(b'"weight_bits": 3', b'"weight_bits": 4'), "edited"),
        ("manifest", lambda data: data.replace(b'"version": 4', b'"version": 5'), "newer quantizer"),
        ("manifest", lambda data: b"[" * 10**6, "damaged"),
        ("manifest", lambda data: data + b" " * 2**25, "larger than"),
        ("tensors", None, "missing"),
        ("tensors", lambda data: data[:-1], "truncated"),
        ("tensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    ],
)
def test_damaged_directory_raises(saved, file, change, message):
    path = saved / "manifest.json" if file == "manifest" else get_tensor_file(saved)
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(FormatError, match=message):
        load(saved)


def test_line_endings_and_indentation_do_not_matter(saved, quantized):
    text = json.dumps(json.loads((saved / "manifest.json").read_text()), indent=4)
    (saved / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert compute_fingerprint(load(saved)) == compute_fingerprint(quantized)


def test_wrong_float_model_raises(saved, tmp_path):
    with pytest.raises(FormatError, match="another model"):
        load(saved, Residual(width=6))
    quantize(make_seeded(Branching), [make_fixed_images()]).save(tmp_path / "parts")
    with pytest.raises(FormatError, match="Pass the float model"):
        load(tmp_path / "parts")


def test_tensor_file_outside_directory_raises(saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    shutil.move(get_tensor_file(saved), saved.parent)
    manifest["tensors"]["file"] = "../" + manifest["tensors"]["file"]
    write_signed_manifest(saved, manifest)
    with pytest.raises(FormatError, match="names no tensor file"):
        load(saved)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("weight_bits", 8),
        ("weight_shape", [10**6] * 4),
        ("weight", "head.weight"),
        ("weight_scale", "head.weight_scale"),
        ("bias", None),
        ("bias_scale", None),
    ],
)
def test_inconsistent_layer_raises(saved, field, value):
    manifest = json.loads((saved / "manifest.json").read_text())
    manifest["parts"][0]["layers"]["mix"][field] = value
    write_signed_manifest(saved, manifest)
    with pytest.raises(FormatError, match="does not describe a model"):
        load(saved)


def iterate_key_paths(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        if key != "histogram":
            yield from iterate_key_paths(item, (*path, key))


EDGE_VALUES = [
    None,
    True,
    -1,
    0,
    10**12,
    10**400,
    1e39,
    float("nan"),
    "",
    "mix",
    "a.b.c",
    [],
    {},
    [10**12, "a"],
    {"node": "x"},
]


def test_fuzzed_manifest_runs_or_raises(saved, quantized):
    """Edited node arguments or an edited signature define another program. After any other edit, the model runs."""
    original, images = json.loads((saved / "manifest.json").read_text()), make_fixed_images(2)
    expected, outcomes = quantized(images), set()

    @settings(max_examples=400)
    @given(st.sampled_from(list(iterate_key_paths(original))), st.sampled_from([*EDGE_VALUES, ...]))
    def check(key_path, value):
        manifest = parent = copy.deepcopy(original)
        for key in key_path[:-1]:
            parent = parent[key]
        if value is ...:
            del parent[key_path[-1]]
        else:
            parent[key_path[-1]] = value
        write_signed_manifest(saved, manifest)
        try:
            loaded = load(saved, make_seeded())
        except FormatError:
            outcomes.add("rejected")
            return
        assert len(loaded.parts[""].layers) == 4
        section = key_path[2] if key_path[0] == "parts" and len(key_path) > 2 else key_path[0]
        changes_arguments = section == "graph" and not {"args", "kwargs"}.isdisjoint(key_path)
        if changes_arguments or section == "signature":
            return
        actual = loaded(images)
        assert actual.shape == expected.shape and actual.isfinite().all()
        assert torch.equal(actual, expected) or section == "grids" or "input_grid" in key_path
        outcomes.add("ran")

    check()
    assert outcomes == {"ran", "rejected"}


def test_corrupted_manifest_raises_or_is_unchanged(saved, quantized):
    original = (saved / "manifest.json").read_bytes()

    @given(st.integers(0, len(original)), st.integers(0, 8), st.binary(max_size=8))
    def check(start, length, inserted):
        (saved / "manifest.json").write_bytes(original[:start] + inserted + original[start + length :])
        with contextlib.suppress(FormatError):
            assert compute_fingerprint(load(saved)) == compute_fingerprint(quantized)

    check()
