"""Decode image files at their full bit depth, preprocess them, and stream them in batches."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizer.cli.config import ImageSettings
from quantizer.cli.readers import Reader, concatenate_samples
from quantizer.errors import DataError, OptionError, summarize_error
from quantizer.util.extras import import_extra

_MAX_VALUE = 2**16 - 1
_LUMA = (0.299, 0.587, 0.114)  # as Pillow converts to grey
_ORIENTATION = 274  # an EXIF tag
_PPM_HEADER = re.compile(rb"P6(?:(?:\s|#.*\n)+(\d+)){3}\s")  # captures the last number: the maximum value
# For a model that does not describe its input. The statistics are ImageNet's.
_DEFAULT_CONFIG: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 1.0,
}
_MAX_DECODER_THREADS, _MAX_PREFETCHED_IMAGES, _MAX_PREFETCHED_BYTES = 4, 64, 32 * 10**6
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def open_image(path: Path, mode: str) -> list[Any]:
    """Return the upright image in `mode` (L, RGB or RGBA): one Pillow image, or at 16 bits a float one per channel.

    Alpha is dropped unless `mode` has it, as in torchvision's and timm's loaders.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            if file.mode == "F":
                raise ValueError("its pixels are floats of unknown range; pass them as arrays")
            if (pixels := _decode_16_bits(path, file)) is None:
                image = ImageOps.exif_transpose(file)
                return [(image.convert("RGBA") if image.mode == "P" else image).convert(mode)]
            bands = [Image.fromarray(band.astype(np.float32)) for band in _convert_bands(pixels, mode)]
            for band in bands:
                band.getexif()[_ORIENTATION] = file.getexif().get(_ORIENTATION, 1)
            return list(map(ImageOps.exif_transpose, bands))
    except Exception as error:  # each decoder has its own error types
        raise DataError(f"The image {path} cannot be read ({summarize_error(error)}). Remove or replace it.") from error


def _decode_16_bits(path: Path, file: Any) -> np.ndarray | None:
    """Return [height, width, channels] in [0, 1], or None for an 8-bit file. Pillow would truncate colour to 8 bits."""
    if file.mode.startswith("I"):
        return np.asarray(file)[..., None] / _MAX_VALUE
    if file.format == "PPM" and (header := _PPM_HEADER.match(data := path.read_bytes())) and int(header[1]) > 255:
        samples = np.frombuffer(data, ">u2", 3 * file.width * file.height, header.end())
        return samples.reshape(file.height, file.width, 3) / int(header[1])
    if file.format in ("PNG", "TIFF") and file.mode in ("RGB", "RGBA"):
        imagecodecs = import_extra("imagecodecs", "vision")
        if (info := imagecodecs.iminfo(path))["dtype"] == np.uint16:
            samples = imagecodecs.imread(path) / _MAX_VALUE
            return (
                np.moveaxis(samples, 0, 2)
                if info.get("planarconfig") == imagecodecs.TIFF.PLANARCONFIG.SEPARATE
                else samples
            )
    return None


def _convert_bands(pixels: np.ndarray, mode: str) -> list[np.ndarray]:
    bands, is_grey = list(np.moveaxis(pixels, 2, 0)), pixels.shape[2] < 3
    if mode == "L":
        return [bands[0] if is_grey else pixels[..., :3] @ _LUMA]
    return [*(bands[:1] * 2 if is_grey else []), *bands, np.ones_like(bands[0])][: len(mode)]


