"""Replies in the format of Llama 3.1, 3.2 and 3.3, whose tool calls have no tags around them.

The prompt decides which of Meta's forms a model writes, each with or without <|python_tag|> first:

    {"name": "NAME", "parameters": {...}}
    <function=NAME>{...}</function>
    [NAME(KEY=VALUE, ...), ...]

An answer may look the same, so text is a call only if it names a tool of the request. A call whose
arguments are a JSON object after its name has a head, which is all that precedes that object. Such
a call streams, and a grammar can enforce it. Any other call is read when it is whole.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import tokenizers

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.framing import AnswerKind, Framing, answer_rule, token_rule, write_lark
from turnout.outputs.literals import (
    BracketScanner,
    escape_surrogates,
    load_json,
    read_python_calls,
)
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.reply_format import ReplyFormat, Turn
from turnout.outputs.request_output import ToolCall
from turnout.outputs.tagged.format import find_tags
from turnout.outputs.vocabulary import Vocabulary

_PYTHON_TAG = "<|python_tag|>"
_NAME_KEYS = ("name", "function")
_ARGUMENTS_KEYS = ("parameters", "arguments")
_FUNCTION_END = "</function>"
# What may follow the arguments of a call with a head. Blanks between its characters do not count.
_TAILS = ("}", ',"type":"function"}', _FUNCTION_END, ")]")
_BLANKS = " \t\r\n"
_SEPARATORS = ";,"
# This is more than a model puts before a call. A longer run must not stall a stream.
_MAX_HELD_BLANKS = 16


class Llama3Format(ReplyFormat):
    """The format of a model that has Llama 3.1's tokens, and marks its turns with them."""

    tool_call_parser_names = ("llama3_json", "llama4_json", "pythonic", "llama4_pythonic")

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        python_tag_id: int,
        end_ids: Collection[int],
        parses_tool_calls: bool,
    ) -> None:
        super().__init__(tokenizer)
        self.parses_tool_calls = parses_tool_calls
        self.reserved_ids = (python_tag_id,)
        self._python_tag_id = python_tag_id
        self._end_ids = end_ids

    @classmethod
    def detect(cls, tokenizer: tokenizers.Tokenizer, chat_template: str) -> Self | None:
        tag_id, eom_id, eot_id = map(
            tokenizer.token_to_id, (_PYTHON_TAG, "<|eom_id|>", "<|eot_id|>")
        )
        if tag_id is None or eom_id is None or eot_id is None:
            return None
        if "<|start_header_id|>" not in chat_template:
            return None
        if find_tags(tokenizer, "tool_call") or find_tags(tokenizer, "think"):
            return None  # a fine-tune that was taught Qwen's format
        # Other fine-tunes keep Llama's turns, and have a way of their own to call tools.
        asks_for_calls = "Environment: ipython" in chat_template or _PYTHON_TAG in chat_template
        return cls(tokenizer, tag_id, (eom_id, eot_id), parses_tool_calls=asks_for_calls)

    def open_turn(self, prompt_token_ids: Sequence[int], options: ParseOptions) -> Turn | None:
        is_shown_tools = bool(options.tools) or options.forbid_calls
        if options.style != "chat" or not is_shown_tools:
            return None
        if not self.parses_tool_calls and not options.must_call:
            return None
        return _Llama3Turn(self._python_tag_id, options)

    def eos_token_ids(self, configured: frozenset[int]) -> frozenset[int]:
        """Adds <|eom_id|>, which ends a call, and <|eot_id|>. Some generation configs lack one."""
        return configured.union(self._end_ids)


