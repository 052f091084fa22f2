"""The result block, in vLLM's layout, and the result file."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from turnout.bench.serving.metrics import LATENCIES
from turnout.output_files import OutputFile

FORMAT_VERSION = 1  # not saved as "version", which people use for their own `--metadata`
_WIDTH = 50
_ROWS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "unfinished": "Unfinished requests (interrupted)",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}


def result_block(
    result: Mapping[str, Any], latencies: Sequence[str], percentiles: Sequence[float]
) -> str:
    shown = {
        **result,
        "max_concurrent_requests": float(result["max_concurrent_requests"]),
    }  # as vLLM prints it
    shown["unfinished"] = result["unfinished"] or None
    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    lines += [
        _row(label, shown[key]) for key, label in _ROWS.items() if shown[key] not in (None, "inf")
    ]
    for name, latency in LATENCIES.items():
        if name in latencies:
            lines.append(f"{latency.title:-^{_WIDTH}}")
            for statistic in ("mean", "median", *(f"p{rank:g}" for rank in percentiles)):
                lines.append(
                    _row(
                        f"{statistic.capitalize()} {latency.label} (ms)",
                        result[f"{statistic}_{name}_ms"],
                    )
                )
    return "\n".join([*lines, "=" * _WIDTH])


def default_name(result: Mapping[str, Any]) -> str:
    model = Path(os.path.abspath(result["model_id"])).name  # noqa: PTH100 - `resolve` would follow links
    limit = f"-concurrency{result['max_concurrency']}" if result["max_concurrency"] else ""
    name = f"{result['label'] or result['backend']}-{result['request_rate']}qps{limit}-{model}-{result['date']}.json"
    return re.sub(r'[\\/:*?"<>|]', "_", name)


def save(result: Mapping[str, Any], output: OutputFile) -> None:
    line = json.dumps(result, allow_nan=False) + "\n"
    output.write(line.encode())


def _row(label: str, value: float | None) -> str:
    text = "n/a" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
    return f"{label + ':':<40} {text:<10}"
