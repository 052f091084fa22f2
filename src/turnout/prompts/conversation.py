"""A checked conversation, which is what chat templates and the harmony renderer are given."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

Json = dict[str, Any]
Content = str | list[Json]  # a part of media holds only its type
Ending = Literal["generation_prompt", "closed", "continued"]

INSTRUCTION_ROLES = ("system", "developer")
ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients and templates differ


@dataclass(frozen=True)
class Call:
    """A tool call of an earlier turn."""

    number: int  # among all the calls of the conversation
    name: str
    arguments: Json | str  # text, unless it holds an object
    arguments_text: str  # as the model wrote it
    fields: Json  # the others, such as `id`
    nested: bool  # the name and arguments came under "function", as in OpenAI's API

    def as_json(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return self.fields | ({"function": function} if self.nested else function)


@dataclass(frozen=True)
class Message:
    index: int  # in the request, for errors
    role: str
    content: Content
    name: str | None = None  # of the speaker, where it tells the model something
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    answers: Call | None = None  # the call whose result this is
    fields: Json = field(default_factory=dict)  # the others, such as `tool_call_id`

    @property
    def parts(self) -> list[Json]:
        return [text_part(self.content)] if isinstance(self.content, str) else self.content

    @property
    def texts(self) -> list[str]:
        return [part["text"] for part in self.parts if part["type"] == "text"]

    @property
    def has_media(self) -> bool:
        return any(part["type"] != "text" for part in self.parts)

    def map_texts(self, change: Callable[[str], str]) -> "Message":
        """Returns the message with `change` applied to each text of its content, in order."""
        if isinstance(self.content, str):
            return replace(self, content=change(self.content))
        parts = [
            text_part(change(part["text"])) if "text" in part else part for part in self.content
        ]
        return replace(self, content=parts)

    def as_json(self) -> Json:
        message: Json = {"role": self.role, "content": self.content, **self.fields}
        if self.name is not None:
            message["name"] = self.name
        if self.reasoning is not None:
            message |= dict.fromkeys(REASONING_KEYS, self.reasoning)
        if self.calls:
            message["tool_calls"] = [call.as_json() for call in self.calls]
        return message


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Json]
    ending: Ending


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def function_of(tool: Json) -> Json:
    """Returns a tool's name, description and parameters, which may be nested under "function"."""
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def with_function(tool: Json, function: Json) -> Json:
    """Returns the tool with `function` in place of what `function_of` finds."""
    return function if function_of(tool) is tool else tool | {"function": function}


def match_results(messages: Sequence[Message]) -> list[Message]:
    """Finds the call that each tool result answers, and puts results in the order of their calls.

    Prompts have no ids, so the order is all that tells the model which result is which.
    """
    matcher = _CallMatcher()
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            run = matcher.match(run)
            if all(result.answers for result in run):
                run.sort(key=lambda result: result.answers.number if result.answers else 0)
        else:
            for message in run:
                matcher.add(message.calls)
        ordered += run
    return ordered


class _CallMatcher:
    """Matches results with calls by `tool_call_id`, else by `name`, else by order."""

    def __init__(self) -> None:
        self._by_id: dict[str, deque[Call]] = {}
        self._latest: Sequence[Call] = ()  # of the last message that made any
        self._latest_have_ids = False
        self._by_name: dict[str | None, deque[Call]] = {}  # of those; under None, all of them
        self._answered: set[int] = set()

    def add(self, calls: Sequence[Call]) -> None:
        if not calls:
            return
        by_id: dict[str, deque[Call]] = defaultdict(deque)  # some clients repeat an id
        self._by_name = defaultdict(deque, {None: deque(calls)})
        for call in calls:
            self._by_name[call.name].append(call)
            if call.fields.get("id"):
                by_id[str(call.fields["id"])].append(call)
        self._by_id |= by_id
        self._latest = calls
        self._latest_have_ids = bool(by_id)

    def match(self, results: Sequence[Message]) -> list[Message]:
        # Ids go first, so that a result without one cannot take another's call.
        by_id = [self._take_by_id(result) for result in results]
        calls = [
            call or self._take_next(result) for call, result in zip(by_id, results, strict=True)
        ]
        return [replace(result, answers=call) for call, result in zip(calls, results, strict=True)]

    def _take_by_id(self, result: Message) -> Call | None:
        calls = self._by_id.get(str(result.fields.get("tool_call_id", "")))
        if not calls:
            return None
        call = calls.popleft() if len(calls) > 1 else calls[0]
        self._answered.add(call.number)
        return call

    def _take_next(self, result: Message) -> Call | None:
        if len(self._latest) == 1:
            return self._latest[0]
        if self._latest_have_ids and result.fields.get("tool_call_id"):
            return None
        name = str(result.fields.get("name", ""))
        calls = self._by_name.get(name if name in self._by_name else None)
        while calls:
            call = calls.popleft()
            if call.number not in self._answered:
                self._answered.add(call.number)
                return call
        return None