class _Llama3Turn(Turn):
    def __init__(self, python_tag_id: int, options: ParseOptions) -> None:
        self._python_tag_id = python_tag_id
        self._options = options

    def make_parser(
        self, vocabulary: Vocabulary, skip_special_tokens: bool
    ) -> "Llama3Parser | None":
        if self._options.forbid_calls:
            return None
        return Llama3Parser(self._python_tag_id, self._options, vocabulary, skip_special_tokens)

    def frame(self, answer: AnswerKind | None, special_ids: Collection[int]) -> Framing:
        options = self._options
        if options.forbid_calls:
            # The prompt asks for a call. Stopped any later, the model would write a garbled one.
            no_call = r"/(?s:.+)/ & ~/\s*\{(?s:.*)/"
            rules = {"start": answer_rule(answer) if answer else "PROSE?", "PROSE": no_call}
            return Framing(write_lark(rules), only_json=answer == "json")

        names = [tool.name for tool in options.tools]
        tag = token_rule(self._python_tag_id)
        rules = _call_rules(names)
        rules["more_calls"] = "MARGIN?"
        if options.parallel_calls:
            rules["more_calls"] = f"(SEPARATOR? {tag}? call)* MARGIN?"
        rules["calls"] = "call more_calls"

        if options.must_call:
            rules["start"] = f'({tag} | " ")? calls'
        elif answer is None:
            rules |= _prose_rules(names, options.parallel_calls)
            rules["start"] = f"prose ({tag} calls)? | prose_and_call more_calls"
        elif options.answer_is_pattern:
            rules["start"] = f"{answer_rule(answer)} | {tag} calls"
        else:
            rules["start"] = f'{answer_rule(answer)} | ({tag} | " ")? calls'
        return Framing(
            write_lark(rules),
            only_json=answer != "exact" or options.must_call,
            begins_as_prose=answer is None and not options.must_call,
        )


def _call_rules(names: Sequence[str]) -> dict[str, str]:
    """Returns the rule `call`, for a call that begins where no free text can.

    A JSON answer may begin there too. llguidance has one greedy lexer, so the head is cut into
    the same lexemes as that answer, and both stay possible. ARGUMENTS_KEY alone is longer, by its
    colon. That rules out the answer, at the point where the parser takes the text for a call.
    """
    json_tools = []
    function_tools = []
    for index, name in enumerate(names):
        arguments = f"BLANKS? @arguments{index}"
        json_tools.append(f"{_string_rule(name)} comma type? ARGUMENTS_KEY {arguments}")
        function_tools.append(f"{json.dumps(f'<function={name}>')} {arguments}")
    name_key = " | ".join(map(_string_rule, _NAME_KEYS))
    return {
        "call": "json_call | function_call",
        "json_call": f'"{{" BLANKS? type? ({name_key}) colon json_tool BLANKS? "}}"',
        "json_tool": " | ".join(json_tools),
        "function_call": f'({" | ".join(function_tools)}) BLANKS? "{_FUNCTION_END}"',
        "type": f"{_string_rule('type')} colon {_string_rule('function')} comma",
        "colon": 'BLANKS? ":" BLANKS?',
        "comma": 'BLANKS? "," BLANKS?',
        "ARGUMENTS_KEY": f'({" | ".join(map(_string_rule, _ARGUMENTS_KEYS))}) BLANKS? ":"',
        "SEPARATOR": f"/[{_SEPARATORS}]/ MARGIN? | MARGIN",
    }


def _prose_rules(names: Sequence[str], parallel_calls: bool) -> dict[str, str]:
    """Returns the rules `prose`, and `prose_and_call` for prose that turns into a call with no tag.

    A lazy lexeme ends as soon as it matches. One takes the text up to where a head has its name.
    Either a tool's own lexeme follows, with the rest of the head, or the prose goes on.
    """
    blanks = r"[ \t\r\n]*"
    type_member = f'({blanks}"type"{blanks}:{blanks}"function"{blanks},)?{blanks}'
    before_name = rf'\{{{type_member}"({"|".join(_NAME_KEYS)})"{blanks}:{blanks}"'
    after_name = f'"{blanks},{type_member}"({"|".join(_ARGUMENTS_KEYS)})"{blanks}:'
    rules = {
        "leading_json[lazy]": f"/{blanks}{before_name}/",
        "leading_list[lazy]": rf"/{blanks}\[/",
        "up_to_json[lazy]": rf"/(?s:.*)\n\n{before_name}/",
        "up_to_list[lazy]": r"/(?s:.*)\n\n\[/",
        "up_to_function[lazy]": "/(?s:.*)<function=/",
        "openings": "(leading_json | leading_list)? (up_to_json | up_to_list | up_to_function)*",
        "prose": "openings TEXT?",
        "AFTER_NAME": f"/{after_name}/",
    }
    for form, ending in [("json", "AFTER_NAME"), ("list", '"("'), ("function", '">"')]:
        tools = []
        for index, name in enumerate(names):
            rules[f"{form}_name{index}[lazy]"] = f"{json.dumps(name, ensure_ascii=False)} {ending}"
            tools.append(f"{form}_name{index} BLANKS? @arguments{index} BLANKS?")
        rules[f"{form}_rest"] = " | ".join(tools)

    # There is no grammar for keyword arguments, so those of a Python call are one JSON object.
    more_items = '("), " list_rest)*' if parallel_calls else ""
    calls = [
        '(leading_json | openings up_to_json) json_rest "}"',
        f'(leading_list | openings up_to_list) list_rest {more_items} ")]"',
        f'openings up_to_function function_rest "{_FUNCTION_END}"',
    ]
    return rules | {"prose_and_call": " | ".join(calls)}


