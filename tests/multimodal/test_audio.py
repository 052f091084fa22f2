import io
import random
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.containers import audio_bytes, numbered_frames, tone, video_bytes
from turnout.multimodal.audio import AudioSource

RATE = 16000
FORMATS = ["wav", "aiff", "mp3", "flac", "m4a", "aac", "ogg", "webm"]


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def read(source, max_seconds=30, track=False):
    return AudioSource(source, "audio 1", RATE, max_seconds, track)


def assert_tone(samples, hertz, level):
    assert samples.dtype == np.float32 and samples.ndim == 1
    middle = samples[len(samples) // 4 : -len(samples) // 4]
    assert np.abs(np.fft.rfft(middle, RATE)).argmax() == pytest.approx(hertz, abs=2)
    assert middle.std() * 2**0.5 == pytest.approx(level, rel=0.06)


def refusal(source, step="decode", **settings):
    with pytest.raises(ValueError, match=r"^cannot use audio 1[^\n]*$") as error:
        getattr(read(source, **settings), step)()
    return str(error.value)


@pytest.mark.parametrize("container", FORMATS)
def test_each_format_gives_the_mean_of_its_channels_at_the_wanted_rate(container):
    audio = read(
        audio_bytes([tone(440, 1, 44100, 0.6), tone(440, 1, 44100, 0.2)], 44100, container)
    )
    samples = audio.decode()
    assert_tone(samples, 440, 0.4)
    assert len(samples) == RATE or container == "aac"  # which cannot mark its padding
    assert 0.98 * len(samples) <= audio.length() <= len(samples)


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_f32le", "pcm_f64le", "pcm_mulaw"])
def test_each_kind_of_sample_keeps_its_level(codec):
    samples = read(audio_bytes(tone(300, 0.5, 8000), 8000, codec=codec)).decode()
    assert_tone(samples, 300, 0.5)
    assert abs(samples.mean()) < 0.01


@pytest.mark.parametrize("container", ["wav", "m4a"])
def test_eight_channels_count_alike(container):
    channels = np.zeros((8, 24000), np.float32)
    channels[7] = tone(440, 0.5, 48000, 0.8)
    assert_tone(read(audio_bytes(channels, 48000, container)).decode(), 440, 0.1)


def test_a_file_at_the_wanted_rate_is_exact(tmp_path):
    samples = tone(440, 0.5, RATE)
    (tmp_path / "sound.txt").write_bytes(audio_bytes(samples, RATE, codec="pcm_f32le"))
    np.testing.assert_array_equal(read(tmp_path / "sound.txt").decode(), samples)


def test_resampling_keeps_time_and_folds_nothing_back():
    samples = read((tone(1000, 2, 44100) + tone(8500, 2, 44100), 44100)).decode()
    np.testing.assert_allclose(samples[500:-500], tone(1000, 2, RATE)[500:-500], atol=1e-3)


@pytest.mark.parametrize("container", ["wav", "mp3", "flac", "webm", "m4a"])
def test_a_streamed_file_with_no_stated_length_is_read(container):
    options = {"movflags": "empty_moov", "frag_duration": "200000"} if container == "m4a" else None
    audio = read(audio_bytes(tone(440, 1, 44100), 44100, container, options=options, streamed=True))
    assert_tone(audio.decode(), 440, 0.5)
    assert audio.length() == pytest.approx(RATE, rel=0.06)
    assert len(audio.decode()) == pytest.approx(RATE, rel=0.06)


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0xFFFF_FFFF])
def test_each_way_to_say_that_a_wav_has_no_known_size(size):
    data = bytearray(audio_bytes(tone(440, 1, RATE), RATE))
    at = data.index(b"data") + 4
    data[4:8] = data[at : at + 4] = size.to_bytes(4, "little")
    assert read(data).length() == len(read(data).decode()) == RATE


