"""Images, video and audio beside what transformers gave, as tests.support.record wrote it."""

import functools

import numpy as np
import pytest
import torch

from tests.support.engines import (
    assert_drained,
    assert_error_within_twice,
    assert_same,
    engine_of,
    greedy,
    preempt_each_once,
    small_llm,
    with_dense_snapshots,
)
from tests.support.media_cases import media_cases, width_first
from tests.support.oracle import Oracle
from tests.support.record import COUNT, TOO_OLD, compute, recorded
from tests.support.tiny import VISION_FAMILIES

pytestmark = [
    pytest.mark.parametrize("family", VISION_FAMILIES),
    pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning:transformers"),
]
RATES = ["half a second a step", "two thirds of a second a step", "five seconds a step"]
exact_oracle = functools.cache(Oracle)


@pytest.fixture(autouse=True)
def as_on_any_pillow():
    with width_first():
        yield


def prompts(family, names):
    return [media_cases(family)[name].prompt(family) for name in names]


def assert_as_recorded(output, family, name):
    try:
        assert_same(output, recorded(family)[name])
    except AssertionError as error:
        error.add_note(f"in the case {name!r}")
        raise


def check(llm, family, names=None):
    names = names or list(media_cases(family))
    outputs = llm.generate(prompts(family, names), greedy(COUNT))
    for name, output in zip(names, outputs, strict=True):
        assert_as_recorded(output, family, name)
    assert_drained(llm)
    return outputs


def test_tokens_and_positions(tiny, family):
    builder = small_llm(tiny(family), enforce_eager=True)._engine.prompts
    for name, case in media_cases(family).items():
        built, expected = builder.build(case.prompt(family)), recorded(family)[name]
        count = len(built.token_ids)
        assert list(built.token_ids) == expected.prompt_token_ids, name
        positions = (
            np.tile(np.arange(count), (3, 1)) if built.positions is None else built.positions
        )
        assert [
            [*axis, count + built.position_delta] for axis in positions.tolist()
        ] == expected.positions, name


def test_in_one_batch_and_again_from_the_prefix_cache(tiny, family):
    llm = small_llm(tiny(family), max_num_seqs=32, max_num_batched_tokens=4096, block_size=4)
    check(with_dense_snapshots(llm), family)
    for output in check(llm, family):
        assert output.num_cached_tokens == (len(output.prompt_token_ids) - 1) // 4 * 4


def test_through_chat(tiny, family):
    llm = small_llm(tiny(family))
    for name, case in media_cases(family).items():
        if not case.has_sound:
            (output,) = llm.chat(case.messages(), greedy(COUNT), mm_processor_kwargs=case.options)
            assert_as_recorded(output, family, name)


def test_in_chunks(tiny, family):
    check(small_llm(tiny(family), max_num_batched_tokens=23, enable_prefix_caching=False), family)


@pytest.mark.parametrize("caching", [False, True], ids=["recomputed", "cached"])
def test_preempted(tiny, family, caching, monkeypatch):
    llm = small_llm(
        tiny(family), enable_prefix_caching=caching, max_num_batched_tokens=101, block_size=4
    )
    victims = preempt_each_once(with_dense_snapshots(llm), monkeypatch)
    check(llm, family)
    assert engine_of(llm).scheduler.num_preemptions >= len(victims) == len(media_cases(family))


def test_the_prefix_cache_tells_frame_rates_apart(tiny, family):
    llm = with_dense_snapshots(small_llm(tiny(family), block_size=4))
    for name in RATES:
        check(llm, family, [name])


def test_a_checkpoint_and_processor_saved_by_transformers(tiny, tmp_path, family):
    oracle = exact_oracle(tiny(family))
    oracle.model.save_pretrained(tmp_path)
    oracle.processor.save(tmp_path)
    heard = ["every kind, with sound"] if family == "qwen2_5_omni" else []
    check(
        small_llm(tmp_path),
        family,
        ["ragged windows", "frames enlarged", "frames shrunk", "whole clip", *heard],
    )


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str
)
def test_16_bit_error_is_within_twice_that_of_transformers(tiny, family, dtype, record_property):
    """transformers is handed the recorded tokens and positions, so any version will do."""
    heard = ["audio with a ragged tail", "audio, video, image"] if family == "qwen2_5_omni" else []
    names = [
        "odd frame count",
        "sampled by count",
        "two thirds of a second a step",
        "video, image",
        *heard,
    ]
    outputs = small_llm(tiny(family), dtype=dtype).generate(
        prompts(family, names), greedy(32, prompt_logprobs=0)
    )
    scored = []
    for name, prompt, output in zip(names, prompts(family, names), outputs, strict=True):
        expected, reply = recorded(family)[name], output.outputs[0].token_ids
        positions = [
            axis[:-1] + [axis[-1] + step for step in range(len(reply))]
            for axis in expected.positions
        ]
        scored.append((prompt, expected.prompt_token_ids + reply, positions))
    peer = Oracle(tiny(family), dtype, "cuda" if torch.cuda.is_available() else "cpu")
    scores = (
        [oracle.score_at(*each) for each in scored] for oracle in (exact_oracle(tiny(family)), peer)
    )
    assert_error_within_twice(outputs, *scores, record_property)


@pytest.mark.skipif(TOO_OLD, reason="before 5.27, transformers gives video other positions")
def test_the_record_is_what_transformers_gives(tiny, family):
    for name, case in media_cases(family).items():
        now, then = compute(exact_oracle(tiny(family)), name, case), recorded(family)[name]
        assert vars(now) == vars(then) | dict(logprobs=pytest.approx(then.logprobs, abs=1e-4)), name
