"""Opens a video in whatever form it was given: a file, or frames that are already decoded."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from turnout import validation
from turnout.errors import InputError
from turnout.multimodal.container import MAX_FRAME_PIXELS, MAX_SECONDS
from turnout.multimodal.image import ImageHeader, ImageSource
from turnout.multimodal.io import is_file, raise_if_cancelled
from turnout.multimodal.memory import reserve_memory
from turnout.multimodal.video_decode import FrameMemory, VideoFile

_FLOAT_COPIES = 3  # that rounding a frame of floats to bytes makes
_FORMS = "a path, a file's bytes, an array [frames, height, width, 3] or a list of images"


class VideoFrames:
    """A video that is given as an array or a list of images, alone or paired with vLLM's metadata.

    It has the same attributes and methods as a `VideoFile`.
    """

    def __init__(self, source: object, name: str, default_fps: float) -> None:
        """Wraps frames. Without metadata, they are `1 / default_fps` seconds apart."""
        self.source = source
        self.name = name
        self._headers: dict[int, ImageHeader] = {}  # by frame
        try:
            self._frames, metadata = _split_metadata(source)
            self.count = len(self._frames)
            self._read_metadata(metadata, default_fps)
            if max(self.count / self.fps, *self.times) > MAX_SECONDS:
                raise InputError(f"at {self.fps:g} frames a second it lasts over {MAX_SECONDS} s")
        except ValueError as error:
            raise InputError(f"cannot use {name}: {error}") from error
        self._check_sizes([0])
        # Only a decoded frame shows which way up it is.
        with reserve_memory(self.frame_memory([0]).peak_bytes):
            self.size = self._open_frame(0).decode().size

    def decoded_pixels(self, indices: Sequence[int]) -> int:
        """Returns the pixels of these frames, and refuses a frame that is too large."""
        self._check_sizes(indices)
        return sum(math.prod(self._header(index).size) for index in indices)

    def frame_memory(self, indices: Sequence[int]) -> FrameMemory:
        """Returns the memory that `frames` takes for the most costly of these frames."""
        headers = [self._header(index) for index in indices]
        size = max((header.size for header in headers), key=math.prod)
        peak_bytes = max(header.peak_bytes for header in headers)
        first = self._frames[0]
        if _is_array(first) and _to_numpy(first).dtype.kind == "f":
            peak_bytes += _FLOAT_COPIES * _to_numpy(first).nbytes
        return FrameMemory(size, peak_bytes, max(header.result_bytes for header in headers))

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image]:
        """Yields these frames as upright RGB images."""
        for index in indices:
            yield self._open_frame(index).decode()

    def _check_sizes(self, indices: Sequence[int]) -> None:
        if max(math.prod(self._header(index).size) for index in indices) > MAX_FRAME_PIXELS:
            raise InputError(
                f"cannot use {self.name}: its frames have more than {MAX_FRAME_PIXELS:,} pixels"
            )

    def _header(self, index: int) -> ImageHeader:
        if _is_array(self._frames):  # they have one size, and measuring a frame converts it
            index = 0
        if index not in self._headers:
            self._headers[index] = self._open_frame(index).header()
        return self._headers[index]

    def _read_metadata(self, metadata: Mapping[str, Any], default_fps: float) -> None:
        """Sets the frames' rate and times, and what the metadata says about sampling them."""
        original_fps = metadata.get("fps")
        indices = metadata.get("frames_indices")
        if original_fps is not None:
            self.fps = validation.positive("fps", original_fps)
        elif indices is not None:
            raise InputError("its metadata has frames_indices, which need the original's fps")
        else:
            self.fps = default_fps
        self.times = [index / self.fps for index in range(self.count)]
        if indices is not None:
            self._read_sampled_times(indices, metadata.get("total_num_frames"))

        # These frames are the whole original, not a sample of it.
        self.is_original = original_fps is not None and indices is None
        self.do_sample_frames = metadata.get("do_sample_frames")
        if self.do_sample_frames is not None:
            self.do_sample_frames = validation.boolean("do_sample_frames", self.do_sample_frames)

    def _read_sampled_times(self, frames_indices: object, total_num_frames: object) -> None:
        """Sets the times and the rate of frames that were sampled from a video at `self.fps`."""
        original_fps = self.fps
        indices = np.asarray(frames_indices).reshape(-1).tolist()
        if len(indices) != self.count:
            raise InputError(f"it has {self.count} frames, but {len(indices)} frames_indices")
        self.times = [
            validation.number("each of frames_indices", index, 0) / original_fps
            for index in indices
        ]
        if total_num_frames is None:  # the last frame then lasts as long as the others do
            extent = max(indices) - min(indices)
            total_num_frames = extent * self.count / max(self.count - 1, 1) or self.count
        total = validation.positive("total_num_frames", total_num_frames)
        self.fps = validation.positive("its frames' rate", original_fps * self.count / total)

    def _open_frame(self, index: int) -> ImageSource:
        raise_if_cancelled()
        name = f"frame {index + 1} of {self.name}"
        frame = self._frames[index]
        try:
            if _is_array(frame):
                frame = _to_uint8(_to_numpy(frame))
            return ImageSource(frame, name)
        except ValueError as error:
            raise InputError(f"cannot use {name}: {error}") from error


