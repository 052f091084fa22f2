"""Decodes chosen frames of a video file as upright RGB images, with as little work as it can."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from turnout.errors import InputError
from turnout.multimodal.colors import RGB_BYTES, to_srgb
from turnout.multimodal.container import (
    MAX_FRAME_PIXELS,
    MAX_PACKETS,
    MAX_SECONDS,
    as_input_errors,
    audio_stream,
    check_complete,
    open_container,
    stream_packets,
    video_stream,
)
from turnout.multimodal.image import check_aspect_ratio
from turnout.multimodal.io import name_with_path
from turnout.multimodal.memory import reserve_memory, reserve_more_memory
from turnout.platforms.host import usable_cores

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame, VideoStream
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

_DECODER_THREADS = min(4, usable_cores())
_MAX_REORDERED_FRAMES = 16  # in H.264 and HEVC
_MAX_MISSING_FRAMES = 2  # in a row
# A fraction of a second's work, for a short recording whose frames grow.
_SPARE_PIXELS = 2 * MAX_FRAME_PIXELS
_HD_PIXELS = 2048 * 1152  # 1080p, with room for a decoder's padding
_DEFAULT_FPS = 25.0  # FFmpeg's guess too
_TOO_LONG = f"it is longer than {MAX_SECONDS:,} seconds"

# Measured bytes a pixel, for any codec and any kind of pixel.
_FIRST_FRAME_BYTES = 16  # to decode one frame
_MOTION_BYTES = 1  # that a decoder keeps beside each frame that it holds
_THREAD_BYTES = 3  # of tables, on all of a decoder's threads together
_CONVERSION_BYTES = 12  # to make an upright RGB image of a frame
_GROWN_FRAME_BYTES = 128  # of all that is held, for frames that outgrow the first

# The keys are the signs of the display matrix's a, b, c and d. A player shows the pixel (x, y) at
# (ax + cy, bx + dy).
_TRANSPOSE_BY_MATRIX: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class FrameMemory(NamedTuple):
    """The memory that it takes to read a video's frames one after another."""

    size: tuple[int, int]  # of a frame before it is resized
    peak_bytes: int  # while one is decoded
    result_bytes: int  # that one decoded frame holds


