"""Reads OpenAI-style messages and tools into a checked conversation."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from turnout import validation
from turnout.errors import InputError
from turnout.multimodal.urls import read_base64, read_url
from turnout.outputs.request_output import ToolCall
from turnout.prompts.conversation import (
    REASONING_KEYS,
    ROLES,
    Call,
    Content,
    Json,
    Message,
    match_results,
    text_part,
)
from turnout.prompts.errors import FieldError, PromptTooLongError
from turnout.prompts.limits import MAX_CHAT_CHARACTERS, JsonBudget

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_KINDS = {  # of media, by the key that holds it
    **dict.fromkeys(("image", "image_pil", "image_url"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
_KEYS = _TEXT_KEYS | {key: key for key in _KINDS} | {"input_image": "image_url"}  # by a part's type
_QWEN_OPTIONS = (  # which its examples put in a part
    "min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width", "fps", "sample_fps", "nframes",
    "min_frames", "max_frames", "video_start", "video_end", "audio_start", "audio_end",
    "num_frames", "raw_fps", "use_audio_in_video",
)  # fmt: skip
# Fields of messages and calls that say nothing to the model, so a prompt may leave them out.
_BOOKKEEPING = {
    "id", "type", "index", "name", "tool_call_id", "annotations", "parsed", "parsed_arguments",
    "metadata", "cache_control", "provider_specific_fields",
}  # fmt: skip


class MessageReader:
    """Reads the messages of one request. `is_read` says whether the template knows a field."""

    def __init__(
        self, is_read: Callable[[str], bool], allowed_local_media_path: str | None
    ) -> None:
        self._is_read = is_read
        self._allowed_local_media_path = allowed_local_media_path
        self._budget = JsonBudget("the tool calls", max_characters=2 * MAX_CHAT_CHARACTERS)
        self._sources: list[list[tuple[str, object]]] = []  # each message's media, with their kinds
        self._num_calls = 0
        self._num_characters = 0

    def read(self, given: object) -> tuple[list[Message], dict[str, list[object]]]:
        """Returns the messages, and their media of each kind in the order of the prompt."""
        if not isinstance(given, list | tuple) or not given:
            raise InputError(
                "messages must be a non-empty list of dicts, each with a role and content"
            )
        messages = []
        for index, message in enumerate(given):
            self._sources.append([])
            try:
                messages.append(self._read_message(index, message))
            except (FieldError, PromptTooLongError):
                raise
            except InputError as error:
                raise FieldError(f"message {index + 1}: {error}", f"messages[{index}]") from error
        messages = match_results(_name_speakers(messages))
        media: dict[str, list[object]] = {}
        for message in messages:
            for kind, source in self._sources[message.index]:
                media.setdefault(kind, []).append(source)
        return messages, media

    def _read_message(self, index: int, given: object) -> Message:
        param = f"messages[{index}]"
        fields = _fields("a message", given)
        role = _read_role(fields.pop("role", None))
        if role != "assistant":
            _check_not_a_reply(fields, param)
        content = self._read_content(fields.pop("content", ""), fields.pop("refusal", ""))
        calls = fields.pop("tool_calls", [])
        if not isinstance(calls, list | tuple):
            raise InputError(f"tool_calls must be a list, not {type(calls).__name__}")
        thoughts = [self._text(key, fields.pop(key)) for key in REASONING_KEYS if key in fields]
        for key in ("name", "tool_call_id"):
            if isinstance(fields.get(key), str):
                self._text(key, fields[key])
        self._check_all_read(fields, param)
        return Message(
            index,
            role,
            content,
            reasoning=max(thoughts, key=len, default=None),
            calls=[
                self._read_call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(calls)
            ],
            fields=fields,
        )

    def _read_content(self, content: object, refusal: object) -> Content:
        if isinstance(content, str):
            content = self._text("content", content)
        elif isinstance(content, list | tuple):
            content = [self._read_part(part) for part in content]
        else:
            raise InputError(
                f"content must be a string or a list of parts, not {type(content).__name__}"
            )
        if content and refusal:
            raise InputError("it may have a refusal or content, not both")
        return self._text("refusal", refusal) or content

    def _read_part(self, given: object) -> Json:
        part = {"text": given} if isinstance(given, str) else _fields("a content part", given)
        name = part.get("type") or next((key for key in part if key in _KEYS), None)
        if not isinstance(name, str) or name not in _KEYS:
            raise InputError(
                f"content of type {name!r} is not supported; Turnout takes text, images, video and audio"
            )
        key = _KEYS[name]
        if key not in part:
            raise InputError(f"a part of type {name!r} needs the key {key!r}")
        for other, value in part.items():
            is_empty = isinstance(value, str) and not value
            if other != key and other in _KEYS and not is_empty:
                raise InputError(
                    f"a part of type {name!r} cannot also hold {other!r}; make that a part of its own"
                )
        if name in _TEXT_KEYS:
            return text_part(self._text("text", part[key]))
        kind = _KINDS[key]
        for option in _QWEN_OPTIONS:
            if option in part:
                raise InputError(
                    f"{option} in a part is not supported; use mm_processor_kwargs, or change the {kind}"
                )
        self._sources[-1].append((kind, _source(key, part[key], self._allowed_local_media_path)))
        return {"type": kind}

    def _read_call(self, given: object, param: str) -> Call:
        fields = _fields("a tool call", asdict(given) if isinstance(given, ToolCall) else given)
        nested = "function" in fields
        function = _fields("a tool call's function", fields.pop("function")) if nested else fields
        name = self._text("a tool call's name", function.pop("name", None))
        arguments = function.pop("arguments", {})
        self._check_all_read(fields | function, param)
        self._text("id", str(fields.get("id", "")))
        if isinstance(arguments, str):
            text = self._text("arguments", arguments)
            arguments = _parse_arguments(text)
            self._budget.spend(arguments, param)
        else:
            self._budget.spend(arguments, param)
            text = self._text("arguments", _write_arguments(arguments))
            arguments = _parse_arguments(text)
        self._num_calls += 1
        return Call(self._num_calls, name, arguments, text, fields, nested)

    def _text(self, name: str, value: object) -> str:
        """Returns `value`, which must be a string, and counts it towards the limit."""
        if not isinstance(value, str):
            raise InputError(f"{name} must be a string, not {type(value).__name__}")
        self._num_characters += len(value)
        if self._num_characters > MAX_CHAT_CHARACTERS:
            raise PromptTooLongError(
                f"the messages may hold at most {MAX_CHAT_CHARACTERS:,} characters in all"
            )
        return value

    def _check_all_read(self, fields: Json, param: str) -> None:
        """Refuses a field that has content and would not reach the model, such as `function_call`."""
        for key, value in fields.items():
            has_content = isinstance(value, str | list | tuple | Mapping) and len(value) > 0
            if has_content and key not in _BOOKKEEPING and not self._is_read(str(key)):
                raise FieldError.at(
                    f"{param}.{str(key)[:100]}", "the chat template does not read this field"
                )


def read_tools(given: object) -> list[Json]:
    """Returns the tools as dicts. There are none if `given` is None."""
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        raise FieldError("tools must be a list of dicts, each a function's JSON schema", "tools")
    return [_fields("each of tools", tool) for tool in given]


def _fields(name: str, value: Any) -> Json:
    """Clients write None for a field that is absent, and templates test whether it is there."""
    if hasattr(value, "model_dump"):  # a reply from the OpenAI client, passed back as history
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {type(value).__name__}")
    return {key: item for key, item in value.items() if item is not None}


def _read_role(role: object) -> str:
    """Returns the role. A template may have roles of its own, but `User` is surely a slip."""
    if not isinstance(role, str) or not role:
        raise InputError('it needs a role, such as "user"')
    return validation.one_of("role", role, ROLES) if role.strip().lower() in ROLES else role


def _check_not_a_reply(fields: Json, param: str) -> None:
    """Checks a message of any role but the assistant's."""
    if "content" not in fields:
        raise InputError("it has no content")
    for key in ("tool_calls", "refusal", *REASONING_KEYS):
        if fields.get(key):
            raise FieldError.at(
                f"{param}.{key}", "only a message of the role assistant has this field"
            )


