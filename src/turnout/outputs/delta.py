"""What one token adds to a completion. A completion's deltas add up to its final fields."""

from dataclasses import dataclass
from typing import NamedTuple


class OutputToken(NamedTuple):
    """One token of a completion, and why the completion ends with it, if it does."""

    token_id: int | None  # None where a completion ends without a token
    finish_reason: str | None = None


@dataclass(slots=True)
class ToolCallDelta:
    """More of one tool call."""

    index: int  # among the completion's tool calls
    name: str | None = None  # whole, and in the call's first delta only
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    """More of one completion: text, reasoning and tool calls that are now safe to show."""

    index: int  # of the completion
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()

    def add_tool_call(self, call: ToolCallDelta) -> None:
        """Adds a new call, or more arguments of the last one."""
        if self.tool_calls and self.tool_calls[-1].index == call.index:
            self.tool_calls[-1].arguments += call.arguments
        else:
            self.tool_calls += (call,)

    def extend(self, other: "Delta") -> None:
        """Adds the delta that follows this one."""
        self.text += other.text
        self.reasoning += other.reasoning
        for call in other.tool_calls:
            self.add_tool_call(call)
