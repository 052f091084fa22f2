"""Reads a plan file, which is what `turnout explain --json` prints."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.report import PLAN_VERSION

_MAX_BYTES = 16 << 20


class Entry(NamedTuple):
    op: str
    roles: list[str]
    spec: dict[str, Any]
    tokens: range
    provider: str


def read_plan_file(path: Path) -> tuple[dict[str, Any], list[Entry]]:
    """What it was made on, and its choices."""
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the plan {path}: {error.strerror}") from error
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        saved = json.loads(content)  # which takes a byte-order mark, and UTF-16
        if saved["version"] != PLAN_VERSION:
            raise ValueError(
                f"it has version {saved['version']!r}, and this release reads version {PLAN_VERSION}"
            )
        made_on = {name: saved["platform"][name] for name in ("kind", "arch", "name")}
        made_on["ranks"] = dict(saved.get("model", {})).get("tensor_parallel_size", 1)
        return made_on | {"libraries": dict(saved["platform"]["libraries"])}, list(
            map(_entry, saved["ops"])
        )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is not a plan that `turnout explain --save` could write: {cause}"
        ) from error


def _entry(saved: dict[str, Any]) -> Entry:
    tokens = range(
        saved["min_tokens"],
        ANY_COUNT.stop if saved["max_tokens"] is None else saved["max_tokens"] + 1,
    )
    return Entry(
        saved["op"], list(saved["roles"]), dict(saved["spec"]), tokens, str(saved["provider"])
    )
