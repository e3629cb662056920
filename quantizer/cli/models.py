"""Load the MODEL argument: a timm or Hugging Face name, FILE.py:CALLABLE, or a .pt2 file."""

import difflib
import importlib.util
import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from quantizer.cli.huggingface import HuggingFaceModel
from quantizer.errors import FormatError, OptionError, QuantizationError, summarize_error
from quantizer.graph.capture.copying import Model
from quantizer.graph.capture.tracing import silence_tracing
from quantizer.util.extras import import_extra
from quantizer.util.torch_files import read_torch_file

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
_FILE_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript", ".ckpt", ".bin", ".safetensors", ".onnx")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    input_config: dict[str, Any] = field(default_factory=dict)  # in timm's terms
    example: Any = None  # the batch that a .pt2 file stores
    pretrained: HuggingFaceModel | None = None


def is_huggingface_name(name: str) -> bool:
    """Return whether `name` is a model's directory, or OWNER/NAME on the hub. timm loads those of the owner timm."""
    is_hub_name = bool(re.fullmatch(r"(?!timm/)[\w.-]+/[\w.-]+", name)) and not _is_file_name(name)
    return is_hub_name or Path(name, "config.json").is_file()


def _is_file_name(name: str) -> bool:
    return name.lower().endswith((*_FILE_SUFFIXES, ".py")) or Path(name).is_file()


def load_model(name: str, weights: Path | None) -> LoadedModel:
    """Build or load the model that `name` denotes, with the `weights` if they are given."""
    state = None if weights is None else _read_weights(weights)
    # Every command and every rank must build the same model, even if some of its weights are random.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        if python := re.fullmatch(r"(.+\.py)(?::(.*))?", name):
            model = _load_python_model(Path(python[1]), python[2])
        elif _is_file_name(name) or is_huggingface_name(name):
            if weights is not None:
                raise OptionError(f"--weights goes with a timm name or FILE.py:CALLABLE. {name} holds its own.")
            if not is_huggingface_name(name):
                return _load_exported_program(Path(name))
            pretrained = HuggingFaceModel(name)
            return LoadedModel(pretrained.model, pretrained=pretrained)
        else:
            model = _load_timm_model(name.removeprefix("timm/"), state)
    if state is not None:
        _load_weights(model, state, weights)
    if hasattr(model, "pretrained_cfg"):
        return LoadedModel(model.eval(), import_extra("timm.data", "vision").resolve_model_data_config(model))
    return LoadedModel(model.eval())


def _load_python_model(path: Path, name: str | None) -> nn.Module:
    if not name:
        raise OptionError(f"Name the function or class that builds the model, as in {path}:build.")
    _check_exists(path)
    # The prefix keeps a file that is named like a library from shadowing that library.
    spec = importlib.util.spec_from_file_location(f"_quantizer_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None, "a .py file has a loader"
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Its imports are found beside it and in the working directory, but with lower priority than libraries.
    sys.path += [entry for entry in map(str, (path.resolve().parent, Path.cwd())) if entry not in sys.path]
    try:
        spec.loader.exec_module(module)
        attribute = getattr(module, name, None)
        model = attribute() if callable(attribute) and not isinstance(attribute, nn.Module) else attribute
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        location = f" at line {lines[-1]}" if lines else ""
        raise QuantizationError(f"{path}:{name} failed{location}: {summarize_error(error)}") from error
    if attribute is None:
        raise OptionError(f"{path} defines no {name!r}.{_suggest_name(name, list(vars(module)))}")
    if not isinstance(model, nn.Module):
        raise OptionError(f"{path}:{name} returns a {type(model).__name__}, not an nn.Module.")
    return model


def _load_timm_model(name: str, state: Mapping[str, Tensor] | None) -> nn.Module:
    timm = import_extra("timm", "vision")
    if Path(name).is_dir() and not timm.is_model(name):
        raise OptionError(f"{name} has no config.json, so it is not the directory of a Hugging Face model.")
    if ":" not in name and not timm.is_model(name):
        hint = _suggest_name(name, timm.list_models() + timm.list_pretrained())
        raise OptionError(f"{name!r} is not a timm model, a Hugging Face OWNER/NAME, a path or FILE.py:CALLABLE.{hint}")
    try:
        if state is None:
            return timm.create_model(name, pretrained=True)
        model = timm.create_model(name)
        head = state.get(f"{model.pretrained_cfg.get('classifier')}.weight")  # finetuned models have their own classes
        class_count = model.num_classes if head is None else len(head)
        return model if class_count == model.num_classes else timm.create_model(name, num_classes=class_count)
    except Exception as error:  # a bad tag, or any of the hub client's errors
        raise QuantizationError(f"timm cannot load {name}: {summarize_error(error)}") from error


def _load_exported_program(path: Path) -> LoadedModel:
    _check_exists(path)
    if path.suffix.lower() != ".pt2":
        raise FormatError(
            f"{path} is not a .pt2 file. If it holds weights, give the model as a timm name or FILE.py:CALLABLE, and "
            "this file as --weights. If it is TorchScript, save the original model with torch.export.save instead."
        )
    try:
        with silence_tracing():
            program = torch.export.load(path)
            args, kwargs = program.example_inputs or ((), {})
    except Exception as error:
        raise FormatError(f"{path} cannot be loaded: {summarize_error(error)}") from error
    if kwargs or not args:
        return LoadedModel(program)
    is_one_tensor = len(args) == 1 and isinstance(args[0], Tensor)
    return LoadedModel(program, {"input_size": tuple(args[0].shape[1:])} if is_one_tensor else {}, args)


def _read_weights(path: Path) -> dict[str, Tensor]:
    _check_exists(path)
    try:
        state = safetensors.torch.load_file(path) if path.suffix.lower() == ".safetensors" else read_torch_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise FormatError(f"{path} is damaged or unreadable: {summarize_error(error)}") from error
    if not isinstance(state, Mapping):
        raise FormatError(f"{path} holds a {type(state).__name__}, not a state dict.")
    return dict(next((state[key] for key in _CHECKPOINT_KEYS if isinstance(state.get(key), Mapping)), state))


def _load_weights(model: nn.Module, state: dict[str, Tensor], path: Path | None) -> None:
    for prefix in ("module.", "_orig_mod."):  # DistributedDataParallel and torch.compile
        if not state.keys() & model.state_dict().keys():
            state = {str(name).removeprefix(prefix): tensor for name, tensor in state.items()}
    try:
        model.load_state_dict(state)
    except (RuntimeError, AttributeError) as error:
        lines = [line.strip()[:200] for line in str(error).splitlines()]
        raise FormatError(f"{path} does not match the model. {' '.join(lines[1:3] or lines)}") from error


def _check_exists(path: Path) -> None:
    if not path.is_file():
        raise QuantizationError(f"There is no file {path}.")


def _suggest_name(name: str, candidates: list[str]) -> str:
    return "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, candidates, n=1))
