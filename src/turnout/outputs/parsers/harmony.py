"""Replies in harmony, the format of gpt-oss.

A reply is a run of messages, each `<|start|>HEADER<|message|>TEXT<|end|>`. The header says whom the
message is for:

    assistant [to=RECIPIENT]<|channel|>CHANNEL [to=RECIPIENT] [[<|constrain|>]TYPE]

Structure is read from token ids, so text that spells a special token stays text. A header is
sampled like any other text, so a part of it may be missing, repeated or mixed with other words.
Every sequence of tokens can be parsed, and text that breaks the format is kept.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Self

import tokenizers

from turnout.errors import InputError
from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.framing import (
    CANNOT_CONTINUE,
    AnswerKind,
    Framing,
    answer_rule,
    free_text_rule,
    token_rule,
    write_lark,
)
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.hermes import HermesFormat
from turnout.outputs.reply_format import ReplyFormat, Turn
from turnout.outputs.thinking_budget import Reasoning, count_after_last
from turnout.outputs.vocabulary import Vocabulary, vocabulary_of

REASONING_EFFORTS = ("low", "medium", "high")
# This leaves room for a tool name of 128 characters, even at one token for each character.
MAX_HEADER_TOKENS = 256

_ROLE = "assistant"
# A marker is one of the format's special tokens, named without its <| and |>.
_END_MARKERS = ("end", "return", "call")
_MARKERS = ("start", "channel", "constrain", "message", *_END_MARKERS)
_NAMES_AFTER_MARKER = {
    "start": (_ROLE,),
    "channel": ("analysis", "commentary", "final"),
    "constrain": (),
}
_RECIPIENT = re.compile(r"\bto=([\w./:-]+)")
_NON_TOOL_RECIPIENTS = (_ROLE, "user", "all")
_CONTENT_TYPE = re.compile(r"\s*[\w/+-]+")
_TOOL_NAME = re.compile(r"[\w./:-]{1,128}", re.ASCII)  # what a header can hold

# A complete header ends at <|message|>. An open one runs into its message's text. A cut one stops
# anywhere, even inside a word, because the reply ended or another message began.
_HeaderEnding = Literal["complete", "open", "cut"]


class HarmonyFormat(ReplyFormat):
    """Harmony, for a tokenizer that has all of its special tokens."""

    reasoning_parser_names = ("openai_gptoss",)
    tool_call_parser_names = ("openai",)
    parses_offline = True
    parses_reasoning = True
    parses_tool_calls = True
    reasoning_markers = ("<|channel|>analysis<|message|>", "<|end|>")

    def __init__(self, tokenizer: tokenizers.Tokenizer, marker_ids: Mapping[str, int]) -> None:
        super().__init__(tokenizer)
        self.marker_ids = marker_ids
        self.markers = {token_id: marker for marker, token_id in marker_ids.items()}
        self.reserved_ids = frozenset(self.markers)

    @classmethod
    def detect(cls, tokenizer: tokenizers.Tokenizer, chat_template: str) -> Self | None:
        marker_ids = {}
        for marker in _MARKERS:
            token_id = tokenizer.token_to_id(f"<|{marker}|>")
            if token_id is None:
                return None
            marker_ids[marker] = token_id
        return cls(tokenizer, marker_ids)

    def eos_token_ids(self, configured: frozenset[int]) -> frozenset[int]:
        """Returns the tokens that end a turn.

        Some generation configs omit <|return|> or <|call|>. <|end|> ends only a message.
        """
        turn_ends = {self.marker_ids["return"], self.marker_ids["call"]}
        return (configured | turn_ends) - {self.marker_ids["end"]}

    def open_turn(self, prompt_token_ids: Sequence[int], options: ParseOptions) -> Turn | None:
        if options.style == "plain":
            return None
        open_message = self._find_open_message(prompt_token_ids)
        if open_message is None:
            # A chat template of the user's need not write harmony.
            return HermesFormat(self.tokenizer).open_turn(prompt_token_ids, options)
        ends_in_start = prompt_token_ids[-1] == self.marker_ids["start"]
        return _HarmonyTurn(self, options, open_message, ends_in_start)

    def find_reasoning(
        self, prompt_token_ids: Sequence[int], options: ParseOptions
    ) -> Reasoning | None:
        open_message = self._find_open_message(prompt_token_ids)
        if open_message is None:
            return HermesFormat(self.tokenizer).find_reasoning(prompt_token_ids, options)
        make_parser = partial(_make_parser, list(open_message), _tool_names(options))
        num_prompt_tokens = 0
        if make_parser(vocabulary_of(self.tokenizer)).in_reasoning:
            num_prompt_tokens = count_after_last(open_message, self.marker_ids["message"])

        # An ending runs into the next header, or else the model would only begin more analysis.
        headers = [] if options.must_call else ["final<|message|>"]
        may_call = options.style != "chat" or (options.tools and not options.forbid_calls)
        if may_call:
            headers.append("commentary")
        texts = [f"<|end|><|start|>{_ROLE}<|channel|>{header}" for header in headers]
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        endings = tuple(tuple(encoding.ids) for encoding in encodings)
        return Reasoning(make_parser, endings, num_prompt_tokens)

    def _find_open_message(self, prompt: Sequence[int]) -> Sequence[int] | None:
        """Returns the tokens of the assistant's message that a prompt ends in.

        There are none if it ends between messages. None means that what follows is not the
        assistant's turn: the prompt is plain text, or ends in another role's message.
        """
        start_id = self.marker_ids["start"]
        start = next((i for i in reversed(range(len(prompt))) if prompt[i] == start_id), None)
        if start is None:
            return None
        if start == len(prompt) - 1 or self.markers.get(prompt[-1]) in _END_MARKERS:
            return []
        role_ids = list(prompt[start + 1 : start + 1 + len(_ROLE)])
        role = self.tokenizer.decode(role_ids, skip_special_tokens=False)
        return prompt[start:] if role.lstrip().startswith(_ROLE) else None


class _HarmonyTurn(Turn):
    ends_at_tool_call = True
    needs_skip_special_tokens = True

    def __init__(
        self,
        harmony: HarmonyFormat,
        options: ParseOptions,
        open_message: Sequence[int],
        ends_in_start: bool,
    ) -> None:
        self.parsed_stop_ids = harmony.reserved_ids
        self._harmony = harmony
        self._options = options
        self._open_message = open_message
        self._ends_in_start = ends_in_start  # the prompt's last token is <|start|>

    def make_parser(
        self, vocabulary: Vocabulary, skip_special_tokens: bool
    ) -> "HarmonyParser | None":
        if not skip_special_tokens:
            return None  # whoever asks to see special tokens gets harmony as the model wrote it
        tool_names = _tool_names(self._options)
        return HarmonyParser(self._harmony, vocabulary, self._open_message, tool_names)

    def frame(self, answer: AnswerKind | None, special_ids: Collection[int]) -> Framing:
        rules = {
            f"_{marker}": token_rule(token_id)
            for marker, token_id in self._harmony.marker_ids.items()
        }
        rules["text"] = free_text_rule()
        rules["next"] = f'_start "{_ROLE}" message'
        rules["analysis"] = "text _end next"
        rules["type"] = '" json" | " code" | " "? _constrain CONTENT_TYPE'
        if answer:
            rules["final"] = f"{answer_rule(answer)} _end? _return"
        else:
            rules["final"] = "text (_end? _return | _end next)"
        rules["any_channel"] = '_channel ("analysis" | "commentary" | "final")'
        rules["message"] = " | ".join(self._message_rules(answer))
        rules["start"] = self._start_rule(answer)
        rules["CONTENT_TYPE"] = r"/ ?[A-Za-z0-9_\/+-]{1,64}/"
        return Framing(write_lark(rules), only_json=answer != "exact" or self._options.must_call)

    def _message_rules(self, answer: AnswerKind | None) -> list[str]:
        """Returns a rule for each message that the reply may hold, from after its role."""
        rules = ['_channel "analysis" type? _message analysis']
        if not self._options.must_call:
            rules.append('_channel "final" type? _message final')
            # Commentary with no type leads up to a call, so it must not take the answer's form.
            content_type = "type" if answer else "type?"
            rules.append(f'_channel "commentary" {content_type} _message final')
        if not self._options.forbid_calls:
            rules += [_call_rule(tool.name, i) for i, tool in enumerate(self._options.tools)]
        return rules

    def _start_rule(self, answer: AnswerKind | None) -> str:
        """Returns the rule that takes over where the prompt ends."""
        if not self._open_message:
            return f'"{_ROLE}" message' if self._ends_in_start else "next"
        tokenizer = self._harmony.tokenizer
        written = tokenizer.decode(list(self._open_message), skip_special_tokens=False)
        after_role = written.removeprefix(f"<|start|>{_ROLE}")
        if not after_role:
            return "message"
        header, separator, text = after_role.partition("<|message|>")
        if not separator:
            raise InputError("a reply cannot be constrained from inside a message's header")
        if header == "<|channel|>analysis":
            return "analysis"
        continues_answer = answer and text
        if header == "<|channel|>final" and not self._options.must_call and not continues_answer:
            return "final"
        raise InputError(CANNOT_CONTINUE)


def _tool_names(options: ParseOptions) -> set[str] | None:
    """Returns the tools that a reply may call, or None if it may call any."""
    return {tool.name for tool in options.tools} if options.style == "chat" else None


def _make_parser(
    open_message: Sequence[int], tool_names: Collection[str] | None, vocabulary: Vocabulary
) -> "HarmonyParser":
    """Returns a parser, from arguments that can be pickled without the tokenizer."""
    harmony = HarmonyFormat.detect(vocabulary.tokenizer, chat_template="")
    assert harmony
    return HarmonyParser(harmony, vocabulary, open_message, tool_names)


def _call_rule(name: str, index: int) -> str:
    """Returns the rule for a call of a tool, whose name may stand before or after the channel."""
    if not _TOOL_NAME.fullmatch(name):
        raise InputError(
            f"the tool name {name[:130]!r} must be 1 to 128 letters, digits or any of _-./:"
        )
    to = f'" to=functions.{name}"'
    header = f"(any_channel {to} (any_channel {to}?)? | {to} (any_channel {to}?)?) type?"
    return f"{header} _message MARGIN? @arguments{index} MARGIN? _call"


class HarmonyParser:
    """Sorts one completion's tokens into reasoning, text and tool calls."""

    is_past_reasoning = False  # more analysis may follow any message

    def __init__(
        self,
        harmony: HarmonyFormat,
        vocabulary: Vocabulary,
        open_message: Sequence[int],
        tool_names: Collection[str] | None = None,
    ) -> None:
        """Starts in the prompt's `open_message`. With no `tool_names`, any tool may be called."""
        self._markers = harmony.markers
        self._vocabulary = vocabulary
        self._tool_names = tool_names
        self._target: Literal["reasoning", "text", "tool"] = "text"  # of the current message
        self._tool_name = ""
        self._begin_reply()
        self._begin_header()
        self._skip_prompt(open_message)

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""
        return not self._header and self._target == "text"

    @property
    def in_reasoning(self) -> bool:
        """Whether the next token would be a part of the reasoning."""
        return not self._header and self._target == "reasoning"

    def add(self, token_id: int, delta: Delta) -> None:
        """Writes to `delta` what this token makes safe to show."""
        marker = self._markers.get(token_id)
        if marker is None:
            if self._target == "reasoning" and not self._header:
                self.num_reasoning_tokens += 1
            self._add_text(self._detokenizer.add(token_id), delta)
        else:
            self._add_marker(marker, delta)
        if self._header:
            self._num_header_tokens += 1
            if self._num_header_tokens > MAX_HEADER_TOKENS:
                # This is a message with no <|message|>, which must not be held for ever.
                self._end_header("open", delta)

    def finish(self, delta: Delta, stopped: bool) -> None:
        """Writes what was held back. Only a marker ends a header, so `stopped` does not matter."""
        self._end_message("cut", delta)

    def _skip_prompt(self, open_message: Sequence[int]) -> None:
        """Moves to where the prompt ends in the format, and forgets what the prompt said."""
        discarded = Delta(0)
        for token_id in open_message:
            if self._header or token_id in self._markers:
                self.add(token_id, discarded)
        if self._header and _parse_header(self._header, "cut").stray_text:
            self._end_header("open", discarded)  # the prompt's words must not come out as the reply
        self._begin_reply()

    def _begin_reply(self) -> None:
        self.num_reasoning_tokens = 0
        self._num_calls = 0
        self._written_targets: set[str] = set()
        self._is_new_message = True  # nothing of the current message has been written

    def _begin_header(self) -> None:
        self._header = [_HeaderSection("start")]  # empty once the message's text has begun
        self._num_header_tokens = 0
        self._detokenizer = self._new_detokenizer()

    def _add_marker(self, marker: str, delta: Delta) -> None:
        if marker == "start":
            self._end_message("cut", delta)
        elif marker in _END_MARKERS:
            self._end_message("open", delta)
        elif self._header:
            # No character spans a special token.
            self._add_text(self._detokenizer.rest(), delta)
            self._detokenizer = self._new_detokenizer()
            if marker == "message":
                self._end_header("complete", delta)
            else:
                self._header.append(_HeaderSection(marker))
        elif marker == "channel":  # the model left out <|end|><|start|>assistant
            self._end_message("open", delta)
            self._header.append(_HeaderSection(marker))

    def _add_text(self, text: str, delta: Delta) -> None:
        if self._header:
            self._header[-1].text += text
        else:
            self._write(text, delta)

    def _end_header(self, ending: _HeaderEnding, delta: Delta) -> None:
        """Parses the header, which decides where its message's text goes."""
        header = _parse_header(self._header, ending)
        self._header = []
        text = header.stray_text
        if ending == "complete":
            # Stray words must spoil neither the answer nor a call's arguments.
            self._target = "reasoning"
            self._is_new_message = True
            self._write(text.rstrip(), delta)
            text = ""

        if header.tool is None:
            is_for_user = header.channel in (None, "commentary", "final")
            self._target = "text" if is_for_user else "reasoning"
        elif ending == "cut":  # the name may be only a part of another
            self._target = "reasoning"
        else:
            self._tool_name = header.tool.removeprefix("functions.") or header.tool
            if self._tool_names is None or self._tool_name in self._tool_names:
                self._target = "tool"
            else:
                self._target = "reasoning"
                text = f"to={header.tool} {text}"
        self._is_new_message = True
        self._write(text, delta)

    def _end_message(self, ending: _HeaderEnding, delta: Delta) -> None:
        self._add_text(self._detokenizer.rest(), delta)
        if self._header:
            self._end_header(ending, delta)
        self._begin_header()

    def _write(self, text: str, delta: Delta) -> None:
        """Writes a message's text to its target. A newline parts it from an earlier message."""
        if self._target == "tool":
            self._write_arguments(text, delta)
            return
        if not text:
            return
        if self._is_new_message and self._target in self._written_targets:
            text = "\n" + text
        self._written_targets.add(self._target)
        self._is_new_message = False
        if self._target == "text":
            delta.text += text
        else:
            delta.reasoning += text

    def _write_arguments(self, text: str, delta: Delta) -> None:
        if self._is_new_message:
            delta.add_tool_call(ToolCallDelta(self._num_calls, self._tool_name))
            self._num_calls += 1
            self._is_new_message = False
        if text:
            delta.add_tool_call(ToolCallDelta(self._num_calls - 1, arguments=text))

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._vocabulary.lead_in, skip_special_tokens=True)


