"""Chooses a kernel for each op, and records why the others lost. It knows no op and no model.

A plan is made in three steps:

1. `candidates` lists, for each op and spec, the kernels whose declarations fit.
2. `trial` checks and benchmarks them in child processes, and stores a `Verdict` for each.
3. `choice` picks one for each range of token counts. `Plan.bind` returns the function to call.

The names exported here are the API for plugins.
"""

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.layout import Layout
from turnout.platforms.backends import Backend
from turnout.platforms.device import Accelerator, Device
from turnout.platforms.platform import Platform

__all__ = ["ANY", "Accelerator", "Backend", "Device", "Kernel", "Layout", "Platform"]
