"""The messages between the HTTP process and the engine's process."""

import itertools
from collections.abc import Iterator
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.engine.reply_rules import NO_RULES, ReplyRules
from turnout.engine.request_validator import RequestValidator
from turnout.outputs.events import SchedulerStats, TokenEvent
from turnout.outputs.parse_options import ParseOptions
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.prompt import Prompt
from turnout.structured_output.compiler import GrammarSpec

_event_to_tuple = attrgetter(*(field.name for field in fields(TokenEvent)))


class EngineRequest(NamedTuple):
    """One prompt, checked and ready for the engine."""

    prompt: Prompt
    params: SamplingParams
    parse_options: ParseOptions
    grammar: GrammarSpec | None = None
    rules: ReplyRules = NO_RULES
    priority: int = 0


# From the HTTP process to the engine.


class Start(NamedTuple):
    """The first message, which says what to load."""

    config: EngineConfig
    log_level: int


class AddRequest(NamedTuple):
    """Asks for the completions of one prompt. The HTTP process parses them itself."""

    request_id: str
    prompt: Prompt
    params: SamplingParams
    grammar: GrammarSpec | None
    rules: ReplyRules = NO_RULES
    priority: int = 0
    http_request_id: str = ""  # for the log


class AbortCompletion(NamedTuple):
    """Ends one completion, unless it has ended."""

    request_id: str
    completion_index: int


class Quit(NamedTuple):
    """The server is done, which the other ranks must not take for a death."""


# From the engine to the HTTP process.


class StartupProgress(NamedTuple):
    """How far start-up has come."""

    phase: str
    done: float  # from 0 to 1


class Ready(NamedTuple):
    """The engine has started. This holds all that it takes to check a request without it."""

    prompts: PromptBuilder
    validator: RequestValidator
    sampling_defaults: dict[str, Any]
    plan: dict[str, Any]
    host_memory: int  # bytes
    prefix_block_size: int | None = None  # in tokens, or None if prefixes are not cached
    scheduling_policy: str = "auto"


class StepOutput(NamedTuple):
    """The token events of one step, and the engine's load after it."""

    packed_events: list[tuple[Any, ...]]  # a tuple pickles ten times as fast as a `TokenEvent`
    stats: SchedulerStats
    num_received: int  # completions that the engine has added or rejected since it started

    @classmethod
    def pack(
        cls, events: list[TokenEvent], stats: SchedulerStats, num_received: int
    ) -> "StepOutput":
        return cls(list(map(_event_to_tuple, events)), stats, num_received)

    def events(self) -> Iterator[TokenEvent]:
        return itertools.starmap(TokenEvent, self.packed_events)


class GrammarRefused(NamedTuple):
    """A request's grammar cannot be enforced."""

    request_id: str
    reason: str


class RequestFailed(NamedTuple):
    """A fault in Turnout has ended one request, and has been logged."""

    request_id: str
    error_name: str


class Log(NamedTuple):
    """A log record, for the HTTP process to write."""

    level: int
    message: str
    http_request_id: str


class Heartbeat(NamedTuple):
    """A sign of life, which a thread sends at a steady pace whatever the engine is doing."""

    busy: bool = False  # the engine has work
    progress: int = 0  # steps and kernel calls so far
    cpu_seconds: float = 0.0  # that the process has used
    allowed_cpu_seconds: float = 0.0  # that the kernel which is running may rightly use


class Terminated(NamedTuple):
    """The engine or one of its ranks got SIGTERM. It works on, so that the server can drain."""

    process_name: str


class SettingsRefused(NamedTuple):
    """The engine cannot start with these settings, and its process is about to exit."""

    reasons: list[str]


class EngineFailed(NamedTuple):
    """The engine cannot go on, and its process is about to exit."""

    reason: str
