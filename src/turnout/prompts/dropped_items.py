"""Finds what a chat template leaves out of one conversation.

Searching the prompt for the user's own words would not do: templates trim and escape them, and
"yes" may be there for another reason. So a copy of the conversation is rendered in which each item
ends in a unique number, its tracer. An item is lost if its tracer is not in the output.
"""

import re
import secrets
from dataclasses import replace
from typing import Literal, NamedTuple

from turnout.prompts.conversation import (
    Call,
    Conversation,
    Json,
    Message,
    function_of,
    with_function,
)

Kind = Literal["text", "name", "call", "tool"]

_PREFIX = str(10**15 + secrets.randbelow(10**15))  # digits survive JSON, repr and changes of case
_TRACER = re.compile(_PREFIX + r"\d{6}")


class Item(NamedTuple):
    """Something that the model must see."""

    kind: Kind
    position: int  # of its message or tool in the request
    param: str


class Tracing:
    """Holds the traced copy of a conversation, and knows which item each tracer stands for."""

    def __init__(self, conversation: Conversation) -> None:
        self._items: dict[str, Item] = {}
        messages = [self._trace_message(message) for message in conversation.messages]
        tools = [self._trace_tool(index, tool) for index, tool in enumerate(conversation.tools)]
        self.conversation = replace(conversation, messages=messages, tools=tools)

    def lost(self, output: str) -> list[Item]:
        """Returns the items whose tracers are missing from `output`."""
        found = set(_TRACER.findall(output))
        return [item for tracer, item in self._items.items() if tracer not in found]

    def _tracer(self, kind: Kind, position: int, param: str) -> str:
        tracer = f"{_PREFIX}{len(self._items):06}"
        self._items[tracer] = Item(kind, position, param)
        return tracer

    def _trace_message(self, message: Message) -> Message:
        index = message.index
        param = f"messages[{index}]"

        def trace_text(text: str) -> str:
            # A blank result is still a result, and tells which call the next one answers.
            if text.strip() or message.role == "tool":
                return text + self._tracer("text", index, f"{param}.content")
            return text

        message = message.map_texts(trace_text)
        name = message.name
        if name:
            name += self._tracer("name", index, f"{param}.name")
        calls = []
        for place, call in enumerate(message.calls):
            calls.append(self._trace_call(call, index, f"{param}.tool_calls[{place}]"))
        return replace(message, name=name, calls=calls)

    def _trace_call(self, call: Call, index: int, param: str) -> Call:
        name = call.name + self._tracer("call", index, param)
        if not call.arguments:
            return replace(call, name=name)
        tracer = self._tracer("call", index, f"{param}.function.arguments")
        if isinstance(call.arguments, str):
            return replace(call, name=name, arguments=call.arguments + tracer)
        return replace(call, name=name, arguments=call.arguments | {"traced": tracer})

    def _trace_tool(self, index: int, tool: Json) -> Json:
        """Traces the name, the description and the parameters, but not the details of a schema."""
        param = f"tools[{index}].function"
        function = dict(function_of(tool))
        for key in ("name", "description"):
            if isinstance(function.get(key), str) and function[key].strip():
                function[key] += self._tracer("tool", index, f"{param}.{key}")
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        if isinstance(properties, dict) and properties:
            tracer = self._tracer("tool", index, f"{param}.parameters")
            traced = properties | {tracer: {"type": "string", "description": ""}}
            function["parameters"] = function["parameters"] | {"properties": traced}
        return with_function(tool, function)
