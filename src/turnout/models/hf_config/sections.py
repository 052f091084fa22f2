"""Reads the JSON objects in a config file through their schemas."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from turnout import validation
from turnout.config.family import Family
from turnout.config.schema import Schema
from turnout.models.base_schemas import PRETRAINED

_MAX_QUOTED_LENGTH = 60


class Sections(NamedTuple):
    """The honoured keys of each level of config.json, from the outside in."""

    root: dict[str, Any]
    composite: dict[str, Any]  # holds the towers' configs; for a text model, the same as `root`
    text: dict[str, Any]  # the decoder's config


def read_sections(config: Mapping[str, Any], family: Family) -> Sections:
    """Returns each level's values. A key at the wrong level has no effect, as in transformers."""
    where = "config.json"
    root = read_section(config, PRETRAINED, where)
    if family.composite_schema is None:
        return Sections(root=root, composite=root, text=read_section(config, family.schema, where))

    if family.composite_key and config.get(family.composite_key) is not None:
        where = family.composite_key
        config = validation.mapping(where, config[where])
    composite = read_section(config, family.composite_schema, where)

    if composite["text_config"] is not None:
        text = read_section(composite["text_config"], family.schema, "text_config")
    elif family.flat_text_config:
        text_keys = [*family.schema.defaults, "rope_scaling", "rope_theta"]
        flat_config = {key: config[key] for key in text_keys if key in config}
        text = read_section(flat_config, family.schema, where)
    else:
        raise ValueError(f"{where} has no text_config")
    return Sections(root, composite, text)


def read_section(section: object, schema: Schema, where: str) -> dict[str, Any]:
    """Returns the value or the default of every key that a schema honours.

    A null stays None, as in transformers. `where` names the section in errors.
    """
    stored = validation.mapping(where, section)
    for key, allowed in schema.restricted.items():
        if key in stored and stored[key] not in allowed:
            quoted = json.dumps(stored[key])[:_MAX_QUOTED_LENGTH]
            supported = json.dumps(allowed[0])
            raise ValueError(f"{key} is {quoted} in {where}, but Turnout supports only {supported}")

    defaults = {**schema.defaults, **schema.extras}
    values = {key: stored.get(key, default) for key, default in defaults.items()}
    for first, second in schema.aliases.items():
        # transformers' classes differ in which of the two names is the field.
        key = first if first in schema.defaults else second
        alias = second if key == first else first
        if stored.get(alias) is not None:
            values[key] = stored[alias]
    return values


def read_flag(values: Mapping[str, Any], key: str) -> bool:
    """Returns a boolean setting, which is off if it is null or the family has no such key."""
    value = values.get(key)
    return value is not None and validation.boolean(key, value)


def read_size(
    values: Mapping[str, Any], key: str, *, where: str | None = None, if_null: int | None = None
) -> int:
    """Returns a setting that must be a positive integer. `where` names its section in errors."""
    value = values.get(key)
    if value is None:
        value = if_null
    return validation.integer(f"{where}.{key}" if where else key, value, low=1)
