"""Finds the families in this package, so that adding one changes no other file."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from turnout.config.family import Family

FAMILIES: list[Family] = [
    importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
]


def find_family(config: Mapping[str, Any]) -> Family | None:
    """Returns the family of a config.json. As in transformers, `model_type` decides."""
    model_type = config.get("model_type")
    architectures = config.get("architectures") or [None]
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
        if not model_type and architectures[0] in family.architectures:
            return family
    return None
