"""The server's settings and limits, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnout.config import checks
from turnout.config.sampling import SamplingParams

MAX_N = 128
MAX_MEDIA = {"image": 999, "video": 16, "audio": 128}  # in a prompt, unless limit_mm_per_prompt says otherwise
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias and stop_token_ids, which the engine reads at every step
MAX_PROMPT_SCORES = 1 << 20  # log-probabilities of a request's prompts
MAX_ALLOWED_TOKENS = 1 << 20  # counted again for each prompt
MAX_TEMPLATE_BYTES = 1 << 20  # of chat_template_kwargs
# vLLM's names for the formats that Turnout recognises by itself.
REASONING_PARSERS = ("qwen3", "deepseek_r1", "openai_gptoss")
TOOL_CALL_PARSERS = ("hermes", "openai")
_OVERRIDABLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    served_model_name: Sequence[str]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: Sequence[str] = field(default=(), repr=False)
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    allowed_origins: Sequence[str] = ()
    allowed_media_domains: Sequence[str] = ()
    chat_template: str | None = None  # Jinja source
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: str | None = None  # these two are only checked
    tool_call_parser: str | None = None
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    max_body_bytes: int = 32 << 20
    max_request_pixels: int = 128_000_000
    max_request_video_pixels: int = 20_000_000_000  # five minutes of 1080p at 30 frames a second
    max_num_queued_reqs: int = 4096
    client_timeout: float = 30.0
    media_timeout: float = 10.0
    shutdown_timeout: float | None = None
    access_log: bool = False

    def __post_init__(self) -> None:
        checks.integer("port", self.port, 0, 65535)
        for name in ("max_body_bytes", "max_request_pixels", "max_request_video_pixels", "max_num_queued_reqs"):
            checks.integer(name, getattr(self, name), 1)
        for name in ("client_timeout", "media_timeout"):
            checks.positive(name, getattr(self, name))
        if self.shutdown_timeout is not None:
            checks.number("shutdown_timeout", self.shutdown_timeout, 0)
        for name in ("served_model_name", "api_key", "allowed_origins", "allowed_media_domains"):
            # An empty key is what `--api-key "$UNSET"` gives, and must not open the server.
            values = getattr(self, name)
            if not isinstance(values, list | tuple) or not all(isinstance(v, str) and v.strip() for v in values):
                raise ValueError(f"{name} must be a list of strings, none of them empty")
        if not self.host:
            raise ValueError("host is empty; 0.0.0.0 listens on every interface")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        for name in ("default_chat_template_kwargs", "override_generation_config"):
            if not isinstance(getattr(self, name), Mapping):
                raise ValueError(f"{name} must be a JSON object")
        checks.one_of("generation_config", self.generation_config, ("auto", "vllm"))
        for key in self.override_generation_config:
            checks.one_of("the override_generation_config key", key, _OVERRIDABLE)
        SamplingParams(**self.sampling_defaults({}))

    def sampling_defaults(self, recommended: Mapping[str, Any]) -> dict[str, Any]:
        """For what a request leaves out, given what the model's generation config recommends."""
        given = {key.replace("max_new_", "max_"): value for key, value in self.override_generation_config.items()}
        return {**(recommended if self.generation_config == "auto" else {}), **given}
