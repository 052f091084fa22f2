"""The `turnout` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import NoReturn

from turnout.cli import bench_kernels, explain, generate


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a later flag shares its start.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"turnout: error: {message} (see {self.prog} --help)\n")


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:  # looks up sys.stderr each time: a progress bar replaces it
        print(f"turnout: {record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


def make_parser() -> Parser:
    parser = Parser(prog="turnout", description="Run language and vision-language models.")
    parser.add_argument("--version", action="version", version=f"turnout {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate.configure(commands.add_parser("generate", help="answer one prompt"))
    explain.configure(commands.add_parser("explain", help="show which kernels a model would run, and why"))
    benchmarks = commands.add_parser("bench", help="measure speed").add_subparsers(required=True, metavar="BENCHMARK")
    bench_kernels.configure(benchmarks.add_parser("kernels", help="time every eligible kernel of each op"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that cannot show a character must not lose the rest
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = make_parser().parse_args(_attach_values(sys.argv[1:] if argv is None else argv))
    logger, log = logging.getLogger("turnout"), _Log()
    logger.setLevel(logging.INFO if arguments.verbose else logging.WARNING)
    logger.addHandler(log)
    try:
        arguments.run(arguments)
        print(end="", flush=True)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        if arguments.verbose:
            raise
        print(f"turnout: error: {' '.join(str(error).splitlines()) or type(error).__name__}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(log)
    return 0


def _attach_values(argv: Sequence[str]) -> list[str]:
    """argparse would take the value in `--kernels -triton` or `--stop ---` for a flag."""
    attached, words = [], iter(argv)
    for word in words:
        value = next(words, None) if word in ("--kernels", "--prompt", "--stop") else None
        attached.append(word if value is None else f"{word}={value}")
    return attached


def _version() -> str:
    try:
        return version("turnout")
    except PackageNotFoundError:
        return "(not installed)"