class VideoFile:
    """A video that is given as a path or as a file's bytes.

    Whatever is wrong with it is an InputError that names it.
    """

    size: tuple[int, int]  # the width and height at which a player shows it

    def __init__(self, source: object, name: str) -> None:
        self.source = source
        self.name = name_with_path(name, source)
        with as_input_errors(self.name):
            with open_container(source) as container:
                stream = _require_video_stream(container)
                header_size = (0, 0)  # some formats leave it to the first frame
                if stream.codec_context and stream.codec_context.width:
                    header_size = (stream.codec_context.width, stream.codec_context.height)
                    _check_size(*header_size)
                check_complete(source)
                self.has_audio = audio_stream(container) is not None
                self._index = FrameIndex(container, stream)
            self.count = self._index.num_frames
            self.fps = self._index.fps
            self._probe(*header_size)

    def decoded_pixels(self, indices: Sequence[int]) -> int:
        """Returns the pixels that `frames` decodes, including the frames that these depend on."""
        with as_input_errors(self.name):
            return self._frame_pixels * _count_packets(self._packet_runs(indices))

    def frame_memory(self, indices: Sequence[int]) -> FrameMemory:
        """Returns the memory that `frames` takes, if the codec keeps all the frames that it may."""
        num_packets = _count_packets(self._packet_runs(indices))
        num_held = min(num_packets, _MAX_REORDERED_FRAMES + _DECODER_THREADS) + 1
        held_bytes = num_held * (self._frame_bytes + _MOTION_BYTES * self._frame_pixels)
        peak_bytes = held_bytes + (_THREAD_BYTES + _CONVERSION_BYTES) * self._frame_pixels
        return FrameMemory(self._stored_size, peak_bytes, RGB_BYTES * self._frame_pixels)

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image]:
        """Yields the frame on screen at each `index / fps` seconds, at its stored size.

        A frame that is repeated is the same image each time.
        """
        with (
            as_input_errors(self.name),
            open_container(self.source) as container,
            ExitStack() as reservations,
        ):
            from av.video.reformatter import VideoReformatter

            reformatter = VideoReformatter()
            targets = self._index.frames_at(indices).tolist()
            runs = self._packet_runs(indices)
            with closing(self._decode(container, runs, reservations)) as decoded:
                number = -1
                frame = None
                for target, repeats in groupby(targets):
                    if number < target:
                        for number, frame in decoded:  # noqa: B007 (both are used below)
                            if number >= target:
                                break
                    # Some packets hold no image of their own, such as a second field. A
                    # neighbour stands in for them.
                    if frame is None or abs(number - target) > _MAX_MISSING_FRAMES:
                        raise InputError(f"it is damaged: frame {target} cannot be decoded")
                    image = _to_image(frame, reformatter)
                    if self._transpose is not None:
                        image = image.transpose(self._transpose)
                    for _ in repeats:
                        yield image

    def _probe(self, header_width: int, header_height: int) -> None:
        """Decodes the first frame, with more memory if the header's size is missing or too low."""
        padded_pixels = (header_width + 128) * (header_height + 128)
        for limit in (padded_pixels, max(padded_pixels, _HD_PIXELS), MAX_FRAME_PIXELS):
            max_pixels = min(limit, MAX_FRAME_PIXELS)
            with (
                reserve_memory(_FIRST_FRAME_BYTES * max_pixels),
                open_container(self.source) as container,
            ):
                succeeded = self._try_probe(container, max_pixels)
            if succeeded:
                return
        raise InputError(
            f"its first frame is damaged, or has more than {MAX_FRAME_PIXELS:,} pixels"
        )

    def _try_probe(self, container: "InputContainer", max_pixels: int) -> bool:
        """Records what the first frame shows, or returns False if it is damaged or too large."""
        stream = _require_video_stream(container)
        decoder = stream.codec_context
        _configure_decoder(decoder, num_threads=1, max_pixels=max_pixels)
        keyframes = self._index.keyframes.tolist()
        packets = stream_packets(container, stream)
        frame = _decode_alone(decoder, next(islice(packets, keyframes[0], None)))
        if frame is None:
            return False
        pixel_aspect_ratio = float(stream.sample_aspect_ratio or decoder.sample_aspect_ratio or 1)
        self._record_geometry(frame, pixel_aspect_ratio)

        # With no times to go by, reordered frames can only be told apart by counting them from
        # the start.
        self._must_count_frames = not self._index.has_times and bool(decoder.has_b_frames)
        # Low-latency encoders refresh the image in strips, and call the first strip a keyframe.
        if len(keyframes) > 1 and decoder.name == "h264":
            packets_between = keyframes[1] - keyframes[0] - 1
            second = _decode_alone(decoder, next(islice(packets, packets_between, None)))
            if second is None or second.pict_type != frame.pict_type:
                self._index.keyframes = self._index.keyframes[:1]
        return True

    def _record_geometry(self, frame: "VideoFrame", pixel_aspect_ratio: float) -> None:
        """Records the size at which frames are stored, and how a player shows them."""
        _check_size(frame.width, frame.height)
        self._stored_size = (frame.width, frame.height)
        self._frame_pixels = frame.width * frame.height
        self._frame_bytes = sum(plane.buffer_size for plane in frame.planes)

        width = max(1, round(frame.width * pixel_aspect_ratio))
        _check_size(width, frame.height)
        signs = _display_matrix_signs(frame)
        self._transpose = _TRANSPOSE_BY_MATRIX.get(signs)
        swaps_axes = self._transpose is not None and signs[1] != 0
        self.size = (frame.height, width) if swaps_axes else (width, frame.height)

    def _packet_runs(self, indices: Sequence[int]) -> list[range]:
        """Returns the runs of packets that must be decoded for these frames."""
        runs = self._index.packet_runs(self._index.frames_at(indices))
        if self._must_count_frames and runs:
            stop = min(runs[-1].stop + _MAX_REORDERED_FRAMES, len(self._index.frame_of_packet))
            return [range(self._index.keyframes[0], stop)]
        return runs

    def _decode(
        self, container: "InputContainer", runs: list[range], reservations: ExitStack
    ) -> "Generator[tuple[int, VideoFrame]]":
        """Yields the runs' frames with their numbers, and adds to `reservations` if they grow.

        Packets between runs are read and dropped, since many files seek inexactly.
        """
        stream = _require_video_stream(container)
        decoder = _alpha_decoder(stream) or stream.codec_context
        _configure_decoder(decoder, num_threads=_DECODER_THREADS, max_pixels=MAX_FRAME_PIXELS)
        reserved_pixels = self._frame_pixels
        pixel_budget = 2 * self._frame_pixels * _count_packets(runs) + _SPARE_PIXELS
        packets = stream_packets(container, stream)
        num_read = 0
        num_yielded = 0
        for run in runs:
            run_packets = islice(packets, run.start - num_read, run.stop - num_read)
            for packet_number, packet in enumerate(run_packets, run.start):
                # The decoder hands the pts on to the frame, so it can carry the frame's number.
                packet.pts = int(self._index.frame_of_packet[packet_number])
                frames = decoder.decode(packet)
                if packet_number == run[-1]:
                    frames += decoder.decode(None)

                decoded_pixels = sum(frame.width * frame.height for frame in frames)
                pixel_budget -= max(decoder.width * decoder.height, decoded_pixels)
                if pixel_budget < 0:
                    raise InputError(
                        "its frames grow far larger than the first one; encode it again at one size"
                    )
                for frame in frames:
                    growth = frame.width * frame.height - reserved_pixels
                    if growth > 0:
                        reservations.enter_context(reserve_more_memory(_GROWN_FRAME_BYTES * growth))
                        reserved_pixels += growth
                    if self._must_count_frames or frame.pts is None:
                        yield num_yielded, frame
                    else:
                        yield frame.pts, frame
                    num_yielded += 1
            decoder.flush_buffers()
            num_read = run.stop


