"""The engine's loop: schedule a step, launch it, and turn the results into events.

`LLM` and the server both drive this one class.
"""

import itertools
import random
import time
from collections.abc import Collection
from typing import NamedTuple

from turnout.config.sampling import SamplingParams
from turnout.engine.inputs import prepare_inputs
from turnout.engine.mask_threads import MaskThreads, has_slow_masks
from turnout.engine.model_runner import PendingOutput, Runner
from turnout.engine.request_validator import RequestValidator
from turnout.engine.sampling_metadata import prepare_sampling
from turnout.engine.scheduler import ScheduledChunk, Scheduler
from turnout.engine.sequence import Sequence
from turnout.engine.token_masks import ForcedFnFactory, MaskFnBuilder
from turnout.errors import InputError
from turnout.ops.sampling.op import NO_TOKEN
from turnout.outputs.events import SchedulerStats, TokenEvent, TokenLogprobs
from turnout.outputs.request_output import RequestStateStats
from turnout.prompts.prompt import Prompt
from turnout.structured_output.bitmask import Bitmask
from turnout.structured_output.masks import MaskFnFactory


class InFlightStep(NamedTuple):
    """A step that has been launched, and whose results the host has not read."""

    chunks: list[ScheduledChunk]
    wait: PendingOutput
    late_seqs: set[Sequence]  # whose masks were not ready, so their tokens are discarded


