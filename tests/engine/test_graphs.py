"""A step that is padded to a graph's size gives what it gives when it runs eagerly."""

from types import SimpleNamespace

import pytest

from tests.support.engines import (
    PICTURES,
    greedy,
    logprobs_of,
    prompt_logprobs_of,
    small_llm,
    turn,
    use_gpu_graph_shapes,
)
from tests.support.fake_runner import FakeEngine
from turnout.engine.graphs import GraphShape, decode_graph_shapes, mixed_graph_shapes
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.platforms.device import CudaDevice
from turnout.platforms.presets import PRESETS
from turnout.prompts.prompt import Prompt

H100 = PRESETS["h100"]


def eager_and_graphed(folder, run):
    """Returns what `run` gives eagerly, and with the graphs of a GPU."""
    llm = small_llm(folder, enforce_eager=True, max_num_seqs=20, max_num_batched_tokens=48)
    expected = run(llm)
    llm.reset_prefix_cache()

    use_gpu_graph_shapes(llm)
    return expected, run(llm)


def assert_alike(expected, found):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert logprobs_of(ours.outputs[0]) == pytest.approx(
            logprobs_of(theirs.outputs[0]), abs=1e-4
        )
        if theirs.prompt_logprobs:
            assert prompt_logprobs_of(ours) == pytest.approx(prompt_logprobs_of(theirs), abs=1e-4)


def test_prefills_beside_decodes_with_two_groups_of_layers(tiny):
    prompts = [[5, 6, 7], list(range(10, 70)), list(range(80, 89))]
    params = [greedy(9), greedy(2), greedy(2, prompt_logprobs=0)]
    assert_alike(*eager_and_graphed(tiny("gpt_oss"), lambda llm: llm.generate(prompts, params)))


def test_an_image_leaves_nothing_behind_for_the_text_that_follows(tiny):
    def run(llm):
        chats = (turn("Hi", PICTURES[2:]), turn("Hello there"))
        return [llm.chat(messages, greedy(3))[0] for messages in chats]

    assert_alike(*eager_and_graphed(tiny("qwen3_vl"), run))


def first_step(*prompts):
    engine = FakeEngine(200, max_num_batched_tokens=128, max_num_seqs=32)
    for prompt in prompts:
        engine.add(prompt)
    engine.run(max_steps=1)
    return engine.runner.inputs


def test_a_mixed_graph_keeps_two_of_its_prefills_for_padding():
    shape = GraphShape(num_tokens=64, num_decodes=32, num_prefills=5)
    assert shape.fits(first_step([1, 1], [2, 2], [3] * 59, [4]))
    assert not shape.fits(first_step([1] * 65))
    assert not shape.fits(first_step([1, 1], [2, 2], [3, 3], [4, 4]))


def test_a_decode_graph_takes_no_prefill_and_no_media():
    shape = GraphShape(num_tokens=2, num_decodes=2, num_prefills=0)
    image = Placeholder(MediaItem("vision", None, 1, b"image"), 0, 1)
    assert shape.fits(first_step([1], [2]))
    assert not shape.fits(first_step([1, 2]))
    assert not shape.fits(first_step(Prompt([1], placeholders=(image,))))


@pytest.mark.parametrize("max_num_seqs", [1, 20, 256, 500])
def test_every_batch_of_decodes_has_a_graph_with_little_padding(max_num_seqs):
    sizes = [shape.num_decodes for shape in decode_graph_shapes(max_num_seqs, H100)]
    assert sizes[-1] == max_num_seqs
    for count in range(1, max_num_seqs + 1):
        assert next(size for size in sizes if size >= count) < min(2 * count, count + 16)


def test_mixed_graphs_take_an_eighth_of_a_step_within_limits():
    largest = [mixed_graph_shapes(count, 8, H100)[-1] for count in (5, 100, 2048, 1 << 20)]
    assert [shape.num_tokens for shape in largest] == [5, 16, 256, 1024]
    assert mixed_graph_shapes(2048, 8, PRESETS["cpu"]) == []


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_vl"])
def test_kernels_that_overlap_give_the_bits_that_they_give_one_at_a_time(tiny, monkeypatch, family):
    """A tiny model's kernels are so short that many overlap in a graph, and none from Python."""

    def run():
        llm = small_llm(tiny(family), dtype="bfloat16", enable_prefix_caching=False)
        batches = ([list(range(3, 3 + 29 * n)) for n in range(1, count + 1)] for count in (1, 2, 8))
        return [
            logprobs_of(output.outputs[0])
            for prompts in batches
            for output in llm.generate(prompts, greedy(60))
        ]

    captured = run()
    monkeypatch.setattr(CudaDevice, "capture", lambda device, run, _: SimpleNamespace(replay=run))
    assert run() == captured
