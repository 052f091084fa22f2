"""The items of a response's `output`, each with the events that stream its content."""

import secrets
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from turnout.server.content_blocks import parse_arguments
from turnout.server.encoded_reasoning import encode_reasoning
from turnout.server.responses.custom_input import CustomInputDecoder
from turnout.server.responses.logprobs import TextLogprobs
from turnout.server.responses.tools import FunctionTool
from turnout.server.schema import Json

Status = Literal["in_progress", "completed", "incomplete"]


class OutputItem(ABC):
    """One item. Its events lie between `response.output_item.added` and `.done`."""

    type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, output_index: int) -> None:
        self.output_index = output_index
        self.id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self.status: Status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def as_json(self) -> Json:
        return {"id": self.id, "type": self.type, "status": self.status, **self._fields()}

    def start(self) -> list[Json]:
        """Returns the events that come before the content."""
        return []

    @abstractmethod
    def add(self, text: str) -> list[Json]:
        """Adds more of the item's block, and returns the events for it."""

    @abstractmethod
    def finish(self) -> list[Json]:
        """Returns the events that come after the content."""

    @abstractmethod
    def _fields(self) -> Json:
        """Returns the fields that this type of item has."""

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {
            "type": f"response.{name}",
            "item_id": self.id,
            "output_index": self.output_index,
            **fields,
        }


class _ItemWithPart(OutputItem):
    """An item whose text is its one content part."""

    part_type: ClassVar[str]

    def start(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part())]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event(f"{self.part_type}.delta", content_index=0, delta=text)]

    def finish(self) -> list[Json]:
        return [
            self._event(f"{self.part_type}.done", content_index=0, text=self.text),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _content(self) -> list[Json]:
        return [self._part()] if self._pieces else []


class ReasoningItem(_ItemWithPart):
    type = "reasoning"
    id_prefix = "rs"
    part_type = "reasoning_text"

    def __init__(self, output_index: int, has_encrypted_content: bool) -> None:
        super().__init__(output_index)
        self._has_encrypted_content = has_encrypted_content
        self._encrypted_content: str | None = None

    def finish(self) -> list[Json]:
        if self._has_encrypted_content:
            self._encrypted_content = encode_reasoning(self.text)
        return super().finish()

    def _fields(self) -> Json:
        fields: Json = {"summary": [], "content": self._content()}
        if self._encrypted_content:
            fields["encrypted_content"] = self._encrypted_content
        return fields


class MessageItem(_ItemWithPart):
    type = "message"
    id_prefix = "msg"
    part_type = "output_text"

    def __init__(self, output_index: int, text_logprobs: TextLogprobs | None) -> None:
        super().__init__(output_index)
        self._text_logprobs = text_logprobs
        self._logprobs: list[Json] = []

    def add(self, text: str) -> list[Json]:
        logprobs = self._text_logprobs.take() if self._text_logprobs else []
        self._logprobs += logprobs
        [delta] = super().add(text)
        return [delta | {"logprobs": logprobs}]

    def finish(self) -> list[Json]:
        text_done, part_done = super().finish()
        return [text_done | {"logprobs": self._logprobs}, part_done]

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs}

    def _fields(self) -> Json:
        return {"role": "assistant", "content": self._content()}


class CallItem(OutputItem):
    """A call of one of the request's tools."""

    def __init__(self, output_index: int, tool: FunctionTool) -> None:
        super().__init__(output_index)
        self._tool = tool
        self._call_id = f"call_{secrets.token_hex(12)}"

    def _fields(self) -> Json:
        fields = {"call_id": self._call_id, "name": self._tool.name}
        if self._tool.namespace:
            fields["namespace"] = self._tool.namespace
        return fields


class FunctionCallItem(CallItem):
    type = "function_call"
    id_prefix = "fc"

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("function_call_arguments.delta", delta=text)]

    def finish(self) -> list[Json]:
        name = self._tool.name
        return [self._event("function_call_arguments.done", name=name, arguments=self.text)]

    def _fields(self) -> Json:
        return super()._fields() | {"arguments": self.text}


class CustomToolCallItem(CallItem):
    type = "custom_tool_call"
    id_prefix = "ctc"

    def __init__(self, output_index: int, tool: FunctionTool) -> None:
        super().__init__(output_index, tool)
        self._decoder = CustomInputDecoder()

    def add(self, text: str) -> list[Json]:
        return self._add_input(self._decoder.add(text))

    def finish(self) -> list[Json]:
        events = self._add_input(self._decoder.finish())
        return [*events, self._event("custom_tool_call_input.done", input=self.text)]

    def _add_input(self, text: str) -> list[Json]:
        if not text:
            return []
        self._pieces.append(text)
        return [self._event("custom_tool_call_input.delta", delta=text)]

    def _fields(self) -> Json:
        return super()._fields() | {"input": self.text}


class ToolSearchCallItem(CallItem):
    """The API has no events for its arguments, which are an object and not JSON text."""

    type = "tool_search_call"
    id_prefix = "tsc"

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def finish(self) -> list[Json]:
        return []

    def _fields(self) -> Json:
        parsed = parse_arguments(self.text)
        arguments = self.text if parsed is None else parsed
        return {"call_id": self._call_id, "execution": "client", "arguments": arguments}


CALL_ITEMS: dict[str, type[CallItem]] = {
    "function": FunctionCallItem,
    "custom": CustomToolCallItem,
    "tool_search": ToolSearchCallItem,
}
