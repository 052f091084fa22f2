"""The server's settings and limits, as plain data."""

import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnout.config.settings import check_settings, setting
from turnout.outputs.parsers import reasoning_parser_names, tool_call_parser_names

MAX_N = 128
# In one prompt, unless limit_mm_per_prompt says otherwise.
MAX_MEDIA = {"image": 999, "video": 16, "audio": 128}
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias and stop_token_ids, which the engine reads at every step
MAX_PROMPT_LOGPROBS = 1 << 20  # for all of a request's prompts
MAX_REQUESTED_LOGPROBS = 1 << 13  # logprob_token_ids, counted again for each completion
MAX_ALLOWED_TOKENS = 1 << 20  # counted again for each prompt
ENGINE_TIMEOUT = 45.0  # seconds
KEY_VARIABLE = "VLLM_API_KEY"
_PATH_PREFIX = re.compile(r"(/[^/\\?#%\s]+)*")

# Headings in --help.
ACCESS = "access"
DEFAULTS = "what a request leaves out"
LIMITS = "limits"


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The HTTP server's settings. Each field made by `setting` is a flag of `turnout serve`."""

    served_model_name: Sequence[str] = setting(
        help="what clients call the model (default: MODEL)", metavar="NAME"
    )
    host: str = setting("127.0.0.1", "the address to listen on; 0.0.0.0 is every interface")
    port: int = setting(8000, "0 takes a free one", minimum=0, maximum=65535)
    root_path: str | None = setting(
        None, "the prefix under which a proxy publishes the server, such as /llm", metavar="PATH"
    )

    api_key: Sequence[str] = setting(
        (),
        f"needed for all but the health checks (default: ${KEY_VARIABLE})",
        group=ACCESS,
        metavar="KEY",
        secret=True,
    )
    public_metrics: bool = setting(False, "serve /metrics without the key", group=ACCESS)
    ssl_certfile: str | None = setting(
        None, "serve HTTPS with this certificate", group=ACCESS, metavar="FILE"
    )
    ssl_keyfile: str | None = setting(None, "its private key", group=ACCESS, metavar="FILE")
    allowed_origins: Sequence[str] = setting(
        (), "web pages that may call the server (default: none)", group=ACCESS, metavar="ORIGIN"
    )
    allowed_hosts: Sequence[str] = setting(
        (),
        "names besides localhost that clients may use, such as a reverse proxy's",
        group=ACCESS,
        metavar="HOST",
    )
    allowed_media_domains: Sequence[str] = setting(
        (), "hosts to download media from (default: none)", group=ACCESS, metavar="HOST"
    )
    enable_tokenizer_info_endpoint: bool = setting(
        False, "serve /tokenizer_info, which shows the chat template", group=ACCESS
    )

    # The flag takes a file too. The field holds the Jinja source.
    chat_template: str | None = setting(
        None, "a Jinja file, or its text, in place of the model's", group=DEFAULTS, metavar="FILE"
    )
    default_chat_template_kwargs: Mapping[str, Any] = setting(
        {}, 'such as {"enable_thinking": false}', group=DEFAULTS
    )
    return_tokens_as_token_ids: bool = setting(
        False, "write tokens as token_id:N in log-probabilities", group=DEFAULTS
    )
    enable_force_include_usage: bool = setting(
        False, "put the usage in every chunk of a chat or completion stream", group=DEFAULTS
    )
    enable_prompt_tokens_details: bool = setting(
        False, "count cache writes apart from input_tokens in /v1/messages", group=DEFAULTS
    )
    enable_per_request_metrics: bool = setting(
        False, "put the timings of a chat or completion in its response", group=DEFAULTS
    )
    exclude_tools_when_tool_choice_none: bool = setting(
        False, "leave the tools out of a prompt whose tool_choice is none", group=DEFAULTS
    )

    max_body_bytes: int = setting(
        32 << 20, "in a request's body, and again in its downloads", group=LIMITS, minimum=1
    )
    max_request_pixels: int = setting(
        128_000_000, "in a request's images together, before scaling", group=LIMITS, minimum=1
    )
    # Five minutes of 1080p at 30 frames a second.
    max_request_video_pixels: int = setting(
        20_000_000_000, "in the frames that are decoded for a request", group=LIMITS, minimum=1
    )
    max_num_queued_reqs: int = setting(
        4096, "completions that run or wait; more get a 429", group=LIMITS, minimum=1
    )
    client_timeout: float = setting(
        30.0,
        "drop a client that stops sending or reading",
        group=LIMITS,
        positive=True,
        metavar="SECONDS",
    )
    media_timeout: float = setting(
        10.0, "for a request's downloads", group=LIMITS, positive=True, metavar="SECONDS"
    )
    engine_timeout: float | None = setting(
        None,
        "end the server if the engine makes no progress "
        f"(default: {ENGINE_TIMEOUT:g}, or the ranks' timeout)",
        group=LIMITS,
        minimum=2,
        metavar="SECONDS",
    )
    shutdown_timeout: float | None = setting(
        None,
        "for open requests after SIGTERM (default: no limit)",
        group=LIMITS,
        minimum=0,
        metavar="SECONDS",
    )

    # Turnout recognises a reply's format by itself, so these two are only checked.
    reasoning_parser: str | None = setting(None, choices=reasoning_parser_names())
    tool_call_parser: str | None = setting(None, choices=tool_call_parser_names())

    follow_media_redirects: bool = True  # from a variable, as in vLLM

    # `cli/serve_logging.py` sets these.
    access_log: bool = False
    unlogged_paths: Sequence[str] = ()  # which the access log leaves out
    log_stats_interval: float | None = None  # seconds

    def __post_init__(self) -> None:
        check_settings(self)  # which refuses the empty key that `--api-key "$UNSET"` gives
        if not self.host:
            raise ValueError("host is empty; 0.0.0.0 listens on every interface")
        if self.ssl_certfile == "":
            raise ValueError("ssl_certfile is empty; leave it out to serve plain HTTP")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        if not _PATH_PREFIX.fullmatch(self.path_prefix):
            raise ValueError(
                f"root_path must be a URL's path, such as /llm, not {self.root_path!r}"
            )

    @property
    def path_prefix(self) -> str:
        """`root_path` with a slash before it and none after it, or "" if there is none."""
        return f"/{(self.root_path or '').strip('/')}".removesuffix("/")

    @property
    def address_family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def serves(self, name: str) -> bool:
        """Returns whether a request may call the model by this name.

        A shell completes a folder's name with a slash, which a client need not repeat.
        """
        return name.rstrip("/") in [served.rstrip("/") for served in self.served_model_name]

    def listen_error(self, cause: OSError) -> ValueError:
        """Returns the error for a host that cannot be resolved, or a port that cannot be bound."""
        return ValueError(f"cannot listen on {self.host} port {self.port}: {cause.strerror}")
