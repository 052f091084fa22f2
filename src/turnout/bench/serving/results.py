"""Formats the result block in vLLM's layout, and names and writes the result file."""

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
_LABELS = {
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
    """Returns the text that is printed at the end of a run."""
    values = dict(result)
    values["max_concurrent_requests"] = float(result["max_concurrent_requests"])  # as in vLLM
    values["unfinished"] = result["unfinished"] or None
    lines = [" Serving Benchmark Result ".center(_WIDTH, "=")]
    for key, label in _LABELS.items():
        if values[key] not in (None, "inf"):
            lines.append(_format_row(label, values[key]))

    statistics = ["mean", "median", *(f"p{percentile:g}" for percentile in percentiles)]
    for name, latency in LATENCIES.items():
        if name not in latencies:
            continue
        lines.append(f"{latency.title:-^{_WIDTH}}")
        for statistic in statistics:
            label = f"{statistic.capitalize()} {latency.label} (ms)"
            lines.append(_format_row(label, result[f"{statistic}_{name}_ms"]))
    lines.append("=" * _WIDTH)
    return "\n".join(lines)


def default_name(result: Mapping[str, Any]) -> str:
    """Returns the name that vLLM would give the result file."""
    model = Path(os.path.abspath(result["model_id"])).name  # noqa: PTH100 - `resolve` follows links
    parts = [result["label"] or result["backend"], f"{result['request_rate']}qps"]
    if result["max_concurrency"]:
        parts.append(f"concurrency{result['max_concurrency']}")
    parts += [model, result["date"]]
    return re.sub(r'[\\/:*?"<>|]', "_", "-".join(parts)) + ".json"


def save(result: Mapping[str, Any], output: OutputFile) -> None:
    """Writes the result as one line of JSON."""
    line = json.dumps(result, allow_nan=False) + "\n"
    output.write(line.encode())


def _format_row(label: str, value: float | None) -> str:
    if value is None:
        text = "n/a"
    elif isinstance(value, float):
        text = f"{value:.2f}"
    else:
        text = str(value)
    return f"{label + ':':<40} {text:<10}"
