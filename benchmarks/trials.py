"""Whether fresh trials give equally fast plans, and what a trial adds to a start.

    python benchmarks/trials.py MODEL_DIR [--runs 5]

Each run is a new process with an empty TURNOUT_CACHE_DIR. Triton's cache is left as it is.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from workloads import START, start_engine

from turnout.bench.engine.workloads import decode

BATCHES, PROMPT, STEPS = (1, 16, 64), 16, 128


def measure(model: Path) -> dict[str, object]:
    caller = start_engine("turnout", model)
    found = {
        "key": caller.llm._engine.setup.plan.key,
        "start_s": round(time.perf_counter() - START, 1),
    }
    for batch in BATCHES:
        found[f"decode_b{batch}_ms"] = round(
            median(caller.samples(decode(batch, PROMPT, STEPS))), 3
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--runs", type=int, default=5, help="0 measures once in this process, with the usual cache"
    )
    arguments = parser.parse_args()
    if not arguments.runs:
        print(json.dumps(measure(arguments.model)))
        return
    runs = []
    for _ in range(arguments.runs):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, str(arguments.model), "--runs", "0"]
            runs.append(
                json.loads(
                    subprocess.check_output(command, env=os.environ | {"TURNOUT_CACHE_DIR": cache})
                )
            )
        print(json.dumps(runs[-1]), flush=True)
    for batch in BATCHES:
        times = [run[f"decode_b{batch}_ms"] for run in runs]
        print(
            f"batch {batch}: {min(times)} to {max(times)} ms, {max(times) / min(times) - 1:.2%} apart"
        )


if __name__ == "__main__":
    main()
