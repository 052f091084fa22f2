"""Finds the decoder's config inside config.json, where transformers would look for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from turnout import validation
from turnout.config.family import Family
from turnout.config.schema import PRETRAINED


class Sections(NamedTuple):
    """The honoured keys of each level of config.json, from the outside in."""

    root: dict[str, Any]
    composite: dict[str, Any]  # holds the towers' configs; for a text model, the same as `root`
    text: dict[str, Any]


def read_sections(config: Mapping[str, Any], family: Family) -> Sections:
    """Returns each level's values. A key at the wrong level has no effect, as in transformers."""
    root = PRETRAINED.read(config, "config.json")
    if family.composite is None:
        return Sections(root, root, family.schema.read(config, "config.json"))

    where = "config.json"
    if family.section and config.get(family.section) is not None:
        where = family.section
        config = validation.mapping(where, config[where])
    composite = family.composite.read(config, where)
    if composite["text_config"] is None and family.flat_text_config:
        keys = [*family.schema.defaults, "rope_scaling", "rope_theta"]
        flat = {key: config[key] for key in keys if key in config}
        return Sections(root, composite, family.schema.read(flat, where))
    if composite["text_config"] is None:
        raise ValueError(f"{where} has no text_config")
    return Sections(root, composite, family.schema.read(composite["text_config"], "text_config"))
