"""Request bodies. A field that is not declared here is refused by name, and null is the same as leaving one out."""

import codecs
import difflib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from turnout.prompts.errors import FieldError
from turnout.prompts.limits import check_chat_limits
from turnout.server.errors import ApiError
from turnout.server.request_limits import check_batch, check_body, check_other_fields
from turnout.server.settings import (
    MAX_ALLOWED_TOKENS,
    MAX_LISTED_TOKENS,
    MAX_N,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)

T = TypeVar("T")
List = Annotated[
    list[T], Field(fail_fast=True)
]  # a million wrong items must not make a million errors
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Json = dict[str, Any]
Values = Mapping[str, tuple[object, ...]]


def parse(body: bytearray) -> Any:
    check_body(body)
    try:
        return from_json(bytes(body).removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


class Fields(BaseModel):
    model_config = ConfigDict(strict=True)
    # Fields of OpenAI's or vLLM's that are accepted where the value asks for what Turnout does anyway.
    without_effect: ClassVar[Values] = {}

    @classmethod
    def read(cls, content: Any) -> Self:
        try:
            if isinstance(content, dict):
                cls.check_limits(content)
            return cls.model_validate(content)
        except FieldError as error:
            raise ApiError(400, str(error), error.param) from None
        except ValidationError as errors:
            first = errors.errors(include_input=False)[0]
            path = [*first["loc"], *([first["ctx"]["field"]] if first["type"] == "field" else [])]
            param = "".join(
                f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path
            )[1:]
            message = "it must be a JSON object" if first["type"] == "model_type" else first["msg"]
            raise ApiError(
                400, f"{param or 'the body'}: {message[0].lower()}{message[1:]}", param or None
            ) from None

    @classmethod
    def check_limits(cls, content: Json) -> None:
        """Raises FieldError for a body that would take long to validate or to turn into prompts."""
        check_other_fields(content)

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if (
                name not in known
                and value is not None
                and value not in cls.without_effect.get(name, ())
            ):
                if name in cls.without_effect:
                    hint = f", except as {cls.without_effect[name][0]!r}"
                else:
                    close = difflib.get_close_matches(name[:100], known, n=1, cutoff=0.8)
                    hint = f"; did you mean {close[0]}?" if close else ""
                raise PydanticCustomError(
                    "field", "this field is not supported{hint}", {"field": name, "hint": hint}
                )
        return {name: value for name, value in given.items() if name in known and value is not None}


class Url(Fields):
    url: str


class ImageUrl(Url):
    without_effect: ClassVar[Values] = {"detail": ("auto", "high")}


class InputAudio(Fields):
    data: str  # base64
    format: str | None = None  # not needed, since the data tells


OrItsUrl = BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)


class Part(Fields):
    type: Literal["text", "image_url", "video_url", "audio_url", "input_audio", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl | None, OrItsUrl] = None
    video_url: Annotated[Url | None, OrItsUrl] = None
    audio_url: Annotated[Url | None, OrItsUrl] = None
    input_audio: InputAudio | None = None
    uuid: str | None = Field(
        None, exclude=True
    )  # vLLM's key for its cache; Turnout's goes by the content

    @property
    def url(self) -> str | None:
        named = self.image_url or self.video_url or self.audio_url
        return named.url if named else None

    @property
    def kind(self) -> str | None:
        """Of media."""
        return (
            "audio"
            if self.input_audio
            else None
            if self.url is None
            else self.type.removesuffix("_url")
        )

    @model_validator(mode="after")
    def _holds_its_type(self) -> Self:
        for name in (self.model_fields_set - {"uuid"}) ^ {"type", self.type}:
            problem = "needs this field" if name == self.type else "cannot have this field"
            raise PydanticCustomError(
                "field", f"a part of type {self.type} {problem}", {"field": name}
            )
        return self


class Call(Fields):
    name: str
    arguments: str = ""
    parsed_arguments: Any = Field(None, exclude=True)  # the OpenAI client's copy of `arguments`


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Call
    index: int | None = Field(None, exclude=True)  # left over from a stream


_PARTS: TypeAdapter[list[Part]] = TypeAdapter(List[Part])


def _text_or_parts(given: Any) -> Any:
    """A union would blame a wrong part for not being a string."""
    return given if isinstance(given, str) else _PARTS.validate_python(given)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | List[Part] | None, PlainValidator(_text_or_parts)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] = []
    tool_call_id: str | None = None
    parsed: Any = Field(None, exclude=True)  # the OpenAI client's copy of `content`
    without_effect: ClassVar[Values] = {"annotations": ([],)}

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        owners = dict.fromkeys(
            ("refusal", "reasoning", "reasoning_content", "tool_calls"), "assistant"
        )
        for name, role in (owners | {"tool_call_id": "tool"}).items():
            if getattr(self, name) and self.role != role:
                raise PydanticCustomError(
                    "field", f"only a message of the role {role} has this field", {"field": name}
                )
        if self.refusal and self.content:
            raise PydanticCustomError(
                "field", "a message has this or content, not both", {"field": "refusal"}
            )
        return self


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Fields):
    name: str


class ToolChoice(Fields):
    type: Literal["function", "none", "auto", "required"] = "function"
    function: NamedFunction | None = None


OrItsType = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    body: Json = Field(alias="schema")
    strict: bool = False  # the schema is enforced either way


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    schema_: Any = Field(None, alias="json")
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    without_effect: ClassVar[Values] = {"include_obfuscation": (False,)}


class Addressed(Fields):
    model: str | None = None


class Sampling(Fields):
    """The fields that SamplingParams takes as they are, and checks."""

    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    allowed_token_ids: List[int] | None = Field(None, max_length=MAX_ALLOWED_TOKENS)
    min_tokens: int | None = None
    stop: Annotated[
        List[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS),
        OneOrMore,
    ] = []
    stop_token_ids: List[int] = Field([], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None


class Generate(Addressed, Sampling):
    max_tokens: int | None = Field(None, ge=0)
    logit_bias: Json = Field({}, max_length=MAX_LISTED_TOKENS)
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = Field(None, max_length=256)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    user: str | None = None  # a label, which by definition does not change the reply
    without_effect: ClassVar[Values] = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "priority": (0,),
        "bad_words": ([],),
        "spaces_between_special_tokens": (True,),
        "truncation_side": ("left",),
    }


class CompletionRequest(Generate):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    without_effect: ClassVar[Values] = {**Generate.without_effect, "suffix": ("",)}

    @classmethod
    def check_limits(cls, content: Json) -> None:
        super().check_limits(content)
        check_batch(content)


class Conversation(Addressed):
    messages: Annotated[List[Message], Field(min_length=1)]
    tools: List[Tool] = []
    tool_choice: Annotated[ToolChoice | None, OrItsType] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    reasoning_effort: str | None = None

    @classmethod
    def check_limits(cls, content: Json) -> None:
        super().check_limits(content)
        check_chat_limits(
            content.get("messages"), content.get("tools"), content.get("chat_template_kwargs")
        )


class ChatRequest(Generate, Conversation):
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    metadata: Json = {}  # labels, as `user` is
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    without_effect: ClassVar[Values] = {
        **Generate.without_effect,
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "echo": (False,),
        "add_special_tokens": (False,),
    }


class TokenizeText(Addressed):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    return_token_strs: bool = False
    without_effect: ClassVar[Values] = {"add_special_tokens": (False,)}


class Detokenize(Addressed):
    tokens: List[int]
