"""The order in which the scheduler admits and preempts sequences of different priorities."""

import random

import pytest

from tests.support.fake_runner import FakeEngine, ScriptedMaskThreads, alone
from turnout.engine.kv_cache.snapshots import SnapshotPolicy
from turnout.engine.waiting_queue import OVERTAKES_PER_PROMOTION


@pytest.mark.parametrize(
    ("policy", "order"), [("priority", [3, 1, 4, 0, 2]), ("fcfs", [0, 1, 2, 3, 4])]
)
def test_the_lowest_value_is_admitted_first_and_ties_keep_their_order(policy, order):
    engine = FakeEngine(20, max_num_seqs=1, scheduling_policy=policy)
    seqs = [engine.add([1, 2], max_tokens=2, priority=priority) for priority in (5, 0, 5, -1, 0)]
    engine.run()
    assert list(engine.events) == [seqs[index].request_id for index in order]


def test_a_waiting_sequence_does_not_displace_a_running_one():
    engine = FakeEngine(20, max_num_seqs=1)
    running = engine.add([1], max_tokens=6, priority=9)
    engine.run(max_steps=2)
    urgent = engine.add([2], priority=-9)
    engine.run()
    assert running.stats.last_token_ts <= urgent.stats.first_token_ts
    assert engine.core.stats().num_preemptions == 0


@pytest.mark.parametrize(("policy", "victim"), [("priority", 0), ("fcfs", 1)])
def test_the_least_urgent_sequence_is_preempted_even_if_it_is_the_oldest(policy, victim):
    engine = FakeEngine(16, block_size=1, max_length=16, checked=True, scheduling_policy=policy)
    seqs = [engine.add([2, 2], max_tokens=12, priority=1)]
    engine.run(max_steps=2)
    seqs.append(engine.add([3, 3], max_tokens=12))
    engine.run()
    assert seqs[victim].stats.num_preemptions == engine.core.stats().num_preemptions > 0
    assert [engine.output(seq) for seq in seqs] == [alone([2, 2], 12), alone([3, 3], 12)]


@pytest.mark.parametrize(("paused_priority", "is_victim"), [(-1, False), (0, True)])
def test_a_paused_sequence_gives_up_its_blocks_first_unless_it_is_more_urgent(
    monkeypatch, paused_priority, is_victim
):
    monkeypatch.setattr("turnout.engine.core.MaskThreads", lambda: ScriptedMaskThreads([30]))
    monkeypatch.setattr("turnout.engine.scheduler.LONG_PAUSE_SECONDS", 1e9)
    engine = FakeEngine(16, block_size=1, max_length=16, checked=True)
    paused = engine.add([2] * 6, 2, lambda: lambda output: None, priority=paused_priority)
    other = engine.add([3, 3], max_tokens=12)
    engine.run()
    assert (paused.stats.num_preemptions, other.stats.num_preemptions) == (is_victim, not is_victim)


def test_a_steady_stream_of_ever_more_urgent_requests_starves_nobody():
    """The patient ones need most of the cache, so they would also be preempted again and again."""
    engine = FakeEngine(16, block_size=1, max_num_batched_tokens=4, max_length=16)
    patient = [engine.add([token] * 8, max_tokens=6, priority=token) for token in (3, 2)]
    num_urgent = 0
    while not all(seq.is_finished for seq in patient):
        while len(engine.scheduler.waiting) < 8:
            num_urgent += 1
            engine.add([10 + num_urgent], max_tokens=5, priority=-num_urgent)
        assert num_urgent < 5 * OVERTAKES_PER_PROMOTION
        engine.run(max_steps=1)
    assert num_urgent > OVERTAKES_PER_PROMOTION
    assert patient[0].stats.last_token_ts < patient[1].stats.first_token_ts
    assert [seq.stats.num_preemptions for seq in patient] == [0, 0]


def test_an_urgent_prefill_does_not_stall_the_other_streams():
    engine = FakeEngine(100, max_num_batched_tokens=8, overlap=False)
    streams = [engine.add([token], max_tokens=50, priority=1) for token in (2, 3)]
    engine.run(max_steps=1)
    urgent = engine.add([1] * 60)
    engine.run(max_steps=10)
    assert len(engine.output(urgent)) == 1
    assert [len(engine.output(seq)) for seq in streams] == [11, 11]


@pytest.mark.parametrize("num_state_slots", [0, 6], ids=["attention", "hybrid"])
def test_any_arrivals_get_their_own_replies_and_return_their_blocks(num_state_slots, monkeypatch):
    """Some sequences have masks that are late, and the oldest is promoted often."""
    monkeypatch.setattr("turnout.engine.waiting_queue.OVERTAKES_PER_PROMOTION", 3)
    monkeypatch.setattr("turnout.engine.core.MaskThreads", lambda: ScriptedMaskThreads(delays))
    num_preemptions = 0
    for seed in range(40):
        rng = random.Random(seed)
        delays = rng.choices([0, 0, 1, 5], k=40)
        monkeypatch.setattr("turnout.engine.scheduler.LONG_PAUSE_SECONDS", rng.choice([0, 1e9]))
        engine = FakeEngine(
            20,
            block_size=2,
            max_num_batched_tokens=rng.choice([3, 8, 32]),
            max_num_seqs=4,
            max_length=32,
            checked=True,
            num_state_slots=num_state_slots,
            policy=SnapshotPolicy(tail_tokens=1, min_saved_tokens=1, interval_tokens=4),
        )
        seqs = []
        for _ in range(8):
            prompt = [1] * rng.randint(1, 12) + rng.choices([0, 1], k=rng.randint(0, 6))
            grammar = rng.choice([None, lambda: lambda output: None])
            priority = rng.randint(-2, 2)
            seqs.append(engine.add(prompt, 10, grammar, priority, n=rng.randint(1, 2)))
            engine.run(max_steps=rng.randint(0, 4))
        engine.run(max_steps=3000)
        assert [engine.output(seq) for seq in seqs] == [
            alone(seq.prompt.token_ids, 10) for seq in seqs
        ]
        assert engine.kv_cache.pool.num_free_blocks == 20
        num_preemptions += engine.core.stats().num_preemptions
    assert num_preemptions
