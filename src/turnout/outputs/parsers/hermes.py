r"""Replies in Qwen's format, which vLLM calls hermes.

A reply is `<think>\nREASONING\n</think>\n\nTEXT`, followed by `\n<tool_call>\nJSON\n</tool_call>`
for each call. Tags are read from token ids, so text that spells one stays text. Every sequence of
tokens can be parsed.

This is also the format of every model that no other format detects. Without the tags, a reply is
plain text, and a forced call is a bare JSON object.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import tokenizers

from turnout.errors import InputError
from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.framing import (
    CANNOT_CONTINUE,
    AnswerKind,
    Framing,
    TagPair,
    answer_rule,
    free_text_rule,
    token_rule,
    write_lark,
)
from turnout.outputs.json_call import JsonCall
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.reply_format import ReplyFormat, Turn
from turnout.outputs.vocabulary import Vocabulary

_NEWLINES_AFTER_THINK = 2
# This is more than the format puts before a tag. A longer run must not stall a stream.
_MAX_HELD_NEWLINES = 3
_MAX_EMPTY_THINK_BLOCK_TOKENS = 8


class _TurnPosition(NamedTuple):
    """Where in the assistant's turn a prompt ends."""

    section: Literal["start", "reasoning", "answer"]  # a think block can open only at the start
    has_text: bool = False  # the prompt holds some of that section's text
    newlines_due: int = 0  # of those that the format puts after </think>