def _string_rule(text: str) -> str:
    """Returns the rule for a JSON string with this text."""
    return json.dumps(json.dumps(text, ensure_ascii=False))


@dataclass(frozen=True)
class _Verdict:
    """What a candidate has turned out to be. With neither field set, it is text."""

    head_of: str | None = None  # the tool whose arguments the last character has opened
    calls: Sequence[ToolCall] = ()  # whole ones


_TEXT = _Verdict()


class _Candidate(ABC):
    """Text that is held back because it may be a call."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        self.characters: list[str] = []
        self.has_tag = has_tag
        self._tool_names = tool_names
        self._scanner = BracketScanner()

    def add(self, character: str) -> _Verdict | None:
        """Reads the next character. Returns None while the text can still become a call."""
        self.characters.append(character)
        self._scanner.add(character)
        return self._judge(character)

    @abstractmethod
    def _judge(self, character: str) -> _Verdict | None:
        """Returns the verdict after the character that was just added, if there is one yet."""


class _JsonCandidate(_Candidate):
    """An object, which is text from the first member that no call has."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        super().__init__(tool_names, has_tag)
        self._members: dict[str, str] = {}  # each value as it was written
        self._key: str | None = None  # of the open member: "type", "name" or "arguments"
        self._start = 1  # of the open key or value

    def _judge(self, character: str) -> _Verdict | None:
        depth = self._scanner.depth
        if self._scanner.in_string:
            return None
        if depth == 0:
            return self._whole_call() if character == "}" and self._end_value() else _TEXT
        if depth == 1 and character == ":":
            return None if self._end_key() else _TEXT
        if depth == 1 and character == ",":
            return None if self._end_value() else _TEXT
        if depth > 1 and self._key != "arguments":
            return _TEXT
        if depth == 2 and character == "{" and "name" in self._members:
            return _TEXT if self._take_text() else _Verdict(head_of=self._name())
        return None

    def _take_text(self) -> str:
        """Returns the key or value that the last character has ended."""
        text = "".join(self.characters[self._start : -1])
        self._start = len(self.characters)
        return text.strip(_BLANKS)

    def _end_key(self) -> bool:
        """Opens a member, and returns whether a call can have it."""
        key = load_json(self._take_text())
        if self._key is not None or key not in ("type", *_NAME_KEYS, *_ARGUMENTS_KEYS):
            return False
        self._key = "type"
        if key != "type":
            self._key = "name" if key in _NAME_KEYS else "arguments"
        return self._key not in self._members

    def _end_value(self) -> bool:
        """Closes a member, and returns whether a call can have its value."""
        key = self._key
        if key is None:
            return False
        self._key = None
        self._members[key] = self._take_text()
        if key == "name":
            return self._name() in self._tool_names
        return key == "arguments" or load_json(self._members[key]) == "function"

    def _name(self) -> str | None:
        name = load_json(self._members.get("name", ""))
        return name if isinstance(name, str) else None

    def _whole_call(self) -> _Verdict:
        """Returns the call that the closed object is. A name alone could well be an answer."""
        name = self._name()
        if name is None or (len(self._members) == 1 and not self.has_tag):
            return _TEXT
        arguments = self._members.get("arguments", "null")
        value = load_json(arguments)
        if arguments == "null":
            arguments = "{}"
        elif isinstance(value, str) and isinstance(load_json(value), dict):
            arguments = escape_surrogates(value)
        elif not isinstance(value, dict):
            return _TEXT
        return _Verdict(calls=[ToolCall(name, arguments)])


