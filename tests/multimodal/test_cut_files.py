"""A file whose header is off is read, and one that has lost its end is refused."""

import io
import struct

import av
import numpy as np
import pytest

from tests.support.containers import audio_bytes, number_of, numbered_frames, tone, video_bytes
from turnout.multimodal.audio import AudioSource
from turnout.multimodal.video_decode import VideoFile

pytestmark = pytest.mark.filterwarnings("error")

RATE = 16000
NOISE = np.random.default_rng(0).normal(0, 0.1, 4 * RATE)
# Noise makes every frame equally large, so that half of the bytes are half of the time.
NOISY_FRAMES = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)
FRAGMENTED = {"movflags": "empty_moov", "frag_duration": "4000000"}
JUNK = [b"\r\n", b"TAG" + bytes(125), bytes(5000), np.random.default_rng(0).bytes(70_000)]


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def audio_of(data, track=False):
    return AudioSource(data, "audio 1", RATE, 30, track)


def seconds_of(data):
    source = audio_of(data)
    assert source.length() > 0
    return len(source.decode()) / RATE


def frames_of(data):
    video = VideoFile(data, "video 1")
    return list(video.frames(range(video.count)))


def numbers_of(data):
    return list(map(number_of, frames_of(data)))


def cut(data, fraction):
    return data[: int(len(data) * fraction)]


def patched(data, marker, offset, layout, change):
    """Changes the number that lies `offset` bytes after the start of `marker`."""
    data = bytearray(data)
    position = data.index(marker) + offset
    (value,) = struct.unpack_from(layout, data, position)
    struct.pack_into(layout, data, position, change(value))
    return bytes(data)


def with_index_first(data, path):
    options = {"movflags": "faststart"}
    with (
        av.open(io.BytesIO(data)) as source,
        av.open(path, "w", container_options=options) as output,
    ):
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for packet in [packet for packet in source.demux() if packet.size]:
            packet.stream = streams[packet.stream.index]
            output.mux(packet)
    return path.read_bytes()


@pytest.mark.parametrize("excess", [1, 8, 44, 78, 4096])
def test_a_wav_whose_sizes_count_its_header_gives_every_sample(excess):
    whole = audio_bytes(NOISE, RATE)
    data = patched(whole, b"data", 4, "<I", lambda size: size + excess)
    both = patched(data, b"RIFF", 4, "<I", lambda size: size + excess)
    for source in (data, both):
        np.testing.assert_array_equal(audio_of(source).decode(), audio_of(whole).decode())


