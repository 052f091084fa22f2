"""Finds the rows of a file in bounded memory: JSON Lines, or else an array or indented JSON."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

_BLOCK_BYTES = 1 << 16
# An array of objects, or an object whose first key is on a later line.
_MULTI_LINE_START = re.compile(rb"\s*(\[\s*[{\]]|\{[ \t\r]*\n\s*\")")
_BETWEEN_ROWS = re.compile(r"[ \t\r\n,\[\]]*")


class RawRow(NamedTuple):
    """The bytes of one row, and where they are in the file."""

    line: int  # on which the row starts, counted from 1
    offset: int
    size: int
    content: bytes | None  # None if the row is too large to read


class SplitError(ValueError):
    """A fault in a multi-line layout, after which nothing says where the next row starts."""


def split_rows(file: IO[bytes], max_row_bytes: int) -> Iterator[RawRow]:
    """Yields the rows of a batch file, in whichever layout its start shows."""
    file.seek(0)
    head = file.read(_BLOCK_BYTES)
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    if _MULTI_LINE_START.match(head, start):
        return _split_values(file, start, max_row_bytes)
    return split_lines(file, max_row_bytes)


def split_lines(file: IO[bytes], max_row_bytes: int) -> Iterator[RawRow]:
    """Yields each line that is not blank, with its line end.

    Lines are split as bytes, because text would also break at U+2028 inside a string.
    """
    file.seek(0)
    for number in itertools.count(1):
        offset = file.tell()
        line = file.readline(max_row_bytes + 1)
        if not line:
            return
        if len(line) > max_row_bytes:
            while line and not line.endswith(b"\n"):
                line = file.readline(_BLOCK_BYTES)
            yield RawRow(number, offset, file.tell() - offset, content=None)
        elif line.removeprefix(codecs.BOM_UTF8).strip():
            yield RawRow(number, offset, len(line), line)


def _split_values(file: IO[bytes], offset: int, max_row_bytes: int) -> Iterator[RawRow]:
    """Yields the JSON values that follow `offset`, whether or not they stand in an array.

    The parser only finds where each value ends. It is given the bytes as Latin-1, so that its
    positions are those of the file.
    """
    decoder = json.JSONDecoder()
    file.seek(offset)
    text = ""  # which starts at `offset`
    position = 0
    line = 1
    while True:
        gap = _BETWEEN_ROWS.match(text, position)
        assert gap
        line += text.count("\n", position, gap.end())
        position = gap.end()
        try:
            _, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            unparsed = text[position:]
            is_too_large = len(unparsed) > max_row_bytes
            more = b"" if is_too_large else file.read(max(len(unparsed), _BLOCK_BYTES))
            if not more and not unparsed:
                return
            if not more:
                raise _split_error(error, line, position, is_too_large) from None
            text = unparsed + more.decode("latin-1")
            offset += position
            position = 0
        else:
            content = text[position:end].encode("latin-1")
            yield RawRow(line, offset + position, len(content), content)
            line += content.count(b"\n")
            position = end


def _split_error(error: Exception, line: int, row_start: int, is_too_large: bool) -> SplitError:
    """Returns the error for the row that starts on `line`, at `row_start` of the parsed text."""
    if not isinstance(error, json.JSONDecodeError):
        return SplitError(f"line {line}: the row is not valid JSON: {json_problem(error)}")
    error_line = line + error.doc.count("\n", row_start, error.pos)
    too_large = ", or is larger than --max-body-bytes" if is_too_large else ""
    cause = f"{json_problem(error)} on line {error_line}"
    return SplitError(f"line {line}: the row is not valid JSON{too_large}: {cause}")


def json_problem(error: Exception) -> str:
    """Returns why the `json` module refused a text, without the position."""
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return problem[0].lower() + problem[1:]
    return (
        "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    )
