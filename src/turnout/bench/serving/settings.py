"""Checks the flags, and turns them into an endpoint and the settings of a data set."""

import argparse
import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from turnout.bench.serving import metrics
from turnout.bench.serving.client import Endpoint
from turnout.bench.serving.datasets import DatasetConfig
from turnout.bench.serving.flags import SAMPLING_FIELDS
from turnout.bench.serving.load import LoadResult

RANDOM_DATASETS = ("random", "random-mm")
_FILE_DATASETS = ("sharegpt", "custom", "hf")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class _DatasetFlag(NamedTuple):
    field: str  # of DatasetConfig
    datasets: tuple[str, ...]  # that use it; with any other, the flag is refused


_DATASET_FLAGS = {
    "dataset_path": _DatasetFlag("dataset_path", _FILE_DATASETS),
    "random_input_len": _DatasetFlag("input_len", RANDOM_DATASETS),
    "random_output_len": _DatasetFlag("output_len", RANDOM_DATASETS),
    "random_prefix_len": _DatasetFlag("prefix_len", RANDOM_DATASETS),
    "random_range_ratio": _DatasetFlag("range_ratio", RANDOM_DATASETS),
    "random_mm_base_items_per_request": _DatasetFlag("images_per_request", ("random-mm",)),
    "random_mm_num_mm_items_range_ratio": _DatasetFlag("images_range_ratio", ("random-mm",)),
    "random_mm_limit_mm_per_prompt": _DatasetFlag("image_limit", ("random-mm",)),
    "random_mm_bucket_config": _DatasetFlag("image_sizes", ("random-mm",)),
    "sharegpt_output_len": _DatasetFlag("output_len", ("sharegpt",)),
    "custom_output_len": _DatasetFlag("output_len", ("custom",)),
    "hf_output_len": _DatasetFlag("output_len", ("hf",)),
    "hf_name": _DatasetFlag("hf_name", ("hf",)),
    "hf_subset": _DatasetFlag("hf_subset", ("hf",)),
    "hf_split": _DatasetFlag("hf_split", ("hf",)),
}


def read_endpoint(arguments: argparse.Namespace) -> Endpoint:
    """Returns the endpoint that the flags describe."""
    url = _read_url(arguments)
    path = urlsplit(url).path
    if not path.endswith("/completions"):
        raise ValueError(
            f"the endpoint must end in /completions or /chat/completions, but the URL is {url}"
        )
    chat = path.endswith("/chat/completions")
    if arguments.backend and chat != (arguments.backend == "openai-chat"):
        expected = "openai-chat" if chat else "openai"
        raise ValueError(
            f"--backend {arguments.backend} does not fit the endpoint {path}, "
            f"which takes {expected}"
        )
    return Endpoint(
        url=url,
        chat=chat,
        headers=_read_headers(arguments),
        extra_body=_read_extra_body(arguments, chat),
        verify=not arguments.insecure,
        request_id_prefix=arguments.request_id_prefix,
    )


def read_dataset_config(arguments: argparse.Namespace, chat: bool) -> DatasetConfig:
    """Returns the settings of the data set. `chat` says whether the endpoint is the chat route."""
    name = arguments.dataset_name
    fields = _read_dataset_flags(arguments)
    if name in _FILE_DATASETS and not arguments.dataset_path:
        raise ValueError(f"--dataset-name {name} needs --dataset-path")
    if name in RANDOM_DATASETS and arguments.num_prompts < 1:
        raise ValueError(f"--num-prompts must be at least 1 with --dataset-name {name}")
    if name == "random-mm" and not chat:
        raise ValueError("--dataset-name random-mm has images, which need --backend openai-chat")
    if arguments.tokenizer and arguments.skip_tokenizer_init:
        raise ValueError("give --tokenizer or --skip-tokenizer-init, not both")
    if name in ("custom", "hf") and not chat and not arguments.skip_chat_template:
        fields["template_kwargs"] = arguments.chat_template_kwargs or {}
    elif arguments.chat_template_kwargs and not chat:
        raise ValueError(
            "--chat-template-kwargs was given, but these prompts go through no chat template"
        )
    return DatasetConfig(
        dataset_name=name,
        num_prompts=arguments.num_prompts,
        seed=arguments.seed,
        shuffle=not arguments.disable_shuffle,
        oversample=not arguments.no_oversample,
        hf_stream=not arguments.no_stream,
        **fields,
    )


