import tracemalloc

import numpy as np
import pytest

from tests.support.containers import tone
from turnout.multimodal.audio import log_mel

WHISPER = dict(rate=16000, bins=128, window=400, hop=160)


def assert_as_whisper(samples, seconds, rate, bins, window, hop):
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor(
        bins, rate, hop_length=hop, chunk_length=seconds, n_fft=window
    )
    given = extractor(samples, sampling_rate=rate, padding="max_length", return_attention_mask=True)
    expected = given["input_features"][0].T[: given["attention_mask"][0].sum()]
    mel = log_mel(samples, rate=rate, bins=bins, window=window, hop=hop, max_samples=seconds * rate)
    assert mel.dtype == np.float32
    assert (
        mel.shape
        == expected.shape
        == (
            -(-len(samples) // hop),
            bins,
        )
    )
    np.testing.assert_allclose(mel, expected, atol=1e-4)


def noise(count):
    return np.random.default_rng(count).normal(0, 0.1, count).astype(np.float32)


@pytest.mark.parametrize("count", [1, 159, 160, 161, 201, 7777, 15_801, 15_999, 16_000])
def test_a_clip_of_any_length_up_to_the_most_matches_whisper(count):
    assert_as_whisper(noise(count), 1, **WHISPER)


def test_a_long_clip_matches_across_blocks():
    assert_as_whisper(noise(170_001), 11, **WHISPER)


def test_other_settings_match_whisper():
    assert_as_whisper(noise(9000), 1, rate=24000, bins=80, window=512, hop=240)


def test_silence_and_a_tone_match_whisper():
    assert_as_whisper(np.zeros(4000, np.float32), 1, **WHISPER)
    assert_as_whisper(tone(440, 0.5, 16000), 1, **WHISPER)


@pytest.mark.parametrize("count", [1600, 16_000])
def test_a_click_at_the_very_end_sets_the_floor_as_in_whisper(count):
    samples = np.zeros(count, np.float32)
    samples[-3:] = 1
    assert_as_whisper(samples, 1, **WHISPER)


def test_memory_depends_on_the_result_and_not_on_the_padding():
    samples = noise(120 * 16000)
    tracemalloc.start()
    try:
        mel = log_mel(samples, max_samples=10**12, **WHISPER)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < mel.nbytes + 20e6


@pytest.mark.parametrize("count", [0, 16_001])
def test_an_empty_or_overlong_clip_is_refused(count):
    with pytest.raises(ValueError, match="from 1 to 16,000 samples"):
        log_mel(noise(count), max_samples=16000, **WHISPER)
