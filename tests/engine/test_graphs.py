"""A step that is padded to a graph's size gives what it gives when it is launched as it is."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.support.engines import (
    PICTURES,
    engine_of,
    greedy,
    logprobs_of,
    prompt_logprobs_of,
    small_llm,
    turn,
)
from tests.support.kernels import CPU
from turnout.engine.graphs import Dimensions, Graphs, decode_sizes, mixed_sizes
from turnout.ops.attention.op import PagedSequences
from turnout.platforms.device import CudaDevice
from turnout.platforms.presets import PRESETS


def with_host_lengths(table, seq_lens, cu_seqlens):
    return PagedSequences(
        table, seq_lens, cu_seqlens, seq_lens.tolist(), cu_seqlens.diff().tolist()
    )


def with_graphs(folder, monkeypatch):
    """On a CPU a replay runs the step again, and attention is told the lengths that the buffers then hold."""
    kernels = "" if torch.cuda.is_available() else "attention=reference"
    llm = small_llm(
        folder, enforce_eager=True, max_num_seqs=20, max_num_batched_tokens=48, kernels=kernels
    )
    runner, layout = engine_of(llm).runner, engine_of(llm).scheduler.tables.layout
    if not torch.cuda.is_available():
        monkeypatch.setattr(
            runner.device, "capture", lambda run, share: SimpleNamespace(replay=run)
        )
        monkeypatch.setattr("turnout.engine.graphs.PagedSequences", with_host_lengths)
    axes = len(llm._engine.setup.model.rope.sections) or 1
    with torch.inference_mode():
        runner.capture(
            [2, 4], [16, 48], Dimensions(axes, len(layout.windows), 64, 20), lambda done: None
        )
    return llm


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert logprobs_of(ours.outputs[0]) == pytest.approx(
            logprobs_of(theirs.outputs[0]), abs=1e-4
        )
        if theirs.prompt_logprobs:
            assert prompt_logprobs_of(ours) == pytest.approx(prompt_logprobs_of(theirs), abs=1e-4)


def test_prompts_beside_decodes_with_two_groups_of_layers(tiny, monkeypatch):
    prompts = [[5, 6, 7], list(range(10, 70)), list(range(80, 89))]
    params = [greedy(3), greedy(2), greedy(2, prompt_logprobs=0)]
    llm = with_graphs(tiny("gpt_oss"), monkeypatch)
    monkeypatch.setattr(
        engine_of(llm).runner, "_paged", Mock(side_effect=AssertionError("no graph took the step"))
    )
    assert_alike(
        llm.generate(prompts, params),
        small_llm(tiny("gpt_oss"), enforce_eager=True).generate(prompts, params),
    )


def test_an_image_leaves_nothing_behind_for_the_text_that_follows(tiny, monkeypatch):
    llm, eager = (
        with_graphs(tiny("qwen3_vl"), monkeypatch),
        small_llm(tiny("qwen3_vl"), enforce_eager=True),
    )
    for messages in (turn("Hi", PICTURES[2:]), turn("Hello there")):
        assert_alike(llm.chat(messages, greedy(1)), eager.chat(messages, greedy(1)))


def test_a_graph_takes_only_what_it_has_room_for():
    def takes(mixed, tokens, prompts, spans=()):
        graphs = Graphs(CPU, [16, 64], 1, Dimensions(1, 1, 4, 8).block_tables(CPU), mixed)
        prefill = SimpleNamespace(seq_lens=[2] * prompts) if prompts else None
        return graphs.takes(SimpleNamespace(token_ids=[0] * tokens, prefill=prefill, spans=spans))

    assert [takes(True, 64, 14), takes(True, 65, 1), takes(True, 30, 15)] == [True, False, False]
    assert [takes(False, 8, 0), takes(False, 8, 1), takes(False, 1, 0, spans=["a token"])] == [
        True,
        False,
        False,
    ]


def test_sizes_end_at_the_limits():
    assert decode_sizes(20, PRESETS["h100"]) == [1, 2, 4, 8, 16, 20]
    assert mixed_sizes(2048, PRESETS["h100"]) == [16, 32, 64, 96, 128, 192, 256]
    assert [mixed_sizes(tokens, PRESETS["h100"])[-1] for tokens in (5, 100, 1 << 20)] == [
        5,
        16,
        1024,
    ]
    assert mixed_sizes(2048, PRESETS["cpu"]) == []


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_vl"])
def test_kernels_that_overlap_give_the_bits_that_they_give_one_at_a_time(tiny, monkeypatch, family):
    """A tiny model's kernels are so short that in a graph many overlap, but from Python each ends before the next."""

    def run():
        llm = small_llm(tiny(family), dtype="bfloat16", enable_prefix_caching=False)
        batches = ([list(range(3, 3 + 29 * n)) for n in range(1, count + 1)] for count in (1, 2, 8))
        return [
            logprobs_of(each.outputs[0])
            for prompts in batches
            for each in llm.generate(prompts, greedy(60))
        ]

    chained = run()
    monkeypatch.setattr(
        CudaDevice, "capture", lambda device, run, share: SimpleNamespace(replay=run)
    )
    assert run() == chained
