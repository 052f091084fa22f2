"""Chooses a kernel for each op, and says why the others lost. Knows no op and no model. The exports are for plugins."""

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.layout import Layout
from turnout.platforms.backends import Backend
from turnout.platforms.device import Accelerator, Device
from turnout.platforms.platform import Platform

__all__ = ["ANY", "Accelerator", "Backend", "Device", "Kernel", "Layout", "Platform"]
