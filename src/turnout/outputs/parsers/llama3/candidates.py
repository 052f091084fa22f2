"""Decides, a character at a time, whether a text is a tool call in one of Llama 3's forms."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from turnout.outputs.literals import BracketScanner, escape_surrogates, load_json, read_python_calls
from turnout.outputs.parsers.llama3.syntax import ARGUMENTS_KEYS, BLANKS, FUNCTION_END, NAME_KEYS
from turnout.outputs.request_output import ToolCall


@dataclass(frozen=True)
class Verdict:
    """What a candidate has turned out to be. With neither field set, it is text."""

    head_of: str | None = None  # the tool whose arguments the last character has opened
    calls: Sequence[ToolCall] = ()  # whole ones


TEXT = Verdict()


class Candidate(ABC):
    """Text that is held back because it may be a call."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        self.characters: list[str] = []
        self.has_tag = has_tag
        self._tool_names = tool_names
        self._scanner = BracketScanner()

    def add(self, character: str) -> Verdict | None:
        """Reads the next character. Returns None while the text can still become a call."""
        self.characters.append(character)
        self._scanner.add(character)
        return self._judge(character)

    @abstractmethod
    def _judge(self, character: str) -> Verdict | None:
        """Returns the verdict after the character that was just added, if there is one yet."""


class JsonCandidate(Candidate):
    """An object, which is text from the first member that no call has."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        super().__init__(tool_names, has_tag)
        self._members: dict[str, str] = {}  # each value as it was written
        self._key: str | None = None  # of the open member: "type", "name" or "arguments"
        self._start = 1  # of the open key or value

    def _judge(self, character: str) -> Verdict | None:
        depth = self._scanner.depth
        is_before_key = self._key is None and self._start == len(self.characters) - 1
        if is_before_key and character in BLANKS:
            self._start += 1
        elif is_before_key and character != '"':
            return TEXT
        if self._scanner.in_string:
            return None
        if depth == 0:
            return self._whole_call() if character == "}" and self._end_value() else TEXT
        if depth == 1 and character == ":":
            return None if self._end_key() else TEXT
        if depth == 1 and character == ",":
            return None if self._end_value() else TEXT
        if depth > 1 and self._key != "arguments":
            return TEXT
        if depth == 2 and character == "{" and "name" in self._members:
            return TEXT if self._take_text() else Verdict(head_of=self._name())
        return None

    def _take_text(self) -> str:
        """Returns the key or value that the last character has ended."""
        text = "".join(self.characters[self._start : -1])
        self._start = len(self.characters)
        return text.strip(BLANKS)

    def _end_key(self) -> bool:
        """Opens a member, and returns whether a call can have it."""
        key = load_json(self._take_text())
        if self._key is not None or key not in ("type", *NAME_KEYS, *ARGUMENTS_KEYS):
            return False
        self._key = "type"
        if key != "type":
            self._key = "name" if key in NAME_KEYS else "arguments"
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

    def _whole_call(self) -> Verdict:
        """Returns the call that the closed object is. A name alone could well be an answer."""
        name = self._name()
        if name is None or (len(self._members) == 1 and not self.has_tag):
            return TEXT
        arguments = self._members.get("arguments", "null")
        value = load_json(arguments)
        if arguments == "null":
            arguments = "{}"
        elif isinstance(value, str) and isinstance(load_json(value), dict):
            arguments = escape_surrogates(value)
        elif not isinstance(value, dict):
            return TEXT
        return Verdict(calls=[ToolCall(name, arguments)])


class _NamedCandidate(Candidate):
    """Text that must begin with one of some openings, each of which names a tool."""

    def __init__(self, tool_names: Collection[str], has_tag: bool, *patterns: str) -> None:
        """Takes the openings as patterns, with {} for the name."""
        super().__init__(tool_names, has_tag)
        self._openings = {pattern.format(name): name for pattern in patterns for name in tool_names}
        self._name: str | None = None
        self._body_start = 0  # after the opening and the blanks that follow it

    def _judge(self, character: str) -> Verdict | None:
        if self._name is None:
            text = "".join(self.characters)
            self._name = self._openings.get(text)
            self._body_start = len(text)
            return None if any(opening.startswith(text) for opening in self._openings) else TEXT
        is_first = self._body_start == len(self.characters) - 1
        if is_first and character in BLANKS:
            self._body_start += 1
            return None
        if is_first and character == "{":
            return Verdict(head_of=self._name)
        return self._judge_body(self._name)

    @abstractmethod
    def _judge_body(self, name: str) -> Verdict | None:
        """Returns the verdict on a text in which no JSON object follows the opening."""


class FunctionCandidate(_NamedCandidate):
    """`<function=NAME>`, which has no body if the tool takes no arguments."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        super().__init__(tool_names, has_tag, "<function={}>")

    def _judge_body(self, name: str) -> Verdict | None:
        body = "".join(self.characters[self._body_start :])
        if body == FUNCTION_END:
            return Verdict(calls=[ToolCall(name, "{}")])
        return None if FUNCTION_END.startswith(body) else TEXT


class PythonCandidate(_NamedCandidate):
    """A Python list of calls, or one such call. Meta's built-in tools have `NAME.call(...)`."""

    def __init__(self, tool_names: Collection[str], has_tag: bool) -> None:
        super().__init__(tool_names, has_tag, "[{}(", "{}(", "{}.call(")

    def _judge_body(self, name: str) -> Verdict | None:
        if self._scanner.depth > 0:
            return None
        text = "".join(self.characters)
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        return Verdict(calls=read_python_calls(text, self._tool_names))
