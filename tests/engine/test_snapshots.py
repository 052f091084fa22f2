"""A hybrid model's slots of state and its snapshots, with a runner that checks every slot."""

import itertools
import random
from collections import Counter
from unittest.mock import patch

import pytest

from tests.support.fake_runner import FakeEngine, ScriptedMaskThreads, alone
from turnout.engine.kv_cache.snapshots import SnapshotPolicy
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.prompts.prompt import Prompt

END_OF_MESSAGE = 2
THINK = 3
POLICY = SnapshotPolicy(end_of_message_ids=[END_OF_MESSAGE], reasoning_start_id=THINK)


def random_engine(rng):
    """Returns an engine that has little of everything, for sequences of up to 40 tokens."""
    options = dict(
        windows=rng.choice([(None,), (None,), (None, 3)]),
        block_size=rng.choice([1, 2, 4]),
        max_num_batched_tokens=rng.choice([1, 3, 7, 24, 64]),
    )
    spec = KVCacheSpec.for_layers(*options.values())
    policy = SnapshotPolicy(
        end_of_message_ids=[END_OF_MESSAGE],
        reasoning_start_id=THINK,
        tail_tokens=rng.randint(1, 3),
        min_saved_tokens=rng.randint(1, 4),
        interval_tokens=rng.randint(2, 12),
    )
    max_num_seqs = rng.randint(1, 5)
    delays = [rng.choice([0, 0, 1, 4]) for _ in range(40)]
    with patch("turnout.engine.core.MaskThreads", lambda: ScriptedMaskThreads(delays)):
        return FakeEngine(
            num_blocks=spec.peak_blocks(40) + rng.choice([0, 3, 40]),
            max_num_seqs=max_num_seqs,
            num_state_slots=max_num_seqs + rng.choice([0, 1, 2, 9]),
            max_length=40,
            prefix_caching=rng.random() < 0.9,
            overlap=rng.random() < 0.7,
            checked=True,
            policy=policy,
            **options,
        )


