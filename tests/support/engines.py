"""Small engines, on the GPU if there is one, and what tests ask of their outputs."""

from dataclasses import replace

import pytest
import torch

from tests.support.oracle import picture
from turnout import LLM, SamplingParams
from turnout.engine.graphs import decode_graph_shapes, mixed_graph_shapes
from turnout.engine.kv_cache.recurrent_states import state_slot_bytes
from turnout.platforms.presets import PRESETS

SLIDING = dict(
    use_sliding_window=True, sliding_window=10, max_window_layers=1
)  # of qwen2: one full layer in four
TEXTS = [
    "Why is the sky blue?",
    "Hi",
    "The quick brown fox jumps over the lazy dog. " * 2,
    "¿Dónde está 東京?",
]
PICTURES = [picture(64, 96, 1), picture(150, 70, 2), picture(40, 40, 3)]


def small_llm(folder, **settings):
    """With no trial unless it is asked for: each new model would take seconds."""
    defaults = dict(
        dtype="float32", max_num_seqs=8, max_num_batched_tokens=512, kv_cache_memory_bytes=32 << 20
    )
    return LLM(folder, **(defaults | dict(max_model_len=1024, trial=False) | settings))


def cramped(folder, tokens, **settings):
    """An engine whose KV cache holds this many tokens of every layer.

    A hybrid model also gets as many slots of state as its split of the memory allows.
    """
    setup = small_llm(folder, enforce_eager=True)._engine.setup
    config = setup.model_config
    num_caches = sum(layer.mixer == "attention" for layer in config.layers)
    size = tokens * num_caches * 2 * config.num_kv_heads * config.head_dim * 4
    slot_bytes = state_slot_bytes(setup.requirements.recurrent_states)
    if slot_bytes:
        size += min(2 * size // slot_bytes, 9) * slot_bytes
    return small_llm(folder, kv_cache_memory_bytes=size, block_size=4, **settings)


def with_dense_snapshots(llm):
    """Makes a hybrid model save snapshots of short prompts too, at their last block boundary."""
    manager = engine_of(llm).scheduler.kv_cache
    if hasattr(manager, "policy"):
        manager.policy = replace(manager.policy, min_saved_tokens=1, tail_tokens=1)
    return llm


def use_gpu_graph_shapes(llm):
    """Captures a GPU's graphs, which a CPU can run too. Every later step must fit one of them.

    They are for an eager engine with 20 sequences and 48 tokens in a step.
    """
    runner = engine_of(llm).runner
    shapes = decode_graph_shapes(4, PRESETS["h100"])[1:] + mixed_graph_shapes(
        8 * 48, 20, PRESETS["h100"]
    )
    with torch.inference_mode():
        runner.capture_graphs(shapes, lambda done: None)
    execute_model = runner.execute_model

    def execute_in_a_graph(inputs):
        assert any(shape.fits(inputs) for shape in shapes)
        execute_model(inputs)

    runner.execute_model = execute_in_a_graph


def greedy(count=12, **settings):
    return SamplingParams(
        **(dict(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0) | settings)
    )


def turn(text, images=()):
    parts = [{"type": "image_pil", "image_pil": image} for image in images]
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": text}] if images else text}
    ]


def logprobs_of(completion):
    return [
        step[token].logprob
        for step, token in zip(completion.logprobs, completion.token_ids, strict=True)
    ]


def prompt_logprobs_of(output):
    return [
        step[token].logprob
        for step, token in zip(output.prompt_logprobs, output.prompt_token_ids, strict=True)
        if step
    ]


def assert_same(output, expected, tolerance=1e-4):
    """`expected` is from `Oracle.greedy`, or from the record."""
    assert output.prompt_token_ids == expected.prompt_token_ids
    assert output.outputs[0].token_ids == expected.token_ids
    assert logprobs_of(output.outputs[0]) == pytest.approx(expected.logprobs, abs=tolerance)


def assert_error_within_twice(outputs, exact, peer, record_property):
    """Asserts that the error is at most twice the peer's.

    `exact` and `peer` are the oracle's scores of each output, in float32 and in 16 bits.
    """
    errors = {"prompt": [], "output": []}
    for output, *scores in zip(outputs, exact, peer, strict=True):
        reply = output.outputs[0]
        targets = torch.tensor(output.prompt_token_ids[1:] + reply.token_ids)[:, None]
        wanted, theirs = (each[:-1].gather(1, targets)[:, 0] for each in scores)
        both = (
            torch.stack([torch.tensor(prompt_logprobs_of(output) + logprobs_of(reply)), theirs])
            - wanted
        )
        errors["prompt"].append(both[:, : -len(reply.token_ids)])
        errors["output"].append(both[:, -len(reply.token_ids) :])
    for part, pieces in errors.items():
        ours, theirs = torch.cat(pieces, dim=1).square().mean(1).sqrt().tolist()
        record_property(f"{part} error ratio", round(ours / theirs, 2))
        assert ours <= 2 * theirs


def engine_of(llm):
    return llm._engine.core


def preempt_each_once(llm, monkeypatch):
    """Makes blocks run out for each request once it has begun its reply. Returns those so far."""
    scheduler = engine_of(llm).scheduler
    allocate_slots = scheduler.kv_cache.allocate_slots
    victims = set()

    def allocate_or_run_out(seq, num_new_tokens):
        is_decoding = (seq.num_computed_on_device or 0) > seq.num_prompt_tokens
        if seq in victims or not is_decoding:
            return allocate_slots(seq, num_new_tokens)
        if seq is scheduler.running[-1]:  # the newest is preempted first
            victims.add(seq)
        return False

    monkeypatch.setattr(scheduler.kv_cache, "allocate_slots", allocate_or_run_out)
    return victims


def assert_drained(llm):
    engine = engine_of(llm)
    manager = engine.scheduler.kv_cache
    assert not engine.has_work
    for pool in (manager.pool, getattr(manager, "state_pool", manager.pool)):
        assert pool.num_free_blocks == pool.num_usable_blocks
