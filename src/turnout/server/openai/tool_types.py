"""The tools of a chat request and the choice among them, as pydantic models."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from turnout.server.schema import (
    ApiModel,
    FailFastList,
    Json,
    field_error,
)


class FunctionDefinition(ApiModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    unsupported: ClassVar[Mapping[str, str]] = {"input_schema": "use parameters"}


class ToolDefinition(ApiModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class NamedFunction(ApiModel):
    name: str


class NamedTool(ApiModel):
    type: Literal["function"] = "function"
    function: NamedFunction


class AllowedTools(ApiModel):
    """The tools that a reply may call, of all those that the prompt shows."""

    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[NamedTool]


class ToolChoice(ApiModel):
    type: Literal["function", "none", "auto", "required", "allowed_tools"] = "function"
    function: NamedFunction | None = None
    allowed_tools: AllowedTools | None = None

    @property
    def mode(self) -> str:
        """Returns "function", "none", "auto" or "required"."""
        return self.allowed_tools.mode if self.allowed_tools else self.type

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        for name in ("function", "allowed_tools"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise field_error(name, f"it is needed if, and only if, the type is {name}")
        return self
