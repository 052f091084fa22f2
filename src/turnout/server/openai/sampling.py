"""Translates the sampling fields of a chat or completion request to `SamplingParams`."""

from collections.abc import Mapping
from typing import Any

from turnout import validation
from turnout.config.sampling import SamplingParams
from turnout.config.structured import StructuredOutputsParams
from turnout.server.errors import ApiError
from turnout.server.openai import protocol

_MAX_TOKEN_ID_DIGITS = 11
_MAX_BIAS = 100  # which already bans a token, or forces it
_MAX_QUOTED_KEYS = 5


def to_sampling_params(
    request: protocol.GenerationRequest,
    defaults: Mapping[str, Any],
    *,
    logprobs: int | None,
    prompt_logprobs: int | None,
) -> SamplingParams:
    """Returns the request's sampling settings, with the model's `defaults` for those it leaves out.

    The two APIs spell the keyword arguments differently, so the caller reads those.
    """
    if request.stream_options and not request.stream:
        raise ApiError(400, "stream_options needs stream: true", "stream_options")
    if request.stream and request.prompt_logprobs is not None:
        raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
    if request.logprob_token_ids:
        if logprobs is None:
            raise ApiError(400, "logprob_token_ids needs logprobs", "logprob_token_ids")
        if request.max_reply_tokens == 0:
            message = "logprob_token_ids reports on the reply, so max_tokens cannot be 0"
            raise ApiError(400, message, "logprob_token_ids")
        logprobs = 0  # the ids take the place of the likeliest tokens
    logit_bias = _logit_bias(request)
    structured_outputs = _structured_outputs(request)

    settings = dict(defaults)
    if structured_outputs:
        settings.pop("stop", None)  # the model's stop strings could cut a valid answer short
    for name in request.model_fields_set & protocol.SamplingFields.model_fields.keys():
        settings[name] = getattr(request, name)
    if "" in request.stop:  # clients write that for no stop string
        settings["stop"] = [stop for stop in request.stop if stop]
    if request.top_p == 0:  # OpenAI's range includes it, and it keeps the likeliest token alone
        settings.update(top_p=1.0, top_k=1)
    settings.update(
        max_tokens=request.max_reply_tokens,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        logit_bias=logit_bias,
        structured_outputs=structured_outputs,
    )
    return SamplingParams(**settings)


def _logit_bias(request: protocol.GenerationRequest) -> dict[int, float] | None:
    """Returns the biases by token id. Those beyond OpenAI's range are clamped, as in vLLM."""
    bad_keys = [key for key in request.logit_bias if not _is_token_id(key)]
    if bad_keys:
        quoted = validation.listed(map(validation.short_repr, bad_keys[:_MAX_QUOTED_KEYS]), "or")
        raise ApiError(400, f"the keys of logit_bias must be token ids, not {quoted}", "logit_bias")
    biases = {}
    for key, value in request.logit_bias.items():
        bias = validation.number(f"logit_bias[{key}]", value)
        biases[int(key)] = max(-_MAX_BIAS, min(bias, _MAX_BIAS))
    return biases or None


def _is_token_id(key: str) -> bool:
    return key.isascii() and key.isdigit() and len(key) <= _MAX_TOKEN_ID_DIGITS


def _structured_outputs(request: protocol.GenerationRequest) -> StructuredOutputsParams | None:
    """Returns the constraint of OpenAI's `response_format` or of vLLM's `structured_outputs`."""
    response_format = request.response_format or protocol.ResponseFormat(type="text")
    if (response_format.type == "json_schema") != (response_format.json_schema is not None):
        message = "response_format has a json_schema if, and only if, that is its type"
        raise ApiError(400, message, "response_format")
    if request.structured_outputs:
        if response_format.type != "text":
            message = "give response_format or structured_outputs, not both"
            raise ApiError(400, message, "structured_outputs")
        return StructuredOutputsParams(**request.structured_outputs.model_dump(by_alias=True))
    if response_format.json_schema:
        return StructuredOutputsParams(json=response_format.json_schema.schema_)
    if response_format.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    return None
