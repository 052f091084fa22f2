"""OpenAI-style chat messages, checked and put in the form that chat templates read."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from turnout.prompts.template import ChatTemplate, Message
from turnout.prompts.urls import read_base64, read_url
from turnout.replies.outputs import ToolCall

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
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients and templates differ


def read_messages(
    messages: object, template: ChatTemplate, allowed_local_media_path: str | None
) -> tuple[list[Message], dict[str, list[object]]]:
    """The messages for `template`, and their media of each kind in order."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a non-empty list of dicts, each with a role and content")
    read: list[Message] = []
    media: dict[str, list[object]] = {}
    for number, given in enumerate(messages, 1):
        try:
            message = _read_message(given)
            content = message.get("content", "")
            if isinstance(content, list | tuple):
                content = [_read_part(part, media, allowed_local_media_path) for part in content]
            elif not isinstance(content, str):
                raise ValueError(f"content must be a string or a list of parts, not {type(content).__name__}")
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from error
        read.append({**message, "content": _fit(content, message["role"], template)})
    return read, media


def _fields(name: str, value: Any) -> dict[str, Any]:
    """Clients write None for a field that is absent, and templates test whether it is there."""
    if hasattr(value, "model_dump"):  # a reply from the OpenAI client, passed back as history
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, not {type(value).__name__}")
    return {key: item for key, item in value.items() if item is not None}


def _read_message(given: object) -> Message:
    message = _fields("a message", given)
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise ValueError('it needs a role, such as "user"')
    if "content" not in message and message["role"] != "assistant":
        raise ValueError("it has no content")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise ValueError(f"tool_calls must be a list, not {type(calls).__name__}")
    if calls:
        message["tool_calls"] = [_read_tool_call(call) for call in calls]
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message = dict.fromkeys(REASONING_KEYS, reasoning[0]) | message
    return message


def _read_tool_call(given: object) -> dict[str, Any]:
    """The API carries arguments as JSON text, but templates expect the object."""
    call = _fields("a tool call", asdict(given) if isinstance(given, ToolCall) else given)
    function = _fields("a tool call's function", call.get("function", call))
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A reply's arguments are not checked and may be cut short, and a chat must be able to go on after any reply.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function["arguments"] = arguments
    return {**call, "function": function} if "function" in call else function


def _read_part(given: object, media: dict[str, list[object]], allowed_local_media_path: str | None) -> dict[str, str]:
    part = {"text": given} if isinstance(given, str) else _fields("a content part", given)
    name = part.get("type") or next((key for key in part if key in _KEYS), None)
    if not isinstance(name, str) or name not in _KEYS:
        raise ValueError(f"content of type {name!r} is not supported; Turnout takes text, images, video and audio")
    if (key := _KEYS[name]) not in part:
        raise ValueError(f"a part of type {name!r} needs the key {key!r}")
    if name in _TEXT_KEYS:
        if not isinstance(part[key], str):
            raise ValueError(f"text must be a string, not {type(part[key]).__name__}")
        return {"type": "text", "text": part[key]}
    kind = _KINDS[key]
    for option in _QWEN_OPTIONS:
        if option in part:
            raise ValueError(f"{option} in a part is not supported; use mm_processor_kwargs, or change the {kind}")
    media.setdefault(kind, []).append(_source(key, part[key], allowed_local_media_path))
    return {"type": kind}


def _source(key: str, value: object, allowed_local_media_path: str | None) -> object:
    """Messages may come from a stranger, so a string is never a path. A Path can only come from the program."""
    if key == "input_audio":  # its format is not needed, since the data tells
        if not isinstance(value, Mapping) or not isinstance(value.get("data"), str):
            raise ValueError('input_audio must have the form {"data": "<base64>", "format": "wav"}')
        if not value["data"].startswith("data:"):
            return read_base64(value["data"])
        value = value["data"]
    if key.endswith("_url"):
        value = value.get("url") if isinstance(value, Mapping) else value
        if not isinstance(value, str):
            raise ValueError(f'{key} must have the form {{"url": "data:..."}}')
    if key == "video" and isinstance(value, list | tuple):  # frames, or frames and their metadata
        return [
            _source("video" if isinstance(each, list | tuple) else "image", each, allowed_local_media_path)
            for each in value
        ]
    return read_url(value, _KINDS[key], allowed_local_media_path) if isinstance(value, str) else value


def _fit(content: str | list[dict[str, str]], role: str, template: ChatTemplate) -> str | list[dict[str, str]]:
    """Some templates take only strings, and some only lists of parts."""
    if isinstance(content, str):
        needs_parts = not template.shows(role, as_parts=False) and template.shows(role, as_parts=True)
        return [{"type": "text", "text": content}] if needs_parts else content
    if template.shows(role, as_parts=True) or any(part["type"] != "text" for part in content):
        return content
    return "\n".join(part["text"] for part in content)
