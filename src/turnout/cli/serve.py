"""`turnout serve`: the OpenAI-compatible server."""

import argparse
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from turnout.cli.engine_flags import add_settings, engine_config
from turnout.config.engine import MODEL_HELP
from turnout.config.flags import add_flags, given_flags, json_value
from turnout.config.settings import settings_of
from turnout.server.settings import KEY_VARIABLE, ServerConfig

# vLLM's switches for what Turnout does with no flag.
_NO_EFFECT_SWITCHES = (
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--disable-log-requests",
    "--no-enable-log-requests",
    "--disable-fastapi-docs",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    add_flags(parser, settings_of(ServerConfig))
    for flag in _NO_EFFECT_SWITCHES:
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--disable-uvicorn-access-log",
        action=argparse.BooleanOptionalAction,
        help=argparse.SUPPRESS,
    )
    add_settings(parser, without=["model"])


def run(arguments: argparse.Namespace) -> None:
    model = arguments.model_tag or arguments.model
    if not model:
        arguments.parser.error("the following arguments are required: MODEL")
    engine = engine_config(arguments, model=model)
    server = _server_config(arguments, model)
    folder = engine.allowed_local_media_path
    if folder and not Path(folder).expanduser().is_dir():
        raise ValueError(f"allowed_local_media_path is {folder}, which is not a folder")

    from turnout.server.run import serve

    if server.access_log:
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        logging.getLogger("uvicorn.access").addHandler(logging.StreamHandler(sys.stderr))
    serve(engine, server)


def _server_config(arguments: argparse.Namespace, model: str) -> ServerConfig:
    given = given_flags(arguments, settings_of(ServerConfig))
    given.setdefault("served_model_name", [model])
    if given.get("api_key") == []:  # which argparse makes of --api-key=--
        raise ValueError("--api-key has no key")
    if "api_key" not in given and KEY_VARIABLE in os.environ:
        given["api_key"] = [_key_from_environment()]
    for name in ("allowed_origins", "allowed_hosts", "allowed_media_domains"):
        if name in given:
            given[name] = _list_of_words(given[name])
    if isinstance(
        given.get("allowed_origins"), list
    ):  # a browser's address bar ends an origin with a slash
        given["allowed_origins"] = [
            str(origin).removesuffix("/") for origin in given["allowed_origins"]
        ]
    if "chat_template" in given:
        given["chat_template"] = _template(given["chat_template"])
    return ServerConfig(
        **given, access_log=arguments.verbose and not arguments.disable_uvicorn_access_log
    )


def _key_from_environment() -> str:
    """Returns the key in the variable. An empty one is a secret that failed to arrive, not a wish for no key."""
    key = os.environ[KEY_VARIABLE]
    if not key.strip():
        raise ValueError(
            f"{KEY_VARIABLE} is empty; give it a key, or unset it to serve without one"
        )
    return key


def _list_of_words(words: list[str]) -> object:
    """Reads the words of a flag that vLLM takes as one JSON list."""
    if len(words) == 1 and words[0].startswith(('["', '[ "', "[]")):
        with suppress(argparse.ArgumentTypeError):
            return json_value(words[0])
    return words


def _template(given: str) -> str:
    from turnout.prompts.template import ChatTemplate

    try:
        source = (
            given
            if "{{" in given or "{%" in given
            else Path(given).expanduser().read_text(encoding="utf-8-sig")
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot read the chat template {given}: {getattr(error, 'strerror', error)}"
        ) from error
    if not ChatTemplate(source, {}).reads("messages"):
        raise ValueError("the chat template never reads `messages`")
    return source