@pytest.mark.parametrize("container", ["mp3", "flac", "m4a"])
def test_cover_art_and_tags_in_any_encoding_are_ignored(container):
    data = audio_bytes(
        tone(440, 1, RATE), RATE, container, cover=numbered_frames(1)[0], tags={"title": "Cafe"}
    )
    assert_tone(read(data.replace(b"Cafe", b"Caf\xe9")).decode(), 440, 0.5)


def test_a_podcast_with_megabytes_of_cover_art_and_a_closing_tag_is_read():
    cover = np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8)
    audio = read(
        audio_bytes([tone(440, 1, 44100)] * 2, 44100, "mp3", cover=cover) + b"TAG" + bytes(125)
    )
    assert_tone(audio.decode(), 440, 0.5)
    assert audio.length() == len(audio.decode()) == RATE


@pytest.mark.parametrize(("opening", "closing"), [(True, False), (False, True), (True, True)])
def test_an_mp3_whose_stated_size_counts_its_tags_is_whole(opening, closing):
    data = bytearray(audio_bytes(tone(440, 1, 44100), 44100, "mp3"))
    at = data.index(b"Info") + 12
    data[at : at + 4] = (
        len(data) - (0 if opening else data.index(b"\xff\xfb")) + 128 * closing
    ).to_bytes(4)
    assert len(read(data).decode()) == RATE


def test_a_flac_file_with_a_closing_tag_is_whole():
    audio = read(audio_bytes(tone(440, 1, RATE), RATE, "flac") + b"TAG" + bytes(125))
    assert audio.length() == len(audio.decode()) == RATE


def test_joined_mp3_files_with_their_tags_and_rates_are_read_whole():
    first = (
        audio_bytes(tone(440, 1, 44100), 44100, "mp3", tags={"title": "One"}) + b"TAG" + bytes(125)
    )
    samples = read(
        first + audio_bytes(tone(880, 1, 22050), 22050, "mp3", tags={"title": "Two"})
    ).decode()
    assert_tone(samples[:RATE], 440, 0.5)
    assert_tone(samples[-RATE:], 880, 0.5)
    assert len(samples) == pytest.approx(2 * RATE, rel=0.1)


@pytest.mark.parametrize("container", ["mp4", "webm", "ts"])
@pytest.mark.parametrize("sound_start", [0, 0.5, 0.8])
def test_a_sound_track_starts_at_the_first_frame(container, sound_start):
    sound = tone(440, 2, 44100)
    sound[:44100] = 0
    times = 0.5 + np.arange(20) / 10
    audio = read(
        video_bytes(
            numbered_frames(20), container, 10, times, sound=sound, sound_start=sound_start
        ),
        30,
        True,
    )
    samples = audio.decode()
    assert np.argmax(np.abs(samples) > 0.25) / RATE == pytest.approx(sound_start + 0.5, abs=0.005)
    assert audio.length() == pytest.approx(len(samples), abs=0.01 * RATE)


