"""The bodies of chat, completion and tokenization requests, as pydantic models."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from turnout.config.sampling import MAX_PRIORITY, MIN_PRIORITY
from turnout.config.vllm_compat import NoEffect
from turnout.prompts.limits import check_chat_limits
from turnout.prompts.messages import QWEN_PART_OPTIONS
from turnout.prompts.token_truncation import Truncation, TruncationSide
from turnout.server.request_limits import check_batch, is_batch
from turnout.server.schema import (
    ApiModel,
    FailFastList,
    Json,
    ModelRequest,
    field_error,
    whole_as_int,
)
from turnout.server.settings import (
    MAX_ALLOWED_TOKENS,
    MAX_LISTED_TOKENS,
    MAX_N,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)

StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]

# Shorthands: a string may stand for a list of one, or for an object with this one field.
StringAsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
StringAsUrl = BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)
StringAsType = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)
WholeNumbers = BeforeValidator(
    lambda value: list(map(whole_as_int, value)) if isinstance(value, list) else value
)
TokenIds = Annotated[FailFastList[int], WholeNumbers]

_USE_TOOLS = "use tools, tool_choice and tool_calls"
_MEDIA_OPTIONS = dict.fromkeys(QWEN_PART_OPTIONS, "use mm_processor_kwargs, or change the media")


# Messages.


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
        "function_call": _USE_TOOLS,
        "audio": "Turnout stores no audio, so send it as an input_audio part",
        "images": "send each image as an image_url part",
    }

    @model_validator(mode="after")
    def _check_fields_match_role(self) -> Self:
        if self.role == "function":
            raise field_error("role", f"the role function is not supported; {_USE_TOOLS}")
        for name, role in _ROLE_OF_FIELD.items():
            if getattr(self, name) and self.role != role:
                raise field_error(name, f"only a message of the role {role} has this field")
        if self.refusal and self.content:
            raise field_error("refusal", "a message has this or content, not both")
        return self


# Tools and structured outputs.


class FunctionDefinition(ApiModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    unsupported: ClassVar[Mapping[str, str]] = {"input_schema": "use parameters"}


class ToolDefinition(ApiModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class NamedFunction(ApiModel):
    name: str


class NamedTool(ApiModel):
    type: Literal["function"] = "function"
    function: NamedFunction


class AllowedTools(ApiModel):
    """The tools that a reply may call, of all those that the prompt shows."""

    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[NamedTool]


class ToolChoice(ApiModel):
    type: Literal["function", "none", "auto", "required", "allowed_tools"] = "function"
    function: NamedFunction | None = None
    allowed_tools: AllowedTools | None = None

    @property
    def mode(self) -> str:
        """Returns "function", "none", "auto" or "required"."""
        return self.allowed_tools.mode if self.allowed_tools else self.type

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        for name in ("function", "allowed_tools"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise field_error(name, f"it is needed if, and only if, the type is {name}")
        return self


class JsonSchemaFormat(ApiModel):
    name: str | None = None
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool = False  # the schema is enforced either way


class ResponseFormat(ApiModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    unsupported: ClassVar[Mapping[str, str]] = {
        "schema": "use the type json_schema, and put it in json_schema.schema"
    }


class StructuredOutputs(ApiModel):
    schema_: Any = Field(None, alias="json")
    regex: str | None = None
    choice: FailFastList[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    no_effect: ClassVar[NoEffect] = {
        "disable_additional_properties": (True, False),  # objects are closed either way
        "disable_any_whitespace": (False,),
    }
    unsupported: ClassVar[Mapping[str, str]] = {
        "whitespace_pattern": "a schema can have one in its x-guidance",
        "structural_tag": "use strict tools, or a grammar",
    }


# Requests.


class StreamOptions(ApiModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(ApiModel):
    """The fields that `SamplingParams` takes as they are, and checks."""

    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    allowed_token_ids: TokenIds | None = Field(None, max_length=MAX_ALLOWED_TOKENS)
    bad_words: FailFastList[str] = []
    logprob_token_ids: TokenIds = []
    min_tokens: int | None = None
    stop: Annotated[FailFastList[StopString], Field(max_length=MAX_STOPS), StringAsList] = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    thinking_token_budget: int | None = Field(None, ge=-1)


class GenerationRequest(ModelRequest, SamplingFields):
    """The fields that chat and completion requests share."""

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    logit_bias: Json = Field({}, max_length=MAX_LISTED_TOKENS)
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: TruncationSide = "left"
    priority: int = Field(0, ge=MIN_PRIORITY, le=MAX_PRIORITY)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = Field(None, max_length=256)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    no_effect: ClassVar[NoEffect] = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "spaces_between_special_tokens": (True, False),  # decoding never adds a space of its own
        "watermarking": (False,),
        "return_weight_versions": (False,),
        "routed_experts_prompt_start": (0,),
        "repetition_detection": ({},),
        "logits_processors": ([],),
        "vllm_xargs": ({},),
        "kv_transfer_params": ({},),
        "ec_transfer_params": ({},),
    }
    unsupported: ClassVar[Mapping[str, str]] = {
        "guided_json": "use structured_outputs.json",
        "guided_regex": "use structured_outputs.regex",
        "guided_choice": "use structured_outputs.choice",
        "guided_grammar": "use structured_outputs.grammar",
        "guided_whitespace_pattern": StructuredOutputs.unsupported["whitespace_pattern"],
        "structural_tag": StructuredOutputs.unsupported["structural_tag"],
    }

    @property
    def max_reply_tokens(self) -> int | None:
        """The limit on the reply. Its newer name wins, as in vLLM."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def truncation(self) -> Truncation | None:
        if self.truncate_prompt_tokens is None:
            return None
        return Truncation(self.truncate_prompt_tokens, self.truncation_side)


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: Any  # a text, token ids, or a list of either; the prompt builder checks each
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    no_effect: ClassVar[NoEffect] = {
        **GenerationRequest.no_effect,
        "suffix": ("",),
        "prompt_embeds": ([],),
    }

    @property
    def prompts(self) -> list[Any]:
        return self.prompt if is_batch(self.prompt) else [self.prompt]

    @classmethod
    def check_limits(cls, content: Json) -> None:
        super().check_limits(content)
        check_batch(content)