class FrameIndex:
    """When each frame of a video is shown and which packets it needs, found without decoding.

    Packets are numbered in the order in which they are stored, and frames in the order in which
    they are shown.
    """

    def __init__(self, container: "InputContainer", stream: "VideoStream") -> None:
        if len(stream.index_entries) > MAX_PACKETS:
            raise InputError(f"its video has more than {MAX_PACKETS:,} frames")
        time_base = float(stream.time_base or 0)
        # AVI stores no presentation times, so FFmpeg's are guesses.
        self.has_times = container.format.name != "avi"
        rows = _scan_packets(stream_packets(container, stream), self.has_times, time_base)
        timestamps, durations, is_keyframe, is_hidden = np.fromiter(rows, dtype=(np.int64, 4)).T
        self._timestamps = timestamps

        # The packets at which decoding can start. A GIF's frames are painted over one another,
        # whatever their flags say.
        self.keyframes = np.zeros(1, np.int64)
        if is_keyframe.any() and container.format.name != "gif":
            self.keyframes = np.flatnonzero(is_keyframe)

        self._packet_of_frame = _shown_packets(timestamps, is_hidden, int(self.keyframes[0]))
        self.num_frames = len(self._packet_of_frame)
        self.frame_of_packet = np.full(len(timestamps), -1)
        self.frame_of_packet[self._packet_of_frame] = np.arange(self.num_frames)

        self.start_seconds = float(timestamps[self._packet_of_frame[0]]) * time_base
        times = timestamps[self._packet_of_frame] * time_base - self.start_seconds
        last_duration = float(durations[self._packet_of_frame[-1]]) * time_base
        constant_fps = _constant_fps(stream, times, last_duration, time_base)
        self.fps = constant_fps or _average_fps(times, last_duration)
        self._variable_times = None if constant_fps else times
        if self.num_frames / self.fps > MAX_SECONDS:
            raise InputError(_TOO_LONG)

    def frames_at(self, indices: Sequence[int]) -> NDArray[np.int64]:
        """Returns the number of the frame on screen at each `index / fps` seconds."""
        array = np.array(indices, dtype=np.int64)
        in_range = not len(array) or (array[0] >= 0 and array[-1] < self.num_frames)
        if not in_range or (np.diff(array) < 0).any():
            raise InputError(f"frame numbers must ascend, from 0 to {self.num_frames - 1}")
        if self._variable_times is None:
            return array
        return np.searchsorted(self._variable_times, array / self.fps + 1e-6, "right") - 1

    def packet_runs(self, frames: NDArray[np.int64]) -> list[range]:
        """Returns the packets that these frames need, as ascending runs from a keyframe on."""
        last_packets = self._packet_of_frame[frames]
        keyframe_indices = np.searchsorted(self.keyframes, last_packets, "right") - 1
        # A frame that is stored after a keyframe but shown before it (an open GOP) also depends on
        # the frames before that keyframe.
        keyframe_times = self._timestamps[self.keyframes[keyframe_indices]]
        is_leading = self._timestamps[last_packets] < keyframe_times
        keyframe_indices -= is_leading & (keyframe_indices > 0)
        first_packets = self.keyframes[keyframe_indices]

        runs: list[range] = []
        for first, last in sorted(zip(first_packets.tolist(), last_packets.tolist(), strict=True)):
            if runs and first <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, last + 1))
            else:
                runs.append(range(first, last + 1))
        return runs


