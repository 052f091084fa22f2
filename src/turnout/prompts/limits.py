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

_LISTS = (list, tuple)
_SCALARS = (int, float, type(None))


class JsonBudget:
    """Counts the values and characters of JSON data, and refuses it once it has too many."""

    def __init__(
        self, subject: str, max_characters: int = MAX_JSON_CHARACTERS, max_depth: int = MAX_DEPTH
    ) -> None:
        self._subject = subject
        self._max_characters = max_characters
        self._max_depth = max_depth
        self._values = 0
        self._characters = 0

    def spend(self, value: object, param: str) -> None:
        """Adds `value`, the content of the field `param`, to the counts."""
        level = [value]
        self._count(1, param)
        for _ in range(self._max_depth + 1):
            below: list[object] = []
            for node in level:
                if isinstance(node, str):
                    self._characters += len(node)
                elif not isinstance(node, _SCALARS):
                    below += self._children(node, param)
            if self._characters > self._max_characters:
                raise self._error(param, f"{self._max_characters:,} characters")
            if not below:
                return
            level = below
        raise FieldError(
            f"{param} is nested more than {self._max_depth} objects and arrays deep", param
        )

    def _children(self, node: object, param: str) -> Sequence[object]:
        if not isinstance(node, (*_LISTS, Mapping)):
            return ()
        self._count(len(node), param)
        return [*node, *node.values()] if isinstance(node, Mapping) else node

    def _count(self, values: int, param: str) -> None:
        self._values += values
        if self._values > MAX_JSON_VALUES:
            raise self._error(param, f"{MAX_JSON_VALUES:,} JSON values")

    def _error(self, param: str, limit: str) -> FieldError:
        return FieldError.at(param, f"{self._subject} may hold at most {limit} in all")


def max_prompt_characters(max_tokens: int) -> int:
    """Returns the length of the longest text that is tokenized for a prompt of `max_tokens`."""
    return max(1 << 20, 10 * max_tokens)


def check_chat_limits(messages: object, tools: object, variables: object) -> None:
    """Raises FieldError if a request's messages, tools or template variables are past a limit."""
    if isinstance(messages, _LISTS):
        _check_count("messages", "messages", len(messages), MAX_MESSAGES)
        _check_count("messages", "content parts", _total(messages, "content"), MAX_PARTS)
        _check_count("messages", "tool calls", _total(messages, "tool_calls"), MAX_TOOL_CALLS)
    if isinstance(tools, _LISTS):
        _check_count("tools", "tools", len(tools), MAX_TOOLS)
        _check_tool_sizes(tools)
    JsonBudget("the template's variables").spend(variables, "chat_template_kwargs")


def _total(messages: Sequence[object], key: str) -> int:
    """Returns how many items the messages have in their lists named `key`."""
    fields = (message.get(key) for message in messages if isinstance(message, Mapping))
    return sum(len(field) for field in fields if isinstance(field, _LISTS))


def _check_count(param: str, items: str, count: int, limit: int) -> None:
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
