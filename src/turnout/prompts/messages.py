"""Reads OpenAI-style messages and tools into a checked conversation."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from turnout import validation
from turnout.errors import InputError
from turnout.multimodal.image import LowDetailImage
from turnout.multimodal.io import read_base64, read_url
from turnout.outputs.request_output import ToolCall
from turnout.prompts.conversation import (
    REASONING_KEYS,
    ROLES,
    ChatMessage,
    ChatToolCall,
    Content,
    Json,
    match_tool_results,
    text_part,
)
from turnout.prompts.errors import FieldError, PromptTooLongError
from turnout.prompts.limits import MAX_CHAT_CHARACTERS, JsonBudget

# The kind of media that each key of a content part holds.
_MEDIA_KINDS = {
    "image": "image",
    "image_pil": "image",
    "image_url": "image",
    "video": "video",
    "video_url": "video",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
# The key that holds the content of each type of part.
_CONTENT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
    **{key: key for key in _MEDIA_KINDS},
}
# Qwen's examples put these options in a part.
QWEN_PART_OPTIONS = (
    "min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width", "fps",
    "sample_fps", "nframes", "min_frames", "max_frames", "video_start", "video_end", "audio_start",
    "audio_end", "num_frames", "raw_fps", "use_audio_in_video",
)  # fmt: skip
# Fields of messages and calls that say nothing to the model, so a prompt may leave them out.
_BOOKKEEPING_FIELDS = {
    "id", "type", "index", "name", "tool_call_id", "annotations", "parsed", "parsed_arguments",
    "metadata", "cache_control", "provider_specific_fields",
}  # fmt: skip


class _MediaSource(NamedTuple):
    kind: str
    source: object


class MessageReader:
    """Reads the messages of one request."""

    def __init__(
        self, reads_field: Callable[[str], bool], allowed_local_media_path: str | None
    ) -> None:
        """Prepares for a template. `reads_field` says whether that reads a field of a message."""
        self._reads_field = reads_field
        self._allowed_local_media_path = allowed_local_media_path
        self._arguments_budget = JsonBudget(
            "the tool calls", max_characters=2 * MAX_CHAT_CHARACTERS
        )
        self._media: list[list[_MediaSource]] = []  # of each message
        self._num_calls = 0
        self._num_characters = 0

    def read(self, raw_messages: object) -> tuple[list[ChatMessage], dict[str, list[object]]]:
        """Returns the messages, and their media of each kind in the order of the prompt."""
        if not isinstance(raw_messages, list | tuple) or not raw_messages:
            raise InputError(
                "messages must be a non-empty list of dicts, each with a role and content"
            )
        messages = []
        for index, raw_message in enumerate(raw_messages):
            self._media.append([])
            try:
                messages.append(self._read_message(index, raw_message))
            except (FieldError, PromptTooLongError):
                raise
            except InputError as error:
                raise FieldError(f"message {index + 1}: {error}", f"messages[{index}]") from error
        messages = match_tool_results(_name_speakers(messages))
        media: dict[str, list[object]] = {}
        for message in messages:
            for kind, source in self._media[message.index]:
                media.setdefault(kind, []).append(source)
        return messages, media

    def _read_message(self, index: int, raw_message: object) -> ChatMessage:
        """Returns one message. The fields that are not taken out of it remain as extra fields."""
        param = f"messages[{index}]"
        fields = _read_fields("a message", raw_message)
        role = _read_role(fields.pop("role", None))
        if role == "tool":
            fields.setdefault("content", "")  # a function may return nothing
        if role != "assistant":
            _check_input_message(fields, param)
        content = self._read_content(fields.pop("content", ""), fields.pop("refusal", ""))
        raw_calls = fields.pop("tool_calls", [])
        if not isinstance(raw_calls, list | tuple):
            raise InputError(f"tool_calls must be a list, not {type(raw_calls).__name__}")
        reasoning = self._pop_reasoning(fields)
        for key in ("name", "tool_call_id"):
            if isinstance(fields.get(key), str):
                self._count_characters(fields[key])
        self._check_fields_are_read(fields, param)
        calls = [
            self._read_call(raw_call, f"{param}.tool_calls[{position}]")
            for position, raw_call in enumerate(raw_calls)
        ]
        return ChatMessage(
            index, role, content, reasoning=reasoning, calls=calls, extra_fields=fields
        )

    def _pop_reasoning(self, fields: Json) -> str | None:
        """Takes the reasoning out of a message's fields. Of several, it returns the longest."""
        texts = []
        for key in REASONING_KEYS:
            if key in fields:
                texts.append(self._read_text(key, fields.pop(key)))
        return max(texts, key=len, default=None)

    def _read_content(self, content: object, refusal: object) -> Content:
        if isinstance(content, str):
            content = self._read_text("content", content)
        elif isinstance(content, list | tuple):
            content = [self._read_part(part) for part in content]
        else:
            raise InputError(
                f"content must be a string or a list of parts, not {type(content).__name__}"
            )
        if content and refusal:
            raise InputError("it may have a refusal or content, not both")
        return self._read_text("refusal", refusal) or content

    def _read_part(self, raw_part: object) -> Json:
        """Returns a content part. Its media, if it has any, is recorded for the current message."""
        if isinstance(raw_part, str):
            raw_part = {"text": raw_part}
        part = _read_fields("a content part", raw_part)
        key = _find_content_key(part)
        if key not in _MEDIA_KINDS:
            return text_part(self._read_text("text", part[key]))
        kind = _MEDIA_KINDS[key]
        for option in QWEN_PART_OPTIONS:
            if option in part:
                raise InputError(
                    f"{option} in a part is not supported; use mm_processor_kwargs, "
                    f"or change the {kind}"
                )
        source = _read_media_source(key, part[key], self._allowed_local_media_path)
        if kind == "image" and _asks_for_low_detail(part, key):
            source = LowDetailImage(source)
        self._media[-1].append(_MediaSource(kind, source))
        return {"type": kind}

    def _read_call(self, raw_call: object, param: str) -> ChatToolCall:
        if isinstance(raw_call, ToolCall):
            raw_call = asdict(raw_call)
        fields = _read_fields("a tool call", raw_call)
        is_nested = "function" in fields
        function = fields
        if is_nested:
            function = _read_fields("a tool call's function", fields.pop("function"))
        name = self._read_text("a tool call's name", function.pop("name", None))
        arguments = function.pop("arguments", {})
        self._check_fields_are_read(fields | function, param)
        self._count_characters(str(fields.get("id", "")))
        if isinstance(arguments, str):
            arguments_text = self._read_text("arguments", arguments)
            arguments = _parse_arguments(arguments_text)
            self._arguments_budget.spend(arguments, param)
        else:
            self._arguments_budget.spend(arguments, param)  # before any work is spent on them
            arguments_text = self._read_text("arguments", _write_arguments(arguments))
            arguments = _parse_arguments(arguments_text)
        self._num_calls += 1
        return ChatToolCall(
            number=self._num_calls,
            name=name,
            arguments=arguments,
            arguments_text=arguments_text,
            extra_fields=fields,
            is_nested=is_nested,
        )

    def _read_text(self, name: str, value: object) -> str:
        """Returns `value`, which must be a string, and counts it towards the limit."""
        if not isinstance(value, str):
            raise InputError(f"{name} must be a string, not {type(value).__name__}")
        self._count_characters(value)
        return value

    def _count_characters(self, text: str) -> None:
        self._num_characters += len(text)
        if self._num_characters > MAX_CHAT_CHARACTERS:
            raise PromptTooLongError(
                f"the messages may hold at most {MAX_CHAT_CHARACTERS:,} characters in all"
            )

    def _check_fields_are_read(self, fields: Json, param: str) -> None:
        """Refuses a field, such as `function_call`, whose content would not reach the model."""
        for key, value in fields.items():
            has_content = isinstance(value, str | list | tuple | Mapping) and len(value) > 0
            if has_content and key not in _BOOKKEEPING_FIELDS and not self._reads_field(str(key)):
                raise FieldError.at(
                    f"{param}.{str(key)[:100]}", "the chat template does not read this field"
                )