class HermesFormat(ReplyFormat):
    """Qwen's format, for a tokenizer that may lack either pair of tags."""

    priority = 0
    reasoning_parser_names = ("qwen3", "deepseek_r1")
    tool_call_parser_names = ("hermes",)

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        super().__init__(tokenizer)
        self.think_tags = _find_tags(tokenizer, "think")
        self.call_tags = _find_tags(tokenizer, "tool_call")
        self.turn_start_id: int | None = tokenizer.token_to_id("<|im_start|>")
        self.turn_end_id: int | None = tokenizer.token_to_id("<|im_end|>")
        self.parses_reasoning = self.think_tags is not None
        self.parses_tool_calls = self.call_tags is not None
        self.reasoning_start_id = self.think_tags.open_id if self.think_tags else None

    @classmethod
    def detect(cls, tokenizer: tokenizers.Tokenizer, chat_template: str) -> Self:
        return cls(tokenizer)

    def open_turn(self, prompt_token_ids: Sequence[int], options: ParseOptions) -> Turn | None:
        if options.style != "chat":
            return None
        return _HermesTurn(self, prompt_token_ids, options)

    def find_position(self, prompt: Sequence[int]) -> _TurnPosition:
        """Returns where in the assistant's turn a prompt ends."""
        turn = self._open_turn_text(prompt)
        if self.think_tags and turn.lstrip("\n").startswith("<think>"):
            _, _, after_tag = turn.partition("<think>")
            reasoning, closing_tag, answer = after_tag.partition("</think>")
            if not closing_tag:
                return _TurnPosition("reasoning", has_text=bool(reasoning.strip("\n")))
            if not answer.strip("\n"):
                newlines_due = max(0, _NEWLINES_AFTER_THINK - len(answer))
                return _TurnPosition("answer", newlines_due=newlines_due)
        if turn.strip("\n"):
            return _TurnPosition("answer", has_text=True)
        return _TurnPosition("start")

    def _open_turn_text(self, prompt: Sequence[int]) -> str:
        """Returns what the prompt holds of the assistant's turn.

        Users can write the tags in their messages, but not <|im_start|>.
        """
        start_id = self.turn_start_id
        start = next((i for i in reversed(range(len(prompt))) if prompt[i] == start_id), None)
        if start is None:
            # The template marks turns in another way, so only a tag at the very end is surely its.
            ending = self._decode(prompt[-_MAX_EMPTY_THINK_BLOCK_TOKENS:])
            _, tag, rest = ending.rpartition("<think>")
            return tag + rest if rest.strip("\n") in ("", "</think>") else ""
        role, _, turn = self._decode(prompt[start + 1 :]).partition("\n")
        if role.strip() != "assistant" or self.turn_end_id in prompt[start:]:
            return ""
        return turn

    def _decode(self, token_ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(list(token_ids), skip_special_tokens=False)
        return text


def _find_tags(tokenizer: tokenizers.Tokenizer, name: str) -> TagPair | None:
    open_id = tokenizer.token_to_id(f"<{name}>")
    close_id = tokenizer.token_to_id(f"</{name}>")
    if open_id is None or close_id is None:
        return None
    return TagPair(open_id, close_id)


@dataclass(frozen=True)
class _ParserConfig:
    """All that a parser needs to know about its request. It serves as `ReasoningCalls` too."""

    position: _TurnPosition
    think_tags: TagPair | None
    call_tags: TagPair | None  # None also where the reply may call no tool
    tool_names: frozenset[str]
    is_bare_call: bool  # a call is forced and has no tags, so the whole answer is one
    parallel_calls: bool

    @property
    def answer_prefix(self) -> list[int]:
        """The fewest tokens that take the grammar to where a call can begin."""
        if self.think_tags and self.position.section == "reasoning":
            return [self.think_tags.close_id]
        return []

    def make_parser(
        self, vocabulary: Vocabulary, skip_special_tokens: bool = True
    ) -> "HermesParser":
        """Returns a parser for one completion."""
        return HermesParser(self, vocabulary, skip_special_tokens)


class _HermesTurn(Turn):
    def __init__(
        self, hermes: HermesFormat, prompt_token_ids: Sequence[int], options: ParseOptions
    ) -> None:
        self.parses_tool_calls = hermes.parses_tool_calls
        self._hermes = hermes
        self._prompt_token_ids = prompt_token_ids
        self._options = options
        self._offers_tools = bool(options.tools) and not options.forbid_calls
        self._may_call = self._offers_tools and (hermes.parses_tool_calls or options.must_call)

    @cached_property
    def _config(self) -> _ParserConfig:
        return _ParserConfig(
            position=self._hermes.find_position(self._prompt_token_ids),
            think_tags=self._hermes.think_tags,
            call_tags=self._hermes.call_tags if self._offers_tools else None,
            tool_names=frozenset(tool.name for tool in self._options.tools),
            is_bare_call=self._options.must_call and not self._hermes.call_tags,
            parallel_calls=self._options.parallel_calls,
        )

    def make_parser(
        self, vocabulary: Vocabulary, skip_special_tokens: bool
    ) -> "HermesParser | None":
        has_calls = self._options.must_call or (self._hermes.call_tags and self._options.tools)
        if not self._hermes.think_tags and not has_calls:
            return None
        return self._config.make_parser(vocabulary, skip_special_tokens)

    def frame(self, answer: AnswerKind | None, special_ids: Collection[int]) -> Framing:
        options = self._options
        position = self._config.position
        think_tags = self._hermes.think_tags
        call_tags = self._hermes.call_tags
        if position.section == "answer" and position.has_text and (answer or options.must_call):
            raise InputError(CANNOT_CONTINUE)
        # A pattern may itself begin with a newline, so the format's own must then be exact.
        is_exact = answer == "exact" and not options.must_call

        # Free text may hold the special tokens that mark no structure, such as grounding tokens.
        structural_ids = {self._hermes.turn_start_id, *(think_tags or ()), *(call_tags or ())}
        free_ids = [token_id for token_id in special_ids if token_id not in structural_ids]
        rules = {"text": free_text_rule(free_ids), "NEWLINES": r"/\n{1,2}/"}
        if self._may_call:
            rules |= self._call_rules()
        rules["start"] = self._answer_or_calls_rule(answer, position.newlines_due)
        if think_tags:
            reasoning = free_text_rule([*free_ids, think_tags.open_id, *(call_tags or ())])
            after_think = self._answer_or_calls_rule(answer, _NEWLINES_AFTER_THINK)
            rules["thought"] = f"({reasoning}) {token_rule(think_tags.close_id)} ({after_think})"
            if position.section == "reasoning":
                rules["start"] = "thought"
            elif position.section == "start" and options.may_think:
                gap = "" if is_exact else "NEWLINES? "
                rules["start"] += f" | {gap}{token_rule(think_tags.open_id)} thought"

        return Framing(
            write_lark(rules),
            only_json=not is_exact,
            think_tag=think_tags.open_id if think_tags and position.section == "start" else None,
            call_tags=call_tags if options.tools or options.forbid_calls else None,
            reasoning_calls=self._config if think_tags and self._config.call_tags else None,
        )

    def _answer_or_calls_rule(self, answer: AnswerKind | None, newlines: int) -> str:
        """Returns the rule for what follows the reasoning, after that many newlines."""
        gap = "NEWLINES? " if newlines else ""
        if self._options.must_call:
            return f"{gap}calls"
        if answer is None:
            return "text_and_calls" if self._may_call else "text"
        answer_gap = json.dumps("\n" * newlines) + " " if answer == "exact" else gap
        rule = answer_gap + answer_rule(answer)
        return f"{rule} | {gap}calls" if self._may_call else rule

    def _call_rules(self) -> dict[str, str]:
        """Returns the rule `calls` and, where calls have tags, the rule `text_and_calls`."""
        name_key = _json_string_rule("name")
        arguments_key = _json_string_rule("arguments")
        tools = [
            _with_blanks(
                _json_string_rule(tool.name), '","', arguments_key, '":"', f"@arguments{i}"
            )
            for i, tool in enumerate(self._options.tools)
        ]
        body = _with_blanks('"{"', name_key, '":"', f"({' | '.join(tools)})", '"}"')
        tags = self._hermes.call_tags
        if tags is None:
            return {"calls": body}

        opening = token_rule(tags.open_id)
        rules = {"call": _with_blanks(opening, body, token_rule(tags.close_id))}
        if self._options.parallel_calls:
            rules["calls"] = "(call NEWLINES?)+"
            rules["text_and_calls"] = "text (call text)*"
        else:
            rules["calls"] = "call NEWLINES?"
            # A model that begins a second call can only end its turn. With the tag masked, it
            # would write the call as text.
            rules["text_and_calls"] = f"text (call text {opening}?)?"
        return rules


def _with_blanks(*rules: str) -> str:
    return " BLANKS? ".join(rules)


def _json_string_rule(text: str) -> str:
    return json.dumps(json.dumps(text, ensure_ascii=False))


class HermesParser:
    """Sorts one completion's tokens into reasoning, text and tool calls.

    Calls inside the think block are held back: they are calls if the turn ends with them, and
    reasoning if anything else follows.
    """

    def __init__(
        self, config: _ParserConfig, vocabulary: Vocabulary, skip_special_tokens: bool
    ) -> None:
        self._config = config
        self._think_tags = config.think_tags
        self._call_tags = config.call_tags
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._detokenizer = self._new_detokenizer()

        position = config.position
        self._section = position.section
        self._has_text = False  # some of the answer has been written
        self._call: JsonCall | None = None  # the open one
        self._num_calls = 0
        self._held_calls: _HeldCalls | None = None
        self._held_newlines = ""  # they are the format's if a tag follows
        self._newlines_due = position.newlines_due
        # Nothing but newlines has come since <think> or the end of a call.
        self._is_after_tag = position.section == "reasoning" and not position.has_text

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""
        return self._section != "reasoning" and self._call is None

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
            self._held_calls = _HeldCalls(self._config, self._vocabulary)
            self._held_calls.add(token_id)
        else:
            self._add_token(token_id, delta)

    def finish(self, delta: Delta, stopped: bool) -> None:
        """Writes what was held back. `stopped` is false if the reply was cut off."""
        if stopped and self.calls_in_reasoning():
            self._release_as_calls(delta)
        self._release_as_reasoning(delta)
        self._flush_detokenizer(delta)
        has_only_call = self._num_calls and not self._config.parallel_calls
        if has_only_call and self._call and self._call.is_empty:
            self._call = None  # the grammar ends the turn at a second call's tag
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
        self._flush_detokenizer(delta)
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
            self._add_text(self._detokenizer.add(token_id), delta)

    def _is_at_start(self) -> bool:
        return self._section == "start" and not self._detokenizer.rest().strip("\n")

    def _begin_reasoning(self, delta: Delta) -> None:
        self._flush_detokenizer(delta)
        self._section = "reasoning"
        self._held_newlines = ""
        self._is_after_tag = True

    def _end_reasoning(self, delta: Delta) -> None:
        self._flush_detokenizer(delta)
        self._section = "answer"
        self._held_newlines = ""
        self._is_after_tag = False
        self._newlines_due = _NEWLINES_AFTER_THINK

    def _add_call_tag(self, delta: Delta, opens: bool) -> None:
        self._flush_detokenizer(delta)
        # A tag is text in a string of a call, and where it has no call to close.
        is_text = self._call.in_string if self._call else not opens
        if is_text:
            self._add_text("<tool_call>" if opens else "</tool_call>", delta)
        elif opens:
            self._end_call(delta)
            self._section = "answer"
            self._newlines_due = 0
            self._call = JsonCall(self._num_calls, self._config.tool_names)
        else:
            self._end_call(delta, closing_tag="</tool_call>")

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
        else:
            opening_tag = "<tool_call>" if self._call_tags else ""
            leftover = opening_tag + leftover + closing_tag
        self._add_prose(leftover, delta)

    def _add_text(self, text: str, delta: Delta) -> None:
        """Adds text to the open call, or else to the reasoning or the answer."""
        while self._newlines_due and text:
            if text[0] == "\n":
                self._newlines_due -= 1
                text = text[1:]
            else:
                self._newlines_due = 0
        if self._config.is_bare_call and self.in_text and text.strip("\n"):
            self._section = "answer"
            self._call = JsonCall(0, self._config.tool_names)
        if self._call:
            self._call.add(text, delta)
        else:
            self._add_prose(text, delta)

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

    def _flush_detokenizer(self, delta: Delta) -> None:
        """Adds the text that the detokenizer holds back, since no character spans a tag."""
        rest = self._detokenizer.rest()
        self._detokenizer = self._new_detokenizer()
        self._add_text(rest, delta)

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._vocabulary.lead_in, self._skip_special_tokens)


