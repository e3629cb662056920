import os
import signal

import pytest

from quantizer import FormatError
from quantizer.calibration import ranges
from quantizer.finetune.checkpoint import Checkpoint
from tests.helpers import compute_fingerprint, quantize
from tests.nets import make_seeded
from tests.processes import read_output, start_python
from tests.samples import make_fixed_images


@pytest.fixture
def solved_keys(monkeypatch):
    """Record the keys of the solved layers. A layer is saved only when it is solved."""
    keys, save = [], Checkpoint.save
    monkeypatch.setattr(Checkpoint, "save", lambda self, key, *rest: keys.append(key) or save(self, key, *rest))
    return keys


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_run_resumes_and_leaves_no_spill_file(tmp_path, solved_keys):
    code = """
import os, signal, sys
from quantizer.finetune import checkpoint
from quantizer.resources import tensor_cache
from tests.helpers import quantize
from tests.nets import make_seeded
from tests.samples import make_fixed_images
save, saved = checkpoint.Checkpoint.save, []
def save_then_kill(*arguments):
    saved.append(save(*arguments))
    if len(saved) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
checkpoint.Checkpoint.save = save_then_kill
tensor_cache.TensorCache.resize = lambda *arguments: None  # everything is spilled
tensor_cache.is_in_memory = lambda directory: False
quantize(make_seeded(), [make_fixed_images()], checkpoint=sys.argv[1], spill_folder=sys.argv[2])
"""
    process = start_python("-c", code, tmp_path / "checkpoint", tmp_path / "spill")
    read_output(process)
    assert process.returncode == -signal.SIGKILL
    assert not list((tmp_path / "spill").iterdir())
    resumed = quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path / "checkpoint")
    assert [key.split()[-1] for key in solved_keys] == ["mix", "head"]
    uninterrupted = quantize(make_seeded(), [make_fixed_images()])
    assert compute_fingerprint(resumed) == compute_fingerprint(uninterrupted)
    assert resumed.report.parts == uninterrupted.report.parts


@pytest.mark.parametrize("options", [{"finetune": "best"}, {"max_error": 0.05}, {"target": "dpu"}], ids=str)
def test_only_missing_and_damaged_layers_are_solved_again(tmp_path, solved_keys, options):
    expected = compute_fingerprint(quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path, **options))
    deleted, truncated, flipped, *_ = sorted(tmp_path.glob("layer-*"))
    deleted.unlink()
    truncated.write_bytes(truncated.read_bytes()[:-3])
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
    solved_keys.clear()
    again = quantize(make_seeded(), make_fixed_images().split(5), checkpoint=tmp_path, memory_budget="2GB", **options)
    assert compute_fingerprint(again) == expected
    assert len(solved_keys) == 3


def test_checkpoint_of_another_run_is_rejected(tmp_path):
    quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path)
    for field, model, data, options in (
        ("model", make_seeded(seed=1), make_fixed_images(), {}),
        ("data", make_seeded(), make_fixed_images(seed=2), {}),
        ("options", make_seeded(), make_fixed_images(), {"seed": 1}),
    ):
        with pytest.raises(FormatError, match=f"differs in its {field}"):
            quantize(model, [data], checkpoint=tmp_path, **options)


@pytest.mark.parametrize("text", ["", "[]", '{"step": 3}', "[" * 10**5], ids=len)
def test_foreign_checkpoint_file_is_not_modified(tmp_path, text):
    (tmp_path / "checkpoint.json").write_text(text)
    with pytest.raises(FormatError, match="not a checkpoint"):
        Checkpoint(tmp_path, {"model": "a"}, is_writer=True)
    assert (tmp_path / "checkpoint.json").read_text() == text


def test_layers_of_another_calibration_are_not_reused(tmp_path, monkeypatch):
    with monkeypatch.context() as another_version:
        another_version.setattr(ranges, "CLIP_PENALTY", 1e-3)
        earlier = quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path)
    resumed = quantize(make_seeded(), [make_fixed_images()], checkpoint=tmp_path)
    assert (
        compute_fingerprint(earlier)
        != compute_fingerprint(resumed)
        == compute_fingerprint(quantize(make_seeded(), [make_fixed_images()]))
    )
