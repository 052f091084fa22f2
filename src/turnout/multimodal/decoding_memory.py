"""Estimates the memory that decoding takes, from what headers tell."""

import math
from typing import NamedTuple

from turnout.config.audio import AudioConfig
from turnout.multimodal.colors import RGB_BYTES
from turnout.multimodal.image_source import ImageHeader
from turnout.multimodal.resize import Resizer

_MEL_FRAMES_PER_TOKEN = 4
_FFT_FRAMES = 1024  # that the spectrogram transforms at a time
_FFT_BYTES = 48  # for each sample of those frames' windows, as measured


class MemoryUse(NamedTuple):
    working: int  # bytes that are freed when decoding ends
    decoded: int  # bytes of the result, which the prompt keeps


class FrameMemory(NamedTuple):
    """What it takes to read a video's frames one after another."""

    size: tuple[int, int]  # of a frame before it is scaled
    peak_bytes: int  # while one is decoded
    result_bytes: int  # that one decoded frame holds


def image_memory(header: ImageHeader, resizer: Resizer) -> MemoryUse:
    """Returns what it takes to decode an image and then to scale it."""
    scaling = scaling_memory(header.size, resizer.grid(*header.size), resizer.token_side)
    working = max(header.peak_bytes, header.result_bytes + scaling.working)
    return MemoryUse(working, scaling.decoded)


def scaling_memory(size: tuple[int, int], grid: tuple[int, int], token_side: int) -> MemoryUse:
    """Returns what it takes to scale an image to a grid of tokens, and to copy it into an array."""
    pixels = math.prod(grid) * token_side**2
    array = 3 * pixels
    # Sorted, since an image may be turned upright after its header is read.
    short, long = sorted(size)
    new_short, new_long = sorted(tokens * token_side for tokens in grid)
    if (short, long) == (new_short, new_long):
        return MemoryUse(array, array)
    halfway = max(short * new_long, long * new_short)  # Pillow scales one direction at a time
    return MemoryUse(RGB_BYTES * (halfway + pixels) + array, array)


def audio_memory(tokens: int, config: AudioConfig) -> MemoryUse:
    """Returns what it takes to decode a sound of so many tokens, and to make its spectrogram."""
    mel_frames = _MEL_FRAMES_PER_TOKEN * (tokens + 1)
    samples = 4 * mel_frames * config.hop  # in float32, once in blocks and once joined
    transform = _FFT_BYTES * min(mel_frames, _FFT_FRAMES) * config.fft_size
    return MemoryUse(2 * samples + transform, 4 * mel_frames * config.mel_bins)
