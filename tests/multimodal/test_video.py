"""Which frames and audio a prompt gets, and at which positions, as worked out by hand."""

import base64
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.containers import audio_bytes, number_of, numbered_frames, tone, video_bytes
from tests.support.media_cases import RATE, frames, sound
from tests.support.oracle import picture
from tests.support.tiny import AUDIO, AUDIO_END, AUDIO_START, IMAGE, VIDEO, VISION_END, VISION_START
from turnout.multimodal.audio import AudioSource
from turnout.multimodal.video_decode import VideoFile

ONE_TOKEN = dict(min_pixels=28 * 28, max_pixels=28 * 28)


@pytest.fixture(scope="module")
def vl(make_builder):
    return make_builder(family="qwen2_5_vl")


@pytest.fixture(scope="module")
def omni(make_builder):
    return make_builder(family="qwen2_5_omni")


def build(builder, ids, options=None, **media):
    return builder.build(
        {"prompt_token_ids": ids, "multi_modal_data": media, "mm_processor_kwargs": options}
    )


def numbers(prompt):
    return [
        number_of(Image.fromarray(frame))
        for placeholder in prompt.placeholders
        for frame in placeholder.item.data
    ]


def digests(prompt):
    return [placeholder.item.digest for placeholder in prompt.placeholders]


def test_steps_a_thousand_seconds_apart_are_not_clamped(make_builder):
    builder = make_builder(family="qwen2_5_vl", max_length=128)
    prompt = build(builder, [1, VIDEO, 2], dict(ONE_TOKEN, fps=0.002), video=frames(4, 28, 28))
    assert prompt.positions.tolist() == [[0, 1, 2001, 2002], [0, 1, 1, 2002], [0, 1, 1, 2002]]
    assert prompt.position_delta == 1999


def test_seconds_are_multiplied_before_they_are_cut(vl):
    prompt = build(vl, [VIDEO], dict(ONE_TOKEN, fps=4), video=frames(8, 28, 28))
    assert prompt.positions[0].tolist() == [0, 1, 2, 3]


def test_a_position_that_float32_cannot_hold_is_refused(omni):
    with pytest.raises(
        ValueError, match=r"reach position 17,500,2\d\d in time, but the most is 16,777,216"
    ):
        build(omni, [VIDEO] * 200, dict(ONE_TOKEN, fps=2 / 3500), video=[frames(4, 28, 28)] * 200)


def test_each_step_of_qwen3_vl_follows_its_time(builder):
    prompt = build(builder, [VISION_START, VIDEO, VISION_END], dict(fps=1), video=frames(4, 32, 32))
    step = "<|vision_start|><|video_pad|><|vision_end|>"
    assert builder.tokenizer.decode(prompt.token_ids) == f"<0.5 seconds>{step}<2.5 seconds>{step}"


def test_a_video_and_its_sound_take_turns_of_two_seconds(omni):
    options = dict(ONE_TOKEN, use_audio_in_video=True)
    prompt = build(
        omni,
        [VISION_START, VIDEO, VISION_END],
        options,
        video=frames(6, 28, 28),
        audio=sound(3 * RATE),
    )
    turns = [VIDEO] * 2 + [AUDIO] * 50 + [VIDEO] + [AUDIO] * 25
    assert prompt.token_ids == [VISION_START, AUDIO_START, *turns, AUDIO_END, VISION_END]
    assert prompt.positions[0].tolist() == [0, 0, 1, 26, *range(1, 51), 51, *range(51, 76), 76, 76]


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({}, {}, [0, 5, 10, 15, 20, 25, 30, 35]),
        ({}, dict(fps=1), [0, 10, 20, 30]),
        ({}, dict(num_frames=2), [0, 20]),
        ({}, dict(max_frames=4), [0, 10, 20, 30]),
        ({}, dict(do_sample_frames=False), list(range(40))),
        (dict(media_io_kwargs={"video": {"num_frames": 4}}), dict(max_frames=8), [0, 10, 20, 30]),
        (dict(mm_processor_kwargs={"fps": 1}), dict(num_frames=2), [0, 20]),
    ],
)
def test_the_frames_that_are_taken_from_a_file(make_builder, settings, options, expected):
    video = video_bytes(numbered_frames(40), fps=10)
    taken = numbers(
        build(make_builder(family="qwen2_5_vl", **settings), [VIDEO], options, video=video)
    )
    assert taken == expected


def test_every_form_of_frames_gives_the_same_prompt(vl):
    from transformers.video_utils import VideoMetadata

    array = frames(4, 56, 84)
    images = list(map(Image.fromarray, array))
    floats = torch.from_numpy(array).permute(0, 3, 1, 2).float()
    forms = [
        array,
        [array],
        list(array),
        images,
        [images],
        floats,
        (array, None),
        [(array, dict(fps=2.0))],
    ]
    forms += [
        (array, VideoMetadata(total_num_frames=4, fps=2.0)),
        (array, dict(fps=30, frames_indices=[0, 15, 30, 45])),
    ]
    first, *others = [build(vl, [VIDEO], video=form) for form in forms]
    for other in others:
        assert digests(other) == digests(first)
        assert np.array_equal(other.positions, first.positions)


