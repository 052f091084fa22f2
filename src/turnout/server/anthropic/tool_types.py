"""The tools of a Messages request, and the ways to name one, as pydantic models."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from turnout.config.vllm_compat import NoEffect
from turnout.server.schema import ApiModel, FailFastList, Json, field_error
from turnout.server.tagged_unions import one_of

NO_SERVER_TOOLS = "Turnout runs no tools, so give each as a custom tool with an input_schema"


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


CustomTool = Annotated[Tool, one_of(Tool, default="custom", advice=NO_SERVER_TOOLS)]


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
    definition: CustomTool
