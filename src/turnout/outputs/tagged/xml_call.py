r"""Parses one tool call that is written in XML-like tags, as it arrives, into JSON arguments.

A call is `<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>`, with any number of
parameters. Nothing in a value is escaped, so a tag ends one only where what follows agrees.
"""

import json
import re
from collections.abc import Mapping

from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.tagged.parameter_types import ParameterType, ParameterTypes

FUNCTION_START = "<function="
FUNCTION_END = "</function>"
PARAMETER_START = "<parameter="
PARAMETER_END = "</parameter>"
KEY = r"[^<>\n]{1,128}"


def _start_of(*tags: str) -> str:
    """Returns the pattern for the first characters, or all, of any of these tags."""
    starts = [re.escape(tag[:end]) for tag in tags for end in range(1, len(tag) + 1)]
    return f"(?:{'|'.join(starts)})"


# The patterns that end a value match fewer characters than this, so no more are held back.
_MAX_HELD = 256
# A value whose type is still open after this many characters is sent whole, to keep work linear.
_MAX_UNDECIDED = 256
_MAX_BLANKS = 16
_BLANKS = rf"[ \t\r\n]{{0,{_MAX_BLANKS}}}"
_INDENT = rf"[ \t]{{0,{_MAX_BLANKS}}}"

_NEXT_TAG = re.compile(rf"<parameter=(?P<key>{KEY})>|</function>")
_NEXT = rf"(?={_BLANKS}(?:<parameter=|</function>))"
# A value that begins on a line of its own ends at the format's closing tag, at one that lacks its
# newline, or where the next parameter comes with no closing tag before it.
_VALUE_END = re.compile(
    rf"\n</parameter>{_NEXT}"
    rf"|\n?</parameter>(?={_BLANKS}\n{_INDENT}<parameter=)"
    rf"|\n(?=<parameter=(?P<key>{KEY})>\n)"
)
_INLINE_VALUE_END = re.compile(rf"\n?</parameter>{_NEXT}|\n(?=<parameter=(?P<key>{KEY})>)")
# After these, <tool_call> and </tool_call> end the call.
_BEFORE_CALL_TAG = re.compile(rf"\n(?:</parameter>|{_INDENT}</function>){_BLANKS}\Z")
_LAST_TAGS = re.compile(
    rf"\n?(?:</parameter>{_BLANKS})?(?:</function>{_BLANKS})?(?:</tool_call>{_BLANKS})?\Z"
)
# The tags after a value, in a reply that breaks off inside one of them.
_CUT_TAGS = re.compile(
    rf"\n{_start_of(PARAMETER_END)}\Z"
    rf"|\n</parameter>{_BLANKS}{_start_of(PARAMETER_START, FUNCTION_END)}\Z"
)
# This matches the start of whatever the patterns above match.
_UNDECIDED = re.compile(
    r"(?=[\n<])(?:[ \t\r\n]|</parameter>|</function>|</tool_call>)*+"
    r"(?:<parameter=[^<>\n]*>?|</?[a-z_]*)?\Z"
)
# No line of an enforced string may begin with this, or the value could end there.
AMBIGUOUS_LINE = r"</parameter>|[ \t]*<parameter=|[ \t]*</function>[ \t\r\n]*</?tool_call>"


