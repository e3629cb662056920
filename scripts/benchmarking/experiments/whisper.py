"""Quantize Whisper-tiny through `generate`, and transcribe synthetic speech with examples/transcribe.py."""

import re
import runpy
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from scipy.signal import resample_poly
from torch import Tensor

from benchmarking.data import sample_sentences
from benchmarking.experiments.speech import SAMPLE_RATE
from benchmarking.measures import measure_cost
from benchmarking.results import ROOT, Row
from benchmarking.selection import get_input
from quantizer import quantize

_MODEL, _VOICE = "openai/whisper-tiny", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_CALIBRATION_COUNT, _TEST_COUNT, _BATCH_SIZE = 16, 150, 4


def _synthesize_features(sentences: list[str], processor: transformers.WhisperProcessor) -> Tensor:
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", _VOICE + suffix) for suffix in ("", ".json")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # deterministic
    waves = [np.concatenate([x.audio_float_array for x in voice.synthesize(text, config)]) for text in sentences]
    waves = [resample_poly(wave, SAMPLE_RATE, voice.config.sample_rate) for wave in waves]
    return processor(waves, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features


def _compute_word_error(transcripts: list[str], sentences: list[str]) -> float:
    """Return the edit distance in words, divided by the number of words in `sentences`."""
    edit_count = word_count = 0
    for pair in zip(transcripts, sentences, strict=True):
        actual, expected = (re.findall(r"[a-z0-9']+", text.lower()) for text in pair)
        row = list(range(len(expected) + 1))
        for word in actual:
            previous, row = row, [row[0] + 1]
            for index, other in enumerate(expected):
                row.append(min(row[-1] + 1, previous[index + 1] + 1, previous[index] + (word != other)))
        edit_count, word_count = edit_count + row[-1], word_count + len(expected)
    return edit_count / word_count


def measure_word_error(arguments: Namespace) -> Iterator[Row]:
    path = get_input(arguments, "sentences")
    sentences = sample_sentences(path, _CALIBRATION_COUNT + _TEST_COUNT, r"[A-Za-z ,.']{40,110}")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(_MODEL).eval()
    processor, config = transformers.AutoProcessor.from_pretrained(_MODEL), model.generation_config
    calibration, tests = _synthesize_features(sentences, processor).split([_CALIBRATION_COUNT, _TEST_COUNT])
    with measure_cost() as cost:
        quantized = quantize(model, lambda m: [m.generate(x, language="en") for x in calibration.split(_BATCH_SIZE)])
    row = {"model": _MODEL, "cpu_seconds": cost.cpu_seconds, "added_megabytes": cost.added_megabytes}
    example = runpy.run_path(str(ROOT / "examples" / "transcribe.py"))
    with tempfile.TemporaryDirectory() as directory:
        files = quantized.export(path := Path(directory, "whisper.onnx"), in_parts=True)
        row["megabytes"] = {file.stem.rpartition(".")[2]: file.stat().st_size / 1e6 for file in files}
        deployed, prompt = example["Whisper"](path, config), example["build_english_prompt"](config)
    for field, generate in (
        ("float_word_error", lambda clip: model.generate(clip, language="en")[0]),
        ("word_error", lambda clip: deployed.generate(clip.numpy(), prompt)),
    ):
        transcripts = [processor.decode(generate(clip), skip_special_tokens=True) for clip in tests.split(1)]
        row[field] = _compute_word_error(transcripts, sentences[_CALIBRATION_COUNT:])
    yield row
