"""From flags to an endpoint and a workload. A value for another data set is refused."""

import argparse
import os
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from turnout.bench.serving import metrics
from turnout.bench.serving.client import Endpoint
from turnout.bench.serving.flags import SAMPLING
from turnout.bench.serving.load import Run
from turnout.bench.serving.workload import Workload

_RANDOM, _READ = ("random", "random-mm"), ("sharegpt", "custom", "hf")
# For each flag, the workload's field and the data sets that use it.
_DATASET_FLAGS = {
    "dataset_path": ("dataset_path", _READ),
    "random_input_len": ("input_len", _RANDOM),
    "random_output_len": ("output_len", _RANDOM),
    "random_prefix_len": ("prefix_len", _RANDOM),
    "random_range_ratio": ("range_ratio", _RANDOM),
    "random_mm_base_items_per_request": ("images_per_request", ("random-mm",)),
    "random_mm_num_mm_items_range_ratio": ("images_range_ratio", ("random-mm",)),
    "random_mm_limit_mm_per_prompt": ("image_limit", ("random-mm",)),
    "random_mm_bucket_config": ("image_sizes", ("random-mm",)),
    "sharegpt_output_len": ("output_len", ("sharegpt",)),
    "custom_output_len": ("output_len", ("custom",)),
    "hf_output_len": ("output_len", ("hf",)),
    "hf_name": ("hf_name", ("hf",)),
    "hf_subset": ("hf_subset", ("hf",)),
    "hf_split": ("hf_split", ("hf",)),
}


def read_endpoint(arguments: argparse.Namespace) -> Endpoint:
    url = _url(arguments)
    path = urlsplit(url).path
    chat = path.endswith("/chat/completions")
    if not path.endswith("/completions"):
        raise ValueError(
            f"the endpoint must end in /completions or /chat/completions, but the URL is {url}"
        )
    if arguments.backend and chat != (arguments.backend == "openai-chat"):
        fitting = "openai-chat" if chat else "openai"
        raise ValueError(
            f"--backend {arguments.backend} does not fit the endpoint {path}, which takes {fitting}"
        )
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    headers |= {name.lower(): value for name, value in arguments.header}
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not value.isprintable():
            raise ValueError(
                f"the header {name.split(':')[0]!r} has a character that HTTP does not allow"
            )
    return Endpoint(
        url,
        chat,
        headers,
        _fields(arguments, chat),
        not arguments.insecure,
        arguments.request_id_prefix,
    )


def read_workload(arguments: argparse.Namespace, chat: bool) -> Workload:
    name = arguments.dataset_name
    given: dict[str, Any] = {}
    for flag, (field, users) in _DATASET_FLAGS.items():
        if (value := getattr(arguments, flag)) is not None:
            if name not in users:
                raise ValueError(
                    f"--{flag.replace('_', '-')} is for --dataset-name {' or '.join(users)}, not {name}"
                )
            given[field] = value
    if (
        arguments.output_len
        and given.setdefault("output_len", arguments.output_len) != arguments.output_len
    ):
        raise ValueError(
            f"--output-len is {arguments.output_len}, but the data set's flag says {given['output_len']}"
        )
    if name in _READ and not arguments.dataset_path:
        raise ValueError(f"--dataset-name {name} needs --dataset-path")
    if name in _RANDOM and arguments.num_prompts < 1:
        raise ValueError(f"--num-prompts must be at least 1 with --dataset-name {name}")
    if name == "random-mm" and not chat:
        raise ValueError("--dataset-name random-mm has images, which need --backend openai-chat")
    if arguments.tokenizer and arguments.skip_tokenizer_init:
        raise ValueError("give --tokenizer or --skip-tokenizer-init, not both")
    if name in ("custom", "hf") and not chat and not arguments.skip_chat_template:
        given["template_kwargs"] = arguments.chat_template_kwargs or {}
    elif arguments.chat_template_kwargs and not chat:
        raise ValueError(
            "--chat-template-kwargs was given, but these prompts go through no chat template"
        )
    return Workload(
        name,
        num_prompts=arguments.num_prompts,
        seed=arguments.seed,
        shuffle=not arguments.disable_shuffle,
        oversample=not arguments.no_oversample,
        hf_stream=not arguments.no_stream,
        **given,
    )


def read_metadata(arguments: argparse.Namespace, settings: Collection[str]) -> dict[str, str]:
    """`settings` are the keys that the result has beside its figures."""
    empty = Run(0, 1, [])
    figures = metrics.summarize(
        empty, arguments.percentile_metrics, arguments.metric_percentiles, {}
    )
    for key, _ in arguments.metadata:
        if key in (*settings, *figures, *metrics.details(empty)):
            raise ValueError(f"--metadata {key} would replace a result of that name")
    return dict(arguments.metadata)


def _url(arguments: argparse.Namespace) -> str:
    if arguments.base_url and (arguments.host or arguments.port):
        raise ValueError("give --base-url, or --host and --port, not both")
    host = arguments.host or "127.0.0.1"
    if "/" in host or host.count(":") == 1:
        raise ValueError(
            f"--host {host} must be a name or an address alone; --base-url takes a URL"
        )
    host = f"[{host.strip('[]')}]" if ":" in host else host
    base = (arguments.base_url or f"http://{host}:{arguments.port or 8000}").rstrip("/")
    try:
        parts = urlsplit(base)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must start with http:// or https:// and a host")
    except ValueError as error:
        raise ValueError(f"{base} is not a server's URL: {error}") from error
    default = "v1/chat/completions" if arguments.backend == "openai-chat" else "v1/completions"
    path = (arguments.endpoint or default).strip("/")
    # OpenAI's clients take a base URL that ends in /v1.
    return f"{base.removesuffix('/v1') if path.startswith('v1/') else base}/{path}"


def _fields(arguments: argparse.Namespace, chat: bool) -> dict[str, Any]:
    fields = {
        name: getattr(arguments, name) for name in SAMPLING if getattr(arguments, name) is not None
    }
    if arguments.ignore_eos or arguments.dataset_name in _RANDOM:
        fields["ignore_eos"] = True
    if arguments.logprobs is not None:
        fields |= (
            {"logprobs": True, "top_logprobs": arguments.logprobs}
            if chat
            else {"logprobs": arguments.logprobs}
        )
    if chat and arguments.chat_template_kwargs:
        fields["chat_template_kwargs"] = arguments.chat_template_kwargs
    if arguments.extra_body.get("stream", True) is not True:
        raise ValueError(
            "--extra-body cannot turn streaming off, because tokens are timed as they arrive"
        )
    if arguments.extra_body.get("n") not in (None, 1):
        raise ValueError(
            "--extra-body can only set n to 1, because a request's tokens are timed as one reply"
        )
    return {**fields, **arguments.extra_body}
