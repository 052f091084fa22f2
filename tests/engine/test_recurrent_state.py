"""A hybrid model's results do not depend on what its slots of state held, or on who shares them."""

import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.support.engines import (
    assert_drained,
    engine_of,
    greedy,
    logprobs_of,
    small_llm,
    use_gpu_graph_shapes,
    with_dense_snapshots,
)
from tests.support.fake_runner import ScriptedMaskThreads
from tests.support.oracle import Oracle
from tests.support.ranks import split_llm
from tests.support.tiny import VOCAB
from turnout import SamplingParams
from turnout.engine.teacher_forcing import predict_by_decode, predict_by_prefill
from turnout.prompts.prompt import Prompt
from turnout.structured_output import bitmask

FAMILY = "qwen3_5_text"


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny(FAMILY))


@pytest.fixture(scope="module")
def shared_llm(tiny):
    return small_llm(tiny(FAMILY))


@pytest.fixture
def llm(shared_llm):
    """An engine with empty caches, and NaN in every slot of state."""
    shared_llm.reset_prefix_cache()
    fill_states(shared_llm, torch.nan)
    return shared_llm


def state_tensors(llm):
    return [tensor for layer in engine_of(llm).runner.recurrent_states.layers for tensor in layer]


@torch.inference_mode()
def fill_states(llm, value):
    for tensor in state_tensors(llm):
        tensor.fill_(value)


def slots_that_differ_from(llm, value):
    changed = [(tensor != value).flatten(1).any(1) for tensor in state_tensors(llm)]
    return torch.stack(changed).any(0).nonzero()[:, 0].tolist()


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def generate_and_check(llm, oracle, prompts, params=None):
    """Returns each prompt's cached tokens, once its completions have matched transformers."""
    outputs = llm.generate(prompts, params or greedy(4))
    for prompt, output in zip(prompts, outputs, strict=True):
        for completion in output.outputs:
            scores = oracle.score_ids(prompt + completion.token_ids)
            rows = zip(scores[len(prompt) - 1 :], completion.token_ids, strict=False)
            expected = [row[token_id].item() for row, token_id in rows]
            assert logprobs_of(completion) == pytest.approx(expected, abs=1e-4)
    assert_drained(llm)
    return [output.num_cached_tokens for output in outputs]


def test_cached_keys_are_not_reused_without_the_state(llm, oracle):
    prompts = [text(144) + text(20, seed) for seed in (1, 2, 3)]
    prompts[0] += text(140, 4)  # so its snapshot lies beyond what it shares
    hits = [generate_and_check(llm, oracle, [prompt])[0] for prompt in prompts]
    assert hits == [0, 0, 144]


def test_a_one_token_prompt_does_not_read_the_state_of_its_slot_s_last_owner(llm, oracle):
    for prompts in ([[7]], [text(30)], [[7]], [[8], text(5), [9]]):
        generate_and_check(llm, oracle, prompts)


def test_a_prompt_that_ends_just_past_a_boundary_leaves_a_good_snapshot(llm, oracle):
    for length in (161, 162, 168, 169):
        prompt = text(length, seed=length)
        boundary = 144 if length < 168 else 160
        assert generate_and_check(llm, oracle, [prompt]) == [0]
        # The last of these computes a single token, as a decode.
        followers = [prompt, prompt[:-4] + text(9), prompt[: boundary + 1]]
        assert generate_and_check(llm, oracle, followers) == [boundary] * 3


def test_completions_share_a_snapshot_and_then_differ(llm, oracle):
    params = SamplingParams(n=3, seed=0, max_tokens=6, ignore_eos=True, logprobs=0)
    for _ in range(2):
        hits = generate_and_check(llm, oracle, [text(100)], params)
    assert hits == [80]


def test_a_short_prefill_of_any_length_in_a_graph_writes_its_state(tiny, oracle):
    llm = small_llm(tiny(FAMILY), enforce_eager=True, max_num_seqs=20, max_num_batched_tokens=48)
    fill_states(llm, 7.0)
    use_gpu_graph_shapes(llm)
    assert slots_that_differ_from(llm, 7.0) == []  # capturing runs steps of padding

    for length in (1, 2, 3, 4, 5, 8, 16, 17):
        generate_and_check(llm, oracle, [text(length)], greedy(2))
    assert slots_that_differ_from(llm, 7.0) == [1]  # and padding has no part in a real step

    # Later chunks run beside decodes, and the last has one token.
    generate_and_check(llm, oracle, [text(3), text(93)])


