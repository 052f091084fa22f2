"""Translates the sampling fields of a chat or completion request to `SamplingParams`."""

from collections.abc import Mapping
from typing import Any

from turnout.config.sampling import SamplingParams
from turnout.config.structured import StructuredOutputsParams
from turnout.server.errors import ApiError
from turnout.server.openai import protocol

_MAX_TOKEN_ID_DIGITS = 11


def to_sampling_params(
    request: protocol.GenerationRequest,
    defaults: Mapping[str, Any],
    *,
    max_tokens: int | None,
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
    logit_bias = _logit_bias(request)
    structured_outputs = _structured_outputs(request)

    settings = dict(defaults)
    if structured_outputs:
        settings.pop("stop", None)  # the model's stop strings could cut a valid answer short
    for name in request.model_fields_set & protocol.SamplingFields.model_fields.keys():
        settings[name] = getattr(request, name)
    settings.update(
        max_tokens=max_tokens,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        logit_bias=logit_bias,
        structured_outputs=structured_outputs,
    )
    return SamplingParams(**settings)


def _logit_bias(request: protocol.GenerationRequest) -> dict[int, Any] | None:
    biases = {}
    for key, bias in request.logit_bias.items():
        if not (key.isascii() and key.isdigit() and len(key) <= _MAX_TOKEN_ID_DIGITS):
            raise ApiError(400, "the keys of logit_bias must be token ids", "logit_bias")
        biases[int(key)] = bias
    return biases or None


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
