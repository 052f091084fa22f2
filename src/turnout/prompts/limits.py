"""Limits on a chat request, which bound the time that validating and rendering it can take.

The checks take values of any type and pass over those of the wrong one, so they can run before
anything else has looked at a request. Each stops as soon as its limit is passed.
"""

from collections.abc import Mapping, Sequence

from turnout.config.structured import MAX_DEPTH
from turnout.prompts.errors import FieldError

MAX_MESSAGES = 4096
MAX_PARTS = 16_384  # in all the messages together
MAX_TOOL_CALLS = 8192  # in all the messages together
MAX_TOOLS = 512
MAX_JSON_VALUES = 131_072  # in the tools, in the template's variables, or in all calls' arguments
MAX_JSON_CHARACTERS = 1 << 20  # of the keys and strings in the tools, or in the variables
MAX_CHAT_CHARACTERS = 1 << 23  # of the messages, with the reasoning that a template may drop
MAX_RENDER_SECONDS = 4  # of processor time. Some templates are quadratic in the messages.

_LIST_TYPES = (list, tuple)
_SCALAR_TYPES = (int, float, type(None))


class JsonBudget:
    """Counts the values and characters of JSON data, and refuses it once it has too many."""

    def __init__(
        self, subject: str, max_characters: int = MAX_JSON_CHARACTERS, max_depth: int = MAX_DEPTH
    ) -> None:
        """Starts at nothing. `subject` is what errors call the data."""
        self._subject = subject
        self._max_characters = max_characters
        self._max_depth = max_depth
        self._num_values = 0
        self._num_characters = 0

    def spend(self, value: object, param: str) -> None:
        """Adds `value`, the content of the field `param`, to the counts."""
        level = [value]
        self._count_values(1, param)
        for _ in range(self._max_depth + 1):
            next_level: list[object] = []
            for node in level:
                if isinstance(node, str):
                    self._num_characters += len(node)
                elif not isinstance(node, _SCALAR_TYPES):
                    next_level += self._children(node, param)
            if self._num_characters > self._max_characters:
                raise self._error(param, f"{self._max_characters:,} characters")
            if not next_level:
                return
            level = next_level
        raise FieldError(
            f"{param} is nested more than {self._max_depth} objects and arrays deep", param
        )

    def _children(self, node: object, param: str) -> Sequence[object]:
        """Counts the values in a list or an object, and returns them with their keys."""
        if not isinstance(node, (*_LIST_TYPES, Mapping)):
            return ()
        self._count_values(len(node), param)
        return [*node, *node.values()] if isinstance(node, Mapping) else node

    def _count_values(self, count: int, param: str) -> None:
        self._num_values += count
        if self._num_values > MAX_JSON_VALUES:
            raise self._error(param, f"{MAX_JSON_VALUES:,} JSON values")

    def _error(self, param: str, limit: str) -> FieldError:
        return FieldError.at(param, f"{self._subject} may hold at most {limit} in all")


def max_prompt_characters(max_tokens: int) -> int:
    """Returns the length of the longest text that is tokenized for a prompt of `max_tokens`."""
    return max(1 << 20, 10 * max_tokens)


def check_chat_limits(messages: object, tools: object, variables: object) -> None:
    """Raises FieldError if a request's messages, tools or template variables are past a limit."""
    if isinstance(messages, _LIST_TYPES):
        check_count("messages", "messages", len(messages), MAX_MESSAGES)
        check_count("messages", "content parts", _count_items(messages, "content"), MAX_PARTS)
        check_count("messages", "tool calls", _count_items(messages, "tool_calls"), MAX_TOOL_CALLS)
    if isinstance(tools, _LIST_TYPES):
        check_count("tools", "tools", len(tools), MAX_TOOLS)
        _check_tool_sizes(tools)
    JsonBudget("the template's variables").spend(variables, "chat_template_kwargs")


def _count_items(messages: Sequence[object], key: str) -> int:
    """Returns how many items the messages have in their lists named `key`."""
    fields = (message.get(key) for message in messages if isinstance(message, Mapping))
    return sum(len(field) for field in fields if isinstance(field, _LIST_TYPES))


def check_count(param: str, items: str, count: int, limit: int) -> None:
    """Raises FieldError if the field `param` has more than `limit` of these items."""
    if count > limit:
        raise FieldError.at(param, f"a request may have at most {limit:,} {items}, not {count:,}")


def _check_tool_sizes(tools: Sequence[object]) -> None:
    budget = JsonBudget("the tools")
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if isinstance(function, Mapping):
            # The schema is measured apart, so that its depth counts from its own root.
            budget.spend(function.get("parameters"), f"tools[{index}].function.parameters")
            budget.spend(function.get("description"), f"tools[{index}].function.description")
        else:
            budget.spend(tool, f"tools[{index}]")
