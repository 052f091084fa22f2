"""Finds the families in this package, so that adding one changes no other file."""

import importlib
import pkgutil

from turnout.config.family import Family

_FOUND = [importlib.import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {name: family for family in _FOUND for name in family.architectures}
