"""How a request's reply is to be read, and which tools it may call."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None = (
        None  # the JSON schema of its arguments; None takes no arguments
    )
    strict: bool = False  # its arguments fit the schema even where the call is not forced


@dataclass(frozen=True)
class ParseOptions:
    # "offline" parses harmony, "chat" also Qwen's format, and "plain" nothing.
    style: Literal["offline", "plain", "chat"] = "offline"
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    parallel_calls: bool = True
    forbid_calls: bool = False  # the prompt shows tools, but the reply must call none
    may_think: bool = True  # a constrained reply may open a think block


OFFLINE = ParseOptions()
