"""Reading chosen frames of a video file as upright RGB images."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from itertools import groupby, islice, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from turnout.errors import InputError
from turnout.multimodal.colors import RGB_BYTES, to_srgb
from turnout.multimodal.container import (
    MAX_FRAME_PIXELS,
    audio_stream,
    faults_of,
    opened,
    packets,
    video_stream,
)
from turnout.multimodal.decoding_memory import FrameMemory
from turnout.multimodal.image_source import check_aspect_ratio
from turnout.multimodal.memory_budget import reserve_memory, reserve_more_memory
from turnout.multimodal.paths import with_path
from turnout.multimodal.truncated_files import check_complete
from turnout.multimodal.video_index import Timeline
from turnout.platforms.host import usable_cores

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame, VideoStream
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

_THREADS = min(4, usable_cores())
_MAX_REORDERED = 16  # frames, in H.264 and HEVC
_MAX_MISSING = 2  # frames in a row
_SPARE_PIXELS = (
    2 * MAX_FRAME_PIXELS
)  # a fraction of a second's work, for a short recording whose frames grow
_HD_PIXELS = 2048 * 1152  # 1080p, with room for a decoder's padding
# Measured bytes a pixel, for any codec and any kind of pixel.
_FIRST_FRAME_BYTES = 16  # to decode one frame
_MOTION_BYTES = 1  # that a decoder keeps beside each frame that it holds
_THREAD_BYTES = 3  # of tables, on all of a decoder's threads together
_CONVERSION_BYTES = 12  # to make an upright RGB image of a frame
_GROWN_FRAME_BYTES = 128  # of all that is held, for frames that outgrow the first
# By the signs of the display matrix's a, b, c and d, which show the pixel (x, y) at (ax + cy, bx + dy).
_UPRIGHT: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class VideoFile:
    """A path or a file's bytes. Whatever is wrong with it is an InputError that names it."""

    def __init__(self, source: object, name: str) -> None:
        self.given, self.name = source, with_path(name, source)
        with faults_of(self.name):
            with opened(source) as container:
                stream = _stream(container)
                stated_size = (0, 0)  # some formats leave it to the first frame
                if stream.codec_context and stream.codec_context.width:
                    stated_size = (stream.codec_context.width, stream.codec_context.height)
                    _check_size(*stated_size)
                check_complete(source)
                self.has_sound = audio_stream(container) is not None
                self._timeline = Timeline(container, stream)
            self.count, self.fps = self._timeline.count, self._timeline.fps
            self._measure(*stated_size)

    def decoded_pixels(self, indices: Sequence[int]) -> int:
        """How much `frames` will decode, with the frames that those asked for depend on."""
        with faults_of(self.name):
            return self._pixels * sum(map(len, self._runs(indices)))

    def frame_memory(self, indices: Sequence[int]) -> FrameMemory:
        """Returns the memory that `frames` takes, with as many reference frames as a codec may keep."""
        held = min(sum(map(len, self._runs(indices))), _MAX_REORDERED + _THREADS) + 1
        frame_bytes = self._frame_bytes + _MOTION_BYTES * self._pixels
        peak = held * frame_bytes + (_THREAD_BYTES + _CONVERSION_BYTES) * self._pixels
        return FrameMemory(self._stored_size, peak, RGB_BYTES * self._pixels)

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image]:
        """The frame on screen at each `index / fps` seconds, at its stored size. A repeat is the same image."""
        with faults_of(self.name), opened(self.given) as container, ExitStack() as memory:
            from av.video.reformatter import VideoReformatter

            wanted, reformatter = self._timeline.frames_at(indices).tolist(), VideoReformatter()
            with closing(self._decoded(container, self._runs(indices), memory)) as decoded:
                number, frame = -1, None
                for target, repeats in groupby(wanted):
                    while number < target and (following := next(decoded, None)):
                        number, frame = following
                    # Some packets hold no picture of their own, such as a second field. A neighbour stands in.
                    if frame is None or abs(number - target) > _MAX_MISSING:
                        raise InputError(f"it is damaged: frame {target} cannot be decoded")
                    image = _to_image(frame, reformatter)
                    yield from repeat(
                        image if self._turn is None else image.transpose(self._turn),
                        len(list(repeats)),
                    )

    def _measure(self, stated_width: int, stated_height: int) -> None:
        """Decodes the first frame, with more memory if the header's size is missing or too small."""
        padded_pixels = (stated_width + 128) * (stated_height + 128)
        for limit in (padded_pixels, max(padded_pixels, _HD_PIXELS), MAX_FRAME_PIXELS):
            max_pixels = min(limit, MAX_FRAME_PIXELS)
            with reserve_memory(_FIRST_FRAME_BYTES * max_pixels), opened(self.given) as container:
                if self._read_first_frame(container, max_pixels):
                    return
        raise InputError(
            f"its first frame is damaged, or has more than {MAX_FRAME_PIXELS:,} pixels"
        )

    def _read_first_frame(self, container: "InputContainer", max_pixels: int) -> bool:
        """Notes what the first frame tells, and returns False if it is damaged or too large."""
        stream, keys = _stream(container), self._timeline.keys.tolist()
        decoder = _limited(stream.codec_context, threads=1, max_pixels=max_pixels)
        stored = packets(container, stream)
        frame = _alone(decoder, next(islice(stored, keys[0], None)))
        if frame is None:
            return False
        _check_size(frame.width, frame.height)
        self._stored_size = (frame.width, frame.height)
        self._pixels = frame.width * frame.height
        self._frame_bytes = sum(plane.buffer_size for plane in frame.planes)
        stretch = float(stream.sample_aspect_ratio or decoder.sample_aspect_ratio or 1)
        size = max(1, round(frame.width * stretch)), frame.height
        _check_size(*size)
        signs = _matrix_signs(frame)
        self._turn = _UPRIGHT.get(signs)
        self.size: tuple[int, int] = (
            (size[1], size[0]) if self._turn is not None and signs[1] else size
        )
        # With no times to go by, reordered frames can only be told apart by counting them from the start.
        self._counted = not self._timeline.timed and bool(decoder.has_b_frames)
        # Low-latency encoders refresh the picture in strips, and call the first strip a keyframe.
        if len(keys) > 1 and decoder.name == "h264":
            second = _alone(decoder, next(islice(stored, keys[1] - keys[0] - 1, None)))
            if second is None or second.pict_type != frame.pict_type:
                self._timeline.keys = self._timeline.keys[:1]
        return True

    def _runs(self, indices: Sequence[int]) -> list[range]:
        runs = self._timeline.runs(self._timeline.frames_at(indices))
        if self._counted and runs:
            return [
                range(
                    self._timeline.keys[0],
                    min(runs[-1].stop + _MAX_REORDERED, len(self._timeline.frame_of)),
                )
            ]
        return runs

    def _decoded(
        self, container: "InputContainer", runs: list[range], memory: ExitStack
    ) -> "Generator[tuple[int, VideoFrame]]":
        """Yields frames with their numbers, and adds to `memory` if they grow.

        Packets between runs are read and dropped, since many files seek inexactly.
        """
        stream = _stream(container)
        decoder = _limited(_with_alpha(stream) or stream.codec_context, _THREADS, MAX_FRAME_PIXELS)
        reserved_pixels = self._pixels
        allowed = 2 * self._pixels * sum(map(len, runs)) + _SPARE_PIXELS
        stored, position, count = packets(container, stream), 0, 0
        for run in runs:
            for number, packet in enumerate(
                islice(stored, run.start - position, run.stop - position), run.start
            ):
                packet.pts = int(
                    self._timeline.frame_of[number]
                )  # which the decoder hands on to the frame
                frames = decoder.decode(packet) + (
                    decoder.decode(None) if number == run[-1] else []
                )
                allowed -= max(
                    decoder.width * decoder.height,
                    sum(frame.width * frame.height for frame in frames),
                )
                if allowed < 0:
                    raise InputError(
                        "its frames grow far larger than the first one; encode it again at one size"
                    )
                for frame in frames:
                    growth = frame.width * frame.height - reserved_pixels
                    if growth > 0:
                        memory.enter_context(reserve_more_memory(_GROWN_FRAME_BYTES * growth))
                        reserved_pixels += growth
                    yield count if self._counted or frame.pts is None else frame.pts, frame
                    count += 1
            decoder.flush_buffers()
            position = run.stop


