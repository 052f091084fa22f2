"""The engine's loop: choose work, launch it, and record what the step before it gave."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from turnout.config.sampling import SamplingParams
from turnout.dispatch.device import Arrays
from turnout.engine.admission import Admission
from turnout.engine.relay import Leader
from turnout.engine.runner import Runner
from turnout.engine.sampler import read_scores
from turnout.engine.sampling_step import describe_sampling
from turnout.engine.scheduler import Scheduler, Work
from turnout.engine.sequence import Sequence
from turnout.engine.step import describe_step
from turnout.ops.sampling.op import NO_TOKEN
from turnout.prompts.prompt import Prompt
from turnout.replies.events import Scored, TokenEvent
from turnout.replies.grammar import NewMask


class Launched(NamedTuple):
    work: list[Work]
    wait: Callable[[], Arrays]


class Engine:
    def __init__(
        self,
        admission: Admission,
        new_scheduler: Callable[[], Scheduler],
        runner: Runner | Leader,
        axes: int,
        overlap: bool,
    ) -> None:
        self.admission, self.runner, self.overlap = admission, runner, overlap
        self._new_scheduler, self._axes = new_scheduler, axes
        self.reset()

    def reset(self) -> None:
        """Drop every request and all that is cached. After an interrupted step, nothing in the cache can be trusted."""
        self.scheduler = self._new_scheduler()
        self._unfinished: dict[tuple[str, int], Sequence] = {}
        self._launched: Launched | None = None
        self.runner.reset()

    def add(self, request_id: str, prompt: Prompt, params: SamplingParams, new_mask: NewMask | None = None) -> None:
        for seq in self.admission.sequences(request_id, prompt, params, new_mask):
            self._unfinished[request_id, seq.index] = seq
            self.scheduler.waiting.append(seq)

    def stop(self, request_id: str, index: int) -> None:
        """End a completion, unless it has ended. Its blocks are free from the next step on."""
        if seq := self._unfinished.pop((request_id, index), None):
            seq.finished = True
            self.scheduler.withdraw(seq)

    @property
    def busy(self) -> bool:
        return bool(self._launched or self.scheduler.running or self.scheduler.waiting)

    @torch.inference_mode()
    def step(self) -> list[TokenEvent]:
        """With overlap, the events are those of the step before: the device is never left waiting for the host."""
        work = self.scheduler.schedule()
        if not work:
            return self._record()
        with self.runner.device.current():
            hidden = self.runner.forward(describe_step(work, self.scheduler.tables.layout, self._axes))
            sampling = describe_sampling(work, self.admission.vocab_size)
            # A mask follows from the newest token, so it waits for that, while the device runs the forward pass.
            masked = [(each.seq, each.seq.token_mask) for each in work if each.samples and each.seq.token_mask]
            events = self._record() if masked else []
            masks = {s.sampled_row: mask(s.tokens[s.prompt_length :]) for s, mask in masked if not s.finished}
            launched = Launched(work, self.runner.sample(hidden, sampling, masks))
        events += self._record()
        self._launched = launched
        return events if self.overlap else events + self._record()

    def _record(self) -> list[TokenEvent]:
        if self._launched is None:
            return []
        work, results = self._launched.work, self._launched.wait()
        self._launched = None
        tokens = iter(results["tokens"].tolist() if "tokens" in results else ())
        scores, prompt_scores = read_scores("output", results), read_scores("prompt", results)
        events = []
        for seq, _, stop, samples, scored in work:
            if scored:
                top = seq.params.prompt_logprobs or 0
                seq.prompt_scores += (_top(score, top) for score in itertools.islice(prompt_scores, len(scored)))
            token, score = (next(tokens), next(scores, None)) if samples else (None, None)
            # A sequence that stopped early has run one step too many, whose token is dropped.
            if not seq.finished and (samples or stop == seq.max_length):
                events.append(self._event(seq, token, score))
        return events

    def _event(self, seq: Sequence, token: int | None, score: Scored | None) -> TokenEvent:
        event, params = TokenEvent(seq.request_id, seq.index, token), seq.params
        if seq.index == 0 and len(seq.tokens) == seq.prompt_length:
            event.num_cached_tokens, event.scheduled_at = seq.cached_tokens, seq.scheduled_at
            event.prompt_scores = None if params.prompt_logprobs is None else seq.prompt_scores
        if token == NO_TOKEN:
            event.token_id, event.finish_reason = None, "error"
            self.stop(seq.request_id, seq.index)
            return event
        if token is not None:
            seq.tokens.append(token)
        if score and params.logprobs is not None:
            event.scored = _top(score, params.logprobs)
        if token in seq.stop_token_ids:
            at_eos = token in self.admission.eos_token_ids and not params.ignore_eos
            event.finish_reason, event.stop_token_id = "stop", None if at_eos else token
        elif len(seq.tokens) == seq.max_length:
            event.finish_reason = "length"
        if event.finish_reason:
            self.stop(seq.request_id, seq.index)
        return event


def _top(score: Scored, count: int) -> Scored:
    """A step reports as many of the likeliest tokens as its greediest request wants."""
    return score._replace(top_token_ids=score.top_token_ids[:count], top_logprobs=score.top_logprobs[:count])
