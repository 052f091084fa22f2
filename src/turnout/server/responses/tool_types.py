"""The tools and the `tool_choice` of a Responses request, as pydantic models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from turnout.prompts.limits import MAX_TOOLS
from turnout.server.responses.limits import MAX_NAME_LENGTH
from turnout.server.schema import ApiModel, FailFastList, Json, field_error, require_fields
from turnout.server.tagged_unions import one_of

_NO_HOSTED_TOOLS = (
    "Turnout has no hosted or built-in tools; leave it out, or send a function in its place"
)
# Codex cannot send these tools without a Lark grammar. It parses their input itself, and tells the
# model of any mistake.
_CHECKED_BY_CODEX = ("apply_patch", "exec")


class CustomToolFormat(ApiModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if self.type == "grammar":
            require_fields(self, "a grammar", "syntax", "definition")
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

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_form(cls, content: Any) -> Any:
        if isinstance(content, dict) and "function" in content:
            raise field_error("function", "this API has the name and parameters in the tool itself")
        return content

    @model_validator(mode="after")
    def _refuse_lark(self) -> Self:
        """Refuses a Lark grammar, which cannot constrain the JSON string that holds the text."""
        is_lark = self.format and self.format.type == "grammar" and self.format.syntax == "lark"
        if is_lark and self.name not in _CHECKED_BY_CODEX:
            problem = "a lark grammar cannot be enforced; use a regex, or the format text"
            raise field_error("format", problem)
        return self


class NamespaceTool(ApiModel):
    type: Literal["namespace"]
    name: str = Field(max_length=MAX_NAME_LENGTH)
    description: str = ""
    tools: FailFastList[CallableTool]


class ToolSearchTool(ApiModel):
    """The tool with which the model asks the client for more tools."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str | None = None
    parameters: Json | None = None

    @model_validator(mode="after")
    def _check_execution(self) -> Self:
        if self.execution != "client":
            raise field_error("execution", 'Turnout runs no hosted tools, so it must be "client"')
        return self


AnyTool = CallableTool | NamespaceTool | ToolSearchTool
Tool = Annotated[AnyTool, one_of(AnyTool, advice=_NO_HOSTED_TOOLS)]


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
            require_fields(self, "a named choice", "name")
        if self.type == "allowed_tools":
            require_fields(self, "allowed_tools", "tools")
        return self
