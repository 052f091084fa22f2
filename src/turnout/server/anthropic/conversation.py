"""Translates the system prompt and the messages of a Messages request into chat messages."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from turnout.prompts.conversation import join_text_runs, text_part
from turnout.server.anthropic import message_types, protocol
from turnout.server.encoded_reasoning import decode_reasoning
from turnout.server.field_names import FieldNames
from turnout.server.schema import Json

PathAndBlock = tuple[str, message_types.Block]

# Claude Code's first system block is meant for Anthropic's servers. It holds a hash of the
# conversation, so no two conversations would share a cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_ERROR_MARK = "Error:"  # chat templates have no field for a call that failed


class ChatMessages:
    """Builds the chat `messages`, and records in `names` where each came from."""

    def __init__(self, request: protocol.CountTokensRequest, names: FieldNames) -> None:
        self.messages: list[Json] = []
        self._names = names
        self._add_system(request.system, "system")
        # As in Anthropic's API, consecutive messages of one role are one turn.
        for role, group in groupby(_shown_messages(request.messages), lambda item: item[1].role):
            run = list(group)
            blocks = [
                item for index, message in run for item in message_types.blocks_of(index, message)
            ]
            first_index, _ = run[0]
            path = f"messages[{first_index}]"
            if role == "system":
                self._add_system([block for _, block in blocks], path)
            elif role == "user":
                self._add_user_turn(blocks, path)
            else:
                self._add_assistant_turn(blocks, path)

    def _add(self, message: Json, path: str) -> str:
        """Appends a chat message that came from `path`, and returns its own path."""
        chat_path = f"messages[{len(self.messages)}]"
        self._names.add(chat_path, path)
        self.messages.append(message)
        return chat_path

    def _add_system(self, blocks: Iterable[message_types.Block], path: str) -> None:
        texts = [block.text for block in blocks if isinstance(block, message_types.TextBlock)]
        parts = [text_part(_without_billing_header(text)) for text in texts]
        content = _content(parts)
        if content:
            self._add({"role": "system", "content": content}, path)

    def _add_user_turn(self, blocks: Sequence[PathAndBlock], path: str) -> None:
        """Adds a tool message for each result, and a user message for each run of other blocks."""
        parts: list[Json] = []
        for block_path, block in blocks:
            if not isinstance(block, message_types.ToolResultBlock):
                parts += _parts(block)
                continue
            if parts:
                self._add({"role": "user", "content": _content(parts)}, path)
                parts = []
            chat_path = self._add(_tool_message(block), block_path)
            self._names.add(f"{chat_path}.tool_call_id", f"{block_path}.tool_use_id")
        if parts or not blocks:
            self._add({"role": "user", "content": _content(parts)}, path)

    def _add_assistant_turn(self, blocks: Sequence[PathAndBlock], path: str) -> None:
        parts = []
        thoughts = []
        calls = {}  # by path
        for block_path, block in blocks:
            match block:
                case message_types.TextBlock():
                    parts.append(text_part(block.text))
                case message_types.ThinkingBlock():
                    thoughts.append(block.thinking or decode_reasoning(block.signature) or "")
                case message_types.ToolUseBlock():
                    function = {"name": block.name, "arguments": block.input}
                    calls[block_path] = {"id": block.id, "type": "function", "function": function}
        message = {
            "role": "assistant",
            "content": _content(parts),
            "reasoning": "".join(thoughts) or None,
            "tool_calls": list(calls.values()),
        }
        chat_path = self._add(message, path)
        for position, block_path in enumerate(calls):
            self._names.add(f"{chat_path}.tool_calls[{position}]", block_path)


def clear_old_thinking(messages: Sequence[Json], num_turns_kept: int) -> None:
    """Removes the reasoning of all but the last turns that have any. A tool loop is one turn."""
    num_later_turns = 0
    turn_has_reasoning = False
    for message in reversed(messages):
        if message["role"] == "user" and turn_has_reasoning:
            num_later_turns += 1
            turn_has_reasoning = False
        elif message.get("reasoning"):
            turn_has_reasoning = True
            if num_later_turns >= num_turns_kept:
                message["reasoning"] = None


def _shown_messages(
    messages: Sequence[message_types.Message],
) -> list[tuple[int, message_types.Message]]:
    """Returns the messages with their indices, except for system messages that have expired."""
    user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
    last_user_index = max(user_indices, default=-1)
    shown = []
    for index, message in enumerate(messages):
        expires = message.role == "system" and message.clear_at == "next_user_message"
        if not expires or index > last_user_index:
            shown.append((index, message))
    return shown


def _without_billing_header(text: str) -> str:
    if not text.startswith(_BILLING_HEADER):
        return text
    _, _, later_lines = text.partition("\n")
    return later_lines


def _tool_message(result: message_types.ToolResultBlock) -> Json:
    parts = [part for block in result.content for part in _parts(block)]
    if result.is_error or result.status == "failed":
        parts = join_text_runs([text_part(_ERROR_MARK), *parts], "\n")
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": _content(parts)}


def _parts(block: message_types.Block | message_types.ResultBlock) -> list[Json]:
    """Returns the content parts for a block of a user's message or of a tool's result."""
    match block:
        case message_types.TextBlock():
            return [text_part(block.text)]
        case message_types.ImageBlock(source=message_types.UrlSource(url=url)):
            return [_image_part(url)]
        case message_types.ImageBlock(source=message_types.Base64Source(data=data)):
            return [_image_part(f"data:image/*;base64,{data}")]
        case message_types.DocumentBlock(source=source):
            if isinstance(source, message_types.TextSource):
                body = [text_part(source.data)]
            else:
                body = [part for inner in source.content for part in _parts(inner)]
            return _tagged("document", {"title": block.title, "context": block.context}, body)
        case message_types.SearchResultBlock():
            body = [text_part(inner.text) for inner in block.content]
            return _tagged("search_result", {"title": block.title, "source": block.source}, body)
        case message_types.ToolReferenceBlock():
            return [text_part(f"The tool {block.tool_name} is now available.\n")]
    raise AssertionError(f"a {block.type} block has no content parts")


def _image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _tagged(tag: str, labels: dict[str, str | None], body: Sequence[Json]) -> list[Json]:
    """Returns the parts of `body` between XML tags, after those of its labels that are set."""
    label_lines = [text_part(f"<{name}>{text}</{name}>") for name, text in labels.items() if text]
    lines = [text_part(f"<{tag}>"), *label_lines, *body, text_part(f"</{tag}>\n")]
    return join_text_runs(lines, "\n")


def _content(parts: Sequence[Json]) -> str | list[Json]:
    """Returns a chat message's content: the parts that are not empty, or the text of a sole one."""
    kept = [part for part in parts if part.get("text") != ""]
    if not kept:
        return ""
    if len(kept) == 1 and kept[0]["type"] == "text":
        return str(kept[0]["text"])
    return kept