class _HeldCalls:
    """Tool calls inside the think block, while it is not known whether the reasoning goes on.

    It holds the tokens from a <tool_call> on, as long as they are only calls, blanks and </think>.
    """

    def __init__(self, config: _ParserConfig, vocabulary: Vocabulary) -> None:
        assert config.think_tags and config.call_tags
        self.token_ids: list[int] = []
        self._think_tags = config.think_tags
        self._call_tags = config.call_tags
        self._tool_names = config.tool_names
        self._detokenizer = Detokenizer(vocabulary, vocabulary.lead_in, skip_special_tokens=True)
        self._bodies: list[list[str]] = []  # the text of each call, in chunks
        self._open_call: JsonCall | None = None
        self._num_call_tokens = 0  # up to the end of the last call
        self._is_block_closed = False

    def add(self, token_id: int) -> bool:
        """Holds a token, or returns False if it shows that the held ones are not the turn's end."""
        in_call = self._open_call is not None
        in_string = self._open_call is not None and self._open_call.in_string
        if token_id == self._think_tags.close_id:
            fits = not self._is_block_closed and self._is_last_call_valid()
            self._open_call = None
            self._is_block_closed = True
            in_call = False
        elif token_id == self._call_tags.open_id and not in_string:
            fits = not self._is_block_closed and self._is_last_call_valid()
            self._open_call = JsonCall(0, self._tool_names)
            self._bodies.append([])
        elif token_id == self._call_tags.close_id and not in_string:
            fits = in_call and self._is_last_call_valid()
            self._open_call = None
        else:
            fits = self._add_text(self._detokenizer.add(token_id))
        if fits:
            self.token_ids.append(token_id)
            if in_call:
                self._num_call_tokens = len(self.token_ids)
        return fits

    def calls(self) -> list[ToolCallDelta]:
        """Returns the calls, or none unless all are whole. The last may lack its closing tag."""
        calls = []
        for index in range(len(self._bodies)):
            call = self._parse_call(index)
            if call is None:
                return []
            calls.append(call)
        return calls

    def call_token_ids(self) -> list[int]:
        """Returns the calls' tokens without what follows them, or none unless all are whole."""
        if self._open_call and not self._open_call.is_whole:
            return []
        return self.token_ids[: self._num_call_tokens] if self.calls() else []

    def _add_text(self, text: str) -> bool:
        """Adds text to the open call. Returns False if it is neither a call's text nor blank."""
        call = self._open_call
        if call is None or call.is_whole:
            return not text.strip()
        body = self._bodies[-1]
        if not body:
            text = text.lstrip()
            if not text.startswith("{"):
                return not text  # prose about the tag must not stall the stream
        call.add(text, Delta(0))
        body.append(text)
        return True

    def _is_last_call_valid(self) -> bool:
        """Returns whether the open call could end here. Earlier ones were checked as they ended."""
        return self._open_call is None or self._parse_call(len(self._bodies) - 1) is not None

    def _parse_call(self, index: int) -> ToolCallDelta | None:
        """Returns a call if its text is one whole call of a known tool, and nothing else."""
        call = JsonCall(index, self._tool_names)
        delta = Delta(0)
        call.add("".join(self._bodies[index]), delta)
        leftover = call.finish(delta)
        is_call = delta.tool_calls and call.is_whole and not leftover
        return delta.tool_calls[0] if is_call else None


FORMAT = HermesFormat
