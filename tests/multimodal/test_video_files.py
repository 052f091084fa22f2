import io
import os
import random
import subprocess
import sys

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.containers import audio_bytes, number_of, numbered_frames, tone, video_bytes
from turnout.multimodal.io import is_file
from turnout.multimodal.video_decode import VideoFile

PIXELS = 32 * 64
B_FRAMES = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def read(data):
    return VideoFile(data, "video 1")


def numbers(video, indices=None):
    return [
        number_of(image)
        for image in video.frames(range(video.count) if indices is None else indices)
    ]


def first_frame(data):
    (image,) = read(data).frames([0])
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def refusal(source):
    with pytest.raises(ValueError, match=r"^cannot use video 1[^\n]*$") as error:
        numbers(read(source))
    return str(error.value)


def remuxed(data, path, change=list, **options):
    """`change` takes the list of packets, and returns those to write."""
    with (
        av.open(io.BytesIO(data)) as source,
        av.open(path, "w", container_options=options) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return path.read_bytes()


@pytest.mark.parametrize("container", ["mp4", "mov", "webm", "mkv", "gif", "avi", "ts", "flv"])
def test_each_format_gives_its_frames(container):
    video = read(video_bytes(numbered_frames(20), container, fps=25))
    assert (video.size, video.count, video.fps, video.has_audio) == ((64, 32), 20, 25, False)
    assert numbers(video) == list(range(20))
    assert numbers(video, [3, 3, 11, 19, 19]) == [3, 3, 11, 19, 19]
    assert numbers(video, []) == []


@pytest.mark.parametrize("container", ["mp4", "webm", "gif"])
def test_one_frame_is_a_video(container):
    video = read(video_bytes(numbered_frames(6)[5:], container, fps=10))
    assert (video.count, video.fps, numbers(video, [0, 0])) == (1, 10, [5, 5])


@pytest.mark.parametrize("container", ["mp4", "webm", "flv"])
@pytest.mark.parametrize("fps", [30, 30000 / 1001, 60000 / 1001, 12.5, 0.5])
def test_a_constant_rate_is_exact_even_if_times_are_rounded(container, fps):
    video = read(video_bytes(numbered_frames(20), container, fps=fps))
    assert video.fps == fps and numbers(video) == list(range(20))


@pytest.mark.parametrize("container", ["mp4", "webm"])
def test_a_variable_rate_is_read_by_time(container):
    video = read(video_bytes(numbered_frames(6), container, times=[0, 0.1, 0.2, 1.5, 1.6, 2.3]))
    assert video.count == 6 and video.fps == pytest.approx(2.5, rel=0.05)
    assert numbers(video) == [0, 2, 2, 2, 3 if video.fps > 2.5 else 4, 4]


def test_a_gif_that_lingers_on_its_last_frame_is_read_by_time():
    file = io.BytesIO()
    (first, *rest) = map(Image.fromarray, numbered_frames(4))
    first.save(file, "GIF", save_all=True, append_images=rest, duration=[100, 100, 100, 700])
    video = read(file.getvalue())
    assert video.fps == pytest.approx(4) and numbers(video) == [0, 2, 3, 3]


@pytest.mark.parametrize(
    ("container", "codec", "codec_options"),
    [
        ("mp4", "libx264", {"x264-params": B_FRAMES}),
        ("mkv", "libx264", {"x264-params": B_FRAMES + ":open-gop=1"}),
        ("ts", "libx264", {"x264-params": B_FRAMES + ":open-gop=1"}),
        ("mp4", "libx265", {"x265-params": B_FRAMES + ":open-gop=1:log-level=none:pools=none"}),
        ("ts", "mpeg2video", {"g": "12", "bf": "2", "sc_threshold": "1000000000"}),
        ("webm", "libvpx", {"g": "12"}),
    ],
)
def test_skipping_to_keyframes_finds_the_right_frames_with_little_decoding(
    container, codec, codec_options
):
    video = read(
        video_bytes(
            numbered_frames(60), container, fps=25, codec=codec, codec_options=codec_options
        )
    )
    for index in range(21, 38):
        assert numbers(video, [1, index, 59]) == [1, index, 59]
    assert video.decoded_pixels([50]) <= 12 * PIXELS
    assert video.decoded_pixels(range(60)) == 60 * PIXELS


@pytest.mark.parametrize(
    ("container", "parameters"),
    [("avi", B_FRAMES), ("mp4", "keyint=12:intra-refresh=1:bframes=0:scenecut=0")],
)
def test_a_file_that_cannot_be_entered_midway_is_decoded_from_the_start(container, parameters):
    frames = numbered_frames(60, width=256)
    video = read(
        video_bytes(frames, container, codec="libx264", codec_options={"x264-params": parameters})
    )
    for indices in ([25], [2, 37, 38], [59]):
        assert numbers(video, indices) == indices
    assert video.decoded_pixels([59]) == 60 * 32 * 256


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    def start_at_the_fifth(packets):
        for packet in packets:
            shift = round(0.5 / packet.time_base)
            packet.pts = packet.pts - shift
            packet.dts = packet.dts - shift
        return packets

    whole = video_bytes(numbered_frames(30), codec_options={"x264-params": B_FRAMES})
    video = read(remuxed(whole, tmp_path / "clip.mp4", start_at_the_fifth))
    assert (video.count, video.fps, numbers(video)) == (25, 10, list(range(5, 30)))


def test_a_stream_joined_midway_starts_at_its_first_keyframe(tmp_path):
    whole = video_bytes(numbered_frames(30), "ts", codec_options={"x264-params": B_FRAMES})
    shown = numbers(read(remuxed(whole, tmp_path / "clip.ts", lambda packets: packets[5:])))
    assert shown == list(range(12, 30))


def test_joined_recordings_follow_one_another_even_at_other_sizes():
    video = read(
        video_bytes(numbered_frames(10), "ts")
        + video_bytes(numbered_frames(20, 64, 128)[10:], "ts")
    )
    assert (video.size, video.fps, numbers(video)) == ((64, 32), 10, list(range(20)))


def test_frames_that_grow_cannot_exceed_the_promised_work(monkeypatch):
    monkeypatch.setattr("turnout.multimodal.video_decode._SPARE_PIXELS", 0)
    data = video_bytes(numbered_frames(2), "ts") + video_bytes(numbered_frames(20, 128, 256), "ts")
    assert "grow far larger" in refusal(data)


@pytest.mark.parametrize(("container", "options"), [("webm", None), ("mp4", FRAGMENTED)])
def test_files_as_recorders_write_them(container, options):
    sound = tone(440, 2, 44100)
    data = video_bytes(numbered_frames(20), container, sound=sound, options=options, streamed=True)
    video = read(data)
    assert video.count == 20
    assert video.fps == 10
    assert video.has_audio is True
    assert numbers(video) == list(range(20))


def test_an_mp4_with_its_index_first_is_read_unless_it_is_cut_short(tmp_path):
    data = remuxed(video_bytes(numbered_frames(20)), tmp_path / "clip.mp4", movflags="faststart")
    assert data.index(b"moov") < data.index(b"mdat") and numbers(read(data)) == list(range(20))
    assert "cut short" in refusal(data[: len(data) // 2])


@pytest.mark.parametrize(("container", "codec"), [("webm", "libvpx"), ("mkv", "libx264")])
def test_a_browser_recording_with_no_duration_or_rate_is_read_by_time(container, codec):
    times = [0, 0.09, 0.18, 0.29, 0.38, 0.5]
    data = video_bytes(numbered_frames(6), container, times=times, codec=codec, streamed=True)
    # The default duration of a frame, which browsers leave out.
    at = data.index(b"\x23\xe3\x83\x84")
    video = read(data[:at] + b"\xec\x86" + bytes(6) + data[at + 8 :])
    assert video.fps == pytest.approx(10, rel=0.05) and numbers(video, range(5)) == list(range(5))


def test_an_hdr_phone_video_with_stereo_sound_is_read():
    hdr = dict(
        codec="libx265", pix_fmt="yuv420p10le", colorspace=9, color_primaries=9, color_trc=18
    )
    stored = np.rot90(numbered_frames(5), axes=(1, 2))
    video = read(video_bytes(stored, "mov", rotation=-90, sound=[tone(440, 0.5, 44100)] * 2, **hdr))
    assert (video.size, video.has_audio, numbers(video)) == ((64, 32), True, list(range(5)))


def test_what_a_phone_appends_to_a_file_is_ignored():
    shown = numbers(read(video_bytes(numbered_frames(3)) + b"\x7f\0\0\0 the maker's own data SEFT"))
    assert shown == [0, 1, 2]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_phone_video_is_turned_upright(rotation, mirrored):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    shown = np.rot90(stored, rotation // 90)[:, :: -1 if mirrored else 1]
    data = video_bytes(stored[None], rotation=rotation, mirrored=mirrored)
    assert read(data).size == shown.shape[1::-1]
    assert np.abs(first_frame(data) - shown).mean() < 2


@pytest.mark.parametrize(
    ("container", "rotation", "size"), [("ts", 0, (128, 32)), ("mp4", 90, (32, 128))]
)
def test_pixels_that_are_not_square_stretch_the_size(container, rotation, size):
    shown_size = read(
        video_bytes(numbered_frames(2), container, rotation=rotation, sample_aspect_ratio=2)
    ).size
    assert shown_size == size


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("colorspace", [1, 6, 9], ids=["bt709", "bt601", "bt2020"])
def test_colours_follow_the_matrix_and_range(colorspace, color_range, pix_fmt):
    color = np.full((1, 32, 32, 3), (220, 40, 90), np.uint8)
    data = video_bytes(color, pix_fmt=pix_fmt, colorspace=colorspace, color_range=color_range)
    assert np.abs(first_frame(data) - color[0]).max() <= 3


@pytest.mark.parametrize("container", ["gif", "webm", "mov"])
def test_transparency_is_shown_on_white(container):
    frames = np.zeros((2, 32, 32, 4), np.uint8)
    frames[:, 16:] = (255, 0, 0, 255)
    if container == "gif":
        file = io.BytesIO()
        Image.fromarray(frames[0]).save(file, "GIF")
        data = file.getvalue()
    else:
        settings = (
            dict(pix_fmt="yuva420p") if container == "webm" else dict(pix_fmt="rgba", codec="png")
        )
        data = video_bytes(frames, container, **settings)
    assert np.abs(first_frame(data)[[2, 29], 5] - [(255, 255, 255), (255, 0, 0)]).max() <= 4


def test_a_path_is_read_by_its_content_and_not_kept_open(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = video_bytes(numbered_frames(5), "webm")
    path = tmp_path / "clip%d.m3u8"
    path.write_bytes(data)
    for source in (path, str(path), "~/clip%d.m3u8", bytearray(data), memoryview(data)):
        frames = read(source).frames([4, 4])
        assert is_file(source) and number_of(next(frames)) == 4
        frames.close()
        assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_a_file_that_changes_after_it_was_measured_is_refused(tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_bytes(video_bytes(numbered_frames(20)))
    video = read(path)
    path.write_bytes(video_bytes(numbered_frames(5)))
    with pytest.raises(ValueError, match="frame 19 cannot be decoded"):
        numbers(video, [19])


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert refusal("absent.mp4") == "cannot use video 1 ('absent.mp4'): there is no such file"
    assert "not a regular file" in refusal(tmp_path)
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "does not download" in refusal("https://example.invalid/clip.mp4")
    assert "not int" in refusal(7) and not is_file(7)
    assert "it is empty" in refusal(b"")


@pytest.mark.parametrize("indices", [[2, 1], [-1], [3]])
def test_bad_indices_are_refused(indices):
    with pytest.raises(ValueError, match="must ascend, from 0 to 2"):
        numbers(read(video_bytes(numbered_frames(3))), indices)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile clip.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip.ts\n#EXT-X-ENDLIST\n"),
        ("notes.txt", "Dear reader,\n" * 500),
    ],
)
def test_text_is_refused_and_a_playlist_is_not_followed(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.ts").write_bytes(video_bytes(numbered_frames(10), "ts"))
    (tmp_path / name).write_text(text)
    assert refusal(name).endswith("it is text")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF"])
def test_a_still_image_is_refused_as_one(kind):
    file = io.BytesIO()
    Image.new("RGB", (32, 32)).save(file, kind)
    assert refusal(file.getvalue()).endswith("it is an image")


@pytest.mark.parametrize("container", ["wav", "mp3", "flac", "m4a"])
def test_audio_is_refused_as_audio_even_with_cover_art(container):
    cover = None if container == "wav" else numbered_frames(1)[0]
    message = refusal(audio_bytes(tone(440, 0.2, 16000), 16000, container, cover=cover))
    assert "it is audio" in message


def test_limits_are_refused_before_any_decoding(monkeypatch):
    monkeypatch.setattr("turnout.multimodal.video_decode._configure_decoder", None)
    for container in ("mp4", "webm"):
        long = video_bytes(
            numbered_frames(4), container, times=[0, 2000, 4000, 7201], codec_options={"bf": "0"}
        )
        assert "longer than 7,200 seconds" in refusal(long)
    assert "aspect ratio is over 200" in refusal(video_bytes(numbered_frames(1, 2, 402)))
    huge = bytearray(video_bytes(numbered_frames(1), "gif"))
    huge[6:10] = (9000).to_bytes(2, "little") * 2
    assert "more than 35,651,584 pixels" in refusal(huge)
    monkeypatch.setattr("turnout.multimodal.container.MAX_PACKETS", 5)
    assert "more than 5 frames" in refusal(video_bytes(numbered_frames(6), "webm"))


def test_a_size_that_no_header_states_is_limited_in_the_decoder(monkeypatch):
    monkeypatch.setattr("turnout.multimodal.video_decode.MAX_FRAME_PIXELS", 10_000)
    assert "more than 10,000 pixels" in refusal(video_bytes(numbered_frames(2, 128, 128), "flv"))


@pytest.mark.parametrize("container", ["mp4", "webm", "gif", "ts"])
def test_damage_gives_frames_or_one_line(container):
    whole = video_bytes(numbered_frames(10), container)
    rng = random.Random(0)
    for _ in range(20):
        data = bytearray(whole)
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            video = read(data)
            assert len(list(video.frames([0, video.count - 1]))) == 2
        except ValueError as error:
            assert str(error).startswith("cannot use video 1: ") and "\n" not in str(error)


def test_without_pyav_the_error_says_how_to_install_it(monkeypatch):
    data = video_bytes(numbered_frames(1))
    monkeypatch.setitem(sys.modules, "av", None)
    assert refusal(data).endswith("pip install av")


def test_importing_the_readers_does_not_import_pyav():
    code = "import sys, turnout.multimodal.processor; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
