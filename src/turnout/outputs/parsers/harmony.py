"""Replies in harmony, the format of gpt-oss: a run of messages, each `<|start|>HEADER<|message|>TEXT<|end|>`.

Structure is read from token ids, so text that spells a special token stays text. Every sequence of tokens has a
reading, and text that breaks the format is kept.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import tokenizers

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.parsers.harmony_header import ROLE, Ending, Section, read_header
from turnout.outputs.vocabulary import Vocabulary

REASONING_EFFORTS = ("low", "medium", "high")
_ENDS = ("end", "return", "call")
_MARKERS = ("start", "channel", "constrain", "message", *_ENDS)
MAX_HEADER = 256  # tokens: room for a tool name of 128 characters, even at one token a character


@dataclass(frozen=True)
class Harmony:
    """The format's special tokens in one tokenizer."""

    tokenizer: tokenizers.Tokenizer
    markers: dict[int, str]

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer) -> "Harmony | None":
        ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in _MARKERS}
        markers = {token_id: name for name, token_id in ids.items() if token_id is not None}
        return cls(tokenizer, markers) if len(markers) == len(_MARKERS) else None

    def eos_token_ids(self, configured: frozenset[int]) -> frozenset[int]:
        """A turn ends at <|return|> or <|call|>, which some generation configs omit. <|end|> ends only a message."""
        ids = {name: token_id for token_id, name in self.markers.items()}
        return (configured | {ids["return"], ids["call"]}) - {ids["end"]}

    def open_message(self, prompt: Sequence[int]) -> Sequence[int] | None:
        """The tokens of the assistant's message that a prompt ends in, and none if it ends between messages.

        None means that what follows is not the assistant's turn: the prompt is plain text, or ends in another's words.
        """
        start = next(
            (i for i in reversed(range(len(prompt))) if self.markers.get(prompt[i]) == "start"),
            None,
        )
        if start is None:
            return None
        if start == len(prompt) - 1 or self.markers.get(prompt[-1]) in _ENDS:
            return []
        role = self.tokenizer.decode(
            list(prompt[start + 1 : start + 1 + len(ROLE)]), skip_special_tokens=False
        )
        return prompt[start:] if role.lstrip().startswith(ROLE) else None


class HarmonyParser:
    """Sorts one completion's tokens into reasoning, text and tool calls, which it writes to the delta it is given."""

    def __init__(
        self,
        harmony: Harmony,
        vocabulary: Vocabulary,
        open_message: Sequence[int],
        names: Collection[str] | None = None,
    ) -> None:
        """`names` are those of the tools that may be called; None allows any."""
        self._markers, self._vocabulary, self._names = harmony.markers, vocabulary, names
        self._target: Literal["reasoning", "text", "tool"] = "text"
        self._tool = ""
        self._begin_reply()
        self._begin_header()
        for token_id in open_message:
            if self._header or token_id in self._markers:
                self.add(token_id, Delta(0))
        if (
            self._header and read_header(self._header, "cut").stray
        ):  # the prompt's words must not come out as the reply
            self._end_header("open", Delta(0))
        self._begin_reply()  # only the prompt's place in the format counts, not what it said

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""
        return not self._header and self._target == "text"

    def add(self, token_id: int, delta: Delta) -> None:
        marker = self._markers.get(token_id)
        if marker is None:
            self._take(self._detokenizer.add(token_id), delta)
        elif marker == "start":
            self._end_message("cut", delta)
        elif marker in _ENDS:
            self._end_message("open", delta)
        elif self._header:
            self._take(self._flush(), delta)
            if marker == "message":
                self._end_header("complete", delta)
            else:
                self._header.append(Section(marker))
        elif marker == "channel":  # the model left out <|end|><|start|>assistant
            self._end_message("open", delta)
            self._header.append(Section(marker))
        if self._header:
            self._header_length += 1
            if (
                self._header_length > MAX_HEADER
            ):  # it is a message with no <|message|>, and must not be held for ever
                self._end_header("open", delta)

    def finish(self, delta: Delta, stopped: bool) -> None:
        """Write what is held back, as no more tokens come. Only harmony's own tokens end a header."""
        self._end_message("cut", delta)

    def _begin_reply(self) -> None:
        self._calls = 0
        self._written: set[str] = set()
        self._new_message = True  # nothing of the message has been written

    def _begin_header(self) -> None:
        self._header = [Section("start")]  # empty once the message's text has begun
        self._header_length = 0
        self._detokenizer = self._new_detokenizer()

    def _end_header(self, ending: Ending, delta: Delta) -> None:
        channel, tool, text = read_header(self._header, ending)
        self._header = []
        if ending == "complete":  # stray words must spoil neither the answer nor a call's arguments
            self._target, self._new_message = "reasoning", True
            self._write(text.rstrip(), delta)
            text = ""
        if tool is None:
            self._target = "text" if channel in (None, "commentary", "final") else "reasoning"
        elif ending == "cut":  # the name may be only a part of another
            self._target = "reasoning"
        else:
            self._target, self._tool = "tool", tool.removeprefix("functions.") or tool
            if self._names is not None and self._tool not in self._names:
                self._target, text = "reasoning", f"to={tool} {text}"
        self._new_message = True
        self._write(text, delta)

    def _end_message(self, ending: Ending, delta: Delta) -> None:
        self._take(self._detokenizer.rest(), delta)
        if self._header:
            self._end_header(ending, delta)
        self._begin_header()

    def _take(self, text: str, delta: Delta) -> None:
        if self._header:
            self._header[-1].text += text
        else:
            self._write(text, delta)

    def _write(self, text: str, delta: Delta) -> None:
        if self._target == "tool":
            if self._new_message:
                delta.tool_call = ToolCallDelta(self._calls, self._tool)
                self._calls, self._new_message = self._calls + 1, False
            if text:
                delta.tool_call = delta.tool_call or ToolCallDelta(self._calls - 1)
                delta.tool_call.arguments += text
        elif text:
            if self._new_message and self._target in self._written:
                text = "\n" + text
            self._written.add(self._target)
            self._new_message = False
            if self._target == "text":
                delta.text += text
            else:
                delta.reasoning += text

    def _flush(self) -> str:
        """No character spans a special token."""
        rest, self._detokenizer = self._detokenizer.rest(), self._new_detokenizer()
        return rest

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._vocabulary.lead_in, skip_special_tokens=True)
