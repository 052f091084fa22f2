"""Reading a file of JSON objects, in an array or one after another, with the line on which each begins."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_BLANK = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark each
_DECODER = json.JSONDecoder()


class Row(NamedTuple):
    place: str  # for messages
    fields: dict[str, Any]


def read_rows(path: str) -> list[Row]:
    text = _text(path)
    rows, line, counted = [], 1, 0
    try:
        for start, value in _values(text):
            line, counted = line + text.count("\n", counted, start), start
            if not isinstance(value, dict):
                raise ValueError(
                    f"{path}, line {line}: expected a JSON object, not {json.dumps(value)[:40]}"
                )
            rows.append(Row(f"{path}, line {line}", value))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    return rows


def _text(path: str) -> str:
    try:
        content = Path(path).expanduser().read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8"
        ) from error


def _values(text: str) -> Iterator[tuple[int, Any]]:
    position = _skip(text, 0)
    if not text.startswith("[", position):
        while position < len(text):
            value, end = _value(text, position)
            yield position, value
            position = _skip(text, end)
        return
    position = _skip(text, position + 1)
    while not text.startswith("]", position):
        value, end = _value(text, position)
        yield position, value
        position = _skip(text, end)
        if text.startswith(",", position):
            position = _skip(text, position + 1)
        elif not text.startswith("]", position):
            raise json.JSONDecodeError("a comma or ] must follow this entry", text, end)
    if (position := _skip(text, position + 1)) < len(text):
        raise json.JSONDecodeError("there is more after the array", text, position)


def _value(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except (
        json.JSONDecodeError
    ) as error:  # an unclosed object is noticed only on a later line, so name both
        found = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise json.JSONDecodeError(found, text, start) from error
    except RecursionError:
        raise json.JSONDecodeError("it is nested too deeply", text, start) from None


def _skip(text: str, position: int) -> int:
    blank = _BLANK.match(text, position)
    return blank.end() if blank else position
