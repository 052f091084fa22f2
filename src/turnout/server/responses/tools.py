"""Turns every kind of tool into a function, which is what the chat path and the model know."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from turnout.prompts.errors import FieldError
from turnout.server.responses import item_types, protocol, tool_types
from turnout.server.responses.custom_input import INPUT_KEY
from turnout.server.schema import Json

TOOL_SEARCH_NAME = "tool_search"
_SEARCH_DESCRIPTION = "Searches for more tools. Those that it finds can then be called."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
}
_CUSTOM_TOOL_NOTE = f"Pass the tool's raw text as the string `{INPUT_KEY}`."


def function_name(namespace: str | None, name: str) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class FunctionTool:
    """One of a request's tools, and the function that stands for it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    path: str  # in the request
    definition: Json  # the function's fields, other than its name
    namespace: str | None = None
    namespace_description: str = ""
    is_deferred: bool = False

    @property
    def function_name(self) -> str:
        return function_name(self.namespace, self.name)


def read_tools(tools: Sequence[tool_types.Tool], path: str) -> Iterator[FunctionTool]:
    """Yields each tool of a list, with those of a namespace in its place."""
    for index, tool in enumerate(tools):
        tool_path = f"{path}[{index}]"
        match tool:
            case tool_types.CallableTool():
                yield _read_callable(tool, tool_path)
            case tool_types.NamespaceTool():
                for position, member in enumerate(tool.tools):
                    function = _read_callable(member, f"{tool_path}.tools[{position}]")
                    yield replace(
                        function, namespace=tool.name, namespace_description=tool.description
                    )
            case tool_types.ToolSearchTool():
                definition = {
                    "description": tool.description or _SEARCH_DESCRIPTION,
                    "parameters": tool.parameters or _SEARCH_PARAMETERS,
                }
                yield FunctionTool("tool_search", TOOL_SEARCH_NAME, tool_path, definition)


def _read_callable(tool: tool_types.CallableTool, path: str) -> FunctionTool:
    if tool.type == "custom":
        definition = _custom_definition(tool)
    else:
        definition = {
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
    return FunctionTool(tool.type, tool.name, path, definition, is_deferred=tool.defer_loading)


def _custom_definition(tool: tool_types.CallableTool) -> Json:
    """Returns a function of one string. It is shown any grammar, and held to a regex."""
    paragraphs = [tool.description, _CUSTOM_TOOL_NOTE]
    text_schema = {"type": "string"}
    grammar = tool.format if tool.format and tool.format.type == "grammar" else None
    if grammar:
        paragraphs.append(f"It must match this {grammar.syntax} grammar:\n{grammar.definition}")
        if grammar.syntax == "regex":
            text_schema["pattern"] = f"^(?:{grammar.definition})$"
    definition: Json = {
        "description": "\n\n".join(filter(None, paragraphs)),
        "parameters": {
            "type": "object",
            "properties": {INPUT_KEY: text_schema},
            "required": [INPUT_KEY],
        },
    }
    if "pattern" in text_schema:
        definition["strict"] = True
    return definition


class ToolSet:
    """A request's tools by their functions' names: its `tools`, and those that its items add."""

    def __init__(self, request: protocol.ResponsesRequest) -> None:
        self.by_name: dict[str, FunctionTool] = {}
        self._choice = request.tool_choice
        self._add(request.tools, "tools")
        for index, item in enumerate(request.input):
            if isinstance(item, item_types.AdditionalTools | item_types.ToolSearchOutput):
                is_found = isinstance(item, item_types.ToolSearchOutput)
                self._add(item.tools, f"input[{index}].tools", is_found=is_found)

    def offered(self) -> list[FunctionTool]:
        """Returns the tools that the model is shown. A namespace's first has its description."""
        described_namespaces: set[str | None] = set()
        offered = []
        for tool in self._select():
            if tool.namespace_description and tool.namespace not in described_namespaces:
                described_namespaces.add(tool.namespace)
                offered.append(_with_namespace_description(tool))
            else:
                offered.append(tool)
        return offered

    def chat_tool_choice(self) -> str | Json:
        """Returns the `tool_choice` of the chat request."""
        choice = self._choice
        functions = [
            {"type": "function", "function": {"name": name}} for name in self._named_functions()
        ]
        if choice.type == "allowed_tools":
            allowed = {"mode": choice.mode, "tools": functions}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return functions[0] if choice.type in ("function", "custom") else choice.type

    def _add(self, tools: Sequence[tool_types.Tool], path: str, is_found: bool = False) -> None:
        """Adds a list of tools. It may define again one that an earlier list has."""
        names_in_list = set()
        for tool in read_tools(tools, path):
            name = tool.function_name
            earlier = self.by_name.get(name, tool)
            is_same_tool = (earlier.kind, earlier.name) == (tool.kind, tool.name)
            if not is_same_tool or (name in names_in_list and not is_found):
                raise FieldError.at(tool.path, f"two tools are named {name[:128]!r}")
            names_in_list.add(name)
            self.by_name[name] = replace(tool, is_deferred=False) if is_found else tool

    def _select(self) -> list[FunctionTool]:
        """Returns the tools, less those that wait for a tool search and that are not named."""
        tools = list(self.by_name.values())
        if not any(tool.kind == "tool_search" for tool in tools):
            return tools
        named = set(self._named_functions())
        return [tool for tool in tools if not tool.is_deferred or tool.function_name in named]

    def _named_functions(self) -> list[str]:
        """Returns the names of the functions that `tool_choice` forces or allows."""
        choice = self._choice
        if choice.type in ("function", "custom"):
            return [self._find(choice.namespace, choice.name or "", "tool_choice")]
        names = set()
        namespaces = set()
        for index, reference in enumerate(choice.tools or ()):
            if reference.type == "namespace":
                namespaces.add(reference.name)
            else:
                name = TOOL_SEARCH_NAME if reference.type == "tool_search" else reference.name
                names.add(self._find(reference.namespace, name, f"tool_choice.tools[{index}]"))
        tools = self.by_name.items()
        return [name for name, tool in tools if name in names or tool.namespace in namespaces]

    def _find(self, namespace: str | None, name: str, param: str) -> str:
        """Returns a tool's function name. Its namespace is needed only to tell it from another."""
        full_name = function_name(namespace, name)
        if full_name in self.by_name:
            return full_name
        matches = [tool for tool in self.by_name.values() if tool.name == full_name]
        if len(matches) != 1:
            problem = "is in several namespaces" if matches else "is not in tools"
            raise FieldError.at(param, f"it names {full_name[:128]!r}, which {problem}")
        return matches[0].function_name


def _with_namespace_description(tool: FunctionTool) -> FunctionTool:
    note = f"About all the {tool.namespace}__ tools: {tool.namespace_description}"
    description = "\n\n".join(filter(None, [tool.definition["description"], note]))
    return replace(tool, definition=tool.definition | {"description": description})
