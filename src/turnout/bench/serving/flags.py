"""Declares the flags of `turnout bench serve`, under vLLM's names.

This is imported for `--help`, so it loads nothing heavy.
"""

import argparse
import ast
import json
import math
from collections.abc import Callable
from typing import Any

from turnout import validation

DATASETS = ("random", "random-mm", "sharegpt", "custom", "hf")
METRICS = ("ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue")
SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds every flag of the command, in groups."""
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    groups = {
        "server": _add_server_flags,
        "load": _add_load_flags,
        "requests (what is not set is left to the server)": _add_request_flags,
        "data set": _add_dataset_flags,
        "random and random-mm": _add_random_flags,
        "results (each flag from --save-result on saves them)": _add_result_flags,
    }
    for title, add_group_flags in groups.items():
        add_group_flags(parser.add_argument_group(title).add_argument)


def _add_server_flags(add: Callable[..., object]) -> None:
    add(
        "--backend",
        choices=("openai", "vllm", "openai-chat"),
        help="completions (openai, vllm) or chat",
    )
    add(
        "--endpoint",
        metavar="PATH",
        help="default: /v1/completions or /v1/chat/completions, as the backend needs",
    )
    add("--host", help="default: 127.0.0.1")
    add("--port", type=_integer(1, 65535), help="default: 8000")
    add("--base-url", metavar="URL", help="in place of --host and --port")
    add(
        "--header",
        **_KEY_VALUE_LIST,
        help="for every request; OPENAI_API_KEY is sent as a bearer token",
    )
    add("--insecure", action="store_true", help="do not verify the server's certificate")
    add("--model", help="a folder, or a name on the Hugging Face Hub (default: the server's first)")
    add("--served-model-name", metavar="NAME", help="the server's name for it, if that differs")
    add("--tokenizer", help="a folder, or a name on the Hub (default: the model)")
    add("--tokenizer-mode", choices=("auto", "hf"), help="both read tokenizer.json")
    add("--skip-tokenizer-init", action="store_true", help="go without a tokenizer")
    add(
        "--trust-remote-code",
        action="store_true",
        help="has no effect: downloaded code is never run",
    )
    add(
        "--ready-check-timeout-sec",
        type=_number(0),
        default=0,
        metavar="SECONDS",
        help="wait for the server",
    )


def _add_load_flags(add: Callable[..., object]) -> None:
    add(
        "--num-prompts",
        "--num-prompt",
        type=int,
        default=1000,
        metavar="N",
        help="default: 1000; 0 sends every row",
    )
    add(
        "--max-concurrency",
        type=_integer(1),
        metavar="N",
        help="requests in flight (default: no limit)",
    )
    add(
        "--request-rate",
        type=_rate,
        default=math.inf,
        metavar="RATE",
        help="a second (default: inf, all at once)",
    )
    add(
        "--burstiness",
        type=_rate,
        default=1.0,
        metavar="SHAPE",
        help="1 (the default) is Poisson, and inf is even",
    )
    add(
        "--num-warmups",
        type=_integer(0),
        default=0,
        metavar="N",
        help="requests before the clock starts",
    )
    add(
        "--seed",
        type=_integer(0),
        default=0,
        metavar="N",
        help="for the prompts and their times (default: 0)",
    )
    add("--disable-tqdm", action="store_true", help="show no progress")


def _add_request_flags(add: Callable[..., object]) -> None:
    for name in SAMPLING_FIELDS:
        add(f"--{name.replace('_', '-')}", type=int if name == "top_k" else _number(), metavar="N")
    add("--logprobs", type=_integer(0), metavar="N", help="alternatives for each token")
    add(
        "--ignore-eos",
        action="store_true",
        help="generate the whole length; the random data sets always do",
    )
    add(
        "--extra-body",
        type=_json_object,
        default={},
        metavar="JSON",
        help="more fields; null takes one out",
    )
    add(
        "--request-id-prefix",
        metavar="TEXT",
        help="send this and the request's number as X-Request-Id",
    )


def _add_dataset_flags(add: Callable[..., object]) -> None:
    add("--dataset-name", choices=DATASETS, default="random", help="default: random")
    add("--dataset-path", metavar="PATH", help="a file; for hf, also a folder or a name on the Hub")
    add("--output-len", type=_integer(1), metavar="N", help="tokens to ask for, with any data set")
    add(
        "--sharegpt-output-len",
        type=_integer(1),
        metavar="N",
        help="default: as long as the recorded reply",
    )
    add(
        "--custom-output-len",
        type=_custom_length,
        metavar="N",
        help="default: 256; -1 takes a row's output_tokens",
    )
    add(
        "--hf-output-len",
        type=_integer(1),
        metavar="N",
        help="default: 128 with images, 256 without",
    )
    add("--hf-split", metavar="NAME", help="default: train, or test for GSM8K and HumanEval")
    add("--hf-subset", metavar="NAME")
    add("--hf-name", metavar="NAME", help="the Hub's name for a local copy")
    add("--no-stream", action="store_true", help="download the whole hf data set")
    add("--disable-shuffle", action="store_true", help="take rows in their order")
    add("--no-oversample", action="store_true", help="send fewer prompts rather than repeat rows")
    add(
        "--skip-chat-template",
        "--custom-skip-chat-template",
        action="store_true",
        help="send prompts as they are",
    )
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="variables for the chat template",
    )


def _add_random_flags(add: Callable[..., object]) -> None:
    add(
        "--random-input-len",
        "--random-input",
        "--input-len",
        type=_integer(0),
        metavar="N",
        help="default: 1024",
    )
    add(
        "--random-output-len", "--random-output", type=_integer(1), metavar="N", help="default: 128"
    )
    add(
        "--random-prefix-len",
        type=_integer(0),
        metavar="N",
        help="more tokens, with which every prompt starts",
    )
    add(
        "--random-range-ratio",
        type=_range_ratios,
        metavar="SHARE",
        help='lengths vary by this, or {"input":…,"output":…}',
    )
    add(
        "--random-mm-base-items-per-request",
        type=_integer(0),
        metavar="N",
        help="images (default: 1)",
    )
    add(
        "--random-mm-num-mm-items-range-ratio",
        type=_number(0, 1),
        metavar="SHARE",
        help="their number varies by this",
    )
    add(
        "--random-mm-limit-mm-per-prompt",
        type=_image_limit,
        metavar="JSON",
        help='such as {"image": 3}',
    )
    add(
        "--random-mm-bucket-config",
        type=_image_buckets,
        metavar="DICT",
        help="{(height, width, 1): weight, ...}",
    )


def _add_result_flags(add: Callable[..., object]) -> None:
    add(
        "--percentile-metrics",
        type=_metric_names,
        default=METRICS[:3],
        metavar="LIST",
        help="default: ttft,tpot,itl",
    )
    add(
        "--metric-percentiles",
        type=_percentiles,
        default=[99.0],
        metavar="LIST",
        help="default: 99",
    )
    add(
        "--goodput",
        type=_goodput_limit,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME:MS",
        help="as in ttft:200",
    )
    add("--save-result", action="store_true", help="write a JSON file")
    add("--save-detailed", action="store_true", help="with each request's times, text and error")
    add("--append-result", action="store_true", help="as one more line of the file")
    add("--result-dir", metavar="FOLDER")
    add("--result-filename", metavar="FILE")
    add("--label", help="starts the file's name (default: the backend)")
    add("--metadata", **_KEY_VALUE_LIST, help="more entries for the file")


def _argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps a parser so that argparse shows its ValueError's message, and not one of its own."""

    def parse_argument(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_argument


def _try_convert(text: str, kind: type) -> object:
    """Returns the text as a number, or unchanged, so that the range check reports it."""
    try:
        return kind(text)
    except ValueError:
        return text


def _integer(low: int, high: float = math.inf) -> Callable[[str], Any]:
    return _argument_type(lambda text: validation.integer("it", _try_convert(text, int), low, high))


def _number(low: float = -math.inf, high: float = math.inf) -> Callable[[str], Any]:
    return _argument_type(
        lambda text: validation.number("it", _try_convert(text, float), low, high)
    )


@_argument_type
def _rate(text: str) -> float:
    value = _try_convert(text, float)
    return math.inf if value == math.inf else validation.positive("unless it is inf, it", value)


@_argument_type
def _custom_length(text: str) -> int:
    if text == "-1":
        return -1
    return validation.integer("unless it is -1, it", _try_convert(text, int), 1)


@_argument_type
def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return value


@_argument_type
def _key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ValueError("each entry must be KEY=VALUE")  # not shown, since a header may hold a key
    return key.strip(), value.strip()


_KEY_VALUE_LIST = dict(type=_key_value, nargs="*", action="extend", default=[], metavar="KEY=VALUE")


@_argument_type
def _range_ratios(text: str) -> tuple[float, float]:
    """Parses one ratio for both lengths, or a JSON object with one for each."""
    if "{" in text:
        ratios = _json_object(text)
    else:
        ratios = dict.fromkeys(("input", "output"), _try_convert(text, float))
    if set(ratios) != {"input", "output"}:
        raise ValueError('it must have the keys "input" and "output"')
    input_ratio = validation.number("a ratio", ratios["input"], 0, 1)
    output_ratio = validation.number("a ratio", ratios["output"], 0, 1)
    if 1 in (input_ratio, output_ratio):
        raise ValueError("a ratio must be below 1; 0 gives fixed lengths")
    return input_ratio, output_ratio


@_argument_type
def _image_limit(text: str) -> int:
    """Parses the limits by kind. Any limit on video is met, since none is sent."""
    limits = _json_object(text)
    for kind in limits:
        validation.one_of("the medium", kind, ("image", "video"))
    return validation.integer('"image"', limits.get("image", 255), 0)


@_argument_type
def _image_buckets(text: str) -> dict[tuple[int, int], float]:
    """Parses vLLM's {(height, width, frames): weight} into weights by (height, width)."""
    buckets = {}
    try:
        for key, weight in ast.literal_eval(text).items():
            # In JSON, each key is a string.
            height, width, frames = ast.literal_eval(key) if isinstance(key, str) else key
            buckets[height, width, frames] = weight
    except (ValueError, SyntaxError, TypeError, AttributeError) as error:
        raise ValueError(f"{text!r} must look like {{(768, 1024, 1): 1.0}}") from error

    weights = {}
    for bucket, weight in buckets.items():
        height, width, frames = bucket
        if validation.number("a weight", weight, 0) == 0:
            continue
        if frames != 1:
            raise ValueError(f"{bucket} is not one frame, and video is not supported")
        height = validation.integer("a height", height, 1, 16384)
        width = validation.integer("a width", width, 1, 16384)
        weights[height, width] = weight
    if not weights:
        raise ValueError("no bucket has a weight above 0")
    return weights


@_argument_type
def _metric_names(text: str) -> list[str]:
    return [validation.one_of("the metric", name.strip(), METRICS) for name in text.split(",")]


@_argument_type
def _percentiles(text: str) -> list[float]:
    return [
        validation.number("a percentile", _try_convert(part, float), 0, 100)
        for part in text.split(",")
    ]


@_argument_type
def _goodput_limit(text: str) -> tuple[str, float]:
    name, _, limit = text.partition(":")
    validation.one_of("the metric", name, ("ttft", "tpot", "e2el"))
    return name, validation.number(f"{name}'s limit in milliseconds", _try_convert(limit, float), 0)
