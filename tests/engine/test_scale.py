"""Ten times the load costs the host ten times the operations. They are counted, never timed."""

import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout import SamplingParams
from turnout.engine.admission import Admission
from turnout.engine.inputs import describe_step
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.sampling_metadata import describe_sampling
from turnout.engine.scheduler import Scheduler
from turnout.engine.sequence import Sequence
from turnout.prompts.prompt import Prompt

ADMISSION = Admission(
    1 << 17, frozenset(), max_length=1 << 16, cache_length=1 << 16, max_logprobs=0, seed=0
)


def scheduler_for(blocks, windows=(None,), block_size=4):
    return Scheduler(
        KVCacheManager(KVCacheSpec.for_layers(windows, block_size, 64), blocks + 1, True),
        max_seqs=8,
    )


def add(scheduler, tokens, reply=1, **params):
    [seq] = ADMISSION.sequences(
        "0", Prompt(list(tokens)), SamplingParams(max_tokens=reply, **params), None
    )
    scheduler.waiting.append(seq)
    return seq


def run(scheduler, steps=sys.maxsize):
    for _ in range(steps):
        if not (work := scheduler.schedule()):
            return
        describe_step(work, scheduler.tables.layout, 1)
        describe_sampling(work, ADMISSION.vocab_size)
        for each in work:
            each.seq.tokens += [0] * each.samples


def calls(function, *arguments):
    """Of functions in Python and in C."""
    events, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*arguments)
    finally:
        sys.setprofile(before)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("windows", [(None,), (None, 8)])
@pytest.mark.parametrize(
    ("count", "length"), [(lambda n: 16 * n, lambda n: 12), (lambda n: 1, lambda n: 400 * n)]
)
def test_a_queue_or_a_prompt_costs_in_proportion(windows, count, length):
    def cost(factor):
        scheduler = scheduler_for(1200, windows)
        for number in range(count(factor)):
            add(scheduler, [number] * length(factor), reply=4)
        return calls(run, scheduler)

    assert cost(10) <= 10.5 * cost(1)


def test_a_request_leaves_the_queue_without_a_search(monkeypatch):
    scheduler, compared = scheduler_for(8), []
    seqs = [add(scheduler, [1]) for _ in range(100)]
    monkeypatch.setattr(Sequence, "__eq__", lambda one, other: compared.append(one) or one is other)
    for seq in reversed(seqs[1:]):
        scheduler.withdraw(seq)
    assert not compared
    assert list(scheduler.waiting) == seqs[:1]


@pytest.mark.parametrize("cached", [False, True])
def test_a_long_prompt_that_waits_for_room_adds_nothing_to_a_step(cached):
    def cost(length):
        scheduler = scheduler_for(length // 4 + 30)
        if cached:
            add(scheduler, [1] * length)
            run(scheduler)
        add(scheduler, [2] * 40, reply=40)
        blocked = add(scheduler, [1] * (length + 100))
        run(scheduler, 2)
        count = calls(run, scheduler, 30)
        assert blocked in scheduler.waiting
        run(scheduler)
        assert blocked.cached_tokens == (length if cached else 0)
        return count

    assert cost(4000) == cost(400)


def test_a_prompt_that_waits_starts_once_another_has_published_enough_of_it():
    scheduler = scheduler_for(16)
    tables, first, second = scheduler.tables, add(scheduler, [1] * 41), add(scheduler, [1] * 41)
    assert tables.admit(first, spare=0) and tables.extend(first, 41)
    assert not tables.admit(second, spare=1)
    first.computed = 41
    tables.publish(first)  # which frees nothing
    assert tables.admit(second, spare=1)
    assert second.computed == 40


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    windows=st.sampled_from([(None,), (None, 3), (2, 5), (1,)]),
    lost=st.sets(st.integers(0, 23), max_size=6),
)
def test_the_longest_prefix_whose_visible_blocks_are_all_cached_is_found(windows, lost):
    scheduler = scheduler_for(100, windows, block_size=1)
    tables, seq = scheduler.tables, add(scheduler, range(13))
    for group in range(len(windows)):
        for index, key in enumerate(tables._hashes(seq, 12)):
            if 12 * group + index not in lost:
                tables.pool.publish(tables.pool.take(), (group, key))

    def usable(count):
        firsts = (tables.layout.first_block(window, count) for window in tables.layout.windows)
        return all(
            lost.isdisjoint(range(12 * g + first, 12 * g + count)) for g, first in enumerate(firsts)
        )

    assert tables.admit(seq, spare=0)
    assert seq.computed == max(filter(usable, range(13)))


def test_a_waiting_request_holds_nothing_as_long_as_the_vocabulary():
    tracemalloc.start()
    try:
        seq = add(scheduler_for(8), [1], allowed_token_ids=[5])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < ADMISSION.vocab_size // 4
    assert seq.token_mask([]).nonzero()[0].tolist() == [5]
