"""A checked conversation, which is what chat templates and the harmony renderer are given."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

Json = dict[str, Any]
Content = str | list[Json]  # a part of media holds only its type
# A prompt ends by opening the assistant's turn, after its last message, or inside that message.
PromptEnding = Literal["generation_prompt", "closed", "continued"]

INSTRUCTION_ROLES = ("system", "developer")
ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients and templates differ


@dataclass(frozen=True)
class ChatToolCall:
    """A tool call of an earlier turn."""

    number: int  # among all the calls of the conversation
    name: str
    arguments: Json | str  # text, unless it holds an object
    arguments_text: str  # as the model wrote it
    extra_fields: Json  # such as `id`
    is_nested: bool  # the name and arguments came under "function", as in OpenAI's API

    def as_json(self) -> Json:
        """Returns the call as a chat template takes it."""
        function = {"name": self.name, "arguments": self.arguments}
        return self.extra_fields | ({"function": function} if self.is_nested else function)


@dataclass(frozen=True)
class ChatMessage:
    """One message of a conversation."""

    index: int  # in the request, for errors
    role: str
    content: Content
    name: str | None = None  # of the speaker, where it tells the model something
    reasoning: str | None = None
    calls: Sequence[ChatToolCall] = ()
    answered_call: ChatToolCall | None = None  # the call whose result this is
    extra_fields: Json = field(default_factory=dict)  # such as `tool_call_id`

    @property
    def parts(self) -> list[Json]:
        """The content as a list of parts."""
        return [text_part(self.content)] if isinstance(self.content, str) else self.content

    @property
    def texts(self) -> list[str]:
        """The texts of the content, without its media."""
        return [part["text"] for part in self.parts if part["type"] == "text"]

    @property
    def has_media(self) -> bool:
        """Whether the content holds an image, a video or audio."""
        return any(part["type"] != "text" for part in self.parts)

    def map_texts(self, change: Callable[[str], str]) -> "ChatMessage":
        """Returns the message with `change` applied to each text of its content, in order."""
        if isinstance(self.content, str):
            return replace(self, content=change(self.content))
        parts = [
            text_part(change(part["text"])) if "text" in part else part for part in self.content
        ]
        return replace(self, content=parts)

    def as_json(self) -> Json:
        """Returns the message as a chat template takes it."""
        message: Json = {"role": self.role, "content": self.content, **self.extra_fields}
        if self.name is not None:
            message["name"] = self.name
        if self.reasoning is not None:
            message |= dict.fromkeys(REASONING_KEYS, self.reasoning)
        if self.calls:
            message["tool_calls"] = [call.as_json() for call in self.calls]
        return message


@dataclass(frozen=True)
class Conversation:
    """All that a chat prompt must show, and how it ends."""

    messages: Sequence[ChatMessage]
    tools: Sequence[Json]
    ending: PromptEnding


def text_part(text: str) -> Json:
    """Returns the content part for a text."""
    return {"type": "text", "text": text}


def concatenate(contents: Sequence[Content], separator: str) -> Content:
    """Joins the contents that are not empty. The result is a string if they all are."""
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(map(str, contents))
    parts: list[Json] = []
    for content in contents:
        parts += [text_part(content)] if isinstance(content, str) else content
    return join_text_runs(parts, separator)


def join_text_runs(parts: Sequence[Json], separator: str) -> list[Json]:
    """Returns the parts with each run of texts joined into one."""
    joined: list[Json] = []
    for is_text, group in groupby(parts, lambda part: part["type"] == "text"):
        if is_text:
            joined.append(text_part(separator.join(part["text"] for part in group)))
        else:
            joined += group
    return joined


def function_of(tool: Json) -> Json:
    """Returns a tool's name, description and parameters, which may be nested under "function"."""
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def with_function(tool: Json, function: Json) -> Json:
    """Returns the tool with `function` in place of what `function_of` finds."""
    return function if function_of(tool) is tool else tool | {"function": function}


def match_tool_results(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Finds the call that each tool result answers, and puts results in the order of their calls.

    Prompts have no ids, so the order is all that tells the model which result is which.
    """
    matcher = _CallMatcher()
    ordered: list[ChatMessage] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            run = matcher.match(run)
            if all(result.answered_call for result in run):
                run.sort(key=_call_number)
        else:
            for message in run:
                matcher.add_calls(message.calls)
        ordered += run
    return ordered


def _call_number(result: ChatMessage) -> int:
    assert result.answered_call
    return result.answered_call.number


class _CallMatcher:
    """Matches results with calls by `tool_call_id`, else by `name`, else by order."""

    def __init__(self) -> None:
        self._calls_by_id: dict[str, deque[ChatToolCall]] = {}  # some clients repeat an id
        self._answered_numbers: set[int] = set()
        # The calls of the last message that made any. The name None stands for all of them.
        self._latest_calls: Sequence[ChatToolCall] = ()
        self._latest_by_name: dict[str | None, deque[ChatToolCall]] = {}
        self._latest_have_ids = False

    def add_calls(self, calls: Sequence[ChatToolCall]) -> None:
        """Records the calls of one message."""
        if not calls:
            return
        calls_by_id: dict[str, deque[ChatToolCall]] = defaultdict(deque)
        self._latest_by_name = defaultdict(deque, {None: deque(calls)})
        for call in calls:
            self._latest_by_name[call.name].append(call)
            call_id = call.extra_fields.get("id")
            if call_id:
                calls_by_id[str(call_id)].append(call)
        self._calls_by_id |= calls_by_id
        self._latest_calls = calls
        self._latest_have_ids = bool(calls_by_id)

    def match(self, results: Sequence[ChatMessage]) -> list[ChatMessage]:
        """Returns a run of results, each with the call that it answers if there is one."""
        # Ids go first, so that a result without one cannot take another's call.
        calls = [self._take_by_id(result) for result in results]
        matched = []
        for result, call in zip(results, calls, strict=True):
            if call is None:
                call = self._take_by_name_or_order(result)
            matched.append(replace(result, answered_call=call))
        return matched

    def _take_by_id(self, result: ChatMessage) -> ChatToolCall | None:
        calls = self._calls_by_id.get(str(result.extra_fields.get("tool_call_id", "")))
        if not calls:
            return None
        call = calls.popleft() if len(calls) > 1 else calls[0]  # the last may have several results
        self._answered_numbers.add(call.number)
        return call

    def _take_by_name_or_order(self, result: ChatMessage) -> ChatToolCall | None:
        if len(self._latest_calls) == 1:
            return self._latest_calls[0]
        if self._latest_have_ids and result.extra_fields.get("tool_call_id"):
            return None
        name = str(result.extra_fields.get("name", ""))
        calls = self._latest_by_name.get(name if name in self._latest_by_name else None)
        while calls:
            call = calls.popleft()
            if call.number not in self._answered_numbers:
                self._answered_numbers.add(call.number)
                return call
        return None