VideoSource = VideoFile | VideoFrames


def open_video(source: object, name: str, default_fps: float) -> VideoSource:
    """Returns the reader for a video. `default_fps` is for frames that come with no rate."""
    if is_file(source):
        return VideoFile(source, name)
    return VideoFrames(source, name, default_fps)


def is_one_video(value: Sequence[Any]) -> bool:
    """Returns whether a list or a tuple that is not empty is one video rather than several."""
    first = value[0]
    is_frame = isinstance(first, Image.Image) or (_is_array(first) and np.ndim(first) == 3)
    return is_frame or _has_metadata(value)


def _has_metadata(source: object) -> bool:
    """Returns whether a source is a (frames, metadata) pair."""
    is_pair = isinstance(source, list | tuple) and len(source) == 2
    return is_pair and isinstance(source[1], Mapping | None)  # type: ignore[index]


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _to_numpy(array: object) -> NDArray[Any]:
    try:
        return np.asarray(array)
    except (TypeError, RuntimeError) as error:  # a tensor on a GPU, or of a type that NumPy lacks
        raise InputError(validation.one_line(error)) from error


def _split_metadata(source: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Returns the checked frames of a source, and its metadata, which may be empty."""
    frames, metadata = source if _has_metadata(source) else (source, None)
    if _is_array(frames):
        frames = _to_numpy(frames)
        if frames.ndim != 4:
            raise InputError(
                f"an array must be [frames, height, width, 3], not {list(frames.shape)}"
            )
    elif not isinstance(frames, list | tuple):
        raise InputError(f"it must be {_FORMS}, not {type(frames).__name__}")
    if not len(frames):
        raise InputError("it has no frames")
    return frames, dict(metadata or {})


def _to_uint8(frame: NDArray[Any]) -> NDArray[Any]:
    """Returns a frame with its channels last, and with floats rounded to bytes.

    qwen-vl-utils gives floats from 0 to 255, with the channels first.
    """
    if frame.ndim == 3 and frame.shape[0] == 3 and frame.shape[2] not in (1, 3, 4):
        frame = frame.transpose(1, 2, 0)
    if frame.dtype.kind != "f" or not frame.size:
        return frame
    is_normalized = np.abs(frame).max() < 3 and (frame != frame.round()).any()
    if is_normalized or not np.isfinite(frame).all():
        raise InputError("floats must be finite and range from 0 to 255, not be normalised")
    rounded: NDArray[np.uint8] = frame.clip(0, 255).round().astype(np.uint8)
    return rounded