def _stream(container: "InputContainer") -> "VideoStream":
    if (stream := video_stream(container)) is None:
        raise InputError(
            "it is audio, with no video" if container.streams.audio else "it holds no video"
        )
    return stream


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InputError(
            f"at {width}x{height} its frames have more than {MAX_FRAME_PIXELS:,} pixels"
        )
    check_aspect_ratio(width, height)


def _limited(decoder: "VideoCodecContext", threads: int, max_pixels: int) -> "VideoCodecContext":
    decoder.options = {"max_pixels": str(max_pixels), "threads": str(threads)}
    decoder.thread_count, decoder.thread_type = threads, "AUTO"
    return decoder


def _alone(decoder: "VideoCodecContext", packet: "Packet[Any]") -> "VideoFrame | None":
    import av

    bare = av.Packet(bytes(packet))  # without the flag by which an edit list hides a frame
    for side_data in packet.iter_sidedata():
        bare.set_sidedata(side_data)
    try:
        return next(iter(decoder.decode(bare) + decoder.decode(None)), None)
    except av.FFmpegError:
        return None
    finally:
        decoder.flush_buffers()


def _with_alpha(stream: "VideoStream") -> "VideoCodecContext | None":
    """WebM keeps transparency beside the picture, where only libvpx looks for it."""
    import av

    name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream.codec_context.name, "")
    if name not in av.codecs_available or "1" not in map(
        stream.metadata.get, ("alpha_mode", "ALPHA_MODE")
    ):
        return None
    decoder: Any = av.CodecContext.create(name, "r")
    decoder.colorspace, decoder.color_range = (
        stream.codec_context.colorspace,
        stream.codec_context.color_range,
    )
    return decoder  # type: ignore[no-any-return]


def _matrix_signs(frame: "VideoFrame") -> tuple[int, ...]:
    """Of the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (
        (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    )
    return tuple(np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)).tolist())


def _to_image(frame: "VideoFrame", reformatter: "VideoReformatter") -> Image.Image:
    from av.video.reformatter import Interpolation

    clear = frame.format.has_palette or any(
        component.is_alpha for component in frame.format.components
    )
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    frame = reformatter.reformat(
        frame, format="rgba" if clear else "rgb24", interpolation=exact, threads=1
    )
    return to_srgb(Image.fromarray(frame.to_ndarray()))