def add_random_request(engine, rng, prompts):
    """Adds a request that may branch off an earlier one, and returns its sequences."""
    earlier = rng.choice(prompts)
    prompt = earlier[: rng.randint(len(earlier) // 2, len(earlier))]
    prompt = (prompt + rng.choices(range(4), k=rng.randint(0 if prompt else 1, 14)))[:28]
    prompts.append(prompt)
    n = rng.choice([1, 1, 3])
    engine.add(
        prompt,
        max_tokens=rng.randint(0, 12),
        make_mask_fn=(lambda: lambda output: None) if rng.random() < 0.4 else None,
        prompt_logprobs=0 if rng.random() < 0.15 else None,
        n=n,
    )
    return list(engine.scheduler.waiting)[-n:]


def run_random_requests(seed):
    """Checks one random mix of requests and aborts, and returns how often each path was taken."""
    rng = random.Random(seed)
    engine = random_engine(rng)
    prompts = [[]]
    seqs = []
    aborted = set()
    with patch("turnout.engine.scheduler.LONG_PAUSE_SECONDS", rng.choice([0, 1e9])):
        for _ in range(8):
            seqs += add_random_request(engine, rng, prompts)
            engine.run(max_steps=rng.choice([0, 1, 2, 8]))
            victim = rng.choice(seqs[-4:])
            if rng.random() < 0.3 and not victim.is_finished:
                engine.core.abort(victim.request_id, victim.index)
                aborted.add(victim)
        engine.run(max_steps=5000)

    assert not engine.core.has_work
    manager = engine.kv_cache
    for pool in (manager.pool, manager.state_pool):
        assert pool.num_free_blocks == pool.num_usable_blocks
    assert not manager._planned
    for seq in seqs:
        output = engine.output(seq)
        count = len(output) if seq in aborted else seq.params.max_tokens
        assert output == alone(seq.prompt.token_ids, count)
        if seq.index == 0 and seq.params.prompt_logprobs == 0 and seq not in aborted:
            scores = [entry.logprob for entry in seq.prompt_logprobs]
            assert scores == [-index for index in range(1, seq.num_prompt_tokens)]

    updates = [inputs.recurrent for inputs, *_ in engine.runner.steps if inputs.recurrent]
    return Counter(
        hits=sum(bool(seq.num_cached_tokens) for seq in seqs),
        aborts=len(aborted),
        preemptions=engine.scheduler.num_preemptions,
        late_masks=sum(len(update.restored_rows) for update in updates),
        overwritten_in_one_step=sum(reuses_a_slot(update) for update in updates),
    )


def reuses_a_slot(update):
    """Returns whether a copy of this step writes to a slot that an earlier one reads or writes."""
    copies = update.slot_copies.tolist()
    return any(later[1] in earlier for earlier, later in itertools.combinations(copies, 2))


def test_every_reply_of_a_random_mix_equals_its_run_alone():
    counts = sum(map(run_random_requests, range(150)), Counter())
    assert len(counts) == 5 and min(counts.values()) >= 10, counts


def hybrid(num_blocks=4000, **options):
    defaults = dict(block_size=16, max_num_batched_tokens=8192, num_state_slots=16, policy=POLICY)
    return FakeEngine(num_blocks, **(defaults | options))


def text(length, seed):
    return random.Random(seed).choices(range(10, 1000), k=length)


def run(engine, *prompts, **params):
    """Runs requests together. Returns their hits, and each step's chunk lengths."""
    seqs = [engine.add(prompt, **params) for prompt in prompts]
    steps = []
    with patch.object(engine.core, "execute_model", wraps=engine.core.execute_model) as execute:
        engine.run()
    for (chunks,), _ in execute.call_args_list:
        steps.append([chunk.stop - chunk.start for chunk in chunks])
    return [seq.num_cached_tokens for seq in seqs], steps


def hit(engine, prompt):
    (num_cached_tokens,), _ = run(engine, prompt)
    return num_cached_tokens


def test_a_short_prompt_takes_one_step_and_a_long_one_two():
    assert run(hybrid(), text(135, 0)) == ([0], [[135]])
    assert run(hybrid(), text(1000, 0)) == ([0], [[992], [8]])
    assert run(hybrid(prefix_caching=False), text(1000, 0)) == ([0], [[1000]])


def test_cached_blocks_are_no_hit_without_a_snapshot():
    engine = hybrid()
    shared = text(480, 0)
    hits = [hit(engine, shared + text(300, seed)) for seed in (1, 2, 3)]
    assert hits == [0, 0, 480]  # the second has saved a snapshot where it diverged from the first


def test_a_snapshot_is_no_hit_without_its_blocks():
    engine = hybrid(num_blocks=40)
    prompt = text(330, 0)
    assert [hit(engine, prompt), hit(engine, prompt)] == [0, 320]
    hit(engine, text(400, 1))  # evicts the prompt's last blocks
    assert [hit(engine, prompt), hit(engine, prompt)] == [0, 320]


def test_a_shared_prefix_hits_although_it_fills_most_of_the_cache():
    engine = hybrid(num_blocks=300, max_num_batched_tokens=1024)
    document = text(3000, 0)
    hits = [hit(engine, document + text(100, seed)) for seed in (1, 2, 3)]
    assert hits == [0, 0, 2992]


@pytest.mark.parametrize("overlapping", [False, True])
def test_blocks_that_a_turn_computed_again_outlast_its_reply(overlapping):
    engine = hybrid(num_blocks=400, num_state_slots=200)
    first = text(1010, 0)  # has a full block beyond its snapshot
    engine.add(first, max_tokens=5)
    engine.run(max_steps=2 if overlapping else 100)

    second = first[:-2] + text(1000, 1)
    engine.add(second, max_tokens=100)
    for seed in range(20):  # meanwhile, other requests evict every unused block
        engine.add(text(500, 2 + seed))
        engine.run(max_steps=3)
    engine.run()
    assert hit(engine, second) == 2000


@pytest.mark.parametrize("length", range(318, 330))
@pytest.mark.parametrize("dropped", [2, 4, 8])
def test_the_next_turn_hits_wherever_the_prompt_ends(length, dropped):
    engine = hybrid()
    prompt = text(length, 0)
    hit(engine, prompt)
    assert length - 24 < hit(engine, prompt[:-dropped] + text(50, 1)) <= length - dropped


def test_the_second_chat_with_a_system_prompt_hits():
    engine = hybrid()
    system = [*text(500, 0), END_OF_MESSAGE]
    assert [hit(engine, system + text(300, seed)) for seed in (1, 2)] == [0, 496]


def test_a_burst_of_requests_does_not_evict_the_snapshot_that_they_share():
    engine = hybrid(num_state_slots=10)
    system = [*text(500, 0), END_OF_MESSAGE]
    hits, _ = run(engine, *(system + text(300, seed) for seed in range(1, 25)))
    assert hits == [0] + [496] * 23


def test_chats_that_take_turns_need_one_snapshot_each():
    engine = hybrid(max_num_seqs=1, num_state_slots=9)
    system = [*text(200, 0), END_OF_MESSAGE]
    chats = [system + text(300, seed) for seed in range(1, 7)]
    for turn in range(4):
        for number, chat in enumerate(chats):
            num_cached_tokens = hit(engine, chat)
            assert turn == 0 or num_cached_tokens > len(chat) - 300 - 24
            chat += text(300, f"{number}/{turn}")


def test_a_chat_lets_the_snapshot_of_its_first_message_be_evicted():
    engine = hybrid(max_num_seqs=1, num_state_slots=4)
    first_message = [*text(300, 0), END_OF_MESSAGE]
    hits = [hit(engine, first_message + text(320 * turn, 1)) for turn in range(1, 6)]
    assert hits == [0, 608, 928, 1248, 1568]
    assert hit(engine, first_message) == 0


def test_an_edited_message_hits_the_turn_before_in_a_full_pool():
    engine = hybrid(max_num_seqs=1, num_state_slots=6)
    run(engine, *(text(300, seed) for seed in range(1, 9)))
    history = text(1000, 0)
    hit(engine, history)
    assert [hit(engine, history + text(300, seed)) for seed in range(10, 20)] == [992] * 10


def test_the_turn_after_a_long_tool_loop_hits_where_the_reasoning_began():
    engine = hybrid(max_num_seqs=1, num_state_slots=5)
    history = [*text(200, 0), END_OF_MESSAGE, *text(800, 1)]
    prompt = history
    for seed in range(20):
        before = len(prompt)
        prompt = [*prompt, THINK, *text(200, seed)]
        assert seed == 0 or hit(engine, prompt) > before - 24
        hit(engine, prompt)
    assert hit(engine, history + text(2000, 2)) == 992


def test_a_prompt_of_many_steps_gets_snapshots_at_no_extra_step():
    engine = hybrid(max_num_batched_tokens=2999)
    document = text(13000, 0)
    _, steps = run(engine, document + text(500, 1))
    assert steps == [[2999], [2985], [2999], [2985], [1520], [12]]
    assert hit(engine, document + text(500, 2)) == 11968


@pytest.mark.parametrize(("length", "tail"), [(1000, 8), (60, 12)])
def test_completions_compute_their_prompt_once_and_let_other_requests_pass(length, tail):
    _, steps = run(hybrid(), text(length, 0), text(length, 1), n=4)
    assert steps == [[length - tail] * 2, [tail] * 8]


def test_completions_go_on_when_the_one_that_they_wait_for_is_aborted():
    engine = hybrid(max_num_batched_tokens=300, checked=True, max_length=400, block_size=64)
    prompt = text(330, 0)
    last = engine.add(prompt, max_tokens=3, n=2)
    engine.run(max_steps=1)
    engine.core.abort(last.request_id, 0)
    engine.run()
    assert engine.output(last) == alone(prompt, 3)


def test_a_prefill_that_stops_for_a_snapshot_keeps_its_claim_on_blocks():
    engine = hybrid(num_blocks=100)
    run(engine, *([*text(200, seed), END_OF_MESSAGE, *text(800, seed)] for seed in range(4)))
    assert engine.scheduler.num_preemptions == 0


def test_a_salt_and_media_are_part_of_a_snapshot_s_key():
    def with_image(digest):
        image = Placeholder(MediaItem("vision", None, 6, digest), 3, 9)
        return Prompt(text(330, 0), placeholders=(image,))

    engine = hybrid()
    prompts = [Prompt(text(330, 0)), Prompt(text(330, 0)).salted(b"tenant")]
    prompts += [with_image(b"cat"), with_image(b"dog")]
    assert [hit(engine, prompt) for prompt in prompts * 2] == [0] * 4 + [320] * 4


def test_an_interrupted_step_leaves_no_snapshot_and_no_copy():
    engine = hybrid()
    prompt = text(330, 0)
    engine.add(prompt)
    engine.run(max_steps=1)
    engine.scheduler.schedule()  # saves the snapshot, whose copy never reaches the device
    engine.core.reset()
    assert engine.kv_cache.take_state_copies() == []
    assert hit(engine, prompt) == 0


def test_a_plain_decode_step_uploads_nothing_for_the_state():
    engine = hybrid()
    engine.add(text(330, 0), max_tokens=9)
    engine.run(max_steps=3)
    assert engine.runner.inputs.recurrent is None
