"""Whisper's log-mel spectrogram."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from turnout.errors import InputError

_BLOCK = 1024  # frames transformed at a time
_TOP_HERTZ = 8000  # whatever the rate, as in transformers


def log_mel(
    samples: NDArray[np.float32], *, rate: int, bins: int, window: int, hop: int, most_samples: int
) -> NDArray[np.float32]:
    """[ceil(len(samples) / hop), bins]: the clip's own frames, as if it were padded with zeros to `most_samples`."""
    if not 0 < len(samples) <= most_samples:
        raise InputError(
            f"a clip must have from 1 to {most_samples:,} samples, not {len(samples):,}"
        )
    count = -(-len(samples) // hop)
    # Frames past the clip's end that still overlap it are dropped, but one of them may hold the maximum.
    heard = max(count, min(-(-(len(samples) + window // 2) // hop), most_samples // hop))
    taper, filters = np.hanning(window + 1)[:-1], _filters(rate, bins, window)
    mel = np.empty((heard, bins), np.float32)
    for first in range(0, heard, _BLOCK):
        last = min(first + _BLOCK, heard) - 1
        places = np.abs(np.arange(first * hop, last * hop + window) - window // 2)
        places = np.minimum(
            places, 2 * (most_samples - 1) - places
        )  # the padded clip is mirrored at both ends
        block = np.where(places < len(samples), samples.take(places, mode="clip"), 0)
        spectrum = np.fft.rfft(sliding_window_view(block, window)[::hop] * taper)
        # Not `@`, whose BLAS threads are one for each of the host's cores, whatever the container allows.
        energy = np.einsum("tf,fb->tb", spectrum.real**2 + spectrum.imag**2, filters)
        mel[first : last + 1] = np.log10(np.maximum(energy, 1e-10))
    np.maximum(mel, mel.max() - 8, out=mel)
    mel += 4
    mel /= 4
    return mel[:count]


@lru_cache(maxsize=4)
def _filters(rate: int, bins: int, window: int) -> NDArray[np.float64]:
    """[frequencies, bins]: triangles of equal area on Slaney's scale, which is linear to 1 kHz and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_TOP_HERTZ / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, rate // 2, window // 2 + 1)[:, None]
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(
        min=0
    )
    return np.asarray(triangles * 2 / (high - low))
