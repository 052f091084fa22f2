"""Buffers the updates of one HTTP request's completions until its response takes them."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from turnout.logs import current_request_id
from turnout.outputs.events import NOT_FINITE
from turnout.outputs.processor import CompletionUpdate
from turnout.outputs.request_output import CompletionOutput, RequestOutput
from turnout.server.errors import ApiError
from turnout.server.ipc import EngineRequest
from turnout.server.metrics import Metrics, RequestMetrics


@dataclass(slots=True)
class CompletionState:
    """One completion of an HTTP request, which has `n` of them for each of its prompts."""

    index: int  # among all of the HTTP request's completions
    request: EngineRequest
    request_output: RequestOutput
    output: CompletionOutput
    metrics: RequestMetrics
    finished: bool = False  # its last update has been collected


UpdateBatch = list[tuple[CompletionState, CompletionUpdate]]


class OutputCollector:
    """The queue between the engine client and one HTTP response.

    `put` never waits, so a client that reads slowly holds up neither the engine nor other clients.
    """

    def __init__(self, metrics: Metrics, arrival_time: float) -> None:
        self.completions: list[CompletionState] = []
        self.http_request_id = current_request_id.get()
        self._metrics = metrics
        self._arrival_time = arrival_time
        self._completions_by_request: dict[str, list[CompletionState]] = {}
        self._num_unfinished = 0
        # Every completion that echoes a prompt needs the prompt's log-probabilities, which come
        # with the first update of completion 0. Nothing is handed out until they have.
        self._awaiting_prompt_logprobs: set[str] = set()
        self._pending: UpdateBatch = []
        self._error: ApiError | None = None
        self._ready = asyncio.Event()

    def add_request(self, request: EngineRequest, request_output: RequestOutput) -> None:
        """Adds the completions of one prompt."""
        queued_time = time.monotonic()
        completions = []
        for index, output in enumerate(request_output.outputs, start=len(self.completions)):
            metrics = RequestMetrics(
                self._metrics,
                arrival_time=self._arrival_time,
                queued_time=queued_time,
                num_prompt_tokens=len(request.prompt.token_ids),
            )
            completions.append(CompletionState(index, request, request_output, output, metrics))
        self.completions += completions
        self._completions_by_request[request_output.request_id] = completions
        self._num_unfinished += len(completions)
        if request.params.prompt_logprobs is not None:
            self._awaiting_prompt_logprobs.add(request_output.request_id)

    def put(self, update: CompletionUpdate, now: float) -> None:
        """Queues an update for the response, and records it in the metrics."""
        request_id = update.request_output.request_id
        completion = self._completions_by_request[request_id][update.delta.index]
        completion.metrics.record_update(update, now)
        if update.delta.index == 0:
            self._awaiting_prompt_logprobs.discard(request_id)
        if update.finish_reason == "error":
            self.fail(_no_token_error(completion.request))
        else:
            self._pending.append((completion, update))
            if not self._awaiting_prompt_logprobs:
                self._ready.set()
        if update.finish_reason is not None:
            self._finish(completion, update.finish_reason)

    def fail(self, error: ApiError) -> None:
        """Makes the response raise `error`, unless every completion has already finished."""
        if self._num_unfinished:
            self._error = self._error or error
            self._ready.set()

    def close(self) -> None:
        """Counts the completions that have not finished as aborted."""
        for completion in self.completions:
            if not completion.finished:
                self._finish(completion, "abort")

    async def batches(self) -> AsyncIterator[UpdateBatch]:
        """Yields the updates that have come since the last batch, until all completions finish."""
        while self._num_unfinished or self._ready.is_set():
            await self._ready.wait()
            self._ready.clear()
            if self._error:
                raise self._error
            batch = self._pending
            self._pending = []
            yield batch

    def _finish(self, completion: CompletionState, reason: str) -> None:
        completion.finished = True
        completion.metrics.record_finish(reason)
        self._num_unfinished -= 1
        siblings = self._completions_by_request[completion.request_output.request_id]
        if reason != "abort" and all(sibling.finished for sibling in siblings):
            num_tokens = max(len(sibling.output.token_ids) for sibling in siblings)
            self._metrics.max_generation_tokens.observe(num_tokens)


def _no_token_error(request: EngineRequest) -> ApiError:
    """Returns the error for a completion whose next token could not be sampled."""
    if request.params.bad_words:
        message = (
            "no token could be chosen: bad_words bans all that the request otherwise allows, a "
            "constraint has failed, or the logits are not finite"
        )
        return ApiError(422, message, param="bad_words")
    if request.grammar is None:
        return ApiError(500, NOT_FINITE)
    return ApiError(
        422,
        "no token could be chosen: the constraint has a dead end or is too much work for one "
        "token, or the logits are not finite",
    )
