"""Limits that bound the work of validating and translating a Responses request.

The chat request that it becomes then has to keep to the limits of every other.
"""

from collections.abc import Iterable
from typing import Any

from turnout.prompts.limits import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOL_CALLS,
    MAX_TOOLS,
    JsonBudget,
    check_count,
)
from turnout.server.request_limits import list_at
from turnout.server.schema import Json

FIELDS_WITH_SEPARATE_LIMITS = ("input", "instructions", "tools")
MAX_ITEMS = 2 * MAX_MESSAGES + MAX_TOOL_CALLS  # a message's reasoning and calls are items too
# Deferred tools are not shown to the model, and each tool search may return the same ones again.
MAX_TOOL_DEFINITIONS = 8 * MAX_TOOLS
MAX_NAME_LENGTH = 128  # of a namespace, whose name is copied into that of each of its tools


def check_input_and_tools(content: Json) -> None:
    """Raises FieldError if a body, whose values may be of any type, is past a limit."""
    items = list_at(content, "input")
    check_count("input", "items", len(items), MAX_ITEMS)
    num_parts = sum(_count(items, key) for key in ("content", "output", "summary"))
    check_count("input", "content parts", num_parts, MAX_PARTS)

    num_tools = 0
    for param, owners in (("tools", [content]), ("input", items)):
        for owner in owners:
            tools = list_at(owner, "tools")
            num_tools += len(tools)
            check_count(param, "tool definitions", num_tools, MAX_TOOL_DEFINITIONS)
            num_tools += _count(tools, "tools")  # those in namespaces
            check_count(param, "tool definitions", num_tools, MAX_TOOL_DEFINITIONS)
    # The response repeats them. A schema's own limit on depth is lower, and counts from its root.
    JsonBudget("the tools", max_depth=128).spend(content.get("tools"), "tools")


def _count(owners: Iterable[Any], key: str) -> int:
    return sum(len(list_at(owner, key)) for owner in owners)
