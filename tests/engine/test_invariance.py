"""A request's result does not depend on how the engine happens to schedule it."""

import functools

import pytest
from PIL import Image

from tests.support.cases import exhaustive
from tests.support.engines import (
    PICTURES,
    SLIDING,
    TEXTS,
    assert_drained,
    assert_same,
    cramped,
    engine_of,
    greedy,
    logprobs_of,
    small_llm,
    turn,
)
from tests.support.oracle import Oracle, picture
from tests.support.processes import run_python
from turnout import SamplingParams
from turnout.multimodal.image import ImageSource

MODELS = {
    "gpt-oss": ("gpt_oss", {}),
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "sliding": ("qwen2", SLIDING),
    "images": ("qwen3_vl", {}),
}
COUNT = 24
OVERLAP = pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])


@functools.cache
def expected_for(folder, images):
    cases = [(text, PICTURES[index:] if images else []) for index, text in enumerate(TEXTS)]
    oracle = Oracle(folder)
    return [turn(*case) for case in cases], [oracle.greedy(*case, count=COUNT) for case in cases]


@pytest.fixture(params=MODELS)
def model(request, tiny):
    family, changes = MODELS[request.param]
    folder = tiny(family, **changes)
    return folder, *expected_for(folder, family == "qwen3_vl")


def check(llm, chats, expected):
    outputs = llm.chat(chats, greedy(COUNT))
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same(output, wanted)
    assert_drained(llm)
    return outputs


def test_alone(model):
    folder, chats, expected = model
    check(small_llm(folder, max_num_seqs=1, enable_prefix_caching=False), chats, expected)


@OVERLAP
@pytest.mark.parametrize("chunk", [exhaustive(4), 37])
def test_in_chunks(model, chunk, overlap):
    folder, chats, expected = model
    check(
        small_llm(folder, max_num_batched_tokens=chunk, async_scheduling=overlap), chats, expected
    )


def test_from_the_prefix_cache(model):
    folder, chats, expected = model
    llm = small_llm(folder, block_size=4)
    assert check(llm, chats, expected)[0].num_cached_tokens == 0
    for output in check(llm, chats, expected):
        assert output.num_cached_tokens == (len(output.prompt_token_ids) - 1) // 4 * 4
    llm.reset_prefix_cache()
    assert llm.chat(chats[0], greedy(1))[0].num_cached_tokens == 0


@OVERLAP
@pytest.mark.parametrize("caching", [exhaustive(False), True], ids=["recomputed", "cached"])
def test_preempted(model, caching, overlap):
    folder, chats, expected = model
    tokens = max(len(each.prompt_token_ids) for each in expected) + COUNT + 4
    llm = cramped(
        folder,
        tokens,
        enable_prefix_caching=caching,
        async_scheduling=overlap,
        max_num_batched_tokens=19,
    )
    windows = engine_of(llm).scheduler.kv_cache.spec.windows
    if windows[-1]:  # its sliding layers need far less
        tokens = tokens * windows.count(None) // len(windows) + tokens // 4
        llm = cramped(
            folder,
            tokens,
            enable_prefix_caching=caching,
            async_scheduling=overlap,
            max_num_batched_tokens=7,
        )
    check(llm, chats * 2, expected * 2)
    assert engine_of(llm).stats().num_preemptions


def test_the_prefix_cache_tells_images_apart(tiny):
    llm, oracle = small_llm(tiny("qwen3_vl"), block_size=4), Oracle(tiny("qwen3_vl"))
    first = picture(64, 192, seed=5)
    same_bytes = Image.frombytes("RGB", (64, 192), first.tobytes())
    for image in (first, picture(64, 192, seed=6), same_bytes):
        (output,) = llm.chat(turn(TEXTS[0], [image]), greedy(4))
        assert_same(output, oracle.greedy(TEXTS[0], [image], count=4))
        assert output.num_cached_tokens <= 4  # the text before the image
    (output,) = llm.chat(turn(TEXTS[1], [first]), greedy(4))
    assert_same(output, oracle.greedy(TEXTS[1], [first], count=4))
    assert (
        output.num_cached_tokens == 20
    )  # seven tokens of text, twelve of the image, and its end mark


def test_a_seeded_request_ignores_its_company(tiny):
    penalties = dict(repetition_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.2)
    params = SamplingParams(
        seed=7, top_p=0.95, max_tokens=40, ignore_eos=True, logprobs=0, **penalties
    )
    alone = small_llm(tiny("qwen3")).generate(TEXTS[0], params)[0].outputs[0]
    others = [
        (f"request {n}", SamplingParams(max_tokens=9 * n, ignore_eos=True, presence_penalty=n % 2))
        for n in range(1, 8)
    ]
    for place, chunk, overlap in [(0, 512, True), (3, 5, True), (7, 16, False)]:
        llm = cramped(tiny("qwen3"), 100, max_num_batched_tokens=chunk, async_scheduling=overlap)
        prompts, settings = zip(*others[:place], (TEXTS[0], params), *others[place:], strict=True)
        reply = llm.generate(prompts, settings)[place].outputs[0]
        assert reply.token_ids == alone.token_ids
        assert logprobs_of(reply) == pytest.approx(logprobs_of(alone), abs=1e-4)
        assert engine_of(llm).stats().num_preemptions


def test_two_engines_share_a_process(tiny):
    engines = [
        (small_llm(tiny(family)), *expected_for(tiny(family), False))
        for family in ("llama", "qwen3")
    ]
    for llm, chats, expected in engines * 2:
        check(llm, chats, expected)


def test_an_image_is_decoded_once_for_all_the_prompts_of_a_call(tiny, monkeypatch):
    llm, decoded, decode = small_llm(tiny("qwen3_vl")), [], ImageSource.decode
    monkeypatch.setattr(
        ImageSource, "decode", lambda source: decoded.append(source._source) or decode(source)
    )
    chats, expected = expected_for(tiny("qwen3_vl"), True)
    check(llm, chats, expected)
    assert sorted(map(id, decoded)) == sorted(map(id, PICTURES))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "eager"), [("qwen3_vl", False), ("qwen3_vl", True), ("qwen2_5_omni", False)]
)
def test_nothing_is_compiled_once_the_engine_is_ready(tiny, family, eager):
    script = f"""
import triton
from tests.support.engines import PICTURES, greedy, small_llm, turn
from tests.support.media_cases import media_cases
llm = small_llm({str(tiny(family))!r}, dtype="bfloat16", max_num_seqs=40, enforce_eager={eager})
triton.knobs.runtime.jit_cache_hook = lambda **compiled: print(compiled["repr"])
llm.generate([[65] * length for length in (1, 17, 513, 17)], greedy(3, temperature=1, top_p=0.5))
chats = [turn("x" * n, PICTURES[: n % 4]) for n in range(1, 60)]
llm.chat(chats, [greedy(n, logit_bias={{n: 1}}) for n in range(1, 60)])
for case in media_cases({family!r}).values():
    llm.generate(case.prompt({family!r}), greedy(2))
"""
    done = run_python("-c", script)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
