"""Measures whether fresh trials give equally fast plans, and what a trial adds to a start.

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

BATCH_SIZES = (1, 16, 64)
INPUT_LEN = 16
NUM_STEPS = 128


def measure(model: Path) -> dict[str, object]:
    """Starts an engine in this process, and returns its plan's key and its times."""
    runner = start_engine("turnout", model)
    result = {
        "key": runner.llm._engine.setup.plan.key,
        "start_s": round(time.perf_counter() - START, 1),
    }
    for batch_size in BATCH_SIZES:
        samples = runner.run(decode(batch_size, INPUT_LEN, NUM_STEPS))
        result[f"decode_b{batch_size}_ms"] = round(median(samples), 3)
    return result


def measure_in_fresh_process(model: Path) -> dict[str, object]:
    command = [sys.executable, __file__, str(model), "--runs", "0"]
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(command, env=os.environ | {"TURNOUT_CACHE_DIR": cache})
    return json.loads(output)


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
        runs.append(measure_in_fresh_process(arguments.model))
        print(json.dumps(runs[-1]), flush=True)
    for batch_size in BATCH_SIZES:
        times = [run[f"decode_b{batch_size}_ms"] for run in runs]
        spread = max(times) / min(times) - 1
        print(f"batch {batch_size}: {min(times)} to {max(times)} ms, {spread:.2%} apart")


if __name__ == "__main__":
    main()
