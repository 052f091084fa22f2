"""Prints a plan for people, from the object that `turnout explain --json` prints."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from turnout.cli.model_text import describe_model, describe_quantization, describe_state
from turnout.cli.tables import print_labelled, print_table

Json = dict[str, Any]


class _ReasonRow(NamedTuple):
    """A table's row that says why a kernel was chosen, or passed over."""

    op: str
    roles: str
    tokens: str
    provider: str
    reason: str

    @classmethod
    def of(cls, choice: Json, provider: str, reason: str) -> "_ReasonRow":
        return cls(choice["op"], _roles(choice), token_range(choice), provider, reason)


def print_plan(report: Json) -> None:
    """Prints a heading, a table of the chosen kernels, and one of those that were passed over."""
    print_labelled(list(_heading(report)))
    choices = sorted(report["ops"], key=lambda choice: choice["op"])
    print()
    if _any_checked(report):
        numeric = ["Error", "At", "Time, µs", "Of floor"]
        print_table(["Op", "For", "Tokens", "Kernel", *numeric], map(_tried_row, choices), numeric)
    else:
        rows = [_ReasonRow.of(choice, choice["provider"], choice["reason"]) for choice in choices]
        print_table(["Op", "For", "Tokens", "Kernel", "Why"], _merge_roles(rows))
    rejections = _rejection_rows(choices)
    if rejections:
        print()
        print_table(["Op", "For", "Tokens", "Passed over", "Why"], rejections)


def token_range(choice: Json) -> str:
    """Returns the token counts for which a kernel is used, in words."""
    low = choice["min_tokens"]
    high = choice["max_tokens"]
    if high is None:
        return "any" if low == 1 else f"from {low}"
    return str(low) if low == high else f"{low} to {high}"


def _heading(report: Json) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line above the tables."""
    model = report["model"]
    platform = report["platform"]
    libraries = ", ".join(f"{name} {version}" for name, version in platform["libraries"].items())
    yield "Model", describe_model(model)
    if model["hf_overrides"]:
        yield "Overrides", json.dumps(model["hf_overrides"])
    yield from describe_quantization(model)
    yield from describe_state(model)
    yield "Platform", f"{platform['name']} ({platform['kind']}, {platform['arch']}; {libraries})"
    yield "Plan", f"{report['key']}, {_describe_trial(report)}"
    if report["disturbed"]:
        consequence = "priority decides what was not timed, and a later start times it"
        yield "Timing", f"disturbed by other work: {consequence}"
    for switch in report["switches"]:
        yield "Switch", f"{switch['name']}={switch['value']}: {switch['effect']}"
    if model["weight_bytes"] > platform["memory_bytes"]:
        yield "Memory", f"the weights do not fit in its {platform['memory_bytes'] / 2**30:.0f} GiB"
    if report["warning"]:
        yield "Warning", report["warning"]
    if report["hint"]:
        yield "Hint", report["hint"]


def _describe_trial(report: Json) -> str:
    if report["tried"]:
        timed = any(choice["timings"] for choice in report["ops"]) and not report["disturbed"]
        return "checked and timed on this device" if timed else "checked on this device"
    if _any_checked(report):
        return "only partly tried"
    return "not tried: no kernel was checked or timed"


def _any_checked(report: Json) -> bool:
    return any(choice["error"] is not None for choice in report["ops"])


def _roles(choice: Json) -> str:
    return ", ".join(choice["roles"])


def _tried_row(choice: Json) -> list[str]:
    """Returns a chosen kernel's row, with its times at the smallest and the largest token count."""
    timings = choice["timings"]
    if len(timings) > 2:
        timings = [timings[0], timings[-1]]
    counts = [f"{timing['tokens']:,}" for timing in timings]
    medians = [f"{timing['median_us']:,.1f}" for timing in timings]
    fractions = [f"{timing['floor_us'] / timing['median_us']:.0%}" for timing in timings]
    cells = ["\n".join(lines) or "-" for lines in (counts, medians, fractions)]
    error = _format_error(choice["error"])
    return [choice["op"], _roles(choice), token_range(choice), choice["provider"], error, *cells]


def _format_error(error: float | None) -> str:
    if error is None:
        return "-"
    return f"{error:.0e}" if error else "0"


def _rejection_rows(choices: list[Json]) -> list[_ReasonRow]:
    """Returns the rows of the kernels that were passed over.

    A kernel that loses in the same way in all of an op's uses gets one row, with the figures of
    the first use.
    """
    rows_by_kernel: dict[tuple[str, str], list[_ReasonRow]] = {}
    for choice in choices:
        for rejection in choice["rejected"]:
            row = _ReasonRow.of(choice, rejection["provider"], rejection["reason"])
            rows_by_kernel.setdefault((row.op, row.provider), []).append(row)

    table = []
    for (op, provider), rows in rows_by_kernel.items():
        first = rows[0]
        op_choices = [choice for choice in choices if choice["op"] == op]
        loses_everywhere = len(rows) == len(op_choices)
        if loses_everywhere and all(row.reason == first.reason for row in rows):
            table.append(_ReasonRow(op, "all", "any", provider, first.reason))
        elif all(provider in choice["slower"] for choice in op_choices):
            reason = f"{first.reason}, for {first.roles}"
            table.append(_ReasonRow(op, "all", "any", provider, reason))
        else:
            table += _merge_roles(rows)
    return table


def _merge_roles(rows: Iterable[_ReasonRow]) -> list[_ReasonRow]:
    """Returns one row for those that differ only in their roles."""
    roles_by_row: dict[_ReasonRow, list[str]] = {}
    for row in rows:
        roles = roles_by_row.setdefault(row._replace(roles=""), [])
        if row.roles not in roles:
            roles.append(row.roles)
    return [row._replace(roles=", ".join(roles)) for row, roles in roles_by_row.items()]