def read_tools(raw_tools: object) -> list[Json]:
    """Returns a request's tools as dicts. None stands for no tools."""
    if raw_tools is None:
        return []
    if not isinstance(raw_tools, list | tuple):
        raise FieldError("tools must be a list of dicts, each a function's JSON schema", "tools")
    return [_read_fields("each of tools", tool) for tool in raw_tools]


def _read_fields(name: str, value: Any) -> Json:
    """Returns a copy of a dict without the fields that are None.

    Clients write None for a field that is absent, and templates test whether it is there.
    """
    if hasattr(value, "model_dump"):  # a reply from the OpenAI client, passed back as history
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {type(value).__name__}")
    return {key: item for key, item in value.items() if item is not None}


def _find_content_key(part: Json) -> str:
    """Returns the key that holds a part's content. A part with no `type` is typed by its keys."""
    part_type = part.get("type") or next((key for key in part if key in _CONTENT_KEYS), None)
    if not isinstance(part_type, str) or part_type not in _CONTENT_KEYS:
        raise InputError(
            f"content of type {part_type!r} is not supported; "
            "Turnout takes text, images, video and audio"
        )
    content_key = _CONTENT_KEYS[part_type]
    if content_key not in part:
        raise InputError(f"a part of type {part_type!r} needs the key {content_key!r}")
    for key, value in part.items():
        is_empty = isinstance(value, str) and not value
        if key != content_key and key in _CONTENT_KEYS and not is_empty:
            raise InputError(
                f"a part of type {part_type!r} cannot also hold {key!r}; "
                "make that a part of its own"
            )
    return content_key


