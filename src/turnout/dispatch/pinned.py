"""Deprecated: import from `turnout.dispatch.plan_file`."""

from turnout.dispatch.plan_file import pin

__all__ = ["pin"]
