"""The body of /v1/responses, as pydantic models.

A field that goes into the chat request unchanged has the type `Any` here, and is validated there.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, PydanticKnownError

from turnout import validation
from turnout.config.vllm_compat import NoEffect
from turnout.prompts.limits import MAX_TOOLS
from turnout.server.openai.protocol import ChatCompletionRequest, SamplingFields, StringAsType
from turnout.server.responses.limits import FIELDS_WITH_SEPARATE_LIMITS, check_input_and_tools
from turnout.server.schema import ApiModel, FailFastList, Json, ModelRequest, field_error

_STATELESS = "Turnout stores no responses, so send the whole conversation in input"
_UNSUPPORTED_FIELDS = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "previous_input_messages": _STATELESS,
    "background": "Turnout stores no responses, so none can run in the background",
    "prompt": "Turnout stores no prompts, so send instructions and input",
    "context_management": "Turnout does not compact conversations",
    "moderation": "Turnout has no moderation model",
    "enable_response_messages": "the chat API's return_token_ids gives the tokens",
    "continue_final_message": "give the last message the status incomplete",
    "messages": "this API calls it input",
    "max_tokens": "this API calls it max_output_tokens",
    "max_completion_tokens": "this API calls it max_output_tokens",
    "response_format": "this API calls it text.format",
    "reasoning_effort": "this API calls it reasoning.effort",
}
_NO_FILES = "Turnout stores no files; send the content in the request"


def _require(model: ApiModel, kind: str, *names: str) -> None:
    """Raises a validation error unless an object of this kind has all of the fields."""
    for name in names:
        if getattr(model, name) is None:
            raise field_error(name, f"{kind} needs this field")


# Tools.


class CustomToolFormat(ApiModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if self.type == "grammar":
            _require(self, "a grammar", "syntax", "definition")
        return self


class CallableTool(ApiModel):
    """A function, or a custom tool, which takes one text."""

    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomToolFormat | None = None
    defer_loading: bool = False


class NamespaceTool(ApiModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: FailFastList[CallableTool]


class ToolSearchTool(ApiModel):
    """The tool with which the model asks the client for more tools."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None


_TOOL_TYPES: Mapping[str, type[ApiModel]] = {
    "function": CallableTool,
    "custom": CallableTool,
    "namespace": NamespaceTool,
    "tool_search": ToolSearchTool,
}


def _validate_tool(content: Any) -> ApiModel:
    """Validates a tool as the class that its type names. A union would add that to errors."""
    tool_type = _read_type(content, default="function")
    if tool_type not in _TOOL_TYPES:
        problem = (
            f"the tool {tool_type[:60]!r} is not supported, as Turnout has no hosted or "
            "built-in tools; leave it out, or send a function in its place"
        )
        raise field_error("type", problem)
    if tool_type == "tool_search" and content.get("execution") != "client":
        raise field_error("execution", 'Turnout runs no hosted tools, so it must be "client"')
    if tool_type == "function" and "function" in content:
        raise field_error("function", "this API has the name and parameters in the tool itself")
    return _TOOL_TYPES[tool_type].model_validate(content)


def _read_type(content: Any, default: str) -> str:
    """Returns the `type` of an object that has not been validated."""
    if not isinstance(content, dict):
        raise PydanticKnownError("model_type", {"class_name": default})
    content_type = content.get("type")
    if not isinstance(content_type, str | None):
        raise field_error("type", "it must be a string")
    return default if content_type is None else content_type


Tool = Annotated[CallableTool | NamespaceTool | ToolSearchTool, PlainValidator(_validate_tool)]


class ToolReference(ApiModel):
    type: Literal["function", "custom", "namespace", "tool_search"]
    name: str = ""
    namespace: str | None = None


class ToolChoice(ApiModel):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[ToolReference] | None = Field(default=None, max_length=MAX_TOOLS)

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        if self.type in ("function", "custom"):
            _require(self, "a named choice", "name")
        if self.type == "allowed_tools":
            _require(self, "allowed_tools", "tools")
        return self


# Input items.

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
        part_type = _read_type(content, default="text")
        if part_type not in _CONTENT_FIELDS:
            problem = (
                f"a part of type {part_type[:60]!r} is not supported; "
                "Turnout takes input_text, output_text, input_image and input_audio"
            )
            raise field_error("type", problem)
        if content.get("file_id"):
            raise field_error("file_id", _NO_FILES)
        return content

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        has_audio_data = self.type == "input_audio" and self.input_audio is not None
        needed = "input_audio" if has_audio_data else _CONTENT_FIELDS[self.type]
        _require(self, f"a part of type {self.type}", needed)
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

    type: str = "message"
    id: str | None = None
    status: str | None = None


