"""`save_pretrained` writes optimum's layout, replaces only its own files, and rejects what it cannot write."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import transformers

from quantizer import ExportError, load, quantize
from tests.huggingface.models import make_bert, make_task, make_text_batch, save_bert_with_tokenizer


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    save_bert_with_tokenizer(directory := tmp_path_factory.mktemp("float"))
    return directory


@pytest.fixture(scope="module")
def quantized(source_directory):
    return quantize(transformers.AutoModel.from_pretrained(source_directory), [make_text_batch()], progress=False)


@pytest.fixture
def external_data(monkeypatch):
    monkeypatch.setattr("quantizer.formats.onnx.saving.MAX_MESSAGE_BYTES", 1000)


def raise_os_error(*_):
    raise OSError(5, "Input/output error")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def get_interface(path):
    session = onnxruntime.InferenceSession(path)
    return [x.name for x in session.get_inputs()], [x.name for x in session.get_outputs()]


def test_encoder_decoder_has_optimums_names(tmp_path):
    model, batch = make_task("t5")
    q = quantize(model, [batch | {"labels": batch["input_ids"]}], progress=False)
    q.generation_config.num_beams = 3
    paths = q.save_pretrained(tmp_path / "new")
    names = ["encoder_model.onnx", "decoder_model_merged.onnx", "config.json", "generation_config.json"]
    assert [path.name for path in paths] == names and read_files(tmp_path / "new").keys() == set(names)
    assert get_interface(paths[0]) == (["input_ids", "attention_mask"], ["last_hidden_state"])
    cache = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    assert get_interface(paths[1]) == (
        ["input_ids", "encoder_hidden_states", "encoder_attention_mask", *(f"past_key_values.{x}" for x in cache)],
        ["logits", *(f"present.{x}" for x in cache)],
    )
    assert transformers.AutoConfig.from_pretrained(tmp_path / "new").architectures == ["T5ForConditionalGeneration"]
    assert json.loads(paths[3].read_text())["num_beams"] == 3


def test_empty_cache_may_have_the_head_size_that_optimum_assumes(tmp_path):
    model, batch = make_task("qwen3")
    q = quantize(model, [batch], progress=False)
    path = q.save_pretrained(tmp_path)[0]
    inputs = {name: x[1:2].numpy() for name, x in batch.items()} | {"position_ids": np.arange(7)[None]}
    empty = np.zeros((1, 2, 0, model.config.hidden_size // model.config.num_attention_heads), np.float32)
    past = {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    logits, keys, _ = onnxruntime.InferenceSession(path).run(None, inputs | past)
    assert keys.shape == (1, 2, 7, 16) and np.array_equal(logits, q.deployed(path)(batch["input_ids"][1:2]).logits)


def test_tokenizer_is_copied_unless_the_directory_has_one(quantized, source_directory, tmp_path):
    quantized.save_pretrained(tmp_path / "empty")
    assert read_files(tmp_path / "empty")["tokenizer.json"] == read_files(source_directory)["tokenizer.json"]
    assert quantized.verify([make_text_batch()], tmp_path / "empty/model.onnx")
    quantized.save(tmp_path / "used")
    (tmp_path / "used/vocab.txt").write_text("the user's")
    before = read_files(tmp_path / "used")
    for _ in range(2):  # the second call replaces the files of the first
        quantized.save_pretrained(tmp_path / "used")
    after = read_files(tmp_path / "used")
    assert before.items() <= after.items() and after.keys() - before.keys() == {"config.json", "model.onnx"}


@pytest.mark.parametrize("name", ["config.json", "model.onnx", "model.onnx_data"])
def test_files_of_another_model_are_never_replaced(name, quantized, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ExportError, match=f"{name} belongs to another model"):
        quantized.save_pretrained(tmp_path)
    assert read_files(tmp_path) == {name: b"{}"}
    with pytest.raises(ExportError, match="is a file"):
        quantized.save_pretrained(tmp_path / name)


def test_directory_of_the_float_model_gains_only_the_onnx_file(quantized, tmp_path):
    save_bert_with_tokenizer(tmp_path)
    before = read_files(tmp_path)
    quantized.save_pretrained(tmp_path)
    after = read_files(tmp_path)
    assert after.pop("model.onnx") and after == before


def test_failed_export_changes_no_file(quantized, tmp_path, monkeypatch):
    def reject_file(*_):
        raise ExportError("rejected")

    quantized.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    before = read_files(tmp_path)
    monkeypatch.setattr("quantizer.huggingface.directory.check_file", reject_file)
    with pytest.raises(ExportError, match="rejected"):
        quantized.save_pretrained(tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.usefixtures("external_data")
@pytest.mark.parametrize("has_hard_links", [True, False])
def test_external_data_has_optimums_name(has_hard_links, quantized, tmp_path, monkeypatch):
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", raise_os_error)
    paths = quantized.save_pretrained(tmp_path)
    assert [path.name for path in paths[:2]] == ["model.onnx", "model.onnx_data"]
    assert set(tmp_path.iterdir()) == set(paths) and len({path.stat().st_mode for path in paths}) == 1
    assert quantized.verify([make_text_batch()], paths[0]).ok
    monkeypatch.undo()
    assert set(quantized.save_pretrained(tmp_path)) == set(tmp_path.iterdir()) - {*paths[3:]}
    assert not paths[1].exists()


@pytest.mark.usefixtures("external_data")
def test_external_data_matches_its_model_at_every_step_of_a_replacement(quantized, tmp_path, monkeypatch):
    batch, replace, results = make_text_batch(), Path.replace, []
    other = quantize(make_bert(), [batch], weight_bits=6, finetune=None, progress=False)

    def run_model():
        return onnxruntime.InferenceSession(path).run(None, {name: x.numpy() for name, x in batch.items()})[0].tobytes()

    def replace_and_run(source, destination):
        replace(source, destination)
        results.append(run_model())

    path = quantized.save_pretrained(tmp_path)[0]
    old_result = run_model()
    monkeypatch.setattr(Path, "replace", replace_and_run)
    other.save_pretrained(tmp_path)
    assert set(results) == {old_result, run_model()} and old_result != run_model()


def test_unsupported_models_are_rejected_before_anything_is_written(quantized, tmp_path):
    quantized.save(tmp_path / "saved")
    batch, bert = make_text_batch(), make_bert()
    for q, message in [
        (load(tmp_path / "saved"), "which load.. must be given too"),
        (quantize(bert, [batch], target="litert", progress=False), "the litert target"),
        (quantize(bert, lambda m: m(**batch, return_dict=False), progress=False), "return_dict=True"),
    ]:
        with pytest.raises(ExportError, match=message):
            q.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_text_model_without_a_mask_warns(tmp_path):
    q = quantize(make_bert(), [make_text_batch()["input_ids"]], progress=False)
    with pytest.warns(UserWarning, match="padding will change its results") as caught:
        q.save_pretrained(tmp_path)
    assert caught[0].filename == __file__
