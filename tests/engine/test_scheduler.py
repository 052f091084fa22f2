"""The engine core, the scheduler and the device's state, with a runner that checks every slot."""

from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_runner import FakeEngine, ScriptedMaskThreads, alone
from turnout.engine.kv_cache.block_pool import NULL_BLOCK, BlockPool
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.prompts.prompt import Prompt

REQUESTS = st.fixed_dictionaries(
    dict(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=20),
        max_tokens=st.integers(0, 12),
        has_prompt_logprobs=st.booleans(),
        has_grammar=st.booleans(),
        priority=st.sampled_from([0, 0, -1, 1]),
        abort_at_step=st.integers(0, 40),
    )
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=8),
    windows=st.sampled_from([(None,), (None, 3), (5, 5, None), (2,)]),
    block_size=st.sampled_from([1, 2, 4]),
    max_num_batched_tokens=st.integers(1, 24),
    spare_blocks=st.integers(0, 12),
    max_num_seqs=st.integers(1, 5),
    prefix_caching=st.booleans(),
    overlap=st.booleans(),
    mask_delays=st.lists(st.sampled_from([0, 0, 1, 4]), max_size=30),
    long_pause=st.sampled_from([0, 1e9]),
)
def test_every_token_sees_its_own_past_and_every_block_comes_back(
    requests, spare_blocks, mask_delays, long_pause, **options
):
    spec = KVCacheSpec.for_layers(
        options["windows"], options["block_size"], options["max_num_batched_tokens"]
    )
    longest = max(len(request["prompt"]) + request["max_tokens"] for request in requests)
    num_blocks = spec.peak_blocks(longest) + spare_blocks
    with patch("turnout.engine.core.MaskThreads", lambda: ScriptedMaskThreads(mask_delays)):
        engine = FakeEngine(num_blocks, max_length=40, checked=True, **options)
    seqs = [
        engine.add(
            request["prompt"],
            request["max_tokens"],
            make_mask_fn=(lambda: lambda output: None) if request["has_grammar"] else None,
            priority=request["priority"],
            prompt_logprobs=0 if request["has_prompt_logprobs"] else None,
        )
        for request in requests
    ]

    aborted = set()
    with patch("turnout.engine.scheduler.LONG_PAUSE_SECONDS", long_pause):
        for step in range(20):
            for seq, request in zip(seqs, requests, strict=True):
                if request["abort_at_step"] == step and not seq.is_finished:
                    engine.core.abort(seq.request_id, 0)
                    aborted.add(seq)
            engine.run(max_steps=1)
        engine.run(max_steps=3000)

    assert not engine.core.has_work
    assert engine.kv_cache.pool.num_free_blocks == num_blocks
    for seq, request in zip(seqs, requests, strict=True):
        events = engine.events[seq.request_id]
        output = engine.output(seq)
        count = len(output) if seq in aborted else request["max_tokens"]
        assert output == alone(request["prompt"], count)
        reasons = [event.finish_reason for event in events if event.finish_reason]
        assert reasons == ([] if seq in aborted else ["length"])
        if events and request["has_prompt_logprobs"]:
            scored = [(entry.token_id, -entry.logprob) for entry in events[0].prompt_logprobs]
            assert scored == [(token, index) for index, token in enumerate(request["prompt"])][1:]


def test_layers_of_one_type_share_a_group():
    spec = KVCacheSpec.for_layers((128, None) * 3, 16, 512)
    assert spec.windows == (None, 128)
    assert spec.layers == ((1, 0), (0, 0), (1, 1), (0, 1), (1, 2), (0, 2))


def test_a_sliding_window_frees_its_old_blocks():
    engine = FakeEngine(29, windows=(None, 8), max_num_batched_tokens=4)
    seq = engine.add([1] * 100)
    engine.run(max_steps=25)
    assert seq.is_fully_scheduled
    assert [sum(block != NULL_BLOCK for block in table) for table in seq.block_tables] == [25, 3]


def test_empty_blocks_are_used_before_the_least_recently_used_cached_one():
    pool = BlockPool(4)
    old, new, uncached = (pool.allocate() for _ in range(3))
    pool.cache_block(old, "old")
    pool.cache_block(new, "new")
    for block in (old, uncached, new):
        pool.free(block)
    assert [pool.allocate(), pool.allocate()] == [uncached, old]
    assert pool.get_cached_block("old") == NULL_BLOCK
    assert pool.get_cached_block("new") == new


def test_positions_survive_chunks_and_preemption():
    """Three tokens of text, an image of 2 by 3 tokens and two of text, beside a text request."""
    cells = [[3, 3 + row, 3 + column] for row in range(2) for column in range(3)]
    expected = [[n] * 3 for n in range(3)] + cells + [[n] * 3 for n in range(6, 11)]
    image = Placeholder(MediaItem("vision", None, 6, b"image"), 3, 9)
    positions = np.array(expected[:11], np.int32).T
    engine = FakeEngine(
        18,
        block_size=1,
        max_num_batched_tokens=5,
        max_length=40,
        prefix_caching=False,
        checked=True,
        num_mrope_axes=3,
    )
    engine.add([2, 2], max_tokens=12)
    engine.add(Prompt([1] * 11, None, (image,), positions, position_delta=-3), max_tokens=4)
    engine.run()

    assert engine.core.stats().num_preemptions == 1
    seen = {1: set(), 2: set()}  # by the request's first token
    num_image_tokens = 0
    for inputs, prefixes, step_positions in engine.runner.steps:
        for prefix, position in zip(prefixes, step_positions, strict=True):
            seen[prefix[0]].add((len(prefix) - 1, *position))
        for placeholder in inputs.placeholders:
            assert len(prefixes[placeholder.start]) - 1 == image.start + placeholder.first
            num_image_tokens += placeholder.stop - placeholder.start
    assert seen[1] == {(index, *position) for index, position in enumerate(expected)}
    assert seen[2] == {(n, n, n, n) for n in range(13)}
    assert num_image_tokens == 12
