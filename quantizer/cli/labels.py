"""Read each image's class from a table, as spreadsheets save one, or from the name of its subdirectory."""

import csv
import io
import os
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path, PurePosixPath

from quantizer.cli.input_files import IMAGE_SUFFIXES, read_text
from quantizer.errors import DataError
from quantizer.util.extras import import_extra

_IMAGENET_CLASS_COUNT = 1000
_DELIMITERS = ",;\t| "
# In order of preference.
_FILE_HEADINGS = ("file", "filename", "path", "filepath", "image", "imagepath", "imagename", "imageid", "name", "id")
_LABEL_HEADINGS = ("label", "labelid", "classid", "classindex", "target", "class", "category")
# A spreadsheet may write 281 as 281.0, 281,00 or 2.81E+02. It may also write a thousand as 1.000, which is rejected.
_NUMBER = re.compile(r"\d{1,9}([.,]00?)?|\d([.,]\d{1,20})?[eE]\+?0?\d", re.ASCII)


def read_classes(path: Path) -> dict[str, int]:
    """Return each name's index. A name that occurs twice, as "crane" does in ImageNet, is ambiguous and omitted."""
    names = [normalize_name(line) for line in read_text(path, DataError).strip().split("\n")]
    if "" in names:
        raise DataError(f"{path}, line {names.index('') + 1}: a class has no name.")
    return {name: index for index, name in enumerate(names) if names.count(name) == 1}


def read_labels(path: Path, root: Path, images: Sequence[Path], classes: Mapping[str, int] | None) -> dict[Path, int]:
    """Read the table at `path`. A row gives a path under `root`, or a unique name with or without its suffix."""
    rows, labels = _read_rows(path), dict[Path, int]()
    for (location, name, text), found in zip(rows, _find_images(root, images, (row[1] for row in rows)), strict=True):
        if len(found) != 1:
            raise DataError(f"{location}: {root} has {len(found) or 'no'} images named {name!r}.")
        if (label := (classes or {}).get(text, _parse_integer(text))) is None:
            expected = "one of the names in --classes" if classes else "a class number. For names, add --classes"
            raise DataError(f"{location}: the label {text!r} is not {expected}.")
        if labels.setdefault(found[0], label) != label:
            raise DataError(f"{location}: {name} has the label {label} here and {labels[found[0]]} above.")
    if not labels:
        raise DataError(f"{path} labels none of the images in {root}. It needs the columns file and label.")
    if unlabelled := len(images) - len(labels):
        print(f"Omitted, since {path} gives them no label: {unlabelled:,} images.", file=sys.stderr)
    return labels


def label_by_subdirectory(
    root: Path, images: Sequence[Path], class_count: int, classes: Mapping[str, int] | None
) -> dict[Path, int]:
    if loose := [image for image in images if image.parent == root]:
        raise DataError(f"{loose[0]} is in no class subdirectory. Give each class a subdirectory, or pass --labels.")
    subdirectories = {image: normalize_name(image.relative_to(root).parts[0]) for image in images}
    indices = index_subdirectories(set(subdirectories.values()), class_count, classes)
    examples = ", ".join(f"{name} is {indices[name]}" for name in list(indices)[:3])
    print(f"Classes are taken from the subdirectories: {examples}{', ...' * (len(indices) > 3)}", file=sys.stderr)
    return {image: indices[name] for image, name in subdirectories.items()}


def index_subdirectories(names: Iterable[str], class_count: int, classes: Mapping[str, int] | None) -> dict[str, int]:
    """Index `names` by `classes`, else as ImageNet's synsets, else by their own numbers, else as ImageFolder does."""
    names = sorted(names)
    if classes is None and class_count == _IMAGENET_CLASS_COUNT and all(re.fullmatch(r"n\d{8}", x) for x in names):
        synsets = import_extra("timm.data", "vision").ImageNetInfo().label_names()
        classes = {synset: index for index, synset in enumerate(synsets)}
    if classes is not None:
        if unknown := [name for name in names if name not in classes]:
            raise DataError(f"The subdirectory {unknown[0]!r} is not the name of exactly one class.")
        return {name: classes[name] for name in names}
    if all(name.isdecimal() and int(name) < class_count for name in names):
        return {name: int(name) for name in names}
    if len(names) != class_count:
        raise DataError(
            f"There are {len(names)} class subdirectories, and the model has {class_count} outputs. "
            "List all class names in a file, in the order of the outputs, and pass it as --classes."
        )
    return {name: index for index, name in enumerate(names)}


