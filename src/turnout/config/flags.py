"""Makes command-line flags from the fields that `config/settings.py` declares."""

import argparse
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turnout.config.settings import SettingField

_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_flags(parser: argparse.ArgumentParser, settings: Iterable[SettingField]) -> None:
    """Adds a flag for each setting, under its group's heading. A flag that is left out is None."""
    groups: dict[str | None, Any] = {None: parser}
    for field in settings:
        heading = field.setting.group
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        flag = flag_of(field.name)
        groups[heading].add_argument(
            flag, *field.setting.aliases, help=_help(field), **_parsing_options(field)
        )


def given_flags(arguments: argparse.Namespace, settings: Iterable[SettingField]) -> dict[str, Any]:
    """Returns the values of those settings that are on the command line."""
    values = {field.name: getattr(arguments, field.name, None) for field in settings}
    return {name: value for name, value in values.items() if value is not None}


def json_value(text: str) -> Any:
    """Parses a flag's value as JSON."""
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def deep_merge(base: Any, changes: Any) -> Any:
    """Returns `base` with the changes applied, key by key in nested objects."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: deep_merge(base.get(key), value) for key, value in changes.items()}


def flag_of(name: str) -> str:
    """Returns the flag of a setting. The keys after a dot keep their underscores."""
    setting_name, dot, keys = name.partition(".")
    return "--" + setting_name.replace("_", "-") + dot + keys


def whole_number(text: str) -> int:
    """Parses an integer with vLLM's suffixes: 1k is 1,000 and 1K is 1,024."""
    match = re.fullmatch(r"(?P<number>\d{1,18}(\.\d+)?)(?P<unit>[kmgKMG])", text.strip())
    if match:
        return round(float(match["number"]) * _UNITS[match["unit"]])
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number, or one such as 32k or 32K"
        ) from None


def _whole_number_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else whole_number(text)


def _parsing_options(field: SettingField) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that say how the flag's value is parsed."""
    setting = field.setting
    if field.type is bool:
        return dict(action=argparse.BooleanOptionalAction)
    if field.type is int:
        return dict(type=_whole_number_or_auto if setting.auto else whole_number, metavar="N")
    if field.type is float:
        return dict(type=float, metavar=setting.metavar)
    if field.type is Sequence:
        return dict(nargs="+", metavar=setting.metavar)
    if field.type in (Mapping, object):
        return dict(type=json_value, metavar="JSON")
    return dict(choices=setting.choices or None, metavar=setting.metavar)


def _help(field: SettingField) -> str:
    """Returns a flag's help, with its default unless that is off or empty."""
    text = field.setting.help
    if text is None:
        return argparse.SUPPRESS
    default = field.default
    if default is True:
        return f"{text} (default: on)"
    if default is False or default in (None, (), {}):
        return text
    if isinstance(default, float):
        return f"{text} (default: {default:g})"
    return f"{text} (default: {default})"
