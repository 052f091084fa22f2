"""/v1/completions: the translation of its request, and the renderer of its response."""

from collections.abc import Iterator
from dataclasses import replace

from turnout.config.sampling import SamplingParams
from turnout.errors import InputError
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.processor import CompletionUpdate
from turnout.prompts.builder import PromptBuilder
from turnout.prompts.prompt import Prompt
from turnout.prompts.token_truncation import AddedTokens
from turnout.server.errors import ApiError
from turnout.server.ipc import EngineRequest
from turnout.server.openai import protocol
from turnout.server.openai.logprobs import LogprobWriter, output_logprobs, prompt_logprobs_json
from turnout.server.openai.renderer import PROMPT_KEYS, OpenAIRenderer
from turnout.server.openai.sampling import to_sampling_params
from turnout.server.output_collector import CompletionState
from turnout.server.schema import Json
from turnout.server.served_model import ServedModel
from turnout.server.settings import MAX_ALLOWED_TOKENS

DEFAULT_MAX_TOKENS = 16  # as in OpenAI's API


def translate_completion(
    model: ServedModel, request: protocol.CompletionRequest, *, cache_salt: bytes = b""
) -> list[EngineRequest]:
    """Returns an engine request for each of the request's prompts."""
    if len(request.prompts) * len(request.allowed_token_ids or ()) > MAX_ALLOWED_TOKENS:
        message = (
            "allowed_token_ids, counted again for each prompt, "
            f"has more than {MAX_ALLOWED_TOKENS:,} ids"
        )
        raise ApiError(400, message, "allowed_token_ids")
    params = to_sampling_params(
        request,
        model.sampling_defaults,
        logprobs=request.logprobs,
        prompt_logprobs=_num_prompt_logprobs(request),
    )
    return model.make_requests(
        _build_prompts(model, request, params),
        params,
        ParseOptions("plain"),
        cache_salt=cache_salt,
        priority=request.priority,
        default_max_tokens=DEFAULT_MAX_TOKENS,
    )


def _num_prompt_logprobs(request: protocol.CompletionRequest) -> int | None:
    """Returns `prompt_logprobs`, which `echo` with `logprobs` implies."""
    has_no_place_for_them = request.return_token_ids and request.stream
    if not request.echo or request.logprobs is None or has_no_place_for_them:
        return request.prompt_logprobs
    if request.prompt_logprobs not in (None, request.logprobs):
        raise ApiError(400, "with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
    return request.logprobs


def _build_prompts(
    model: ServedModel, request: protocol.CompletionRequest, params: SamplingParams
) -> Iterator[Prompt]:
    """Yields the prompts one at a time, so that none is tokenized after one has been refused."""
    truncation = request.truncation
    builder = model.prompts if truncation is None else model.long_prompt_builder
    for index, source in enumerate(request.prompts):
        try:
            prompt = _build_prompt(builder, source, request.add_special_tokens)
        except InputError as error:
            param = f"prompt[{index}]" if len(request.prompts) > 1 else "prompt"
            raise ApiError.from_exception(error).for_param(param) from error
        if truncation is not None:
            has_added_tokens = isinstance(source, str) and request.add_special_tokens
            added_tokens = model.added_tokens if has_added_tokens else AddedTokens()
            prompt = model.truncate(prompt, truncation, params, added_tokens)
            if request.echo and prompt.text is None:  # a whole text's echo lacks those tokens too
                _, text_ids = added_tokens.split(prompt.token_ids)
                prompt = replace(prompt, text=model.tokenizer.decode(text_ids))
        yield prompt


def _build_prompt(builder: PromptBuilder, source: object, add_special_tokens: bool) -> Prompt:
    if not isinstance(source, str | list):
        raise InputError("it must be a string or a list of token ids")
    if isinstance(source, list) or not source:  # the builder refuses an empty text
        return builder.build(source)
    token_ids = builder.encode(source, add_special_tokens)
    return builder.build({"prompt": source, "prompt_token_ids": token_ids})


class CompletionRenderer(OpenAIRenderer):
    """Writes each completion as a choice with `text`."""

    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"
    request: protocol.CompletionRequest

    def __init__(self, model: ServedModel, request: protocol.CompletionRequest) -> None:
        super().__init__(model, request)
        self._logprob_writers: dict[int, LogprobWriter] = {}  # by the completion's index
        # With token ids the prompt has fields of its own, so that the text lines up with the ids.
        self._echoes_text = request.echo and not request.return_token_ids

    def whole_choice(self, completion: CompletionState) -> Json:
        output = completion.output
        choice = self._choice(completion, output.text, range(len(output.token_ids)), is_last=True)
        is_scored = completion.request.params.prompt_logprobs is not None
        if self.request.prompt_logprobs is not None or (is_scored and not self._echoes_text):
            choice["prompt_logprobs"] = prompt_logprobs_json(completion.request_output)
        for key in ("token_ids", *PROMPT_KEYS):
            choice.setdefault(key, None)
        return choice

    def chunk_choices(
        self, completion: CompletionState, update: CompletionUpdate
    ) -> Iterator[Json]:
        is_last = update.finish_reason is not None
        choice = self._choice(completion, update.delta.text, update.token_range, is_last=is_last)
        if is_last or choice["text"] or choice["logprobs"] or self.request.return_token_ids:
            yield choice

    def _choice(
        self, completion: CompletionState, text: str, token_range: range, *, is_last: bool
    ) -> Json:
        request = self.request
        prompt = completion.request.prompt
        is_first = token_range.start == 0
        echo = self.prompt_text(prompt) if is_first and self._echoes_text else None
        choice = self.base_choice(completion, token_range, is_last=is_last)
        if is_first and request.return_token_ids:
            choice["prompt_token_ids"] = prompt.token_ids
        if request.logprobs is not None:
            choice["logprobs"] = self._logprobs(completion, token_range, echo)
        choice["text"] = echo + text if echo else text
        return choice

    def _logprobs(self, completion: CompletionState, token_range: range, echo: str | None) -> Json:
        """Returns the log-probabilities of some tokens, after the prompt's if that is echoed."""
        request = self.request
        if token_range.start == 0:
            self._logprob_writers[completion.index] = self.make_logprob_writer()
        writer = self._logprob_writers[completion.index]
        tokens = output_logprobs(completion.output, token_range)
        if echo is None:
            return writer.for_completion(tokens, skip_special=request.skip_special_tokens)
        prompt_columns = writer.for_echo(completion.request_output, echo)
        columns = writer.for_completion(tokens, skip_special=request.skip_special_tokens)
        return {name: prompt_columns[name] + values for name, values in columns.items()}
