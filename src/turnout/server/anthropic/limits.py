"""Limits that bound the work of validating and translating a Messages request.

The chat request that it becomes then has to keep to the limits of every other.
"""

from turnout.prompts.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, check_count
from turnout.server.request_limits import list_at
from turnout.server.schema import Json

_MAX_BLOCK_DEPTH = 3  # a text in a document in a tool result


def check_messages_and_tools(content: Json) -> None:
    """Raises FieldError if a body, whose values may be of any type, is past a limit."""
    messages = list_at(content, "messages")
    check_count("messages", "messages", len(messages), MAX_MESSAGES)
    _check_block_count(messages)
    check_count("tools", "tools", len(list_at(content, "tools")), MAX_TOOLS)


def _check_block_count(messages: list[object]) -> None:
    """Raises FieldError if there are too many blocks, with those in results and documents."""
    owners = messages
    num_blocks = 0
    for _ in range(_MAX_BLOCK_DEPTH):
        block_lists = [_inner_blocks(owner) for owner in owners]
        num_blocks += sum(map(len, block_lists))
        check_count("messages", "content blocks", num_blocks, MAX_PARTS)
        owners = [block for blocks in block_lists for block in blocks]


def _inner_blocks(owner: object) -> list[object]:
    """Returns the blocks in a message or a block that has not been validated."""
    if isinstance(owner, dict) and owner.get("type") == "document":
        return list_at(owner.get("source"), "content")
    return list_at(owner, "content")
