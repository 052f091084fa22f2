"""`turnout chat`: a conversation in the terminal, with a model that it loads or with a server."""

import argparse
import asyncio
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from turnout.cli.engine_flags import add_settings, engine_config, given_settings
from turnout.cli.sampling_flags import add_sampling_flags, read_sampling_flags
from turnout.config.engine import MODEL_HELP
from turnout.config.reasoning import REASONING_EFFORTS
from turnout.server.settings import ServerConfig

if TYPE_CHECKING:
    from turnout.cli.chat_client import ChatClient

DEFAULT_URL = "http://localhost:8000/v1"
_KEY_VARIABLE = "OPENAI_API_KEY"
_SERVER_FLAGS = ("url", "model_name", "api_key")


class _Peer(NamedTuple):
    """What answers the messages."""

    client: "ChatClient"
    model_name: str
    check_engine: Callable[[], None] = lambda: None


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags to its parser."""
    parser.set_defaults(run=run)
    parser.conflict_handler = "resolve"  # -q is --quick here, as in vLLM, and not --quantization
    about = f"{MODEL_HELP}; without it, the chat is with a running server"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=about)
    server = parser.add_argument_group("a running server")
    server.add_argument("--url", help=f"its OpenAI API (default: {DEFAULT_URL})")
    server.add_argument("--model-name", metavar="NAME", help="(default: the first that it lists)")
    server.add_argument("--api-key", metavar="KEY", help=f"(default: ${_KEY_VARIABLE})")
    add_sampling_flags(parser, default_max_tokens="as much as fits")
    add_settings(parser, without=("model", "seed", "allowed_local_media_path"))
    chat = parser.add_argument_group("the conversation")
    chat.add_argument("--system-prompt", metavar="TEXT", help="its first message")
    chat.add_argument("-q", "--quick", metavar="MESSAGE", help="answer this message, and exit")
    chat.add_argument(
        "--reasoning-effort", choices=REASONING_EFFORTS, help="how long the model reasons"
    )
    chat.add_argument("--stats", action="store_true", help="show the speed of each reply")


def run(arguments: argparse.Namespace) -> None:
    """Checks the flags, finds or loads the model, and chats until the input ends."""
    fields = read_sampling_flags(arguments)
    if arguments.reasoning_effort:
        fields["reasoning_effort"] = arguments.reasoning_effort
    if arguments.quick is not None and not arguments.quick.strip():
        raise ValueError("the message of --quick is empty")
    _check_flags_agree(arguments)

    # This is slow to import, so `--help` and the checks above do without it.
    from turnout.cli.chat_session import ChatSession

    open_peer = _load_model if arguments.model else _find_server
    # The loop runs only during a reply. Ctrl-C then cancels the request, which frees its blocks.
    with asyncio.Runner() as runner, open_peer(arguments, runner) as peer:
        session = ChatSession(
            peer.client,
            runner,
            fields | {"model": peer.model_name},
            system_prompt=arguments.system_prompt,
            shows_stats=arguments.stats,
            check_engine=peer.check_engine,
        )
        if arguments.quick is not None:
            session.ask(arguments.quick)
        elif sys.stdin.isatty():
            session.run_interactive()
        elif not session.run_piped():
            raise SystemExit(1)


def base_url(text: str | None) -> str:
    """Returns the API's base for a value of --url. A bare server's address gets /v1."""
    url = (DEFAULT_URL if text is None else text).rstrip("/").removesuffix("/chat/completions")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"--url must be a URL such as {DEFAULT_URL}, not {text!r}")
    return url if parts.path else f"{url}/v1"


def _check_flags_agree(arguments: argparse.Namespace) -> None:
    """Refuses a server's flags together with MODEL, and the engine's flags without it."""
    if arguments.model == "":  # as an unset variable gives
        arguments.parser.error("MODEL is empty")
    if arguments.model:
        names = [name for name in _SERVER_FLAGS if getattr(arguments, name) is not None]
        problem = "is for a running server, but MODEL is loaded here; give one of them"
    else:
        names = [name for name in given_settings(arguments) if name != "seed"]
        problem = "needs MODEL; a running server has its own settings"
    if names:
        arguments.parser.error(f"--{names[0].replace('_', '-')} {problem}")


@contextmanager
def _find_server(arguments: argparse.Namespace, runner: asyncio.Runner) -> Iterator[_Peer]:
    from turnout.cli.chat_client import RemoteClient

    api_key = arguments.api_key or os.environ.get(_KEY_VARIABLE, "")
    client = RemoteClient(base_url(arguments.url), api_key.strip())
    yield _Peer(client, arguments.model_name or runner.run(client.first_model()))


@contextmanager
def _load_model(arguments: argparse.Namespace, runner: asyncio.Runner) -> Iterator[_Peer]:
    """Starts the server's engine and app with no socket, so that replies are the server's."""
    from turnout.cli.chat_client import LocalClient
    from turnout.distributed.worker_process import run_worker_unless_driver
    from turnout.server.asgi_client import quiet_request_log
    from turnout.server.startup import start_service

    max_num_seqs = arguments.max_num_seqs or 1
    config = engine_config(arguments, max_num_seqs=max_num_seqs, seed=secrets.randbits(64))
    run_worker_unless_driver(config)
    server_config = ServerConfig(served_model_name=[arguments.model])
    with start_service(config, server_config) as service, quiet_request_log():
        runner.run(service.connect())
        output_handler = service.engine.output_handler

        def check_engine() -> None:
            if output_handler.done():
                raise RuntimeError(output_handler.result())

        try:
            yield _Peer(LocalClient(service.app), service.model.name, check_engine)
        finally:
            service.engine.shutdown()
