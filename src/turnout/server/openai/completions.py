"""/v1/completions: prompts to jobs, and choices to JSON."""

from collections.abc import Iterator
from typing import Any

from turnout.errors import InputError
from turnout.outputs.parse_options import ParseOptions
from turnout.prompts.token_truncation import AddedTokens
from turnout.server import ipc
from turnout.server.errors import ApiError
from turnout.server.generation import Choice, Piece
from turnout.server.openai import protocol
from turnout.server.openai.logprobs import LogprobWriter, prompt_logprobs
from turnout.server.openai.protocol import Json
from turnout.server.response import Renderer
from turnout.server.served_model import ServedModel
from turnout.server.settings import MAX_ALLOWED_TOKENS

USUAL_MAX_TOKENS = 16


def prompts_of(request: protocol.CompletionRequest) -> list[Any]:
    """A text, token ids, or a list of either."""
    given = request.prompt
    return (
        given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    )


def completion_jobs(
    model: ServedModel, request: protocol.CompletionRequest
) -> list[ipc.EngineRequest]:
    jobs, prompts, scored = [], prompts_of(request), request.prompt_logprobs
    if len(prompts) * len(request.allowed_token_ids or ()) > MAX_ALLOWED_TOKENS:
        message = f"allowed_token_ids, counted again for each prompt, has more than {MAX_ALLOWED_TOKENS:,} ids"
        raise ApiError(400, message, "allowed_token_ids")
    if request.echo and request.logprobs is not None:
        if scored not in (None, request.logprobs):
            raise ApiError(400, "with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
        scored = request.logprobs
    params = model.params(
        request, request.max_tokens, logprobs=request.logprobs, prompt_logprobs=scored
    )
    builder = model.prompts if request.truncate_prompt_tokens is None else model.long_prompts
    for index, given in enumerate(prompts):
        try:
            if not isinstance(given, str | list):
                raise InputError("it must be a string or a list of token ids")
            gets_added_tokens = isinstance(given, str) and request.add_special_tokens
            if given and isinstance(given, str):
                given = {
                    "prompt": given,
                    "prompt_token_ids": builder.encode(given, request.add_special_tokens),
                }
            prompt = builder.build(given)
        except InputError as error:
            raise ApiError.of(error).about(
                f"prompt[{index}]" if len(prompts) > 1 else "prompt"
            ) from error
        prompt = model.truncate(
            request, prompt, params, model.added_tokens if gets_added_tokens else AddedTokens()
        )
        jobs.append(model.job(prompt, params, ParseOptions("plain"), USUAL_MAX_TOKENS))
    return jobs


class CompletionShape(Renderer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    request: protocol.CompletionRequest

    def __init__(self, model: ServedModel, request: protocol.CompletionRequest) -> None:
        super().__init__(model, request)
        self._writers: dict[int, LogprobWriter] = {}

    def whole(self, choice: Choice) -> Json:
        entry = self._entry(
            choice, choice.output.text, range(len(choice.output.token_ids)), last=True
        )
        if self.request.prompt_logprobs is not None:
            entry["prompt_logprobs"] = prompt_logprobs(choice.request)
        return entry

    def chunks(self, piece: Piece) -> Iterator[Json]:
        entry = self._entry(piece.choice, piece.delta.text, piece.tokens, piece.last)
        if piece.last or entry["text"] or entry["logprobs"] or "token_ids" in entry:
            yield entry

    def _entry(self, choice: Choice, text: str, tokens: range, last: bool) -> Json:
        request, prompt, echo = self.request, choice.job.prompt, ""
        entry = self.entry(choice, tokens, last)
        if tokens.start == 0 and request.echo:
            echo = (
                self.model.tokenizer.decode(prompt.token_ids)
                if prompt.text is None
                else prompt.text
            )
        if tokens.start == 0 and request.return_token_ids:
            entry["prompt_token_ids"] = prompt.token_ids
        if request.logprobs is not None:
            entry["logprobs"] = self._logprobs(choice, tokens, echo)
        return entry | {"text": echo + text}

    def _logprobs(self, choice: Choice, tokens: range, echo: str) -> Json:
        request, output, echoed = self.request, choice.output, None
        if tokens.start == 0:
            writer = LogprobWriter(
                self.model.vocabulary, request.logprobs or 0, request.return_tokens_as_token_ids
            )
            self._writers[choice.index] = writer
            if request.echo:
                scores = zip(
                    choice.job.prompt.token_ids, choice.request.prompt_logprobs or (), strict=True
                )
                echoed = writer.for_echo(scores, echo)
        own = [(output.token_ids[place], (output.logprobs or [])[place]) for place in tokens]
        columns = self._writers[choice.index].for_completion(own, request.skip_special_tokens)
        return (
            {name: echoed[name] + values for name, values in columns.items()} if echoed else columns
        )
