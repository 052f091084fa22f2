"""A model that is split over several ranks gives the same outputs as on one."""

import base64
import io
import os
import signal
from typing import NamedTuple

import pytest
import torch

from tests.support.cases import exhaustive, sampled
from tests.support.engines import PICTURES, TEXTS, engine_of, greedy, logprobs_of, small_llm, turn
from tests.support.ranks import (
    assert_alike,
    prompts_for,
    split_llm,
    split_server,
    worker_processes,
)
from tests.support.servers import assert_gone
from tests.support.tiny import FAMILIES, VISION_FAMILIES
from tests.support.trials import plan_of
from turnout import LLM, SamplingParams, StructuredOutputsParams
from turnout.distributed.cpu_group import CPUGroup


@pytest.mark.parametrize("world_size", [exhaustive(2), 4])
@pytest.mark.parametrize("family", sampled(FAMILIES, "gpt_oss", "qwen2_5_omni"))
def test_offline(tiny, family, world_size):
    """Four ranks make two for each KV head. Steps are short, so they cut images and overlap."""
    prompts = prompts_for(family)
    params = greedy(8, prompt_logprobs=0)
    # One rank goes first, so that the others find its kernels compiled.
    expected = small_llm(tiny(family)).generate(prompts, params)
    llm = split_llm(
        tiny(family), world_size, max_num_batched_tokens=100, async_scheduling=world_size == 2
    )
    workers = worker_processes()[1 - world_size :]
    assert len(workers) == world_size - 1
    assert_alike(llm.generate(prompts, params), expected)
    if torch.cuda.is_available():
        assert_runs_on_triton(plan_of(llm))
    del llm
    assert not any(worker.is_running() for worker in workers)


def assert_runs_on_triton(plan):
    kernels = [choice.kernel for choice in plan.choices]
    libraries = {
        kernel.provider.partition("_")[0]
        for kernel in kernels
        if kernel.op.name not in ("linear", "embedding")
    }
    assert libraries == {"triton"}


def image_part(image):
    file = io.BytesIO()
    image.save(file, "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return dict(type="image_url", image_url=dict(url=url))


@pytest.mark.parametrize("world_size", [2, exhaustive(4)])
@pytest.mark.parametrize("family", sampled(FAMILIES, "qwen3_vl"))
def test_through_the_server(tiny, family, world_size):
    pytest.importorskip("openai")
    images = PICTURES[:1] if family in VISION_FAMILIES else []
    (expected,) = small_llm(tiny(family)).chat(turn(TEXTS[0], images), greedy(8))[0].outputs
    content = [*map(image_part, images), dict(type="text", text=TEXTS[0])]
    with split_server(tiny(family), world_size=world_size) as server:
        extra_body = dict(ignore_eos=True, return_tokens_as_token_ids=True)
        reply = server.chat(content, max_tokens=8, logprobs=True, extra_body=extra_body)
        entries = reply.choices[0].logprobs.content
        tokens = [entry.token for entry in entries]
        assert tokens == [f"token_id:{token_id}" for token_id in expected.token_ids]
        logprobs = [entry.logprob for entry in entries]
        assert logprobs == pytest.approx(logprobs_of(expected), abs=1e-4)

        ranks = server.children()
        assert len(ranks) == world_size
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert_gone(ranks)
        assert "error" not in server.log


class Engines(NamedTuple):
    single: LLM
    split: LLM

    def assert_generate_alike(self, prompts, params):
        assert_alike(self.split.generate(prompts, params), self.single.generate(prompts, params))


@pytest.fixture(scope="module")
def engines(tiny):
    """One model on one rank, and on two with a small KV cache.

    Its vocabulary and its MLP do not divide by two, and its attention has biases.
    """
    folder = tiny("qwen3_vl", vocab_size=291, intermediate_size=101, attention_bias=True)
    num_threads = torch.get_num_threads()
    yield Engines(
        single=small_llm(folder),
        split=split_llm(folder, kv_cache_memory_bytes=400_000, block_size=4, async_scheduling=True),
    )
    assert torch.get_num_threads() == num_threads


def test_sampling_penalties_masks_and_preemption(engines):
    variants = [
        dict(temperature=0.9, top_p=0.9, n=3),
        dict(presence_penalty=1.5, repetition_penalty=1.3, logit_bias={290: 4.0}),
        dict(structured_outputs=StructuredOutputsParams(regex="[a-f]{20}")),
        dict(allowed_token_ids=[3, 144, 145, 290]),
    ]
    params = [SamplingParams(seed=1, max_tokens=60, logprobs=2, **variant) for variant in variants]
    engines.assert_generate_alike(TEXTS, params)
    assert engine_of(engines.split).stats().num_preemptions


def test_bad_words_budgets_priorities_and_chosen_logprobs(engines):
    prompts = ["<|im_start|>assistant\n<think>", *TEXTS[:2]]
    params = [
        greedy(thinking_token_budget=3),
        greedy(allowed_token_ids=list(b"abc"), bad_words=["aa", "bb", "cc"]),
        greedy(logprob_token_ids=[0, 145, 146, 290]),
    ]
    expected = engines.single.generate(prompts, params)
    outputs = engines.split.generate(prompts, params, priority=[2, 1, 0])
    assert_alike(outputs, expected)
    assert "</think>" in outputs[0].outputs[0].text
    for token_id, entry in expected[2].outputs[0].logprobs[0].items():
        logprob = outputs[2].outputs[0].logprobs[0][token_id].logprob
        assert logprob == pytest.approx(entry.logprob, abs=1e-4)


def test_the_tokens_at_the_edges_of_the_vocabulary_shards(engines):
    prompt = dict(prompt_token_ids=[0, 144, 145, 146, 151, 152, 290])
    engines.assert_generate_alike(prompt, greedy(prompt_logprobs=0))


def test_every_rank_caches_and_forgets_the_same_images(engines):
    def assert_chat_alike(system_prompt):
        messages = [dict(role="system", content=system_prompt), *turn("What?", PICTURES[:1] * 2)]
        outputs = engines.split.chat(messages, greedy())
        assert_alike(outputs, engines.single.chat(messages, greedy()))

    assert_chat_alike("First")
    assert_chat_alike("The features are kept")
    engines.split.reset_prefix_cache()
    assert_chat_alike("Now they are not")


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_ranks_in_step(engines, monkeypatch):
    all_gather_direct = CPUGroup.all_gather_direct
    num_all_reduces = 0

    def interrupt_the_third_all_reduce(group, tensor):
        nonlocal num_all_reduces
        num_all_reduces += 1
        if num_all_reduces == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return all_gather_direct(group, tensor)

    monkeypatch.setattr(CPUGroup, "all_gather_direct", interrupt_the_third_all_reduce)
    with pytest.raises(KeyboardInterrupt):
        engines.split.generate(TEXTS, greedy())
    engines.assert_generate_alike(TEXTS[:2], greedy())


def test_a_fork_is_refused(engines, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        with pytest.raises(RuntimeError, match="cannot be used in a fork"):
            engines.split.generate("Hi", greedy())
    assert engines.split.generate("Hi", greedy())[0].finished


def test_one_machine_s_ranks_keep_to_loopback_and_make_no_default_group(engines):
    assert not torch.distributed.is_initialized()
    for worker in worker_processes():
        addresses = {connection.laddr.ip for connection in worker.net_connections()}
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
