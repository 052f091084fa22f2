"""A plan for people, from the object that `turnout explain --json` prints."""

from collections.abc import Iterator
from typing import Any

from turnout.cli.tables import print_table

Json = dict[str, Any]


def print_plan(report: Json) -> None:
    for label, text in _heading(report):
        print(f"{label:<9} {text}")
    choices = sorted(report["ops"], key=lambda choice: choice["op"])
    print()
    if _checked(report):
        numeric = ["Error", "At", "Time, µs", "Of floor"]
        print_table(["Op", "For", "Tokens", "Kernel", *numeric], map(_tried_row, choices), numeric)
    else:
        rows = _merged(
            [each["op"], _roles(each), token_range(each), each["provider"], each["reason"]]
            for each in choices
        )
        print_table(["Op", "For", "Tokens", "Kernel", "Why"], rows)
    if losers := list(_losers(choices)):
        print()
        print_table(["Op", "For", "Tokens", "Passed over", "Why"], losers)


def _heading(report: Json) -> Iterator[tuple[str, str]]:
    model, platform = report["model"], report["platform"]
    precision = model["dtype"] + (
        "" if model["weight_dtype"] == model["dtype"] else f" on {model['weight_dtype']} weights"
    )
    libraries = ", ".join(f"{name} {version}" for name, version in platform["libraries"].items())
    size, ranks = f"{model['weight_bytes'] / 2**30:.1f} GiB", model["tensor_parallel_size"]
    size += f" on each of {ranks} ranks" if ranks > 1 else ""
    yield "Model", f"{model['name']} ({model['architecture']}, {precision}; {size})"
    yield "Platform", f"{platform['name']} ({platform['kind']}, {platform['arch']}; {libraries})"
    if not report["tried"]:
        state = (
            "only partly tried" if _checked(report) else "not tried: no kernel was checked or timed"
        )
        yield "Plan", f"{report['key']}, {state}"
    else:
        timed = any(choice["timings"] for choice in report["ops"]) and not report["disturbed"]
        yield "Plan", f"{report['key']}, checked {'and timed ' if timed else ''}on this device"
    if report["disturbed"]:
        yield (
            "Timing",
            "disturbed by other work: priority decides what was not timed, and a later start times it",
        )
    for switch in report["switches"]:
        yield "Switch", f"{switch['name']}={switch['value']}: {switch['effect']}"
    if model["weight_bytes"] > platform["memory_bytes"]:
        yield "Memory", f"the weights do not fit in its {platform['memory_bytes'] / 2**30:.0f} GiB"
    yield from ((name.title(), report[name]) for name in ("warning", "hint") if report[name])


def _checked(report: Json) -> bool:
    return any(choice["error"] is not None for choice in report["ops"])


def _roles(choice: Json) -> str:
    return ", ".join(choice["roles"])


def token_range(choice: Json) -> str:
    low, high = choice["min_tokens"], choice["max_tokens"]
    if high is None:
        return "any" if low == 1 else f"from {low}"
    return str(low) if low == high else f"{low} to {high}"


def _tried_row(choice: Json) -> list[str]:
    """The smallest and the largest count that it was timed at."""
    shown = choice["timings"][:1] + choice["timings"][1:][-1:]
    columns = (
        [f"{each['tokens']:,}" for each in shown],
        [f"{each['median_us']:,.1f}" for each in shown],
        [f"{each['floor_us'] / each['median_us']:.0%}" for each in shown],
    )
    error = "-" if choice["error"] is None else f"{choice['error']:.0e}" if choice["error"] else "0"
    times = ("\n".join(column) or "-" for column in columns)
    return [choice["op"], _roles(choice), token_range(choice), choice["provider"], error, *times]


def _losers(choices: list[Json]) -> Iterator[list[str]]:
    """A kernel that loses in the same way in all of an op's uses gets one row, with the figures of the first."""
    for op in dict.fromkeys(choice["op"] for choice in choices):
        uses = [choice for choice in choices if choice["op"] == op]
        for provider in dict.fromkeys(each["provider"] for use in uses for each in use["rejected"]):
            losses = [
                (use, each["reason"])
                for use in uses
                for each in use["rejected"]
                if each["provider"] == provider
            ]
            reasons = [reason for _, reason in losses]
            if len(losses) == len(uses) and len(set(reasons)) == 1:
                yield [op, "all", "any", provider, reasons[0]]
            elif len(losses) == len(uses) and all(
                reason.startswith("is slower") for reason in reasons
            ):
                yield [op, "all", "any", provider, f"{reasons[0]}, for {_roles(uses[0])}"]
            else:
                yield from _merged(
                    [op, _roles(use), token_range(use), provider, reason] for use, reason in losses
                )


def _merged(rows: Iterator[list[str]]) -> list[list[str]]:
    """One row for those that differ only in their roles."""
    roles: dict[tuple[str, ...], dict[str, None]] = {}
    for op, role, *rest in rows:
        roles.setdefault((op, *rest), {})[role] = None
    return [[op, ", ".join(named), *rest] for (op, *rest), named in roles.items()]
