"""optimum and sentence-transformers load what `save_pretrained` writes, and compute what `deployed` computes.

Set OPTIMUM_PYTHON to an interpreter that has `sentence-transformers[onnx]`, unless this one has.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from quantizer import quantize
from tests.huggingface.models import WORDS, make_task, save_bert_with_tokenizer

PYTHON = os.environ.get("OPTIMUM_PYTHON") or (importlib.util.find_spec("optimum") and sys.executable)
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs optimum")
GENERATING_CLASSES = dict.fromkeys(("gpt2", "qwen3", "gemma3_text"), "CausalLM") | {
    "t5": "Seq2SeqLM",
    "whisper": "SpeechSeq2Seq",
}
OTHER_CLASSES = ["FeatureExtraction", "SequenceClassification", "CTC", "ImageClassification"]
WITH_EXTERNAL_DATA = ("qwen3", "t5", "SequenceClassification")


def run_calls(root, calls):
    """Return optimum's result for each directory, given its call."""
    for name, call in calls.items():
        (root / name / "call.json").write_text(json.dumps(call))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([PYTHON, Path(__file__).with_name("run_optimum.py"), root], check=True, env=environment)
    return {name: np.load(root / name / "result.npy") for name in calls}


def test_optimum_classes_run_the_directory(tmp_path, monkeypatch):
    calls, expected = {}, {}
    for name in (*GENERATING_CLASSES, *OTHER_CLASSES):
        model, batch = make_task(name)
        q = quantize(model, [batch], progress=False)
        with monkeypatch.context() as patch:
            if name in WITH_EXTERNAL_DATA:
                patch.setattr("quantizer.formats.onnx.saving.MAX_MESSAGE_BYTES", 1000)
            q.save_pretrained(tmp_path / name)
        inputs = {key: x[:3] for key, x in batch.items()}
        calls[name] = {"class": f"ORTModelFor{GENERATING_CLASSES.get(name, name)}"}
        calls[name]["inputs"] = {key: x.tolist() for key, x in inputs.items()}
        if name in GENERATING_CLASSES:
            calls[name]["generate"] = {"min_new_tokens": 6, "max_new_tokens": 6, "num_beams": 2}
            expected[name] = q.deployed().generate(**inputs, **calls[name]["generate"])
        else:
            expected[name] = q.deployed()(**inputs)[0]
    for name, actual in run_calls(tmp_path, calls).items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-5, err_msg=name)


def test_sentence_transformers_runs_the_directory(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    save_bert_with_tokenizer(tmp_path / "float")
    model = sentence_transformers.SentenceTransformer(str(tmp_path / "float"), device="cpu")
    model.append(importlib.import_module("sentence_transformers.sentence_transformer.modules").Normalize())
    sentences = [" ".join(np.random.default_rng(seed).choice(WORDS[5:], 3 + seed % 5)) for seed in range(32)]
    q = quantize(model, lambda m: m.encode(sentences, batch_size=8), progress=False)
    q.save_pretrained(tmp_path / "wrapped")
    inner = next(module for module in model.modules() if type(module).__name__ == "BertModel")
    batch = model.tokenizer(sentences, padding=True, return_tensors="pt")
    quantize(inner, [batch], progress=False).save_pretrained(tmp_path / "plain")
    call = {"class": "SentenceTransformer", "sentences": sentences[:5]}
    results = run_calls(tmp_path, {"wrapped": call, "plain": call})
    np.testing.assert_allclose(results["wrapped"], q.deployed().encode(sentences[:5]), atol=1e-5)
    normalized = results["plain"] / np.linalg.norm(results["plain"], axis=1, keepdims=True)
    np.testing.assert_allclose(normalized, model.encode(sentences[:5]), atol=0.02)
