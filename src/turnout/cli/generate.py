"""`turnout generate`: one prompt in, its reply streamed out."""

import argparse
import json
import logging
import os
import secrets
import sys
import time
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.cli.engine_flags import add_engine_flags, engine_config
from turnout.config.allowed_media import ONE
from turnout.config.media import KINDS
from turnout.config.sampling import SamplingParams
from turnout.outputs.delta import Delta
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.parsers.harmony import REASONING_EFFORTS
from turnout.outputs.request_output import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from turnout.llm_engine import LLMEngine
    from turnout.prompts.prompt import Prompt

DEFAULT_MAX_TOKENS = 1024
WITH_REASONING = 16384
_ASK_FOR_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "seed"}
logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the user's message")
    for kind in KINDS:
        about = f"{ONE[kind]} to put before the text; repeatable"
        add(
            f"--{kind}",
            action="append",
            dest="media",
            default=[],
            type=partial(_file, kind),
            metavar="FILE",
            help=about,
        )
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add(
        "--reasoning-effort",
        choices=REASONING_EFFORTS,
        help="how long a model such as gpt-oss reasons",
    )
    add(
        "--json",
        action="store_true",
        help="print one object with the text, token ids and log-probabilities",
    )
    add = parser.add_argument_group(
        "sampling (defaults come from the model's generation config)"
    ).add_argument
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help=f"the longest reply (default {DEFAULT_MAX_TOKENS}; {WITH_REASONING} for gpt-oss)",
    )
    add("--min-tokens", type=int, metavar="N", help="do not stop before this many tokens")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add(
        "--min-p",
        type=float,
        metavar="P",
        help="draw from tokens at least P times as likely as the likeliest",
    )
    add(
        "--repetition-penalty",
        type=float,
        metavar="X",
        help="above 1 discourages tokens of the prompt and the reply",
    )
    add(
        "--presence-penalty",
        type=float,
        metavar="X",
        help="taken from the logit of each token already in the reply",
    )
    add(
        "--frequency-penalty",
        type=float,
        metavar="X",
        help="the same, for each time that it is there",
    )
    add("--seed", type=int, metavar="N", help="makes the reply repeatable")
    add(
        "--stop", action="append", metavar="TEXT", help="end the reply before this text; repeatable"
    )
    add("--ignore-eos", action="store_true", help="go on past the model's end-of-sequence token")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    given: dict[str, Any] = {
        each.name: getattr(arguments, each.name, None) for each in fields(SamplingParams)
    }
    given = {name: value for name, value in given.items() if value is not None}
    defaults: dict[str, Any] = {"max_tokens": None}
    SamplingParams(**(defaults | given))  # a bad value is refused before anything slow happens
    config = engine_config(
        arguments, max_num_seqs=arguments.max_num_seqs or 1, seed=secrets.randbits(64)
    )
    if not arguments.prompt and not arguments.media:
        raise ValueError("the prompt is empty")
    if arguments.raw and arguments.reasoning_effort:
        raise ValueError("--reasoning-effort is read by the chat template, which --raw leaves out")

    from turnout.llm_engine import LLMEngine
    from turnout.progress import progress_bar

    llm_engine = LLMEngine(config, _give_up)
    prompt = _prompt(llm_engine, arguments)
    longest = WITH_REASONING if llm_engine.harmony else DEFAULT_MAX_TOKENS
    defaults = {"max_tokens": longest, **llm_engine.generation.sampling_defaults}
    if _ASK_FOR_SAMPLING.isdisjoint(
        defaults | given
    ):  # which is what such a generation config means to transformers
        defaults["temperature"] = 0
    room = llm_engine.memory.cache_length - len(prompt.token_ids)
    defaults["max_tokens"] = max(min(defaults["max_tokens"], room), arguments.min_tokens or 1)
    params = SamplingParams(**(defaults | given), logprobs=0 if arguments.json else None)
    llm_engine.admission.check(prompt, params)
    with progress_bar(plain=not arguments.json) as progress:
        llm_engine.start(progress)

    start = time.perf_counter()
    (output,) = llm_engine.run([(prompt, params)], _ignore if arguments.json else _Stream())
    reply = output.outputs[0]
    if arguments.json:
        print(json.dumps(_as_json(output) | (_parsed_as_json(reply) if llm_engine.harmony else {})))
    else:
        print(flush=True)
        for call in reply.tool_calls:
            logger.warning(
                "the model called the tool %s with %s", call.name, call.arguments or "no arguments"
            )
    if reply.finish_reason == "error":
        raise ValueError(NOT_FINITE)
    logger.info("%d tokens in %.2f s", len(reply.token_ids), time.perf_counter() - start)
    unanswered = reply.reasoning is not None and not reply.text and not reply.tool_calls
    if (
        reply.finish_reason == "length"
        and (unanswered or arguments.max_tokens is None)
        and not arguments.json
    ):
        cure = "--max-tokens allows more" if len(reply.token_ids) < room else "the context is full"
        when = ", while the model was still reasoning" if unanswered else ""
        logger.warning(
            "the reply was cut off after %d tokens%s: %s", len(reply.token_ids), when, cure
        )


