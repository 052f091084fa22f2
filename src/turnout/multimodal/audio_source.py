"""Reading audio, from a file or an array, into mono samples at the model's rate."""

import logging
import numbers
import struct
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from turnout.errors import InputError
from turnout.multimodal.container import (
    audio_stream,
    faults_of,
    is_file,
    opened,
    packets,
    require_av,
    video_stream,
)
from turnout.multimodal.paths import with_path
from turnout.multimodal.truncated_files import check_complete
from turnout.multimodal.video_index import Timeline

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

MIN_RATE, MAX_RATE = 1000, 768_000
MAX_CHANNELS = 64
_LOUDEST = 16  # a mix may overshoot 1, but beyond this it is on an integer's scale
_BLOCK = 1 << 16  # samples
_MIN_GAP = 0.1  # seconds; a recorder's clock wavers by less
_MAX_BAD_PACKETS = (
    32  # of an MP3 or bare AAC, in which stray tags and joins look like damaged frames
)
_Piece = tuple[NDArray[np.float32], int]  # mono samples and their rate
logger = logging.getLogger(__name__)


class AudioSource:
    """A path, a file's bytes, an (array, sampling rate) pair, or an array that is at `rate` already.

    With `track`, it is a video file whose sound is wanted, from the moment of its first frame. Whatever is wrong with
    it is an InputError that names it.
    """

    def __init__(
        self, source: object, name: str, rate: int, max_seconds: float, track: bool = False
    ) -> None:
        self._source, self._name = source, with_path(name, source)
        self._rate, self._max_seconds, self._track = rate, max_seconds, track
        self._origin: float | None = None
        self._known_complete = not is_file(source)

    def length(self) -> int:
        """The number of samples at `rate`, without decoding. For a compressed file it may be a little off."""
        with faults_of(self._name):
            if is_file(self._source):
                seconds = self._stated_seconds()
            else:
                channels, rate = _channels(self._source, self._rate)
                seconds = channels.shape[1] / rate
            length = max(1, int(seconds * self._rate + 1e-6))
            self._check_length(length)
            return length

    def decode(self) -> NDArray[np.float32]:
        with faults_of(self._name):
            blocks, length = [], 0
            for block in _resampled(
                self._from_file() if is_file(self._source) else self._from_array(), self._rate
            ):
                length += len(block)
                self._check_length(length)
                if not np.isfinite(block).all():
                    raise InputError("it has samples that are NaN or infinite")
                blocks.append(block)
            self._check_complete()
            if not length:
                raise InputError("it is empty")
            return np.concatenate(blocks)

    def _check_length(self, length: float) -> None:
        if length > round(self._max_seconds * self._rate):
            raise InputError(f"it is longer than {self._max_seconds:g} seconds")

    def _check_complete(self) -> None:
        if not self._known_complete:
            check_complete(self._source)
            self._known_complete = True

    def _from_array(self) -> Iterator[_Piece]:
        channels, rate = _channels(self._source, self._rate)
        for start in range(0, channels.shape[1], _BLOCK):
            samples = _mono(channels[:, start : start + _BLOCK])
            if _LOUDEST < (peak := np.abs(samples).max()) < np.inf:
                raise InputError(f"floats must range from -1 to 1, but these reach {peak:g}")
            yield samples, rate

    def _from_file(self) -> Iterator[_Piece]:
        origin, position, dropped = self._first_frame_time(), 0.0, 0.0  # in seconds
        with opened(self._source) as container:
            for samples, rate, time in _decoded(container):
                gap = 0 if origin is None or time is None else time - origin - position
                if gap < 0 and not position:
                    dropped += min(-gap, len(samples) / rate)
                    self._check_length(dropped * self._rate)
                    samples = samples[round(-gap * rate) :]
                elif (
                    gap > _MIN_GAP or not position
                ):  # silence keeps the sound in step with the picture
                    for left in range(round(gap * rate), 0, -_BLOCK):
                        yield np.zeros(min(left, _BLOCK), np.float32), rate
                    position += gap
                position += len(samples) / rate
                yield samples, rate
        if dropped > _MIN_GAP:
            logger.warning(
                "%s starts %.1f s before its first frame, from which it is heard",
                self._name,
                dropped,
            )

    def _stated_seconds(self) -> float:
        """By the packets, since a header may hold no duration, or a guess from the bit rate."""
        origin, seconds = self._first_frame_time(), None
        with opened(self._source) as container:
            stream = _stream(container)
            tick, previous = float(stream.time_base or 0), 0.0
            for packet in packets(container, stream):
                length, (before, after) = (packet.duration or 0) * tick, _padding(packet, stream)
                start = (
                    (seconds or 0) - before
                    if origin is None or packet.pts is None
                    else packet.pts * tick - origin
                )
                # Some formats have taken the closing padding off the last packet's length already.
                seconds, previous = start + length - (after if length >= previous else 0), length
                self._check_length(
                    (seconds - 1) * self._rate
                )  # early, with room for padding yet to be named
        self._check_complete()
        if seconds is None:
            raise InputError("it is empty")
        return seconds - (
            tick / 2 if tick >= 0.001 else 0
        )  # WebM rounds the last length to a millisecond

    def _first_frame_time(self) -> float | None:
        if self._track and self._origin is None:
            with opened(self._source) as container:
                if (stream := video_stream(container)) is not None:
                    self._origin = Timeline(container, stream).start
        return self._origin


