"""Reads audio from a file or an array, and turns it into windows of a log-mel spectrogram."""

import logging
import math
import numbers
import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from turnout.config.towers import AudioConfig, audio_tokens
from turnout.errors import InputError
from turnout.multimodal import segments
from turnout.multimodal.container import (
    as_input_errors,
    audio_stream,
    check_complete,
    open_container,
    require_av,
    stream_packets,
    video_stream,
)
from turnout.multimodal.io import is_file, name_with_path
from turnout.multimodal.items import MediaItem
from turnout.multimodal.memory import MemoryEstimate
from turnout.multimodal.segments import Segment
from turnout.multimodal.video_decode import FrameIndex

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

MIN_RATE = 1000
MAX_RATE = 768_000
MAX_CHANNELS = 64
_MAX_AMPLITUDE = 16  # a mix may overshoot 1, but beyond this it is on an integer's scale
_BLOCK_SAMPLES = 1 << 16
_MIN_GAP_SECONDS = 0.1  # a recorder's clock wavers by less
# Of an MP3 or bare AAC, in which stray tags and joins look like damaged frames.
_MAX_BAD_PACKETS = 32
_MEL_FRAMES_PER_TOKEN = 4
_MEL_MAX_HERTZ = 8000  # whatever the rate, as in transformers
_FFT_BLOCK_FRAMES = 1024  # that the spectrogram transforms at a time
_FFT_BYTES_PER_SAMPLE = 48  # of those frames' windows, as measured

logger = logging.getLogger(__name__)


class AudioInput:
    """One audio clip of a prompt. It is planned from its header, and only `expand` decodes it."""

    def __init__(
        self, source: object, name: str, config: AudioConfig, is_track: bool = False
    ) -> None:
        """Opens the audio. With `is_track`, the source is a video file."""
        self.source = source
        self.cache_key = ("audio", is_track)  # all that decides the result, apart from the source
        self._name = name
        self._config = config
        self._audio = AudioSource(source, name, config.rate, config.max_seconds, is_track)
        self.num_tokens = audio_tokens(math.ceil(self._audio.length() / config.hop))

    def estimate_memory(self) -> MemoryEstimate:
        """Returns the memory that `expand` takes to decode the clip and make its spectrogram."""
        config = self._config
        mel_frames = _MEL_FRAMES_PER_TOKEN * (self.num_tokens + 1)
        sample_bytes = 4 * mel_frames * config.hop  # float32, once in blocks and once joined
        fft_bytes = _FFT_BYTES_PER_SAMPLE * min(mel_frames, _FFT_BLOCK_FRAMES) * config.fft_size
        mel_bytes = 4 * mel_frames * config.mel_bins
        return MemoryEstimate(working=2 * sample_bytes + fft_bytes, decoded=mel_bytes)

    def expand(self) -> Segment:
        """Decodes the clip, and returns its tokens with one media item for each window."""
        config = self._config
        samples = self._audio.decode()
        mel = log_mel(
            samples,
            rate=config.rate,
            bins=config.mel_bins,
            window=config.fft_size,
            hop=config.hop,
            max_samples=config.max_seconds * config.rate,
        )
        items = []
        for start in range(0, len(mel), config.window):
            window = mel[start : start + config.window]
            num_tokens = audio_tokens(len(window))
            if num_tokens:
                items.append(MediaItem.of("audio", window, num_tokens))
        if not items:
            seconds = len(samples) / config.rate
            raise InputError(f"cannot use {self._name}: at {seconds:.3f} s it is too short to hear")
        return segments.audio(items, config.token_id)


class _SampleBlock(NamedTuple):
    """Consecutive mono samples."""

    samples: NDArray[np.float32]
    rate: int
    start_seconds: float | None = None  # on the file's clock, if it has one


