"""Merge the flags and the TOML file into the API's options and the settings for images."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from quantizer.cli.input_files import read_text
from quantizer.errors import OptionError
from quantizer.options import Options, check_known_key

# `inputs` and `metric` are functions, `max_drop` goes with `metric`, and torchrun decides `distributed`.
_API_ONLY_OPTIONS = ("inputs", "metric", "max_drop", "distributed")
_OPTION_NAMES = [field.name for field in fields(Options) if field.name not in _API_ONLY_OPTIONS]
_NULLABLE_OPTIONS = ("finetune", "activation_bits", "block_size")
_MAX_STD = 10  # pixels in [0, 1] have at most 0.5, and statistics on the 0 to 255 scale are near 60


@dataclass(frozen=True)
class ImageSettings:
    """The user's preprocessing settings. None leaves a choice to the model."""

    shape: list[int] | None = None
    resize: bool = True
    crop: float | None = None
    mean: list[float] | None = None
    std: list[float] | None = None

    def __post_init__(self) -> None:
        is_shape = _are_numbers(self.shape) and all(type(size) is int and size > 0 for size in self.shape or ())
        checks = {
            "shape": (is_shape, "a list of positive integers"),
            "resize": (isinstance(self.resize, bool), "true or false"),
            "crop": (_are_numbers([self.crop]) and 0 < (self.crop or 0) <= 1, "above 0 and at most 1"),
            "mean": (_are_numbers(self.mean), "a list of numbers"),
            "std": (_are_numbers(self.std) and min(self.std or [0]) > 0, "a list of positive numbers"),
        }
        for name, (is_valid, expected) in checks.items():
            if not is_valid and getattr(self, name) is not None:
                raise OptionError(f"{name} must be {expected}, not {getattr(self, name)!r}.")


_IMAGE_KEYS = [field.name for field in fields(ImageSettings)]


def _check_pixel_scale(images: Mapping[str, Any]) -> None:
    """Reject a `mean` or a `std` that is meant for pixels from 0 to 255."""
    for name, limit in (("mean", 1), ("std", _MAX_STD)):
        values = images.get(name, [])
        if _are_numbers(values) and max(map(abs, values)) > limit:
            given, scaled = (" ".join(f"{value / divisor:.6g}" for value in values) for divisor in (1, 255))
            raise OptionError(
                f"{name} {given} is on the 0 to 255 scale, but pixels are in [0, 1] when it is applied. "
                f"Divide both mean and std by 255: {name} {scaled}."
            )


def _are_numbers(values: Any) -> bool:
    is_list = isinstance(values, list) and bool(values)
    return is_list and all(type(x) in (int, float) and math.isfinite(x) for x in values)


def read_settings(flags: dict[str, Any], saved: dict[str, Any] | None = None) -> tuple[Options, ImageSettings]:
    """Return the options for `quantize`, and the settings for images.

    A flag replaces the config file's value, and both replace the one `saved` with a model. `overrides` accumulate.
    """
    options, images = read_config(flags["config"]) if flags.get("config") else ({}, {})
    given = _convert_none({name: flags[name] for name in _OPTION_NAMES if name in flags})
    merged = options.setdefault("overrides", {})
    for overrides in given.pop("overrides", ()):
        for pattern, settings in Options(overrides=overrides).overrides.items():
            merged[pattern] = merged.pop(pattern, {}) | settings  # it moves to the end, since later patterns win
    images |= {name: flags[name] for name in _IMAGE_KEYS if name in flags}
    _check_pixel_scale(images)
    defaults = {name: value for name, value in (saved or {}).items() if name in _IMAGE_KEYS}
    return Options(**options | given), ImageSettings(**defaults | images)


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the file's options, and its [images] table."""
    text = read_text(path, OptionError)
    try:
        options = _convert_none(tomllib.loads(text))
        images = options.pop("images", {})
        if not isinstance(images, dict):
            raise OptionError("images must be a table, [images].")
        for name in options:
            if name in _IMAGE_KEYS:
                raise OptionError(f"{name} belongs under [images].")
            check_known_key(name, [*_OPTION_NAMES, "images"], "option")
        for name in images:
            if name in _OPTION_NAMES:
                raise OptionError(f"{name} belongs at the top, before the first [table].")
            check_known_key(name, _IMAGE_KEYS, "setting for images")
        overrides = options.get("overrides")  # TOML reads [overrides.layer1.conv] as a table within a table
        for pattern, settings in overrides.items() if isinstance(overrides, dict) else ():
            if isinstance(settings, dict) and any(isinstance(value, dict) for value in settings.values()):
                raise OptionError(f'A layer name with dots needs quotes, as in [overrides."{pattern}.conv"].')
        Options(**options)
        ImageSettings(**images)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}.") from error
    except (ValueError, OverflowError) as error:  # an OptionError, or a number too long to read
        raise OptionError(f"{path}: {error}") from error
    return options, images


def _convert_none(options: dict[str, Any]) -> dict[str, Any]:
    """Convert "none" to None, which neither TOML nor a shell has, also within tables of overrides."""
    converted = {name: _convert_none(x) if isinstance(x, dict) else x for name, x in options.items()}
    return converted | {name: None for name in _NULLABLE_OPTIONS if options.get(name) == "none"}
