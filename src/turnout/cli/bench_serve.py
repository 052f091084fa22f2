"""`turnout bench serve`: load an OpenAI-compatible server, and report its throughput and latency."""

import argparse
import logging
import math
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.bench.serving.flags import add_flags
from turnout.output_files import OutputFile, model_files

if TYPE_CHECKING:
    from turnout.bench.serving.client import Endpoint
    from turnout.bench.serving.load import Run
    from turnout.bench.serving.workload import Workload
    from turnout.prompts.tokenizer import Tokenizer

_MAX_CAUSES = 10
logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from turnout.bench.serving import metrics, results
    from turnout.bench.serving.client import find_model
    from turnout.bench.serving.settings import read_endpoint, read_metadata, read_workload

    endpoint = read_endpoint(arguments)
    result = _settings(arguments, endpoint)
    workload, metadata = read_workload(arguments, endpoint.chat), read_metadata(arguments, result)
    if arguments.ready_check_timeout_sec:
        print(
            f"Waiting up to {arguments.ready_check_timeout_sec:g} s for the server...",
            file=sys.stderr,
        )
    name = arguments.served_model_name or arguments.model
    name, source = asyncio.run(find_model(endpoint, name, arguments.ready_check_timeout_sec))
    result["model_id"] = model = arguments.model or source
    output = _result_file(arguments, model, results.default_name(result))
    if output:
        output.check(make_folder=True)
    result["tokenizer_id"], tokenizer = _tokenizer(
        arguments, model, needed=workload.dataset_name.startswith("random")
    )

    measured = _measure(arguments, endpoint, name, workload, tokenizer)
    shown = (arguments.percentile_metrics, arguments.metric_percentiles)
    result["num_prompts"] = len(measured.outcomes) + len(measured.unfinished)
    result |= metrics.summarize(measured, *shown, dict(arguments.goodput))
    try:
        if output:
            details = metrics.details(measured) if arguments.save_detailed else {}
            results.save(result | details | metadata, output)
    finally:  # neither a full disk nor a closed pipe may cost both copies
        print(results.result_block(result, *shown), flush=True)
    if output:
        print(f"Saved to {output.path}", file=sys.stderr)
    _list_causes(result["failure_causes"])
    if result["interrupted"]:
        logger.warning(
            "interrupted: %d of %d requests had not finished",
            result["unfinished"],
            result["num_prompts"],
        )
        raise KeyboardInterrupt
    if result["failed"]:
        raise RuntimeError(f"{result['failed']} of {result['num_prompts']} requests failed")


def _measure(
    arguments: argparse.Namespace,
    endpoint: "Endpoint",
    name: str,
    workload: "Workload",
    tokenizer: "Tokenizer | None",
) -> "Run":
    from dataclasses import replace
    from functools import partial

    from turnout.bench.serving.drawing import make_requests
    from turnout.bench.serving.load import arrival_times, run_load
    from turnout.bench.serving.metrics import count_tokens, failure_causes
    from turnout.progress import progress_bar

    warmups, limit, shown = (
        arguments.num_warmups,
        arguments.max_concurrency,
        not arguments.disable_tqdm,
    )
    with progress_bar(shown, plain=shown) as progress:
        progress("Preparing requests", 0)
        requests = make_requests(
            workload, tokenizer, warmups, partial(progress, "Preparing requests")
        )
        bodies, count = (
            [endpoint.body(name, request) for request in requests],
            len(requests) - warmups,
        )
        if warmups:
            unnamed = replace(endpoint, request_id_prefix=None)
            warm = run_load(
                unnamed, bodies[count:], [0] * warmups, limit, partial(progress, "Warming up")
            )
            if warm.unfinished:
                raise KeyboardInterrupt
            causes = failure_causes(warm.outcomes)
            if sum(causes.values()) == warmups:
                _list_causes(causes)
                raise RuntimeError("every warm-up request failed")
            for cause, number in causes.items():
                logger.warning("%d of %d warm-up requests failed: %s", number, warmups, cause)
        arrivals = arrival_times(count, arguments.request_rate, arguments.burstiness, workload.seed)
        measured = run_load(
            endpoint,
            bodies[:count],
            arrivals,
            limit,
            partial(progress, f"Sending {count:,} requests"),
        )
    finished = [
        request
        for index, request in enumerate(requests[:count])
        if index not in measured.unfinished
    ]
    count_tokens(measured.outcomes, finished, tokenizer)
    return measured


def _tokenizer(
    arguments: argparse.Namespace, model: str, needed: bool
) -> "tuple[str | None, Tokenizer | None]":
    from turnout.checkpoint.files import ModelFiles
    from turnout.prompts.tokenizer import Tokenizer

    if arguments.skip_tokenizer_init:
        return None, None
    name = arguments.tokenizer or model
    try:
        return name, Tokenizer(
            ModelFiles.find(name if Path(name).expanduser().exists() else name.rstrip("/"))
        )
    except ValueError as error:
        if arguments.tokenizer:
            raise
        if needed:
            raise ValueError(
                f"random prompts need a tokenizer; name one with --tokenizer: {error}"
            ) from error
        logger.warning("going on without a tokenizer: %s", error)
        return None, None


def _settings(arguments: argparse.Namespace, endpoint: "Endpoint") -> dict[str, Any]:
    from turnout.bench.serving.results import FORMAT_VERSION

    backend = arguments.backend or ("openai-chat" if endpoint.chat else "openai")
    return {
        "format_version": FORMAT_VERSION,
        "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": backend,
        "backend": backend,
        "label": arguments.label,
        **dict.fromkeys(("model_id", "tokenizer_id", "num_prompts")),  # known later
        "request_rate": "inf" if math.isinf(arguments.request_rate) else arguments.request_rate,
        "burstiness": "inf" if math.isinf(arguments.burstiness) else arguments.burstiness,
        "max_concurrency": arguments.max_concurrency,
    }


def _result_file(arguments: argparse.Namespace, model: str, default_name: str) -> OutputFile | None:
    asking = (
        "save_result",
        "save_detailed",
        "append_result",
        "result_dir",
        "result_filename",
        "metadata",
        "label",
    )
    if not any(getattr(arguments, name) for name in asking):
        return None
    name = arguments.result_filename or default_name
    if name.endswith("/"):
        raise ValueError(f"--result-filename {name} names a folder; give that to --result-dir")
    path = Path(arguments.result_dir or "").expanduser() / Path(name).expanduser()
    inputs = model_files(model, arguments.tokenizer) + arguments.parser.config_files
    if arguments.dataset_path:
        inputs.append(Path(arguments.dataset_path).expanduser())
    return OutputFile(path, inputs, arguments.append_result)


def _list_causes(causes: dict[str, int]) -> None:
    for cause, count in list(causes.items())[:_MAX_CAUSES]:
        print(f"{count:>6} × {cause}", file=sys.stderr)
    if len(causes) > _MAX_CAUSES:
        print(f"{len(causes) - _MAX_CAUSES} rarer causes are not listed", file=sys.stderr)