class AudioSource:
    """Reads audio as mono samples at `rate`.

    The source is a path, a file's bytes, an (array, sampling rate) pair, or an array that is at
    `rate` already. With `is_track`, it is a video file, whose audio is taken from the moment of
    its first frame. Whatever is wrong with the source is an InputError that names it.
    """

    def __init__(
        self, source: object, name: str, rate: int, max_seconds: float, is_track: bool = False
    ) -> None:
        self._source = source
        self._name = name_with_path(name, source)
        self._rate = rate
        self._max_seconds = max_seconds
        self._is_track = is_track
        self._video_start: float | None = None
        self._is_known_complete = not is_file(source)

    def length(self) -> int:
        """Returns the number of samples without decoding. For a compressed file it may be off."""
        with as_input_errors(self._name):
            if is_file(self._source):
                seconds = self._seconds_from_packets()
            else:
                channels, rate = _read_channels(self._source, self._rate)
                seconds = channels.shape[1] / rate
            length = max(1, int(seconds * self._rate + 1e-6))
            self._check_length(length)
            return length

    def decode(self) -> NDArray[np.float32]:
        """Returns all the samples. Decoding stops as soon as there are too many."""
        with as_input_errors(self._name):
            blocks = self._read_file() if is_file(self._source) else self._read_array()
            arrays = []
            length = 0
            for samples in _resample(blocks, self._rate):
                length += len(samples)
                self._check_length(length)
                if not np.isfinite(samples).all():
                    raise InputError("it has samples that are NaN or infinite")
                arrays.append(samples)
            self._check_complete()
            if not length:
                raise InputError("it is empty")
            return np.concatenate(arrays)

    def _check_length(self, length: float) -> None:
        if length > round(self._max_seconds * self._rate):
            raise InputError(f"it is longer than {self._max_seconds:g} seconds")

    def _check_complete(self) -> None:
        if not self._is_known_complete:
            check_complete(self._source)
            self._is_known_complete = True

    def _read_array(self) -> Iterator[_SampleBlock]:
        channels, rate = _read_channels(self._source, self._rate)
        for start in range(0, channels.shape[1], _BLOCK_SAMPLES):
            samples = _to_mono(channels[:, start : start + _BLOCK_SAMPLES])
            peak = np.abs(samples).max()
            if _MAX_AMPLITUDE < peak < np.inf:
                raise InputError(f"floats must range from -1 to 1, but these reach {peak:g}")
            yield _SampleBlock(samples, rate)

    def _read_file(self) -> Iterator[_SampleBlock]:
        """Yields the file's samples. A video's track is kept in step with the video.

        So what comes before the first frame is dropped, and gaps are filled with silence.
        """
        video_start = self._video_start_seconds()
        elapsed_seconds = 0.0
        dropped_seconds = 0.0
        with open_container(self._source) as container:
            for samples, rate, start_seconds in _decode_blocks(container):
                gap = 0.0
                if video_start is not None and start_seconds is not None:
                    gap = start_seconds - video_start - elapsed_seconds
                at_start = not elapsed_seconds
                if at_start and gap < 0:
                    dropped_seconds += min(-gap, len(samples) / rate)
                    self._check_length(dropped_seconds * self._rate)
                    samples = samples[round(-gap * rate) :]
                elif at_start or gap > _MIN_GAP_SECONDS:
                    yield from _silence(round(gap * rate), rate)
                    elapsed_seconds += gap
                elapsed_seconds += len(samples) / rate
                yield _SampleBlock(samples, rate)
        if dropped_seconds > _MIN_GAP_SECONDS:
            message = "%s starts %.1f s before its first frame, from which it is heard"
            logger.warning(message, self._name, dropped_seconds)

    def _seconds_from_packets(self) -> float:
        """Returns a file's duration by its packets.

        A header may hold no duration, or only a guess from the bit rate.
        """
        video_start = self._video_start_seconds()
        end = None
        previous_duration = 0.0
        with open_container(self._source) as container:
            stream = _require_audio_stream(container)
            time_base = float(stream.time_base or 0)
            for packet in stream_packets(container, stream):
                duration = (packet.duration or 0) * time_base
                padding_before, padding_after = _encoder_padding(packet, stream)
                if video_start is None or packet.pts is None:
                    start = (end or 0) - padding_before
                else:
                    start = packet.pts * time_base - video_start
                end = start + duration
                # Some formats have taken the closing padding off the last packet already.
                if duration >= previous_duration:
                    end -= padding_after
                previous_duration = duration
                # Stop early, but leave a second for padding that a later packet may declare.
                self._check_length((end - 1) * self._rate)
        self._check_complete()
        if end is None:
            raise InputError("it is empty")
        if time_base >= 0.001:  # WebM rounds the last duration to a millisecond
            end -= time_base / 2
        return end

    def _video_start_seconds(self) -> float | None:
        """Returns the time of the video's first frame, or None if this is no video's track."""
        if self._is_track and self._video_start is None:
            with open_container(self._source) as container:
                stream = video_stream(container)
                if stream is not None:
                    self._video_start = FrameIndex(container, stream).start_seconds
        return self._video_start


