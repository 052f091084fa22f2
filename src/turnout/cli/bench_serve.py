"""`turnout bench serve`: loads an OpenAI-compatible server, and reports throughput and latency.

Heavy modules are imported inside the functions, so that `--help` stays quick.
"""

import argparse
import logging
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.bench.serving.flags import add_flags
from turnout.output_files import OutputFile, model_files

if TYPE_CHECKING:
    from turnout.bench.serving.client import Endpoint, ListedModel
    from turnout.bench.serving.datasets import DatasetConfig
    from turnout.bench.serving.load import LoadResult
    from turnout.prompts.tokenizer import Tokenizer

_MAX_LISTED_CAUSES = 10
_FLAGS_THAT_SAVE = (
    "save_result",
    "save_detailed",
    "append_result",
    "result_dir",
    "result_filename",
    "metadata",
    "label",
)

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    """Checks everything that can be checked first, runs the load, and prints and saves results."""
    from turnout.bench.serving import metrics, results, settings

    endpoint = settings.read_endpoint(arguments)
    result = _initial_result(arguments, endpoint)
    dataset = settings.read_dataset_config(arguments, endpoint.chat)
    metadata = settings.read_metadata(arguments, setting_keys=result)
    listed_model = _find_model(arguments, endpoint)
    model = arguments.model or listed_model.root
    result["model_id"] = model
    output = _result_file(arguments, model, results.default_name(result))
    if output:
        output.check(make_folder=True)
    needs_tokenizer = dataset.dataset_name in settings.RANDOM_DATASETS
    tokenizer = _load_tokenizer(arguments, model, required=needs_tokenizer)
    if tokenizer is not None:
        result["tokenizer_id"] = arguments.tokenizer or model

    load = _run_benchmark(arguments, endpoint, listed_model.name, dataset, tokenizer)

    latencies = arguments.percentile_metrics
    percentiles = arguments.metric_percentiles
    result["num_prompts"] = len(load.results) + len(load.unfinished)
    result |= metrics.summarize(load, latencies, percentiles, dict(arguments.goodput))
    try:
        if output:
            details = metrics.details(load) if arguments.save_detailed else {}
            results.save(result | details | metadata, output)
    finally:  # neither a full disk nor a closed pipe may cost both copies
        print(results.result_block(result, latencies, percentiles), flush=True)
    if output:
        print(f"Saved to {output.path}", file=sys.stderr)
    _report_failures(result)


def _find_model(arguments: argparse.Namespace, endpoint: "Endpoint") -> "ListedModel":
    import asyncio

    from turnout.bench.serving.client import find_model

    timeout = arguments.ready_check_timeout_sec
    if timeout:
        print(f"Waiting up to {timeout:g} s for the server...", file=sys.stderr)
    name = arguments.served_model_name or arguments.model
    return asyncio.run(find_model(endpoint, name, timeout))


def _run_benchmark(
    arguments: argparse.Namespace,
    endpoint: "Endpoint",
    model_name: str,
    dataset: "DatasetConfig",
    tokenizer: "Tokenizer | None",
) -> "LoadResult":
    """Draws the requests, warms the server up, and sends the timed requests."""
    from turnout.bench.serving.datasets import make_requests
    from turnout.bench.serving.load import arrival_times, run_load
    from turnout.bench.serving.metrics import fill_token_counts
    from turnout.progress import progress_bar

    max_concurrency = arguments.max_concurrency
    show_progress = not arguments.disable_tqdm
    with progress_bar(show_progress, plain=show_progress) as progress:
        on_prepared = partial(progress, "Preparing requests")
        on_prepared(0)
        requests = make_requests(dataset, tokenizer, arguments.num_warmups, on_prepared)
        bodies = [endpoint.body(model_name, request) for request in requests]
        num_timed = len(requests) - arguments.num_warmups
        if arguments.num_warmups:
            _warm_up(endpoint, bodies[num_timed:], max_concurrency, partial(progress, "Warming up"))

        rate = arguments.request_rate
        arrivals = arrival_times(num_timed, rate, arguments.burstiness, dataset.seed)
        on_finished = partial(progress, f"Sending {num_timed:,} requests")
        load = run_load(endpoint, bodies[:num_timed], arrivals, max_concurrency, on_finished)
    finished = [requests[index] for index in range(num_timed) if index not in load.unfinished]
    fill_token_counts(load.results, finished, tokenizer)
    return load