@dataclass(slots=True)
class _HeaderSection:
    """One of a header's markers, and the text that follows it."""

    marker: str
    text: str = ""


class _MessageHeader(NamedTuple):
    channel: str | None  # "" if it is not one of harmony's
    tool: str | None
    stray_text: str  # the words that belong to no field


def _parse_header(sections: Sequence[_HeaderSection], ending: _HeaderEnding) -> _MessageHeader:
    channel: str | None = None
    tool: str | None = None
    stray_texts = []
    for section in sections:
        name, rest = _split_name(section)
        if section.marker == "channel":
            channel = name or channel or ""
        recipient = _find_recipient(rest, ending)
        if recipient and tool in (None, recipient[1]):
            tool = None if recipient[1] in _NON_TOOL_RECIPIENTS else recipient[1]
            rest = rest[: recipient.start()] + rest[recipient.end() :]
        if section is sections[-1]:
            may_have_type = ending == "complete" or (ending == "cut" and tool)
            if may_have_type and _is_content_type(rest):
                break
            if ending == "cut" and _is_start_of_field(section, rest):
                break
        if rest.strip():
            stray_texts.append(rest if channel is None and tool is None else rest.lstrip())
    return _MessageHeader(channel, tool, " ".join(stray_texts))


def _split_name(section: _HeaderSection) -> tuple[str, str]:
    """Returns the role, channel or type that a section starts with, and the text after it."""
    text = section.text.lstrip()
    if section.marker == "constrain" and not _RECIPIENT.match(text):
        content_type = _CONTENT_TYPE.match(section.text)
        if content_type:
            return content_type[0], section.text[content_type.end() :]
    for name in _NAMES_AFTER_MARKER[section.marker]:
        if text.startswith(name):
            return name, text.removeprefix(name)
    return "", section.text


def _find_recipient(text: str, ending: _HeaderEnding) -> re.Match[str] | None:
    """Returns the "to=" field of a section, if it has one.

    Without <|message|> the fields run into the message's own text, where "to=" may be prose.
    """
    recipient = _RECIPIENT.search(text)
    if recipient and ending != "complete" and text[: recipient.start()].strip():
        return None
    return recipient


def _is_content_type(text: str) -> bool:
    return text[:1].isspace() and _CONTENT_TYPE.fullmatch(text.rstrip()) is not None


def _is_start_of_field(section: _HeaderSection, rest: str) -> bool:
    """Returns whether a cut header's last words may be the first letters of a field."""
    if " to=".startswith(rest):
        return True
    return any(name.startswith(section.text) for name in _NAMES_AFTER_MARKER[section.marker])


FORMAT = HarmonyFormat
