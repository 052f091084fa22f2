"""Refuses a video or audio file that has lost its end, which FFmpeg reads without an error.

A file is cut short if it plays for much less time than its header declares. Headers are often
wrong, so a file whose size in bytes shows that it is whole is read whatever its duration is.
"""

import os
from typing import TYPE_CHECKING

from turnout.errors import InputError
from turnout.multimodal.container import (
    MAX_PACKETS,
    audio_stream,
    demux,
    open_file,
    opened,
    video_stream,
)

if TYPE_CHECKING:
    from av import AudioStream, VideoStream
    from av.container import InputContainer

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


def check_complete(source: object) -> None:
    """Raises an InputError if the file plays for much less time than it declares."""
    with opened(source) as container:
        format_name = container.format.name.partition(",")[0]
        if format_name not in _DECLARING_FORMATS:
            return
        if _size_rules_out_a_cut(source, container, format_name):
            return
        if format_name == "mov":
            _check_each_stream(container)
        elif declared := _declared_seconds(source, format_name):
            _check_duration(max(_stream_ends(container).values(), default=0), declared)


def _check_each_stream(container: "InputContainer") -> None:
    """Checks the picture and the sound of an MP4, which may store one after the other."""
    ends = _stream_ends(container)
    for stream in _played_streams(container):
        tick = float(stream.time_base or 0)
        start = (stream.start_time or 0) * tick
        _check_duration(ends.get(stream.index, start) - start, (stream.duration or 0) * tick)


def _check_duration(present: float, declared: float) -> None:
    if declared - present > min(_MAX_MISSING_SECONDS, _MAX_MISSING_FRACTION * declared):
        raise InputError(
            f"it is cut short: it has {present:.2f} of the {declared:.2f} seconds that it declares"
        )


def _played_streams(container: "InputContainer") -> list["VideoStream | AudioStream"]:
    streams = (video_stream(container), audio_stream(container))
    return [stream for stream in streams if stream is not None]


def _stream_ends(container: "InputContainer") -> dict[int, float]:
    """Returns the second at which each video and audio stream ends, by the stream's index."""
    ends: dict[int, float] = {}
    for packet in demux(container, [*container.streams.video, *container.streams.audio]):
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

    with opened(source, reported_size=_REPORTED_SIZES.get(format_name, 0)) as container:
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
    with open_file(source) as file:
        head = file.read(512)
        size = file.seek(0, os.SEEK_END)
    match format_name:
        case "mov":
            indexes = [stream.index_entries for stream in _played_streams(container)]
            return all(len(index) and index[-1].pos + index[-1].size <= size for index in indexes)
        case "matroska":
            return _matroska_size(head) <= size
        case "flv":
            filesize = container.metadata.get("filesize", "")
            return not filesize.isdecimal() or int(filesize) <= size
        case "asf":  # FFmpeg keeps the duration only if the declared size is about right
            return container.duration is not None
        case "wav" | "avi" | "aiff":
            declared = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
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
