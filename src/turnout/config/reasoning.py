"""The levels of reasoning effort that a request can ask for."""

from collections.abc import Collection

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # least first


def nearest_effort(effort: str, levels: Collection[str]) -> str:
    """Returns the least of a model's `levels` that is at least `effort`, or else its greatest."""
    ranked = sorted(levels, key=REASONING_EFFORTS.index)
    rank = REASONING_EFFORTS.index(effort)
    return next((level for level in ranked if level in REASONING_EFFORTS[rank:]), ranked[-1])
