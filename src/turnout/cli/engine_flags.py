"""The engine's settings as flags of the `turnout` commands."""

import argparse
from collections.abc import Collection
from functools import partial
from typing import Any

from turnout.cli.flag_checks import add_check
from turnout.config.engine import DEVICE, MODEL_HELP, EngineConfig
from turnout.config.flags import add_flags, given_flags
from turnout.config.settings import SettingField
from turnout.engine.arg_utils import engine_settings
from turnout.errors import Problems

# Only `serve` has these flags. Other commands take no chat from a stranger, and some have a --seed
# of their own.
_FOR_SERVING = ("seed", "allowed_local_media_path")


def add_device_flags(parser: argparse.ArgumentParser, also: Collection[str] = ()) -> None:
    """Adds the flags of a command that runs kernels but no engine, and those named in `also`."""
    settings = [
        declared
        for declared in engine_settings()
        if declared.setting.group == DEVICE or declared.name in also
    ]
    add_flags(parser, settings)
    _add_verbose(parser)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL and the flags of a command that runs an engine offline."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_settings(parser, without=("model", *_FOR_SERVING))


def add_settings(parser: argparse.ArgumentParser, without: Collection[str]) -> None:
    """Adds a flag for each of the engine's settings, apart from those named in `without`."""
    settings = [declared for declared in engine_settings() if declared.name not in without]
    add_flags(parser, settings)
    add_check(parser, partial(_check_settings, settings))
    _add_verbose(parser)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags that were given, as arguments of `LLM`."""
    return given_flags(arguments, engine_settings())


def engine_config(arguments: argparse.Namespace, **settings: Any) -> EngineConfig:
    """Returns the config that the flags give, with `settings` in place of their flags."""
    return EngineConfig.from_arguments(**(given_settings(arguments) | settings))


def _check_settings(
    settings: list[SettingField], arguments: argparse.Namespace, problems: Problems
) -> None:
    # A command that lacks its model says so by itself.
    model = getattr(arguments, "model_tag", None) or arguments.model or "MODEL"
    with problems.collecting():
        EngineConfig.from_arguments(model, **given_flags(arguments, settings))


def _add_verbose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verbose", action="store_true", help="log memory use and start-up times; show tracebacks"
    )
