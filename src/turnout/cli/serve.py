"""`turnout serve`: the OpenAI-compatible server."""

import argparse
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from turnout.cli.engine_flags import add_settings, engine_config
from turnout.cli.flag_checks import add_check
from turnout.cli.serve_logging import add_logging_flags, logging_settings, server_logging
from turnout.config.engine import MODEL_HELP
from turnout.config.flags import add_flags, given_flags, json_value
from turnout.config.nodes import NodeConfig
from turnout.config.settings import build_with_valid, settings_of
from turnout.config.vllm_compat import NoEffectServerSettings, accepted_values, check_arguments
from turnout.config.vllm_switches import parse_boolean
from turnout.config.vllm_tuning import SERVER_TUNING, check_tuning
from turnout.config.vllm_variables import check_limit_variables
from turnout.errors import Problems
from turnout.server.settings import KEY_VARIABLE, ServerConfig

_REDIRECTS_VARIABLE = "VLLM_MEDIA_URL_ALLOW_REDIRECTS"


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags to its parser."""
    parser.set_defaults(run=run)
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    add_flags(parser, settings_of(ServerConfig))
    add_no_effect_switches(parser)
    add_logging_flags(parser)
    add_settings(parser, without=["model"])
    add_flags(parser, settings_of(NodeConfig))
    add_check(parser, _check_server)
    add_check(parser, _read_node_config)


def add_no_effect_switches(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of vLLM's server that Turnout accepts and does not need."""
    add_flags(parser, [*settings_of(NoEffectServerSettings), *SERVER_TUNING])
    add_check(parser, _check_no_effect)


def run(arguments: argparse.Namespace) -> None:
    """Serves until the server is shut down."""
    with server_logging(arguments):
        _serve(arguments)


def _serve(arguments: argparse.Namespace) -> None:
    model = arguments.model_tag or arguments.model
    if not model:
        arguments.parser.error("the following arguments are required: MODEL")
    problems = Problems()
    config = engine_config(arguments, model=model)
    server_config = read_server_config(arguments, problems, **logging_settings(arguments))
    node_config = _read_node_config(arguments, problems)
    problems.raise_if_any()

    # These are slow to import, so `--help` does without them.
    from turnout.distributed.nodes import running_node
    from turnout.server.run import serve

    with running_node(config, node_config):
        serve(config, server_config)


def read_server_config(
    arguments: argparse.Namespace, problems: Problems, **fixed: Any
) -> ServerConfig:
    """Returns the config that the valid flags and `fixed` give, and records the bad flags."""
    settings = given_flags(arguments, settings_of(ServerConfig))
    with problems.collecting():
        if settings.get("api_key") == []:  # which argparse makes of --api-key=--
            raise ValueError("--api-key has no key")
        if "api_key" not in settings | fixed and KEY_VARIABLE in os.environ:
            settings["api_key"] = [_key_from_environment()]
    with problems.collecting():
        allows_redirects = os.environ.get(_REDIRECTS_VARIABLE, "").strip() or "1"
        settings["follow_media_redirects"] = parse_boolean(_REDIRECTS_VARIABLE, allows_redirects)
    check_limit_variables(problems)
    for name in ("allowed_origins", "allowed_hosts", "allowed_media_domains"):
        if name in settings:
            settings[name] = _parse_list_flag(settings[name])
    origins = settings.get("allowed_origins")
    if isinstance(origins, list):
        # A browser's address bar ends an origin with a slash.
        settings["allowed_origins"] = [str(origin).removesuffix("/") for origin in origins]
    if "chat_template" in settings:
        with problems.collecting():
            settings["chat_template"] = _load_chat_template(settings["chat_template"])
    media_path = arguments.allowed_local_media_path
    if media_path and not Path(media_path).expanduser().is_dir():
        problems.messages.append(f"allowed_local_media_path is {media_path}, which is not a folder")

    model = arguments.model_tag or arguments.model or "MODEL"
    return build_with_valid(ServerConfig(served_model_name=[model]), settings | fixed, problems)


def _check_server(arguments: argparse.Namespace, problems: Problems) -> None:
    from turnout.server.browsers import BrowserCheck
    from turnout.server.downloader import Downloader
    from turnout.server.run import check_certificate

    config = read_server_config(arguments, problems)
    for check in (BrowserCheck, Downloader, check_certificate):
        with problems.collecting():
            check(config)


def _check_no_effect(arguments: argparse.Namespace, problems: Problems) -> None:
    accepted = accepted_values(NoEffectServerSettings)
    for name, value in given_flags(arguments, settings_of(NoEffectServerSettings)).items():
        with problems.collecting():
            check_arguments({name: value}, no_effect=accepted)
    for name, value in given_flags(arguments, SERVER_TUNING).items():
        with problems.collecting():
            check_tuning(name, value)


def _read_node_config(arguments: argparse.Namespace, problems: Problems) -> NodeConfig:
    settings = given_flags(arguments, settings_of(NodeConfig))
    config = build_with_valid(NodeConfig(), settings, problems)
    world_size = arguments.tensor_parallel_size
    with problems.collecting():
        config.check_divides(1 if world_size is None else world_size)
    return config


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
