"""Turns a request's instructions and input items into chat messages."""

from turnout.prompts.conversation import text_part
from turnout.prompts.errors import FieldError
from turnout.server.encoded_reasoning import decode_reasoning
from turnout.server.field_names import FieldNames
from turnout.server.responses import item_types, protocol
from turnout.server.responses.custom_input import INPUT_KEY
from turnout.server.responses.tools import TOOL_SEARCH_NAME, function_name, read_tools
from turnout.server.schema import Json

_Call = item_types.FunctionCall | item_types.CustomToolCall | item_types.ToolSearchCall


def to_messages(request: protocol.ResponsesRequest, names: FieldNames) -> list[Json]:
    """Returns the chat messages, and records in `names` which item each has come from."""
    writer = _MessageWriter(names)
    if request.instructions:
        writer.add_instructions(request.instructions)
    for index, item in enumerate(request.input):
        writer.add_item(item, f"input[{index}]")
    return writer.finish()


class _MessageWriter:
    """Writes messages item by item. The reasoning, text and calls of a reply become one."""

    def __init__(self, names: FieldNames) -> None:
        self._names = names
        self._messages: list[Json] = []
        self._follows_answer = False  # the last item was an assistant's message, and no preamble

    def add_instructions(self, instructions: str) -> None:
        self._append({"role": "system", "content": instructions}, "instructions")

    def add_item(self, item: item_types.Item, path: str) -> None:
        is_answer = False
        match item:
            case item_types.Message(role="assistant"):
                self._add_reply_text(item, path)
                is_answer = item.phase != "commentary"
            case item_types.Message():
                self._append({"role": item.role, "name": item.name}, path)
                self._set_content(item.content, f"{path}.content")
            case item_types.AgentMessage():
                self._append({"role": "user"}, path)
                self._set_content(item.content, f"{path}.content")
            case item_types.Reasoning():
                reasoning = _read_reasoning(item, path)
                if reasoning:
                    self._reply(path)["reasoning"].append(reasoning)
            case (
                item_types.FunctionCall()
                | item_types.CustomToolCall()
                | item_types.ToolSearchCall()
            ):
                self._add_call(item, path)
            case item_types.ToolOutput():
                name = item.name and function_name(item.namespace, item.name)
                self._add_result(item.call_id, name, path)
                self._set_content(item.output, f"{path}.output")
            case item_types.ToolSearchOutput():
                self._add_result(item.call_id, TOOL_SEARCH_NAME, path)
                self._set_content(_search_result(item), f"{path}.tools")
        self._follows_answer = is_answer

    def finish(self) -> list[Json]:
        for message in self._messages:
            message["content"] = message["content"] or ""
            if message["role"] == "assistant":
                message["reasoning"] = "\n".join(message["reasoning"]) or None
        return self._messages

    def _add_reply_text(self, item: item_types.Message, path: str) -> None:
        is_next_turn = self._follows_answer and not self._messages[-1]["tool_calls"]
        reply = self._reply(path, is_next_turn)
        reply["name"] = item.name
        if isinstance(item.content, list):
            self._add_parts(item.content, f"{path}.content")
        elif item.content:
            reply["content"].append(text_part(item.content))

    def _add_call(self, item: _Call, path: str) -> None:
        if isinstance(item, item_types.ToolSearchCall):
            name = TOOL_SEARCH_NAME
        else:
            name = function_name(item.namespace, item.name)
        if isinstance(item, item_types.CustomToolCall):
            arguments_field = "input"
            arguments = {INPUT_KEY: item.input}
        else:
            arguments_field = "arguments"
            arguments = item.arguments

        calls = self._reply(path)["tool_calls"]
        call_path = f".tool_calls[{len(calls)}]"
        self._record(call_path, path)
        self._record(f"{call_path}.function.arguments", f"{path}.{arguments_field}")
        function = {"name": name, "arguments": arguments}
        calls.append({"id": item.call_id, "type": "function", "function": function})

    def _add_result(self, call_id: str | None, name: str | None, path: str) -> None:
        self._append({"role": "tool", "tool_call_id": call_id, "name": name}, path)
        self._record(".tool_call_id", f"{path}.call_id")

    def _set_content(self, content: str | list[item_types.ContentPart], path: str) -> None:
        """Sets the content of the last message."""
        self._record(".content", path)
        if isinstance(content, str):
            self._messages[-1]["content"] = content
        else:
            self._messages[-1]["content"] = []
            self._add_parts(content, path)

    def _add_parts(self, parts: list[item_types.ContentPart], path: str) -> None:
        """Adds to the content of the last message."""
        chat_parts = self._messages[-1]["content"]
        for position, part in enumerate(parts):
            self._record(f".content[{len(chat_parts)}]", f"{path}[{position}]")
            chat_parts.append(_to_part(part))

    def _reply(self, path: str, is_next_turn: bool = False) -> Json:
        """Returns the assistant's message that an item belongs to, which may be a new one."""
        if is_next_turn or not self._messages or self._messages[-1]["role"] != "assistant":
            reply = {"role": "assistant", "content": [], "reasoning": [], "tool_calls": []}
            self._append(reply, path)
        return self._messages[-1]

    def _append(self, message: Json, path: str) -> None:
        self._messages.append(message)
        self._record("", path)

    def _record(self, field: str, source: str) -> None:
        """Records the source of a field of the last message."""
        self._names.add(f"messages[{len(self._messages) - 1}]{field}", source)


def _read_reasoning(item: item_types.Reasoning, path: str) -> str:
    """Returns an item's text: its content, else its encoded form, else its summary."""
    content = "\n".join(part.text for part in item.content if part.text)
    summary = "\n".join(part.text for part in item.summary if part.text)
    if content or not item.encrypted_content:
        return content or summary
    decoded = decode_reasoning(item.encrypted_content)
    if decoded is None and not summary:
        problem = "Turnout cannot read another server's reasoning; leave this item out"
        raise FieldError.at(f"{path}.encrypted_content", problem)
    return decoded or summary


def _to_part(part: item_types.ContentPart) -> Json:
    if part.type == "input_image":
        return {"type": "image_url", "image_url": {"url": part.value, "detail": part.detail}}
    if part.input_audio is not None:
        return {"type": "input_audio", "input_audio": part.input_audio}
    if part.type == "input_audio":
        return {"type": "audio_url", "audio_url": {"url": part.value}}
    return text_part(part.value)


def _search_result(item: item_types.ToolSearchOutput) -> str:
    """Returns the names of the tools that were found. The list of tools has their definitions."""
    names = [tool.function_name for tool in read_tools(item.tools, "tools")]
    if not names:
        return "No tools were found."
    return f"These tools can now be called: {', '.join(names)}"
