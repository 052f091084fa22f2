"""Finds the ops and kernels in this package, so that adding one changes no other file."""

import functools
import importlib
import pkgutil

import turnout.ops
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.op import Op


@functools.cache
def built_in_catalog() -> Catalog:
    """Returns every op and kernel that a module of this package defines.

    Files named `*_code.py` hold device code and import their compiler, so only a kernel's `build`
    loads them.
    """
    values: list[object] = []
    for module in pkgutil.walk_packages(turnout.ops.__path__, "turnout.ops."):
        if not module.name.endswith("_code") and ".library" not in module.name:
            values += vars(importlib.import_module(module.name)).values()
    ops = dict.fromkeys(value for value in values if isinstance(value, Op))
    kernels = dict.fromkeys(value for value in values if isinstance(value, Kernel))
    return Catalog(tuple(ops), tuple(kernels))


def installed_catalog() -> Catalog:
    """Returns the built-in ops and kernels, with those of the installed plugins."""
    return built_in_catalog().with_plugins()
