"""Ten times the load costs the host ten times the operations. They are counted, never timed."""

import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_runner import VOCAB_SIZE, FakeEngine
from turnout.engine.sequence import Sequence
from turnout.engine.tensor_parallel import serialize_inputs
from turnout.structured_output import bitmask


def count_calls(function, *arguments):
    """Returns how many functions, in Python and in C, a call calls."""
    events = []
    before = sys.getprofile()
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
        engine = FakeEngine(1200, windows)
        for number in range(count(factor)):
            engine.add([number] * length(factor), max_tokens=4)
        return count_calls(engine.run)

    assert cost(10) <= 10.5 * cost(1)


@pytest.mark.parametrize("windows", [(None,), (None, 128)])
def test_a_decode_step_s_inputs_do_not_grow_with_a_sequence_s_length(windows):
    """One long request runs among 255 short ones, for long enough that each needs new blocks."""

    def bytes_per_step(length):
        engine = FakeEngine(20_000, windows, 16, max_num_batched_tokens=1 << 17, max_num_seqs=256)
        engine.add([1] * length, max_tokens=40)
        for number in range(255):
            engine.add([2 + number] * 20, max_tokens=40)
        engine.run(max_steps=1)
        sizes = []
        for _ in range(32):
            engine.run(max_steps=1)
            assert engine.runner.inputs.num_tokens == 256
            arrays = serialize_inputs(engine.runner.inputs, cached_items=())
            sizes.append(sum(array.nbytes for array in arrays.values()))
        return sizes

    sizes = bytes_per_step(100_000)
    assert sizes == bytes_per_step(160)
    assert max(sizes) < 16 << 10


def test_a_request_leaves_the_queue_without_a_search(monkeypatch):
    engine = FakeEngine(8)
    seqs = [engine.add([1]) for _ in range(100)]
    compared = []
    monkeypatch.setattr(Sequence, "__eq__", lambda one, other: compared.append(one) or one is other)
    for seq in reversed(seqs[1:]):
        engine.core.abort(seq.request_id, 0)
    assert not compared
    assert list(engine.scheduler.waiting) == seqs[:1]


@pytest.mark.parametrize("cached", [False, True])
def test_a_long_prompt_that_waits_for_room_adds_nothing_to_a_step(cached):
    def cost(length):
        engine = FakeEngine(length // 4 + 30)
        if cached:
            engine.add([1] * length)
            engine.run()
        engine.add([2] * 40, max_tokens=40)
        blocked = engine.add([1] * (length + 100))
        engine.run(max_steps=2)
        count = count_calls(engine.run, 30)
        assert blocked in engine.scheduler.waiting
        engine.run()
        assert blocked.num_cached_tokens == (length if cached else 0)
        return count

    assert cost(4000) == cost(400)


def test_a_prompt_that_waits_starts_once_another_has_cached_enough_of_it():
    engine = FakeEngine(16)
    kv_cache = engine.kv_cache
    first = engine.add([1] * 41)
    second = engine.add([1] * 41)
    assert kv_cache.admit(first, num_spare_blocks=0)
    assert kv_cache.allocate_slots(first, 41)
    assert not kv_cache.admit(second, num_spare_blocks=1)
    first.num_computed_tokens = 41
    kv_cache.cache_full_blocks(first)  # which frees nothing
    assert kv_cache.admit(second, num_spare_blocks=1)
    assert second.num_computed_tokens == 40


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    windows=st.sampled_from([(None,), (None, 3), (2, 5), (1,)]),
    evicted=st.sets(st.integers(0, 23), max_size=6),
)
def test_the_longest_prefix_whose_visible_blocks_are_all_cached_is_found(windows, evicted):
    engine = FakeEngine(100, windows, block_size=1)
    kv_cache = engine.kv_cache
    seq = engine.add(range(13))
    for group in range(len(windows)):
        for index in range(12):
            if 12 * group + index not in evicted:
                key = group, kv_cache.block_hash(seq, index)
                kv_cache.pool.cache_block(kv_cache.pool.allocate(), key)

    def is_usable(count):
        for group, window in enumerate(kv_cache.spec.windows):
            first = kv_cache.spec.first_visible_block(window, count)
            if evicted.intersection(range(12 * group + first, 12 * group + count)):
                return False
        return True

    assert kv_cache.admit(seq, num_spare_blocks=0)
    assert seq.num_computed_tokens == max(filter(is_usable, range(13)))


def test_a_waiting_request_holds_no_mask():
    engine = FakeEngine(8)
    tracemalloc.start()
    try:
        seq = engine.add([1], allowed_token_ids=[5])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    mask = seq.mask_fn([])
    assert held < mask.nbytes == VOCAB_SIZE // 8
    assert bitmask.unpack(mask, VOCAB_SIZE).nonzero()[0].tolist() == [5]