def test_an_interrupted_step_leaves_no_snapshot(llm, oracle, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(engine_of(llm).runner.recurrent_states, "copy_slot", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([text(160)], greedy(2))
    assert generate_and_check(llm, oracle, [text(160)]) == [0]


@pytest.mark.parametrize("predict", [predict_by_prefill, predict_by_decode])
def test_teacher_forcing_scores_every_token(llm, oracle, predict):
    token_lists = [text(150 if predict is predict_by_prefill else 12), text(9, 1)]
    expected = [oracle.score_ids(token_ids) for token_ids in token_lists]
    num_scored = 0
    for logits, sequences, positions, _ in predict(engine_of(llm), token_lists):
        for row, index, position in zip(logits, sequences, positions, strict=True):
            target = token_lists[index][position]
            wanted = expected[index][position - 1, target].item()
            assert row.log_softmax(0)[target].item() == pytest.approx(wanted, abs=1e-4)
            num_scored += 1
    assert num_scored == sum(len(token_ids) - 1 for token_ids in token_lists)


class Request(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    has_grammar: bool


def random_requests(rng, count):
    """Returns requests that often branch off one another."""
    requests = []
    earlier = []
    for number in range(count):
        prompt = earlier[: rng.randint(len(earlier) // 2, len(earlier))]
        prompt = (prompt + text(rng.randint(1, 24), number))[:44]
        earlier = prompt if rng.random() < 0.8 else []
        params = SamplingParams(
            n=rng.choice([1, 1, 2]),
            seed=number,
            max_tokens=rng.randint(4, 16),
            ignore_eos=True,
            stop_token_ids=range(0, VOCAB, 30),  # with overlap, a stop comes one step late
            logprobs=0,
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        requests.append(Request(prompt, params, has_grammar=rng.random() < 0.4))
    return requests


def alternating_parity(output_token_ids):
    return bitmask.pack(np.arange(VOCAB) % 2 != sum(output_token_ids[-1:]) % 2)


class Replies:
    """Runs requests with scripted delays of their masks, and collects the events."""

    def __init__(self, llm, mask_delays=()):
        self.core = engine_of(llm)
        self.core.reset()
        self.core._mask_threads = ScriptedMaskThreads(
            mask_delays, lambda seq: seq.mask_fn(seq.output_token_ids)
        )
        self.token_ids = defaultdict(list)
        self.logprobs = defaultdict(list)  # of the prompt, and then of the reply
        self.num_hits = 0

    def add(self, number, request):
        make_mask_fn = (lambda: alternating_parity) if request.has_grammar else None
        self.core.add_request(str(number), Prompt(request.prompt), request.params, make_mask_fn)

    def run(self, max_steps=10_000):
        for _ in range(max_steps):
            if not self.core.has_work:
                return
            for event in self.core.step():
                key = (event.request_id, event.index)
                self.token_ids[key] += event.token_ids
                entries = [*(event.prompt_logprobs or ()), *event.logprobs]
                self.logprobs[key] += [entry.logprob for entry in entries]
                self.num_hits += bool(event.num_cached_tokens)


def check_random_mix(llm, alone_llm, seed, num_requests):
    """Mixes requests, aborts and late masks, and returns the `Replies` once they are checked."""
    rng = random.Random(seed)
    requests = random_requests(rng, num_requests)
    alone = Replies(alone_llm)
    for number, request in enumerate(requests):
        alone.add(number, request)
        alone.run()

    # Cramp both pools, in another proportion than the memory plan would.
    manager = engine_of(llm).scheduler.kv_cache
    manager._num_blocks = 1 + 96 // manager.spec.block_size
    manager._num_state_slots = 1 + engine_of(llm).scheduler.max_num_seqs + 2
    mixed = Replies(with_dense_snapshots(llm), [rng.choice([0, 0, 1, 3]) for _ in range(200)])
    aborted = set()
    for number, request in enumerate(requests):
        mixed.add(number, request)
        mixed.run(max_steps=rng.choice([0, 1, 2, 9]))
        if rng.random() < 0.2:
            aborted.add((str(number), 0))
            mixed.core.abort(str(number), 0)
    mixed.run()

    assert_drained(llm)
    for key, token_ids in alone.token_ids.items():
        logprobs = alone.logprobs[key]
        if key in aborted:
            token_ids = token_ids[: len(mixed.token_ids[key])]
            logprobs = logprobs[: len(mixed.logprobs[key])]
        assert mixed.token_ids[key] == token_ids
        assert mixed.logprobs[key] == pytest.approx(logprobs, abs=1e-4)
    return mixed


@pytest.fixture(scope="module")
def alone_llm(tiny):
    return small_llm(tiny(FAMILY), max_num_seqs=1, enable_prefix_caching=False)


@pytest.mark.parametrize(("overlap", "eager"), [(True, False), (False, True)])
def test_every_reply_of_a_random_mix_equals_its_run_alone(tiny, alone_llm, overlap, eager):
    llm = small_llm(
        tiny(FAMILY),
        block_size=4,
        max_num_seqs=4,
        max_num_batched_tokens=24,
        async_scheduling=overlap,
        enforce_eager=eager,
    )
    mixed = check_random_mix(llm, alone_llm, seed=overlap, num_requests=24)
    assert mixed.num_hits >= 3
    assert mixed.core.stats().num_preemptions


def test_two_ranks_keep_their_states_and_snapshots_in_step(tiny, alone_llm):
    llm = split_llm(tiny(FAMILY), block_size=4, max_num_batched_tokens=24, async_scheduling=True)
    assert check_random_mix(llm, alone_llm, seed=2, num_requests=8).num_hits
