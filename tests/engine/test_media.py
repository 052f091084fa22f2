"""What reaches the towers, and how often."""

import numpy as np
import pytest

from tests.support.containers import audio_bytes, numbered_frames, tone, video_bytes
from tests.support.engines import assert_drained, assert_same, engine_of, greedy, small_llm, turn
from tests.support.media_cases import RATE, Case, frames, sound
from tests.support.oracle import Oracle, picture
from tests.support.tiny import QWEN3_VISION, VIDEO, VISION_FAMILIES
from turnout.models.audio import AudioTower
from turnout.models.vision import VisionTower
from turnout.platforms.host import HostMemory

SMALL = dict(min_pixels=4 * 28 * 28, max_pixels=16 * 28 * 28)


@pytest.fixture
def passes(monkeypatch):
    """The arrays that each pass of a tower is given."""
    seen = []
    for tower in (VisionTower, AudioTower):

        def call(self, pieces, device, run=tower.__call__):
            seen.append(pieces)
            return run(self, pieces, device)

        monkeypatch.setattr(tower, "__call__", call)
    return seen


def started(passes, folder, **settings):
    llm = small_llm(folder, enable_prefix_caching=False, **settings)
    passes.clear()  # of a GPU's warm-up
    return llm


def test_images_share_a_pass_as_bytes_and_a_repeated_one_skips_it(tiny, passes):
    llm = started(passes, tiny("qwen3_vl"))
    chats = [
        turn("A", [picture(64, 96, 1), picture(128, 64, 2)]),
        turn("B", [picture(64, 96, 1), picture(64, 64, 3)]),
    ]
    first = llm.chat(chats, greedy(3))
    assert [[piece.shape for piece in each] for each in passes] == [
        [(1, 64, 96, 3), (1, 128, 64, 3), (1, 64, 64, 3)]
    ]
    assert {piece.dtype for piece in passes[0]} == {np.dtype(np.uint8)}
    again = llm.chat(chats, greedy(3))
    assert len(passes) == 1
    assert [each.outputs[0].token_ids for each in again] == [
        each.outputs[0].token_ids for each in first
    ]


def test_a_piece_that_takes_several_steps_is_encoded_once(tiny, passes):
    llm = started(passes, tiny("qwen2_5_omni"), max_num_batched_tokens=7, mm_processor_kwargs=SMALL)
    case = Case(picture(112, 112), [frames(10, 112, 112), sound(5 * RATE)], "Hi", fps=3)
    llm.generate(case.prompt("qwen2_5_omni"), greedy(1))
    pieces = [piece.tobytes() for each in passes for piece in each]
    assert len(pieces) == len(set(pieces)) == 1 + 5 + 3


def test_passes_and_kept_features_stay_within_their_memory(tiny, passes):
    llm = started(passes, tiny("qwen2_5_vl"), max_num_batched_tokens=200, mm_processor_kwargs=SMALL)
    encoder = engine_of(llm).runner.media_encoder
    encoder.max_batch_tokens = 40
    llm.generate(Case(frames(60, 112, 112), "Hi").prompt("qwen2_5_vl"), greedy(1))
    assert max(map(len, passes)) == 2
    assert sum(map(len, passes)) == 30
    held = sum(
        each.untyped_storage().nbytes() // each[:, 0].nbytes for each in encoder._cache.values()
    )
    assert encoder.max_cached_tokens - 16 < held <= encoder.max_cached_tokens == 200


def test_a_position_far_beyond_the_model_s_length_is_computed(tiny):
    folder = tiny("qwen2_5_vl", max_position_embeddings=128)
    prompt = Case(frames(4, 56, 56), "When?", fps=0.002).prompt("qwen2_5_vl")
    (output,) = small_llm(folder, max_model_len=128).generate(prompt, greedy(1))
    before = output.prompt_token_ids.index(VIDEO)
    video = [
        [before + time, before + row, before + column]
        for time in (0, 2000)
        for row in (0, 1)
        for column in (0, 1)
    ]
    after = range(before + 2001, before + 2001 + len(output.prompt_token_ids) - before - 8)
    positions = np.array(
        [[n] * 3 for n in range(before)] + video + [[n] * 3 for n in after]
    ).T.tolist()
    scores = Oracle(folder).score_at(prompt, output.prompt_token_ids, positions)[-1]
    (token,), (step,) = output.outputs[0].token_ids, output.outputs[0].logprobs
    assert (token, step[token].logprob) == (
        scores.argmax(),
        pytest.approx(scores.max().item(), abs=1e-3),
    )


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_real_video_files_of_each_kind(tiny, family):
    film = numbered_frames(20, 64, 128)
    files = {
        **{kind: video_bytes(film, kind) for kind in ("mp4", "webm", "gif")},
        "rotated": video_bytes(film, rotation=90),
        "variable rate": video_bytes(film[:5], times=[0, 0.1, 0.2, 1.5, 1.9]),
        "one frame": video_bytes(film[:1]),
    }
    llm = small_llm(tiny(family), mm_processor_kwargs=SMALL)
    chats = [
        [{"role": "user", "content": [{"type": "video", "video": each}]}] for each in files.values()
    ]
    outputs = dict(zip(files, llm.chat(chats, greedy(2)), strict=True))
    tokens = {name: output.prompt_token_ids.count(VIDEO) for name, output in outputs.items()}
    step = 8 if family in QWEN3_VISION else 10  # 2 by 4 tokens of 32 pixels, or 2 by 5 of 28
    assert tokens == dict.fromkeys(files, 2 * step) | {"one frame": step}
    assert (
        llm._engine.prompts.chat(chats[3]).placeholders[0].item.data.shape[1] > 100
    )  # upright, so tall
    assert {len(output.outputs[0].token_ids) for output in outputs.values()} == {2}
    with pytest.raises(ValueError, match="prompt at index 1: cannot use video 1: it is cut short"):
        llm.chat(
            [
                chats[0],
                [{"role": "user", "content": [{"type": "video", "video": files["mp4"][:-200]}]}],
            ]
        )
    assert_drained(llm)


def test_a_lossless_audio_file_gives_what_transformers_gives_for_its_samples(tiny, tmp_path):
    left, right = (np.round(tone(hertz, 1.3, RATE) * 2**14) / 2**14 for hertz in (440, 1500))
    llm, prompt = (
        small_llm(tiny("qwen2_5_omni")),
        Case(((left + right) / 2, RATE), "Hear?").prompt("qwen2_5_omni"),
    )
    expected = Oracle(tiny("qwen2_5_omni")).greedy(prompt, count=4)
    for kind in ("wav", "flac"):
        (path := tmp_path / f"a.{kind}").write_bytes(
            audio_bytes(np.stack([left, right]), RATE, kind)
        )
        assert_same(
            llm.generate(prompt | {"multi_modal_data": {"audio": path}}, greedy(4))[0], expected
        )


def test_a_call_whose_media_would_fill_the_memory_is_refused(tiny, monkeypatch):
    llm, same = small_llm(tiny("qwen3_vl")), picture(256, 256)
    monkeypatch.setattr(
        "turnout.llm.host_memory", lambda: HostMemory(2 << 20, 4 << 20)
    )  # five images fit in half
    with pytest.raises(ValueError, match="index 5: the call's decoded media take over 1 MiB"):
        llm.chat([turn("Hi", [picture(256, 256, seed)]) for seed in range(8)])
    assert len(llm.chat([turn("Hi", [same])] * 8, greedy(1))) == 8
