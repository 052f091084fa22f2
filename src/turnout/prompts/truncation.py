"""Whether a media file ends before its own structure says that it does. FFmpeg reads such a file without a word."""

import os
from collections.abc import Callable
from typing import IO, Literal

_Read = Callable[[int, int], bytes]  # from an offset and a count
_MOST_STEPS = 300_000  # a file with more parts than this gets the benefit of the doubt
_UNKNOWN_SIZE = 0x7F00_0000  # programs that stream a WAV or AIFF file put one of several huge sizes in its header
_ADTS = (b"\xff\xf0", b"\xff\xf1", b"\xff\xf8", b"\xff\xf9")  # how a frame of bare AAC starts


def is_cut_short(file: IO[bytes]) -> bool:
    size = file.seek(0, os.SEEK_END)

    def read(offset: int, count: int) -> bytes:
        file.seek(min(offset, size))
        return file.read(count)

    head = read(0, 12)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        return _mp4(read, size)
    if head[8:] == b"AVI " and read(offset := 8 + int.from_bytes(head[4:8], "little"), 4) == b"RIFF":  # over 1 GB
        return _frames(read, size, offset, (b"RIFF",), lambda chunk: 8 + int.from_bytes(chunk[4:], "little"))
    if head.startswith((b"RIFF", b"FORM")):
        return _chunks(read, size, "little" if head.startswith(b"RIFF") else "big")
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska(read, size)
    if head.startswith((b"GIF87a", b"GIF89a")):
        return _gif(read, size)
    if head.startswith(b"OggS"):
        return _ogg(read, size)
    if head.startswith(b"FLV\1"):
        return _frames(read, size, 13, (b"\x08", b"\x09", b"\x12"), lambda tag: 15 + int.from_bytes(tag[1:4]))
    if head.startswith(_ADTS):
        return _frames(read, size, 0, _ADTS, lambda header: int.from_bytes(header[3:6]) >> 5 & 0x1FFF)
    if head.startswith((b"ID3", b"\xff")):
        return _mp3(read, size)
    return all(read(188 * packet, 1) == b"\x47" for packet in range(4)) and size % 188 > 0  # MPEG-TS


def _frames(read: _Read, size: int, offset: int, starts: tuple[bytes, ...], length: Callable[[bytes], int]) -> bool:
    for _ in range(_MOST_STEPS):
        header = read(offset, 8)
        if not header.startswith(starts):
            break
        offset += max(6, length(header))
    return offset > size


def _mp4(read: _Read, size: int) -> bool:
    offset, seen = 0, set[bytes]()
    for _ in range(_MOST_STEPS):
        box = read(offset, 16)
        length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4]) or size - offset
        if len(box) < 8 or length < 8:
            return not {b"moov", b"mdat"} <= seen and offset + 8 > size
        offset += length
        if offset > size:  # phones append data of their own, which is no box
            return box[4:8] in (b"moov", b"moof", b"mdat") or b"moov" not in seen
        seen.add(box[4:8])
    return False


def _chunks(read: _Read, size: int, order: Literal["little", "big"]) -> bool:
    """WAV, AVI and AIFF. The size of the whole file is too often wrong, so this goes by the chunk of samples."""
    offset = 12
    for _ in range(_MOST_STEPS):
        chunk = read(offset, 12)
        if len(chunk) < 8:
            return True
        length = int.from_bytes(chunk[4:8], order)
        if chunk[:4] in (b"data", b"SSND") or chunk[8:] == b"movi":
            return length < _UNKNOWN_SIZE and offset + 8 + length > size
        if not chunk[:4].isascii() or 0 in chunk[:4]:  # out of step, after a chunk that was not padded
            break
        offset += 8 + length + length % 2
    return False


def _matroska(read: _Read, size: int) -> bool:
    """Step over each element that gives its size, and into those that do not, which recorders write."""
    offset = 0
    for _ in range(_MOST_STEPS):
        element = read(offset, 12)
        start = 9 - element[0].bit_length() if element else 9
        if start > 4 or start >= len(element) or not element[start]:
            return offset > size
        width = 9 - element[start].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(element[start : start + width]) & unknown
        offset += start + width + (0 if length == unknown else length)
        if element.startswith(b"\x18\x53\x80\x67") and 0 < length < unknown:  # the segment, which holds everything
            return offset > size
    return False


def _gif(read: _Read, size: int) -> bool:
    def palette(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags >= b"\x80" else 0

    offset, in_data = 13 + palette(read(10, 1)), False
    for _ in range(_MOST_STEPS):
        byte = read(offset, 1)
        if not byte:
            return in_data or offset > size  # some writers leave out the closing byte
        if in_data:
            offset, in_data = offset + 1 + byte[0], byte != b"\0"
        elif byte in b"!,":  # an extension or a picture
            offset, in_data = offset + (2 if byte == b"!" else 11 + palette(read(offset + 9, 1))), True
        else:
            break
    return False


def _ogg(read: _Read, size: int) -> bool:
    """Only a cut inside a page counts, because some recorders never mark their last page."""
    tail = read(max(0, size - 65_536), 65_536)
    _, found, page = tail.rpartition(b"OggS\0")
    return bool(found) and (len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]))


def _mp3(read: _Read, size: int) -> bool:
    """Most encoders put the number of bytes in the first frame."""
    tag, start = read(0, 10), 0
    if tag.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    frame = read(start, 64)
    for offset in (13, 21, 36):  # by version and channels
        if frame[offset : offset + 4] in (b"Xing", b"Info") and frame[offset + 7 : offset + 8] in (b"\x07", b"\x0f"):
            missing = int.from_bytes(frame[offset + 12 : offset + 16]) - (size - start)
            return missing > 0 and missing not in (128, start, start + 128)  # some count the tags at either end
    return start >= size