class Message(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    name: str | None = None  # of the speaker, as in a chat
    phase: str | None = None
    no_effect: ClassVar[NoEffect] = {"tool_calls": ([],)}
    unsupported: ClassVar[Mapping[str, str]] = {"tool_calls": "make each call an item of its own"}


class AgentMessage(Message):
    """What another of Codex's agents says to this one. Its text names the sender."""

    role: Literal["user"] = "user"


class ReasoningPart(ApiModel):
    type: Literal["reasoning_text", "summary_text", "text"] = "text"
    text: str


class Reasoning(Item):
    content: FailFastList[ReasoningPart] = []
    summary: FailFastList[ReasoningPart] = []
    encrypted_content: str | None = None


class FunctionCall(Item):
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = ""


class CustomToolCall(Item):
    call_id: str | None = None
    name: str
    namespace: str | None = None
    input: str = ""


class ToolSearchCall(Item):
    call_id: str | None = None
    execution: Literal["client"] = "client"
    arguments: Any = ""


class ToolOutput(Item):
    """The output of a function or of a custom tool."""

    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content


class ToolSearchOutput(Item):
    call_id: str | None = None
    execution: Literal["client"] = "client"
    tools: FailFastList[Tool]


class AdditionalTools(Item):
    tools: FailFastList[Tool]


_ITEM_TYPES: Mapping[str, type[Item]] = {
    "message": Message,
    "agent_message": AgentMessage,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": ToolOutput,
    "custom_tool_call": CustomToolCall,
    "custom_tool_call_output": ToolOutput,
    "tool_search_call": ToolSearchCall,
    "tool_search_output": ToolSearchOutput,
    "additional_tools": AdditionalTools,
}


def _validate_item(content: Any) -> Item:
    """Validates an item as the class that its type names."""
    is_bare_id = isinstance(content, dict) and "id" in content and "role" not in content
    item_type = _read_type(content, default="item_reference" if is_bare_id else "message")
    if item_type == "item_reference":
        raise field_error("type", f"an item_reference is not supported; {_STATELESS}")
    if item_type not in _ITEM_TYPES:
        problem = (
            f"an item of type {item_type[:60]!r} is not supported; "
            f"Turnout takes {validation.listed(list(_ITEM_TYPES), 'and')}"
        )
        raise field_error("type", problem)
    return _ITEM_TYPES[item_type].model_validate(content)


InputItems = Annotated[
    FailFastList[Annotated[Item, PlainValidator(_validate_item)]],
    BeforeValidator(
        lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value
    ),
]


# The request.


class TextFormat(ApiModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise field_error("schema", "a format has it if, and only if, its type is json_schema")
        return self


class TextConfig(ApiModel):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(ApiModel):
    effort: str | None = None
    summary: str | None = None  # the reasoning itself is returned in its place
    no_effect: ClassVar[NoEffect] = {"context": ("auto",), "mode": ("standard",)}


class ChatFields(SamplingFields):
    """The fields, most of them vLLM's, that go into the chat request as they are."""

    stream: bool = False
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    top_logprobs: int = 0
    logit_bias: Any = None
    structured_outputs: Any = None
    chat_template_kwargs: Any = None
    mm_processor_kwargs: Any = None
    cache_salt: Any = None
    request_id: Any = None
    priority: Any = None
    documents: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None

    @field_validator("n", "prompt_logprobs", "logprob_token_ids")
    @classmethod
    def _check_default(cls, value: Any, info: ValidationInfo) -> Any:
        if value != cls.model_fields[str(info.field_name)].default:
            raise PydanticCustomError("unsupported", "this API has no place for its result")
        return value


class ResponsesRequest(ModelRequest, ChatFields):
    """The body of /v1/responses and of /v1/responses/input_tokens."""

    input: InputItems = []
    instructions: str | None = None
    tools: FailFastList[Tool] = []
    tool_choice: Annotated[ToolChoice, StringAsType] = ToolChoice(type="auto")
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    max_output_tokens: int | None = Field(None, ge=1)
    include: FailFastList[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    # The response repeats these, which do not change the reply.
    metadata: dict[str, str] = {}
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    max_tool_calls: int | None = None  # it counts only the calls of hosted tools
    no_effect: ClassVar[NoEffect] = {
        **ChatCompletionRequest.no_effect,
        **dict.fromkeys(_UNSUPPORTED_FIELDS, (False, "", [])),
        "add_generation_prompt": (True,),
    }
    unsupported: ClassVar[Mapping[str, str]] = {
        **ChatCompletionRequest.unsupported,
        **_UNSUPPORTED_FIELDS,
    }

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    @classmethod
    def check_limits(cls, content: Json) -> None:
        check_input_and_tools(content)
        others = {key: content[key] for key in content if key not in FIELDS_WITH_SEPARATE_LIMITS}
        super().check_limits(others)

    @model_validator(mode="after")
    def _check_has_input(self) -> Self:
        if not self.input and not self.instructions:
            raise field_error("input", "it must be a string, or a list of at least one item")
        return self
