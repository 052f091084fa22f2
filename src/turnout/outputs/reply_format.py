"""The interface of a reply format: how a model marks its reasoning, its answer and its tool calls.

Each format is one module in `parsers/`, and `parsers.detect_reply_format` chooses one for a model.
A `ReplyFormat` serves a model, a `Turn` one request, and a `Parser` one completion.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar, Protocol, Self

import tokenizers

from turnout.outputs.delta import Delta
from turnout.outputs.framing import AnswerKind, ArgumentsSyntax, Framing
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.thinking_budget import Reasoning
from turnout.outputs.vocabulary import Vocabulary


class Parser(Protocol):
    """Sorts one completion's tokens into reasoning, text and tool calls."""

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""

    @property
    def num_reasoning_tokens(self) -> int:
        """How many of the tokens so far are reasoning, without the markers around it."""

    def add(self, token_id: int, delta: Delta) -> None:
        """Writes to `delta` what this token makes safe to show."""

    def finish(self, delta: Delta, stopped: bool) -> None:
        """Writes what was held back. `stopped` is false if the reply was cut off."""


class Turn(ABC):
    """The assistant's turn that one request's prompt leaves open."""

    # A tool call that is not forced can be told from the answer.
    parses_tool_calls: bool = True
    # How the grammars `@arguments0` and on spell a call's arguments.
    arguments_syntax: ArgumentsSyntax = "json"
    # The end of a tool call is an end-of-sequence token, so a reply holds one call at most.
    ends_at_tool_call: bool = False
    # With skip_special_tokens=False the reply is not parsed, so tools and grammars are refused.
    needs_skip_special_tokens: bool = False
    # The parser gets these tokens even when they end the reply.
    parsed_stop_ids: Collection[int] = ()

    @abstractmethod
    def make_parser(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> Parser | None:
        """Returns a parser for one completion, or None if there is nothing to parse."""

    @abstractmethod
    def frame(self, answer: AnswerKind | None, special_ids: Collection[int]) -> Framing:
        """Returns the grammar of a constrained reply, or raises InputError.

        `answer` is None if the answer is free text. `special_ids` are the model's special tokens
        other than its end-of-sequence tokens; the format decides which of them free text may hold.
        """


class ReplyFormat(ABC):
    """A reply format, bound to one model's tokenizer."""

    # Of the formats that detect a model, the one with the highest priority is chosen.
    priority: ClassVar[int] = 1
    # vLLM's names for the format, which --reasoning-parser and --tool-call-parser accept.
    reasoning_parser_names: ClassVar[tuple[str, ...]] = ()
    tool_call_parser_names: ClassVar[tuple[str, ...]] = ()
    # `LLM` and `turnout generate` parse replies too, and not only the server's chat endpoint.
    parses_offline: ClassVar[bool] = False

    # Whether the tokenizer has what it takes to tell these parts from the answer.
    parses_reasoning: bool = False
    parses_tool_calls: bool = False
    # Tokens that never stand for their letters, even if the tokenizer does not call them special.
    reserved_ids: Collection[int] = ()
    # The token that opens reasoning, which chat templates drop from earlier turns.
    reasoning_start_id: int | None = None
    # The texts that open and close reasoning, as vLLM's `reasoning_config` names them.
    reasoning_markers: tuple[str, str] | None = None

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self.tokenizer = tokenizer

    @classmethod
    @abstractmethod
    def detect(cls, tokenizer: tokenizers.Tokenizer, chat_template: str) -> Self | None:
        """Returns the format if the model writes it. `chat_template` is empty if there is none."""

    @abstractmethod
    def open_turn(self, prompt_token_ids: Sequence[int], options: ParseOptions) -> Turn | None:
        """Returns the turn that a reply to this prompt is, or None if the reply is plain text."""

    def find_reasoning(
        self, prompt_token_ids: Sequence[int], options: ParseOptions
    ) -> Reasoning | None:
        """Returns the reasoning that a reply to this prompt may have, even if it is not parsed."""
        return None

    def eos_token_ids(self, configured: frozenset[int]) -> frozenset[int]:
        """Returns the tokens that end a reply, given those of the generation config."""
        return configured

    def has_reasoning_parser(self, name: str) -> bool:
        """Returns whether `--reasoning-parser NAME` describes how this model is parsed."""
        return self.parses_reasoning and name in self.reasoning_parser_names

    def has_tool_call_parser(self, name: str) -> bool:
        """Returns whether `--tool-call-parser NAME` describes how this model is parsed."""
        return self.parses_tool_calls and name in self.tool_call_parser_names
