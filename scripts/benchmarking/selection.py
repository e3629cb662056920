"""The arguments of the subcommands that measure several tables, and the dispatch to `experiments/`."""

import fnmatch
import pkgutil
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterable
from pathlib import Path

from benchmarking.results import InputError, Table

_INPUTS = {
    "images": "a directory of 224x224 ImageNet images: calib/ (512 of them), val/ and val.csv (file,label)",
    "sentences": "a text file with one English sentence on each line",
    "paragraphs": "a directory with calib.txt and val.txt, which have one paragraph on each line",
}


def add_selection(parser: ArgumentParser, tables: Iterable[Table], *input_names: str) -> None:
    parser.add_argument("tables", nargs="+", choices=[table.name for table in tables if table.experiment])
    add_pattern(parser)
    for name in input_names:
        parser.add_argument(f"--{name}", type=Path, metavar="PATH", help=_INPUTS[name])


def add_pattern(parser: ArgumentParser) -> None:
    parser.add_argument("--only", default="*", metavar="PATTERN", help="measure only the models that match this glob")


def run_experiments(tables: Iterable[Table], arguments: Namespace) -> None:
    """Measure the selected tables on one thread."""
    import torch

    torch.set_num_threads(1)
    for table in (table for table in tables if table.name in arguments.tables):
        measure_rows = pkgutil.resolve_name(f"benchmarking.experiments.{table.experiment}")
        torch.manual_seed(0)
        with torch.no_grad():
            table.save_rows(measure_rows(arguments), arguments.results)


def select_models(names: Collection[str], arguments: Namespace) -> list[str]:
    if not (selected := fnmatch.filter(names, arguments.only)):
        raise InputError(f"--only {arguments.only} matches none of: {', '.join(names)}")
    return selected


def get_input(arguments: Namespace, name: str) -> Path:
    path = getattr(arguments, name)
    if path is None or not path.exists():
        raise InputError(f"--{name} must be {_INPUTS[name]}, not {path}")
    return path
