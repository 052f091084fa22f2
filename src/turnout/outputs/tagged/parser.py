"""Parses a reply into reasoning, text and tool calls. Every sequence of tokens can be parsed."""

from dataclasses import dataclass

from turnout.outputs.delta import Delta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.framing import TagPair
from turnout.outputs.tagged.call_syntax import CallParser, CallSyntax
from turnout.outputs.tagged.held_calls import HeldCalls
from turnout.outputs.tagged.position import NEWLINES_AFTER_THINK, TurnPosition
from turnout.outputs.vocabulary import Vocabulary

# This is more than the format puts before a tag. A longer run must not stall a stream.
_MAX_HELD_NEWLINES = 3


@dataclass(frozen=True)
class ParserConfig:
    """All that a parser needs to know about its request. It serves as `ReasoningCalls` too."""

    position: TurnPosition
    think_tags: TagPair | None
    call_tags: TagPair | None  # None also where the reply may call no tool
    syntax: CallSyntax
    has_untagged_calls: bool  # a call may begin without <tool_call>
    parallel_calls: bool

    @property
    def answer_prefix(self) -> list[int]:
        """The fewest tokens that take the grammar to where a call can begin."""
        if self.think_tags and self.position.section == "reasoning":
            return [self.think_tags.close_id]
        return []

    def make_parser(
        self, vocabulary: Vocabulary, skip_special_tokens: bool = True
    ) -> "TaggedParser":
        """Returns a parser for one completion."""
        return TaggedParser(self, vocabulary, skip_special_tokens)


