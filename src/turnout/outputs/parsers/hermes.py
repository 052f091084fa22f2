r"""Replies in Qwen's format: `<think>\nREASONING\n</think>\n\nTEXT`, then `\n<tool_call>\nJSON\n</tool_call>` a call.

Tags are read from token ids, so text that spells one stays text. Every sequence of tokens has a reading.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import tokenizers

from turnout.outputs.delta import Delta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.held_calls import HeldCalls
from turnout.outputs.parsers.json_call import JsonCall
from turnout.outputs.vocabulary import Vocabulary

AFTER_THINK = "\n\n"
TURN_START = "<|im_start|>"
_MAX_HELD = (
    3  # newlines: more than the format puts before a tag. A longer run must not stall a stream.
)
_ENDING = 8  # tokens: enough for an empty think block


class Pair(NamedTuple):
    open: int
    close: int


class Place(NamedTuple):
    """Where in the assistant's turn a prompt ends. Only at the "start" can a think block still open."""

    part: Literal["start", "reasoning", "answer"]
    begun: bool = False  # the prompt has some of that part's text
    newlines: int = 0  # that the format still owes after </think>


@dataclass(frozen=True)
class Qwen:
    """The format's tags in one tokenizer, which may lack either pair."""

    tokenizer: tokenizers.Tokenizer
    think: Pair | None
    call: Pair | None

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer) -> "Qwen":
        def pair(name: str) -> Pair | None:
            opening, closing = (
                tokenizer.token_to_id(f"<{name}>"),
                tokenizer.token_to_id(f"</{name}>"),
            )
            return None if opening is None or closing is None else Pair(opening, closing)

        return cls(tokenizer, pair("think"), pair("tool_call"))

    def place(self, prompt: Sequence[int]) -> Place:
        turn = self._open_turn(prompt)
        if self.think and turn.lstrip("\n").startswith("<think>"):
            reasoning, closed, answer = turn.partition("<think>")[2].partition("</think>")
            if not closed:
                return Place("reasoning", begun=bool(reasoning.strip("\n")))
            if not answer.strip("\n"):
                return Place("answer", newlines=max(0, len(AFTER_THINK) - len(answer)))
        return Place("answer", begun=True) if turn.strip("\n") else Place("start")

    def _open_turn(self, prompt: Sequence[int]) -> str:
        """What the prompt holds of the assistant's turn. Users can write the tags, but not <|im_start|>."""
        start_id, end_id = map(self.tokenizer.token_to_id, (TURN_START, "<|im_end|>"))
        start = next((i for i in reversed(range(len(prompt))) if prompt[i] == start_id), None)
        if (
            start is None
        ):  # another template's turns: only a tag at the very end is surely the template's own
            _, tag, rest = self._decode(prompt[-_ENDING:]).rpartition("<think>")
            return tag + rest if rest.strip("\n") in ("", "</think>") else ""
        role, _, turn = self._decode(prompt[start + 1 :]).partition("\n")
        return turn if role.strip() == "assistant" and end_id not in prompt[start:] else ""

    def _decode(self, token_ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(list(token_ids), skip_special_tokens=False)
        return text


class QwenParser:
    """Sorts one completion's tokens into reasoning, text and tool calls, which it writes to the delta it is given.

    Where a call is forced and there are no tags for calls, the whole answer is one. Calls inside the think block are
    held back: they are calls if the turn ends with them, and reasoning if anything else follows.
    """

    def __init__(
        self,
        qwen: Qwen,
        vocabulary: Vocabulary,
        place: Place,
        reading: ParseOptions,
        skip_special_tokens: bool,
    ) -> None:
        self._vocabulary, self._skip_special_tokens = vocabulary, skip_special_tokens
        self._names = frozenset(tool.name for tool in reading.tools)
        self._think = qwen.think
        self._call_tags = qwen.call if self._names and not reading.forbid_calls else None
        self._bare_call = reading.must_call and not qwen.call
        self._one_call = not reading.parallel_calls
        self._held_calls: HeldCalls | None = None
        self._part = place.part
        self._detokenizer = self._new_detokenizer()
        self._call: JsonCall | None = None
        self._calls = 0
        self._has_text = False
        self._held = ""  # newlines, which are the format's if a tag follows
        self._owed = place.newlines
        self._after_tag = (
            place.part == "reasoning" and not place.begun
        )  # and nothing but newlines since

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""
        return self._part != "reasoning" and self._call is None

    @property
    def is_past_reasoning(self) -> bool:
        return self._part == "answer"

    def calls_in_reasoning(self) -> list[int]:
        """Returns the tokens of the calls that the reasoning would yield if the turn ended here."""
        return self._held_calls.call_tokens() if self._held_calls else []

    def add(self, token_id: int, delta: Delta) -> None:
        if self._held_calls:
            if self._held_calls.add(token_id):
                return
            self._release_as_reasoning(delta)
        if (
            self._call_tags
            and token_id == self._call_tags.open
            and self._part == "reasoning"
            and self._think
        ):
            self._held_calls = HeldCalls(
                self._vocabulary, self._call_tags, self._think.close, self._names
            )
            self._held_calls.add(token_id)
        else:
            self._read(token_id, delta)

    def finish(self, delta: Delta, stopped: bool) -> None:
        """Write what is held back, as no more tokens come. `stopped` is false if the reply was cut off."""
        if self._held_calls and self.calls_in_reasoning() and stopped:
            self._release_as_calls(delta)
        self._release_as_reasoning(delta)
        self._flush(delta)
        if self._one_call and self._calls and self._call and self._call.is_empty:
            self._call = None  # the grammar ends the turn at a second call's tag
        self._end_call("", delta)
        self._write(self._held, delta)

    def _release_as_reasoning(self, delta: Delta) -> None:
        tokens = self._held_calls.tokens if self._held_calls else []
        self._held_calls = None
        for token_id in tokens:
            self._read(token_id, delta)

    def _release_as_calls(self, delta: Delta) -> None:
        """Writes the held calls whole, as if the think block had closed before them."""
        assert self._held_calls
        first, *later = self._held_calls.calls()
        self._held_calls = None
        self._flush(delta)
        self._held = ""
        delta.tool_call = first
        delta.later_calls = tuple(later)

    def _read(self, token_id: int, delta: Delta) -> None:
        think, tags = self._think, self._call_tags
        if think and token_id == think.close and self._part == "reasoning":
            self._flush(delta)
            self._part, self._held, self._after_tag, self._owed = (
                "answer",
                "",
                False,
                len(AFTER_THINK),
            )
        elif (
            think
            and token_id == think.open
            and self._part == "start"
            and not self._detokenizer.rest().strip("\n")
        ):
            self._flush(delta)
            self._part, self._held, self._after_tag = "reasoning", "", True
        elif tags and token_id in tags and self._part != "reasoning":
            self._flush(delta)
            self._take_call_tag(token_id == tags.open, delta)
        else:
            self._take(self._detokenizer.add(token_id), delta)

    def _take_call_tag(self, opens: bool, delta: Delta) -> None:
        if self._call.in_string if self._call else not opens:
            self._take("<tool_call>" if opens else "</tool_call>", delta)
            return
        self._end_call("" if opens else "</tool_call>", delta)
        if opens:
            self._part, self._owed = "answer", 0
            self._call = JsonCall(self._calls, self._names)

    def _end_call(self, closing: str, delta: Delta) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        rest = call.finish(delta)
        if call.named:
            self._calls, self._held, self._after_tag = self._calls + 1, "", True
        else:
            rest = ("<tool_call>" if self._call_tags else "") + rest + closing
        self._take_prose(rest, delta)

    def _take(self, text: str, delta: Delta) -> None:
        while self._owed and text:
            self._owed, text = (self._owed - 1, text[1:]) if text[0] == "\n" else (0, text)
        if self._bare_call and not self._call and self._part != "reasoning" and text.strip("\n"):
            self._part, self._call = "answer", JsonCall(0, self._names)
        if self._call:
            self._call.add(text, delta)
        else:
            self._take_prose(text, delta)

    def _take_prose(self, text: str, delta: Delta) -> None:
        if self._after_tag:
            if not (text := text.lstrip("\n")):
                return
            self._after_tag, self._held = False, "\n" if self._has_text else ""
        if self._part == "start" and text.strip("\n"):
            self._part = "answer"
        tag_may_follow = self._call_tags if self._part == "answer" else self._think
        if shown := text.rstrip("\n") if tag_may_follow else text:
            self._write(self._held + shown, delta)
            self._held = ""
        self._held += text[len(shown) :]
        if len(self._held) > _MAX_HELD:
            self._write(self._held[:-_MAX_HELD], delta)
            self._held = self._held[-_MAX_HELD:]

    def _write(self, text: str, delta: Delta) -> None:
        if self._part == "reasoning":
            delta.reasoning += text
        else:
            delta.text += text
            self._has_text = True

    def _flush(self, delta: Delta) -> None:
        """No character spans a tag."""
        rest, self._detokenizer = self._detokenizer.rest(), self._new_detokenizer()
        self._take(rest, delta)

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._vocabulary.lead_in, self._skip_special_tokens)
