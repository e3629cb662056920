"""The directory of --save-pretrained: what `q.save_pretrained` writes, and the model's tokenizer or processor."""

import tempfile
from argparse import Namespace
from pathlib import Path

from quantizer.cli import outputs
from quantizer.cli.huggingface import HuggingFaceModel
from quantizer.cli.models import is_huggingface_name
from quantizer.errors import OptionError
from quantizer.huggingface.directory import select_pretrained_format
from quantizer.model import QuantizedModel


def check_pretrained_directory(arguments: Namespace, target: str) -> None:
    """Reject another kind of model, a target that optimum cannot run, and a directory with the user's own model."""
    if not is_huggingface_name(arguments.model):
        raise OptionError(f"--save-pretrained needs a Hugging Face name or directory, not {arguments.model}.")
    select_pretrained_format(target).require_packages()
    directory = arguments.save_pretrained
    outputs.check_recorded([directory / "config.json", *directory.rglob("*.onnx")], arguments.force)


def write_pretrained_directory(arguments: Namespace, quantized: QuantizedModel, pretrained: HuggingFaceModel) -> None:
    """Write a temporary directory first, since the names of the files are not known before."""
    directory = arguments.save_pretrained
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as temporary_directory:
        pretrained.save_processor(Path(temporary_directory))
        quantized.save_pretrained(temporary_directory)
        outputs.copy_recorded(Path(temporary_directory), directory, arguments.force)
