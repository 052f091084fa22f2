"""Opens and demuxes a video or audio file with PyAV, and says what is wrong with it.

PyAV is optional, so it is imported only where it is used.
"""

import io
import os
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import IO, TYPE_CHECKING, Any

from turnout.errors import InputError
from turnout.multimodal.io import open_path, raise_if_cancelled
from turnout.multimodal.memory import BudgetError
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
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*")
_IMAGE_BRANDS = (b"WEBP", b"avif", b"heic", b"heix", b"mif1")

# A header is off by its own length, a frame or an encoder's padding, however long the file is.
_MAX_MISSING_SECONDS = 0.5
_MAX_MISSING_FRACTION = 0.1
# FFmpeg's names for the formats whose header has a duration. For others it measures or estimates.
_DECLARING_FORMATS = {"mov", "matroska", "avi", "flv", "asf", "wav", "aiff", "au", "flac", "mp3"}
_LOSSLESS_FORMATS = {"wav", "aiff", "au", "flac"}
# A program that streams cannot know the length, and declares at least this many bytes of samples.
_PLACEHOLDER_BYTES = 10**9
# FFmpeg ignores the duration of a WAV that is smaller than declared, and of an MP3 that is larger.
_REPORTED_SIZES = {"wav": 1 << 33, "mp3": 1}
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


@contextmanager
def as_input_errors(name: str) -> Iterator[None]:
    """Turns whatever goes wrong in the block into a one-line InputError that names the file."""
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
    """Raises an InputError that says what to install, if PyAV is missing."""
    try:
        import av  # noqa: F401
    except ImportError:
        raise InputError(f"{purpose} needs an optional package: pip install av") from None


@contextmanager
def open_container(source: object, reported_size: int | None = None) -> Iterator["InputContainer"]:
    """Opens a file for demuxing. FFmpeg is told `reported_size`, if given; 0 means unknown."""
    with _open_file(source) as file:
        require_av("reading it")
        import av

        head = file.read(512)
        if not head:
            raise InputError("it is empty")
        if head.startswith(_IMAGE_SIGNATURES) or head[8:12] in _IMAGE_BRANDS:
            raise InputError("it is an image")
        file.seek(0)
        try:
            container = av.open(_NamelessFile(file, reported_size), "r", **_open_arguments(head))
        except av.FFmpegError as error:
            has_control_bytes = any(byte < 9 for byte in head)
            if not has_control_bytes:
                raise InputError("it is text") from error
            formats = "MP4, MOV, WebM, MKV, AVI, GIF, WAV, MP3, FLAC, M4A or Ogg"
            cause = f"it is cut short or damaged, or is not in a common format such as {formats}"
            raise InputError(cause) from error
        with container:
            yield container


def _open_arguments(head: bytes) -> dict[str, Any]:
    """Returns the keyword arguments of `av.open` for a file that starts with these bytes."""
    import av

    options = {
        "format_whitelist": _DEMUXERS,
        "protocol_whitelist": "none",
        # Left alone, FFmpeg decodes a few frames and any cover art as it opens a file, whatever
        # their size.
        "codec_whitelist": _audio_decoders(),
    }
    if head.startswith(b"FLV"):  # PyAV warns of an option that the demuxer does not take
        options["flv_full_metadata"] = "1"  # for the declared file size
    arguments: dict[str, Any] = {"container_options": options, "buffer_size": 1 << 17}
    # Tags are in any encoding. Before version 19, PyAV fails on those that are not UTF-8.
    if av.__version__.startswith("18."):
        arguments["metadata_errors"] = "replace"
    return arguments


def video_stream(container: "InputContainer") -> "VideoStream | None":
    """Returns the video stream that a player would show. Cover art and thumbnails do not count."""
    from av.stream import Disposition

    stills = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
    streams = [stream for stream in container.streams.video if not stream.disposition & stills]
    return max(streams, key=lambda stream: stream.disposition & Disposition.default, default=None)


def audio_stream(container: "InputContainer") -> "AudioStream | None":
    """Returns the default audio stream, preferring those that FFmpeg can decode.

    Beside AAC, an iPhone writes spatial audio, for which FFmpeg has no decoder.
    """
    from av.stream import Disposition

    def preference(stream: "AudioStream") -> tuple[bool, int]:
        return bool(stream.codec_context), stream.disposition & Disposition.default

    return max(container.streams.audio, key=preference, default=None)


def stream_packets(
    container: "InputContainer", stream: "VideoStream | AudioStream"
) -> Iterator["Packet[Any]"]:
    """Yields the packets of one stream for decoding."""
    from av.stream import Discard

    if not stream.codec_context:
        raise InputError(f"its {stream.type} is in a codec that FFmpeg cannot decode")
    for other in container.streams:
        other.discard = Discard.default if other.index == stream.index else Discard.all
    previous = None
    for packet in _demux(container, [stream]):
        if previous is not None:
            yield previous
        previous = packet
    # A file may end inside a frame. Part of an audio frame is of use, but part of an image is not.
    if previous is not None and (stream.type == "audio" or not previous.is_corrupt):
        yield previous