def _scan_packets(
    packets: "Iterator[Packet[Any]]", has_times: bool, time_base: float
) -> Iterator[tuple[int, int, bool, bool]]:
    """Yields each packet's timestamp, its duration, and whether it is a keyframe and is hidden."""
    first_timestamp = None
    latest_timestamp = 0
    end_timestamp = 0
    clock_shift = 0
    for packet in packets:
        stored_timestamp = packet.pts if has_times else packet.dts
        timestamp = end_timestamp if stored_timestamp is None else stored_timestamp + clock_shift
        duration = packet.duration or 0
        if not packet.is_discard:
            if first_timestamp is None:
                first_timestamp = latest_timestamp = timestamp
            elif packet.is_keyframe and timestamp < latest_timestamp:
                # Recordings that were joined start the clock again.
                clock_shift += end_timestamp - timestamp
                timestamp = end_timestamp
            if timestamp >= latest_timestamp:
                latest_timestamp = timestamp
                end_timestamp = timestamp + duration
            if (timestamp - first_timestamp) * time_base > MAX_SECONDS:
                raise InputError(_TOO_LONG)
        yield timestamp, duration, packet.is_keyframe, packet.is_discard


def _shown_packets(
    timestamps: NDArray[np.int64], is_hidden: NDArray[np.int64], first_keyframe: int
) -> NDArray[np.int64]:
    """Returns the packets whose frames a player shows, in the order in which it shows them.

    An edit list hides frames, and a stream that was joined midway starts with some that cannot be
    decoded.
    """
    shown = np.flatnonzero(is_hidden == 0)
    shown = shown[shown >= first_keyframe]
    if not len(shown):
        raise InputError("it has no frames")
    earliest = min(timestamps[first_keyframe], timestamps[shown].max())
    shown = shown[timestamps[shown] >= earliest]
    in_order: NDArray[np.int64] = shown[np.argsort(timestamps[shown], kind="stable")]
    return in_order


