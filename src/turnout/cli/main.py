"""The `turnout` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from turnout import __version__
from turnout.cli import (
    bench_compare,
    bench_engine,
    bench_kernels,
    bench_serve,
    evaluate,
    explain,
    generate,
    serve,
)
from turnout.cli.parser import FlexibleArgumentParser


class Parser(FlexibleArgumentParser):
    free_text_flags = ("--kernels", "--prompt", "--stop", "--a", "--b")

    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a later flag shares its start.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]
        self.set_defaults(parser=self)  # the innermost command's wins

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"turnout: error: {message} (see {self.prog} --help)\n")


class _Log(logging.Handler):
    def emit(
        self, record: logging.LogRecord
    ) -> None:  # looks up sys.stderr each time: a progress bar replaces it
        print(f"turnout: {record.levelname.lower()}: {self.format(record)}", file=sys.stderr)


def make_parser() -> Parser:
    parser = Parser(
        prog="turnout", description="Run language models, with images, video and audio."
    )
    parser.add_argument("--version", action="version", version=f"turnout {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate.configure(commands.add_parser("generate", help="answer one prompt"))
    serve.configure(commands.add_parser("serve", help="serve the OpenAI API"))
    explain.configure(
        commands.add_parser("explain", help="show which kernels a model would run, and why")
    )
    benchmarks = commands.add_parser("bench", help="measure speed").add_subparsers(
        required=True, metavar="BENCHMARK"
    )
    bench_kernels.configure(
        benchmarks.add_parser("kernels", help="time every eligible kernel of each op")
    )
    bench_engine.configure(
        benchmarks.add_parser("engine", help="time the standard workloads on a model")
    )
    bench_serve.configure(
        benchmarks.add_parser("serve", help="load any OpenAI-compatible server, and time it")
    )
    bench_compare.configure(
        benchmarks.add_parser("compare", help="tell whether one choice of kernels is faster")
    )
    evaluate.configure(
        commands.add_parser("eval", help="run lm_eval, with Turnout as a backend", add_help=False)
    )
    for name in ("generate", "serve", "explain"):
        commands.choices[name].add_config_flag()
    for benchmark in benchmarks.choices.values():
        benchmark.add_config_flag()
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # a terminal that cannot show a character must not lose the rest
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    logger, log = logging.getLogger("turnout"), _Log()
    logger.setLevel(logging.INFO if arguments.verbose else logging.WARNING)
    logger.addHandler(log)
    try:
        arguments.run(arguments)
        print(end="", flush=True)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (
        BrokenPipeError
    ):  # the reader has left, as `head` does; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        if arguments.verbose:
            raise
        print(
            f"turnout: error: {' '.join(str(error).splitlines()) or type(error).__name__}",
            file=sys.stderr,
        )
        return 1
    finally:
        logger.removeHandler(log)
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = make_parser()
    if argv[:1] == ["eval"]:  # the rest is lm_eval's to read
        return parser.parse_args(argv[:1], argparse.Namespace(rest=argv[1:]))
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments
