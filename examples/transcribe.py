"""Transcribe English speech with Whisper's two files, in ONNX Runtime alone.

    q = quantize(whisper, features)
    q.export("out/whisper.onnx")

python examples/transcribe.py out/whisper.onnx speech.wav

The processor of transformers makes the spectrogram and the text. No model runs in torch.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoProcessor, GenerationConfig


class Whisper:
    def __init__(self, path: Path, config: GenerationConfig) -> None:
        files = (path.with_suffix(f".{part}.onnx") for part in ("model.encoder", "decoder"))
        self.encoder, self.decoder = map(onnxruntime.InferenceSession, files)
        self.config = config

    def generate(self, features: np.ndarray, prompt: list[int]) -> list[int]:
        """Decode one clip greedily."""
        (states,) = self.encoder.run(None, {"model.encoder.input_features": features})
        past_inputs = [x for x in self.decoder.get_inputs() if x.name.startswith("past_key_values")]
        past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in past_inputs}
        input_ids, tokens = prompt, []
        while len(prompt) + len(tokens) < self.config.max_length:
            inputs = {"input_ids": np.array([input_ids]), "encoder_hidden_states": states}
            logits, *present = self.decoder.run(None, inputs | past)
            # Only the first step returns the cross-attention tensors. Later they are empty.
            past |= {name: array for name, array in zip(past, present, strict=True) if array.size}
            scores = logits[0, -1]
            scores[self.config.suppress_tokens + ([] if tokens else self.config.begin_suppress_tokens)] = -np.inf
            input_ids = [int(scores.argmax())]
            if input_ids == [self.config.eos_token_id]:
                break
            tokens += input_ids
        return tokens


def build_english_prompt(config: GenerationConfig) -> list[int]:
    task = [config.lang_to_id["<|en|>"], config.task_to_id["transcribe"]]
    return [config.decoder_start_token_id, *task, config.no_timestamps_token_id]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="as it was given to export")
    parser.add_argument("speech", help="a .wav file of at most 30 seconds")
    parser.add_argument("--model", default="openai/whisper-tiny", help="whose processor and settings are used")
    arguments = parser.parse_args()

    rate, samples = wavfile.read(arguments.speech)
    wave = samples.reshape(len(samples), -1).mean(1)
    wave = resample_poly((wave - wave.mean()) / max(1e-9, np.ptp(wave)), 16000, rate)
    processor, config = (
        AutoProcessor.from_pretrained(arguments.model),
        GenerationConfig.from_pretrained(arguments.model),
    )
    features = processor(wave, sampling_rate=16000, return_tensors="np").input_features
    tokens = Whisper(arguments.path, config).generate(features, build_english_prompt(config))
    print(processor.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
