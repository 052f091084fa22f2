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
from numpy.typing import NDArray

Bits = NDArray[np.bool_]
Accepts = Callable[[bytes], bool]  # whether the matcher would take this canonical text next

_HEX = rb"[0-9a-fA-F]"
_HIGH_SURROGATE = rb"\\u[dD][89abAB]%b{2}" % _HEX
_ESCAPE = rb'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])%b{4}|%b\\u[dD][c-fC-F]%b{2}' % (
    _HEX,
    _HIGH_SURROGATE,
    _HEX,
)
_BEGUN = rb"\\(?:u%b{0,3})?" % _HEX
_UNFINISHED = rb"(?:%b(?:%b)?|%b)\Z" % (_HIGH_SURROGATE, _BEGUN, _BEGUN)
_IN_STRING = re.compile(
    rb'(?P<quote>")|(?P<escape>%b|\x7f)|(?P<unfinished>%b)|\\' % (_ESCAPE, _UNFINISHED)
)
_MAY_DIFFER = re.compile(rb"\\[u/]|\\\Z|\x7f")  # a token from its canonical spelling
_AFTER_BACKSLASH = re.compile(rb"u(?:%b{4}|%b*\Z)" % (_HEX, _HEX))
_LEADING_HEX = re.compile(rb"%b+" % _HEX)
# The first bytes, in the canonical spelling, of the characters that JSON encoders escape. If a letter
# could open an escape too, a model that is forced into a key would spell it out as \u006e and so on.
_ESCAPED_STARTS = b"\\/<>&'=+`" + bytes(range(0xC2, 0xF5))
_BROKEN_ESCAPE = b"\x00"  # free text takes it, and no JSON string does, whatever follows
_ONLY_IN_FREE_STRINGS = rb"\u0041"
_PAIR_START = 6  # where the second escape of a surrogate pair begins


class Scan(NamedTuple):
    """The result of reading some JSON text."""

    canonical: bytes  # without the unfinished escape
    in_string: bool  # at its end
    unfinished: bytes = b""  # the start of an escape, in which the text ends


def scan(text: bytes, in_string: bool) -> Scan:
    """Reads JSON text that begins inside or outside a string."""
    if b"\\" not in text and b"\x7f" not in text:
        return Scan(text, in_string != text.count(b'"') % 2)
    pieces = []
    position = 0
    while True:
        if not in_string:
            opening = text.find(b'"', position)
            if opening < 0:
                break
            pieces.append(text[position : opening + 1])
            position = opening + 1
            in_string = True
        found = _IN_STRING.search(text, position)
        if found is None:
            break
        pieces.append(text[position : found.start()])
        position = found.end()
        if found["unfinished"]:
            return Scan(b"".join(pieces), True, found[0])
        if found["quote"]:
            pieces.append(b'"')
            in_string = False
        elif found["escape"]:
            pieces.append(_canonical(json.loads(b'"%b"' % found[0])))
        else:
            pieces.append(_BROKEN_ESCAPE)
    return Scan(b"".join(pieces) + text[position:], in_string)


class EscapeTokens:
    """Knows the tokens of a vocabulary that can take part in an escape, and adds them to masks."""

    def __init__(self, token_bytes: list[bytes], id_of: Callable[[bytes], int]) -> None:
        """`id_of` gives the token for a text, and makes an auxiliary one if there is none."""
        self._token_bytes = token_bytes
        differing = [
            token_id for token_id, text in enumerate(token_bytes) if _MAY_DIFFER.search(text)
        ]
        self._tables = [
            _Table(differing, token_bytes, in_string, id_of) for in_string in (False, True)
        ]

        # The tokens that could go on with an escape, by the number of hex digits that it lacks.
        after_backslash = set(differing)
        with_digits: list[set[int]] = [set(differing) for _ in range(5)]
        slashes = []
        for token_id, text in enumerate(token_bytes):
            if digits := _LEADING_HEX.match(text):
                most = 4 if digits.end() == len(text) else min(digits.end(), 4)
                for missing in range(1, most + 1):
                    with_digits[missing].add(token_id)
            elif text.startswith(b"/") and token_id not in after_backslash:
                slashes.append(token_id)
            elif _AFTER_BACKSLASH.match(text):
                after_backslash.add(token_id)
        self._differing = _ids(differing)
        self._after_backslash = _ids(sorted(after_backslash))
        self._with_digits = [_ids(sorted(tokens)) for tokens in with_digits]
        self._slashes = _ids(slashes)

    def allow_between_characters(self, bits: Bits, in_string: bool) -> set[int]:
        """Adds tokens to a mask that was computed with no escape unfinished.

        Returns the tokens that the mask alone cannot decide, which are for `is_viable`.
        """
        table = self._tables[in_string]
        bits[table.whole] |= bits[table.canonical]
        bits[table.opening] |= bits[table.continuations].any(axis=1)
        return {
            token_id
            for token_id, prefix_id in table.doubtful
            if bits[prefix_id] and not bits[token_id]
        }

    def allow_inside_escape(
        self, bits: Bits, bits_before: Bits, unfinished: bytes, accepts: Accepts
    ) -> None:
        """Adds the tokens that go on with an escape. `bits_before` is the mask at its backslash."""
        if unfinished == b"\\":
            bits[self._slashes] = bits_before[self._slashes]
        missing = -len(unfinished) % _PAIR_START  # letters of the escape
        if accepts(_ONLY_IN_FREE_STRINGS):
            candidates = self._differing  # llguidance has judged all others
        elif unfinished.endswith(b"\\"):
            candidates = self._after_backslash
        else:
            candidates = self._with_digits[missing]

        @cache
        def read(start: bytes) -> Scan | None:
            """Returns the scan of the escape and the start of a token, unless that is a dead end."""
            if len(start) > 1 and read(start[:-1]) is None:
                return None
            scanned = scan(unfinished + start, in_string=True)
            return scanned if is_viable(scanned, accepts) else None

        for token_id in candidates[~bits[candidates]].tolist():
            text = self._token_bytes[token_id]
            head = read(text[:missing])
            if head is None:
                continue
            rest = text[missing:]
            if head.unfinished or b"\\" in rest:
                bits[token_id] = read(text) is not None
            else:
                bits[token_id] = accepts(head.canonical + rest)


