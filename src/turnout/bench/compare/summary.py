"""A report in words, for both the terminal and the plot."""

from collections.abc import Mapping
from typing import Any

from turnout.bench.compare.intervals import MIXED, NO_DIFFERENCE

Json = Mapping[str, Any]


def conclusion(report: Json) -> str:
    special = {
        NO_DIFFERENCE: "No detectable difference",
        MIXED: "B is faster by one metric and slower by another",
    }
    return special.get(report["verdict"], f"B is {report['verdict']} than A")


def workload(report: Json) -> str:
    sizes = report["workload"]
    image = "a {}×{} image and ".format(*sizes["image_size"]) if sizes["image_size"] else ""
    return "{num_prompts} at once, each with {0}{input_len} tokens in, {output_len} out".format(
        image, **sizes
    )


def interval(metric: Json) -> str:
    return f"{metric['low']:#.4g} to {metric['high']:#.4g}"


def outputs(report: Json) -> str:
    found, first = report["outputs"], report["outputs"]["first"]
    text = f"the same: all {found['tokens']:,} greedy tokens of {found['requests']:,} requests"
    if first:
        text = (
            f"differ in {found['differing_requests']:,} of {found['requests']:,} requests "
            f"({found['differing_tokens']:,} of {found['tokens']:,} greedy tokens), first at token {first['position']} "
            f"of request {first['request']}, where A has id {first['a']} and B has {first['b']}"
        )
    notes = [
        f"{side.upper()}'s own differ between starts"
        for side, same in found["repeatable"].items()
        if not same
    ]
    if report["model"]["random_weights"]:
        notes.append("with random weights, that says little")
    return "; ".join([text, *notes])
