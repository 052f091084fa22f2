"""Once the engine is ready, no request waits for a compiler."""

import logging
from unittest.mock import Mock

import pytest
import torch

from tests.support.engines import PICTURES, greedy, small_llm, turn
from turnout import SamplingParams
from turnout.dispatch.kernel import Kernel
from turnout.ops.cpu import cache


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_vl"])
def test_nothing_is_compiled_after_ready(tiny, monkeypatch, family):
    llm, late = (
        small_llm(tiny(family), dtype="auto", max_num_batched_tokens=1024),
        Mock(return_value=None),
    )
    monkeypatch.setattr(Kernel, "bind", late)
    monkeypatch.setattr(cache, "_link", late)
    if torch.cuda.is_available():
        from triton import knobs

        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", late)
    for length in (1, 17, 513, 17):
        llm.generate({"prompt_token_ids": [length % 200] * length}, greedy(3))
    llm.generate(
        ["a" * length for length in range(1, 8)],
        SamplingParams(top_p=0.9, repetition_penalty=1.1, seed=0),
    )
    if family == "qwen3_vl":
        llm.chat(turn("Hi", PICTURES[1:]), greedy(2))
    assert [call.kwargs.get("repr", call) for call in late.call_args_list] == []


def test_each_phase_is_timed_and_a_fast_start_leaves_out_the_trial_and_the_graphs(tiny, caplog):
    caplog.set_level(logging.INFO, "turnout")
    small_llm(tiny("llama"), trial=False, enforce_eager=True)
    phases = [line.split(" took ")[0] for line in caplog.messages if " took " in line]
    assert phases == [
        "compiling kernels",
        "loading weights",
        *["warming up"] * torch.cuda.is_available(),
    ]