def _stream(container: "InputContainer") -> "AudioStream":
    if (stream := audio_stream(container)) is None:
        raise InputError(
            "it is a video with no sound" if video_stream(container) else "it holds no sound"
        )
    return stream


def _padding(packet: "Packet[Any]", stream: "AudioStream") -> tuple[float, float]:
    """The seconds that the encoder added before and after the sound."""
    if not packet.has_sidedata("skip_samples"):
        return 0, 0
    before, after = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
    rate = _checked_rate(stream.codec_context.sample_rate)
    return before / rate, after / rate


def _decoded(
    container: "InputContainer",
) -> Iterator[tuple[NDArray[np.float32], int, float | None]]:
    """Mono samples, their rate, and the time of the first."""
    stream = _stream(container)
    tick, end = float(stream.time_base or 0), (stream.start_time or 0) + (stream.duration or 0)
    next_sample = 0
    for frame in _frames(container, stream):
        if (
            container.format.name == "flac"
        ):  # whose frames are numbered, and whose demuxer skips damaged ones
            if next_sample and (frame.pts or 0) > next_sample:
                raise InputError(
                    f"it is damaged: a part is missing after {next_sample * tick:.2f} seconds"
                )
            next_sample = (frame.pts or 0) + frame.samples
        rate, array = _checked_rate(frame.sample_rate), frame.to_ndarray()
        samples = _mono(
            array if frame.format.is_planar else array.reshape(-1, frame.layout.nb_channels).T
        )
        if (
            frame.duration
            and frame.pts == end - frame.duration
            and container.format.name.startswith("mov")
        ):
            samples = samples[
                : round(frame.duration * tick * rate)
            ]  # the rest only fills AAC's last frame
        yield samples, rate, None if frame.pts is None else frame.pts * tick


def _frames(container: "InputContainer", stream: "AudioStream") -> Iterator["AudioFrame"]:
    """Decodes the stream, and raises if a packet inside it is damaged.

    The last packet may be undecodable: it is a tag, or the frame in which a recorder was stopped.
    """
    import av

    allowed = _MAX_BAD_PACKETS if container.format.name in ("mp3", "aac") else 0
    errors: list[av.FFmpegError] = []
    for packet in packets(container, stream):
        if len(errors) > allowed:
            raise errors[0]
        try:
            yield from stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            errors.append(error)
            continue
        if (
            errors and container.format.name == "aac"
        ):  # sound follows a hole, which no declared duration would show
            raise errors[0]
    yield from stream.codec_context.decode(None)


def _channels(source: object, rate: int) -> tuple[NDArray[Any], int]:
    """An array as [channels, samples], and its rate."""
    if (
        isinstance(source, tuple | list)
        and len(source) == 2
        and bool(np.ndim(source[0])) != bool(np.ndim(source[1]))
    ):
        if np.ndim(source[1]):  # the order of Gradio and SciPy
            raise InputError("a pair must have the array first and the rate second")
        source, rate = source[0], _checked_rate(np.asarray(source[1]).item())
    array = np.asarray(source)
    if array.dtype.kind not in "fiu" or not array.ndim:
        given = f"an array of {array.dtype}" if array.ndim else type(source).__name__
        raise InputError(
            f"it must be a path, bytes, an array of samples or an (array, rate) pair, not {given}"
        )
    if not array.size:
        raise InputError("it is empty")
    if array.dtype.kind != "f" and array.itemsize > 4:
        raise InputError(
            f"{array.dtype} samples have no known scale; give floats from -1 to 1, or int16"
        )
    channels = np.atleast_2d(array)
    if array.ndim > 2 or min(channels.shape) > MAX_CHANNELS:
        wanted = f"[samples], [channels, samples] or [samples, channels], with at most {MAX_CHANNELS} channels"
        raise InputError(f"an array must be {wanted}, not {list(array.shape)}")
    return channels.T if len(channels) > channels.shape[1] else channels, rate


def _checked_rate(rate: object) -> int:
    if (
        not isinstance(rate, numbers.Real)
        or not MIN_RATE <= float(rate) <= MAX_RATE
        or float(rate) % 1
    ):
        raise InputError(
            f"its sampling rate must be a whole number from {MIN_RATE:,} to {MAX_RATE:,}, not {rate!r}"
        )
    return int(float(rate))


def _mono(channels: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore", invalid="ignore"):  # refused later, by name
        samples: NDArray[np.float32] = channels.mean(axis=0, dtype=np.float64).astype(np.float32)
    if channels.dtype.kind == "f":
        return samples
    full = np.float32(2 ** (8 * channels.itemsize - 1))
    return (samples - full if channels.dtype.kind == "u" else samples) / full


def _resampled(pieces: Iterable[_Piece], rate: int) -> Iterator[NDArray[Any]]:
    for given, run in groupby(
        pieces, key=lambda piece: piece[1]
    ):  # files that were joined may change rate
        blocks = (samples for samples, _ in run if len(samples))
        if given == rate:
            yield from blocks
            continue
        require_av(f"resampling it from {given} to {rate} Hz")
        import av

        # With FFmpeg's default of 32 taps, tones just above the new Nyquist frequency fold back into the top mel bins.
        resampler = av.AudioResampler(
            "flt", "mono", rate, options={"filter_size": "128"}, threads=1
        )
        for block in blocks:
            frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
            frame.sample_rate = given
            yield from (done.to_ndarray()[0] for done in resampler.resample(frame))
        yield from (done.to_ndarray()[0] for done in resampler.resample(None))