class _Table:
    r"""The tokens that differ from their canonical spelling, when read inside or outside a string.

    Each of `whole` is allowed if its canonical text is. Each of `opening` ends in `\` or `\u`, and is
    allowed if its text can go on with a character that encoders escape. The few `doubtful` tokens
    end later in an escape, and must be checked in full.
    """

    def __init__(
        self,
        candidates: list[int],
        token_bytes: list[bytes],
        in_string: bool,
        id_of: Callable[[bytes], int],
    ) -> None:
        whole: dict[int, int] = {}
        opening: dict[int, list[int]] = {}
        self.doubtful: list[tuple[int, int]] = []  # each with a token that must be allowed first
        for token_id in candidates:
            text, _, unfinished = scan(token_bytes[token_id], in_string)
            if text == token_bytes[token_id]:
                continue
            if not unfinished:
                whole[token_id] = id_of(text)
            elif unfinished in (b"\\", b"\\u"):
                opening[token_id] = [id_of(text + bytes([start])) for start in _ESCAPED_STARTS]
            else:
                self.doubtful += [
                    (token_id, id_of(text + start)) for start in _first_bytes(unfinished)
                ]
        self.whole = _ids(list(whole))
        self.canonical = _ids(list(whole.values()))
        self.opening = _ids(list(opening))
        self.continuations = np.array(list(opening.values()), np.intp).reshape(
            -1, len(_ESCAPED_STARTS)
        )


def _canonical(character: str) -> bytes:
    if character > "\x7f":
        return character.encode()
    return json.dumps(character)[1:-1].encode()


def is_viable(scanned: Scan, accepts: Accepts) -> bool:
    """Returns whether the matcher takes the text, and some character that its last escape may become."""
    if scanned.canonical and not accepts(scanned.canonical):
        return False
    if not scanned.unfinished:
        return True

    def accepts_any(first: int, last: int) -> bool:
        shared = _shared_bytes(first, last) if first >= 0x80 else b""
        if shared and not accepts(scanned.canonical + shared):
            return False
        if accepts(scanned.canonical + _canonical(chr(last))):
            return True
        middle = (first + last) // 2
        return first < last and (accepts_any(first, middle) or accepts_any(middle + 1, last))

    return any(accepts_any(first, last) for first, last in _code_points(scanned.unfinished))


def _shared_bytes(first: int, last: int) -> bytes:
    """Returns the bytes that begin every code point of a range. UTF-8 keeps their order."""
    shared = chr(first).encode()
    while not chr(last).encode().startswith(shared):
        shared = shared[:-1]
    return shared


def _code_points(unfinished: bytes) -> list[tuple[int, int]]:
    """Returns the ranges of the code points that an escape can still become, ends included."""
    first, last = _code_units(unfinished[:_PAIR_START])
    ranges = [(first, min(last, 0xD7FF)), (max(first, 0xE000), last)]
    first_high, last_high = _overlap(first, last, 0xD800, 0xDBFF)
    first_low, last_low = _overlap(*_code_units(unfinished[_PAIR_START:]), 0xDC00, 0xDFFF)
    if first_high <= last_high and first_low <= last_low:
        ranges.append((_join_pair(first_high, first_low), _join_pair(last_high, last_low)))
    return [(start, end) for start, end in ranges if start <= end]


def _first_bytes(unfinished: bytes) -> set[bytes]:
    """Returns the bytes that an escape's character can begin with, in its canonical spelling."""
    ranges = _code_points(unfinished)
    # Beyond ASCII, code points share their first byte in aligned blocks of 64 or more.
    samples = [
        point
        for first, last in ranges
        for point in range(first, last + 1, 1 if first < 0x80 else 64)
    ]
    return {_canonical(chr(point))[:1] for point in samples}


def _code_units(escape: bytes) -> tuple[int, int]:
    digits = escape[2:]
    return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)


def _overlap(first: int, last: int, lowest: int, highest: int) -> tuple[int, int]:
    return max(first, lowest), min(last, highest)


def _join_pair(high: int, low: int) -> int:
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00)


def _ids(values: list[int]) -> NDArray[np.intp]:
    return np.array(values, np.intp)
