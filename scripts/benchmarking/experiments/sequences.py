"""Run the files of a sentence encoder and a speaker encoder beside float and `quantize_dynamic`."""

import contextlib
import functools
import hashlib
import importlib.util
import io
import itertools
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

from benchmarking.data import BATCH_SIZE, sample_sentences
from benchmarking.experiments.speech import SAMPLE_RATE, synthesize_speech
from benchmarking.measures import measure_cost, time_call
from benchmarking.results import InputError, Row
from benchmarking.selection import get_input, select_models
from quantizer import quantize
from quantizer.core.registry import find_target
from quantizer.validation.latency import measure_latencies

_CALIBRATION_COUNT, _TEST_COUNT = 256, 128
_SPEAKER_WEIGHTS_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"
_TOKEN_COUNT, _FRAME_COUNT = 128, 160
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_VOICES = [f"en-{accent}+{gender}{number}" for accent in ("us", "gb") for gender in "mf" for number in range(1, 6)]

_Inputs = tuple[Tensor, ...]
_load_tokenizer = functools.cache(transformers.AutoTokenizer.from_pretrained)


class SentenceEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(_MINILM)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def prepare_inputs(self, sentences: list[str], start: int, count: int) -> _Inputs:
        texts, tokenizer = sentences[start : start + count], _load_tokenizer(_MINILM)
        encoded = tokenizer(texts, padding=True, truncation=True, max_length=_TOKEN_COUNT, return_tensors="pt")
        return encoded["input_ids"], encoded["attention_mask"]


class SpeakerEncoder(nn.Module):
    """Resemblyzer's layers and weights."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.linear = nn.LSTM(40, 256, 3, batch_first=True), nn.Linear(256, 256)
        package = importlib.util.find_spec("resemblyzer")  # importing it would need audio libraries
        if package is None:
            raise InputError("the speaker encoder's weights are missing: pip install --no-deps resemblyzer")
        content = Path(package.origin).with_name("pretrained.pt").read_bytes()
        if hashlib.sha256(content).hexdigest() != _SPEAKER_WEIGHTS_SHA256:
            raise InputError("the speaker encoder's weights differ: pip install --no-deps resemblyzer==0.1.4")
        # The file has the format from before PyTorch 1.6, which `weights_only` rejects. It holds only tensors.
        state = torch.load(io.BytesIO(content), "cpu", weights_only=False)["model_state"]
        self.load_state_dict({name: state[name] for name in self.state_dict()})

    def forward(self, mels: Tensor) -> Tensor:
        _, (hidden, _) = self.lstm(mels)
        return nn.functional.normalize(self.linear(hidden[-1]).relu(), dim=1)

    def prepare_inputs(self, sentences: list[str], start: int, count: int) -> _Inputs:
        spoken = itertools.islice(zip(sentences, itertools.cycle(_VOICES)), start, start + count)
        return (torch.stack([_compute_mel_power(synthesize_speech(text, voice)) for text, voice in spoken]),)


def _compute_mel_power(wave: Tensor) -> Tensor:
    """Return the first frames of the linear mel power at -30 dBFS, as in the encoder's training."""
    wave = (wave * 10 ** (-30 / 20) / wave.square().mean().sqrt()).repeat(1 + 160 * _FRAME_COUNT // len(wave))
    power = torch.stft(wave, 400, 160, window=torch.hann_window(400), return_complex=True).abs().square()
    filters = mel_filter_bank(201, 40, 0, 8000, SAMPLE_RATE, norm="slaney", mel_scale="slaney")
    return (power.T @ torch.from_numpy(filters).float())[:_FRAME_COUNT]


def _write_files(model: nn.Module, batches: list[_Inputs], target: str, directory: Path) -> dict[str, float | None]:
    """Write NAME.onnx for each tool, and return the CPU seconds that each took, by NAME."""
    names, float_path = [f"input{index}" for index in range(len(batches[0]))], directory / "float.onnx"
    if isinstance(model, SpeakerEncoder):  # torch's newer exporter makes an LSTM's sequence length static
        settings = {"dynamo": False, "dynamic_axes": {names[0]: [0, 1]}}
    else:
        shapes = tuple(dict.fromkeys((0, 1), torch.export.Dim.AUTO) for _ in names)
        settings = {"dynamic_shapes": shapes, "external_data": False}
    with contextlib.redirect_stdout(sys.stderr):
        export_seconds = time_call(torch.onnx.export, model, batches[0], float_path, input_names=names, **settings)
    seconds: dict[str, float | None] = {"float": None}
    if target == "onnxruntime":
        paths = float_path, directory / "quantize_dynamic.onnx"
        peer_seconds = time_call(quantize_dynamic, *paths, per_channel=True, reduce_range=True)
        seconds["quantize_dynamic"] = export_seconds + peer_seconds
    with measure_cost() as cost:
        quantize(model, batches, target=target, progress=False).export(directory / "quantizer.onnx")
    return seconds | {"quantizer": cost.cpu_seconds}


def measure_encoders(arguments: Namespace) -> Iterator[Row]:
    sentences = sample_sentences(get_input(arguments, "sentences"), _CALIBRATION_COUNT + _TEST_COUNT)
    encoders = {"MiniLM, 128 tokens": SentenceEncoder, "Speaker LSTM, 160 frames": SpeakerEncoder}
    file_format = find_target(arguments.target).get_file_format()
    for title in select_models(encoders, arguments):
        model = encoders[title]().eval()
        batches = [model.prepare_inputs(sentences, i, BATCH_SIZE) for i in range(0, _CALIBRATION_COUNT, BATCH_SIZE)]
        tests = [model.prepare_inputs(sentences, i, 1) for i in range(_CALIBRATION_COUNT, len(sentences))]
        longest_inputs = model.prepare_inputs([" ".join(sentences[:_TOKEN_COUNT])], 0, 1)
        expected = torch.cat([model(*inputs) for inputs in tests])
        with tempfile.TemporaryDirectory() as directory:
            seconds = _write_files(model, batches, arguments.target, Path(directory))
            paths = [Path(directory, f"{name}.onnx") for name in seconds]
            sessions = [file_format.open(path) for path in paths]
            latencies = measure_latencies(sessions, longest_inputs, 50)
            for path, session, latency in zip(paths, sessions, latencies, strict=True):
                cosines = torch.cosine_similarity(torch.cat([session(inputs)[0] for inputs in tests]), expected)
                yield {
                    "model": title,
                    "file": path.stem,
                    "target": arguments.target,
                    "runtime": file_format.describe_runtime(),
                    "mean_cosine": cosines.mean().item(),
                    "min_cosine": cosines.min().item(),
                    "milliseconds": 1e3 * latency,
                    "latency_ratio": latency / latencies[0],
                    "file_megabytes": path.stat().st_size / 1e6,
                    "cpu_seconds": seconds[path.stem],
                }
