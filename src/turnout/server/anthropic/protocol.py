"""The request bodies of the Messages API, as pydantic models."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from turnout.config.vllm_compat import NoEffect
from turnout.prompts.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, check_count
from turnout.server.openai.protocol import StringAsType
from turnout.server.schema import ApiModel, FailFastList, Json, ModelRequest, field_error
from turnout.validation import listed

Effort = Literal["low", "medium", "high", "xhigh", "max"]

_NO_SERVER_TOOLS = "Turnout runs no tools, so give each as a custom tool with an input_schema"
_STATELESS = "Turnout stores nothing, so send the whole conversation in messages"
_MAX_BLOCK_DEPTH = 3  # a text in a document in a tool result

StringAsBlocks = BeforeValidator(
    lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value
)


def _one_of(*models: type[ApiModel], key: str = "type") -> PlainValidator:
    """Returns a validator that picks a model by an object's `key`, and refuses others by name.

    pydantic's own tagged union would put the tag into the path of every error.
    """
    by_name = {
        name: model for model in models for name in get_args(model.model_fields[key].annotation)
    }
    choices = listed(list(by_name), "or")

    def validate(value: Any) -> ApiModel:
        if not isinstance(value, dict):
            return models[0].model_validate(value)  # which asks for an object
        name = value.get(key)
        if not isinstance(name, str):
            raise field_error(key, f"it must be {choices}")
        if name not in by_name:
            raise field_error(key, f"{name[:100]!r} is not supported here; use {choices}")
        return by_name[name].model_validate(value)

    return PlainValidator(validate)


# Tools.


class Tool(ApiModel):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: FailFastList[Json] = []
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False
    no_effect: ClassVar[NoEffect] = {"allowed_callers": (["direct"],)}

    @model_validator(mode="before")
    @classmethod
    def _refuse_server_tool(cls, content: Any) -> Any:
        """Refuses one of Anthropic's own tools by its type, and not for lack of a schema."""
        tool_type = content.get("type") if isinstance(content, dict) else None
        if isinstance(tool_type, str) and tool_type != "custom":
            raise field_error("type", f"{tool_type[:100]!r} is not supported; {_NO_SERVER_TOOLS}")
        return content


class ToolChoice(ApiModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise field_error("name", "it must be given if, and only if, the type is tool")
        return self


class ToolByName(ApiModel):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(ApiModel):
    type: Literal["tool_definition"]
    definition: Tool


# Content blocks.


class TextBlock(ApiModel):
    type: Literal["text"]
    text: str


class Base64Source(ApiModel):
    type: Literal["base64"]
    media_type: str | None = None  # unused, since the data shows its format
    data: str


class UrlSource(ApiModel):
    type: Literal["url"]
    url: str


class ImageBlock(ApiModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _one_of(Base64Source, UrlSource)]
    no_effect: ClassVar[NoEffect] = {"transformations": ({"oversized_image": "downsize"}, {})}


TextBlocks = Annotated[FailFastList[Annotated[TextBlock, _one_of(TextBlock)]], StringAsBlocks]
TextOrImage = Annotated[TextBlock | ImageBlock, _one_of(TextBlock, ImageBlock)]


class TextSource(ApiModel):
    type: Literal["text"]
    media_type: str | None = None
    data: str


class ContentSource(ApiModel):
    type: Literal["content"]
    content: Annotated[FailFastList[TextOrImage], StringAsBlocks]


class CitableBlock(ApiModel):
    no_effect: ClassVar[NoEffect] = {"citations": ({"enabled": False}, {})}


class DocumentBlock(CitableBlock):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, _one_of(TextSource, ContentSource)]
    title: str | None = None
    context: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_pdf(cls, content: Any) -> Any:
        """Refuses a PDF in the words at which Claude Code takes it out and goes on."""
        source = content.get("source") if isinstance(content, dict) else None
        if isinstance(source, dict) and source.get("type") in ("base64", "url"):
            problem = "could not process PDF: this is not supported; send its text or page images"
            raise field_error("source", problem)
        return content


class SearchResultBlock(CitableBlock):
    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks


class ToolReferenceBlock(ApiModel):
    type: Literal["tool_reference"]
    tool_name: str


InputBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
ResultBlock = InputBlock | ToolReferenceBlock


class ToolResultBlock(ApiModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        FailFastList[Annotated[ResultBlock, _one_of(*get_args(ResultBlock))]], StringAsBlocks
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] | None = None


