"""Parses one tool call that is written as `{"name": NAME, "arguments": {...}}`, as it arrives."""

import re
from collections.abc import Collection

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.literals import escape_surrogates, load_json

_STRING = r'"(?:[^"\\]|\\.)*+"'
_NAME_FIRST = re.compile(rf"\s*\{{\s*({_STRING})\s*:\s*({_STRING})\s*,\s*({_STRING})\s*:\s*")
_NAME_LAST = re.compile(
    rf'\s*\{{\s*"arguments"\s*:\s*(\{{.*\}})\s*,\s*"name"\s*:\s*{_STRING}\s*\}}\s*', re.DOTALL
)


class JsonCall:
    """The parser of one call.

    Arguments stream if the name comes first. A call of any other form is parsed when it ends.
    """

    def __init__(self, index: int, tool_names: Collection[str]) -> None:
        self.is_announced = False  # its name has gone out in a delta, which cannot be taken back
        self._index = index
        self._tool_names = tool_names
        self._unsent: list[str] = []  # characters
        self._is_streaming = False

        # What a scan of the JSON has seen so far.
        self._in_quotes = False
        self._after_backslash = False
        self._after_newline = False
        self._depth = 0
        self._num_objects = 0

    @property
    def in_string(self) -> bool:
        """Whether the text so far ends inside a string.

        No JSON string holds a line break, so a stray quote cannot swallow a tag on its own line.
        """
        return self._in_quotes and not self._after_newline

    @property
    def is_whole(self) -> bool:
        """Whether the call's outer object has closed."""
        return self._num_objects > 0 and self._depth <= 0

    @property
    def is_empty(self) -> bool:
        """Whether the call has no text yet."""
        return not self.is_announced and not self._unsent

    def add(self, text: str, delta: Delta) -> str:
        """Reads more of the call, and writes to `delta` what can be streamed. It reads all."""
        arguments = ""
        for character in text:
            num_objects_before = self._num_objects
            self._scan(character)
            if num_objects_before == 1 and self._num_objects == 2:
                self._start_streaming(delta)
            if self._is_streaming:
                arguments += character
                self._is_streaming = self._depth > 1
            else:
                self._unsent.append(character)
        if arguments:
            delta.add_tool_call(ToolCallDelta(self._index, arguments=arguments))
        return ""

    def finish(self, delta: Delta) -> str:
        """Ends the call, and returns the text that is no part of it: all, if it is no call."""
        text = "".join(self._unsent)
        if self.is_announced:
            return text.strip().removeprefix("}").lstrip()
        call = _parse_whole_call(self._index, text)
        if call is None or call.name not in self._tool_names:
            return text
        self.is_announced = True
        delta.add_tool_call(call)
        return ""

    def _scan(self, character: str) -> None:
        self._after_newline = character == "\n"
        if self._after_backslash:
            self._after_backslash = False
        elif character == '"':
            self._in_quotes = not self._in_quotes
        elif self._in_quotes:
            self._after_backslash = character == "\\"
        elif character == "{":
            self._depth += 1
            self._num_objects += 1
        elif character == "}":
            self._depth -= 1

    def _start_streaming(self, delta: Delta) -> None:
        """Announces the call, if the object that has just opened is a known tool's arguments."""
        match = _NAME_FIRST.fullmatch("".join(self._unsent))
        if match is None:
            return
        first_key, name, second_key = map(load_json, match.groups())
        if (first_key, second_key) != ("name", "arguments"):
            return
        if isinstance(name, str) and name in self._tool_names:
            self.is_announced = True
            self._is_streaming = True
            self._unsent = []
            delta.add_tool_call(ToolCallDelta(self._index, name))


def _parse_whole_call(index: int, text: str) -> ToolCallDelta | None:
    """Returns the call that a text is, if it is one.

    The arguments keep the model's spelling, which parsing and writing them again would not.
    """
    fields = load_json(text)
    if not isinstance(fields, dict):
        return None
    name = fields.pop("name", None)
    if not isinstance(name, str):
        return None
    if fields in ({}, {"arguments": None}):
        return ToolCallDelta(index, name, "{}")
    if list(fields) != ["arguments"]:
        return None
    arguments = fields["arguments"]
    if isinstance(arguments, str):
        return ToolCallDelta(index, name, escape_surrogates(arguments))
    match = _NAME_LAST.fullmatch(text)
    return ToolCallDelta(index, name, match[1]) if match else None
