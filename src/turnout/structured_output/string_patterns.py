"""Regular expressions for the strings that llguidance's JSON grammars do not cover.

Those are the keys of an object, and the unquoted strings of an XML call.
"""

import re
from itertools import accumulate

_DAYS = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|[12]\d)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_DURATION_DATE = r"\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX_WORD = "[A-Za-z0-9_!#$%&'*+/=?^`{|}~-]+"
_URI_CHARACTER = rf"([A-Za-z0-9_.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH_CHARACTER = f"({_URI_CHARACTER}|[:@/])"
_GROUP = f"{_HEX}{{1,4}}"
_FLAGS = re.compile(r"\(\?[a-zA-Z]+\)")
_PATTERN_PART = re.compile(
    r"\\.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]|\(\?:|\(\?P?<\w+>|.", re.DOTALL
)
_ANYTHING = "(?s:.*)"


def _ipv6_pattern() -> str:
    """Returns the pattern of eight groups of digits, or of at most seven around a double colon."""

    def groups(at_most: int) -> str:
        return f"({_GROUP}(:{_GROUP}){{0,{at_most - 1}}})?" if at_most else ""

    shortened = [f"{groups(num_before)}::{groups(7 - num_before)}" for num_before in range(8)]
    return "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *shortened])


_IPV6 = _ipv6_pattern()
_AUTHORITY = rf"(({_URI_CHARACTER}|:)*@)?({_URI_CHARACTER}*|\[({_IPV6})\])(:\d*)?"
_URI_PATH = f"//{_AUTHORITY}(/{_PATH_CHARACTER}*)?|/?(({_URI_CHARACTER}|[:@]){_PATH_CHARACTER}*)?"
_URI_SUFFIX = rf"({_PATH_CHARACTER}|\?)*"

# The formats that are enforced.
FORMAT_PATTERNS = {
    "date-time": rf"^\d{{4}}-({_DAYS})[tT]{_TIME}$",
    "date": rf"^\d{{4}}-({_DAYS})$",
    "time": rf"^{_TIME}$",
    "duration": rf"^P(({_DURATION_DATE})({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)$",
    "email": rf"^{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@{_HOSTNAME}$",
    "hostname": rf"^{_HOSTNAME}$",
    "ipv4": rf"^{_OCTET}(\.{_OCTET}){{3}}$",
    "ipv6": rf"^({_IPV6})$",
    "uri": rf"^[A-Za-z][A-Za-z0-9+.-]*:({_URI_PATH})(\?{_URI_SUFFIX})?(#{_URI_SUFFIX})?$",
    "uuid": rf"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
}


def literal_pattern(text: str) -> str:
    """Returns the pattern that matches exactly this text."""
    return "".join(letter if letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)


def whole_match_pattern(pattern: str) -> str:
    """Returns a pattern that matches the whole of each text in which this one finds a match.

    A schema's pattern is searched for, and a grammar's must match from end to end.
    """
    flags = _FLAGS.match(pattern)
    start = flags.end() if flags else 0
    parts = _PATTERN_PART.findall(pattern, start)
    return pattern[:start] + _pad(parts, at_start=True, at_end=True)


def _pad(parts: list[str], at_start: bool, at_end: bool) -> str:
    """Returns the pattern without its anchors, and with any text allowed at the unanchored ends."""
    branches = []
    for branch in _split_branches(parts):
        pads_start = at_start and branch[:1] not in (["^"], [r"\A"])
        pads_end = at_end and branch[-1:] not in (["$"], [r"\z"])
        if branch[:1] in (["^"], [r"\A"]):
            branch = branch[1:]
        if branch[-1:] in (["$"], [r"\z"]):
            branch = branch[:-1]
        if _is_one_group(branch):
            branches.append(f"(?:{_pad(branch[1:-1], pads_start, pads_end)})")
        else:
            branches.append(_ANYTHING * pads_start + "".join(branch) + _ANYTHING * pads_end)
    return "|".join(branches)


def _split_branches(parts: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for part, depth in zip(parts, _depths(parts), strict=True):
        if part == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def _is_one_group(parts: list[str]) -> bool:
    """Returns whether the parts are a single group, which sets no flags."""
    if len(parts) < 2 or parts[1] == "?":
        return False
    *inner_depths, last_depth = _depths(parts)
    return all(inner_depths) and last_depth == 0


def _depths(parts: list[str]) -> list[int]:
    """Returns how many groups are open after each part."""
    return list(accumulate(part.startswith("(") - (part == ")") for part in parts))
