"""What start-up leaves ready: compiled kernels, the KV cache and the graphs."""

import gc
import logging
import weakref
from unittest.mock import Mock

import pytest
import torch

from tests.support.engines import PICTURES, engine_of, greedy, small_llm, turn
from tests.support.plugins import pretend
from turnout import SamplingParams
from turnout.dispatch.kernel import Kernel
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.kv_cache.tensors import allocate_kv_caches
from turnout.layers.batch import PagedKV
from turnout.ops.cpu import cache
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS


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


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_vl"])
def test_a_dropped_engine_frees_its_memory_without_the_garbage_collector(tiny, family):
    gc.disable()
    try:
        llm = small_llm(tiny(family))
        llm.generate(["Hi", "Hello"], greedy(3))
        runner = engine_of(llm).runner
        tensors = [weakref.ref(runner.kv_caches[0].keys), weakref.ref(runner.model.lm_head.weight)]
        del llm, runner
        assert [tensor() is None for tensor in tensors] == [True, True]
    finally:
        gc.enable()


def test_an_intel_gpu_s_kv_cache_is_not_one_allocation():
    spec = KVCacheSpec.for_layers((None,) * 3, block_size=4, max_num_batched_tokens=8)
    declared = [PagedKV(kv_heads=2, head_dim=8, dtype=torch.float16, window=None)] * 3

    def count_allocations(preset):
        caches = allocate_kv_caches(spec, declared, 5, Device(PRESETS[preset]))
        return len({cache.keys.untyped_storage().data_ptr() for cache in caches})

    assert count_allocations("xpu") == 3
    assert count_allocations("h100") == 1


@pytest.mark.parametrize("preset", ["mi300x", "xpu", "ascend-910b"])
def test_a_platform_without_graphs_captures_none(tiny, monkeypatch, tmp_path, preset):
    device = pretend(monkeypatch, tmp_path, preset)
    assert (
        engine_of(small_llm(tiny("llama"), device=device, kernels="reference")).runner.graphs == []
    )
