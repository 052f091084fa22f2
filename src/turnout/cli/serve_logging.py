"""The flags and variables that set what `turnout serve` logs. They have vLLM's names."""

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from turnout import validation
from turnout.cli.flag_checks import add_check
from turnout.errors import Problems
from turnout.logs import TimestampHandler
from turnout.server.log_limit import LogRateLimit

LEVEL_VARIABLE = "VLLM_LOGGING_LEVEL"
INTERVAL_VARIABLE = "VLLM_LOG_STATS_INTERVAL"
_STATS_INTERVAL = 10.0  # seconds
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL", "NOTSET")
_UVICORN_LEVELS = ("trace", "debug", "info", "warning", "error", "critical")
_LIBRARY_LOGGERS = ("uvicorn", "asyncio", "py.warnings")


def add_logging_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags, and gives the command's log timestamps."""
    parser.set_defaults(log_handler=TimestampHandler)
    add_check(parser, _check_variables)
    group = parser.add_argument_group("logging")
    group.add_argument(
        "--log-level",
        type=str.upper,
        choices=_LEVELS,
        metavar="LEVEL",
        help=f"DEBUG, INFO, WARNING or ERROR (default: ${LEVEL_VARIABLE}, or INFO)",
    )
    group.add_argument(
        "--enable-log-requests",
        action=argparse.BooleanOptionalAction,
        help="log a line for each request, without its prompt",
    )
    group.add_argument(
        "--disable-access-log-for-endpoints",
        metavar="PATHS",
        help="leave out those lines for these paths, such as /health,/metrics",
    )
    hidden = argparse.SUPPRESS
    for flag in ("--disable-uvicorn-access-log", "--disable-log-requests"):
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=hidden)
    group.add_argument("--uvicorn-log-level", choices=_UVICORN_LEVELS, help=hidden)
    # These have no effect: every response has an id, and no prompt is logged.
    group.add_argument(
        "--enable-request-id-headers", action=argparse.BooleanOptionalAction, help=hidden
    )
    group.add_argument("--max-log-len", type=int, help=hidden)


def logging_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `ServerConfig` that say which lines the server writes."""
    paths = (arguments.disable_access_log_for_endpoints or "").split(",")
    return dict(
        access_log=_wants_access_log(arguments),
        unlogged_paths=tuple(path.strip() for path in paths if path.strip()),
        log_stats_interval=None if arguments.disable_log_stats else _stats_interval(),
    )


@contextmanager
def server_logging(arguments: argparse.Namespace) -> Iterator[None]:
    """Sets the log's levels, bounds it, and takes in the libraries' warnings, for one block."""
    level = _log_level(arguments)
    engine_level = level
    if level == logging.INFO and not arguments.verbose:
        engine_level = logging.WARNING  # its details of start-up are for --verbose
    uvicorn_level = logging.getLevelNamesMapping().get(
        (arguments.uvicorn_log_level or "").upper(), logging.NOTSET
    )
    levels = {
        "turnout": engine_level,
        "turnout.server": level,
        "turnout.access": level,
        **dict.fromkeys(_LIBRARY_LOGGERS, max(level, logging.WARNING)),
        "uvicorn": max(level, uvicorn_level, logging.WARNING),
    }

    with ExitStack() as undo:
        for name, logger_level in levels.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logger_level)
        for handler in logging.getLogger("turnout").handlers:
            handler.addFilter(LogRateLimit())
            for logger in map(logging.getLogger, _LIBRARY_LOGGERS):
                logger.addHandler(handler)
                undo.callback(logger.removeHandler, handler)
        logging.captureWarnings(True)
        undo.callback(logging.captureWarnings, False)
        yield


def _check_variables(arguments: argparse.Namespace, problems: Problems) -> None:
    with problems.collecting():
        _log_level(arguments)
    with problems.collecting():
        _stats_interval()


def _log_level(arguments: argparse.Namespace) -> int:
    """Returns the level that the flags give, or else the variable."""
    name = arguments.log_level
    if name is None and not arguments.verbose:
        name = os.environ.get(LEVEL_VARIABLE, "").strip().upper()
    name = name or "INFO"
    validation.one_of(LEVEL_VARIABLE, name, _LEVELS)
    return max(logging.getLevelNamesMapping()[name], logging.DEBUG)


def _wants_access_log(arguments: argparse.Namespace) -> bool:
    if arguments.enable_log_requests is not None:
        return bool(arguments.enable_log_requests)
    if arguments.disable_uvicorn_access_log or arguments.disable_log_requests:
        return False
    if arguments.uvicorn_log_level:
        return arguments.uvicorn_log_level in ("trace", "debug", "info")
    return arguments.verbose or _log_level(arguments) == logging.DEBUG


def _stats_interval() -> float:
    text = os.environ.get(INTERVAL_VARIABLE, "").strip()
    try:
        seconds = float(text or _STATS_INTERVAL)
    except ValueError:
        raise ValueError(f"{INTERVAL_VARIABLE} must be a number of seconds, not {text!r}") from None
    return seconds if seconds > 0 else _STATS_INTERVAL  # as in vLLM