def _warm_up(
    endpoint: "Endpoint",
    bodies: list[bytes],
    max_concurrency: int | None,
    progress: Callable[[float], None],
) -> None:
    """Sends requests that are not timed, and raises if all of them fail."""
    from turnout.bench.serving.load import run_load
    from turnout.bench.serving.metrics import failure_causes

    endpoint = replace(endpoint, request_id_prefix=None)
    load = run_load(endpoint, bodies, [0] * len(bodies), max_concurrency, progress)
    if load.unfinished:
        raise KeyboardInterrupt
    causes = failure_causes(load.results)
    if sum(causes.values()) == len(bodies):
        _print_causes(causes)
        raise RuntimeError("every warm-up request failed")
    for cause, count in causes.items():
        logger.warning("%d of %d warm-up requests failed: %s", count, len(bodies), cause)


def _load_tokenizer(
    arguments: argparse.Namespace, model: str, required: bool
) -> "Tokenizer | None":
    """Returns the tokenizer, or None if it cannot be loaded and the run can go without it."""
    from turnout.checkpoint.files import ModelFiles
    from turnout.prompts.tokenizer import Tokenizer

    if arguments.skip_tokenizer_init:
        return None
    name = arguments.tokenizer or model
    if not Path(name).expanduser().exists():
        name = name.rstrip("/")  # a name on the Hub
    try:
        return Tokenizer(ModelFiles.find(name))
    except ValueError as error:
        if arguments.tokenizer:
            raise
        if required:
            raise ValueError(
                f"random prompts need a tokenizer; name one with --tokenizer: {error}"
            ) from error
        logger.warning("going on without a tokenizer: %s", error)
        return None


def _initial_result(arguments: argparse.Namespace, endpoint: "Endpoint") -> dict[str, Any]:
    """Returns the settings with which the result starts, with None for those not yet known."""
    from turnout.bench.serving.results import FORMAT_VERSION

    backend = arguments.backend or ("openai-chat" if endpoint.chat else "openai")
    return {
        "format_version": FORMAT_VERSION,
        "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": backend,
        "backend": backend,
        "label": arguments.label,
        "model_id": None,
        "tokenizer_id": None,
        "num_prompts": None,
        "request_rate": "inf" if math.isinf(arguments.request_rate) else arguments.request_rate,
        "burstiness": "inf" if math.isinf(arguments.burstiness) else arguments.burstiness,
        "max_concurrency": arguments.max_concurrency,
    }


def _result_file(arguments: argparse.Namespace, model: str, default_name: str) -> OutputFile | None:
    """Returns the file for the result, or None if no flag asks for one."""
    if not any(getattr(arguments, flag) for flag in _FLAGS_THAT_SAVE):
        return None
    name = arguments.result_filename or default_name
    if name.endswith("/"):
        raise ValueError(f"--result-filename {name} names a folder; give that to --result-dir")
    path = Path(arguments.result_dir or "").expanduser() / Path(name).expanduser()
    inputs = model_files(model, arguments.tokenizer) + arguments.parser.config_files
    if arguments.dataset_path:
        inputs.append(Path(arguments.dataset_path).expanduser())
    return OutputFile(path, inputs, append=arguments.append_result)


def _report_failures(result: dict[str, Any]) -> None:
    """Lists why requests failed, and raises if any failed or did not finish."""
    _print_causes(result["failure_causes"])
    if result["interrupted"]:
        message = "interrupted: %d of %d requests had not finished"
        logger.warning(message, result["unfinished"], result["num_prompts"])
        raise KeyboardInterrupt
    if result["failed"]:
        raise RuntimeError(f"{result['failed']} of {result['num_prompts']} requests failed")


def _print_causes(causes: dict[str, int]) -> None:
    for cause, count in list(causes.items())[:_MAX_LISTED_CAUSES]:
        print(f"{count:>6} × {cause}", file=sys.stderr)
    if len(causes) > _MAX_LISTED_CAUSES:
        print(f"{len(causes) - _MAX_LISTED_CAUSES} rarer causes are not listed", file=sys.stderr)