def get_sample_shape(settings: ImageSettings, config: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(settings.shape or config.get("input_size") or _DEFAULT_CONFIG["input_size"])


class Preprocessing:
    """Converts an image file to a tensor, by the user's `settings`, else the model's `config`, else ImageNet's."""

    def __init__(self, settings: ImageSettings, config: Mapping[str, Any]) -> None:
        import_extra("PIL", "vision")
        shape, config = get_sample_shape(settings, config), {**_DEFAULT_CONFIG, **config}
        if len(shape) != 3 or shape[0] not in _MODES:
            raise OptionError(f"Images need a --shape of CxHxW with 1, 3 or 4 channels, not {shape}.")
        channels, crop = shape[0], settings.crop or config["crop_pct"]
        # The fields of the `ImageSettings` that reproduce this preprocessing.
        self.settings: dict[str, Any] = {"shape": list(shape), "crop": crop, "resize": settings.resize}
        for name, neutral in (("mean", 0.0), ("std", 1.0)):
            given, default = getattr(settings, name), config[name]
            if given and len(given) not in (1, channels):
                raise OptionError(f"{name} has {len(given)} values, and the images have {channels} channels.")
            self.settings[name] = list(given or (default if len(default) == channels else [neutral]))
        self._mode, self._transforms = _MODES[channels], []
        if settings.resize:  # timm's last two make a tensor and normalize it, which is done here for all channels
            config |= {"input_size": shape, "crop_pct": crop}
            self._transforms = import_extra("timm.data", "vision").create_transform(**config).transforms[:-2]

    def __call__(self, path: Path) -> Tensor:
        bands = open_image(path, self._mode)
        for transform in self._transforms:
            bands = list(map(transform, bands))
        # In NumPy, since torch would start a thread pool for each decoder.
        pixels = np.concatenate([np.atleast_3d(band).transpose(2, 0, 1) for band in bands])
        pixels = pixels.astype(np.float32, order="C") / (255 if pixels.dtype == np.uint8 else 1)
        mean, std = (np.array(self.settings[name], np.float32)[:, None, None] for name in ("mean", "std"))
        return torch.from_numpy((pixels.clip(0, 1) - mean) / std)  # resizing floats can overshoot

    def __str__(self) -> str:
        size = "x".join(map(str, self.settings["shape"]))
        geometry = f"resized to {size}, crop {self.settings['crop']:g}" if self.settings["resize"] else "not resized"
        mean, std = (" ".join(f"{value:g}" for value in self.settings[name]) for name in ("mean", "std"))
        return f"{geometry}, mean {mean}, std {std}"

    def read_batches(self, files: Iterable[Path], batch_size: int) -> Iterator[Tensor]:
        """Stack the files' images in order. A batch ends early where the next image has another size."""
        for _, images in itertools.groupby(self._prefetch_images(files), key=lambda image: image.shape):
            yield from map(torch.stack, itertools.batched(images, batch_size))

    def _prefetch_images(self, files: Iterable[Path]) -> Iterator[Tensor]:
        """Yield the files' images in order. Other threads decode the next ones while the caller computes."""
        pending: deque[Future[Tensor]] = deque()
        max_pending = 0  # known once an image has been decoded
        with ThreadPoolExecutor(min(_MAX_DECODER_THREADS, torch.get_num_threads()), "quantizer images") as pool:
            for file in files:
                pending.append(pool.submit(self, file))
                while len(pending) > max_pending:
                    image = pending.popleft().result()
                    max_pending = min(_MAX_PREFETCHED_IMAGES, _MAX_PREFETCHED_BYTES // image.nbytes)
                    yield image
            yield from (future.result() for future in pending)


class ImageFiles(Reader):
    sample_noun = "image"

    def __init__(self, files: list[Path], preprocessing: Preprocessing) -> None:
        self.files, self._preprocessing = files, preprocessing
        self.description, self.metadata = str(preprocessing), {"images": preprocessing.settings}

    def __len__(self) -> int:
        return len(self.files)

    def read_batches(self, indices: Sequence[int], batch_size: int) -> Iterator[Tensor]:
        return self._preprocessing.read_batches((self.files[index] for index in indices), batch_size)


class ProcessorImages(Reader):
    """Images as an image processor of the transformers library converts them. It takes 8-bit RGB."""

    sample_noun = "image"

    def __init__(self, files: list[Path], processor: Any) -> None:
        import_extra("PIL", "vision")
        self.files, self._processor, self.description = files, processor, f"converted by {type(processor).__name__}"

    def __len__(self) -> int:
        return len(self.files)

    def read_batches(self, indices: Sequence[int], batch_size: int) -> Iterator[dict[str, Tensor]]:
        return concatenate_samples((self._convert_image(self.files[index]) for index in indices), batch_size)

    def _convert_image(self, path: Path) -> Mapping[str, Tensor]:
        pixels = np.dstack(open_image(path, "RGB"))
        if pixels.dtype != np.uint8:
            pixels = (pixels * 255).round().astype(np.uint8)
        return self._processor(pixels, input_data_format="channels_last", return_tensors="pt")
