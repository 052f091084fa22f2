"""Declares a setting once, as a dataclass field. Its check and its command-line flag both follow from the field."""

import math
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from turnout import validation


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a field's annotation does not say about it."""

    help: str | None = None  # None hides the flag
    group: str | None = None  # the heading in --help
    metavar: str | None = None
    aliases: tuple[str, ...] = ()  # short flags, such as -tp
    choices: Collection[Any] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    positive: bool = False  # a float that must be above 0
    auto: bool = False  # the flag takes "auto" or -1 for None
    secret: bool = False  # the value is never printed


def setting(default: Any = MISSING, help: str | None = None, **options: Any) -> Any:
    """Returns the dataclass field of a setting. `options` are those of `Setting`."""
    declared = Setting(help=help, **options)
    metadata = {"setting": declared}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata, repr=not declared.secret)


@dataclass(frozen=True)
class SettingField:
    """A setting together with its field."""

    name: str
    type: (
        type  # bool, int, float, str, Sequence (of strings), Mapping, or object for any JSON value
    )
    optional: bool
    default: Any
    setting: Setting


def settings_of(config_class: type[Any]) -> Iterator[SettingField]:
    """Yields the fields of a dataclass that were declared with `setting`."""
    for declared in fields(config_class):
        if "setting" not in declared.metadata:
            continue
        annotation: Any = declared.type
        optional = isinstance(annotation, types.UnionType)
        if optional:
            annotation = typing.get_args(annotation)[0]
        if declared.default_factory is not MISSING:
            default = declared.default_factory()
        else:
            default = None if declared.default is MISSING else declared.default
        value_type = typing.get_origin(annotation) or annotation
        yield SettingField(
            declared.name, value_type, optional, default, declared.metadata["setting"]
        )


def check_settings(config: object) -> None:
    """Raises ValueError for the first setting whose value has the wrong type or is out of range."""
    for declared in settings_of(type(config)):
        value = getattr(config, declared.name)
        if value is not None or not declared.optional:
            _check_value(declared, value)


def _check_value(declared: SettingField, value: object) -> None:
    name = declared.name
    limits = declared.setting
    if limits.choices:
        validation.one_of(name, value, limits.choices)
    elif declared.type is bool:
        validation.boolean(name, value)
    elif declared.type is int:
        validation.integer(name, value, limits.minimum, limits.maximum)
    elif declared.type is float and limits.positive:
        validation.positive(name, value, limits.maximum)
    elif declared.type is float:
        validation.number(name, value, limits.minimum, limits.maximum)
    elif declared.type is str and not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {value!r}")
    elif declared.type is Mapping and not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict (a JSON object), not {type(value).__name__}")
    elif declared.type is Sequence and not _is_list_of_words(value):
        raise ValueError(f"{name} must be a list of strings, none of them empty")


def _is_list_of_words(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(word, str) and word.strip() for word in value
    )
