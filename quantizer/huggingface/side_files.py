"""The files beside the ONNX files: the configuration, the tokenizer, and sentence-transformers' other modules."""

import contextlib
import copy
import json
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from quantizer.errors import ExportError, summarize_error
from quantizer.graph.capture.generation import can_generate
from quantizer.partition.float_weights import allow_float_weights
from quantizer.util.extras import import_extra

_STANDARD_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize")
# Each group is copied only as a whole, so that files of two tokenizers are never mixed.
_PREPROCESSOR_GROUPS = (
    "tokenizer_config.json tokenizer.json special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt "
    "tokenizer.model spiece.model sentencepiece.bpe.model spm.model source.spm target.spm normalizer.json "
    "chat_template.jinja",
    "preprocessor_config.json processor_config.json",
)


def is_from_library(model: nn.Module, library: str) -> bool:
    return any(base.__module__.partition(".")[0] == library for base in type(model).__mro__)


def find_transformer(model: nn.Module) -> nn.Module | None:
    """Return the model of the transformers library that `model` is, or that one of sentence-transformers holds."""
    modules = model.modules() if is_from_library(model, "sentence_transformers") else [model]
    return next((x for x in modules if is_from_library(x, "transformers") and hasattr(x, "save_pretrained")), None)


def create_side_files(model: Any, transformer: Any) -> dict[Path, bytes]:
    """Return the content of each file that the `save_pretrained` of `model` writes, but for the weights.

    `model` must be a copy: sentence-transformers sets attributes as it saves.
    """
    with tempfile.TemporaryDirectory() as directory:
        try:
            if model is transformer:
                _save_configs(transformer, directory)
            else:
                vars(transformer)["save_pretrained"] = lambda path, **_: _save_configs(transformer, path)
                with allow_float_weights():  # its later modules, such as a Dense layer, run in torch and in float
                    model.save(directory, create_model_card=False)
                _use_portable_class_names(Path(directory, "modules.json"))
        except (ValueError, TypeError) as error:  # transformers validates the values, and writes them as JSON
            raise ExportError(f"The model's configuration cannot be saved: {summarize_error(error)}") from error
        return {x.relative_to(directory): x.read_bytes() for x in sorted(Path(directory).rglob("*")) if x.is_file()}


def _save_configs(transformer: Any, directory: str) -> None:
    config = copy.deepcopy(transformer.config)
    config.architectures, config.dtype = [type(transformer).__name__], transformer.dtype
    config.save_pretrained(directory)
    if can_generate(transformer):
        transformer.generation_config.save_pretrained(directory)


def _use_portable_class_names(path: Path) -> None:
    """Name the standard modules as the hub's models do. optimum requires a release that lacks their newer paths."""
    modules = json.loads(path.read_bytes())
    for module in modules:
        package, *_, class_name = module["type"].split(".")
        if package == "sentence_transformers" and class_name in _STANDARD_MODULES:
            module["type"] = f"{package}.models.{class_name}"
    path.write_text(json.dumps(modules, indent=2), encoding="utf-8")


def collect_preprocessor_files(config: Any, directory: Path) -> dict[Path, bytes]:
    """Return the tokenizer's and the processor's files that `directory` lacks, from where the model was loaded.

    That is a local directory or the cache of the Hugging Face hub. Nothing is downloaded.
    """
    files: dict[Path, bytes] = {}
    for names in (group.split() for group in _PREPROCESSOR_GROUPS if config.name_or_path):
        if not any((directory / name).exists() for name in names):
            files |= {Path(name): path.read_bytes() for name in names if (path := _find_source_file(config, name))}
    return files


def _find_source_file(config: Any, name: str) -> Path | None:
    path: object = Path(config.name_or_path, name)
    if not Path(config.name_or_path).is_dir():
        hub, path = import_extra("huggingface_hub", "huggingface"), None
        with contextlib.suppress(ValueError):  # a directory that no longer exists is not a valid repository name
            path = hub.try_to_load_from_cache(config.name_or_path, name, revision=getattr(config, "_commit_hash", None))
    return Path(path) if isinstance(path, str | Path) and Path(path).is_file() else None
