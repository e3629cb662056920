"""Read and validate the files of a `quantize_result` directory."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantizer.errors import FormatError
from quantizer.util.torch_files import read_torch_file

PathLike = str | os.PathLike[str]
QUANT_INFO, PARAMETERS, BIAS_CORRECTIONS = "quant_info.json", "param.pth", "bias_corr.pth"
_SIZE_KEY = re.compile(r"::\w*(add|sub|mul|div|divide|const)_\d+$")
_POSITIONS = range(-100, 101)  # well within the range of a float32 scale


@dataclass(frozen=True)
class QuantInfo:
    """The contents of quant_info.json. `parameters` and `outputs` map each key to an 8-bit tensor's fix position."""

    parameters: dict[str, int]
    outputs: dict[str, int]
    fast_finetuned: bool
    bias_corrected: bool
    size_keys: list[str]  # the keys of arithmetic on sizes, which have no position


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error


def read_quant_info(path: Path) -> QuantInfo:
    match content := read_json(path):
        case {"param": dict(parameters), "output": dict(outputs)}:
            flags = [content.get(name, False) for name in ("fast_finetuned", "bias_corrected")]
        case _:
            raise FormatError(f'{path} is not a {QUANT_INFO}: it lacks the tables "param" and "output".')
    if not all(isinstance(flag, bool) for flag in flags):
        raise FormatError(f"In {path}, fast_finetuned and bias_corrected must be true or false.")
    if content.get("input"):
        raise FormatError(f"{path} has input quantizers, for mixed bit widths. Calibrate again with 8 bits.")
    size_keys = [key for key, entry in outputs.items() if entry == [[8, None]] and _SIZE_KEY.search(key)]
    parameters = {key: _parse_position(path, key, entry) for key, entry in parameters.items()}
    outputs = {key: _parse_position(path, key, entry) for key, entry in outputs.items() if key not in size_keys}
    return QuantInfo(parameters, outputs, flags[0], flags[1], size_keys)


def _parse_position(path: Path, key: str, entry: Any) -> int:
    match entry:
        case [[8, position]] | [[8, position], [8, None]] if type(position) is int and position in _POSITIONS:
            return position
        case [[_, None]]:
            problem = "was never calibrated"
        case [[_, _, _, _]]:
            problem = "has a float scale: the file is for a CPU or GPU, not the DPU"
        case _:
            problem = f"must be [[8, position]], not {entry!r:.60}"
    raise FormatError(f"In {path}, {key!r:.80} {problem}.")


def read_dict(path: Path) -> dict[str, Any]:
    """Load a file of `torch.save`. Only tensors and primitive values are accepted, so the file cannot run code."""
    if not path.is_file():
        raise FormatError(f"{path} is missing.")
    content = read_torch_file(path)
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise FormatError(f"{path} does not hold a dict with string keys.")
    return content
