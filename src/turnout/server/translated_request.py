"""The base of the bodies that are translated to a chat request: those of Responses and Messages."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from turnout.config.vllm_compat import NoEffect
from turnout.server.openai.protocol import ChatCompletionRequest, SamplingFields
from turnout.server.schema import Json, ModelRequest


class TranslatedRequest(ModelRequest, SamplingFields):
    """The fields, most of them vLLM's, that go into the chat request as they are.

    Those of the type `Any` are validated there.
    """

    stream: bool = False
    include_reasoning: bool = True
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Any = None
    documents: Any = None
    logit_bias: Any = None
    structured_outputs: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None
    cache_salt: Any = None
    priority: Any = None
    request_id: Any = None
    no_effect: ClassVar[NoEffect] = {
        **ChatCompletionRequest.no_effect,
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "continue_final_message": (False,),
    }
    unsupported: ClassVar[Mapping[str, str]] = ChatCompletionRequest.unsupported

    def chat_fields(self) -> Json:
        """Returns those of the fields above that the request sets."""
        names = self.model_fields_set & TranslatedRequest.model_fields.keys()
        return {name: getattr(self, name) for name in names}

    @field_validator("n", "prompt_logprobs", "logprob_token_ids")
    @classmethod
    def _check_default(cls, value: Any, info: ValidationInfo) -> Any:
        if value != cls.model_fields[str(info.field_name)].default:
            raise PydanticCustomError("unsupported", "this API has no place for its result")
        return value