class _NamedCandidate(_Candidate):
    """Text that must begin with one of some openings, each of which names a tool."""

    def __init__(self, tool_names: Collection[str], has_tag: bool, *patterns: str) -> None:
        """Takes the openings as patterns, with {} for the name."""
        super().__init__(tool_names, has_tag)
        self._openings = {pattern.format(name): name for pattern in patterns for name in tool_names}
        self._name: str | None = None
        self._body_start = 0  # after the opening and the blanks that follow it

    def _judge(self, character: str) -> _Verdict | None:
        if self._name is None:
            text = "".join(self.characters)
            self._name = self._openings.get(text)
            self._body_start = len(text)
            return None if any(opening.startswith(text) for opening in self._openings) else _TEXT
        is_first = self._body_start == len(self.characters) - 1
        if is_first and character in _BLANKS:
            self._body_start += 1
            return None
        if is_first and character == "{":
            return _Verdict(head_of=self._name)
        return self._judge_body(self._name)

    @abstractmethod
    def _judge_body(self, name: str) -> _Verdict | None:
        """Returns the verdict on a text in which no JSON object follows the opening."""


class _FunctionCandidate(_NamedCandidate):
    """`<function=NAME>`, which has no body if the tool takes no arguments."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        super().__init__(tool_names, has_tag, "<function={}>")

    def _judge_body(self, name: str) -> _Verdict | None:
        body = "".join(self.characters[self._body_start :])
        if body == _FUNCTION_END:
            return _Verdict(calls=[ToolCall(name, "{}")])
        return None if _FUNCTION_END.startswith(body) else _TEXT


class _PythonCandidate(_NamedCandidate):
    """A Python list of calls, or one such call. Meta's built-in tools have `NAME.call(...)`."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        super().__init__(tool_names, has_tag, "[{}(", "{}(", "{}.call(")

    def _judge_body(self, name: str) -> _Verdict | None:
        if self._scanner.depth > 0:
            return None
        text = "".join(self.characters)
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        return _Verdict(calls=read_python_calls(text, self._tool_names))


