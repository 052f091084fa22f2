"""`turnout serve`: the OpenAI-compatible server."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from turnout.cli.engine_flags import add_settings, engine_config
from turnout.cli.serve_logging import add_logging_flags, logging_settings, server_logging
from turnout.config.engine import MODEL_HELP
from turnout.config.flags import add_flags, given_flags, json_value
from turnout.config.settings import settings_of
from turnout.server.settings import KEY_VARIABLE, ServerConfig

# vLLM's switches for what Turnout does with no flag.
_NO_EFFECT_SWITCHES = (
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--disable-fastapi-docs",
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags to its parser."""
    parser.set_defaults(run=run)
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    add_flags(parser, settings_of(ServerConfig))
    for flag in _NO_EFFECT_SWITCHES:
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    add_logging_flags(parser)
    add_settings(parser, without=["model"])


def run(arguments: argparse.Namespace) -> None:
    """Checks the flags, and serves until the server is shut down."""
    with server_logging(arguments):
        _serve(arguments)


def _serve(arguments: argparse.Namespace) -> None:
    model = arguments.model_tag or arguments.model
    if not model:
        arguments.parser.error("the following arguments are required: MODEL")
    config = engine_config(arguments, model=model)
    server_config = _server_config(arguments, model)
    media_path = config.allowed_local_media_path
    if media_path and not Path(media_path).expanduser().is_dir():
        raise ValueError(f"allowed_local_media_path is {media_path}, which is not a folder")

    # This is slow to import, so `--help` and the checks above do without it.
    from turnout.server.run import serve

    serve(config, server_config)


def _server_config(arguments: argparse.Namespace, model: str) -> ServerConfig:
    settings = given_flags(arguments, settings_of(ServerConfig))
    settings.setdefault("served_model_name", [model])
    if settings.get("api_key") == []:  # which argparse makes of --api-key=--
        raise ValueError("--api-key has no key")
    if "api_key" not in settings and KEY_VARIABLE in os.environ:
        settings["api_key"] = [_key_from_environment()]
    for name in ("allowed_origins", "allowed_hosts", "allowed_media_domains"):
        if name in settings:
            settings[name] = _parse_list_flag(settings[name])
    origins = settings.get("allowed_origins")
    if isinstance(origins, list):
        # A browser's address bar ends an origin with a slash.
        settings["allowed_origins"] = [str(origin).removesuffix("/") for origin in origins]
    if "chat_template" in settings:
        settings["chat_template"] = _load_chat_template(settings["chat_template"])
    return ServerConfig(**settings, **logging_settings(arguments))


def _key_from_environment() -> str:
    """Returns the API key in the environment.

    An empty one is refused: it is a secret that failed to arrive, not a wish for no key.
    """
    key = os.environ[KEY_VARIABLE]
    if not key.strip():
        raise ValueError(
            f"{KEY_VARIABLE} is empty; give it a key, or unset it to serve without one"
        )
    return key


def _parse_list_flag(words: list[str]) -> object:
    """Returns the values of a flag that takes several words, or as in vLLM one JSON list."""
    if len(words) == 1 and words[0].startswith(('["', '[ "', "[]")):
        with suppress(argparse.ArgumentTypeError):
            return json_value(words[0])
    return words


def _load_chat_template(source_or_path: str) -> str:
    """Returns the Jinja source that `--chat-template` holds or names."""
    from turnout.prompts.template import ChatTemplate

    is_source = "{{" in source_or_path or "{%" in source_or_path
    source = source_or_path if is_source else _read_template_file(source_or_path)
    if not ChatTemplate(source, {}).reads("messages"):
        raise ValueError("the chat template never reads `messages`")
    return source


def _read_template_file(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read the chat template {path}: {cause}") from error