def _silence(num_samples: int, rate: int) -> Iterator[_SampleBlock]:
    for remaining in range(num_samples, 0, -_BLOCK_SAMPLES):
        yield _SampleBlock(np.zeros(min(remaining, _BLOCK_SAMPLES), np.float32), rate)


def _require_audio_stream(container: "InputContainer") -> "AudioStream":
    stream = audio_stream(container)
    if stream is not None:
        return stream
    if video_stream(container):
        raise InputError("it is a video with no sound")
    raise InputError("it holds no sound")


def _encoder_padding(packet: "Packet[Any]", stream: "AudioStream") -> tuple[float, float]:
    """Returns the seconds that the encoder added before and after the packet's audio."""
    if not packet.has_sidedata("skip_samples"):
        return 0, 0
    before, after = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
    rate = _check_rate(stream.codec_context.sample_rate)
    return before / rate, after / rate


def _decode_blocks(container: "InputContainer") -> Iterator[_SampleBlock]:
    """Yields each frame of the file's audio as mono samples."""
    stream = _require_audio_stream(container)
    time_base = float(stream.time_base or 0)
    end_pts = (stream.start_time or 0) + (stream.duration or 0)
    is_flac = container.format.name == "flac"
    is_mp4 = container.format.name.startswith("mov")
    next_sample = 0
    for frame in _decode_frames(container, stream):
        # FLAC's demuxer silently skips damaged frames, but the frames are numbered.
        if is_flac:
            if next_sample and (frame.pts or 0) > next_sample:
                seconds = next_sample * time_base
                raise InputError(f"it is damaged: a part is missing after {seconds:.2f} seconds")
            next_sample = (frame.pts or 0) + frame.samples

        rate = _check_rate(frame.sample_rate)
        channels = frame.to_ndarray()
        if not frame.format.is_planar:
            channels = channels.reshape(-1, frame.layout.nb_channels).T
        samples = _to_mono(channels)
        # The samples past the duration of AAC's last frame only fill it up.
        if is_mp4 and frame.duration and frame.pts == end_pts - frame.duration:
            samples = samples[: round(frame.duration * time_base * rate)]
        start_seconds = None if frame.pts is None else frame.pts * time_base
        yield _SampleBlock(samples, rate, start_seconds)


def _decode_frames(container: "InputContainer", stream: "AudioStream") -> Iterator["AudioFrame"]:
    """Decodes the stream, and raises if a packet inside it is damaged.

    The last packet may be undecodable: it is a tag, or the frame in which a recorder was stopped.
    """
    import av

    max_errors = _MAX_BAD_PACKETS if container.format.name in ("mp3", "aac") else 0
    errors: list[av.FFmpegError] = []
    for packet in stream_packets(container, stream):
        if len(errors) > max_errors:
            raise errors[0]
        try:
            yield from stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            errors.append(error)
            continue
        # Audio follows a hole, and bare AAC declares no duration that would show it.
        if errors and container.format.name == "aac":
            raise errors[0]
    yield from stream.codec_context.decode(None)


def _read_channels(source: object, default_rate: int) -> tuple[NDArray[Any], int]:
    """Returns an array, or an (array, rate) pair, as [channels, samples] and its rate."""
    rate = default_rate
    if isinstance(source, tuple | list) and len(source) == 2:
        first, second = source
        if np.ndim(second) and not np.ndim(first):  # the order of Gradio and SciPy
            raise InputError("a pair must have the array first and the rate second")
        if np.ndim(first) and not np.ndim(second):
            source = first
            rate = _check_rate(np.asarray(second).item())

    array = np.asarray(source)
    if array.dtype.kind not in "fiu" or not array.ndim:
        actual = f"an array of {array.dtype}" if array.ndim else type(source).__name__
        raise InputError(
            f"it must be a path, bytes, an array of samples or an (array, rate) pair, not {actual}"
        )
    if not array.size:
        raise InputError("it is empty")
    if array.dtype.kind != "f" and array.itemsize > 4:
        raise InputError(
            f"{array.dtype} samples have no known scale; give floats from -1 to 1, or int16"
        )
    channels = np.atleast_2d(array)
    if array.ndim > 2 or min(channels.shape) > MAX_CHANNELS:
        raise InputError(
            "an array must be [samples], [channels, samples] or [samples, channels], "
            f"with at most {MAX_CHANNELS} channels, not {list(array.shape)}"
        )
    if channels.shape[0] > channels.shape[1]:
        channels = channels.T
    return channels, rate


