"""The items of a Responses request's `input`, as pydantic models."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, PlainValidator, TypeAdapter, model_validator

from turnout.config.vllm_compat import NoEffect
from turnout.server.responses.tool_types import Tool
from turnout.server.schema import ApiModel, FailFastList, Json, field_error, require_fields
from turnout.server.tagged_unions import one_of, read_tag

STATELESS = "Turnout stores no responses, so send the whole conversation in input"
_NO_FILES = "Turnout stores no files; send the content in the request"
_PART_TYPES = "use input_text, output_text, input_image or input_audio"
# The field that holds the content of each type of part.
_CONTENT_FIELDS = {
    "input_text": "text",
    "output_text": "text",
    "text": "text",
    "refusal": "refusal",
    "encrypted_content": "encrypted_content",
    "input_image": "image_url",
    "input_audio": "audio_url",
}


class ContentPart(ApiModel):
    """One part of a message or of a tool's output."""

    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None  # plain text, which Codex's agents send each other
    image_url: str | None = None
    detail: Any = None
    audio_url: str | None = None
    input_audio: Json | None = None  # the chat API's form, in place of `audio_url`

    @property
    def value(self) -> str:
        """The text, or the URL of the media."""
        return getattr(self, _CONTENT_FIELDS[self.type]) or ""

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, content: Any) -> Any:
        read_tag(content, _CONTENT_FIELDS, advice=_PART_TYPES)
        if content.get("file_id"):
            raise field_error("file_id", _NO_FILES)
        return content

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        has_audio_data = self.type == "input_audio" and self.input_audio is not None
        needed = "input_audio" if has_audio_data else _CONTENT_FIELDS[self.type]
        require_fields(self, f"a part of type {self.type}", needed)
        for name in (*_CONTENT_FIELDS.values(), "input_audio"):
            if name != needed and getattr(self, name):
                raise field_error(name, f"a part of type {self.type} cannot have this field")
        return self


_CONTENT_PARTS: TypeAdapter[list[ContentPart]] = TypeAdapter(FailFastList[ContentPart])


def _validate_content(content: Any) -> str | list[ContentPart]:
    return content if isinstance(content, str) else _CONTENT_PARTS.validate_python(content)


Content = Annotated[str | list[ContentPart], PlainValidator(_validate_content)]


class Item(ApiModel):
    """An item of `input`. Nothing is stored, so its `id` refers to nothing."""

    id: str | None = None
    status: str | None = None


class Message(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    name: str | None = None  # of the speaker, as in a chat
    phase: str | None = None
    no_effect: ClassVar[NoEffect] = {"tool_calls": ([],)}
    unsupported: ClassVar[Mapping[str, str]] = {"tool_calls": "make each call an item of its own"}


class AgentMessage(Item):
    """What another of Codex's agents says to this one. Its text names the sender."""

    type: Literal["agent_message"]
    content: Content


class ReasoningPart(ApiModel):
    type: Literal["reasoning_text", "summary_text", "text"] = "text"
    text: str


class Reasoning(Item):
    type: Literal["reasoning"]
    content: FailFastList[ReasoningPart] = []
    summary: FailFastList[ReasoningPart] = []
    encrypted_content: str | None = None


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = ""


class CustomToolCall(Item):
    type: Literal["custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    input: str = ""


class ToolSearchCall(Item):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    execution: Literal["client"] = "client"
    arguments: Any = ""


class ToolOutput(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content


class ToolSearchOutput(Item):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    execution: Literal["client"] = "client"
    tools: FailFastList[Tool]


class AdditionalTools(Item):
    type: Literal["additional_tools"]
    tools: FailFastList[Tool]


def _refuse_reference(content: Any) -> Any:
    """Refuses an `item_reference`, which may be only an id."""
    if isinstance(content, dict):
        is_bare_id = content.get("type") is None and "id" in content and "role" not in content
        if is_bare_id or content.get("type") == "item_reference":
            raise field_error("type", f"an item_reference is not supported; {STATELESS}")
    return content


AnyItem = (
    Message
    | AgentMessage
    | Reasoning
    | FunctionCall
    | CustomToolCall
    | ToolOutput
    | ToolSearchCall
    | ToolSearchOutput
    | AdditionalTools
)
InputItem = Annotated[
    AnyItem, one_of(AnyItem, default="message"), BeforeValidator(_refuse_reference)
]
InputItems = Annotated[
    FailFastList[InputItem],
    BeforeValidator(
        lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value
    ),
]
