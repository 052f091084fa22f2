"""The body of /v1/responses, as a pydantic model."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from turnout.config.vllm_compat import NoEffect
from turnout.server.responses.item_types import STATELESS, InputItems
from turnout.server.responses.limits import (
    FIELDS_WITH_SEPARATE_LIMITS,
    check_input_and_tools,
)
from turnout.server.responses.tool_types import Tool, ToolChoice
from turnout.server.schema import ApiModel, FailFastList, Json, StringAsType, field_error
from turnout.server.translated_request import TranslatedRequest

_UNSUPPORTED_FIELDS = {
    "previous_response_id": STATELESS,
    "conversation": STATELESS,
    "previous_input_messages": STATELESS,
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


class ResponsesRequest(TranslatedRequest):
    """The body of /v1/responses and of /v1/responses/input_tokens."""

    input: InputItems = []
    instructions: str | None = None
    tools: FailFastList[Tool] = []
    tool_choice: Annotated[ToolChoice, StringAsType] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    max_output_tokens: int | None = Field(None, ge=1)
    include: FailFastList[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    # The response repeats these, which do not change the reply.
    metadata: dict[str, str] = {}
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    max_tool_calls: int | None = None  # it counts only the calls of hosted tools
    no_effect: ClassVar[NoEffect] = {
        **TranslatedRequest.no_effect,
        **dict.fromkeys(_UNSUPPORTED_FIELDS, (False, "", [])),
    }
    unsupported: ClassVar[Mapping[str, str]] = {
        **TranslatedRequest.unsupported,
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