def _check_rate(rate: object) -> int:
    """Returns a sampling rate as an int, or raises an InputError if it is not a usable one."""
    if isinstance(rate, numbers.Real):
        hertz = float(rate)
        if MIN_RATE <= hertz <= MAX_RATE and hertz.is_integer():
            return int(hertz)
    raise InputError(
        f"its sampling rate must be a whole number from {MIN_RATE:,} to {MAX_RATE:,}, not {rate!r}"
    )


def _to_mono(channels: NDArray[Any]) -> NDArray[np.float32]:
    """Returns the mean of the channels, with integers scaled to range from -1 to 1."""
    with np.errstate(over="ignore", invalid="ignore"):  # `decode` refuses what is not finite
        samples: NDArray[np.float32] = channels.mean(axis=0, dtype=np.float64).astype(np.float32)
    if channels.dtype.kind == "f":
        return samples
    full_scale = np.float32(2 ** (8 * channels.itemsize - 1))
    if channels.dtype.kind == "u":
        samples = samples - full_scale
    return samples / full_scale


def _resample(blocks: Iterable[_SampleBlock], rate: int) -> Iterator[NDArray[Any]]:
    """Yields the blocks' samples at `rate`. Files that were joined may change their rate midway."""
    for source_rate, same_rate_blocks in groupby(blocks, key=lambda block: block.rate):
        arrays = (block.samples for block in same_rate_blocks if len(block.samples))
        if source_rate == rate:
            yield from arrays
            continue
        require_av(f"resampling it from {source_rate} to {rate} Hz")
        import av

        # With FFmpeg's default of 32 taps, tones just above the new Nyquist frequency fold back
        # into the top mel bins.
        options = {"filter_size": "128"}
        resampler = av.AudioResampler("flt", "mono", rate, options=options, threads=1)
        for samples in arrays:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = source_rate
            for resampled in resampler.resample(frame):
                yield resampled.to_ndarray()[0]
        for resampled in resampler.resample(None):
            yield resampled.to_ndarray()[0]


def log_mel(
    samples: NDArray[np.float32], *, rate: int, bins: int, window: int, hop: int, max_samples: int
) -> NDArray[np.float32]:
    """Returns Whisper's log-mel spectrogram, [ceil(len(samples) / hop), bins].

    These are the clip's own frames, computed as if it were padded with zeros to `max_samples`.
    """
    if not 0 < len(samples) <= max_samples:
        raise InputError(
            f"a clip must have from 1 to {max_samples:,} samples, not {len(samples):,}"
        )
    num_frames = math.ceil(len(samples) / hop)
    # Frames past the clip's end that still overlap it are dropped, but one may hold the maximum.
    num_overlapping = math.ceil((len(samples) + window // 2) / hop)
    num_computed = max(num_frames, min(num_overlapping, max_samples // hop))

    hann_window = np.hanning(window + 1)[:-1]
    filters = _mel_filters(rate, bins, window)
    mel = np.empty((num_computed, bins), np.float32)
    for first in range(0, num_computed, _FFT_BLOCK_FRAMES):
        last = min(first + _FFT_BLOCK_FRAMES, num_computed) - 1
        # Frames are centred, and the padded clip is mirrored at both ends.
        indices = np.abs(np.arange(first * hop, last * hop + window) - window // 2)
        indices = np.minimum(indices, 2 * (max_samples - 1) - indices)
        block = np.where(indices < len(samples), samples.take(indices, mode="clip"), 0)
        spectrum = np.fft.rfft(sliding_window_view(block, window)[::hop] * hann_window)
        # Not `@`: BLAS starts a thread for each of the host's cores, whatever the container allows.
        energy = np.einsum("tf,fb->tb", spectrum.real**2 + spectrum.imag**2, filters)
        mel[first : last + 1] = np.log10(np.maximum(energy, 1e-10))

    np.maximum(mel, mel.max() - 8, out=mel)
    mel += 4
    mel /= 4
    return mel[:num_frames]


@lru_cache(maxsize=4)
def _mel_filters(rate: int, bins: int, window: int) -> NDArray[np.float64]:
    """Returns the filter bank, [frequencies, bins].

    The filters are triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mel)
    and logarithmic above.
    """
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_MEL_MAX_HERTZ / 1000) / log_step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(log_step * (mels - 15)))
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, rate // 2, window // 2 + 1)[:, None]
    rising = (hertz - low) / (middle - low)
    falling = (high - hertz) / (high - middle)
    triangles = np.minimum(rising, falling).clip(min=0)
    return np.asarray(triangles * 2 / (high - low))