def _demux(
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
                raise_if_cancelled()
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


def _open_file(source: object) -> IO[bytes]:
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
    """Returns the names of all of FFmpeg's audio decoders, with commas between them."""
    import av

    names = []
    for name in av.codecs_available:
        try:
            if av.Codec(name, "r").type == "audio":
                names.append(name)
        except ValueError:  # only an encoder
            continue
    return ",".join(names)


class _NamelessFile:
    """A file whose extension FFmpeg cannot see, so that the content alone decides its format."""

    def __init__(self, file: IO[bytes], reported_size: int | None) -> None:
        self.read = file.read
        self.tell = file.tell
        self._seek = file.seek
        self._reported_size = reported_size

    def seek(self, offset: int, whence: int) -> int:
        if whence == os.SEEK_END and self._reported_size is not None:  # FFmpeg asks for the size
            return self._reported_size + offset
        try:
            return self._seek(offset, whence)
        except (OSError, OverflowError, ValueError):
            return -1  # FFmpeg recovers from a failed seek, but PyAV would print the exception


def check_complete(source: object) -> None:
    """Raises an InputError if the file plays for much less time than it declares.

    FFmpeg reads a file that has lost its end without an error. Headers are often wrong, so a file
    whose size in bytes shows that it is whole is read whatever its duration is.
    """
    with open_container(source) as container:
        format_name = container.format.name.partition(",")[0]
        if format_name not in _DECLARING_FORMATS:
            return
        if _size_rules_out_a_cut(source, container, format_name):
            return
        if format_name == "mov":
            _check_each_stream(container)
            return
        declared = _declared_seconds(source, format_name)
        if declared:
            present = max(_stream_ends(container).values(), default=0)
            _check_duration(present, declared)


def _check_each_stream(container: "InputContainer") -> None:
    """Checks the video and the audio of an MP4, which may store one after the other."""
    ends = _stream_ends(container)
    for stream in _main_streams(container):
        time_base = float(stream.time_base or 0)
        start = (stream.start_time or 0) * time_base
        present = ends.get(stream.index, start) - start
        _check_duration(present, declared=(stream.duration or 0) * time_base)


def _check_duration(present: float, declared: float) -> None:
    if declared - present > min(_MAX_MISSING_SECONDS, _MAX_MISSING_FRACTION * declared):
        raise InputError(
            f"it is cut short: it has {present:.2f} of the {declared:.2f} seconds that it declares"
        )


def _main_streams(container: "InputContainer") -> list["VideoStream | AudioStream"]:
    streams = (video_stream(container), audio_stream(container))
    return [stream for stream in streams if stream is not None]


def _stream_ends(container: "InputContainer") -> dict[int, float]:
    """Returns the second at which each video and audio stream ends, by the stream's index."""
    ends: dict[int, float] = {}
    for packet in _demux(container, [*container.streams.video, *container.streams.audio]):
        start = packet.dts if packet.pts is None else packet.pts
        if start is not None and packet.time_base:
            end = (start + (packet.duration or 0)) * float(packet.time_base)
            ends[packet.stream_index] = max(end, ends.get(packet.stream_index, end))
    return ends


def _declared_seconds(source: object, format_name: str) -> float | None:
    """Returns the duration in the file's header, or None if it has none or a placeholder.

    FFmpeg is not told the file's true size, since it would estimate a missing duration from that,
    and shorten a declared one to fit.
    """
    import av

    with open_container(source, reported_size=_REPORTED_SIZES.get(format_name, 0)) as container:
        if not container.duration:
            return None
        seconds: float = container.duration / av.time_base
        declared_frames = max((stream.frames for stream in container.streams.video), default=0)
        if declared_frames > MAX_PACKETS:  # the placeholder of a streamed AVI
            return None
        if format_name in _LOSSLESS_FORMATS:
            codec = container.streams.audio[0].codec_context
            bytes_per_second = codec.sample_rate * codec.channels * codec.format.bytes
            if seconds * bytes_per_second >= _PLACEHOLDER_BYTES:
                return None
        return seconds


def _size_rules_out_a_cut(source: object, container: "InputContainer", format_name: str) -> bool:
    """Returns whether the file has all the bytes that it declares, or was streamed.

    The header of a streamed file was written before its content, so its duration is a guess.
    """
    with _open_file(source) as file:
        head = file.read(512)
        size = file.seek(0, os.SEEK_END)
    match format_name:
        case "mov":
            indexes = [stream.index_entries for stream in _main_streams(container)]
            return all(len(index) and index[-1].pos + index[-1].size <= size for index in indexes)
        case "matroska":
            return _matroska_size(head) <= size
        case "flv":
            filesize = container.metadata.get("filesize", "")
            return not filesize.isdecimal() or int(filesize) <= size
        case "asf":  # FFmpeg keeps the duration only if the declared size is about right
            return container.duration is not None
        case "wav" | "avi" | "aiff":
            (declared,) = struct.unpack("<I" if head.startswith(b"RIFF") else ">I", head[4:8])
            return size in (declared + 8, declared)  # some writers count the first 8 bytes
    return False


def _matroska_size(head: bytes) -> int:
    """Returns the file size that a Matroska header declares, or 0 if it leaves the size open."""
    before, segment_id, after = head.partition(_MATROSKA_SEGMENT_ID)
    if not after:
        return 0
    width = 9 - after[0].bit_length()  # the leading zeros count the number's further bytes
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(after[:width]) & unknown
    return 0 if length == unknown else len(before) + len(segment_id) + width + length
