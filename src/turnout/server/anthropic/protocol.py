"""The request bodies of the Messages API, as pydantic models."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from turnout.config.vllm_compat import NoEffect
from turnout.server.anthropic.limits import check_messages_and_tools
from turnout.server.anthropic.message_types import (
    Block,
    EffortConfig,
    Message,
    TextBlocks,
    blocks_of,
)
from turnout.server.anthropic.tool_types import NO_SERVER_TOOLS, CustomTool, ToolChoice
from turnout.server.schema import ApiModel, FailFastList, Json, StringAsType, field_error
from turnout.server.tagged_unions import one_of
from turnout.server.translated_request import TranslatedRequest

_STATELESS = "Turnout stores nothing, so send the whole conversation in messages"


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
    edits: FailFastList[Annotated[ClearThinking, one_of(ClearThinking)]] = []


class CountTokensRequest(TranslatedRequest):
    """The body of /v1/messages/count_tokens, which needs no `max_tokens`."""

    messages: Annotated[
        FailFastList[Annotated[Message, one_of(Message, key="role")]],
        Field(min_length=1),
    ]
    system: TextBlocks = []
    tools: FailFastList[CustomTool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    no_effect: ClassVar[NoEffect] = {
        **TranslatedRequest.no_effect,
        "mcp_servers": ([],),
        "safeguards": ([],),
        "parallel_tool_calls": (True,),
    }
    unsupported: ClassVar[Mapping[str, str]] = {
        **TranslatedRequest.unsupported,
        "mcp_servers": NO_SERVER_TOOLS,
        "container": NO_SERVER_TOOLS,
        "safeguards": "Turnout has no classifier to check tool calls with",
        "compaction": "ask the model for a summary in a message",
        "thread": _STATELESS,
        "resumption": _STATELESS,
        "response_format": "use output_config.format",
        "reasoning_effort": "use output_config.effort",
        "max_completion_tokens": "use max_tokens",
        "parallel_tool_calls": "use tool_choice.disable_parallel_tool_use",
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
        super().check_limits(content)
        check_messages_and_tools(content)

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        if self.output_format and self.output_config.format:
            raise field_error("output_format", "give this or output_config.format, not both")
        return self


class MessagesRequest(CountTokensRequest):
    """The body of /v1/messages."""

    max_tokens: int
    stop_sequences: FailFastList[str] = []

    @model_validator(mode="after")
    def _refuse_stop(self) -> Self:
        if self.stop:
            raise field_error("stop", "this field is not supported; use stop_sequences")
        return self