def test_media_io_kwargs_leave_decoded_frames_alone(vl, make_builder):
    other = make_builder(
        family="qwen2_5_vl", media_io_kwargs={"video": {"num_frames": 2, "fps": 0.5}}
    )
    usual, given = (build(builder, [VIDEO], video=frames(8, 56, 56)) for builder in (vl, other))
    assert np.array_equal(usual.positions, given.positions)


def test_a_file_s_frames_have_768_tokens_at_most_unless_more_are_asked_for(make_builder):
    builder = make_builder(family="qwen2_5_vl")
    clip_frames = numbered_frames(2, 896, 896)
    vision = builder.media.vision  # the published checkpoints allow this much
    vision = replace(vision, video=replace(vision.video, max_pixels=12_845_056))
    builder = replace(builder, media=replace(builder.media, vision=vision))
    file = video_bytes(clip_frames)
    cases = [(file, {}), (file, dict(max_pixels=1 << 20)), (clip_frames, {})]
    lengths = [
        len(build(builder, [VIDEO], options, video=video).token_ids) for video, options in cases
    ]
    assert lengths == [729, 1024, 1024]


def test_a_model_that_cannot_hear_refuses_a_video_s_sound(vl):
    with pytest.raises(
        ValueError, match="with use_audio_in_video, this model takes only text, images and videos"
    ):
        build(vl, [VIDEO], dict(use_audio_in_video=True), video=frames(2, 56, 56))


def test_every_form_of_a_sound_gives_the_same_prompt(omni):
    samples, rate = sound(5000)
    forms = [
        samples,
        (samples, rate),
        [(samples, rate)],
        [samples],
        samples.tolist(),
        (np.stack([samples] * 2), rate),
    ]
    assert (
        len({build(omni, [AUDIO], audio=form).placeholders[0].item.digest for form in forms}) == 1
    )


def test_a_long_video_shrinks_to_leave_room_in_the_context(make_builder):
    builder = make_builder(family="qwen2_5_omni", max_length=1000)
    video = video_bytes(numbered_frames(200), fps=2)
    for text in (1, 500):
        prompt = build(builder, [VIDEO] + [1] * text, video=video)
        assert 700 < len(prompt.token_ids) <= 900
        assert numbers(prompt)[-1] > 130  # it thins out, and is not cut short


def test_a_sound_track_is_heard_only_when_asked_for(omni):
    clip_frames = numbered_frames(20)
    with_sound = video_bytes(clip_frames, sound=tone(440, 2, 44100))
    silent = video_bytes(clip_frames)
    with_audio = dict(ONE_TOKEN, use_audio_in_video=True)
    assert build(omni, [1, VIDEO], with_audio, video=with_sound).token_ids.count(AUDIO) == 50
    assert build(omni, [1, VIDEO], ONE_TOKEN, video=with_sound).token_ids == [1, VIDEO, VIDEO]
    assert build(omni, [1, VIDEO], with_audio, video=silent).token_ids == [1, VIDEO, VIDEO]


def test_what_cannot_fit_is_refused_before_it_is_decoded(make_builder, monkeypatch):
    builder = make_builder(family="qwen2_5_omni", max_length=100)
    monkeypatch.delattr(VideoFile, "frames")
    monkeypatch.delattr(AudioSource, "decode")
    with pytest.raises(ValueError, match="125 of them for audio clips, but max_model_len is 100"):
        build(builder, [AUDIO], audio=audio_bytes(tone(440, 5, 44100), 44100, "flac"))
    with pytest.raises(
        ValueError, match="of them for videos, but max_model_len is 100; num_frames"
    ):
        build(builder, [VIDEO], dict(num_frames=8), video=video_bytes(numbered_frames(20)))


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (dict(video=0), "has a video, but limit_mm_per_prompt switches videos off"),
        (dict(audio=0), "has audio, but limit_mm_per_prompt switches audio clips off"),
        (dict(image=1), "has 2 images, but limit_mm_per_prompt allows 1"),
        (
            dict(video={"count": 1, "num_frames": 32}),
            "has 2 videos, but limit_mm_per_prompt allows 1",
        ),
        (
            dict(audio=2),
            "with use_audio_in_video, the prompt has 3 audio clips, "
            "but limit_mm_per_prompt allows 2",
        ),
    ],
)
def test_each_kind_has_its_own_limit(make_builder, limits, message):
    video = video_bytes(numbered_frames(4), sound=tone(440, 0.4, 44100))
    media = dict(image=[picture(56, 56)] * 2, video=[video] * 2, audio=[sound(4000)])
    ids = [IMAGE, IMAGE, VIDEO, VIDEO, AUDIO]
    with_audio = dict(ONE_TOKEN, use_audio_in_video=True)
    with pytest.raises(ValueError, match=message):
        build(
            make_builder(family="qwen2_5_omni", limit_mm_per_prompt=limits),
            ids,
            with_audio,
            **media,
        )
    exact = make_builder(family="qwen2_5_omni", limit_mm_per_prompt=dict(image=2, video=2, audio=3))
    assert build(exact, ids, with_audio, **media).token_ids.count(AUDIO_START) == 2


