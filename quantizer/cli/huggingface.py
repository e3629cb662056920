"""Load a model of the transformers library with its tokenizer or processor. Code from its repository never runs."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantizer.cli.parser import DEFAULT_SEQUENCE_LENGTH
from quantizer.errors import OptionError, QuantizationError, summarize_error
from quantizer.graph.signature import Call
from quantizer.util.extras import import_extra

# By a model's main input: the kind of data, the class that preprocesses it, and that one's name in a processor.
_MODALITIES = {
    "input_ids": ("text", "AutoTokenizer", "tokenizer"),
    "input_values": ("audio", "AutoFeatureExtractor", "feature_extractor"),
    "input_features": ("audio", "AutoFeatureExtractor", "feature_extractor"),
    "pixel_values": ("images", "AutoImageProcessor", "image_processor"),
}
_SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_SENTENCE_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


class HuggingFaceModel:
    """The model in the directory or the repository `name`, in float32."""

    def __init__(self, name: str) -> None:
        self._name, self._transformers = name, import_extra("transformers", "huggingface")
        with self._convert_errors("load the model"):
            config = self._transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            model_class = self._find_model_class(next(iter(config.architectures or ()), "AutoModel"))
            self.model: Any = model_class.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
        if (input_name := self.model.main_input_name) not in _MODALITIES:
            raise OptionError(f"{name} takes {input_name}, not text, audio or images. Give it as FILE.py:CALLABLE.")
        self.modality, self._preprocessor_class, self._preprocessor_name = _MODALITIES[input_name]
        self.is_seq2seq: bool = self.model.can_generate() and config.is_encoder_decoder
        self.is_decoder: bool = self.model.can_generate() and not config.is_encoder_decoder

    @cached_property
    def processor(self) -> Any:
        """All that converts the model's inputs and outputs: a model that transcribes has a tokenizer too."""
        transcribes = self.modality != "text" and (self.is_seq2seq or type(self.model).__name__.endswith("ForCTC"))
        with self._convert_errors("load the tokenizer or processor of"):
            processor_class = getattr(self._transformers, "AutoProcessor" if transcribes else self._preprocessor_class)
            processor = processor_class.from_pretrained(self._name, trust_remote_code=False)
        # Without files, transformers builds a tokenizer that has only its special tokens.
        if self.modality == "text" and not processor.get_vocab().keys() - set(processor.all_special_tokens):
            raise QuantizationError(f"{self._name} has no tokenizer. Add it with tokenizer.save_pretrained.")
        return processor

    @property
    def preprocessor(self) -> Any:
        """The tokenizer, the feature extractor or the image processor that produces the model's inputs."""
        return getattr(self.processor, self._preprocessor_name, self.processor)

    def resolve_sequence_length(self, requested: int | None) -> int:
        """Return the number of tokens in a sample, or in a generated text. It must fit the position embeddings."""
        config = self.model.config.get_text_config(decoder=True)
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        if requested and limit and requested > limit:
            raise OptionError(f"--sequence-length {requested} exceeds the {limit} positions of {self._name}.")
        return requested or min(DEFAULT_SEQUENCE_LENGTH, limit or DEFAULT_SEQUENCE_LENGTH)

    def create_example(self) -> dict[str, Tensor]:
        """Return a batch of two synthetic samples."""
        if self.modality == "text":
            return dict(self.preprocessor(["An example for the graph"] * 2, return_tensors="pt"))
        if self.modality == "audio":
            rate = self.preprocessor.sampling_rate
            return dict(self.preprocessor(list(torch.randn(2, rate).numpy()), sampling_rate=rate, return_tensors="pt"))
        return dict(self.preprocessor(list(torch.randint(256, (2, 224, 224, 3)).byte().numpy()), return_tensors="pt"))

    def generate_texts(self, model: Any, call: Call, max_length: int) -> list[str]:
        """Generate with `model`, a version of this one, by the search of its generation config but without sampling."""
        with self._convert_errors("generate with"):
            tokens = model.generate(*call.args, **call.kwargs, max_length=max_length, do_sample=False)
        return self.processor.batch_decode(tokens, skip_special_tokens=True)

    def save_processor(self, directory: Path) -> None:
        """Write the tokenizer or processor, and a sentence encoder's pooling and later modules."""
        self.processor.save_pretrained(directory)
        module_paths = filter(None, (module["path"] for module in self._sentence_modules))
        names = [*_SENTENCE_FILES, *(f"{path}/{file}" for path in module_paths for file in _SENTENCE_MODULE_FILES)]
        for name in names if self._sentence_modules else ():
            with self._convert_errors(f"load {name} of"):
                source = self._find_file(name)
            if source and (directory / name).resolve().is_relative_to(directory.resolve()):
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, directory / name)

    def _find_model_class(self, architecture: str) -> Any:
        # Some sentence encoders still name the head that they were pretrained with, which has no weights.
        has_pooling = any(module["type"].endswith("Pooling") for module in self._sentence_modules)
        if has_pooling and "For" in architecture:
            return self._transformers.AutoModel
        if not hasattr(self._transformers, architecture):
            raise ValueError(f"transformers has no class {architecture}, and code from a repository is never run")
        return getattr(self._transformers, architecture)

    @cached_property
    def _sentence_modules(self) -> list[dict[str, Any]]:
        """The modules of sentence-transformers, if it saved the model."""
        path = self._find_file("modules.json")
        return json.loads(path.read_bytes()) if path else []

    def _find_file(self, name: str) -> Path | None:
        if Path(self._name).is_dir():
            return path if (path := Path(self._name, name)).is_file() else None
        hub = import_extra("huggingface_hub", "huggingface")
        try:
            return Path(hub.hf_hub_download(self._name, name))
        except hub.errors.EntryNotFoundError:
            return None

    @contextmanager
    def _convert_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of transformers, of the hub's client, or of a damaged file
            raise QuantizationError(f"Cannot {action} {self._name}: {summarize_error(error)}") from error