class XmlCall:
    """The parser of one call. However the call ends, its arguments are a whole JSON object."""

    def __init__(self, index: int, schemas: Mapping[str, str]) -> None:
        """Prepares for a call. `schemas` has each tool's parameters, as JSON, by its name."""
        self.is_announced = False
        self.is_whole = False
        self._index = index
        self._schemas = schemas
        self._types = ParameterTypes({})
        self._pending = ""  # the text that has come and is not yet decided
        self._stray: list[str] = []  # the text between the tags, which should be blank
        self._keys: set[str] = set()
        self._value: _ValueWriter | None = None  # the open one

    @property
    def in_string(self) -> bool:
        """Whether the text so far ends inside a value, and not in the tags after it."""
        return self._value is not None and not _BEFORE_CALL_TAG.search(self._pending)

    @property
    def is_empty(self) -> bool:
        """Whether the call has no name yet, nor the start of one."""
        return not self.is_announced and self._pending in ("", FUNCTION_START)

    def add(self, text: str, delta: Delta) -> str:
        """Reads more of the call, and writes to `delta` what can be streamed.

        Returns the text after the call's end, or all of the text if it is no call of a known tool.
        """
        self._pending += text
        if not self.is_announced:
            may_be_call = self._read_name(delta)
            if not may_be_call:
                return self._take(len(self._pending))
        can_go_on = self.is_announced
        while can_go_on and not self.is_whole:
            can_go_on = self._read_value(delta) if self._value else self._read_tag(delta)
        if self.is_whole and self._pending.strip():
            return self._take(len(self._pending))
        return ""

    def finish(self, delta: Delta) -> str:
        """Ends the call, and returns the text that is no part of it: all, if it is no call."""
        if not self.is_announced:
            return self._pending
        if self._value:
            last_tags = _CUT_TAGS.search(self._pending) or _LAST_TAGS.search(self._pending)
            assert last_tags  # it also matches no text
            self._end_value(last_tags, delta)
            self.is_whole = FUNCTION_END in last_tags[0]
            self._write("}", delta)
        elif not self.is_whole:
            if not self._ends_inside_tag():
                self._stray.append(self._pending)
            self._write("}", delta)
        return "".join(self._stray).strip()

    def _ends_inside_tag(self) -> bool:
        """Returns whether the pending text is only the start of a tag that could come next."""
        openings = [f"{PARAMETER_START}{name}>" for name in self._types.names]
        tags = [FUNCTION_END, PARAMETER_START, *openings]
        return any(tag.startswith(self._pending.lstrip()) for tag in tags)

    def _read_name(self, delta: Delta) -> bool:
        """Announces the call if its name is complete. Returns False if it can be no call."""
        text = self._pending.lstrip()
        if len(self._pending) - len(text) > _MAX_BLANKS:
            return False
        openings = {name: f"{FUNCTION_START}{name}>" for name in self._schemas}
        for name, opening in openings.items():
            if text.startswith(opening):
                self.is_announced = True
                self._pending = text.removeprefix(opening)
                self._types = ParameterTypes(json.loads(self._schemas[name]))
                delta.add_tool_call(ToolCallDelta(self._index, name, "{"))
                return True
        return any(opening.startswith(text) for opening in openings.values())

    def _read_tag(self, delta: Delta) -> bool:
        """Reads the tag that opens a parameter or ends the call. Returns False if none has come."""
        tag = _NEXT_TAG.search(self._pending)
        if tag is None:
            self._stray.append(self._take(self._num_decided()))
            return False
        self._stray.append(self._take(tag.start()))
        self._take(len(tag[0]))
        key = tag["key"]
        if key is None:
            self.is_whole = True
            self._write("}", delta)
        else:
            separator = ", " if self._keys else ""
            self._write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ", delta)
            self._keys.add(key)
            self._value = _ValueWriter(self._types.of(key))
        return True

    def _read_value(self, delta: Delta) -> bool:
        """Reads more of the open value. Returns False if it has not ended."""
        value = self._value
        assert value
        if not self._pending:
            return False
        if value.is_inline is None:
            value.is_inline = not self._pending.startswith("\n")
        pattern = _INLINE_VALUE_END if value.is_inline else _VALUE_END
        for end in pattern.finditer(self._pending):
            key = end["key"]
            if key is None or (key in self._types.names and key not in self._keys):
                self._end_value(end, delta)
                return True
        self._write(value.add(self._take(self._num_decided())), delta)
        return False

    def _end_value(self, end: re.Match[str], delta: Delta) -> None:
        assert self._value
        self._write(self._value.add(self._take(end.start())), delta)
        self._write(self._value.finish(), delta)
        self._take(len(end[0]))
        self._value = None

    def _num_decided(self) -> int:
        """Returns how many of the pending characters can be no part of a tag that matters."""
        undecided = _UNDECIDED.search(self._pending, max(0, len(self._pending) - _MAX_HELD))
        return undecided.start() if undecided else len(self._pending)

    def _take(self, length: int) -> str:
        """Removes the start of the pending text, and returns it."""
        taken = self._pending[:length]
        self._pending = self._pending[length:]
        return taken

    def _write(self, arguments: str, delta: Delta) -> None:
        if arguments:
            delta.add_tool_call(ToolCallDelta(self._index, arguments=arguments))


class _ValueWriter:
    """Turns one value into JSON. A string streams as soon as it can be nothing else."""

    def __init__(self, parameter_type: ParameterType) -> None:
        self.is_inline: bool | None = None  # it begins on its tag's line; None until that is known
        self._type = parameter_type
        self._has_begun = False
        self._is_streaming = False
        self._unsent: list[str] = []
        self._num_unsent = 0  # characters

    def add(self, text: str) -> str:
        """Reads more of the value, and returns the JSON that can be streamed."""
        if text and not self._has_begun:
            self._has_begun = True
            text = text.removeprefix("\n")
        if self._is_streaming:
            return _escape(text)
        is_near_start = self._num_unsent <= _MAX_UNDECIDED
        self._unsent.append(text)
        self._num_unsent += len(text)
        if not text or not is_near_start:
            return ""
        start = "".join(self._unsent)
        self._is_streaming = self._type.is_surely_string(start)
        return '"' + _escape(start) if self._is_streaming else ""

    def finish(self) -> str:
        """Returns the rest of the JSON."""
        return '"' if self._is_streaming else self._type.to_json("".join(self._unsent))


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