def _name_speakers(messages: Sequence[Message]) -> list[Message]:
    """Sets `name` on the messages whose name the model must see.

    Agent frameworks put one label on all of the model's own turns. Shown that, it would start its
    replies with it, so assistants' names count only where they tell several apart.
    """
    assistants = {
        str(message.fields.get("name") or "") for message in messages if message.role == "assistant"
    }
    unnamed_roles = ("tool",) if len(assistants - {""}) > 1 else ("tool", "assistant")
    named = []
    for message in messages:
        name = str(message.fields.get("name", ""))
        is_speaker = name not in ("", message.role) and message.role not in unnamed_roles
        named.append(replace(message, name=name) if is_speaker else message)
    return named


def _parse_arguments(text: str) -> Json | str:
    """Returns the object that templates expect, or else the text.

    A reply's arguments are not checked and may be cut short, and a chat must be able to go on
    after any reply.
    """
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) else text


def _write_arguments(arguments: object) -> str:
    try:
        return json.dumps(arguments, ensure_ascii=False, default=_as_dict)
    except (TypeError, ValueError) as error:
        raise InputError(f"a tool call's arguments are not JSON: {error}") from None


def _as_dict(value: Any) -> Json:
    return dict(value) if isinstance(value, Mapping) else _fields("a value of another type", value)


def _source(key: str, value: object, allowed_local_media_path: str | None) -> object:
    """Messages may come from a stranger, so a string is never a path. A Path can only come from the program."""
    if key == "input_audio":  # its format is not needed, since the data tells
        if not isinstance(value, Mapping) or not isinstance(value.get("data"), str):
            raise InputError('input_audio must have the form {"data": "<base64>", "format": "wav"}')
        if not value["data"].startswith("data:"):
            return read_base64(value["data"])
        value = value["data"]
    if key.endswith("_url"):
        value = value.get("url") if isinstance(value, Mapping) else value
        if not isinstance(value, str):
            raise InputError(f'{key} must have the form {{"url": "data:..."}}')
    if key == "video" and isinstance(value, list | tuple):  # frames, or frames and their metadata
        return [
            _source(
                "video" if isinstance(each, list | tuple) else "image",
                each,
                allowed_local_media_path,
            )
            for each in value
        ]
    return (
        read_url(value, _KINDS[key], allowed_local_media_path) if isinstance(value, str) else value
    )
