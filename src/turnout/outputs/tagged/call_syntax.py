"""The interface of a way to write a tool call between <tool_call> tags."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

from turnout.outputs.delta import Delta
from turnout.outputs.framing import ArgumentsSyntax, TagPair
from turnout.outputs.parse_options import Tool


class CallParser(Protocol):
    """Parses one call's text as it arrives."""

    is_announced: bool  # its name has gone out in a delta, which cannot be taken back

    @property
    def in_string(self) -> bool:
        """Whether a <tool_call> or </tool_call> that came next would be an argument's text."""

    @property
    def is_whole(self) -> bool:
        """Whether the call has been written to its end."""

    @property
    def is_empty(self) -> bool:
        """Whether the call has only been opened."""

    def add(self, text: str, delta: Delta) -> str:
        """Reads more of the call, and writes to `delta` what can be streamed.

        Returns the text that it leaves unread. If there is any, the call must be finished.
        """

    def finish(self, delta: Delta) -> str:
        """Ends the call, and returns the text that it has read and that is no part of a call."""


class CallFinder(Protocol):
    """Finds where in an answer a call begins without its tag."""

    held: str  # the end of the text so far, if that may begin a call

    def split(self, text: str) -> tuple[str, str]:
        """Reads more of the answer. Returns its prose, and the start of a call if one begins."""

    def flush(self) -> str:
        """Returns the held text, which is prose after all."""


class UntaggedRules(NamedTuple):
    """The rules for free text in which a call may begin without its tag."""

    prose: str  # text in which no call begins
    opening: str  # such text, and then the start of a call
    call: str  # that opening, and the rest of the call


class CallRules(NamedTuple):
    """A syntax's part of a reply's grammar."""

    call: str  # the rule for one call, with its tags
    definitions: dict[str, str]  # the rules and terminals that the other fields refer to
    untagged: UntaggedRules | None = None  # set if the syntax `has_optional_tags`


class CallSyntax(ABC):
    """How one request's calls are written. It is hashed and pickled with the reply's grammar."""

    arguments_syntax: ClassVar[ArgumentsSyntax]
    first_character: ClassVar[str]  # of every call
    # Models leave out <tool_call>, and the call's own opening is enough to tell it from prose.
    has_optional_tags: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def for_tools(cls, tools: Sequence[Tool]) -> Self:
        """Returns the syntax of calls to these tools."""

    @abstractmethod
    def make_parser(self, index: int) -> CallParser:
        """Returns the parser of the reply's call with this index."""

    @abstractmethod
    def make_finder(self) -> CallFinder:
        """Returns a finder of untagged calls, for an answer's start or the text after a call."""

    @abstractmethod
    def rules(self, tags: TagPair | None) -> CallRules:
        """Returns the grammar of a call. It may use the frame's terminal NEWLINES."""
