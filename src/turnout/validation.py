"""Checks on single values that come from users or from their files, and helpers for messages.

Each check takes the value's name and the value. It returns the value as the plain Python type, or
raises InputError with a message that names it. pydantic is not used here, because importing it
would more than triple the time of `import turnout`.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeGuard

from turnout.errors import InputError

MAX_REPR_LENGTH = 60
_MAX_FLOAT = 1e308

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    """Returns an integer from `low` to `high`. A bool is refused, and so is a float such as 2.0."""
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    bounds = _describe_bounds(low, high)
    raise InputError(f"{name} must be an integer{bounds}, not {short_repr(value)}")


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns a finite number from `low` to `high`."""
    if _is_finite(value) and low <= value <= high:
        return float(value)
    bounds = _describe_bounds(low, high)
    raise InputError(f"{name} must be a finite number{bounds}, not {short_repr(value)}")


def positive(name: str, value: object, high: float = math.inf) -> float:
    """Returns a finite number that is above 0 and at most `high`."""
    if _is_finite(value) and 0 < value <= high:
        return float(value)
    upper_bound = f" and at most {high}" if high < math.inf else ""
    raise InputError(
        f"{name} must be a finite number above 0{upper_bound}, not {short_repr(value)}"
    )


def boolean(name: str, value: object) -> bool:
    """Returns True or False. Other values, such as 1, are refused."""
    if isinstance(value, bool):
        return value
    raise InputError(f"{name} must be True or False, not {short_repr(value)}")


def mapping(name: str, value: object) -> dict[Any, Any]:
    """Returns a copy of a mapping as a dict, and an empty dict for None."""
    if isinstance(value, Mapping | None):
        return dict(value or {})
    raise InputError(f"{name} must be a dict, not {type(value).__name__}")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Returns a string that is one of the choices."""
    if isinstance(value, str) and value in choices:
        return value
    raise InputError(
        f"{name} {short_repr(value)} is not supported; Turnout supports {', '.join(choices)}"
    )


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    """Returns one or more items as a phrase, such as "a, b and c"."""
    *others, last = map(str, items)
    if not others:
        return last
    return f"{', '.join(others)} {conjunction} {last}"


def one_line(text: object) -> str:
    """Returns another library's message on one line, so that Turnout's can quote it."""
    return " ".join(str(text).split())


def escape_controls(text: str) -> str:
    """Returns text that cannot drive a terminal: its control characters become visible escapes.

    Tabs and line ends stay.
    """
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def short_repr(value: object) -> str:
    """Returns a value's repr, cut to a length that suits a message."""
    text = repr(value)
    if len(text) <= MAX_REPR_LENGTH:
        return text
    return text[: MAX_REPR_LENGTH - 3] + "..."


def _is_finite(value: Any) -> TypeGuard[float]:
    # math.isfinite would raise for an integer that is too large for a float.
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(abs(value) < _MAX_FLOAT)


def _describe_bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    if low > -math.inf:
        return f" of at least {low}"
    return ""
