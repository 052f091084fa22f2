"""Reads the text of a custom tool's call, which the model writes as a function's one argument."""

import json
import re

INPUT_KEY = "input"

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
_CLOSING = re.compile(r'("\s*(\}\s*)?)?')
_MAX_OPENING_LENGTH = 256
# The longest start of a JSON string's inside that splits no escape and no surrogate pair.
_WHOLE_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]
        | \\["\\/bfnrt]
        | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
        | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}
    )*+""",
    re.VERBOSE,
)


class CustomInputDecoder:
    """Decodes `{"input": "TEXT"}` as it streams. From where it is malformed, it stays as it is."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_in_string = False

    def add(self, arguments: str) -> str:
        """Takes more of the call's arguments, and returns the text that they complete."""
        self._unread += arguments
        if not self._is_in_string:
            opening = _OPENING.match(self._unread, endpos=_MAX_OPENING_LENGTH)
            if opening is None:
                return ""
            self._is_in_string = True
            self._unread = self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text

    def finish(self) -> str:
        """Returns what the model wrote beyond the text and the end of its object."""
        if self._is_in_string and _CLOSING.fullmatch(self._unread):
            return ""
        return self._unread
