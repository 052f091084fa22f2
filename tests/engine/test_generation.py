"""What SamplingParams asks for, through the Python API."""

import gc
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.engines import assert_drained, engine_of, greedy, prompt_logprobs_of, small_llm
from tests.support.oracle import Oracle
from turnout import SamplingParams
from turnout.engine import sampler
from turnout.prompts.prompt import Prompt
from turnout.structured_output import bitmask

PROMPT = list(range(65, 98))


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def llm(request, tiny):
    return small_llm(tiny("qwen3"), async_scheduling=request.param, max_num_batched_tokens=20)


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("qwen3"))


def reply(llm, params, prompt=PROMPT):
    (output,) = llm.generate(prompt, params)
    assert_drained(llm)
    return output.outputs[0]


def test_the_likeliest_tokens_and_the_rank_are_reported(llm, oracle):
    outputs = llm.generate(
        [PROMPT] * 3,
        [greedy(6, temperature=2, seed=1, logprobs=3), greedy(6), greedy(6, logprobs=None)],
    )
    hot, plain, silent = (output.outputs[0] for output in outputs)
    rows = oracle.score(PROMPT, [], hot.token_ids)[len(PROMPT) - 1 : -1]
    for step, token, row in zip(hot.logprobs, hot.token_ids, rows, strict=True):
        assert set(step) == {token, *row.topk(3).indices.tolist()}
        for each, entry in step.items():
            assert (entry.logprob, entry.rank) == (
                pytest.approx(row[each].item(), abs=1e-4),
                (row > row[each]).sum() + 1,
            )
    assert [len(step) for step in plain.logprobs] == [1] * 6
    assert (silent.logprobs, silent.cumulative_logprob) == (None, None)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_cover_the_prompt_even_when_it_is_cached(llm, oracle, max_tokens):
    expected = oracle.score(PROMPT, [], [])[range(32), PROMPT[1:]].tolist()
    for _ in range(2):
        (output,) = llm.generate(PROMPT, greedy(max_tokens, prompt_logprobs=1, n=2))
        assert (len(output.prompt_logprobs), output.prompt_logprobs[0]) == (33, None)
        assert prompt_logprobs_of(output) == pytest.approx(expected, abs=1e-4)
        assert [(len(each.token_ids), each.finish_reason) for each in output.outputs] == [
            (max_tokens, "length")
        ] * 2
    assert llm.generate([65], greedy(max_tokens, prompt_logprobs=1))[0].prompt_logprobs == [None]


def test_a_long_prompt_s_logits_are_made_a_piece_at_a_time(tiny):
    llm, rows = small_llm(tiny("qwen3"), max_num_batched_tokens=1024), []
    head = engine_of(llm).runner.sampler.lm_head
    engine_of(llm).runner.sampler.lm_head = lambda hidden: rows.append(len(hidden)) or head(hidden)
    assert len(llm.generate(PROMPT * 20, greedy(1, prompt_logprobs=0))[0].prompt_logprobs) == 660
    assert (sum(rows), max(rows)) == (660, sampler.prompt_logprobs_batch_size(8))


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"), [(1.8, 0, 0), (1, -0.9, 0), (1, 0, 2), (0.6, 0.7, 0.4)]
)
def test_penalties(llm, oracle, repetition, frequency, presence):
    penalties = dict(
        repetition_penalty=repetition, frequency_penalty=frequency, presence_penalty=presence
    )
    tokens = reply(llm, greedy(40, **penalties)).token_ids
    assert tokens != reply(llm, greedy(40)).token_ids
    with torch.no_grad():
        logits = oracle.model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    for step, row in enumerate(logits):
        for token in {*PROMPT, *tokens[:step]}:
            row[token] = row[token] / repetition if row[token] > 0 else row[token] * repetition
        for token, count in Counter(tokens[:step]).items():
            row[token] -= frequency * count + presence
    assert logits.argmax(-1).tolist() == tokens


def test_draws_follow_the_model_s_distribution(llm, oracle):
    (output,) = llm.generate(
        [65], SamplingParams(n=600, seed=0, temperature=1.5, top_k=4, max_tokens=1)
    )
    best = oracle.score([65], [], [])[0].topk(4)
    counts = Counter(each.token_ids[0] for each in output.outputs)
    assert set(counts) == set(best.indices.tolist())
    shares = [counts[token] / 600 for token in best.indices.tolist()]
    assert shares == pytest.approx(
        (best.values / 1.5).softmax(0).tolist(), abs=0.06
    )  # three standard errors


def test_seeds_repeat_and_completions_differ(llm):
    def run(seed):
        return [
            tuple(each.token_ids)
            for each in llm.generate(PROMPT, SamplingParams(n=3, seed=seed))[0].outputs
        ]

    assert run(1) == run(1)
    assert len({*run(1), *run(2), *run(-1), *run(-1), *run(None), *run(None)}) == 18


def test_the_engine_s_seed_serves_requests_without_one(tiny):
    first, same, other = (
        reply(small_llm(tiny("qwen3"), seed=seed), SamplingParams()).token_ids
        for seed in (0, None, 4)
    )
    assert first == same != other


def test_stop_tokens_wait_for_min_tokens(llm):
    params = dict(stop_token_ids=[70], logit_bias={70: 100})
    stopped, later = reply(llm, greedy(**params)), reply(llm, greedy(min_tokens=5, **params))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason, stopped.stop_reason) == (
        [70],
        "",
        "stop",
        70,
    )
    assert (later.token_ids.index(70), len(later.token_ids)) == (5, 6)


def test_a_stop_string_ends_the_request_and_frees_its_blocks(llm):
    letters = dict(allowed_token_ids=list(range(97, 123)))
    text = reply(llm, greedy(20, **letters)).text
    assert text.isalpha()
    stop = text[8:11]
    stopped = reply(llm, greedy(500, stop=stop, **letters))
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (
        text[: text.index(stop)],
        "stop",
        stop,
    )
    assert len(stopped.token_ids) == text.index(stop) + 3


@pytest.mark.parametrize("masked", [False, True])
def test_only_a_step_with_a_mask_waits_for_the_last_token(tiny, masked):
    engine, order = engine_of(small_llm(tiny("qwen3"), async_scheduling=True)), []
    sample = engine.runner.sample_tokens

    def spy(*arguments):
        order.append("sample")
        wait = sample(*arguments)
        return lambda: order.append("wait") or wait()

    def count_up(output):
        return bitmask.pack(np.arange(288) == (output[-1] + 1 if output else 40))

    engine.runner.sample_tokens, tokens = spy, []
    engine.add_request("0", Prompt(PROMPT), greedy(3), (lambda: count_up) if masked else None)
    while engine.has_work:
        tokens += [token for event in engine.step() for token in event.token_ids]
    if masked:
        assert (tokens, order) == ([40, 41, 42], ["sample", "wait"] * 3)
    else:
        assert order == ["sample", "sample", "wait", "sample", "wait", "wait"]


def test_a_large_batch_s_steps_start_no_garbage_collection(tiny):
    engine = small_llm(tiny("llama"), max_num_seqs=256)._engine
    request = engine.make_request(Prompt([1]), greedy(4, logprobs=None, n=256))
    counts = []
    suite_thresholds = gc.get_threshold()
    gc.set_threshold(700)  # Python's default
    try:
        engine.run([request], lambda update: counts.append(gc.get_stats()[0]["collections"]))
        assert gc.get_threshold()[0] == 700
    finally:
        gc.set_threshold(*suite_thresholds)
    assert len(counts) == 4 * 256
    assert counts[0] == counts[-1]
