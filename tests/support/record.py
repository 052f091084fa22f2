"""Records what transformers gives for `media_cases`, in tests/models/recorded.json.

    python -m tests.support.record

Before 5.27, transformers gives video other tokens and positions. With the record, the comparisons
run beside any version. Token ids, and the steps from each position to the next, are stored as runs:
"7 0*3" is 7, 0, 0, 0.
"""

import functools
import importlib.metadata
import itertools
import json
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from tests.support.media_cases import Case, media_cases, width_first
from tests.support.oracle import Oracle
from tests.support.tiny import VISION_FAMILIES, make_tiny

FILE = Path(__file__).parents[1] / "models" / "recorded.json"
TRANSFORMERS_VERSION = importlib.metadata.version("transformers")
TOO_OLD = Version(TRANSFORMERS_VERSION).release < (5, 27)
COUNT = 8
MIN_MARGIN = 0.005  # fifty times the comparisons' tolerance


@dataclass(frozen=True)
class Result:
    """What transformers gives for one case."""

    prompt_token_ids: list[int]
    positions: list[list[int]]  # [3, tokens + 1]: the last is the first generated token's
    token_ids: list[int]
    logprobs: list[float]


def compute(oracle: Oracle, name: str, case: Case) -> Result:
    """Runs a case in the installed transformers."""
    with width_first(), oracle.watching_positions() as positions:
        greedy = oracle.greedy(case.prompt(oracle.family), count=COUNT)
    if min(greedy.margins) < MIN_MARGIN:
        raise ValueError(
            f"{oracle.family}, {name}: two tokens nearly tie, so give the case another seed"
        )
    kept = [axis[: len(greedy.prompt_token_ids) + 1] for axis in positions]
    return Result(greedy.prompt_token_ids, kept, greedy.token_ids, greedy.logprobs)


@functools.cache
def recorded(family: str) -> dict[str, Result]:
    """Returns a family's recorded results, by the name of the case."""
    cases = json.loads(FILE.read_text(encoding="utf-8"))["cases"]
    return {name: _unpack(cases[f"{family}: {name}"]) for name in media_cases(family)}


def _pack(result: Result) -> dict[str, Any]:
    return dict(
        prompt=_to_runs(result.prompt_token_ids),
        steps=[_to_runs(np.diff(axis, prepend=0).tolist()) for axis in result.positions],
        tokens=result.token_ids,
        logprobs=[round(logprob, 6) for logprob in result.logprobs],
    )


def _unpack(entry: dict[str, Any]) -> Result:
    positions = [list(itertools.accumulate(_from_runs(axis))) for axis in entry["steps"]]
    return Result(_from_runs(entry["prompt"]), positions, entry["tokens"], entry["logprobs"])


def _to_runs(values: Iterable[int]) -> str:
    runs = [(value, len(list(run))) for value, run in itertools.groupby(values)]
    return " ".join(f"{value}*{count}" if count > 1 else str(value) for value, count in runs)


def _from_runs(text: str) -> list[int]:
    values = []
    for run in text.split():
        value, _, count = run.partition("*")
        values += [int(value)] * int(count or 1)
    return values


def main() -> None:
    if TOO_OLD:
        sys.exit(f"recording needs transformers 5.27 or newer, not {TRANSFORMERS_VERSION}")
    lines = []
    for family in VISION_FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            oracle = Oracle(make_tiny(family, Path(folder)))
            for name, case in media_cases(family).items():
                entry = json.dumps(_pack(compute(oracle, name, case)), separators=(",", ":"))
                lines.append(f"{json.dumps(f'{family}: {name}')}: {entry}")
    head = f'{{"version": 1, "transformers": "{TRANSFORMERS_VERSION}", "cases": {{\n'
    FILE.write_text(head + ",\n".join(lines) + "\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
