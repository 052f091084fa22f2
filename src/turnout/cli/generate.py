"""`turnout generate`: answers one prompt, and streams the reply to the terminal."""

import argparse
import json
import logging
import os
import secrets
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.cli.engine_flags import add_engine_flags, engine_config
from turnout.cli.reply_printer import ReplyPrinter, warn_of_tool_calls
from turnout.cli.sampling_flags import add_sampling_flags, read_sampling_flags
from turnout.config.allowed_media import SINGULAR
from turnout.config.media import MEDIA_KINDS
from turnout.config.reasoning import REASONING_EFFORTS
from turnout.config.sampling import SamplingParams
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.request_output import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from turnout.llm_engine import LLMEngine
    from turnout.outputs.processor import CompletionUpdate
    from turnout.prompts.prompt import Prompt

DEFAULT_MAX_TOKENS = 1024
DEFAULT_MAX_TOKENS_WITH_REASONING = 16384
_RANDOM_SAMPLING_SETTINGS = {"temperature", "top_k", "top_p", "min_p", "seed"}
logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags to its parser."""
    parser.set_defaults(run=run)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the user's message")
    for kind in MEDIA_KINDS:
        parser.add_argument(
            f"--{kind}",
            action="append",
            dest="media",
            default=[],
            type=partial(_parse_media_file, kind),
            metavar="FILE",
            help=f"{SINGULAR[kind]} to put before the text; repeatable",
        )
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt as it is, with no chat template"
    )
    parser.add_argument(
        "--reasoning-effort",
        choices=REASONING_EFFORTS,
        help="how long a model such as gpt-oss reasons",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one object with the text, token ids and log-probabilities",
    )
    default_max_tokens = f"{DEFAULT_MAX_TOKENS}; {DEFAULT_MAX_TOKENS_WITH_REASONING} for gpt-oss"
    add_sampling_flags(parser, default_max_tokens)
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    """Checks the flags and the prompt, loads the model, and prints its reply."""
    sampling_flags = read_sampling_flags(arguments)
    max_num_seqs = arguments.max_num_seqs or 1
    config = engine_config(arguments, max_num_seqs=max_num_seqs, seed=secrets.randbits(64))
    if not arguments.prompt and not arguments.media:
        raise ValueError("the prompt is empty")
    if arguments.raw and arguments.reasoning_effort:
        raise ValueError("--reasoning-effort is read by the chat template, which --raw leaves out")

    # These are slow to import, so `--help` and the checks above do without them.
    from turnout.llm_engine import LLMEngine
    from turnout.progress import progress_bar

    llm_engine = LLMEngine(config, _exit_on_rank_failure)
    prompt = _build_prompt(llm_engine, arguments)
    params = _sampling_params(llm_engine, prompt, sampling_flags, with_logprobs=arguments.json)
    request = llm_engine.make_request(prompt, params)
    num_free_tokens = llm_engine.memory.cache_length - len(prompt.token_ids)
    with progress_bar(plain=not arguments.json) as progress:
        llm_engine.start(progress)

    start_time = time.perf_counter()
    printer = _StreamPrinter(exact=not sys.stdout.isatty())
    (output,) = llm_engine.run([request], None if arguments.json else printer)
    completion = output.outputs[0]
    if arguments.json:
        print(json.dumps(_as_json(output, is_parsed=llm_engine.reply_format.parses_offline)))
    else:
        printer.finish()
        warn_of_tool_calls(completion.tool_calls)
    if completion.finish_reason == "error":
        raise ValueError(NOT_FINITE)
    logger.info("%d tokens in %.2f s", len(completion.token_ids), time.perf_counter() - start_time)
    if completion.finish_reason == "length" and not arguments.json:
        _warn_of_cut_off(completion, num_free_tokens, has_flag=arguments.max_tokens is not None)


def _parse_media_file(kind: str, text: str) -> tuple[str, Path]:
    if text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("Turnout does not download media; give a file")
    return kind, Path(text)


def _sampling_params(
    llm_engine: "LLMEngine", prompt: "Prompt", flags: dict[str, Any], *, with_logprobs: bool
) -> SamplingParams:
    """Returns the flags' settings, and for the rest the generation config's or the command's."""
    settings = {**llm_engine.generation.sampling_defaults, **flags}
    if _RANDOM_SAMPLING_SETTINGS.isdisjoint(settings):
        settings["temperature"] = 0  # which is what such a generation config means to transformers
    if "max_tokens" not in flags:
        reasons = llm_engine.reply_format.parses_offline
        default = DEFAULT_MAX_TOKENS_WITH_REASONING if reasons else DEFAULT_MAX_TOKENS
        settings["max_tokens"] = llm_engine.validator.context_length.default_max_tokens(
            len(prompt.token_ids),
            preferred=settings.get("max_tokens", default),
            min_tokens=flags.get("min_tokens", 0),
        )
    return SamplingParams(**settings, logprobs=0 if with_logprobs else None)


def _build_prompt(llm_engine: "LLMEngine", arguments: argparse.Namespace) -> "Prompt":
    builder = llm_engine.prompts
    if arguments.raw:
        return builder.raw(arguments.prompt, arguments.media)
    if arguments.reasoning_effort:
        template = builder.template()
        if not template.reads("reasoning_effort") and not template.reads("enable_thinking"):
            raise ValueError(
                "--reasoning-effort would have no effect: "
                "this model's chat template does not read it"
            )
    content = arguments.prompt
    if arguments.media:
        media_parts = [{"type": kind, kind: path} for kind, path in arguments.media]
        content = [*media_parts, {"type": "text", "text": arguments.prompt}]
    messages = [{"role": "user", "content": content}]
    return builder.chat(messages, reasoning_effort=arguments.reasoning_effort)


def _exit_on_rank_failure(reason: str) -> None:
    """Exits at once: the other ranks have ended, and this one is too stuck to raise an error."""
    print(f"\nturnout: error: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


class _StreamPrinter(ReplyPrinter):
    """Prints the engine's updates."""

    def __call__(self, update: "CompletionUpdate") -> None:
        self.write(update.delta.reasoning, update.delta.text)


def _as_json(output: RequestOutput, *, is_parsed: bool) -> dict[str, Any]:
    """Returns what `--json` prints. A parsed reply also has reasoning and tool calls."""
    completion = output.outputs[0]
    positions = zip(completion.token_ids, completion.logprobs or [], strict=True)
    result: dict[str, Any] = {
        "text": completion.text,
        "prompt_token_ids": output.prompt_token_ids,
        "token_ids": completion.token_ids,
        "logprobs": [logprobs[token_id].logprob for token_id, logprobs in positions],
        "finish_reason": completion.finish_reason,
    }
    if is_parsed:
        result["reasoning"] = completion.reasoning
        result["tool_calls"] = [asdict(call) for call in completion.tool_calls]
    return result


def _warn_of_cut_off(completion: CompletionOutput, num_free_tokens: int, *, has_flag: bool) -> None:
    """Warns that a reply was cut off, unless --max-tokens asked for it and an answer has begun."""
    has_answer = completion.text or completion.tool_calls
    still_reasoning = completion.reasoning is not None and not has_answer
    if has_flag and not still_reasoning:
        return
    num_tokens = len(completion.token_ids)
    when = ", while the model was still reasoning" if still_reasoning else ""
    hint = "--max-tokens allows more" if num_tokens < num_free_tokens else "the context is full"
    logger.warning("the reply was cut off after %d tokens%s: %s", num_tokens, when, hint)