class ToolUseBlock(ApiModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ThinkingBlock(ApiModel):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(ApiModel):
    """Reasoning that Anthropic has encrypted, which no other model can read."""

    type: Literal["redacted_thinking"]


class ToolAdditionBlock(ApiModel):
    type: Literal["tool_addition"]
    tool: Annotated[ToolByName | ToolByDefinition, _one_of(ToolByName, ToolByDefinition)]


class ToolRemovalBlock(ApiModel):
    type: Literal["tool_removal"]
    tool: Annotated[ToolByName, _one_of(ToolByName)]


# Messages.

UserBlock = InputBlock | ToolResultBlock
AssistantBlock = TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock
SystemBlock = TextBlock | ToolAdditionBlock | ToolRemovalBlock
Block = UserBlock | AssistantBlock | SystemBlock


class UserMessage(ApiModel):
    role: Literal["user"]
    content: Annotated[
        FailFastList[Annotated[UserBlock, _one_of(*get_args(UserBlock))]], StringAsBlocks
    ]


class AssistantMessage(ApiModel):
    role: Literal["assistant"]
    content: Annotated[
        FailFastList[Annotated[AssistantBlock, _one_of(*get_args(AssistantBlock))]], StringAsBlocks
    ]


class EffortConfig(ApiModel):
    effort: Effort | None = None


class SystemMessage(ApiModel):
    role: Literal["system"]
    content: Annotated[
        FailFastList[Annotated[SystemBlock, _one_of(*get_args(SystemBlock))]], StringAsBlocks
    ] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()


Message = UserMessage | AssistantMessage | SystemMessage


# Settings.


class Thinking(ApiModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted", "updates"] = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class OutputFormat(ApiModel):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None
    unsupported: ClassVar[Mapping[str, str]] = {"task_budget": "use max_tokens"}


class ThinkingTurns(ApiModel):
    type: Literal["all", "thinking_turns"]
    value: int = Field(default=1, ge=1)


class ClearThinking(ApiModel):
    type: Literal["clear_thinking_20251015"]
    keep: Annotated[ThinkingTurns, StringAsType] = ThinkingTurns(type="thinking_turns")


class ContextManagement(ApiModel):
    edits: FailFastList[Annotated[ClearThinking, _one_of(ClearThinking)]] = []


# Requests.


class CountTokensRequest(ModelRequest):
    """The body of /v1/messages/count_tokens: the fields that a prompt is made from."""

    messages: Annotated[
        FailFastList[Annotated[Message, _one_of(*get_args(Message), key="role")]],
        Field(min_length=1),
    ]
    system: TextBlocks = []
    tools: FailFastList[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    # These two are vLLM's.
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    no_effect: ClassVar[NoEffect] = {"mcp_servers": ([],), "safeguards": ([],)}
    unsupported: ClassVar[Mapping[str, str]] = {
        "mcp_servers": _NO_SERVER_TOOLS,
        "container": _NO_SERVER_TOOLS,
        "safeguards": "Turnout has no classifier to check tool calls with",
        "compaction": "ask the model for a summary in a message",
        "thread": _STATELESS,
        "resumption": _STATELESS,
        "response_format": "use output_config.format",
    }

    @property
    def answer_format(self) -> OutputFormat | None:
        return self.output_config.format or self.output_format

    def blocks(self) -> Iterator[tuple[str, Block]]:
        """Yields the blocks of all the messages, each with its path."""
        for index, message in enumerate(self.messages):
            yield from blocks_of(index, message)

    @classmethod
    def check_limits(cls, content: Json) -> None:
        """Bounds the work of validating and translating. The chat request has its limits too."""
        super().check_limits(content)
        messages = content.get("messages")
        if isinstance(messages, list):
            check_count("messages", "messages", len(messages), MAX_MESSAGES)
            _check_block_count(messages)
        tools = content.get("tools")
        if isinstance(tools, list):
            check_count("tools", "tools", len(tools), MAX_TOOLS)

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        if self.output_format and self.output_config.format:
            raise field_error("output_format", "give this or output_config.format, not both")
        return self


class SharedFields(ApiModel):
    """The fields that a chat request has too, by the same name. It checks their ranges."""

    max_tokens: int
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    # Anthropic's API lacks the rest.
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None


class MessagesRequest(CountTokensRequest, SharedFields):
    """The body of /v1/messages."""

    stop_sequences: FailFastList[str] = []
    unsupported: ClassVar[Mapping[str, str]] = {
        **CountTokensRequest.unsupported,
        "stop": "use stop_sequences",
    }


def blocks_of(index: int, message: Message) -> Iterator[tuple[str, Block]]:
    """Yields the blocks of the message at `index`, each with its path."""
    blocks: Sequence[Block] = message.content
    for position, block in enumerate(blocks):
        yield f"messages[{index}].content[{position}]", block


def _check_block_count(messages: list[object]) -> None:
    """Raises FieldError if there are too many blocks, with those in results and documents."""
    owners = messages
    num_blocks = 0
    for _ in range(_MAX_BLOCK_DEPTH):
        block_lists = [_inner_blocks(owner) for owner in owners]
        num_blocks += sum(map(len, block_lists))
        check_count("messages", "content blocks", num_blocks, MAX_PARTS)
        owners = [block for blocks in block_lists for block in blocks]


def _inner_blocks(owner: object) -> list[object]:
    """Returns the blocks in a message or a block that has not been validated."""
    if not isinstance(owner, dict):
        return []
    source = owner.get("source") if owner.get("type") == "document" else None
    blocks = source.get("content") if isinstance(source, dict) else owner.get("content")
    return blocks if isinstance(blocks, list) else []
