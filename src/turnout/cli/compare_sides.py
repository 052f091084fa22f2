"""Reads `--a` and `--b` of `turnout bench compare`.

Each is `default`, a comma list of engine settings and kernel overrides, or the engine's own flags:

    quantization=fp8,kv_cache_dtype=fp8,rope=triton
    "--quantization fp8 --kv-cache-dtype fp8 --kernels rope=triton"

A list is turned into flags, so that values are read and checked as they are in every command.
"""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from turnout.bench.compare.sides import Side
from turnout.cli.parser import FlexibleArgumentParser
from turnout.config.engine import EngineConfig
from turnout.config.flags import add_flags, flag_of, given_flags
from turnout.config.settings import SettingField
from turnout.config.vllm_compat import did_you_mean
from turnout.config.vllm_tuning import find_tuning, log_tuning
from turnout.engine.arg_utils import engine_settings
from turnout.layers.quantization.online import ONLINE_SCHEMES
from turnout.ops.catalog import installed_catalog

_DEFAULT = "default"
_UNSET = ("none", "null", _DEFAULT)  # values that undo a flag that is given for both sides
_TRUE = ("true", "1", "yes", "on")
_FALSE = ("false", "0", "no", "off")


class _SettingsParser(FlexibleArgumentParser):
    """Parses the engine's flags, and raises ValueError for a bad one."""

    def __init__(self) -> None:
        super().__init__(prog="turnout", add_help=False, allow_abbrev=False)
        add_flags(self, engine_settings())

    def error(self, message: str) -> NoReturn:
        raise ValueError(message.removeprefix("argument "))


def read_side(flag: str, text: str, shared_settings: Mapping[str, Any]) -> Side:
    """Returns the side that `flag` describes. Its settings replace those of both sides."""
    try:
        settings = _read_flags(shlex.split(text)) if _is_flags(text) else _read_list(text)
        if "seed" in settings:
            raise ValueError("seed cannot differ, because both sides get the same prompts")
        fixed = dict(kernels="", enable_prefix_caching=False)  # "" hides TURNOUT_KERNELS
        config = EngineConfig.from_arguments(**{**shared_settings, **fixed, **settings})
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from error
    log_tuning(f"{flag_of(name)} in {flag}" for name in find_tuning(settings))
    return Side(text.strip() or _DEFAULT, settings, config)


def _is_flags(text: str) -> bool:
    """Returns whether a text starts with a flag, and not with a ban such as -triton."""
    first_word, *_ = text.replace("=", " ").split() or [""]
    aliases = [alias for field in engine_settings() for alias in field.setting.aliases]
    return first_word.startswith("--") or first_word in aliases


def _read_flags(words: list[str]) -> dict[str, Any]:
    arguments, unknown = _SettingsParser().parse_known_args(words)
    if unknown:
        flag = unknown[0].partition("=")[0]
        flags = [flag_of(field.name) for field in engine_settings()]
        raise ValueError(f"{flag} is not a flag of the engine{did_you_mean(flag, flags)}")
    return given_flags(arguments, engine_settings())


def _read_list(text: str) -> dict[str, Any]:
    fields = {field.name: field for field in engine_settings()}
    words = []
    overrides = []
    unset: dict[str, Any] = {}
    for item in _split_items(text):
        key, has_value, value = map(str.strip, item.partition("="))
        name, dot, subkeys = key.partition(".")
        field = fields.get(name.replace("-", "_"))
        if _has_second_setting(value, fields):
            raise ValueError(f"in {item!r}, separate settings with commas")
        if field is None and _is_switched_off(item, fields):
            words.append(flag_of(item))
        elif field is None:
            _check_override(item, fields)
            overrides.append(item)
        elif field.name == "kernels" and has_value:
            overrides.append(value)
        elif field.type is bool and not dot:
            words.append(_switch(field.name, value if has_value else "true"))
        elif not value:
            raise ValueError(f"{key} needs a value, as in {key}=VALUE")
        elif value.lower() in _UNSET and not dot and field.name != "model":
            unset[field.name] = None
        else:
            words.append(f"{flag_of(field.name)}{dot}{subkeys}={value}")

    overrides = [override for override in overrides if override != _DEFAULT]
    if overrides:
        words.append(f"--kernels={','.join(overrides)}")
    return unset | _read_flags(words)


def _split_items(text: str) -> list[str]:
    """Splits a text at the commas that are outside the brackets of JSON values."""
    items = [""]
    depth = 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def _has_second_setting(value: str, fields: Mapping[str, SettingField]) -> bool:
    """Returns whether a value runs on into another SETTING=VALUE, after a space."""
    return any(name.replace("-", "_") in fields for name in re.findall(r"\s([\w-]+)=", value))


def _is_switched_off(item: str, fields: Mapping[str, SettingField]) -> bool:
    """Returns whether an item is a boolean setting's negation, such as no-trial."""
    negations = [f"no_{field.name}" for field in fields.values() if field.type is bool]
    return item.replace("-", "_") in negations


def _check_override(item: str, fields: Mapping[str, SettingField]) -> None:
    """Raises ValueError for an item that names no setting, and does not look like an override."""
    catalog = installed_catalog()
    op_names = [op.name for op in catalog.ops]
    name, has_value, _ = map(str.strip, item.partition("="))
    if item.startswith(("-", "+")) or name in op_names or item in (_DEFAULT, *catalog.providers()):
        return
    if has_value:
        hint = did_you_mean(name, [*fields, *op_names])
        raise ValueError(f"{name} is neither a setting of the engine nor an op{hint}")
    meant = [f"{name}={item}" for name in _settings_that_take(item, fields)]
    hint = f"; did you mean {' or '.join(meant)}?" if meant else ""
    raise ValueError(
        f"{item!r} is neither SETTING=VALUE nor a known provider of kernels "
        f"({', '.join(catalog.providers())}){hint}"
    )


def _settings_that_take(value: str, fields: Mapping[str, SettingField]) -> list[str]:
    """Returns the names of the settings whose value this could be."""
    names = [field.name for field in fields.values() if value in field.setting.choices]
    if value in ONLINE_SCHEMES:
        names.insert(0, "quantization")
    if "/" in value or Path(value).is_dir():
        names.append("model")
    return names


def _switch(name: str, value: str) -> str:
    """Returns the flag that turns a boolean setting on or off."""
    if value.lower() not in (*_TRUE, *_FALSE):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return flag_of(name if value.lower() in _TRUE else f"no_{name}")
