"""Find the files of the DATA argument, and read text files."""

import os
from pathlib import Path
from typing import NoReturn

from quantizer.errors import DataError, QuantizationError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
_SUFFIXES = {
    "images": IMAGE_SUFFIXES,
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"),
    "text": (".txt", ".md", ".raw"),
    "arrays": (".npy", ".npz"),
}
_IGNORED_DIRECTORIES = (".", "__MACOSX", "@eaDir")  # prefixes; thumbnails and resource forks are named like images


class DataFiles:
    """The files under `path`, by the kind of data that they hold."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.paths = [path] if os.path.isfile(path) else _list_files(path)  # noqa: PTH113 (Path.is_file can raise)
        self.by_kind = {kind: [x for x in self.paths if x.suffix.lower() in xs] for kind, xs in _SUFFIXES.items()}

    def select_kind(self, preferred: str) -> str:
        """Return `preferred` if there are such files, and otherwise "arrays", which any model takes."""
        if kind := next((kind for kind in (preferred, "arrays") if self.by_kind[kind]), None):
            return kind
        hint = " Text and audio need a Hugging Face model." if preferred == "images" else ""
        raise DataError(
            f"{self.path} holds no {preferred} ({' '.join(_SUFFIXES[preferred])}) and no .npy or .npz file.{hint}"
        )


def _list_files(root: Path) -> list[Path]:
    """Return the files under `root` in a fixed order, except hidden ones. Each link is followed once."""

    def raise_data_error(error: OSError) -> NoReturn:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error

    files, visited = [], set()
    for parent, directories, names in root.walk(on_error=raise_data_error, follow_symlinks=True):
        visited.add(parent.resolve())
        unvisited = (name for name in directories if (parent / name).resolve() not in visited)
        directories[:] = sorted(name for name in unvisited if not name.startswith(_IGNORED_DIRECTORIES))
        files += [parent / name for name in sorted(names) if not name.startswith(".")]
    return files


def read_text(path: Path, error_type: type[QuantizationError]) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise error_type(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise error_type(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
