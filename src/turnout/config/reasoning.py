"""The levels of reasoning effort, and how a `thinking_token_budget` ends the reasoning."""

from collections.abc import Collection, Mapping
from typing import Any, TypedDict

from turnout import validation
from turnout.errors import InputError

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # least first


def nearest_effort(effort: str, levels: Collection[str]) -> str:
    """Returns the least of a model's `levels` that is at least `effort`, or else its greatest."""
    ranked = sorted(levels, key=REASONING_EFFORTS.index)
    rank = REASONING_EFFORTS.index(effort)
    return next((level for level in ranked if level in REASONING_EFFORTS[rank:]), ranked[-1])


class ReasoningConfig(TypedDict, total=False):
    """The markers of a model's reasoning. They are detected, so only a closing phrase needs it."""

    reasoning_parser: str | None  # has no effect
    reasoning_start_str: str | None
    reasoning_end_str: str | None  # the end marker, after any phrase


def check_reasoning_config(config: Mapping[str, Any]) -> None:
    """Raises InputError for an unknown key, or a value that is not a string."""
    for key, value in config.items():
        validation.one_of("the reasoning_config key", key, ReasoningConfig.__annotations__)
        if not isinstance(value, str | None):
            raise InputError(f"reasoning_config's {key} must be a string")