def _constant_fps(
    stream: "VideoStream", times: NDArray[np.float64], last_duration: float, time_base: float
) -> float | None:
    """Returns the nominal rate, if every frame keeps to it as nearly as the clock can say."""
    candidates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
    if times[-1]:
        candidates.append(round((len(times) - 1) / float(times[-1])))
    for candidate in candidates:
        ntsc = round(candidate * 1.001) * 1000 / 1001  # Matroska can only come near 59.94
        fps = ntsc if abs(candidate - ntsc) < 1e-4 * candidate else float(candidate)
        if fps > 0 and last_duration * fps < 1.5:
            error = np.abs(times - np.arange(len(times)) / fps).max()
            if error <= min(1.01 * max(time_base, 0.001), 0.25 / fps):
                return fps
    return None


def _average_fps(times: NDArray[np.float64], last_duration: float) -> float:
    """Returns the number of frames over the video's duration."""
    last_time = float(times[-1])
    if last_duration <= 0:
        last_duration = last_time / max(1, len(times) - 1)
    seconds = last_time + last_duration
    return len(times) / seconds if seconds else _DEFAULT_FPS


def _count_packets(runs: list[range]) -> int:
    return sum(len(run) for run in runs)


def _require_video_stream(container: "InputContainer") -> "VideoStream":
    stream = video_stream(container)
    if stream is not None:
        return stream
    if container.streams.audio:
        raise InputError("it is audio, with no video")
    raise InputError("it holds no video")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InputError(
            f"at {width}x{height} its frames have more than {MAX_FRAME_PIXELS:,} pixels"
        )
    check_aspect_ratio(width, height)


def _configure_decoder(decoder: "VideoCodecContext", *, num_threads: int, max_pixels: int) -> None:
    """Sets a decoder's threads, and makes it refuse frames of more than `max_pixels`."""
    decoder.options = {"max_pixels": str(max_pixels), "threads": str(num_threads)}
    decoder.thread_count = num_threads
    decoder.thread_type = "AUTO"


def _decode_alone(decoder: "VideoCodecContext", packet: "Packet[Any]") -> "VideoFrame | None":
    """Returns the frame that one packet gives without any other, or None if it gives none."""
    import av

    copy = av.Packet(bytes(packet))  # without the flag by which an edit list hides a frame
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    try:
        frames = decoder.decode(copy) + decoder.decode(None)
    except av.FFmpegError:
        return None
    finally:
        decoder.flush_buffers()
    return frames[0] if frames else None


def _alpha_decoder(stream: "VideoStream") -> "VideoCodecContext | None":
    """Returns a decoder that keeps a WebM's transparency, or None if the stream has none.

    WebM stores the alpha channel beside the image, where only libvpx looks for it.
    """
    import av

    name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream.codec_context.name, "")
    has_alpha = any(stream.metadata.get(key) == "1" for key in ("alpha_mode", "ALPHA_MODE"))
    if not has_alpha or name not in av.codecs_available:
        return None
    decoder = cast("VideoCodecContext", av.CodecContext.create(name, "r"))
    decoder.colorspace = stream.codec_context.colorspace
    decoder.color_range = stream.codec_context.color_range
    return decoder


def _display_matrix_signs(frame: "VideoFrame") -> tuple[int, ...]:
    """Returns the signs of the display matrix's a, b, c and d, for the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return (1, 0, 0, 1)
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return tuple(np.sign(nearest).tolist())


def _to_image(frame: "VideoFrame", reformatter: "VideoReformatter") -> Image.Image:
    """Converts a decoded frame to sRGB."""
    from av.video.reformatter import Interpolation

    has_alpha = any(component.is_alpha for component in frame.format.components)
    pixel_format = "rgba" if has_alpha or frame.format.has_palette else "rgb24"
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    frame = reformatter.reformat(frame, format=pixel_format, interpolation=exact, threads=1)
    return to_srgb(Image.fromarray(frame.to_ndarray()))