def read_metadata(arguments: argparse.Namespace, setting_keys: Collection[str]) -> dict[str, str]:
    """Returns `--metadata`, which may replace neither a figure nor one of `setting_keys`."""
    empty = LoadResult(start_time=0, duration=1, results=[])
    figures = metrics.summarize(
        empty, arguments.percentile_metrics, arguments.metric_percentiles, goodput_limits={}
    )
    reserved_keys = {*setting_keys, *figures, *metrics.details(empty)}
    for key, _ in arguments.metadata:
        if key in reserved_keys:
            raise ValueError(f"--metadata {key} would replace a result of that name")
    return dict(arguments.metadata)


def _read_dataset_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of DatasetConfig that flags for particular data sets give."""
    name = arguments.dataset_name
    fields: dict[str, Any] = {}
    for attribute, flag in _DATASET_FLAGS.items():
        value = getattr(arguments, attribute)
        if value is None:
            continue
        if name not in flag.datasets:
            raise ValueError(
                f"--{attribute.replace('_', '-')} is for "
                f"--dataset-name {' or '.join(flag.datasets)}, not {name}"
            )
        fields[flag.field] = value
    if arguments.output_len:
        fields.setdefault("output_len", arguments.output_len)
        if fields["output_len"] != arguments.output_len:
            raise ValueError(
                f"--output-len is {arguments.output_len}, "
                f"but the data set's flag says {fields['output_len']}"
            )
    return fields


def _read_url(arguments: argparse.Namespace) -> str:
    base_url = _read_base_url(arguments)
    default_path = "v1/chat/completions" if arguments.backend == "openai-chat" else "v1/completions"
    path = (arguments.endpoint or default_path).strip("/")
    if path.startswith("v1/"):  # OpenAI's clients take a base URL that ends in /v1
        base_url = base_url.removesuffix("/v1")
    return f"{base_url}/{path}"


def _read_base_url(arguments: argparse.Namespace) -> str:
    if arguments.base_url and (arguments.host or arguments.port):
        raise ValueError("give --base-url, or --host and --port, not both")
    host = arguments.host or "127.0.0.1"
    if "/" in host or host.count(":") == 1:
        raise ValueError(
            f"--host {host} must be a name or an address alone; --base-url takes a URL"
        )
    if ":" in host:  # IPv6
        host = f"[{host.strip('[]')}]"
    base_url: str = (arguments.base_url or f"http://{host}:{arguments.port or 8000}").rstrip("/")
    try:
        parts = urlsplit(base_url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must start with http:// or https:// and a host")
    except ValueError as error:
        raise ValueError(f"{base_url} is not a server's URL: {error}") from error
    return base_url


def _read_headers(arguments: argparse.Namespace) -> dict[str, str]:
    headers = {}
    api_key = os.environ.get("OPENAI_API_KEY", "").strip()
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"
    headers |= {name.lower(): value for name, value in arguments.header}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
            raise ValueError(
                f"the header {name.split(':')[0]!r} has a character that HTTP does not allow"
            )
    return headers


def _read_extra_body(arguments: argparse.Namespace, chat: bool) -> dict[str, Any]:
    """Returns the fields that flags add to the body of every request."""
    if arguments.extra_body.get("stream", True) is not True:
        raise ValueError(
            "--extra-body cannot turn streaming off, because tokens are timed as they arrive"
        )
    if arguments.extra_body.get("n") not in (None, 1):
        raise ValueError(
            "--extra-body can only set n to 1, because a request's tokens are timed as one reply"
        )
    fields = {}
    for name in SAMPLING_FIELDS:
        if getattr(arguments, name) is not None:
            fields[name] = getattr(arguments, name)
    if arguments.ignore_eos or arguments.dataset_name in RANDOM_DATASETS:
        fields["ignore_eos"] = True
    if arguments.logprobs is not None:
        if chat:
            fields["logprobs"] = True
            fields["top_logprobs"] = arguments.logprobs
        else:
            fields["logprobs"] = arguments.logprobs
    if chat and arguments.chat_template_kwargs:
        fields["chat_template_kwargs"] = arguments.chat_template_kwargs
    return {**fields, **arguments.extra_body}
