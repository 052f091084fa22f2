"""The `turnout` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn

from turnout import __version__
from turnout.cli import (
    bench_compare,
    bench_engine,
    bench_kernels,
    bench_serve,
    chat,
    evaluate,
    explain,
    generate,
    run_batch,
    serve,
)
from turnout.cli.flag_checks import check_flags, describe_unknown, find_problems
from turnout.cli.parser import FlexibleArgumentParser
from turnout.cli.secret_flags import drop_misplaced_secrets, has_secret
from turnout.errors import InputErrors
from turnout.logs import StderrHandler
from turnout.validation import one_line

_COMMANDS = (
    ("generate", generate.configure, "answer one prompt"),
    ("chat", chat.configure, "chat in the terminal, with a model or a running server"),
    ("serve", serve.configure, "serve OpenAI's and Anthropic's APIs"),
    ("run-batch", run_batch.configure, "answer a file of requests in OpenAI's batch format"),
    ("explain", explain.configure, "show which kernels a model would run, and why"),
)
_BENCHMARKS = (
    ("kernels", bench_kernels.configure, "time every eligible kernel of each op"),
    ("engine", bench_engine.configure, "time the standard workloads on a model"),
    ("serve", bench_serve.configure, "load any OpenAI-compatible server, and time it"),
    (
        "compare",
        bench_compare.configure,
        "compare two settings of the engine, in speed and in quality",
    ),
)
# As a shell reports SIGINT and SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


class CommandParser(FlexibleArgumentParser):
    """The parser of `turnout` and of each of its subcommands. Each error is one line."""

    free_text_flags = (
        "--kernels",
        "--prompt",
        "--quick",
        "--system-prompt",
        "--stop",
        "--a",
        "--b",
    )

    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a later flag shares its start.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]
        self.set_defaults(parser=self, log_handler=StderrHandler)  # the innermost command's wins

    def _normalize(self, argv: Iterable[str]) -> list[str]:
        words = super()._normalize(argv)
        if self._subparsers:
            return words
        return drop_misplaced_secrets(words, self.problems)

    def report_problems(self) -> None:
        """Leaves the malformed flags to `_parse`, which reports them with all other bad flags."""

    def warn(self, message: str) -> None:
        handler: StderrHandler = self.get_default("log_handler")()
        handler.write("warning", message)

    def error(self, message: str) -> NoReturn:
        self.exit_with_errors([*self.problems.messages, message])

    def exit_with_errors(self, messages: Sequence[str]) -> NoReturn:
        lines = "\n".join(f"turnout: error: {one_line(message)}" for message in messages)
        self.exit(2, f"{lines} (see {self.prog} --help)\n")


def make_parser() -> CommandParser:
    """Returns the parser of the whole command. Each subcommand's module adds its own flags."""
    description = "Run language models, with images, video and audio."
    parser = CommandParser(prog="turnout", description=description)
    parser.add_argument("--version", action="version", version=f"turnout {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, configure, summary in _COMMANDS:
        command = commands.add_parser(name, help=summary)
        configure(command)
        command.add_config_flag()

    bench = commands.add_parser("bench", help="measure speed")
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")
    for name, configure, summary in _BENCHMARKS:
        command = benchmarks.add_parser(name, help=summary)
        configure(command)
        command.add_config_flag()

    # lm_eval has a --help and a --config of its own.
    summary = "run lm_eval, with Turnout as a backend"
    evaluate.configure(commands.add_parser("eval", help=summary, add_help=False))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    # A terminal that cannot show one character must not lose the rest.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    logger = logging.getLogger("turnout")
    logger.setLevel(logging.INFO if arguments.verbose else logging.WARNING)
    handler: StderrHandler = arguments.log_handler()
    logger.addHandler(handler)
    try:
        check_flags(arguments)
        arguments.run(arguments)
        print(end="", flush=True)  # so that a closed pipe is noticed here
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        if arguments.verbose:
            raise
        messages = error.messages if isinstance(error, InputErrors) else [str(error)]
        for message in messages:
            handler.write("error", " ".join(message.splitlines()) or type(error).__name__)
        return 1
    finally:
        logger.removeHandler(handler)
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = make_parser()
    if argv[:1] == ["eval"]:  # the rest is lm_eval's to read
        return parser.parse_args(argv[:1], argparse.Namespace(rest=argv[1:]))
    if has_secret(argv) and argv[0].startswith("-"):  # argparse would quote the key as the command
        parser.error("the command must come before its flags")
    arguments, unknown = parser.parse_known_args(argv)
    command = arguments.parser
    unknown_messages = describe_unknown(unknown, command, has_key=has_secret(argv))
    malformed = [*command.problems.messages, *unknown_messages]
    if malformed:
        command.exit_with_errors(find_problems(arguments, malformed).messages)
    return arguments
