"""Score and time the ONNX files of language and speech models, beside the peers' files."""

import json
import statistics
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from benchmarking.environments import install_peer, run_worker
from benchmarking.experiments.speech import synthesize_speech
from benchmarking.language_files import BATCH_SIZE, EIGHT_BIT_FILES, FLOAT, LANGUAGE_FILES, PAST_LENGTHS
from benchmarking.measures import compute_kl_divergence, predict
from benchmarking.results import Row
from benchmarking.selection import get_input, select_models
from benchmarking.tools.language import load_model
from benchmarking.tools.onnx_peers import open_predictor
from quantizer import quantize
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.formats.sessions import OnnxRuntimeSession
from quantizer.graph.examples import generate_inputs
from quantizer.util.digests import compute_digest
from quantizer.validation.latency import build_float_proxy, measure_latencies, open_unchecked_export

_EVALUATION_COUNT = 16
_WINDOW_TOKENS, _CALIBRATION_WINDOW_COUNT = 128, 64
_CLIP_SAMPLES, _CLIP_WORDS, _CALIBRATION_CLIP_COUNT = 40_000, 14, 32
_DECODING_FILES, _DECODING_WINDOW_COUNT, _DECODING_ROUNDS = ("quantizer", "quantizer-w4"), 4, 20


def _load_windows(name: str, calibration: list[str], evaluation: list[str]) -> tuple[Tensor, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def cut_windows(lines: list[str], count: int) -> Tensor:
        tokens = tokenizer("\n\n".join(lines), verbose=False).input_ids
        return torch.tensor(tokens[: count * _WINDOW_TOKENS]).view(count, _WINDOW_TOKENS)

    return cut_windows(calibration, _CALIBRATION_WINDOW_COUNT), cut_windows(evaluation, _EVALUATION_COUNT)


def _synthesize_clips(lines: list[str]) -> Tensor:
    waves = (synthesize_speech(" ".join(line.split()[:_CLIP_WORDS]))[:_CLIP_SAMPLES] for line in lines)
    clips = torch.stack([nn.functional.pad(wave, (0, _CLIP_SAMPLES - len(wave))) for wave in waves])
    return (clips - clips.mean(1, keepdim=True)) / clips.std(1, correction=0, keepdim=True)


def _load_clips(name: str, calibration: list[str], evaluation: list[str]) -> tuple[Tensor, Tensor]:
    return _synthesize_clips(calibration[:_CALIBRATION_CLIP_COUNT]), _synthesize_clips(evaluation[:_EVALUATION_COUNT])


# Each model's loader of calibration and evaluation samples, and its files.
_CASES = {
    "distilbert/distilgpt2": (_load_windows, LANGUAGE_FILES),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (_load_windows, LANGUAGE_FILES),
    "google-bert/bert-base-uncased": (_load_windows, EIGHT_BIT_FILES),
    "facebook/wav2vec2-base-960h": (_load_clips, EIGHT_BIT_FILES),
}


class FileCache:
    """The files of one model and one set of samples, each with a JSON record of its cost and scores."""

    def __init__(self, model_name: str, calibration: Tensor, inputs: Tensor, arguments: Namespace) -> None:
        self._model_name, self._inputs, self._peer_envs = model_name, inputs, arguments.peer_envs
        self._directory = arguments.cache / f"{Path(model_name).name}-{compute_digest([calibration, inputs])[:12]}"
        self._directory.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file({"samples": calibration}, self._directory / "calibration.safetensors")

    def get_path(self, name: str) -> Path:
        return self._directory / f"{name}.onnx"

    def measure_file(self, name: str) -> Row:
        """Return the record of the file `name`. It is written and scored first, unless it is a peer's and cached."""
        file, record_path = LANGUAGE_FILES[name], self._directory / f"{name}.json"
        if not file.is_own and record_path.exists() and self.get_path(name).exists():
            return json.loads(record_path.read_text())
        source, python = self.measure_file(file.source) if file.source else {}, Path(sys.executable)
        if file.requirements:
            python = install_peer(name, file.requirements.split(), self._peer_envs)
        run_worker(python, "benchmarking.tools.language", self._model_name, name, directory=self._directory)
        record = json.loads((self._directory / "report.json").read_text())
        record.setdefault("float_pass_seconds", source.get("float_pass_seconds"))
        if "cpu_seconds" in record:  # a file that continues another's quantization has its cost too
            record["float_passes"] = record["cpu_seconds"] / record["float_pass_seconds"] + source.get(
                "float_passes", 0
            )
            record["added_megabytes"] = max(x.get("added_megabytes") or 0 for x in (record, source)) or None
        record |= self._score_file(self.get_path(name))
        record_path.write_text(json.dumps(record))
        return record

    @cached_property
    def _float_logits(self) -> Tensor:
        model = load_model(self._model_name, self._inputs.is_floating_point())
        return predict(lambda sample: model(sample).logits, self._inputs.split(1))

    def _score_file(self, path: Path) -> Row:
        actual, expected = predict(open_predictor(path), self._inputs.split(1)), self._float_logits
        if not self._inputs.is_floating_point():  # the last token has no successor in the text
            actual, expected = actual[:, :-1], expected[:, :-1]
        return {
            "kl": statistics.fmean(map(compute_kl_divergence, expected, actual)),
            "top1_agreement": (actual.argmax(2) == expected.argmax(2)).double().mean().item(),
            "file_megabytes": path.stat().st_size / 1e6,
        }


def _add_latencies(rows: Mapping[str, Row], cache: FileCache, window: Tensor, rounds: int) -> None:
    """Time all files in turns, on one `window` and, for text, on its first token. None has a key-value cache."""
    sessions = [OnnxRuntimeSession(cache.get_path(name), threads=1) for name in rows]
    inputs = {"window": window} if window.is_floating_point() else {"window": window, "token": window[:, :1]}
    for label, tensor in inputs.items():
        latencies = dict(zip(rows, measure_latencies(sessions, [tensor], rounds), strict=True))
        for name, latency in latencies.items():
            rows[name] |= {f"{label}_milliseconds": 1e3 * latency, f"{label}_ratio": latency / latencies[FLOAT]}


def _read_paragraphs(arguments: Namespace) -> list[list[str]]:
    paths = (get_input(arguments, "paragraphs") / name for name in ("calib.txt", "val.txt"))
    return [path.read_text("utf-8").splitlines() for path in paths]


def measure_models(arguments: Namespace) -> Iterator[Row]:
    """Yield each file's row when it is scored, and again with its latencies."""
    paragraphs = _read_paragraphs(arguments)
    for model_name in select_models(_CASES, arguments):
        load_samples, files = _CASES[model_name]
        calibration, inputs = load_samples(model_name, *paragraphs)
        cache, rows = FileCache(model_name, calibration, inputs, arguments), dict[str, Row]()
        for name in (name for name in files if name == FLOAT or name in arguments.files):
            try:
                rows[name] = {"model": model_name, "file": name} | cache.measure_file(name)
            except subprocess.CalledProcessError as error:
                print(f"{name} failed for {model_name}:\n{(error.output or '')[-3000:]}", file=sys.stderr)
                raise
            if name in arguments.files:  # or else it is float, whose stored latencies must not be dropped
                yield rows[name]
        if arguments.rounds:
            _add_latencies(rows, cache, inputs[:1], arguments.rounds)
            yield from rows.values()


def _quantize_decoders(model_name: str, windows: Tensor) -> dict[str, QuantizedNetwork]:
    """Return the decoder graph of each file. Finetuning is omitted, since it changes only the weights' values."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    batches, settings = windows[:_DECODING_WINDOW_COUNT].split(BATCH_SIZE), {"finetune": None, "progress": False}
    networks = {
        x: quantize(model, batches, **settings, **LANGUAGE_FILES[x].settings).parts[""] for x in _DECODING_FILES
    }
    return {FLOAT: build_float_proxy(networks["quantizer"]), **networks}


def measure_decoding(arguments: Namespace) -> Iterator[Row]:
    """Time one decoding step of all files in turns, for each length of the key-value cache."""
    for model_name in select_models([name for name in _CASES if _CASES[name][1] is LANGUAGE_FILES], arguments):
        networks = _quantize_decoders(model_name, _load_windows(model_name, *_read_paragraphs(arguments))[0])
        signature, rows = networks[FLOAT].signature, [{"model": model_name, "file": name} for name in networks]
        with tempfile.TemporaryDirectory() as directory:
            sessions = [open_unchecked_export(networks[x], Path(directory, f"{x}.onnx"), threads=1) for x in networks]
            for past_length in PAST_LENGTHS:
                shapes = signature.decoder.resize_inputs(signature.example_shapes, 1, 1, past_length)
                inputs = generate_inputs(networks[FLOAT], shapes, seed=2)  # that seed masks no token
                latencies = measure_latencies(sessions, inputs, _DECODING_ROUNDS)
                for row, latency in zip(rows, latencies, strict=True):
                    row |= {
                        f"milliseconds_{past_length}": 1e3 * latency,
                        f"ratio_{past_length}": latency / latencies[0],
                    }
        yield from rows
