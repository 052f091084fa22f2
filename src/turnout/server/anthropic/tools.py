"""Finds the tools that a Messages request offers to the model, and writes them as chat tools."""

import json
from typing import NamedTuple

from turnout.prompts.errors import FieldError
from turnout.server.anthropic import message_types, protocol, tool_types
from turnout.server.field_names import FieldNames
from turnout.server.schema import Json

_CHAT_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class DeclaredTool(NamedTuple):
    path: str  # in the request
    tool: tool_types.Tool


def offered_tools(request: protocol.CountTokensRequest) -> list[DeclaredTool]:
    """Returns the tools that the model may call after the last message.

    A deferred tool is offered once the conversation has loaded it. A chat template has one list of
    tools, so it cannot show at which point that was.
    """
    declared: dict[str, DeclaredTool] = {}
    for index, tool in enumerate(request.tools):
        if tool.name in declared:
            raise FieldError.at(f"tools[{index}].name", f"two tools are named {tool.name[:128]!r}")
        declared[tool.name] = DeclaredTool(f"tools[{index}]", tool)

    loaded = {request.tool_choice.name}
    removed = set()
    for path, block in request.blocks():
        match block:
            case message_types.ToolUseBlock():
                loaded.add(block.name)
            case message_types.ToolResultBlock():
                loaded.update(
                    inner.tool_name for inner in block.content if inner.type == "tool_reference"
                )
            case message_types.ToolAdditionBlock(tool=added):
                if isinstance(added, tool_types.ToolByDefinition):
                    name = added.definition.name
                    declared[name] = DeclaredTool(f"{path}.tool.definition", added.definition)
                else:
                    name = added.name
                if name not in declared:
                    raise FieldError.at(f"{path}.tool.name", f"{name[:128]!r} is not in tools")
                loaded.add(name)
                removed.discard(name)
            case message_types.ToolRemovalBlock():
                removed.add(block.tool.name)

    offered = []
    for name, entry in declared.items():
        is_loaded = name in loaded or not entry.tool.defer_loading
        if is_loaded and name not in removed:
            offered.append(entry)
    return offered


def tool_fields(
    tools: list[DeclaredTool], tool_choice: tool_types.ToolChoice, names: FieldNames
) -> Json:
    """Returns a chat request's `tools` and `tool_choice`."""
    for index, (path, _) in enumerate(tools):
        names.add(f"tools[{index}]", path)
        names.add(f"tools[{index}].function.name", f"{path}.name")
        names.add(f"tools[{index}].function.parameters", f"{path}.input_schema")
    chat_choice: str | Json
    if tool_choice.type == "tool":
        chat_choice = {"type": "function", "function": {"name": tool_choice.name}}
    else:
        chat_choice = _CHAT_TOOL_CHOICES[tool_choice.type]
    return {"tools": [_chat_tool(tool) for _, tool in tools], "tool_choice": chat_choice}


def _chat_tool(tool: tool_types.Tool) -> Json:
    """Returns a tool as a function. Its examples, which no template shows, join its description."""
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\n\nExample inputs: {examples}".lstrip()
    function = {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
        "strict": tool.strict or None,
    }
    return {"type": "function", "function": function}
