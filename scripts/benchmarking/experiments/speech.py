"""Synthesize speech with espeak-ng."""

import subprocess
import tempfile
from pathlib import Path

import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor

SAMPLE_RATE = 16_000


def synthesize_speech(text: str, voice: str = "en") -> Tensor:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "speech.wav")
        subprocess.run(["espeak-ng", "-v", voice, "-w", path, "--stdin"], input=text.encode(), check=True)
        rate, samples = wavfile.read(path)
    return torch.from_numpy(resample_poly(samples.astype("float32"), SAMPLE_RATE, rate))