def _give_up(reason: str) -> None:
    """The ranks have ended, and this one is too stuck to raise the error."""
    print(f"\nturnout: error: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


def _prompt(llm_engine: "LLMEngine", arguments: argparse.Namespace) -> "Prompt":
    if arguments.raw:
        return llm_engine.prompts.raw(arguments.prompt, arguments.media)
    variables = (
        {"reasoning_effort": arguments.reasoning_effort} if arguments.reasoning_effort else {}
    )
    if variables and not llm_engine.prompts.template().reads("reasoning_effort"):
        raise ValueError(
            "--reasoning-effort would have no effect: this model's chat template does not read it"
        )
    media = [{"type": kind, kind: path} for kind, path in arguments.media]
    content = [*media, {"type": "text", "text": arguments.prompt}] if media else arguments.prompt
    return llm_engine.prompts.chat(
        [{"role": "user", "content": content}], chat_template_kwargs=variables
    )


def _file(kind: str, text: str) -> tuple[str, Path]:
    if text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("Turnout does not download media; give a file")
    return kind, Path(text)


class _Stream:
    """Reasoning goes to standard error, so that standard output holds only the answer."""

    def __init__(self) -> None:
        self._dim = (
            sys.stderr.isatty()
            and os.environ.get("TERM") != "dumb"
            and not os.environ.get("NO_COLOR")
        )
        self._reasoning = False

    def __call__(self, output: RequestOutput, delta: Delta) -> None:
        if delta.reasoning:
            self._reasoning = True
            # Each piece resets the style, so that Ctrl-C cannot leave the terminal dim.
            piece = f"\x1b[2m{delta.reasoning}\x1b[0m" if self._dim else delta.reasoning
            print(piece, end="", file=sys.stderr, flush=True)
        if self._reasoning and (delta.text or output.finished):
            self._reasoning = False
            print("\n" if delta.text else "", file=sys.stderr, flush=True)
        print(delta.text, end="", flush=True)


def _ignore(output: RequestOutput, delta: Delta) -> None:
    pass


def _as_json(output: RequestOutput) -> dict[str, Any]:
    reply = output.outputs[0]
    return {
        "text": reply.text,
        "prompt_token_ids": output.prompt_token_ids,
        "token_ids": reply.token_ids,
        "logprobs": [
            step[token].logprob
            for step, token in zip(reply.logprobs or [], reply.token_ids, strict=True)
        ],
        "finish_reason": reply.finish_reason,
    }


def _parsed_as_json(reply: CompletionOutput) -> dict[str, Any]:
    return {"reasoning": reply.reasoning, "tool_calls": [asdict(call) for call in reply.tool_calls]}