class EngineCore:
    """Takes requests as tokens, and gives events with tokens. It knows nothing of text."""

    def __init__(
        self, validator: RequestValidator, scheduler: Scheduler, runner: Runner, overlap: bool
    ) -> None:
        self.validator = validator
        self.scheduler = scheduler
        self.runner = runner
        self.overlap = overlap
        self._mask_builder = MaskFnBuilder(validator.banned, validator.vocab_size)
        self._mask_threads = MaskThreads()
        self._seeds = random.Random(str(validator.seed))  # for requests that bring no seed
        self._unfinished: dict[tuple[str, int], Sequence] = {}
        self._in_flight: InFlightStep | None = None

    def step(self) -> list[TokenEvent]:
        """Runs one step, and returns the events that are ready.

        With overlap (the setting `async_scheduling`), those are the events of the step before. This
        step is launched before the host waits for that one, so the device does not wait for the
        host, unless token masks take longer than the forward pass.
        """
        self._resume_paused()
        chunks = self.scheduler.schedule()
        if not chunks:
            if self.scheduler.paused and not self._in_flight:
                self._mask_threads.wait_briefly()
            return self._finish_in_flight_step()

        self.execute_model(chunks)
        sampling = prepare_sampling(chunks, self.validator.vocab_size)

        # A token mask depends on the token before, so it needs the last step's results. The host
        # waits for those and computes the masks while the device runs the forward pass.
        events = []
        late_seqs: set[Sequence] = set()
        if any(chunk.do_sample and chunk.seq.mask_fn for chunk in chunks):
            events += self._finish_in_flight_step()
            masks, late_seqs = self._collect_masks(chunks)
            sampling = sampling.with_masks(masks)

        launched = InFlightStep(chunks, self.runner.sample_tokens(sampling), late_seqs)
        events += self._finish_in_flight_step()  # the step before, unless the masks needed it
        self._in_flight = launched
        if not self.overlap:
            events += self._finish_in_flight_step()  # this step
        return events

    def execute_model(self, chunks: list[ScheduledChunk]) -> None:
        """Launches the forward pass of the step that has just been scheduled."""
        state_copies = self.scheduler.kv_cache.take_state_copies()
        self.runner.execute_model(prepare_inputs(chunks, self.runner.num_mrope_axes, state_copies))

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        make_mask_fn: MaskFnFactory | None = None,
        *,
        bad_words: Collection[tuple[int, ...]] = (),
        make_forced_fn: ForcedFnFactory | None = None,
        priority: int = 0,
    ) -> RequestStateStats:
        """Queues a sequence for each of a request's completions, or raises InputError.

        `make_mask_fn` comes from the request's compiled grammar, if it has one. Returns the
        request's stats, which later steps update in place.
        """
        validator = self.validator
        validator.check(prompt, params)
        if params.structured_outputs and not make_mask_fn:
            raise InputError("structured_outputs needs the masks of a compiled grammar")
        if params.bad_words and not bad_words:
            raise InputError("bad_words needs the tokens of its words")

        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        prompt_len = len(prompt.token_ids)
        max_total_tokens = validator.context_length.max_sequence_length(
            prompt_len, params.max_tokens
        )
        stop_token_ids = validator.stop_token_ids(params)
        mask_fns = self._mask_builder.build(
            prompt.token_ids, params, stop_token_ids, make_mask_fn, bad_words, make_forced_fn
        )
        stats = RequestStateStats(arrival_time=time.time(), queued_ts=time.monotonic())

        for index, mask_fn in enumerate(mask_fns):
            seq = Sequence(
                request_id=request_id,
                index=index,
                prompt=prompt,
                params=params,
                max_total_tokens=max_total_tokens,
                stop_token_ids=stop_token_ids,
                seed=f"{seed}/{index}",
                priority=priority,
                stats=stats,
                mask_fn=mask_fn,
                has_grammar=make_mask_fn is not None,
            )
            self._unfinished[request_id, index] = seq
            self.scheduler.add(seq)
        return stats

    def abort(self, request_id: str, index: int) -> None:
        """Ends one completion, unless it has ended. Its blocks are free from the next step on."""
        seq = self._unfinished.get((request_id, index))
        if seq:
            self._finish(seq)

    def reset(self) -> None:
        """Drops every request, and empties the caches.

        After an interrupted step, nothing in the KV cache or the recurrent state can be trusted.
        """
        self.scheduler.reset()
        self._unfinished.clear()
        self._in_flight = None
        self._mask_threads.clear()
        self.runner.reset()

    @property
    def has_work(self) -> bool:
        return self._in_flight is not None or self.scheduler.has_sequences

    def stats(self) -> SchedulerStats:
        """Returns the scheduler's load."""
        scheduler = self.scheduler
        return SchedulerStats(
            num_running=len(scheduler.running) + len(scheduler.paused),
            num_waiting=len(scheduler.waiting),
            kv_cache_usage=scheduler.kv_cache.usage,
            num_preemptions=scheduler.num_preemptions,
        )

    def _finish_in_flight_step(self) -> list[TokenEvent]:
        """Waits for the step in flight, if there is one, and records its results."""
        if self._in_flight is None:
            return []
        chunks, wait, late_seqs = self._in_flight
        output = wait()
        self._in_flight = None

        token_ids = iter(output.token_ids)
        logprobs = iter(output.logprobs)
        prompt_logprobs = iter(output.prompt_logprobs)
        events = []
        for chunk in chunks:
            seq = chunk.seq
            if chunk.prompt_logprob_positions:
                for entry in itertools.islice(prompt_logprobs, len(chunk.prompt_logprob_positions)):
                    seq.prompt_logprobs.append(_keep_top(entry, seq.params.prompt_logprobs or 0))
            if chunk.do_sample:
                token_id = next(token_ids)
                token_logprobs = next(logprobs, None)
                # With overlap, a sequence that stops early has run one step too many.
                if not seq.is_finished and seq not in late_seqs:
                    events.append(self._record_token(seq, token_id, token_logprobs))
            elif chunk.stop == seq.max_total_tokens and not seq.is_finished:  # max_tokens is 0
                events.append(_new_event(seq, finish_reason="length"))
                self._finish(seq)

        self._start_paused_masks()
        return events

    def _record_token(
        self, seq: Sequence, token_id: int, logprobs: TokenLogprobs | None
    ) -> TokenEvent:
        """Appends a sampled token to its sequence, checks for a stop, and returns the event."""
        params = seq.params
        event = _new_event(seq)
        if token_id == NO_TOKEN:
            event.finish_reason = "error"
            seq.stats.is_corrupted = not (seq.has_grammar or params.bad_words)
            self._finish(seq)
            return event

        seq.token_ids.append(token_id)
        event.token_ids.append(token_id)
        if logprobs and params.logprobs is not None:
            event.logprobs = [_keep_top(logprobs, params.logprobs)]

        if token_id in seq.stop_token_ids:
            is_eos = token_id in self.validator.eos_token_ids and not params.ignore_eos
            event.finish_reason = "stop"
            event.stop_token_id = None if is_eos else token_id
        elif len(seq.token_ids) == seq.max_total_tokens:
            event.finish_reason = "length"
        if event.finish_reason:
            self._finish(seq)
        return event

    def _finish(self, seq: Sequence) -> None:
        seq.stats.num_generation_tokens += len(seq.token_ids) - seq.num_prompt_tokens
        seq.stats.last_token_ts = time.monotonic()
        self._unfinished.pop((seq.request_id, seq.index), None)
        self.scheduler.finish(seq)
        self._mask_threads.cancel(seq)

    def _collect_masks(
        self, chunks: list[ScheduledChunk]
    ) -> tuple[dict[int, Bitmask], set[Sequence]]:
        """Returns a step's token masks by row, and the sequences whose masks were late.

        A late sequence is sampled with the others, but its token is discarded, and it is paused
        until its mask is ready. One whose masks are known to be slow is paused before it is late.
        """
        sampled_seqs = [chunk.seq for chunk in chunks if chunk.do_sample]
        rows = {
            seq: row for row, seq in enumerate(sampled_seqs) if seq.mask_fn and not seq.is_finished
        }
        masks = {}
        late_seqs = set()
        for seq, mask in self._mask_threads.collect(list(rows)).items():
            if mask is None:
                late_seqs.add(seq)
                seq.discard_sampled_token()
                self.scheduler.pause(seq)
                continue
            if mask is not self._mask_builder.all_tokens:
                masks[rows[seq]] = mask
            if has_slow_masks(seq) and not seq.is_fully_scheduled:
                self.scheduler.pause(seq)
        return masks, late_seqs

    def _start_paused_masks(self) -> None:
        """Starts on the next mask of each paused sequence whose tokens have all arrived."""
        for seq in self.scheduler.paused:
            if len(seq.token_ids) == seq.num_tokens:
                self._mask_threads.start(seq)

    def _resume_paused(self) -> None:
        """Resumes the paused sequences whose masks are ready."""
        for seq in list(self.scheduler.paused):
            if self._mask_threads.is_ready(seq):
                self.scheduler.resume(seq)


def _new_event(seq: Sequence, finish_reason: str | None = None) -> TokenEvent:
    """Returns an event with no tokens yet. A request's first one reports on its prompt."""
    event = TokenEvent(seq.request_id, seq.index, token_ids=[], finish_reason=finish_reason)
    if seq.index == 0 and len(seq.token_ids) == seq.num_prompt_tokens:
        stats = seq.stats
        stats.first_token_ts = time.monotonic()
        stats.first_token_latency = time.time() - stats.arrival_time
        event.num_cached_tokens = seq.num_cached_tokens
        event.scheduled_at = stats.scheduled_ts
        if seq.params.prompt_logprobs is not None:
            event.prompt_logprobs = seq.prompt_logprobs
    return event


def _keep_top(logprobs: TokenLogprobs, num_top: int) -> TokenLogprobs:
    """Cuts the likeliest tokens to a request's count. A step gives the most that any asks for."""
    return logprobs._replace(
        top_token_ids=logprobs.top_token_ids[:num_top],
        top_logprobs=logprobs.top_logprobs[:num_top],
    )
