"""The served model as the HTTP process knows it: enough to check a request and make it a job, with no engine."""

import copy
import logging
from dataclasses import replace
from typing import Any

from turnout import validation
from turnout.config.sampling import SamplingParams
from turnout.config.structured import StructuredOutputsParams
from turnout.errors import InputError
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.parsers.harmony import Harmony
from turnout.outputs.parsers.hermes import Qwen
from turnout.outputs.vocabulary import vocabulary_of
from turnout.prompts.harmony import HarmonyRenderer
from turnout.prompts.prompt import Prompt
from turnout.prompts.template import ChatTemplate
from turnout.prompts.token_truncation import AddedTokens
from turnout.server import ipc
from turnout.server.errors import ApiError
from turnout.server.grammar_check import GrammarCheck
from turnout.server.openai import protocol
from turnout.server.settings import MAX_MEDIA, ServerConfig
from turnout.structured_output.manager import StructuredOutputManager

_COUNTED_TOKENS = 1 << 18
logger = logging.getLogger(__name__)


class ServedModel:
    def __init__(self, config: ServerConfig, ready: ipc.Ready) -> None:
        self.config, self.admission, self.plan = config, ready.admission, ready.plan
        self.host_memory = ready.host_memory
        self.name, self.tokenizer = config.served_model_name[0], ready.prompts.tokenizer
        self.vocabulary = vocabulary_of(self.tokenizer.backend)
        self.prompts = replace(
            ready.prompts,
            media=replace(ready.prompts.media, counts={**MAX_MEDIA, **ready.prompts.media.counts}),
            max_image_pixels=config.max_request_pixels,
            max_video_pixels=config.max_request_video_pixels,
        )
        # For a prompt that is to be counted or truncated, and so may be too long to run.
        self.long_prompts = replace(
            self.prompts, max_length=max(2 * self.prompts.max_length, _COUNTED_TOKENS)
        )
        self.context = self.admission.cache_length
        self._defaults = ready.sampling_defaults
        vocabulary = self.tokenizer.backend, self.admission.vocab_size, self.admission.eos_token_ids
        self._grammars, self.grammar_check = (
            StructuredOutputManager(*vocabulary),
            GrammarCheck(*vocabulary),
        )
        self._check_parsers()
        self.added_tokens = AddedTokens.of(self.tokenizer.backend)

    def template(self, request: protocol.Conversation) -> ChatTemplate | HarmonyRenderer:
        """Returns what renders this request's messages."""
        return self.prompts.template(self.config.chat_template, request.tools or None)

    def check_name(self, request: protocol.Addressed) -> None:
        """A shell completes a folder's name with a slash, which a client need not repeat."""
        names = self.config.served_model_name
        if request.model and request.model.rstrip("/") not in (name.rstrip("/") for name in names):
            message = f"the model {request.model[:200]!r} is not served here; this server has {', '.join(names)}"
            raise ApiError(404, message, "model", "model_not_found")

    def params(
        self, request: protocol.Generate, max_tokens: int | None, **logprobs: int | None
    ) -> SamplingParams:
        """All that does not depend on the prompt."""
        if request.stream_options and not request.stream:
            raise ApiError(400, "stream_options needs stream: true", "stream_options")
        if request.stream and request.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
        given = {
            name: getattr(request, name)
            for name in request.model_fields_set & set(protocol.Sampling.model_fields)
        }
        given |= dict(
            max_tokens=max_tokens,
            logit_bias=_biases(request),
            structured_outputs=_constraint(request),
        )
        given |= logprobs
        if given["structured_outputs"]:
            given.setdefault("stop", None)  # the model's own stop strings could cut a valid answer
        return SamplingParams(**(self._defaults | given))

    def truncate(
        self, request: protocol.Generate, prompt: Prompt, params: SamplingParams, added: AddedTokens
    ) -> Prompt:
        """Applies `truncate_prompt_tokens`. The `added` tokens stay, and count towards it."""
        count = request.truncate_prompt_tokens
        if count is None:
            return prompt
        if count == -1:
            reply = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
            count = max(self.context - reply, len(added) + 1)
        if validation.integer("truncate_prompt_tokens", count, 1) >= len(prompt.token_ids):
            return prompt
        if prompt.placeholders:
            message = "truncate_prompt_tokens cannot cut a prompt that has images, video or audio"
            raise ApiError(400, message, "truncate_prompt_tokens")
        try:
            return Prompt(added.keep_last(prompt.token_ids, count))
        except InputError as error:
            raise ApiError.of(error).about("truncate_prompt_tokens") from error

    def job(
        self, prompt: Prompt, params: SamplingParams, reading: ParseOptions, usual: int | None
    ) -> ipc.EngineRequest:
        """`usual` is the longest reply where neither the request nor the generation config sets one."""
        length = len(prompt.token_ids)
        wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if length + wanted > self.context:
            message = (
                f"this model's maximum context length is {self.context} tokens, but the request needs "
                f"{length + wanted}: {length} of prompt and {wanted} of reply"
            )
            raise ApiError(
                400,
                message,
                "max_tokens" if length < self.context else None,
                "context_length_exceeded",
            )
        if params.max_tokens is None:
            longest = self._defaults.get("max_tokens", usual) or self.context
            params = copy.copy(
                params
            )  # `replace` would check every setting again, for each prompt of a batch
            params.max_tokens = max(min(longest, self.context - length), wanted)
        self.admission.check(prompt, params)
        return ipc.EngineRequest(
            prompt, params, reading, self._grammars.constrains(prompt.token_ids, params, reading)
        )

    def _check_parsers(self) -> None:
        qwen, harmony = Qwen.of(self.tokenizer.backend), Harmony.of(self.tokenizer.backend)
        for flag, name, tags in [
            ("--reasoning-parser", self.config.reasoning_parser, qwen.think),
            ("--tool-call-parser", self.config.tool_call_parser, qwen.call),
        ]:
            if name and not (harmony if name.startswith("openai") else tags):
                logger.warning(
                    "%s %s has no effect: the model's tokenizer lacks that format's tokens",
                    flag,
                    name,
                )


def _biases(request: protocol.Generate) -> dict[int, Any] | None:
    if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in request.logit_bias):
        raise ApiError(400, "the keys of logit_bias must be token ids", "logit_bias")
    return {int(key): bias for key, bias in request.logit_bias.items()} or None


def _constraint(request: protocol.Generate) -> StructuredOutputsParams | None:
    wanted, other = (
        request.response_format or protocol.ResponseFormat(type="text"),
        request.structured_outputs,
    )
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(
            400,
            "response_format has a json_schema if, and only if, that is its type",
            "response_format",
        )
    if wanted.type == "text":
        return StructuredOutputsParams(**other.model_dump(by_alias=True)) if other else None
    if other:
        raise ApiError(
            400, "give response_format or structured_outputs, not both", "structured_outputs"
        )
    if wanted.json_schema:
        return StructuredOutputsParams(json=wanted.json_schema.body)
    return StructuredOutputsParams(json_object=True)
