r"""Lets a model write the characters of a JSON string as escapes, wherever the string stands.

llguidance never takes `\/`. It takes `\u00fc` only in a free string, and not in a key, an enum or a
pattern. There it may still allow `\u00`, which it then forces on into a control character. So the
matcher is given each character in the one spelling that it always takes, the canonical one, and the
tokens that spell an allowed character differently are added to its masks.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from turnout.structured_output import bitmask
from turnout.structured_output.bitmask import Bitmask, TokenIds

Accepts = Callable[[bytes], bool]  # whether the matcher would take this canonical text next

_HEX = rb"[0-9a-fA-F]"
_HIGH_SURROGATE = rb"\\u[dD][89abAB]%b{2}" % _HEX
_LOW_SURROGATE = rb"\\u[dD][c-fC-F]%b{2}" % _HEX
_NO_SURROGATE = rb"\\u(?![dD][89a-fA-F])%b{4}" % _HEX
_ESCAPE = rb'\\["\\/bfnrt]|%b|%b%b' % (_NO_SURROGATE, _HIGH_SURROGATE, _LOW_SURROGATE)
_ESCAPE_START = rb"\\(?:u%b{0,3})?" % _HEX
_UNFINISHED = rb"(?:%b(?:%b)?|%b)\Z" % (_HIGH_SURROGATE, _ESCAPE_START, _ESCAPE_START)
_IN_STRING = re.compile(
    rb'(?P<quote>")|(?P<escape>%b|\x7f)|(?P<unfinished>%b)|\\' % (_ESCAPE, _UNFINISHED)
)
_MAY_BE_NONCANONICAL = re.compile(rb"\\[u/]|\\\Z|\x7f")
_AFTER_BACKSLASH = re.compile(rb"u(?:%b{4}|%b*\Z)" % (_HEX, _HEX))
_LEADING_HEX = re.compile(rb"%b+" % _HEX)
# The first bytes, in the canonical spelling, of the characters that JSON encoders escape. If a
# letter could open an escape too, a model that is forced into a key would spell it out as \u006e
# and so on.
_ESCAPED_STARTS = b"\\/<>&'=+`" + bytes(range(0xC2, 0xF5))
_BROKEN_ESCAPE = b"\x00"  # free text takes it, and no JSON string does, whatever follows
_ONLY_IN_FREE_STRINGS = rb"\u0041"
_NUM_DIGITS = 4
_ESCAPE_LENGTH = 6  # \u and the digits


class JsonScan(NamedTuple):
    """The result of scanning some JSON text."""

    canonical: bytes  # without the unfinished escape
    in_string: bool  # at its end
    unfinished: bytes = b""  # the start of an escape, in which the text ends


def scan_json(text: bytes, in_string: bool) -> JsonScan:
    """Scans JSON text that begins inside or outside a string, and respells its escapes."""
    if b"\\" not in text and b"\x7f" not in text:
        return JsonScan(text, in_string != text.count(b'"') % 2)
    chunks = []
    position = 0
    while True:
        if not in_string:
            opening = text.find(b'"', position)
            if opening < 0:
                break
            chunks.append(text[position : opening + 1])
            position = opening + 1
            in_string = True
        match = _IN_STRING.search(text, position)
        if match is None:
            break
        chunks.append(text[position : match.start()])
        position = match.end()
        if match["unfinished"]:
            return JsonScan(b"".join(chunks), in_string=True, unfinished=match[0])
        if match["quote"]:
            chunks.append(b'"')
            in_string = False
        elif match["escape"]:
            chunks.append(_canonical(json.loads(b'"%b"' % match[0])))
        else:
            chunks.append(_BROKEN_ESCAPE)
    return JsonScan(b"".join(chunks) + text[position:], in_string)


class EscapeTokens:
    """Knows the tokens of a vocabulary that can take part in an escape, and adds them to masks."""

    def __init__(self, token_bytes: list[bytes], id_of: Callable[[bytes], int]) -> None:
        """Sorts the tokens. `id_of` returns the token for a text, which may be an auxiliary one."""
        self._token_bytes = token_bytes
        noncanonical = [
            token_id
            for token_id, text in enumerate(token_bytes)
            if _MAY_BE_NONCANONICAL.search(text)
        ]
        self._outside_string = _Respellings(noncanonical, token_bytes, id_of, in_string=False)
        self._inside_string = _Respellings(noncanonical, token_bytes, id_of, in_string=True)

        # The tokens that could go on with an escape: after its backslash, or by the number of hex
        # digits that it lacks.
        after_backslash = set(noncanonical)
        by_missing_digits = [set(noncanonical) for _ in range(_NUM_DIGITS + 1)]
        slashes = []
        for token_id, text in enumerate(token_bytes):
            digits = _LEADING_HEX.match(text)
            if digits:
                is_all_digits = digits.end() == len(text)
                max_missing = _NUM_DIGITS if is_all_digits else min(digits.end(), _NUM_DIGITS)
                for num_missing in range(1, max_missing + 1):
                    by_missing_digits[num_missing].add(token_id)
            elif text.startswith(b"/") and token_id not in after_backslash:
                slashes.append(token_id)
            elif _AFTER_BACKSLASH.match(text):
                after_backslash.add(token_id)
        self._noncanonical = _to_array(noncanonical)
        self._after_backslash = _to_array(sorted(after_backslash))
        self._by_missing_digits = [_to_array(sorted(ids)) for ids in by_missing_digits]
        self._slashes = _to_array(slashes)

    def allow_between_characters(self, mask: Bitmask, in_string: bool) -> set[int]:
        """Adds tokens to a mask that was computed with no escape unfinished.

        Returns the tokens that the mask alone cannot decide, which are for `is_viable`.
        """
        table = self._inside_string if in_string else self._outside_string
        canonical_fits = bitmask.are_allowed(mask, table.canonical_ids)
        bitmask.allow_array(mask, table.whole_ids[canonical_fits])
        can_continue = bitmask.are_allowed(mask, table.continuation_ids).any(axis=1)
        bitmask.allow_array(mask, table.opening_ids[can_continue])
        prefix_fits = bitmask.are_allowed(mask, table.prefix_ids)
        is_undecided = prefix_fits & ~bitmask.are_allowed(mask, table.doubtful_ids)
        return set(table.doubtful_ids[is_undecided].tolist())

    def allow_inside_escape(
        self, mask: Bitmask, mask_at_backslash: Bitmask, unfinished: bytes, accepts: Accepts
    ) -> None:
        """Adds to a mask the tokens that go on with an unfinished escape."""
        if unfinished == b"\\":  # "\/" is allowed exactly where "/" is
            is_allowed = bitmask.are_allowed(mask_at_backslash, self._slashes)
            was_allowed = bitmask.are_allowed(mask, self._slashes)
            bitmask.allow_array(mask, self._slashes[is_allowed])
            bitmask.forbid(mask, self._slashes[was_allowed & ~is_allowed].tolist())

        num_missing = -len(unfinished) % _ESCAPE_LENGTH
        if accepts(_ONLY_IN_FREE_STRINGS):
            candidates = self._noncanonical  # llguidance has judged all others
        elif unfinished.endswith(b"\\"):
            candidates = self._after_backslash
        else:
            candidates = self._by_missing_digits[num_missing]

        @cache
        def scan_start(start: bytes) -> JsonScan | None:
            """Returns the scan of the escape and the start of a token, or None at a dead end."""
            if len(start) > 1 and scan_start(start[:-1]) is None:
                return None
            scan = scan_json(unfinished + start, in_string=True)
            return scan if is_viable(scan, accepts) else None

        viable_ids = []
        for token_id in candidates[~bitmask.are_allowed(mask, candidates)].tolist():
            text = self._token_bytes[token_id]
            head = scan_start(text[:num_missing])
            if head is None:
                continue
            rest = text[num_missing:]
            if head.unfinished or b"\\" in rest:
                fits = scan_start(text) is not None
            else:
                fits = accepts(head.canonical + rest)
            if fits:
                viable_ids.append(token_id)
        bitmask.allow_array(mask, _to_array(viable_ids))


class _Respellings:
    r"""The tokens that differ from their canonical spelling, when read inside or outside a string.

    They are of three kinds, each an array beside which stands another of the same length:
    - `whole_ids[i]` is allowed if its canonical text, `canonical_ids[i]`, is.
    - `opening_ids[i]` ends in `\` or `\u`. It is allowed if its text can go on with a character
      that encoders escape, that is, if any of `continuation_ids[i]` is.
    - The few `doubtful_ids[i]` end later in an escape. If `prefix_ids[i]` is allowed, they must be
      checked in full.
    """

    def __init__(
        self,
        candidates: list[int],
        token_bytes: list[bytes],
        id_of: Callable[[bytes], int],
        in_string: bool,
    ) -> None:
        canonical_ids: dict[int, int] = {}
        continuation_ids: dict[int, list[int]] = {}
        doubtful_ids = []
        prefix_ids = []
        for token_id in candidates:
            text, _, unfinished = scan_json(token_bytes[token_id], in_string)
            if text == token_bytes[token_id]:
                continue
            if not unfinished:
                canonical_ids[token_id] = id_of(text)
            elif unfinished in (b"\\", b"\\u"):
                continuation_ids[token_id] = [
                    id_of(text + bytes([start])) for start in _ESCAPED_STARTS
                ]
            else:
                for start in _first_bytes(unfinished):
                    doubtful_ids.append(token_id)
                    prefix_ids.append(id_of(text + start))
        self.whole_ids = _to_array(list(canonical_ids))
        self.canonical_ids = _to_array(list(canonical_ids.values()))
        self.opening_ids = _to_array(list(continuation_ids))
        rows = np.array(list(continuation_ids.values()), np.intp)
        self.continuation_ids = rows.reshape(-1, len(_ESCAPED_STARTS))
        self.doubtful_ids = _to_array(doubtful_ids)
        self.prefix_ids = _to_array(prefix_ids)


def _canonical(character: str) -> bytes:
    """Returns the spelling of a character that llguidance takes in any JSON string."""
    if character > "\x7f":
        return character.encode()
    return json.dumps(character)[1:-1].encode()


def is_viable(scan: JsonScan, accepts: Accepts) -> bool:
    """Returns whether the matcher takes the text, and a character that its escape may become."""
    if scan.canonical and not accepts(scan.canonical):
        return False
    if not scan.unfinished:
        return True

    def accepts_any(first: int, last: int) -> bool:
        """Returns whether it takes a code point of this range, by bisection."""
        shared = _shared_bytes(first, last) if first >= 0x80 else b""
        if shared and not accepts(scan.canonical + shared):
            return False
        if accepts(scan.canonical + _canonical(chr(last))):
            return True
        middle = (first + last) // 2
        return first < last and (accepts_any(first, middle) or accepts_any(middle + 1, last))

    return any(accepts_any(first, last) for first, last in _code_points(scan.unfinished))


def _shared_bytes(first: int, last: int) -> bytes:
    """Returns the bytes that begin every code point of a range. UTF-8 keeps their order."""
    shared = chr(first).encode()
    while not chr(last).encode().startswith(shared):
        shared = shared[:-1]
    return shared


def _code_points(unfinished: bytes) -> list[tuple[int, int]]:
    """Returns the ranges of the code points that an escape can still become, ends included."""
    first, last = _code_units(unfinished[:_ESCAPE_LENGTH])
    ranges = [(first, min(last, 0xD7FF)), (max(first, 0xE000), last)]
    first_high, last_high = _intersect(first, last, 0xD800, 0xDBFF)
    first_low, last_low = _intersect(*_code_units(unfinished[_ESCAPE_LENGTH:]), 0xDC00, 0xDFFF)
    if first_high <= last_high and first_low <= last_low:
        ranges.append(
            (_join_surrogates(first_high, first_low), _join_surrogates(last_high, last_low))
        )
    return [(start, end) for start, end in ranges if start <= end]


def _first_bytes(unfinished: bytes) -> set[bytes]:
    """Returns the bytes that an escape's character can begin with, in its canonical spelling."""
    first_bytes = set()
    for first, last in _code_points(unfinished):
        # Beyond ASCII, code points share their first byte in aligned blocks of 64 or more.
        step = 1 if first < 0x80 else 64
        for code_point in range(first, last + 1, step):
            first_bytes.add(_canonical(chr(code_point))[:1])
    return first_bytes


def _code_units(escape: bytes) -> tuple[int, int]:
    """Returns the lowest and the highest UTF-16 unit that the start of an escape can become."""
    digits = escape[2:]
    return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)


def _intersect(first: int, last: int, lowest: int, highest: int) -> tuple[int, int]:
    return max(first, lowest), min(last, highest)


def _join_surrogates(high: int, low: int) -> int:
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00)


def _to_array(token_ids: list[int]) -> TokenIds:
    return np.array(token_ids, np.intp)
