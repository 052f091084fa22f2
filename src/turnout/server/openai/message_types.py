"""The messages of a chat request and their parts, as pydantic models."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from turnout.config.vllm_compat import NoEffect
from turnout.prompts.messages import QWEN_PART_OPTIONS
from turnout.server.schema import (
    ApiModel,
    FailFastList,
    Json,
    field_error,
)

# A string may stand for an object that has only this field.
StringAsUrl = BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)
USE_TOOLS = "use tools, tool_choice and tool_calls"
_MEDIA_OPTIONS = dict.fromkeys(QWEN_PART_OPTIONS, "use mm_processor_kwargs, or change the media")


class MediaUrl(ApiModel):
    url: str
    unsupported: ClassVar[Mapping[str, str]] = _MEDIA_OPTIONS


class ImageUrl(MediaUrl):
    detail: Literal["auto", "low", "high", "original"] = "auto"


class InputAudio(ApiModel):
    data: str  # base64
    format: str | None = None  # unused, since the data shows its format


_PartType = Literal["text", "image_url", "video_url", "audio_url", "input_audio", "refusal"]
# Keys under which other APIs, vLLM's embeddings and transformers' messages put a part's content.
_OTHER_CONTENT_KEYS = (
    "file", "image", "video", "audio", "image_pil", "image_embeds", "audio_embeds", "video_embeds",
    "prompt_embeds",
)  # fmt: skip


class ContentPart(ApiModel):
    """One part of a message's content. It has the one field that its `type` names."""

    type: _PartType
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl | None, StringAsUrl] = None
    video_url: Annotated[MediaUrl | None, StringAsUrl] = None
    audio_url: Annotated[MediaUrl | None, StringAsUrl] = None
    input_audio: InputAudio | None = None
    unsupported: ClassVar[Mapping[str, str]] = {
        **_MEDIA_OPTIONS,
        **dict.fromkeys(_OTHER_CONTENT_KEYS, "send text, or media by URL or as a data URL"),
    }

    @property
    def url(self) -> str | None:
        media_url = self.image_url or self.video_url or self.audio_url
        return media_url.url if media_url else None

    @property
    def media_kind(self) -> str | None:
        """Returns "image", "video" or "audio", or None for text."""
        if self.input_audio:
            return "audio"
        if self.url is None:
            return None
        return self.type.removesuffix("_url")

    @model_validator(mode="before")
    @classmethod
    def _read_shorthands(cls, part: Any) -> Any:
        """Takes vLLM's forms too: a string, a part with no `type`, and Responses' text parts."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if not isinstance(part, dict):
            return part
        if part.get("type") in ("input_text", "output_text"):
            return part | {"type": "text"}
        if part.get("type") is None:
            keys = (key for key in get_args(_PartType) if part.get(key) is not None)
            return part | {"type": next(keys, None)}
        return part

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        if self.type not in self.model_fields_set:
            raise field_error(self.type, f"a part of type {self.type} needs this field")
        extra_fields = self.model_fields_set - {"type", self.type}
        if extra_fields:
            problem = f"a part of type {self.type} cannot have this field"
            raise field_error(min(extra_fields), problem)
        return self


def _validate_arguments(arguments: Any) -> Any:
    """Takes OpenAI's JSON text, or the object that transformers' users write."""
    if not isinstance(arguments, str | dict):
        raise ValueError("arguments must be a string or an object")
    return arguments


class FunctionCall(ApiModel):
    name: str
    arguments: Annotated[str | Json, PlainValidator(_validate_arguments)] = ""


class MessageToolCall(ApiModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


_CONTENT_PARTS: TypeAdapter[list[ContentPart]] = TypeAdapter(FailFastList[ContentPart])
_ROLE_OF_FIELD = {
    "refusal": "assistant",
    "reasoning": "assistant",
    "reasoning_content": "assistant",
    "thinking": "assistant",
    "tool_calls": "assistant",
}


def _validate_content(content: Any) -> str | list[ContentPart]:
    """Validates a text or a list of parts. A union would blame a wrong part for being no string."""
    return content if isinstance(content, str) else _CONTENT_PARTS.validate_python(content)


class ChatMessage(ApiModel):
    role: str = Field(pattern=r"^[\w-]{1,64}$")  # a chat template may have roles of its own
    content: Annotated[str | list[ContentPart] | None, PlainValidator(_validate_content)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: FailFastList[MessageToolCall] = []
    tool_call_id: str | None = None
    no_effect: ClassVar[NoEffect] = {"function_call": ({},), "audio": ({},), "images": ([],)}
    unsupported: ClassVar[Mapping[str, str]] = {
        "function_call": USE_TOOLS,
        "audio": "Turnout stores no audio, so send it as an input_audio part",
        "images": "send each image as an image_url part",
    }

    @model_validator(mode="after")
    def _check_fields_match_role(self) -> Self:
        if self.role == "function":
            raise field_error("role", f"the role function is not supported; {USE_TOOLS}")
        for name, role in _ROLE_OF_FIELD.items():
            if getattr(self, name) and self.role != role:
                raise field_error(name, f"only a message of the role {role} has this field")
        if self.refusal and self.content:
            raise field_error("refusal", "a message has this or content, not both")
        return self