@pytest.mark.parametrize("size", [0, 36, 10**6, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_a_wrong_riff_size_neither_refuses_a_wav_nor_hides_a_cut(size):
    data = patched(audio_bytes(NOISE, RATE), b"RIFF", 4, "<I", lambda _: size)
    assert seconds_of(data) == 4
    with pytest.raises(ValueError, match="cut short"):
        seconds_of(cut(data, 0.5))


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_f32le"])
@pytest.mark.parametrize("size", [0, 0x3FFF_FFFF, 2 * 10**9, 0x7FFF_F000, 0x8000_0000, 0xFFFF_FFFF])
def test_a_placeholder_for_a_wav_s_size_is_no_declaration(size, codec):
    data = audio_bytes([tone(440, 0.25, 48000)] * 6, 48000, codec=codec)
    data = patched(data, b"RIFF", 4, "<I", lambda _: size)
    assert seconds_of(patched(data, b"data", 4, "<I", lambda _: size)) == 0.25


@pytest.mark.parametrize(
    ("container", "marker", "offset", "layout"),
    [
        ("wav", b"data", 4, "<I"),
        ("aiff", b"COMM", 10, ">I"),
        ("m4a", b"mdhd", 20, ">I"),
        ("webm", b"\x44\x89\x88", 3, ">d"),
    ],
)
def test_a_sound_with_all_its_bytes_is_read_whatever_its_duration(
    container, marker, offset, layout
):
    data = patched(
        audio_bytes(NOISE, RATE, container), marker, offset, layout, lambda value: 3 * value
    )
    assert seconds_of(data) == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(
    ("container", "marker", "offset", "layout"),
    [
        ("mp4", b"mvhd", 20, ">I"),
        ("mp4", b"mdhd", 20, ">I"),
        ("mov", b"elst", 12, ">I"),
        ("mkv", b"\x44\x89\x88", 3, ">d"),
        ("avi", b"strh", 40, "<I"),
        ("flv", b"duration", 9, ">d"),
    ],
)
def test_a_video_with_all_its_bytes_is_read_whatever_its_duration(
    container, marker, offset, layout
):
    whole = video_bytes(numbered_frames(20), container)
    data = patched(whole, marker, offset, layout, lambda value: 3 * value)
    assert numbers_of(data) == list(range(20))


def test_an_mp3_s_estimated_duration_is_no_declaration():
    """FFmpeg takes the bit rate of the opening silence for that of the whole file."""
    parts = []
    for samples, bit_rate in ((np.zeros(4 * RATE), 8000), (NOISE, 160_000)):
        file = io.BytesIO()
        options = {"write_xing": "0", "id3v2_version": "0"}
        with av.open(file, "w", "mp3", container_options=options) as output:
            stream = output.add_stream("libmp3lame", RATE, layout="mono", bit_rate=bit_rate)
            frame = av.AudioFrame.from_ndarray(np.float32([samples]), "fltp", "mono")
            frame.sample_rate = RATE
            output.mux(stream.encode(frame) + stream.encode(None))
        parts.append(file.getvalue())
    data = b"".join(parts)
    with av.open(io.BytesIO(data)) as container:
        assert container.duration > 20 * av.time_base
    assert seconds_of(data) == pytest.approx(8, abs=0.25)


@pytest.mark.parametrize("container", ["wav", "aiff", "mp3", "flac", "m4a", "aac", "ogg", "webm"])
def test_junk_after_a_sound_is_ignored(container):
    data = audio_bytes(NOISE, RATE, container)
    for junk in JUNK:
        assert seconds_of(data + junk) == pytest.approx(seconds_of(data), abs=0.1)


@pytest.mark.parametrize("container", ["mp4", "mov", "webm", "mkv", "gif", "avi", "ts", "flv"])
def test_junk_after_a_video_is_ignored(container):
    data = video_bytes(numbered_frames(20), container)
    for junk in JUNK:
        assert numbers_of(data + junk) == list(range(20))


@pytest.mark.parametrize("container", ["mp4", "webm", "mkv", "avi", "ts", "flv"])
@pytest.mark.parametrize("sound_seconds", [0.5, 4])
def test_streams_of_unequal_length_are_whole(container, sound_seconds):
    data = video_bytes(numbered_frames(20), container, sound=tone(440, sound_seconds, 44100))
    for source in (data, data[:-1]):  # with a byte missing, the durations decide
        assert numbers_of(source)[:19] == list(range(19))
        assert seconds_of(source) == pytest.approx(sound_seconds, abs=0.1)


@pytest.mark.parametrize("container", ["wav", "aiff", "mp3", "flac", "webm"])
def test_a_sound_that_lost_its_end_is_refused_with_the_seconds(container):
    data = audio_bytes(NOISE, RATE, container)
    for fraction in (0.2, 0.5, 0.75):
        source = cut(data, fraction)
        for read in (audio_of(source).length, audio_of(source).decode):
            with pytest.raises(
                ValueError, match=r"cut short: it has [0-3]\.\d\d of the 4\.0\d seconds"
            ):
                read()
    assert seconds_of(cut(data, 0.99)) > 3.7


@pytest.mark.parametrize("container", ["mp3", "flac"])
def test_cover_art_does_not_hide_a_cut(container):
    cover = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    data = audio_bytes(NOISE, RATE, container, cover=cover)
    with pytest.raises(ValueError, match="cut short: it has"):
        seconds_of(data[: -len(audio_bytes(NOISE, RATE, container)) // 2])


@pytest.mark.parametrize(("seconds", "allowed"), [(1, 0.1), (20, 0.5)])
def test_half_a_second_may_be_missing_or_a_tenth_of_a_short_file(seconds, allowed):
    data = audio_bytes(tone(440, seconds, RATE), RATE)
    allowed_bytes = round(2 * RATE * allowed)
    assert seconds_of(data[: 100 - allowed_bytes]) == pytest.approx(seconds - allowed, abs=0.01)
    with pytest.raises(ValueError, match="cut short"):
        seconds_of(data[: -100 - allowed_bytes])


@pytest.mark.parametrize("kind", ["index first", "fragmented", "webm", "mkv", "avi", "flv"])
def test_a_video_that_lost_its_end_is_refused_with_the_seconds(kind, tmp_path):
    if kind == "index first":
        data = with_index_first(video_bytes(NOISY_FRAMES), tmp_path / "clip.mp4")
    elif kind == "fragmented":
        data = video_bytes(NOISY_FRAMES, options=FRAGMENTED)
    else:
        data = video_bytes(NOISY_FRAMES, kind)
    for fraction in (0.25, 0.5, 0.75):
        with pytest.raises(
            ValueError, match=r"cut short: it has [0-3]\.\d\d of the 4\.\d\d seconds"
        ):
            frames_of(cut(data, fraction))
    assert len(frames_of(cut(data, 0.99))) >= 39


def test_an_mp4_that_lost_only_its_sound_is_refused():
    data = video_bytes(numbered_frames(40), sound=NOISE, sound_rate=RATE, options=FRAGMENTED)
    with pytest.raises(ValueError, match="cut short: it has"):
        audio_of(cut(data, 0.6), track=True).decode()


@pytest.mark.parametrize("container", ["mp4", "mov"])
def test_an_mp4_that_lost_its_index_is_refused(container):
    with pytest.raises(ValueError, match="cut short or damaged"):
        frames_of(cut(video_bytes(NOISY_FRAMES, container), 0.5))


@pytest.mark.parametrize("container", ["webm", "mkv", "avi", "ts", "flv"])
def test_a_streamed_video_is_read_to_where_its_recorder_stopped(container):
    data = video_bytes(NOISY_FRAMES, container, streamed=True)
    assert len(frames_of(data)) == 40
    for fraction in (0.5, 0.61, 0.72):
        assert len(frames_of(cut(data, fraction))) == pytest.approx(40 * fraction, abs=3)


@pytest.mark.parametrize("container", ["wav", "mp3", "aac", "ogg", "webm"])
def test_a_streamed_sound_is_read_to_where_its_recorder_stopped(container):
    data = audio_bytes(NOISE, RATE, container, streamed=True)
    assert seconds_of(cut(data, 0.78)) == pytest.approx(0.78 * seconds_of(data), abs=0.15)


def test_damage_inside_a_sound_is_refused():
    data = bytearray(audio_bytes(NOISE, RATE, "m4a"))
    data[5000:9000] = bytes(4000)
    with pytest.raises(ValueError, match="it is damaged"):
        seconds_of(data)


@pytest.mark.parametrize("container", ["flac", "aac"])
def test_a_sound_with_a_hole_in_the_middle_is_refused(container):
    data = audio_bytes(np.tile(NOISE, 3), RATE, container)
    quarter = len(data) // 4
    assert seconds_of(data) >= 12
    with pytest.raises(ValueError, match="damaged"):
        seconds_of(data[:quarter] + bytes(2 * quarter) + data[3 * quarter :])
