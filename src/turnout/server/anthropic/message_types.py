"""The messages of a Messages request, and their content blocks, as pydantic models."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator

from turnout.config.vllm_compat import NoEffect
from turnout.server.anthropic.tool_types import ToolByDefinition, ToolByName
from turnout.server.schema import ApiModel, FailFastList, Json, field_error
from turnout.server.tagged_unions import one_of

Effort = Literal["low", "medium", "high", "xhigh", "max"]
StringAsBlocks = BeforeValidator(
    lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value
)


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
    source: Annotated[Base64Source | UrlSource, one_of(Base64Source | UrlSource)]
    no_effect: ClassVar[NoEffect] = {"transformations": ({"oversized_image": "downsize"}, {})}


TextBlocks = Annotated[FailFastList[Annotated[TextBlock, one_of(TextBlock)]], StringAsBlocks]
TextOrImage = Annotated[TextBlock | ImageBlock, one_of(TextBlock | ImageBlock)]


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
    source: Annotated[TextSource | ContentSource, one_of(TextSource | ContentSource)]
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
        FailFastList[Annotated[ResultBlock, one_of(ResultBlock)]], StringAsBlocks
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
    tool: Annotated[ToolByName | ToolByDefinition, one_of(ToolByName | ToolByDefinition)]


class ToolRemovalBlock(ApiModel):
    type: Literal["tool_removal"]
    tool: Annotated[ToolByName, one_of(ToolByName)]


# Messages.

UserBlock = InputBlock | ToolResultBlock
AssistantBlock = TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock
SystemBlock = TextBlock | ToolAdditionBlock | ToolRemovalBlock
Block = UserBlock | AssistantBlock | SystemBlock


class UserMessage(ApiModel):
    role: Literal["user"]
    content: Annotated[FailFastList[Annotated[UserBlock, one_of(UserBlock)]], StringAsBlocks]


class AssistantMessage(ApiModel):
    role: Literal["assistant"]
    content: Annotated[
        FailFastList[Annotated[AssistantBlock, one_of(AssistantBlock)]], StringAsBlocks
    ]


class EffortConfig(ApiModel):
    effort: Effort | None = None


class SystemMessage(ApiModel):
    role: Literal["system"]
    content: Annotated[
        FailFastList[Annotated[SystemBlock, one_of(SystemBlock)]], StringAsBlocks
    ] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()


Message = UserMessage | AssistantMessage | SystemMessage


def blocks_of(index: int, message: Message) -> Iterator[tuple[str, Block]]:
    """Yields the blocks of the message at `index`, each with its path."""
    blocks: Sequence[Block] = message.content
    for position, block in enumerate(blocks):
        yield f"messages[{index}].content[{position}]", block
