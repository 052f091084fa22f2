"""How a request's reply is to be parsed, and which tools it may call."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from turnout.config.structured import StructuredOutputsParams


@dataclass(frozen=True)
class Tool:
    """A function that a reply may call."""

    name: str
    # The JSON schema of its arguments. With None it takes no arguments.
    parameters: dict[str, Any] | None = None
    strict: bool = False  # its arguments fit the schema even where the call is not forced


@dataclass(frozen=True)
class ParseOptions:
    """What a request says about the parsing of its reply, and about the reply's tool calls."""

    # "chat" parses every reply format, "offline" those that set `parses_offline`, and "plain" none.
    style: Literal["offline", "plain", "chat"] = "offline"
    tools: tuple[Tool, ...] = ()  # those that may be called
    shows_other_tools: bool = False  # the prompt also shows tools that may not be called
    must_call: bool = False
    parallel_calls: bool = True
    forbid_calls: bool = False  # the prompt shows tools, but the reply must call none
    may_think: bool = True  # a constrained reply may open a think block
    # `with_answer` sets these two.
    constrains_answer: bool = False
    answer_is_pattern: bool = False  # its constraint is a regex, a choice or a grammar

    def with_answer(self, constraint: StructuredOutputsParams | None) -> Self:
        """Returns the options of a reply whose answer has this constraint, if it has one."""
        if not constraint:
            return self
        patterns = (constraint.regex, constraint.choice, constraint.grammar)
        is_pattern = any(pattern is not None for pattern in patterns)
        return replace(self, constrains_answer=True, answer_is_pattern=is_pattern)


OFFLINE = ParseOptions()
