"""The bodies of chat, completion and tokenization requests, as pydantic models."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from turnout.config.sampling import MAX_PRIORITY, MIN_PRIORITY
from turnout.config.vllm_compat import NoEffect
from turnout.prompts.limits import check_chat_limits
from turnout.prompts.token_truncation import Truncation, TruncationSide
from turnout.server.openai.message_types import USE_TOOLS, ChatMessage
from turnout.server.openai.tool_types import ToolChoice, ToolDefinition
from turnout.server.request_limits import check_batch, is_batch
from turnout.server.schema import (
    ApiModel,
    FailFastList,
    Json,
    ModelRequest,
    StringAsType,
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

# A string may stand for a list of one.
StringAsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
WholeNumbers = BeforeValidator(
    lambda value: list(map(whole_as_int, value)) if isinstance(value, list) else value
)
TokenIds = Annotated[FailFastList[int], WholeNumbers]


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
        "functions": USE_TOOLS,
        "function_call": USE_TOOLS,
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
