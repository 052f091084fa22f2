"""Checks on single values that come from users or from their files. Each error names the value."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from turnout.errors import InputError


def integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer{_bounds(low, high)}, not {short_repr(value)}")
    return int(value)


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if not _is_finite(value) or not low <= value <= high:  # type: ignore[operator]
        raise InputError(f"{name} must be a finite number{_bounds(low, high)}, not {short_repr(value)}")
    return float(value)  # type: ignore[arg-type]


def positive(name: str, value: object, high: float = math.inf) -> float:
    if not _is_finite(value) or not 0 < value <= high:  # type: ignore[operator]
        limit = f" and at most {high}" if high < math.inf else ""
        raise InputError(f"{name} must be a finite number above 0{limit}, not {short_repr(value)}")
    return float(value)  # type: ignore[arg-type]


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {short_repr(value)}")
    return value


def mapping(name: str, value: object) -> dict[Any, Any]:
    """None is an empty one."""
    if not isinstance(value, Mapping | None):
        raise InputError(f"{name} must be a dict, not {type(value).__name__}")
    return dict(value or {})


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name} {short_repr(value)} is not supported; Turnout supports {', '.join(choices)}"
        )
    return value


def without_effect(
    arguments: Mapping[str, object],
    accepted: Mapping[str, Collection[object]],
    known: Collection[str] = (),
) -> None:
    """Refuse each argument that is not `known`, unless it has one of its `accepted` values or is None."""
    for name, value in arguments.items():
        if name in accepted and value is not None and value not in accepted[name]:
            raise InputError(
                f"{name}={short_repr(value)} is not supported; only {next(iter(accepted[name]))!r} is"
            )
        if name not in accepted and name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            raise InputError(
                f"{name} is not a setting of Turnout"
                + (f"; did you mean {close[0]}?" if close else "")
            )


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def one_line(text: object) -> str:
    """Another library's message, fit to be quoted in one of Turnout's."""
    return " ".join(str(text).split())


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) < 1e308  # type: ignore[operator]


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""


def short_repr(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