def test_a_gap_in_a_sound_track_is_filled_with_silence():
    def part(start):
        times = start + np.arange(5) / 10
        sound = tone(440, 0.5, 44100)
        return video_bytes(numbered_frames(5), "ts", 10, times, sound=sound, sound_start=start)

    samples = read(part(1) + part(3), track=True).decode()
    assert not samples[RATE : RATE * 19 // 10].any()
    assert_tone(samples[2 * RATE :], 440, 0.5)


def test_an_array_at_the_wanted_rate_is_unchanged_and_needs_no_pyav(monkeypatch):
    samples = tone(440, 5, RATE, 1.5)
    samples.flags.writeable = False
    data = audio_bytes(samples[:100], RATE)
    monkeypatch.setitem(sys.modules, "av", None)
    for source in (samples, (samples, RATE), [samples, 16000.0], samples.tolist()):
        decoded = read(source).decode()
        np.testing.assert_array_equal(decoded, samples)
        assert read(source).length() == len(samples) and not np.shares_memory(decoded, samples)
    for source in (data, (samples, 44100)):
        assert refusal(source).endswith("pip install av")


def test_a_tensor_is_an_array():
    samples = tone(440, 0.1, RATE)
    np.testing.assert_array_equal(
        read(pytest.importorskip("torch").tensor(samples)).decode(), samples
    )


def test_channels_may_come_first_or_last():
    stereo = np.stack([tone(440, 1, 48000, 0.6), tone(440, 1, 48000, 0.2)])
    for array in (stereo, stereo.T, stereo.astype(np.float16), list(stereo)):
        audio = read((array, np.int64(48000)))
        assert_tone(audio.decode(), 440, 0.4)
        assert audio.length() == len(audio.decode()) == RATE


@pytest.mark.parametrize(
    ("dtype", "zero", "full"), [("i2", 0, 2**15), (">i4", 0, 2**31), ("u1", 128, 128)]
)
def test_integers_are_scaled_by_their_type(dtype, zero, full):
    array = np.array([zero - full, zero, zero + full // 2], dtype)
    assert read(array).decode().tolist() == [-1, 0, 0.5]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.array([0, np.nan]), "NaN or infinite"),
        ((np.array([0, np.inf] * 500), 44100), "NaN or infinite"),
        (np.array([1e300]), "NaN or infinite"),
        (np.zeros(0), "it is empty"),
        (b"", "it is empty"),
        (np.zeros((2, 2, 9)), r"not [2, 2, 9]"),
        (np.zeros((128, 300)), "at most 64 channels"),
        (np.zeros(9, complex), "not an array of complex128"),
        ([1, 2, 3], "int64 samples have no known scale"),
        (None, "not NoneType"),
        ({"array": [0.0]}, "not dict"),
        ((RATE, np.zeros(9)), "the rate second"),
        *[
            ((np.zeros(9), rate), "sampling rate must be")
            for rate in (0, 16, 1e9, 8000.5, np.nan, None, "16k")
        ],
        ("absent.wav", "audio 1 ('absent.wav'): there is no such file"),
        (b"Dear reader,\n" * 50, "it is text"),
        (bytes(range(256)) * 9, "not in a common format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(source, cause):
    assert cause in refusal(source)


def test_a_mislabelled_file_is_refused_with_what_it_is():
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "PNG")
    for step in ("length", "decode"):
        assert "it is an image" in refusal(image.getvalue(), step)
        assert "a video with no sound" in refusal(video_bytes(numbered_frames(2)), step)
        assert "it is empty" in refusal(audio_bytes(np.zeros(1), RATE, streamed=True)[:-2], step)


@pytest.mark.parametrize("container", ["wav", "mp3", "flac", "m4a", "ogg", "webm", None])
def test_audio_at_the_limit_is_taken_and_longer_audio_is_refused(container, monkeypatch):
    samples = tone(440, 2, 44100)
    source = audio_bytes(samples, 44100, container) if container else (samples, 44100)
    assert read(source, 2).length() == len(read(source, 2).decode()) == 2 * RATE
    assert "longer than 1.99 seconds" in refusal(source, max_seconds=1.99)
    monkeypatch.setattr("turnout.multimodal.audio._to_mono", None)  # nothing may be decoded
    assert "longer than 1.99 seconds" in refusal(source, "length", max_seconds=1.99)


def test_decoding_stops_at_the_limit():
    samples = np.zeros(20 * RATE, np.float32)
    samples[-1] = np.nan
    data = audio_bytes(samples, RATE, codec="pcm_f32le")
    assert "NaN" in refusal(data)
    assert "longer than 1 seconds" in refusal(data, max_seconds=1)


@pytest.mark.parametrize("container", ["wav", "mp3", "flac", "m4a", "ogg"])
def test_damage_gives_samples_or_one_line(container):
    whole = audio_bytes(tone(440, 0.2, RATE), RATE, container)
    rng = random.Random(0)
    for _ in range(15):
        data = bytearray(whole)
        for reach in (100, len(data), len(data)):
            data[rng.randrange(reach)] = rng.randrange(256)
        try:
            assert read(data).length() > 0 and np.isfinite(read(data).decode()).all()
        except ValueError as error:
            assert str(error).startswith("cannot use audio 1: ") and "\n" not in str(error)