class TaggedParser:
    """Sorts one completion's tokens into reasoning, text and tool calls.

    Calls inside the think block are held back: they are calls if the turn ends with them, and
    reasoning if anything else follows.
    """

    def __init__(
        self, config: ParserConfig, vocabulary: Vocabulary, skip_special_tokens: bool
    ) -> None:
        self._config = config
        self._think_tags = config.think_tags
        self._call_tags = config.call_tags
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._detokenizer = self._new_detokenizer()

        self.num_reasoning_tokens = 0
        position = config.position
        self._section = position.section
        self._has_text = False  # some of the answer has been written
        self._call: CallParser | None = None  # the open one
        self._call_opening_tag = ""  # empty if it began without one
        self._call_finder = config.syntax.make_finder() if config.has_untagged_calls else None
        self._num_calls = 0
        self._held_calls: HeldCalls | None = None
        self._held_newlines = ""  # they are the format's if a tag follows
        self._newlines_due = position.newlines_due
        # Nothing but newlines has come since <think> or the end of a call.
        self._is_after_tag = position.section == "reasoning" and not position.has_text

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""
        return self._section != "reasoning" and self._call is None

    @property
    def in_reasoning(self) -> bool:
        """Whether the reply is in its reasoning, and not in the middle of a call there."""
        return self._section == "reasoning" and self._held_calls is None

    @property
    def is_past_reasoning(self) -> bool:
        """Whether the answer has begun."""
        return self._section == "answer"

    def calls_in_reasoning(self) -> list[int]:
        """Returns the tokens of the calls that the reasoning would yield if the turn ended here."""
        return self._held_calls.call_token_ids() if self._held_calls else []

    def add(self, token_id: int, delta: Delta) -> None:
        """Writes to `delta` what this token makes safe to show."""
        if self._held_calls:
            is_held = self._held_calls.add(token_id)
            if is_held:
                return
            self._release_as_reasoning(delta)
        tags = self._call_tags
        if tags and token_id == tags.open_id and self._section == "reasoning":
            assert self._think_tags
            syntax = self._config.syntax
            self._held_calls = HeldCalls(syntax, self._think_tags, tags, self._vocabulary)
            self._held_calls.add(token_id)
        else:
            self._add_token(token_id, delta)

    def finish(self, delta: Delta, stopped: bool) -> None:
        """Writes what was held back. `stopped` is false if the reply was cut off."""
        if stopped and self.calls_in_reasoning():
            self._release_as_calls(delta)
        self._release_as_reasoning(delta)
        self._flush_text(delta)
        has_only_call = self._num_calls and not self._config.parallel_calls
        if has_only_call and self._call and self._call.is_empty:
            self._call = None  # the grammar ends the turn where a second call opens
        self._end_call(delta)
        self._write(self._held_newlines, delta)

    def _release_as_reasoning(self, delta: Delta) -> None:
        """Writes the held calls, if there are any, as the reasoning's text."""
        token_ids = self._held_calls.token_ids if self._held_calls else []
        self._held_calls = None
        for token_id in token_ids:
            self._add_token(token_id, delta)

    def _release_as_calls(self, delta: Delta) -> None:
        """Writes the held calls whole, as if the think block had closed before them."""
        assert self._held_calls
        calls = self._held_calls.calls()
        self._held_calls = None
        self._flush_text(delta)
        self._held_newlines = ""
        delta.tool_calls = tuple(calls)

    def _add_token(self, token_id: int, delta: Delta) -> None:
        think_tags = self._think_tags
        call_tags = self._call_tags
        if think_tags and token_id == think_tags.close_id and self._section == "reasoning":
            self._end_reasoning(delta)
        elif think_tags and token_id == think_tags.open_id and self._is_at_start():
            self._begin_reasoning(delta)
        elif call_tags and token_id in call_tags and self._section != "reasoning":
            self._add_call_tag(delta, opens=token_id == call_tags.open_id)
        else:
            if self._section == "reasoning":
                self.num_reasoning_tokens += 1
            self._add_text(self._detokenizer.add(token_id), delta)

    def _is_at_start(self) -> bool:
        if self._section != "start" or (self._call_finder and self._call_finder.held):
            return False
        return not self._detokenizer.rest().strip("\n")

    def _begin_reasoning(self, delta: Delta) -> None:
        self._flush_text(delta)
        self._section = "reasoning"
        self._held_newlines = ""
        self._is_after_tag = True

    def _end_reasoning(self, delta: Delta) -> None:
        self._flush_text(delta)
        self._section = "answer"
        self._held_newlines = ""
        self._is_after_tag = False
        self._newlines_due = NEWLINES_AFTER_THINK

    def _add_call_tag(self, delta: Delta, opens: bool) -> None:
        self._flush_text(delta)
        # A tag is text in a string of a call, and where it has no call to close.
        is_text = self._call.in_string if self._call else not opens
        if is_text:
            self._add_text("<tool_call>" if opens else "</tool_call>", delta)
        elif opens:
            self._end_call(delta)
            self._begin_call(opening_tag="<tool_call>")
        else:
            self._end_call(delta, closing_tag="</tool_call>")

    def _begin_call(self, opening_tag: str = "") -> None:
        self._section = "answer"
        self._newlines_due = 0
        self._call = self._config.syntax.make_parser(self._num_calls)
        self._call_opening_tag = opening_tag

    def _end_call(self, delta: Delta, closing_tag: str = "") -> None:
        """Ends the open call, if there is one. A malformed call is written as text, with tags."""
        call = self._call
        if call is None:
            return
        self._call = None
        leftover = call.finish(delta)
        if call.is_announced:
            self._num_calls += 1
            self._held_newlines = ""
            self._is_after_tag = True
            if self._call_finder:
                self._call_finder = self._config.syntax.make_finder()
        else:
            leftover = self._call_opening_tag + leftover + closing_tag
        self._add_prose(leftover, delta)

    def _add_text(self, text: str, delta: Delta) -> None:
        """Adds text to the open call, or else to the reasoning or the answer."""
        while self._newlines_due and text:
            if text[0] == "\n":
                self._newlines_due -= 1
                text = text[1:]
            else:
                self._newlines_due = 0
        while text:
            if self._call:
                text = self._call.add(text, delta)
                if text:
                    self._end_call(delta)
            elif self._call_finder and self.in_text:
                prose, text = self._call_finder.split(text)
                self._add_prose(prose, delta)
                if text:
                    self._begin_call()
            else:
                self._add_prose(text, delta)
                return

    def _add_prose(self, text: str, delta: Delta) -> None:
        """Writes reasoning or answer text, without the newlines that the format puts by a tag."""
        if self._is_after_tag:
            text = text.lstrip("\n")
            if not text:
                return
            self._is_after_tag = False
            self._held_newlines = "\n" if self._has_text else ""
        if self._section == "start" and text.strip("\n"):
            self._section = "answer"

        next_tags = self._call_tags if self._section == "answer" else self._think_tags
        shown = text.rstrip("\n") if next_tags else text
        if shown:
            self._write(self._held_newlines + shown, delta)
            self._held_newlines = ""
        self._held_newlines += text[len(shown) :]
        if len(self._held_newlines) > _MAX_HELD_NEWLINES:
            self._write(self._held_newlines[:-_MAX_HELD_NEWLINES], delta)
            self._held_newlines = self._held_newlines[-_MAX_HELD_NEWLINES:]

    def _write(self, text: str, delta: Delta) -> None:
        if self._section == "reasoning":
            delta.reasoning += text
        else:
            delta.text += text
            self._has_text = True

    def _flush_text(self, delta: Delta) -> None:
        """Adds the text that is held back, since no character or call's opening spans a tag."""
        rest = self._detokenizer.rest()
        self._detokenizer = self._new_detokenizer()
        self._add_text(rest, delta)
        if self._call_finder:
            self._add_prose(self._call_finder.flush(), delta)

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._vocabulary.lead_in, self._skip_special_tokens)
