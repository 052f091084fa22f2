"""What became of one request, and reading that from its stream of events."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnout.bench.serving.sse import Event
from turnout.validation import one_line


class Chunk(NamedTuple):
    time: float
    text: str  # the reply, its reasoning and its tool calls alike
    tokens_so_far: int | None = None  # if the server says so in every chunk


@dataclass
class Outcome:
    """Times are seconds on one clock."""

    arrived: float  # when it was due; it is sent once there is room under the concurrency limit
    sent: float
    ended: float = 0.0
    chunks: list[Chunk] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str = ""

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)


class StreamReader:
    """Fills in an outcome. A ValueError is the reason why the request failed."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self.done = False  # [DONE] has come, so there is nothing more to read
        self._finished = False
        self._closing: Chunk | None = (
            None  # gives the finish reason and no text, and may or may not be a token
        )

    def read(self, event: Event, now: float) -> None:
        if event.name == "error":
            raise ValueError(f"error event: {error_message(event.data)}")
        if event.data.strip() == "[DONE]":
            self.done = self._finished = True
        elif event.name != "ping" and event.data:
            try:
                self._read_chunk(json.loads(event.data), event.data, now)
            except (json.JSONDecodeError, AttributeError, LookupError, TypeError) as error:
                raise ValueError(f"malformed event: {event.data[:200]!r}") from error

    def close(self) -> None:
        chunks, tokens = self._outcome.chunks, self._outcome.output_tokens
        if not self._finished:
            raise ValueError("the stream was cut short: it had no finish reason and no [DONE]")
        if tokens and len(chunks) > tokens:  # so some of the empty ones stood for no token
            empty = [index for index, chunk in enumerate(chunks) if not chunk.text]
            for index in reversed(empty[: len(chunks) - tokens]):
                del chunks[index]
        if self._closing and (
            not chunks or (chunks[-1].tokens_so_far or len(chunks)) + 1 == tokens
        ):
            chunks.append(self._closing)
        if not chunks:
            raise ValueError("the stream had no output")

    def _read_chunk(self, content: Any, data: str, now: float) -> None:
        if content.get("error") or content.get("object") == "error":
            raise ValueError(f"error event: {error_message(data)}")
        outcome, usage = self._outcome, content.get("usage") or {}
        so_far = _count(usage.get("completion_tokens"))
        outcome.input_tokens = _count(usage.get("prompt_tokens")) or outcome.input_tokens
        outcome.output_tokens = so_far or outcome.output_tokens
        for choice in content.get("choices") or ():
            reason, text = choice.get("finish_reason"), _output(choice)
            if reason in ("abort", "error"):
                raise ValueError(f"the server gave up: the finish reason is {reason}")
            self._finished |= bool(reason)
            if text or (text is not None and not reason):
                outcome.chunks.append(Chunk(now, text, so_far))
            elif reason and (text is not None or not outcome.chunks):
                self._closing = Chunk(now, "", so_far)


def error_message(body: str) -> str:
    """The message in an error's JSON, or else its text, as one short line."""
    try:
        message = json.loads(body)
    except ValueError:
        message = body
    for key in ("error", "detail", "message"):
        if isinstance(message, dict) and message.get(key):
            message = message[key]
    return one_line(message)[:300]


def _output(choice: dict[str, Any]) -> str | None:
    """None if the chunk stands for no token. A special token, or a part of a character, has an empty text."""
    delta = choice.get("delta")
    if delta is None:
        return None if choice.get("text") is None else "".join([choice["text"]])
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    parts = [delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content")]
    text = "".join(
        filter(None, parts + [call.get(key) for call in calls for key in ("name", "arguments")])
    )
    return text if text or calls or (delta.get("content") == "" and not delta.get("role")) else None


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
