"""The flags that become an EngineConfig. One that is not given is None."""

import argparse
import json
import re
from dataclasses import fields
from typing import Any

from turnout.config.engine import DTYPES, LOAD_FORMATS, EngineConfig

MODEL_HELP = "a folder, or a name on the Hugging Face Hub"
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
# vLLM's, with their types. EngineConfig accepts each at the value that asks for what Turnout does anyway.
_WITHOUT_EFFECT: dict[str, dict[str, Any]] = {
    "--pipeline-parallel-size -pp": {"type": int},
    "--data-parallel-size -dp": {"type": int},
    "--distributed-executor-backend": {},
    "--disable-custom-all-reduce": SWITCH,
    "--enable-expert-parallel": SWITCH,
    "--kv-cache-dtype": {},
    "--tokenizer": {},
    "--tokenizer-mode": {},
    "--runner": {},
    "--cpu-offload-gb": {"type": float},
    "--mm-processor-cache-gb": {"type": float},
    "--mm-encoder-tp-mode": {},
    "--enable-chunked-prefill": SWITCH,
    "--disable-log-stats": SWITCH,
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--device", help="auto (the default), cpu, cuda, xpu, npu, or one such as cuda:1")
    add("--dtype", choices=DTYPES, metavar="DTYPE", help="auto (the default), bfloat16, float16 or float32")
    add("--kernels", metavar="LIST", help="override the plan: rope=triton, -triton, -rope.triton or reference")
    parser.add_argument("--verbose", action="store_true", help="log memory use and start-up times; show tracebacks")


def add_engine_flags(parser: argparse.ArgumentParser, with_model: bool = True) -> None:
    if with_model:
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_device_flags(parser)
    add = parser.add_argument_group(
        "several devices (on several machines, run the command under torchrun)"
    ).add_argument
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="split the model over N processes and devices")
    add(
        "--distributed-timeout-seconds", type=float, metavar="S", help="a rank that hangs so long ends all (default 60)"
    )
    add = parser.add_argument_group("kernels").add_argument
    add("--no-trial", dest="trial", action="store_const", const=False, help="go by priority; check and time nothing")
    add("--plan", metavar="FILE", help="use the kernels that `explain --save` wrote; they are checked, but not timed")
    add("--compilation-config", type=json_value, metavar="JSON", help='as in vLLM, such as {"custom_ops": ["none"]}')
    add = parser.add_argument_group("engine (limits that are not set fit the model and the memory)").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--trust-remote-code", **SWITCH, help="has no effect: a checkpoint's code is never run")
    add("--load-format", choices=LOAD_FORMATS, help="dummy makes random weights, for benchmarks")
    add("--quantization", "-q", metavar="mxfp4", help="has no effect but to check the checkpoint, which decides")
    add("--enforce-eager", **SWITCH, help="do not capture graphs")
    add("--async-scheduling", **SWITCH, help="prepare each step while the last one runs (default: on a GPU)")
    add("--enable-prefix-caching", **SWITCH, help="reuse the cache of a prompt's start (default: on)")
    add("--max-model-len", type=_length, metavar="N", help="tokens of prompt and reply together, such as 32K")
    add("--max-num-seqs", type=count, metavar="N", help="sequences in one step")
    add("--max-num-batched-tokens", type=count, metavar="N", help="tokens in one step; a longer prompt takes several")
    add("--max-logprobs", type=int, metavar="N", help="the likeliest tokens that a request may ask for (default 20)")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="of the device's memory (default 0.9, or more if the model needs it)",
    )
    add("--kv-cache-memory-bytes", type=count, metavar="N", help="the KV cache's size, in place of a share")
    add("--block-size", type=int, metavar="N", help="tokens in a block of the KV cache (default 16)")
    add("--limit-mm-per-prompt", type=_limits, metavar="JSON", help='such as {"image": 4, "video": 1, "audio": 0}')
    add("--mm-processor-kwargs", type=json_value, metavar="JSON", help='such as {"max_pixels": 1048576, "fps": 1}')
    add("--media-io-kwargs", type=json_value, metavar="JSON", help='such as {"video": {"num_frames": 32}}')
    for flags, options in _WITHOUT_EFFECT.items():
        add(*flags.split(), **options, help=argparse.SUPPRESS)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """As arguments of `LLM`."""
    names = [each.name for each in fields(EngineConfig)]
    names += [flags.split()[0][2:].replace("-", "_") for flags in _WITHOUT_EFFECT]
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def engine_config(arguments: argparse.Namespace, **settings: Any) -> EngineConfig:
    return EngineConfig.from_arguments(**(given_settings(arguments) | settings))


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def count(text: str) -> int:
    """As in vLLM, 1k is 1,000 and 1K is 1,024."""
    if not (found := re.fullmatch(r"(-?\d{1,18})(?:(\.\d+)?([kmgKMG]))?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or one such as 32k or 32K")
    return round(float(found[1] + (found[2] or "")) * _UNITS[found[3] or ""])


def _length(text: str) -> int | None:
    return None if text in ("auto", "-1") else count(text)


def _limits(text: str) -> Any:
    """JSON, or vLLM's older image=2,video=0."""
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):
        return {kind: int(number) for kind, number in (item.split("=") for item in text.split(","))}
    return json_value(text)