def _asks_for_low_detail(part: Json, content_key: str) -> bool:
    """Returns whether an image's `detail`, which is beside its URL, is "low"."""
    content = part[content_key]
    holder = content if isinstance(content, Mapping) else part
    return holder.get("detail") == "low"


def _read_role(role: object) -> str:
    """Returns the role. A template may have roles of its own, but `User` is surely a slip."""
    if not isinstance(role, str) or not role:
        raise InputError('it needs a role, such as "user"')
    if role.strip().lower() in ROLES:
        return validation.one_of("role", role, ROLES)
    return role


def _check_input_message(fields: Json, param: str) -> None:
    """Checks a message of any role but the assistant's."""
    if "content" not in fields:
        raise InputError("it has no content")
    for key in ("tool_calls", "refusal", *REASONING_KEYS):
        if fields.get(key):
            raise FieldError.at(
                f"{param}.{key}", "only a message of the role assistant has this field"
            )


def _name_speakers(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Sets `name` on the messages whose name the model must see.

    Agent frameworks put one label on all of the model's own turns. Shown that, it would start its
    replies with it, so assistants' names count only where they tell several apart.
    """
    assistant_names = {
        str(message.extra_fields["name"])
        for message in messages
        if message.role == "assistant" and message.extra_fields.get("name")
    }
    unnamed_roles = ("tool",) if len(assistant_names) > 1 else ("tool", "assistant")
    named = []
    for message in messages:
        name = str(message.extra_fields.get("name", ""))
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
    """Returns a value that `json` cannot write as a dict, or raises InputError."""
    if isinstance(value, Mapping):
        return dict(value)
    return _read_fields("a value of another type", value)


def _read_media_source(key: str, value: object, allowed_local_media_path: str | None) -> object:
    """Returns the media that a part holds under `key`, with any URL or base64 text read.

    Messages may come from a stranger, so a string is never a path. A Path can only come from the
    program.
    """
    if key == "input_audio":  # its format is not needed, since the data tells
        if not isinstance(value, Mapping) or not isinstance(value.get("data"), str):
            raise InputError('input_audio must have the form {"data": "<base64>", "format": "wav"}')
        if not value["data"].startswith("data:"):
            return read_base64(value["data"])
        value = value["data"]
    if key.endswith("_url"):
        if isinstance(value, Mapping):
            value = value.get("url")
        if not isinstance(value, str):
            raise InputError(f'{key} must have the form {{"url": "data:..."}}')
    if key == "video" and isinstance(value, list | tuple):  # frames, or frames and their metadata
        sources = []
        for item in value:
            item_key = "video" if isinstance(item, list | tuple) else "image"
            sources.append(_read_media_source(item_key, item, allowed_local_media_path))
        return sources
    if isinstance(value, str):
        return read_url(value, _MEDIA_KINDS[key], allowed_local_media_path)
    return value