class Llama3Parser:
    """Sorts one completion's tokens into text and tool calls. Every sequence of tokens parses.

    It reads a character at a time, so the result does not depend on how the text is tokenized.
    Under a grammar, it takes for a call only what that grammar has checked as one.
    """

    num_reasoning_tokens = 0

    def __init__(
        self,
        python_tag_id: int,
        options: ParseOptions,
        vocabulary: Vocabulary,
        skip_special_tokens: bool,
    ) -> None:
        self._python_tag_id = python_tag_id
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._detokenizer = self._new_detokenizer()

        self._tool_names = frozenset(tool.name for tool in options.tools)
        self._has_free_text = not options.must_call and not options.constrains_answer
        has_strict_tool = any(tool.strict for tool in options.tools)
        self._has_grammar = has_strict_tool or not options.parallel_calls or not self._has_free_text

        # What the text so far ends in. A call can begin anywhere but in prose.
        self._position: Literal["start", "paragraph", "tag", "call", "prose"] = "start"
        if options.answer_is_pattern and not options.must_call:
            self._position = "prose"
        self._gap = ""  # blanks, separators and the tag, which are dropped if a call follows
        self._candidate: _Candidate | None = None
        self._arguments: BracketScanner | None = None  # of the call that is streaming
        self._tail: str | None = None  # what has followed those arguments, until the call ends
        self._num_calls = 0

    @property
    def in_text(self) -> bool:
        """Whether the next token would be a part of the answer."""
        return self._arguments is None and self._tail is None

    def add(self, token_id: int, delta: Delta) -> None:
        """Writes to `delta` what this token makes safe to show."""
        if token_id != self._python_tag_id:
            self._add_text(self._detokenizer.add(token_id), delta)
            return
        self._end_message(delta)
        if self._position == "tag":
            self._write("", delta)
        self._position = "tag"
        if not self._skip_special_tokens:
            self._gap += _PYTHON_TAG

    def finish(self, delta: Delta, stopped: bool) -> None:
        """Writes what was held back."""
        self._end_message(delta)
        if self._position != "call":
            self._write("", delta)

    def _end_message(self, delta: Delta) -> None:
        """Ends whatever is open, since neither a character nor a call spans the tag."""
        self._add_text(self._detokenizer.rest(), delta)
        self._detokenizer = self._new_detokenizer()
        self._arguments = None
        self._end_tail(delta)
        if self._candidate:
            self._write("".join(self._candidate.characters), delta)
            self._candidate = None

    def _add_text(self, text: str, delta: Delta) -> None:
        for character in text:
            if self._candidate:
                self._add_to_candidate(self._candidate, character, delta)
            elif self._arguments:
                self._add_to_arguments(self._arguments, character, delta)
            elif self._tail is not None:
                self._add_to_tail(self._tail + character, delta)
            else:
                self._add_to_prose(character, delta)

    def _add_to_prose(self, character: str, delta: Delta) -> None:
        is_separator = self._position == "call" and character in _SEPARATORS
        if character in _BLANKS or is_separator:
            self._add_to_gap(character, delta)
        elif candidate_class := self._candidate_class(character):
            self._candidate = candidate_class(self._tool_names, self._position == "tag")
            self._add_to_candidate(self._candidate, character, delta)
        else:
            self._write(character, delta)

    def _add_to_gap(self, character: str, delta: Delta) -> None:
        self._gap += character
        if self._position in ("prose", "paragraph") and self._has_free_text:
            self._position = "paragraph" if self._gap.endswith("\n\n") else "prose"
        if len(self._gap) > _MAX_HELD_BLANKS:
            delta.text += self._gap[0]
            self._gap = self._gap[1:]

    def _candidate_class(self, character: str) -> type[_Candidate] | None:
        """Returns the form of the call that this character may begin here, if it may begin one."""
        if self._position == "prose":
            return _FunctionCandidate if character == "<" and self._has_free_text else None
        if character == "<":
            return _FunctionCandidate
        if character == "{":
            return _JsonCandidate
        needs_no_list = self._position in ("tag", "call")
        return _PythonCandidate if character == "[" or needs_no_list else None

    def _add_to_candidate(self, candidate: _Candidate, character: str, delta: Delta) -> None:
        verdict = candidate.add(character)
        if verdict is None:
            return
        self._candidate = None
        text = "".join(candidate.characters)
        # In free text, the grammar knows a head only by its plain spelling.
        is_unchecked_head = self._has_grammar and self._has_free_text and "\\" in text
        if verdict.head_of and not is_unchecked_head:
            self._begin_call(verdict.head_of, "", delta)
            self._arguments = BracketScanner()
            self._add_to_arguments(self._arguments, character, delta)
        elif verdict.calls and not self._has_grammar:
            for call in verdict.calls:
                self._begin_call(call.name, call.arguments, delta)
        elif len(text) > 1:
            self._write(text[:-1], delta)
            self._add_to_prose(character, delta)  # it may itself begin a call
        else:
            self._write(text, delta)

    def _begin_call(self, name: str, arguments: str, delta: Delta) -> None:
        delta.add_tool_call(ToolCallDelta(self._num_calls, name, arguments))
        self._num_calls += 1
        self._position = "call"
        self._gap = ""

    def _add_to_arguments(self, scanner: BracketScanner, character: str, delta: Delta) -> None:
        delta.add_tool_call(ToolCallDelta(self._num_calls - 1, arguments=character))
        scanner.add(character)
        if scanner.depth == 0:
            self._arguments = None
            self._tail = ""

    def _add_to_tail(self, tail: str, delta: Delta) -> None:
        """Takes the tail with its newest character. A call that lacks its tail still counts."""
        squeezed = "".join(tail.split())
        self._tail = tail if squeezed else ""
        if squeezed in _TAILS:
            self._tail = None
        elif not any(known.startswith(squeezed) for known in _TAILS):
            self._end_tail(delta)

    def _end_tail(self, delta: Delta) -> None:
        """Reads what was taken for the start of a tail as the text after the call."""
        text = self._tail or ""
        self._tail = None
        self._add_text(text.removeprefix(")"), delta)  # which closes a call in a list

    def _write(self, text: str, delta: Delta) -> None:
        """Writes text that is no call, after the gap that led up to it."""
        delta.text += self._gap + text
        self._gap = ""
        self._position = "prose"

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._vocabulary.lead_in, self._skip_special_tokens)


FORMAT = Llama3Format
