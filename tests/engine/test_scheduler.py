"""The scheduler and the block tables, against a model of the cache that remembers what each slot holds."""

from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from turnout import SamplingParams
from turnout.engine.admission import Admission
from turnout.engine.inputs import describe_step
from turnout.engine.kv_cache.block_pool import NULL_BLOCK, BlockPool
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.scheduler import Scheduler
from turnout.multimodal import segments
from turnout.multimodal.items import MediaItem
from turnout.prompts.prompt import Prompt

ADMISSION = Admission(
    vocab_size=9,
    eos_token_ids=frozenset(),
    max_length=500,
    cache_length=500,
    max_logprobs=0,
    seed=0,
)


def sequence(prompt, max_tokens, **params):
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
    return ADMISSION.sequences("0", prompt, SamplingParams(max_tokens=max_tokens, **params), None)[
        0
    ]


def scheduler_for(seqs, layout, blocks, max_seqs=8, caching=True):
    scheduler = Scheduler(KVCacheManager(layout, blocks + 1, caching), max_seqs)
    for seq in seqs:
        scheduler.waiting.append(seq)
    return scheduler


def next_token(tokens):
    return (sum(tokens) + len(tokens)) % 2


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    requests=st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=20),
            st.integers(0, 12),
            st.booleans(),
            st.integers(1, 40),
        ),
        min_size=1,
        max_size=8,
    ),
    windows=st.sampled_from([(None,), (None, 3), (5, 5, None), (1,)]),
    block_size=st.sampled_from([1, 2, 4]),
    budget=st.integers(1, 24),
    spare=st.integers(0, 12),
    max_seqs=st.integers(1, 5),
    caching=st.booleans(),
    lateness=st.lists(st.sampled_from([0, 0, 1, 4]), max_size=30),
    long_pause=st.sampled_from([0, 1e9]),
)
def test_every_token_sees_its_own_past_and_every_block_comes_back(
    requests, windows, block_size, budget, spare, max_seqs, caching, lateness, long_pause
):
    """`lateness` is for how many steps each sampled token's mask keeps its sequence paused."""
    layout = KVCacheSpec.for_layers(windows, block_size, budget)
    seqs = [
        sequence(prompt, count, prompt_logprobs=0 if scored else None)
        for prompt, count, scored, _ in requests
    ]
    stop_after = {seq: request[3] for seq, request in zip(seqs, requests, strict=True)}
    blocks = max(layout.peak_blocks(seq.max_length) for seq in seqs) + spare
    scheduler = scheduler_for(seqs, layout, blocks, max_seqs, caching)
    cache, scored, in_flight = {}, {seq: [] for seq in seqs}, {}
    delays = iter(lateness)
    resume_at = {}
    for step in range(3000):
        for seq in [seq for seq in scheduler.paused if resume_at[seq] <= step]:
            scheduler.resume(seq)
        with patch("turnout.engine.scheduler.LONG_PAUSE", long_pause):
            work = scheduler.schedule()
        assert sum(each.stop - each.start for each in work) <= budget
        assert len({each.seq.seat for each in work}) == len(work) <= max_seqs
        for (
            seq,
            token,
        ) in in_flight.items():  # as with overlap, tokens arrive after the next step is planned
            seq.tokens.append(token)
            seq.finished |= len(seq.tokens) - seq.prompt_length >= stop_after[seq]
        in_flight = {each.seq: next_token(each.seq.tokens) for each in work if each.samples}
        for seq in [seq for seq in in_flight if not seq.finished]:
            delay = next(delays, 0)
            if delay:
                del in_flight[seq]
                seq.take_back_sample()
                scheduler.pause(seq)
                resume_at[seq] = step + delay
        tables = [
            (each, group, table)
            for each in work
            for group, table in enumerate(each.seq.block_tables)
        ]
        for each, group, table in tables:
            for index in range(each.start, each.stop):
                assert table[index // block_size] != NULL_BLOCK
                cache[table[index // block_size], index % block_size] = (
                    group,
                    each.seq.tokens[: index + 1],
                )
        for each, group, table in tables:
            for index in range(max(each.start + 1 - (layout.windows[group] or 500), 0), each.stop):
                assert cache[table[index // block_size], index % block_size] == (
                    group,
                    each.seq.tokens[: index + 1],
                )
        for each in work:
            assert all(each.start < index <= each.stop for index in each.scored)
            scored[each.seq] += each.scored
        if not (scheduler.running or scheduler.waiting or scheduler.paused):
            break
    assert scheduler.tables.pool.free == blocks
    for seq in seqs:
        assert seq.finished or len(seq.tokens) == seq.max_length
        assert scored[seq] == (
            [] if seq.params.prompt_logprobs is None else list(range(1, seq.prompt_length))
        )


def test_layers_of_one_type_share_a_group():
    layout = KVCacheSpec.for_layers((128, None) * 3, 16, 512)
    assert layout.windows == (None, 128)
    assert layout.places == ((1, 0), (0, 0), (1, 1), (0, 1), (1, 2), (0, 2))


def test_a_window_gives_its_old_blocks_back():
    seq = sequence([1] * 100, 1)
    scheduler = scheduler_for([seq], KVCacheSpec.for_layers((None, 8), 4, 4), blocks=29)
    for _ in range(25):
        scheduler.schedule()
    assert seq.all_scheduled
    assert [sum(block != NULL_BLOCK for block in table) for table in seq.block_tables] == [25, 3]


def test_the_least_recently_used_cached_block_is_evicted_last_of_all():
    pool = BlockPool(4)
    old, new, plain = pool.take(), pool.take(), pool.take()
    pool.publish(old, "old")
    pool.publish(new, "new")
    for block in (old, plain, new):
        pool.release(block)
    assert [pool.take(), pool.take()] == [plain, old]
    assert (pool.find("old"), pool.find("new")) == (None, new)


def test_positions_survive_chunks_and_preemption():
    """Three tokens of text, an image of 2 by 3 tokens and two of text, beside a request of text alone."""
    image = segments.pictures([MediaItem("vision", None, 6, b"image")], (2, 3), 1)
    ids, positions, spans, end = segments.join(
        [segments.text([1] * 3), image, segments.text([1] * 2)]
    )
    text, seq = (
        sequence([2] * 2, 12),
        sequence(Prompt(ids, None, tuple(spans), positions, end - len(ids)), 4),
    )
    layout = KVCacheSpec.for_layers((None,), 1, 5)
    scheduler = scheduler_for([text, seq], layout, blocks=18, caching=False)
    seen, parts = {text: set(), seq: set()}, []
    while work := scheduler.schedule():
        step = describe_step(work, layout, axes=3)
        rows = [(each.seq, index) for each in work for index in range(each.start, each.stop)]
        for (owner, index), position in zip(rows, step.positions.T.tolist(), strict=True):
            seen[owner].add((index, *position))
        parts += [(rows[span.start][1] - span.first, span.stop - span.start) for span in step.spans]
        for each in work:
            each.seq.tokens += [0] * each.samples
    assert scheduler.preemptions == 1
    cells = [(3, 3 + row, 3 + column) for row in range(2) for column in range(3)]
    expected = [(n, n, n) for n in range(3)] + cells + [(n, n, n) for n in range(6, 11)]
    assert seen[seq] == {(index, *position) for index, position in enumerate(expected)}
    assert seen[text] == {(n, n, n, n) for n in range(13)}
    assert {origin for origin, _ in parts} == {3}
    assert sum(count for _, count in parts) == 12
