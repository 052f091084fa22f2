"""Parses a Llama 3 reply into text and tool calls, as it arrives."""

from typing import Literal

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.detokenizer import Detokenizer
from turnout.outputs.literals import BracketScanner
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.llama3.candidates import (
    Candidate,
    FunctionCandidate,
    JsonCandidate,
    PythonCandidate,
)
from turnout.outputs.parsers.llama3.syntax import BLANKS, FUNCTION_END, PYTHON_TAG, SEPARATORS
from turnout.outputs.vocabulary import Vocabulary

# What may follow the arguments of a call with a head. Blanks between its characters do not count.
_TAILS = ("}", ',"type":"function"}', FUNCTION_END, ")]")
# This is more than a model puts before a call. A longer run must not stall a stream.
_MAX_HELD_BLANKS = 16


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
        self._has_grammar = (
            not self._has_free_text
            or not options.parallel_calls
            or options.shows_other_tools
            or any(tool.strict for tool in options.tools)
        )

        # What the text so far ends in. A call can begin anywhere but in prose.
        self._position: Literal["start", "paragraph", "tag", "call", "prose"] = "start"
        if options.answer_is_pattern and not options.must_call:
            self._position = "prose"
        self._in_code = False  # the text has an odd number of backticks, so a call is only quoted
        self._gap = ""  # blanks, separators and the tag, which are dropped if a call follows
        self._candidate: Candidate | None = None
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
        self._in_code = False
        if not self._skip_special_tokens:
            self._gap += PYTHON_TAG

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
        is_separator = self._position == "call" and character in SEPARATORS
        if character in BLANKS or is_separator:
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

    def _candidate_class(self, character: str) -> type[Candidate] | None:
        """Returns the form of the call that this character may begin here, if it may begin one."""
        if self._in_code and not self._has_grammar:
            return None
        if self._position == "prose":
            return FunctionCandidate if character == "<" and self._has_free_text else None
        if character == "<":
            return FunctionCandidate
        if character == "{":
            return JsonCandidate
        needs_no_list = self._position in ("tag", "call")
        return PythonCandidate if character == "[" or needs_no_list else None

    def _add_to_candidate(self, candidate: Candidate, character: str, delta: Delta) -> None:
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
        has_long_gap = len(self._tail) - len(squeezed) > _MAX_HELD_BLANKS
        if squeezed in _TAILS:
            self._tail = None
        elif has_long_gap or not any(known.startswith(squeezed) for known in _TAILS):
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
        if text.count("`") % 2:
            self._in_code = not self._in_code

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self._vocabulary, self._vocabulary.lead_in, self._skip_special_tokens)
