"""The `quantizer` command. Nothing here imports torch until the arguments have been parsed."""

import io
import os
import sys
from collections.abc import Sequence

from quantizer.cli.parser import ExitCode, build_parser
from quantizer.errors import OptionError, QuantizationError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may have characters that the encoding lacks
    try:
        arguments = build_parser().parse_args(argv)
        from quantizer.cli import commands

        code = getattr(commands, f"run_{arguments.command}")(arguments) or ExitCode.DONE
        sys.stdout.flush()
        return code
    except QuantizationError as error:
        print(f"quantizer: error: {error}", file=sys.stderr)
        return ExitCode.USAGE if isinstance(error, OptionError) else ExitCode.FAILED
    except KeyboardInterrupt:
        print("\nquantizer: interrupted", file=sys.stderr)
        return ExitCode.INTERRUPTED
    except BrokenPipeError:  # as under `| head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.FAILED