def normalize_name(text: str) -> str:
    """Strip `text` and compose its accents, which macOS decomposes in file names."""
    return unicodedata.normalize("NFC", text).strip()


def _parse_integer(text: str) -> int | None:
    """Return the integer in a cell, or None. 1.23E+03 gives None, since it may be any of ten integers."""
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) and int(number.as_tuple().exponent) <= 0 else None


def _find_images(root: Path, images: Sequence[Path], names: Iterable[str]) -> Iterator[list[Path]]:
    """Yield the images that each name matches. It may be a Windows path, and may start with a path to `root`."""
    by_path: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    by_ending: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for image in images:
        for path in {image, image.with_suffix("")}:
            parts = tuple(map(normalize_name, path.relative_to(root).parts))
            for start in range(len(parts)):
                (by_ending if start else by_path)[parts[start:]].append(image)
    root_prefix, root = None, root.absolute()
    for name in names:
        parts = PurePosixPath(name.replace("\\", "/")).parts
        found = by_path.get(parts) or by_ending.get(parts, [])
        if not found and (start := next((i for i in range(1, len(parts)) if parts[i:] in by_path), 0)):
            # The prefix denotes `root` only if all rows share it, and it names no child or sibling of `root`.
            root_prefix, last = root_prefix or parts[:start], parts[start - 1]
            is_root = last in (normalize_name(root.name), normalize_name(root.resolve().name))
            is_other = any(os.path.isdir(base / last) for base in (root, root.parent))  # noqa: PTH112
            found = by_path[parts[start:]] if parts[:start] == root_prefix and (is_root or not is_other) else []
        yield found


def _read_rows(path: Path) -> list[tuple[str, str, str]]:
    """Return each row's location, file and label, with the first delimiter that gives a table. Titles are skipped."""
    text = read_text(path, DataError)
    for delimiter in _DELIMITERS:
        reader, columns, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), None, []
        try:
            for cells in ([normalize_name(cell) for cell in line] for line in reader):
                location = f"{path}, line {reader.line_num}"
                if not any(cells) or delimiter.join(cells).startswith("# "):
                    continue
                if not columns and (columns := _find_headings(cells)):
                    continue
                if columns := columns or _infer_columns(cells, location):
                    name, label = (cells[column] if column < len(cells) else "" for column in columns)
                    rows.append((location, name, label))
        except csv.Error as error:
            raise DataError(f"{path}, line {reader.line_num}: {error}.") from error
        if columns:
            return rows
    return []


def _find_headings(cells: list[str]) -> tuple[int, int] | None:
    """Return the columns of the file and the label, if `cells` are headings."""
    keys = [re.sub("[ _-]", "", cell).lower() for cell in cells]
    files, labels = ([keys.index(x) for x in headings if x in keys] for headings in (_FILE_HEADINGS, _LABEL_HEADINGS))
    return (files[0], labels[0]) if files and labels else None


def _infer_columns(cells: list[str], location: str) -> tuple[int, int] | None:
    """Return the columns of the file and the label, if `cells` are an image's name and one other value."""
    filled = [column for column, cell in enumerate(cells) if cell]
    file = next((column for column in filled if cells[column].lower().endswith(IMAGE_SUFFIXES)), None)
    if file is not None and len(filled) > 2:
        raise DataError(f"{location}: of several columns, two must be headed file and label.")
    return None if file is None or len(filled) < 2 else (file, min(set(filled) - {file}))
