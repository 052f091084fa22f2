"""One tool call written as `{"name": NAME, "arguments": {...}}`, read as it arrives."""

import json
import re
from collections.abc import Collection

from turnout.outputs.delta import Delta, ToolCallDelta

_STRING = r'"(?:[^"\\]|\\.)*+"'
_NAME_FIRST = re.compile(rf"\s*\{{\s*({_STRING})\s*:\s*({_STRING})\s*,\s*({_STRING})\s*:\s*")
_NAME_LAST = re.compile(
    rf'\s*\{{\s*"arguments"\s*:\s*(\{{.*\}})\s*,\s*"name"\s*:\s*{_STRING}\s*\}}\s*', re.DOTALL
)


class JsonCall:
    """Arguments stream if the name comes first. A call of any other form is read whole, when it ends."""

    def __init__(self, index: int, names: Collection[str]) -> None:
        self._index, self._names = index, names
        self.named = False  # it has gone out as a call, which cannot be taken back
        self._kept: list[str] = []  # characters that have not gone out
        self._streaming = self._quoted = self._escaped = self._new_line = False
        self._depth = self._objects = 0

    @property
    def in_string(self) -> bool:
        """No JSON string holds a line break, so a stray quote cannot swallow a tag on a line of its own."""
        return self._quoted and not self._new_line

    @property
    def is_whole(self) -> bool:
        """Whether the call's outer object has closed."""
        return self._objects > 0 and self._depth <= 0

    @property
    def is_empty(self) -> bool:
        return not self.named and not self._kept

    def add(self, text: str, delta: Delta) -> None:
        arguments = ""
        for character in text:
            objects = self._objects
            self._scan(character)
            if self._streaming:
                arguments += character
                self._streaming = self._depth > 1
            elif (objects, self._objects) == (1, 2) and self._begin(delta):
                arguments = character
            else:
                self._kept.append(character)
        if arguments:
            delta.tool_call = delta.tool_call or ToolCallDelta(self._index)
            delta.tool_call.arguments += arguments

    def finish(self, delta: Delta) -> str:
        """The text that is no part of a call: all of it, unless the call is `named`."""
        text = "".join(self._kept)
        if self.named:
            return text.strip().removeprefix("}").lstrip()
        call = _read_whole(text)
        if call is None or call[0] not in self._names:
            return text
        self.named, delta.tool_call = True, ToolCallDelta(self._index, *call)
        return ""

    def _scan(self, character: str) -> None:
        self._new_line = character == "\n"
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        elif character == "{":
            self._depth, self._objects = self._depth + 1, self._objects + 1
        elif character == "}":
            self._depth -= 1

    def _begin(self, delta: Delta) -> bool:
        """Give out the name, if the object that has just opened is the arguments of a known tool."""
        found = _NAME_FIRST.fullmatch("".join(self._kept))
        if found is None:
            return False
        first_key, name, second_key = map(_load, found.groups())
        if (
            (first_key, second_key) == ("name", "arguments")
            and isinstance(name, str)
            and name in self._names
        ):
            self.named, self._streaming, self._kept = True, True, []
            delta.tool_call = ToolCallDelta(self._index, name)
        return self.named


def _read_whole(text: str) -> tuple[str, str] | None:
    """The name and the arguments. They keep the model's spelling, which parsing and writing again would not."""
    call = _load(text)
    if not isinstance(call, dict) or not isinstance(name := call.pop("name", None), str):
        return None
    if call in ({}, {"arguments": None}):
        return name, "{}"
    if list(call) != ["arguments"]:
        return None
    if isinstance(arguments := call["arguments"], str):
        return name, arguments.encode(
            errors="backslashreplace"
        ).decode()  # an escape may be half a surrogate pair
    found = _NAME_LAST.fullmatch(text)
    return (name, found[1]) if found else None


def _load(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
