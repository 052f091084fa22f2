"""One HTTP request's completions, from the engine's events to pieces that are ready to send."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tokenizers

from turnout.outputs.delta import Delta
from turnout.outputs.events import NOT_FINITE, TokenEvent
from turnout.outputs.processor import RequestState
from turnout.outputs.request_output import CompletionOutput, RequestOutput
from turnout.server import ipc
from turnout.server.errors import ApiError
from turnout.server.metrics import Metrics, Timeline


@dataclass(slots=True)
class Choice:
    index: int  # among all of the request's
    job: ipc.EngineRequest
    request: RequestOutput
    output: CompletionOutput
    timeline: Timeline


class Piece(NamedTuple):
    """What one step adds to a choice."""

    choice: Choice
    delta: Delta
    tokens: range  # their places in the choice's output: one, or none where max_tokens is 0
    last: bool


class Generation:
    """Events are taken as they come, so a client that reads slowly holds up neither the engine nor the others."""

    def __init__(
        self,
        jobs: Mapping[str, ipc.EngineRequest],
        tokenizer: tokenizers.Tokenizer,
        metrics: Metrics,
        arrived: float,
    ) -> None:
        self.choices: list[Choice] = []
        self._replies: dict[str, tuple[RequestState, list[Choice]]] = {}
        queued = time.monotonic()
        for request_id, job in jobs.items():
            reply = RequestState(
                request_id,
                job.prompt.text,
                job.prompt.token_ids,
                job.params,
                tokenizer,
                job.reading,
            )
            choices = [
                Choice(
                    index,
                    job,
                    reply.output,
                    output,
                    Timeline(metrics, arrived, queued, len(job.prompt.token_ids)),
                )
                for index, output in enumerate(reply.output.outputs, len(self.choices))
            ]
            self._replies[request_id] = reply, choices
            self.choices += choices
        self._unfinished = len(self.choices)
        # Every choice that echoes a prompt needs its scores, which come with the first token of the first.
        self._unscored = {
            request_id for request_id, job in jobs.items() if job.params.prompt_logprobs is not None
        }
        self._pieces: list[Piece] = []
        self._news = asyncio.Event()
        self._error: ApiError | None = None

    def add(self, event: TokenEvent, now: float) -> bool:
        """Whether the event ended its choice."""
        reply, choices = self._replies[event.request_id]
        choice = choices[event.index]
        if choice.output.finished():  # at a stop string, a few steps before the engine heard of it
            return False
        before, delta = len(choice.output.token_ids), reply.add(event)
        reason = choice.output.finish_reason
        choice.timeline.add(event, now)
        if event.index == 0:
            self._unscored.discard(event.request_id)
        if reason == "error":
            self.fail(_no_token(choice.job))
        else:
            self._pieces += _pieces(
                choice, delta, range(before, len(choice.output.token_ids)), bool(reason)
            )
            if not self._unscored:
                self._news.set()
        if reason:
            choice.timeline.end(reason)
            self._unfinished -= 1
        return bool(reason)

    def fail(self, error: ApiError) -> None:
        if self._unfinished:
            self._error = self._error or error
            self._news.set()

    def abandon(self) -> Iterator[ipc.Abort]:
        for choice in self.choices:
            if not choice.output.finished():
                choice.timeline.end("abort")
                yield ipc.Abort(choice.request.request_id, choice.output.index)

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        """All that have come since the last ones were taken, until every choice has ended."""
        while self._unfinished or self._news.is_set():
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error
            pieces, self._pieces = self._pieces, []
            yield pieces

    def usage(self) -> dict[str, Any]:
        requests = [reply.output for reply, _ in self._replies.values()]
        counts = usage(
            sum(len(request.prompt_token_ids) for request in requests),
            sum(len(choice.output.token_ids) for choice in self.choices),
        )
        return counts | {
            "prompt_tokens_details": {
                "cached_tokens": sum(r.num_cached_tokens or 0 for r in requests)
            }
        }


def _pieces(choice: Choice, delta: Delta, tokens: range, last: bool) -> list[Piece]:
    """Returns a step's delta as pieces that hold one tool call at most."""
    pieces = []
    for call in delta.later_calls:
        pieces.append(Piece(choice, delta, tokens, last=False))
        delta = Delta(delta.index, tool_call=call)
        tokens = range(tokens.stop, tokens.stop)
    pieces.append(Piece(choice, delta, tokens, last))
    return pieces


def _no_token(job: ipc.EngineRequest) -> ApiError:
    if job.constrained:
        causes = "the constraint has a dead end or is too much work for one token, or the logits are not finite"
        return ApiError(422, f"no token could be chosen: {causes}")
    return ApiError(500, NOT_FINITE)


def usage(prompt: int, completion: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
