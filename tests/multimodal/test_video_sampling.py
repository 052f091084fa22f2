"""What the user sets for a video is honoured or refused. Only the rest shrinks, with a log line."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.support.containers import numbered_frames, tone, video_bytes
from tests.support.tiny import IMAGE, VIDEO
from turnout.prompts.builder import PromptTooLongError

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "qwen2_5_omni"]
FRAMES = numbered_frames(40, 336, 448)  # a step is 140 to 192 tokens
SMALL = numbered_frames(800, 8, 8)
ONE_TOKEN = dict(min_pixels=28 * 28, max_pixels=28 * 28)


@pytest.fixture(scope="module")
def clip():
    """Twenty seconds, at the default rate of sampling."""
    return video_bytes(FRAMES, fps=2)


@pytest.fixture(scope="module")
def roomy_builder(make_builder):
    """Makes builders that allow frames as large as the published checkpoints do."""

    def make(family, max_length, total_pixels=24576 * 32**2, **settings):
        builder = make_builder(family=family, max_length=max_length, **settings)
        vision = builder.media.vision
        video = replace(vision.video, max_pixels=1 << 20)
        if video.total_pixels:
            video = replace(video, total_pixels=(4096, total_pixels))
        return replace(builder, media=replace(builder.media, vision=replace(vision, video=video)))

    return make


def build(builder, videos, **options):
    prompt = {"prompt_token_ids": [VIDEO] * len(videos), "multi_modal_data": {"video": videos}}
    return builder.build(prompt | {"mm_processor_kwargs": options})


def frames_of(prompt):
    return sum(len(placeholder.item.data) for placeholder in prompt.placeholders)


def area_of(placeholder):
    return placeholder.item.data.shape[1] * placeholder.item.data.shape[2]


@pytest.mark.parametrize("family", FAMILIES)
def test_open_settings_shrink_with_a_log_line(roomy_builder, clip, family, caplog):
    assert frames_of(build(roomy_builder(family, 8192), [clip])) == 40
    assert not caplog.messages
    prompt = build(roomy_builder(family, 1000), [clip])
    assert len(prompt.token_ids) <= 800 and frames_of(prompt) < 40
    (line,) = caplog.messages
    assert line.startswith("video 1 shrinks to fit the context, from 40 frames of 448x3")
    assert f"to {frames_of(prompt)} frames of" in line


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, dict(fps=2)),
        ({}, dict(fps=[2])),
        ({}, dict(num_frames=40)),
        ({}, dict(max_frames=40)),
        ({}, dict(do_sample_frames=False)),
        (dict(mm_processor_kwargs=dict(fps=2)), {}),
        (dict(mm_processor_kwargs=dict(max_frames=40)), {}),
        (dict(media_io_kwargs=dict(video=dict(fps=2))), {}),
        (dict(media_io_kwargs=dict(video=dict(num_frames=40))), {}),
    ],
)
def test_a_count_of_frames_that_the_user_set_is_kept_or_refused(
    roomy_builder, clip, family, settings, options
):
    with pytest.raises(
        PromptTooLongError,
        match=r"\d+ of them for videos, but max_model_len is 1000; .* these 40 frames",
    ):
        build(roomy_builder(family, 1000, **settings), [clip], **options)
    prompt = build(roomy_builder(family, 2700, **settings), [clip], **options)
    assert frames_of(prompt) == 40 and area_of(prompt.placeholders[0]) < 336 * 448


def test_decoded_frames_that_are_sampled_keep_an_explicit_fps_too(roomy_builder):
    builder = roomy_builder("qwen3_vl", 1000)
    video = (FRAMES, dict(fps=2.0))
    assert frames_of(build(builder, [video])) < 40
    with pytest.raises(PromptTooLongError):
        build(builder, [video], fps=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_max_pixels_keeps_the_size_and_leaves_the_count_to_shrink(roomy_builder, clip, family):
    whole = build(roomy_builder(family, 8192), [clip], max_pixels=140_000)
    builder = roomy_builder(family, 1000)
    shrunk = build(builder, [clip], max_pixels=140_000)
    assert area_of(shrunk.placeholders[0]) == area_of(whole.placeholders[0])
    assert frames_of(shrunk) < 40
    with pytest.raises(PromptTooLongError):
        build(roomy_builder(family, 2000), [clip], max_pixels=140_000, fps=2)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("min_pixels", [70_000, 101_000, 123_456])
def test_frames_never_shrink_below_min_pixels(roomy_builder, clip, family, min_pixels):
    prompt = build(roomy_builder(family, 1000), [clip], min_pixels=min_pixels)
    assert area_of(prompt.placeholders[0]) >= min_pixels and len(prompt.token_ids) <= 800


def test_the_model_s_limit_on_a_whole_video_is_logged_under_max_pixels_and_yields_to_min_pixels(
    roomy_builder, clip, caplog
):
    builder = roomy_builder("qwen3_vl", 8192, total_pixels=40 * 20_000)
    assert area_of(build(builder, [clip], min_pixels=100_000).placeholders[0]) >= 100_000
    assert not caplog.messages
    assert area_of(build(builder, [clip], max_pixels=100_000).placeholders[0]) <= 20_000
    assert "under max_pixels, to keep to the model's limit on a whole video" in caplog.text


def test_a_request_s_min_pixels_overrules_the_model_s_max_pixels(roomy_builder):
    builder = roomy_builder("qwen2_5_vl", 8192)
    min_pixels = 100 * 28**2
    assert builder.media.vision.max_pixels < min_pixels
    prompt = {
        "prompt_token_ids": [IMAGE],
        "multi_modal_data": {"image": Image.new("RGB", (56, 56))},
    }
    (placeholder,) = builder.build(
        prompt | {"mm_processor_kwargs": dict(min_pixels=min_pixels)}
    ).placeholders
    assert area_of(placeholder) == min_pixels


def test_a_video_that_cannot_shrink_takes_room_from_one_that_can(roomy_builder, clip):
    prompt = build(roomy_builder("qwen2_5_omni", 2600), [FRAMES[:24], clip])
    assert len(prompt.token_ids) <= 2080
    assert 24 < frames_of(prompt) < 64


def test_a_short_video_leaves_its_room_to_a_long_one(roomy_builder, clip, caplog):
    prompt = build(roomy_builder("qwen2_5_vl", 5200), [FRAMES[:2], clip])
    assert len(prompt.token_ids) == 21 * 192 and not caplog.messages


def test_each_video_keeps_its_own_fps(roomy_builder, clip):
    assert frames_of(build(roomy_builder("qwen2_5_vl", 2600), [clip, clip], fps=[2, 0.5])) == 50


def test_the_model_s_max_frames_thins_out_only_its_own_fps(make_builder, caplog):
    builder = make_builder(family="qwen2_5_vl")
    video = video_bytes(SMALL, fps=2)
    with pytest.raises(
        ValueError, match="800 frames at an fps of 2, but the engine's max_frames is 768"
    ):
        build(builder, [video], fps=2, **ONE_TOKEN)
    with pytest.raises(ValueError, match="the engine's max_frames is 768"):
        build(builder, [video], fps=2, max_frames=1000, **ONE_TOKEN)
    assert not caplog.messages
    assert frames_of(build(builder, [video], **ONE_TOKEN)) == 768
    assert caplog.messages == [
        "video 1 has 800 frames at an fps of 2, and max_frames leaves 768 of them"
    ]


@pytest.mark.parametrize(
    "settings",
    [
        dict(mm_processor_kwargs=dict(max_frames=8)),
        dict(media_io_kwargs=dict(video=dict(num_frames=8))),
    ],
)
def test_the_engine_s_max_frames_does_not_thin_out_a_request_s_fps(make_builder, settings):
    builder = make_builder(family="qwen2_5_vl", **settings)
    video = video_bytes(SMALL[:20], fps=2)
    assert frames_of(build(builder, [video])) == 8
    with pytest.raises(
        ValueError, match="10 frames at an fps of 1, but the engine's max_frames is 8"
    ):
        build(builder, [video], fps=1)
    assert frames_of(build(builder, [video], fps=1, max_frames=6)) == 6


def test_a_max_frames_beside_an_fps_thins_it_out_with_a_log_line(make_builder, caplog):
    builder = make_builder(
        family="qwen2_5_vl", media_io_kwargs=dict(video=dict(fps=1, num_frames=4))
    )
    assert frames_of(build(builder, [video_bytes(SMALL[:20], fps=2)])) == 4
    assert caplog.messages == [
        "video 1 has 10 frames at an fps of 1, and max_frames leaves 4 of them"
    ]


@pytest.mark.parametrize("options", [dict(num_frames=10), dict(fps=1)])
def test_a_request_s_count_overrules_the_engine_s_do_sample_frames(make_builder, options):
    builder = make_builder(family="qwen2_5_vl", mm_processor_kwargs=dict(do_sample_frames=False))
    assert frames_of(build(builder, [video_bytes(SMALL[:20], fps=2)], **options)) == 10


def test_a_num_frames_that_is_rounded_down_to_whole_steps_is_logged(make_builder, caplog):
    assert frames_of(build(make_builder(family="qwen2_5_vl"), [SMALL[:20]], num_frames=5)) == 4
    assert "video 1 gives 4 frames for a num_frames of 5" in caplog.text


@pytest.mark.parametrize(
    ("family", "options", "logged"),
    [
        ("qwen2_5_omni", {}, True),
        ("qwen2_5_omni", dict(use_audio_in_video=False), False),
        ("qwen2_5_omni", dict(use_audio_in_video=True), False),
        ("qwen2_5_vl", {}, False),
    ],
)
def test_a_sound_track_that_could_be_heard_and_is_not_is_logged(
    make_builder, family, options, logged, caplog
):
    build(
        make_builder(family=family), [video_bytes(SMALL[:10], sound=tone(440, 1, 44100))], **options
    )
    assert ("video 1 has sound" in caplog.text) == logged


def test_sound_before_the_first_frame_is_logged(make_builder, caplog):
    video = video_bytes(SMALL[:10], "mkv", times=1 + np.arange(10) / 10, sound=tone(440, 2, 44100))
    build(make_builder(family="qwen2_5_omni"), [video], use_audio_in_video=True)
    assert "the sound of video 1 starts 1.0 s before its first frame" in caplog.text


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
@pytest.mark.parametrize("count", [1, 2])
def test_an_image_with_further_frames_is_logged(builder, format, count, caplog):
    first, *rest = map(Image.fromarray, numbered_frames(count))
    file = io.BytesIO()
    first.save(file, format, save_all=True, append_images=rest)
    builder.raw("a", [("image", file.getvalue())])
    assert ("image 1 has several frames or pages" in caplog.text) == (count > 1 and format != "MPO")
