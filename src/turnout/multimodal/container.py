"""Opening a video or audio file with PyAV, and saying what is wrong with it."""

import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, pairwise
from typing import IO, TYPE_CHECKING, Any

from turnout.errors import InputError
from turnout.multimodal.cancellation import stop_if_abandoned
from turnout.multimodal.memory_budget import BudgetError
from turnout.multimodal.paths import open_path
from turnout.validation import one_line

if TYPE_CHECKING:
    from av import AudioStream, Packet, VideoStream
    from av.container import InputContainer

MAX_SECONDS = 7200  # of a video
MAX_FRAME_PIXELS = 8192 * 4352  # 8K, rounded up to a decoder's blocks
MAX_PACKETS = 1_000_000  # of one stream: two hours at 120 frames a second, and some more
_MAX_RESYNCS = 1000  # attempts to find the next packet, each of which skips up to 64 kB of junk
# FFmpeg knows hundreds more. Some, such as playlists and concat scripts, open other files and URLs.
_DEMUXERS = (
    "mov,matroska,gif,avi,mpegts,mpeg,flv,asf,ogg,wav,w64,mp3,flac,aac,ac3,eac3,aiff,caf,au,amr"
)
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*")
_IMAGE_BRANDS = (b"WEBP", b"avif", b"heic", b"heix", b"mif1")


def is_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


@contextmanager
def faults_of(name: str) -> Iterator[None]:
    """Turn whatever goes wrong into a one-line InputError that names the file."""
    try:
        yield
    except BudgetError:  # no fault of the file's
        raise
    except Exception as error:  # FFmpeg's codes come as nearly every built-in exception
        cause = one_line(getattr(error, "strerror", None) or error)
        if type(error).__module__ == "av.error" or not cause:
            cause = f"it is damaged ({cause or type(error).__name__})"
        raise InputError(f"cannot use {name}: {cause}") from error


def require_av(purpose: str) -> None:
    try:
        import av  # noqa: F401
    except ImportError:
        raise InputError(f"{purpose} needs an optional package: pip install av") from None


@contextmanager
def opened(source: object, reported_size: int | None = None) -> Iterator["InputContainer"]:
    """Opens a file for demuxing. FFmpeg is told `reported_size`, if given; 0 means unknown."""
    with open_file(source) as file:
        require_av("reading it")
        import av

        head = file.read(512)
        if not head:
            raise InputError("it is empty")
        if head.startswith(_IMAGE_STARTS) or head[8:12] in _IMAGE_BRANDS:
            raise InputError("it is an image")
        file.seek(0)
        # Left alone, FFmpeg decodes a few frames and any cover art as it opens a file, whatever their size.
        options = dict(
            format_whitelist=_DEMUXERS, protocol_whitelist="none", codec_whitelist=_audio_decoders()
        )
        if head.startswith(b"FLV"):  # PyAV warns of an option that the demuxer does not take
            options["flv_full_metadata"] = "1"  # for the declared file size
        # Tags are in any encoding. Before 19, PyAV fails on those that are not UTF-8.
        lenient: dict[str, Any] = (
            dict(metadata_errors="replace") if av.__version__.startswith("18.") else {}
        )
        reader = _Nameless(file, reported_size)
        try:
            container = av.open(
                reader, "r", container_options=options, buffer_size=1 << 17, **lenient
            )
        except av.FFmpegError as error:
            if not any(byte < 9 for byte in head):
                raise InputError("it is text") from error
            formats = "MP4, MOV, WebM, MKV, AVI, GIF, WAV, MP3, FLAC, M4A or Ogg"
            cause = f"it is cut short or damaged, or is not in a common format such as {formats}"
            raise InputError(cause) from error
        with container:
            yield container


def video_stream(container: "InputContainer") -> "VideoStream | None":
    from av.stream import Disposition

    pictures = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
    streams = [stream for stream in container.streams.video if not stream.disposition & pictures]
    return max(streams, key=lambda stream: stream.disposition & Disposition.default, default=None)


def audio_stream(container: "InputContainer") -> "AudioStream | None":
    from av.stream import Disposition

    streams = (
        container.streams.audio
    )  # beside AAC, an iPhone writes spatial audio that FFmpeg cannot decode
    return max(
        streams,
        key=lambda one: (bool(one.codec_context), one.disposition & Disposition.default),
        default=None,
    )


def packets(
    container: "InputContainer", stream: "VideoStream | AudioStream"
) -> Iterator["Packet[Any]"]:
    """Yields the packets of one stream for decoding."""
    from av.stream import Discard

    if not stream.codec_context:
        raise InputError(f"its {stream.type} is in a codec that FFmpeg cannot decode")
    for other in container.streams:
        other.discard = Discard.default if other.index == stream.index else Discard.all
    for packet, following in pairwise(chain(demux(container, [stream]), [None])):
        assert packet is not None
        # A file may end inside a frame. Part of a picture is of no use, but part of a sound is.
        if following is not None or not packet.is_corrupt or stream.type == "audio":
            yield packet


def demux(
    container: "InputContainer", streams: "Sequence[VideoStream | AudioStream]"
) -> Iterator["Packet[Any]"]:
    """Yields the streams' packets, without the empty ones, which would end a decoder's stream.

    Bytes that FFmpeg cannot parse are junk if no packet follows them, and damage if one does.
    """
    import av

    counts = Counter[int]()
    damage = None
    for _ in range(_MAX_RESYNCS):
        try:
            for packet in container.demux(*streams):
                stop_if_abandoned()
                if not packet.size:
                    continue
                if damage:
                    raise InputError(damage)
                counts[packet.stream_index] += 1
                if counts[packet.stream_index] > MAX_PACKETS:
                    raise InputError(
                        f"its {packet.stream.type} has more than {MAX_PACKETS:,} frames"
                    )
                yield packet
            return
        except av.BlockingIOError:  # FFmpeg asks to be called again
            continue
        except av.InvalidDataError as error:
            damage = f"it is damaged ({error.strerror})"
    raise InputError(damage or "it is damaged")


def open_file(source: object) -> IO[bytes]:
    """Opens a path or a file's bytes for reading."""
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"it must be a path or a file's bytes, not {type(source).__name__}")
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise InputError("Turnout does not download video or audio; give a file or its bytes")
    return open_path(source)


@cache
def _audio_decoders() -> str:
    import av

    names = []
    for name in av.codecs_available:
        try:
            if av.Codec(name, "r").type == "audio":
                names.append(name)
        except ValueError:  # only an encoder
            continue
    return ",".join(names)


class _Nameless:
    """A file whose extension FFmpeg cannot see."""

    def __init__(self, file: IO[bytes], reported_size: int | None) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek
        self._reported_size = reported_size

    def seek(self, offset: int, whence: int) -> int:
        if whence == os.SEEK_END and self._reported_size is not None:  # FFmpeg asks for the size
            return self._reported_size + offset
        try:
            return self._seek(offset, whence)
        except (
            OSError,
            OverflowError,
            ValueError,
        ):  # FFmpeg gets over a failed seek, but PyAV would print it
            return -1
