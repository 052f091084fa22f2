"""The engine's loop: choose work, launch it, and record what the step before it gave."""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from turnout.config.sampling import SamplingParams
from turnout.engine.admission import Admission
from turnout.engine.inputs import describe_step
from turnout.engine.mask_workers import Mask, MaskWorkers, is_slow
from turnout.engine.model_runner import ModelRunner
from turnout.engine.sampler import read_scores
from turnout.engine.sampling_metadata import describe_sampling
from turnout.engine.scheduler import Scheduler, Work
from turnout.engine.sequence import Sequence
from turnout.engine.tensor_parallel import DriverRunner
from turnout.ops.sampling.op import NO_TOKEN
from turnout.outputs.events import SchedulerStats, TokenEvent, TokenLogprobs
from turnout.platforms.device import Arrays
from turnout.prompts.prompt import Prompt
from turnout.structured_output.masks import MaskFactory


class Launched(NamedTuple):
    work: list[Work]
    wait: Callable[[], Arrays]
    late: Collection[Sequence]  # sampled without their masks


class EngineCore:
    def __init__(
        self,
        admission: Admission,
        new_scheduler: Callable[[], Scheduler],
        runner: ModelRunner | DriverRunner,
        axes: int,
        overlap: bool,
    ) -> None:
        self.admission, self.runner, self.overlap = admission, runner, overlap
        self._new_scheduler, self._axes = new_scheduler, axes
        self._masks = MaskWorkers()
        self.reset()

    def reset(self) -> None:
        """Drop every request and all that is cached. After an interrupted step, nothing in the cache can be trusted."""
        self.scheduler = self._new_scheduler()
        self._unfinished: dict[tuple[str, int], Sequence] = {}
        self._launched: Launched | None = None
        self._masks.clear()
        self.runner.reset()

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        new_mask: MaskFactory | None = None,
    ) -> None:
        for seq in self.admission.sequences(request_id, prompt, params, new_mask):
            self._unfinished[request_id, seq.index] = seq
            self.scheduler.waiting.append(seq)

    def abort(self, request_id: str, index: int) -> None:
        """End a completion, unless it has ended. Its blocks are free from the next step on."""
        if seq := self._unfinished.pop((request_id, index), None):
            seq.finished = True
            self.scheduler.withdraw(seq)
            self._masks.cancel(seq)

    @property
    def has_work(self) -> bool:
        return bool(
            self._launched
            or self.scheduler.running
            or self.scheduler.waiting
            or self.scheduler.paused
        )

    def stats(self) -> SchedulerStats:
        """Returns the scheduler's load."""
        scheduler = self.scheduler
        pool = scheduler.tables.pool
        return SchedulerStats(
            num_running=len(scheduler.running) + len(scheduler.paused),
            num_waiting=len(scheduler.waiting),
            kv_cache_usage=1 - pool.free / pool.size,
            num_preemptions=scheduler.preemptions,
        )

    @torch.inference_mode()
    def step(self) -> list[TokenEvent]:
        """With overlap, the events are those of the step before: the device is never left waiting for the host.

        It never waits long for a mask, so it returns no events while only paused sequences remain.
        """
        if self.scheduler.paused:
            self._resume_ready()
        work = self.scheduler.schedule()
        if not work:
            if self.scheduler.paused and not self._launched:
                self._masks.wait_briefly()
            return self._record()
        with self.runner.device.current():
            hidden = self.runner.forward(
                describe_step(work, self.scheduler.tables.layout, self._axes)
            )
            sampling = describe_sampling(work, self.admission.vocab_size)
            # A mask follows from the newest token, so it waits for that, while the device runs the forward pass.
            masked = [each.seq for each in work if each.seq.token_mask and each.samples]
            events = self._record() if masked else []
            masks, late = self._collect_masks(masked) if masked else ({}, ())
            launched = Launched(work, self.runner.sample(hidden, sampling, masks), late)
        events += self._record()
        self._launched = launched
        return events if self.overlap else events + self._record()

    def _collect_masks(self, seqs: list[Sequence]) -> tuple[dict[int, Mask], set[Sequence]]:
        """Returns the step's masks by row, and the sequences whose masks were late.

        A late sequence is sampled with the others, but its token is dropped, and it is paused until
        its mask is ready. One whose masks are known to be slow is paused before it can be late.
        """
        seqs = [seq for seq in seqs if not seq.finished]
        masks = {}
        late = set()
        for seq, mask in zip(seqs, self._masks.collect(seqs), strict=True):
            if mask is None:
                late.add(seq)
                seq.take_back_sample()
            else:
                masks[seq.sampled_row] = mask
            if mask is None or (is_slow(seq) and not seq.all_scheduled):
                self.scheduler.pause(seq)
        return masks, late

    def _resume_ready(self) -> None:
        for seq in [seq for seq in self.scheduler.paused if self._masks.is_ready(seq)]:
            self.scheduler.resume(seq)

    def _record(self) -> list[TokenEvent]:
        if self._launched is None:
            return []
        work, wait, late = self._launched
        results = wait()
        self._launched = None
        tokens = iter(results["tokens"].tolist() if "tokens" in results else ())
        scores, prompt_scores = read_scores("output", results), read_scores("prompt", results)
        events = []
        for seq, _, stop, samples, scored in work:
            if scored:
                top = seq.params.prompt_logprobs or 0
                seq.prompt_scores += (
                    _top(score, top) for score in itertools.islice(prompt_scores, len(scored))
                )
            token, score = (next(tokens), next(scores, None)) if samples else (None, None)
            # A sequence that stopped early has run one step too many, whose token is dropped.
            if not seq.finished and (samples or stop == seq.max_length) and seq not in late:
                events.append(self._event(seq, token, score))
        for seq in self.scheduler.paused:
            if len(seq.tokens) == seq.length:
                self._masks.start(seq)
        return events

    def _event(self, seq: Sequence, token: int | None, score: TokenLogprobs | None) -> TokenEvent:
        event, params = (
            TokenEvent(seq.request_id, seq.index, [] if token is None else [token]),
            seq.params,
        )
        if seq.index == 0 and len(seq.tokens) == seq.prompt_length:
            event.num_cached_tokens, event.scheduled_at = seq.cached_tokens, seq.scheduled_at
            event.prompt_logprobs = None if params.prompt_logprobs is None else seq.prompt_scores
        if token == NO_TOKEN:
            event.token_ids, event.finish_reason = [], "error"
            self.abort(seq.request_id, seq.index)
            return event
        if token is not None:
            seq.tokens.append(token)
        if score and params.logprobs is not None:
            event.logprobs = [_top(score, params.logprobs)]
        if token in seq.stop_token_ids:
            at_eos = token in self.admission.eos_token_ids and not params.ignore_eos
            event.finish_reason, event.stop_token_id = "stop", None if at_eos else token
        elif len(seq.tokens) == seq.max_length:
            event.finish_reason = "length"
        if event.finish_reason:
            self.abort(seq.request_id, seq.index)
        return event


def _top(score: TokenLogprobs, count: int) -> TokenLogprobs:
    """A step reports as many of the likeliest tokens as its greediest request wants."""
    return score._replace(
        top_token_ids=score.top_token_ids[:count], top_logprobs=score.top_logprobs[:count]
    )