class ConversationRequest(ModelRequest):
    """The fields that a chat's prompt is made from."""

    messages: Annotated[FailFastList[ChatMessage], Field(min_length=1)]
    tools: FailFastList[ToolDefinition] = []
    tool_choice: Annotated[ToolChoice | None, StringAsType] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    reasoning_effort: str | None = None
    documents: FailFastList[Json] = []
    add_special_tokens: bool = False
    no_effect: ClassVar[NoEffect] = {
        "functions": ([],),
        "function_call": ("none",),
        "media_io_kwargs": ({},),
    }
    unsupported: ClassVar[Mapping[str, str]] = {
        "functions": _USE_TOOLS,
        "function_call": _USE_TOOLS,
        "chat_template": "only the server's --chat-template sets one",
        "media_io_kwargs": "use mm_processor_kwargs",
    }

    @classmethod
    def check_limits(cls, content: Json) -> None:
        super().check_limits(content)
        check_chat_limits(
            content.get("messages"), content.get("tools"), content.get("chat_template_kwargs")
        )


class ChatCompletionRequest(GenerationRequest, ConversationRequest):
    """The body of /v1/chat/completions."""

    # Whether a `max_tokens` that does not fit is lowered. Another API's translation may set it.
    clamps_max_tokens: ClassVar[bool] = False

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    echo: bool = False
    return_prompt_text: bool = False
    no_effect: ClassVar[NoEffect] = {
        **GenerationRequest.no_effect,
        **ConversationRequest.no_effect,
        "modalities": (["text"],),
    }
    unsupported: ClassVar[Mapping[str, str]] = {
        **GenerationRequest.unsupported,
        **ConversationRequest.unsupported,
        "audio": "replies are text",
        "moderation": "Turnout runs no moderation model",
        "web_search_options": "Turnout hosts no tools",
    }


class TokenizeCompletionRequest(ModelRequest):
    """The body of /tokenize for a text."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ConversationRequest):
    """The body of /tokenize for a conversation."""

    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    """The body of /detokenize."""

    tokens: FailFastList[int]
