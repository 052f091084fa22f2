"""The flags that become an EngineConfig."""

import argparse
import json
from dataclasses import fields
from typing import Any

from turnout.config.engine import DTYPES, LOAD_FORMATS, EngineConfig


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--device", help="auto (the default), cpu, cuda, xpu, npu, or one such as cuda:1")
    add("--dtype", choices=DTYPES, metavar="DTYPE", help="auto (the default), bfloat16, float16 or float32")
    add("--kernels", metavar="LIST", help="override the plan: rope=triton, -triton, -rope.triton or reference")
    parser.add_argument("--verbose", action="store_true", help="log memory use and start-up times; show tracebacks")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    add_device_flags(parser)
    add = parser.add_argument_group("kernels").add_argument
    add("--no-trial", dest="trial", action="store_false", help="go by priority; check and time nothing")
    add("--plan", metavar="FILE", help="use the kernels that `explain --save` wrote; they are checked, but not timed")
    add("--compilation-config", type=_json, metavar="JSON", help='as in vLLM, such as {"custom_ops": ["none"]}')
    add = parser.add_argument_group("engine (limits that are not set fit the model and the memory)").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="has no effect: a checkpoint's code is never run")
    add("--load-format", choices=LOAD_FORMATS, help="dummy makes random weights, for benchmarks")
    add("--quantization", metavar="mxfp4", help="has no effect but to check the checkpoint, which decides")
    add("--enforce-eager", action="store_true", help="do not capture graphs")
    add("--max-model-len", type=int, metavar="N", help="tokens of prompt and reply together")
    add("--max-num-batched-tokens", type=int, metavar="N", help="tokens in one step; a longer prompt takes several")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="of the device's memory (default 0.9, or more if the model needs it)",
    )
    add("--kv-cache-memory-bytes", type=int, metavar="N", help="the KV cache's size, in place of a share")
    add("--limit-mm-per-prompt", type=_json, metavar="JSON", help='such as {"image": 0}, which skips the vision tower')
    add("--mm-processor-kwargs", type=_json, metavar="JSON", help='such as {"max_pixels": 1048576}')


def engine_config(arguments: argparse.Namespace, **settings: Any) -> EngineConfig:
    given: dict[str, Any] = {each.name: getattr(arguments, each.name, None) for each in fields(EngineConfig)}
    return EngineConfig.from_arguments(**(given | settings))


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
