"""Deprecated: import from `turnout.dispatch.plan_file`."""

from turnout.dispatch.plan_file import plan_as_json, platform_as_json, value_as_json

__all__ = ["plan_as_json", "platform_as_json", "value_as_json"]
