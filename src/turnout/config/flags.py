"""Makes command-line flags from the settings' fields."""

import argparse
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turnout.config.settings import SettingField

_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_flags(parser: argparse.ArgumentParser, settings: Iterable[SettingField]) -> None:
    """Adds a flag for each setting, under the heading of its group. A flag that is not given is None."""
    groups: dict[str | None, Any] = {None: parser}
    for declared in settings:
        title = declared.setting.group
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        flag = "--" + declared.name.replace("_", "-")
        groups[title].add_argument(
            flag, *declared.setting.aliases, help=_help(declared), **_parsing(declared)
        )


def given_flags(arguments: argparse.Namespace, settings: Iterable[SettingField]) -> dict[str, Any]:
    """Returns the values of those settings that the command line gave."""
    values = {declared.name: getattr(arguments, declared.name, None) for declared in settings}
    return {name: value for name, value in values.items() if value is not None}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def whole_number(text: str) -> int:
    """Reads an integer with vLLM's suffixes: 1k is 1,000 and 1K is 1,024."""
    with_unit = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG])", text.strip())
    if with_unit:
        return round(float(with_unit[1]) * _UNITS[with_unit[2]])
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number, or one such as 32k or 32K"
        ) from None


def _whole_number_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else whole_number(text)


def _parsing(declared: SettingField) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that say how the flag's value is read."""
    setting = declared.setting
    if declared.type is bool:
        return dict(action=argparse.BooleanOptionalAction)
    if declared.type is int:
        return dict(type=_whole_number_or_auto if setting.auto else whole_number, metavar="N")
    if declared.type is float:
        return dict(type=float, metavar=setting.metavar)
    if declared.type is Sequence:
        return dict(nargs="+", metavar=setting.metavar)
    if declared.type in (Mapping, object):
        return dict(type=json_value, metavar="JSON")
    return dict(choices=setting.choices or None, metavar=setting.metavar)


def _help(declared: SettingField) -> str:
    text = declared.setting.help
    if text is None:
        return argparse.SUPPRESS
    default = declared.default
    if default is True:
        return f"{text} (default: on)"
    if default is False or default in (None, (), {}):
        return text
    shown = f"{default:g}" if isinstance(default, float) else default
    return f"{text} (default: {shown})"
