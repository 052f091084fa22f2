"""`turnout serve`: the OpenAI-compatible server."""

import argparse
import logging
import os
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from turnout.cli.engine_flags import MODEL_HELP, SWITCH, add_engine_flags, count, engine_config, json_value
from turnout.cli.spelling import config_flags, respell
from turnout.server.settings import REASONING_PARSERS, TOOL_CALL_PARSERS, ServerConfig

KEY_VARIABLE = "VLLM_API_KEY"
_AS_BY_DEFAULT = ("--no-verbose", "--trial")  # from `verbose: false` and `trial: true`; there are no such flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    usual = ServerConfig(served_model_name=())
    add = parser.add_argument
    add("model_tag", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add("--model", help=argparse.SUPPRESS)
    add("--config", type=Path, metavar="FILE", help="flags in YAML; the command line overrules them")
    add("--host", help=f"the address to listen on (default {usual.host}, this machine alone)")
    add("--port", type=int, help=f"(default {usual.port}; 0 takes a free one)")
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: MODEL)")
    add("--seed", type=int, metavar="N", help="seeds the requests that have no seed of their own")
    add = parser.add_argument_group("access").add_argument
    add("--api-key", nargs="+", metavar="KEY", help=f"needed for every route but /health (default: ${KEY_VARIABLE})")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    add("--ssl-keyfile", metavar="FILE", help="its private key")
    add("--allowed-origins", nargs="+", metavar="ORIGIN", help="web pages that may call the server (default: none)")
    add("--allowed-media-domains", nargs="+", metavar="HOST", help="hosts to download media from (default: none)")
    add("--allowed-local-media-path", metavar="FOLDER", help="the folder that file: URLs may name (default: none)")
    add = parser.add_argument_group("what a request leaves out").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja file, or its text, in place of the model's")
    add("--default-chat-template-kwargs", type=json_value, metavar="JSON", help='such as {"enable_thinking": false}')
    add("--generation-config", metavar="auto|vllm", help="vllm sets aside the model's recommended sampling")
    add("--override-generation-config", type=json_value, metavar="JSON", help='such as {"temperature": 0.5}')
    add = parser.add_argument_group("limits").add_argument
    for name, meaning in dict(
        max_body_bytes="in a request's body, and again in its downloads",
        max_request_pixels="in a request's images together, before scaling",
        max_request_video_pixels="in the frames that are decoded for a request",
        max_num_queued_reqs="completions that run or wait; more get a 429",
    ).items():
        add(
            f"--{name.replace('_', '-')}", type=count, metavar="N", help=f"{meaning} (default {getattr(usual, name):,})"
        )
    for name, meaning in dict(
        client_timeout=f"drop a client that stops sending or reading (default {usual.client_timeout:g})",
        media_timeout=f"for a request's downloads (default {usual.media_timeout:g})",
        shutdown_timeout="for open requests to finish after SIGTERM (default: no limit)",
    ).items():
        add(f"--{name.replace('_', '-')}", type=float, metavar="SECONDS", help=meaning)
    # vLLM's, for what Turnout does with no flag.
    add("--reasoning-parser", choices=REASONING_PARSERS, help=argparse.SUPPRESS)
    add("--tool-call-parser", choices=TOOL_CALL_PARSERS, help=argparse.SUPPRESS)
    for flag in ("--enable-auto-tool-choice", "--enable-prompt-tokens-details", "--disable-log-requests"):
        add(flag, action="store_const", const=True, help=argparse.SUPPRESS)
    add("--no-enable-log-requests", "--disable-fastapi-docs", action="store_const", const=True, help=argparse.SUPPRESS)
    add("--disable-uvicorn-access-log", **SWITCH, help=argparse.SUPPRESS)
    add_engine_flags(parser, with_model=False)


def run(arguments: argparse.Namespace) -> None:
    if arguments.config:
        _fill_in(arguments)
    if not (model := arguments.model_tag or arguments.model):
        arguments.parser.error("the following arguments are required: MODEL")
    engine, server = engine_config(arguments, model=model), _server_config(arguments, model)
    if (folder := engine.allowed_local_media_path) and not Path(folder).expanduser().is_dir():
        raise ValueError(f"allowed_local_media_path is {folder}, which is not a folder")

    from turnout.server.run import serve

    if server.access_log:
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        logging.getLogger("uvicorn.access").addHandler(logging.StreamHandler(sys.stderr))
    serve(engine, server)


def _fill_in(arguments: argparse.Namespace) -> None:
    words = [word for word in config_flags(arguments.config) if word not in _AS_BY_DEFAULT]
    saved, unknown = arguments.parser.parse_known_args(respell(words))
    if unknown or saved.model_tag:
        raise ValueError(
            f"{arguments.config}: turnout serve does not take {(unknown or [saved.model_tag])[0].partition('=')[0]}"
        )
    for name, value in vars(saved).items():
        if getattr(arguments, name, None) is None and name not in getattr(arguments, "_given", ()):
            setattr(arguments, name, value)
    if saved.verbose:
        arguments.verbose = True
        logging.getLogger("turnout").setLevel(logging.INFO)


def _server_config(arguments: argparse.Namespace, model: str) -> ServerConfig:
    given: dict[str, Any] = {each.name: getattr(arguments, each.name, None) for each in fields(ServerConfig)}
    given["served_model_name"] = arguments.served_model_name or [model]
    given["access_log"] = arguments.verbose and not arguments.disable_uvicorn_access_log
    if not arguments.api_key and os.environ.get(KEY_VARIABLE):
        given["api_key"] = [os.environ[KEY_VARIABLE]]
    for name in ("allowed_origins", "allowed_media_domains"):
        if len(given[name] or ()) == 1 and given[name][0].startswith(('["', '[ "', "[]")):  # vLLM's JSON list
            with suppress(argparse.ArgumentTypeError):
                given[name] = json_value(given[name][0])
    if arguments.chat_template is not None:
        given["chat_template"] = _template(arguments.chat_template)
    return ServerConfig(**{name: value for name, value in given.items() if value is not None})


def _template(given: str) -> str:
    from turnout.prompts.template import ChatTemplate

    try:
        source = given if "{{" in given or "{%" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the chat template {given}: {getattr(error, 'strerror', error)}") from error
    if not ChatTemplate(source, {}).reads("messages"):
        raise ValueError("the chat template never reads `messages`")
    return source