@pytest.mark.parametrize(
    ("ids", "options", "media", "message"),
    [
        ([1], {}, dict(video=frames(2, 28, 28)), r"1 video\(s\) but 0 <\|VIDEO\|>"),
        ([AUDIO], {}, {}, r"0 audio\(s\) but 1 <\|AUDIO\|>"),
        ([VIDEO], {}, dict(video=frames(769, 8, 8)), "769 frames, but max_frames is 768"),
        (
            [VIDEO],
            dict(num_frames=769),
            dict(video=frames(2, 8, 8)),
            "num_frames is 769, but max_frames is 768",
        ),
        ([VIDEO], dict(fps=0.0001), dict(video=frames(2, 8, 8)), "lasts over 7200 s"),
        ([VIDEO], dict(fps=0), dict(video=frames(2, 8, 8)), "above 0"),
        ([VIDEO], dict(fps=[1, 2]), dict(video=frames(2, 8, 8)), "2 values of fps, for 1 video"),
        (
            [VIDEO],
            dict(fps=1, num_frames=2),
            dict(video=frames(2, 8, 8)),
            "fps or num_frames, but not both",
        ),
        ([VIDEO], {}, dict(video=frames(2, 8, 8) / 255), "range from 0 to 255"),
        ([VIDEO], {}, dict(video=frames(2, 8, 8)[0]), r"must be \[frames, height, width, 3\]"),
        ([VIDEO], {}, dict(video=frames(0, 8, 8)), "it has no frames"),
        ([VIDEO], {}, dict(video=[picture(8, 8), b"junk"]), "frame 2 of video 1: it is damaged"),
        ([VIDEO], {}, dict(video=[Image.new("1", (8200, 4400))]), "more than 35,651,584 pixels"),
        (
            [VIDEO],
            dict(use_audio_in_video=True),
            dict(video=frames(2, 8, 8)),
            "video 1 needs its sound",
        ),
        (
            [VIDEO],
            dict(num_frames=2, do_sample_frames=False),
            dict(video=frames(2, 8, 8)),
            "takes every frame",
        ),
        (
            [VIDEO],
            {},
            dict(video=(frames(2, 8, 8), dict(do_sample_frames="false"))),
            "must be True or False",
        ),
        (
            [VIDEO],
            {},
            dict(
                video=(
                    frames(2, 8, 8),
                    dict(fps=1e-300, total_num_frames=1e300, frames_indices=[0, 0]),
                )
            ),
            "rate must be",
        ),
        (
            [VIDEO],
            {},
            dict(video=list(torch.zeros(2, 8, 8, 3, dtype=torch.bfloat16))),
            "frame 1 of video 1: .*BFloat16",
        ),
        (
            [AUDIO],
            {},
            dict(audio=np.full(4000, 9000.0)),
            "floats must range from -1 to 1, but these reach 9000",
        ),
        ([AUDIO], {}, dict(audio=sound(320)), "audio 1: at 0.020 s it is too short"),
        ([AUDIO], {}, dict(audio=sound(30 * RATE + 1)), "longer than 30 seconds"),
    ],
)
def test_bad_media_get_one_clear_line(omni, ids, options, media, message):
    with pytest.raises(ValueError, match=message) as caught:
        build(omni, ids, options, **media)
    assert "\n" not in str(caught.value)


def test_a_browser_s_data_url_may_list_codecs(vl):
    data = base64.b64encode(video_bytes(numbered_frames(4), "webm")).decode()
    part = {
        "type": "video_url",
        "video_url": {"url": f"data:video/webm;codecs=vp9,opus;base64,{data}"},
    }
    assert numbers(vl.chat([{"role": "user", "content": [part]}])) == [0, 1, 2, 3]


def test_a_string_among_a_message_s_frames_is_never_a_path(vl, tmp_path):
    path = tmp_path / "frame.png"
    picture(56, 56).save(path)
    for frames_given in ([str(path)], ([str(path)], {}), [[str(path)]]):
        with pytest.raises(ValueError, match="URL must start with data: or file:"):
            vl.chat([{"role": "user", "content": [{"type": "video", "video": frames_given}]}])
    num_video_tokens = vl.chat(
        [{"role": "user", "content": [{"type": "video", "video": [path]}]}]
    ).token_ids.count(VIDEO)
    assert num_video_tokens == 4
