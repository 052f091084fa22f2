"""Declares a setting once, as a dataclass field.

    block_size: int = setting(16, "tokens in a block of the KV cache", minimum=1, maximum=256)

`check_settings` checks a value by the field's annotation and limits, and `config/flags.py` makes
the command-line flag from the same field.
"""

import functools
import math
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from typing import Any, TypeVar

from turnout import validation
from turnout.errors import InputError, Problems

Config = TypeVar("Config")


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a field's annotation does not say about it."""

    help: str | None = None  # None hides the flag.
    group: str | None = None  # the heading in --help
    metavar: str | None = None
    aliases: tuple[str, ...] = ()  # short flags, such as -tp
    choices: Collection[Any] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    positive: bool = False  # The value is a float that must be above 0.
    auto: bool = False  # The flag takes "auto" or -1 for None.
    secret: bool = False  # The value is never printed.


def setting(default: Any = MISSING, help: str | None = None, **options: Any) -> Any:
    """Returns the dataclass field of a setting. `options` are those of `Setting`."""
    declaration = Setting(help=help, **options)
    metadata = {"setting": declaration}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata, repr=not declaration.secret)


@dataclass(frozen=True)
class SettingField:
    """A setting together with what its field says."""

    name: str
    # bool, int, float, str, Sequence (of strings), Mapping, or object for any JSON value
    type: type
    optional: bool  # The annotation allows None.
    default: Any
    setting: Setting


def settings_of(config_class: type[Any]) -> list[SettingField]:
    """Returns the fields of a dataclass that were declared with `setting`."""
    return [
        _setting_field(dataclass_field)
        for dataclass_field in fields(config_class)
        if "setting" in dataclass_field.metadata
    ]


def _setting_field(dataclass_field: Field[Any]) -> SettingField:
    annotation: Any = dataclass_field.type
    optional = isinstance(annotation, types.UnionType)
    if optional:
        annotation = typing.get_args(annotation)[0]

    default = None
    if dataclass_field.default_factory is not MISSING:
        default = dataclass_field.default_factory()
    elif dataclass_field.default is not MISSING:
        default = dataclass_field.default

    return SettingField(
        name=dataclass_field.name,
        type=typing.get_origin(annotation) or annotation,
        optional=optional,
        default=default,
        setting=dataclass_field.metadata["setting"],
    )


# Every request's SamplingParams is checked, so its fields are inspected only once.
_cached_settings_of = functools.cache(settings_of)


def check_settings(config: Any) -> None:
    """Raises InputError for the first setting whose value has the wrong type or is out of range."""
    for setting_field in _cached_settings_of(config.__class__):
        value = getattr(config, setting_field.name)
        if value is not None or not setting_field.optional:
            _check_value(setting_field, value)


def build_with_valid(base: Config, settings: Mapping[str, Any], problems: Problems) -> Config:
    """Returns `base` with those settings that its class takes, and records why it refuses the rest.

    The settings are added one by one in the order of the fields, so a field that needs another
    must be declared after it.
    """
    config: Any = base
    for dataclass_field in fields(config):
        name = dataclass_field.name
        if name in settings:
            with problems.collecting():
                config = replace(config, **{name: settings[name]})
    return typing.cast(Config, config)


def _check_value(setting_field: SettingField, value: object) -> None:
    name = setting_field.name
    value_type = setting_field.type
    limits = setting_field.setting
    if limits.choices:
        validation.one_of(name, value, limits.choices)
    elif value_type is bool:
        validation.boolean(name, value)
    elif value_type is int:
        validation.integer(name, value, limits.minimum, limits.maximum)
    elif value_type is float and limits.positive:
        validation.positive(name, value, limits.maximum)
    elif value_type is float:
        validation.number(name, value, limits.minimum, limits.maximum)
    elif value_type is str and not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {value!r}")
    elif value_type is Mapping and not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict (a JSON object), not {type(value).__name__}")
    elif value_type is Sequence and not _is_list_of_strings(value):
        raise InputError(f"{name} must be a list of strings, none of them empty")


def _is_list_of_strings(value: object) -> bool:
    """Returns whether a value is a list or a tuple of strings, none of them blank."""
    if not isinstance(value, list | tuple):
        return False
    return all(isinstance(item, str) and item.strip() for item in value)
