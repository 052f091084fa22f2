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
    """Files named `*_code.py` hold device code and import their compiler, so only a kernel's `build` loads them."""
    names = [module.name for module in pkgutil.walk_packages(turnout.ops.__path__, "turnout.ops.")]
    modules = [
        importlib.import_module(name)
        for name in names
        if not name.endswith("_code") and ".library" not in name
    ]
    values = [value for module in modules for value in vars(module).values()]
    ops = dict.fromkeys(value for value in values if isinstance(value, Op))
    kernels = dict.fromkeys(value for value in values if isinstance(value, Kernel))
    return Catalog(tuple(ops), tuple(kernels))


def installed_catalog() -> Catalog:
    return built_in_catalog().with_plugins()
