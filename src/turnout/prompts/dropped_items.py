"""Finds what a chat template leaves out of one conversation.

Searching the prompt for the user's own words would not do: templates trim and escape them, and
"yes" may be there for another reason. So a copy of the conversation is rendered in which each item
ends in a unique number, its tracer. An item was dropped if its tracer is not in the output.
"""

import re
import secrets
from dataclasses import replace
from typing import Literal, NamedTuple

from turnout.prompts.conversation import (
    ChatMessage,
    ChatToolCall,
    Conversation,
    Json,
    function_of,
    with_function,
)

ItemKind = Literal["text", "name", "call", "tool"]

# Digits survive JSON, repr and changes of case.
_TRACER_PREFIX = str(10**15 + secrets.randbelow(10**15))
_TRACER = re.compile(_TRACER_PREFIX + r"\d{6}")


class TracedItem(NamedTuple):
    """Something that the model must see."""

    kind: ItemKind
    position: int  # of its message or tool in the request
    param: str  # its path in the request
    is_tool_name: bool = False


class TracedConversation:
    """Holds the traced copy of a conversation, and knows which item each tracer stands for."""

    def __init__(self, conversation: Conversation) -> None:
        self._items: dict[str, TracedItem] = {}
        messages = [self._trace_message(message) for message in conversation.messages]
        tools = [self._trace_tool(index, tool) for index, tool in enumerate(conversation.tools)]
        self.conversation = replace(conversation, messages=messages, tools=tools)

    def dropped_items(self, output: str) -> list[TracedItem]:
        """Returns the items whose tracers are missing from a template's output."""
        shown = set(_TRACER.findall(output))
        return [item for tracer, item in self._items.items() if tracer not in shown]

    def _new_tracer(
        self, kind: ItemKind, position: int, param: str, is_tool_name: bool = False
    ) -> str:
        tracer = f"{_TRACER_PREFIX}{len(self._items):06}"
        self._items[tracer] = TracedItem(kind, position, param, is_tool_name)
        return tracer

    def _trace_message(self, message: ChatMessage) -> ChatMessage:
        index = message.index
        param = f"messages[{index}]"

        def trace_text(text: str) -> str:
            # A blank result is still a result, and tells which call the next one answers.
            if text.strip() or message.role == "tool":
                return text + self._new_tracer("text", index, f"{param}.content")
            return text

        message = message.map_texts(trace_text)
        name = message.name
        if name:
            name += self._new_tracer("name", index, f"{param}.name")
        calls = []
        for position, call in enumerate(message.calls):
            calls.append(self._trace_call(call, index, f"{param}.tool_calls[{position}]"))
        return replace(message, name=name, calls=calls)

    def _trace_call(self, call: ChatToolCall, index: int, param: str) -> ChatToolCall:
        name = call.name + self._new_tracer("call", index, param)
        if not call.arguments:
            return replace(call, name=name)
        tracer = self._new_tracer("call", index, f"{param}.function.arguments")
        if isinstance(call.arguments, str):
            return replace(call, name=name, arguments=call.arguments + tracer)
        return replace(call, name=name, arguments=call.arguments | {"traced": tracer})

    def _trace_tool(self, index: int, tool: Json) -> Json:
        """Traces the name, the description and the parameters, but not the details of a schema."""
        param = f"tools[{index}].function"
        function = dict(function_of(tool))
        for key in ("name", "description"):
            if isinstance(function.get(key), str) and function[key].strip():
                function[key] += self._new_tracer(
                    "tool", index, f"{param}.{key}", is_tool_name=key == "name"
                )
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        if isinstance(properties, dict) and properties:
            tracer = self._new_tracer("tool", index, f"{param}.parameters")
            traced = properties | {tracer: {"type": "string", "description": ""}}
            function["parameters"] = function["parameters"] | {"properties": traced}
        return with_function(tool, function)
