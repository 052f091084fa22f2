"""Several ranks give what one gives."""

import base64
import io
import os
import signal

import pytest
import torch

from tests.support.cases import exhaustive, sampled
from tests.support.engines import PICTURES, TEXTS, engine_of, greedy, logprobs_of, small_llm, turn
from tests.support.ranks import assert_alike, followers, prompts_for, split_llm, split_server
from tests.support.servers import assert_gone
from tests.support.tiny import FAMILIES, VISION_FAMILIES
from tests.support.trials import plan_of
from turnout import SamplingParams, StructuredOutputsParams


@pytest.mark.parametrize("count", [exhaustive(2), 4])
@pytest.mark.parametrize("family", sampled(FAMILIES, "gpt_oss", "qwen2_5_omni"))
def test_offline(tiny, family, count):
    """With four ranks, there are two for each KV head. Steps are short, so that they cut images and overlap."""
    prompts, params = prompts_for(family), greedy(8, prompt_logprobs=0)
    llm = split_llm(tiny(family), count, max_num_batched_tokens=100, async_scheduling=count == 2)
    others = followers()[1 - count :]
    assert_alike(llm.generate(prompts, params), small_llm(tiny(family)).generate(prompts, params))
    if torch.cuda.is_available():
        chosen = {
            (each.kernel.op.name, each.kernel.provider.partition("_")[0])
            for each in plan_of(llm).choices
        }
        assert {provider for op, provider in chosen if op not in ("linear", "embedding")} == {
            "triton"
        }
    del llm
    assert len(others) == count - 1
    assert not any(each.is_running() for each in others)


@pytest.mark.parametrize("count", [2, exhaustive(4)])
@pytest.mark.parametrize("family", sampled(FAMILIES, "qwen3_vl"))
def test_through_the_server(tiny, family, count):
    pytest.importorskip("openai")
    images, content = (
        PICTURES[:1] if family in VISION_FAMILIES else [],
        [dict(type="text", text=TEXTS[0])],
    )
    for image in images:
        image.save(file := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.insert(0, dict(type="image_url", image_url=dict(url=url)))
    with split_server(tiny(family), count=count, wait=False) as server:
        (wanted,) = small_llm(tiny(family)).chat(turn(TEXTS[0], images), greedy(8))[0].outputs
        server.wait()
        extras = dict(ignore_eos=True, return_tokens_as_token_ids=True)
        scores = (
            server.chat(content, max_tokens=8, logprobs=True, extra_body=extras)
            .choices[0]
            .logprobs.content
        )
        assert [each.token for each in scores] == [
            f"token_id:{token}" for token in wanted.token_ids
        ]
        assert [each.logprob for each in scores] == pytest.approx(logprobs_of(wanted), abs=1e-4)
        children = server.children()
        server.process.terminate()
        assert (server.process.wait(60), len(children)) == (0, count)
        assert_gone(children)
        assert "error" not in server.log


@pytest.fixture(scope="module")
def pair(tiny):
    """One rank and two, with a vocabulary and an MLP that do not divide, biases everywhere and a cramped cache."""
    folder = tiny("qwen3_vl", vocab_size=291, intermediate_size=101, attention_bias=True)
    threads = torch.get_num_threads()
    yield (
        small_llm(folder),
        split_llm(folder, kv_cache_memory_bytes=400_000, block_size=4, async_scheduling=True),
    )
    assert torch.get_num_threads() == threads


def test_sampling_penalties_masks_and_preemption(pair):
    settings = [
        dict(temperature=0.9, top_p=0.9, n=3),
        dict(presence_penalty=1.5, repetition_penalty=1.3, logit_bias={290: 4.0}),
        dict(structured_outputs=StructuredOutputsParams(regex="[a-f]{20}")),
        dict(allowed_token_ids=[3, 144, 145, 290]),
    ]
    params = [SamplingParams(seed=1, max_tokens=60, logprobs=2, **each) for each in settings]
    expected, outputs = (llm.generate(TEXTS, params) for llm in pair)
    assert_alike(outputs, expected)
    assert engine_of(pair[1]).stats().num_preemptions


def test_the_tokens_at_the_edges_of_the_shares(pair):
    prompt = dict(prompt_token_ids=[0, 144, 145, 146, 151, 152, 290])
    expected, outputs = (llm.generate(prompt, greedy(prompt_logprobs=0)) for llm in pair)
    assert_alike(outputs, expected)


def test_every_rank_keeps_and_forgets_the_same_images(pair):
    one, two = pair
    for text in ("First", "The features are kept", "Now they are not"):
        if "not" in text:
            two.reset_prefix_cache()
        messages = [dict(role="system", content=text), *turn("What?", PICTURES[:1] * 2)]
        assert_alike(two.chat(messages, greedy()), one.chat(messages, greedy()))


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_ranks_in_step(pair, monkeypatch):
    one, two = pair
    layer = engine_of(two).runner.runner._decode.args[0].layers[1]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            layer, "mlp", lambda x, mlp=layer.mlp: os.kill(os.getpid(), signal.SIGINT) or mlp(x)
        )
        two.generate(TEXTS, greedy())
    assert_alike(two.generate(TEXTS[:2], greedy()), one.generate(TEXTS[:2], greedy()))


def test_a_fork_is_refused(pair, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(RuntimeError, match="cannot be used in a fork"),
    ):
        patch.setattr(os, "getpid", lambda: 1)
        pair[1].generate("Hi", greedy())
    assert pair[1].generate("Hi", greedy())[0].finished


def test_one_machine_s_ranks_keep_to_loopback_and_make_no_default_group(pair):
    assert not torch.distributed.is_initialized()
    for follower in followers():
        assert {each.laddr.ip.removeprefix("::ffff:") for each in follower.net_connections()} == {
            "127.0.0.1"
        }
