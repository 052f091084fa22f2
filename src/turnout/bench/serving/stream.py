"""Reads a streamed reply: server-sent events from its bytes, and a request's result from those."""

import codecs
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnout.validation import one_line


class ServerSentEvent(NamedTuple):
    name: str
    data: str


class EventParser:
    """Parses server-sent events from bytes that arrive in blocks of any size.

    Lines are split as bytes: text would also break at U+2028, and a block may end inside a
    character.
    """

    def __init__(self) -> None:
        self._partial_line = b""
        self._ended_with_cr = False
        self._name = b""
        self._data_lines: list[bytes] = []

    def feed(self, block: bytes) -> list[ServerSentEvent]:
        """Returns the events that this block completes."""
        events = []
        for line in self._complete_lines(block):
            key, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            value = value.removeprefix(b" ")
            if not line:
                if self._data_lines:
                    name = self._name.decode(errors="replace")
                    data = b"\n".join(self._data_lines).decode(errors="replace")
                    events.append(ServerSentEvent(name, data))
                self._name = b""
                self._data_lines = []
            elif key == b"data":
                self._data_lines.append(value)
            elif key == b"event":
                self._name = value
            elif key == b"error":  # not in the standard, but llama.cpp has sent it
                self._name = key
                self._data_lines = [value]
        return events

    def _complete_lines(self, block: bytes) -> list[bytes]:
        # A CRLF may be split between two blocks.
        new_bytes = block.removeprefix(b"\n") if self._ended_with_cr else block
        self._ended_with_cr = block.endswith(b"\r")
        buffer = self._partial_line + new_bytes
        lines = buffer.splitlines()
        self._partial_line = b""
        if lines and not buffer.endswith((b"\n", b"\r")):
            self._partial_line = lines.pop()
        return lines


class StreamChunk(NamedTuple):
    """An event that stands for at least one token."""

    time: float
    text: str  # the reply, its reasoning and its tool calls alike
    tokens_so_far: int | None = None  # if the server says so in every chunk


@dataclass
class RequestResult:
    """What became of one request. Its times are seconds on one clock."""

    arrival_time: float  # when it was due; it is sent once the concurrency limit allows
    send_time: float
    end_time: float = 0.0
    chunks: list[StreamChunk] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str = ""

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)


class ReplyReader:
    """Fills in a request's result from its events. A ValueError says why the request failed."""

    def __init__(self, result: RequestResult) -> None:
        self._result = result
        self.done = False  # [DONE] has come, so there is nothing more to read
        self._has_finish_reason = False
        # A chunk with the finish reason and no text, which may or may not stand for a token.
        self._closing_chunk: StreamChunk | None = None

    def read(self, event: ServerSentEvent, now: float) -> None:
        """Records an event that arrived at the time `now`."""
        if event.name == "error":
            raise ValueError(f"error event: {error_message(event.data)}")
        if event.data.strip() == "[DONE]":
            self.done = True
        elif event.name != "ping" and event.data:
            try:
                self._read_chunk(event.data, now)
            except (json.JSONDecodeError, AttributeError, LookupError, TypeError) as error:
                raise ValueError(f"malformed event: {event.data[:200]!r}") from error

    def close(self) -> None:
        """Checks that the stream was whole, and settles which empty chunks stood for tokens."""
        if not self.done and not self._has_finish_reason:
            raise ValueError("the stream was cut short: it had no finish reason and no [DONE]")
        chunks = self._result.chunks
        num_tokens = self._result.output_tokens
        if num_tokens and len(chunks) > num_tokens:  # so some of the empty ones stood for no token
            empty_indices = [index for index, chunk in enumerate(chunks) if not chunk.text]
            for index in reversed(empty_indices[: len(chunks) - num_tokens]):
                del chunks[index]
        if self._closing_chunk is not None and self._closing_chunk_is_a_token():
            chunks.append(self._closing_chunk)
        if not chunks:
            raise ValueError("the stream had no output")

    def _closing_chunk_is_a_token(self) -> bool:
        """Returns whether it is the only chunk, or exactly one token is left for it."""
        chunks = self._result.chunks
        if not chunks:
            return True
        tokens_before = chunks[-1].tokens_so_far or len(chunks)
        return tokens_before + 1 == self._result.output_tokens

    def _read_chunk(self, data: str, now: float) -> None:
        content = json.loads(data)
        if content.get("error") or content.get("object") == "error":
            raise ValueError(f"error event: {error_message(data)}")
        result = self._result
        usage = content.get("usage") or {}
        tokens_so_far = _positive_count(usage.get("completion_tokens"))
        result.input_tokens = _positive_count(usage.get("prompt_tokens")) or result.input_tokens
        result.output_tokens = tokens_so_far or result.output_tokens
        for choice in content.get("choices") or ():
            finish_reason = choice.get("finish_reason")
            text = _choice_text(choice)
            if finish_reason in ("abort", "error"):
                raise ValueError(f"the server gave up: the finish reason is {finish_reason}")
            if finish_reason:
                self._has_finish_reason = True
            if finish_reason and not text:
                if text is not None or not result.chunks:
                    self._closing_chunk = StreamChunk(now, "", tokens_so_far)
            elif text is not None:
                result.chunks.append(StreamChunk(now, text, tokens_so_far))


def error_message(body: str) -> str:
    """Returns the message in an error's JSON, or else its text, as one short line."""
    try:
        message = json.loads(body)
    except ValueError:
        message = body
    for key in ("error", "detail", "message"):
        if isinstance(message, dict) and message.get(key):
            message = message[key]
    return one_line(message)[:300]


def _choice_text(choice: dict[str, Any]) -> str | None:
    """Returns all the text in a choice, or None if it stands for no token.

    A special token, or a part of a character, has an empty text.
    """
    delta = choice.get("delta")
    if delta is None:
        completion = choice.get("text")
        if not isinstance(completion, str | None):
            raise TypeError("a choice's text must be a string")
        return completion
    parts = [delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content")]
    tool_calls = delta.get("tool_calls") or ()
    for tool_call in tool_calls:
        function = tool_call.get("function") or {}
        parts += [function.get("name"), function.get("arguments")]
    text = "".join(part for part in parts if part)
    is_empty_token = delta.get("content") == "" and not delta.get("role")
    return text if text or tool_calls or is_empty_token else None


def _positive_count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
