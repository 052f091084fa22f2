"""`turnout run-batch`: answers a file of requests in OpenAI's batch format."""

import argparse
import os
from pathlib import Path

from turnout import validation
from turnout.cli import serve
from turnout.cli.engine_flags import add_settings, engine_config
from turnout.cli.flag_checks import add_check
from turnout.config.engine import MODEL_HELP
from turnout.config.flags import add_flags, whole_number
from turnout.config.settings import settings_of
from turnout.errors import Problems
from turnout.server.settings import ServerConfig

# The server's settings that still mean something with no socket.
_SERVER_SETTINGS = (
    "served_model_name",
    "allowed_media_domains",
    "chat_template",
    "default_chat_template_kwargs",
    "return_tokens_as_token_ids",
    "exclude_tools_when_tool_choice_none",
    "max_body_bytes",
    "max_request_pixels",
    "max_request_video_pixels",
    "max_num_queued_reqs",
    "engine_timeout",
    "reasoning_parser",
    "tool_call_parser",
)
_MIN_INFLIGHT = 512  # twice the largest batch that the engine chooses by itself
_MEDIA_TIMEOUT = 300.0  # longer than the server's, since hundreds of rows download at once


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags to its parser."""
    parser.set_defaults(run=run)
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--model", help="the same as MODEL")
    parser.add_argument(
        "-i",
        "--input-file",
        required=True,
        metavar="FILE",
        help="the requests, one on each line; - is standard input",
    )
    parser.add_argument(
        "-o",
        "--output-file",
        required=True,
        metavar="FILE",
        help="the results, from which the same command resumes; - is standard output",
    )
    parser.add_argument(
        "--max-inflight",
        type=whole_number,
        metavar="N",
        help=f"rows that run or wait (default: {_MIN_INFLIGHT}, or twice --max-num-seqs if more)",
    )
    parser.add_argument("--output-tmp-dir", metavar="FOLDER", help="where the input is copied to")
    parser.add_argument(
        "--media-timeout",
        type=float,
        default=_MEDIA_TIMEOUT,
        metavar="SECONDS",
        help=f"for a row's downloads (default: {_MEDIA_TIMEOUT:g})",
    )
    settings = settings_of(ServerConfig)
    add_flags(parser, (field for field in settings if field.name in _SERVER_SETTINGS))
    serve.add_no_effect_switches(parser)
    add_settings(parser, without=["model"])
    add_check(parser, _read_server_config)
    add_check(parser, _check_job_flags)


def run(arguments: argparse.Namespace) -> None:
    """Runs the job, and exits with its status unless every row was answered."""
    model = arguments.model_tag or arguments.model
    if not model:
        arguments.parser.error("the following arguments are required: --model")
    config = engine_config(arguments, model=model)
    problems = Problems()
    server_config = _read_server_config(arguments, problems)
    problems.raise_if_any()
    max_inflight = arguments.max_inflight
    if max_inflight is None:
        max_inflight = max(2 * (config.max_num_seqs or 0), _MIN_INFLIGHT)

    # This is slow to import, so `--help` and the checks above do without it.
    from turnout.server.batch.job import BatchConfig, run_batch

    batch = BatchConfig(
        input_path=_path(arguments.input_file, dash="/dev/stdin"),
        output_path=_path(arguments.output_file, dash="/dev/stdout"),
        max_inflight=min(max_inflight, server_config.max_num_queued_reqs),
        temp_dir=arguments.output_tmp_dir,
        other_inputs=_other_inputs(arguments),
    )
    status = run_batch(config, server_config, batch)
    if status:
        raise SystemExit(status)


def _read_server_config(arguments: argparse.Namespace, problems: Problems) -> ServerConfig:
    # A key in the environment is for a server that others can reach.
    return serve.read_server_config(arguments, problems, api_key=())


def _check_job_flags(arguments: argparse.Namespace, problems: Problems) -> None:
    files = {"--input-file": arguments.input_file, "--output-file": arguments.output_file}
    for flag, text in files.items():
        if text == "":
            problems.messages.append(f"{flag} is empty")
        elif text and "://" in text:
            problems.messages.append(f"{flag} takes a file or -, not a URL; curl can move the file")
    temp_dir = arguments.output_tmp_dir
    if temp_dir and not Path(temp_dir).is_dir():
        problems.messages.append(f"--output-tmp-dir is {temp_dir}, which is not a folder")
    if arguments.max_inflight is not None:
        validation.integer("--max-inflight", arguments.max_inflight, 1)


def _path(text: str, dash: str) -> Path:
    """Returns the file that a flag names. `dash` is the one that `-` stands for."""
    return Path(dash if text == "-" else text).expanduser()


def _other_inputs(arguments: argparse.Namespace) -> tuple[Path, ...]:
    """Returns the files that other flags name."""
    names = filter(None, [*arguments.parser.config_files, arguments.plan, arguments.chat_template])
    # `Path.is_file` would raise for a template's text, which is too long for a name.
    return tuple(Path(name) for name in names if os.path.isfile(name))  # noqa: PTH113
