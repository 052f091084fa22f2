"""Reads the JSON and Python literals in which a model writes a tool call's arguments."""

import ast
import json
import re
import warnings
from collections.abc import Collection

from turnout.outputs.request_output import ToolCall

_PYTHON_CALL = re.compile(r"([^\s(]+)\((.*)\)", re.DOTALL)


class BracketScanner:
    """Follows the brackets and strings of JSON or Python text, one character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._quote = ""  # what will close the open string
        self._recent = ""  # the last three characters, which may be a triple quote
        self._after_backslash = False

    @property
    def in_string(self) -> bool:
        """Whether the text so far ends inside a string."""
        return bool(self._quote)

    def add(self, character: str) -> None:
        """Reads the next character."""
        self._recent = self._recent[-2:] + character
        if self._after_backslash:
            self._after_backslash = False
            self._recent = ""
        elif self._quote:
            self._after_backslash = character == "\\"
            if self._recent.endswith(self._quote):
                self._quote = ""
        elif self._recent in ('"""', "'''"):
            self._quote = self._recent
            self._recent = ""
        elif character in "\"'":
            self._quote = character
        elif character in "([{":
            self.depth += 1
        elif character in ")]}":
            self.depth -= 1


def load_json(text: str) -> object:
    """Returns the value that a text spells, or None if it is not JSON."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def escape_surrogates(text: str) -> str:
    """Returns JSON text that can be encoded. A decoded escape may be half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


def read_python_calls(text: str, tool_names: Collection[str]) -> list[ToolCall]:
    """Returns the calls that `f(a=1), g()` makes, or none unless all are calls of these tools.

    Only the values go to Python's parser, since names such as `get-time` and `from` are not Python.
    """
    calls = []
    for item in _split_items(text):
        match = _PYTHON_CALL.fullmatch(item)
        if match is None:
            return []
        name = match[1] if match[1] in tool_names else match[1].removesuffix(".call")
        arguments = _read_keyword_arguments(match[2])
        if name not in tool_names or arguments is None:
            return []
        calls.append(ToolCall(name, arguments))
    return calls


def _read_keyword_arguments(text: str) -> str | None:
    """Returns `a=1, b="x"` as a JSON object, or None unless each value is a literal with a key."""
    arguments = {}
    try:
        for item in _split_items(text):
            key, _, value = map(str.strip, item.partition("="))
            if key in arguments or not re.fullmatch(r"[\w$.-]+", key):
                return None
            arguments[key] = _read_literal(value)
        return escape_surrogates(json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return None


def _read_literal(text: str) -> object:
    """Returns the value of a literal, which models spell as JSON or as Python."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
            return ast.literal_eval(text)


def _split_items(text: str) -> list[str]:
    """Splits a text at the commas outside its brackets and strings. The last item may have one."""
    scanner = BracketScanner()
    items = []
    start = 0
    for position, character in enumerate(text):
        scanner.add(character)
        if character == "," and scanner.depth == 0 and not scanner.in_string:
            items.append(text[start:position].strip())
            start = position + 1
    last_item = text[start:].strip()
    return [*items, last_item] if last_item else items
