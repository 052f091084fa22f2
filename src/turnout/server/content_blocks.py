"""Splits a completion into content blocks: runs of reasoning or of text, and tool calls.

Anthropic's content blocks and the output items of OpenAI's Responses API are both such a list. They
keep the order in which the model wrote them, and a stream closes each before it opens the next.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from turnout.outputs.delta import Delta
from turnout.outputs.processor import CompletionUpdate
from turnout.server.output_collector import CompletionState

BlockKind = Literal["reasoning", "text", "tool_call"]
ReasoningPlace = Literal["in_order", "last", "left_out"]


@dataclass(slots=True)
class ContentBlock:
    """Reasoning, text, or one tool call, whose text is its arguments."""

    index: int
    kind: BlockKind
    tool_name: str = ""
    is_cut_off: bool = False  # the token limit ended the completion in this block
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    """The start of a block, more of its text, or its end."""

    type: Literal["start", "delta", "stop"]
    block: ContentBlock
    text: str = ""


class BlockSplitter:
    """Builds one completion's `blocks` from its updates."""

    def __init__(self, reasoning: ReasoningPlace = "in_order") -> None:
        self.blocks: list[ContentBlock] = []
        self._reasoning_place = reasoning
        self._last_reasoning: list[str] = []
        # Reasoning and text wait here while a tool call is open, since it may get more arguments.
        self._pending = Delta(0)

    def add(self, update: CompletionUpdate) -> Iterator[BlockEvent]:
        """Adds an update to the blocks, and yields each change just after it is made."""
        delta = update.delta
        self._pending.text += delta.text
        if self._reasoning_place == "in_order":
            self._pending.reasoning += delta.reasoning
        elif self._reasoning_place == "last":
            self._last_reasoning.append(delta.reasoning)

        is_cut_off = update.finish_reason == "length"
        arguments = ""  # of the open call, which are added once it is known whether they are last
        for call in delta.tool_calls:
            if call.name:
                yield from self._append(arguments)
                yield from self._flush_pending()
                yield from self._start("tool_call", call.name)
            arguments = call.arguments
        is_in_call = self._open_kind == "tool_call"
        if is_cut_off and is_in_call and not (self._pending.text or self._pending.reasoning):
            arguments = _left_open(self.blocks[-1].text, arguments)
        yield from self._append(arguments)

        is_last = update.finish_reason is not None
        if is_last or not is_in_call:
            yield from self._flush_pending()
        if is_last:
            yield from self._write("reasoning", "".join(self._last_reasoning))
        if is_last and self.blocks:
            self.blocks[-1].is_cut_off = is_cut_off
            yield BlockEvent("stop", self.blocks[-1])

    @property
    def _open_kind(self) -> BlockKind | None:
        return self.blocks[-1].kind if self.blocks else None

    def _flush_pending(self) -> Iterator[BlockEvent]:
        pending = self._pending
        self._pending = Delta(0)
        yield from self._write("reasoning", pending.reasoning)
        yield from self._write("text", pending.text)

    def _write(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if not text:
            return
        if self._open_kind != kind:
            yield from self._start(kind)
        yield from self._append(text)

    def _start(self, kind: BlockKind, tool_name: str = "") -> Iterator[BlockEvent]:
        if self.blocks:
            yield BlockEvent("stop", self.blocks[-1])
        self.blocks.append(ContentBlock(len(self.blocks), kind, tool_name))
        yield BlockEvent("start", self.blocks[-1])

    def _append(self, text: str) -> Iterator[BlockEvent]:
        if text:
            self.blocks[-1].pieces.append(text)
            yield BlockEvent("delta", self.blocks[-1], text)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """Returns the object that a call's arguments spell, or None. No text is an empty object."""
    try:
        value = from_json(text.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _left_open(earlier: str, last: str) -> str:
    """Returns the last piece of a cut-off call's arguments, such that they are no JSON object.

    Claude Code and Codex run any call that they can parse. The parser of XML calls closes one that
    breaks off, and a call that breaks off after its name would pass for one with no arguments.
    """
    arguments = earlier + last
    if not arguments.strip():
        return "{"
    return last if parse_arguments(arguments) is None else last.rstrip().removesuffix("}")


class BlockRenderer(ABC):
    """The part of a `Renderer` that turns the updates of one completion into blocks' events."""

    def __init__(self, reasoning: ReasoningPlace) -> None:
        self._splitter = BlockSplitter(reasoning)

    @property
    def blocks(self) -> Sequence[ContentBlock]:
        """The blocks so far, whether the response is streamed or not."""
        return self._splitter.blocks

    def delta(self, completion: CompletionState, update: CompletionUpdate) -> bytes:
        return b"".join([self.block_event(event) for event in self._splitter.add(update)])

    def collect(self, completion: CompletionState, update: CompletionUpdate) -> None:
        for _ in self._splitter.add(update):
            pass

    @abstractmethod
    def block_event(self, event: BlockEvent) -> bytes:
        """Returns the stream's events for one change to a block."""
