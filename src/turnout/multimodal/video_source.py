"""A video in whatever form it was given: a file, or frames that are already decoded."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from turnout import validation
from turnout.errors import InputError
from turnout.multimodal.cancellation import stop_if_abandoned
from turnout.multimodal.container import MAX_FRAME_PIXELS, MAX_SECONDS, is_file
from turnout.multimodal.decoding_memory import FrameMemory
from turnout.multimodal.image_source import ImageHeader, ImageSource
from turnout.multimodal.memory_budget import reserve_memory
from turnout.multimodal.video_decode import VideoFile

_FLOAT_COPIES = 3  # that rounding a frame of floats to bytes makes
_FORMS = "a path, a file's bytes, an array [frames, height, width, 3] or a list of images"


class VideoFrames:
    """An array or a list of images, alone or paired with vLLM's metadata. With none, the frames are 1 / fps apart."""

    def __init__(self, source: object, name: str, fps: float) -> None:
        self.given, self.name = source, name
        self._headers: dict[int, ImageHeader] = {}  # by frame
        try:
            self._frames, metadata = _unpack(source)
            self.count = len(self._frames)
            self._read_times(metadata, fps)
            if max(self.count / self.fps, *self.times) > MAX_SECONDS:
                raise InputError(f"at {self.fps:g} frames a second it lasts over {MAX_SECONDS} s")
        except ValueError as error:
            raise InputError(f"cannot use {name}: {error}") from error
        self.decoded_pixels([0])
        with reserve_memory(self.frame_memory([0]).peak_bytes):
            self.size = self._source(0).decode().size  # only then is it known which way up it is

    def decoded_pixels(self, indices: Sequence[int]) -> int:
        areas = [math.prod(self._header(index).size) for index in indices]
        if max(areas) > MAX_FRAME_PIXELS:
            raise InputError(
                f"cannot use {self.name}: its frames have more than {MAX_FRAME_PIXELS:,} pixels"
            )
        return sum(areas)

    def frame_memory(self, indices: Sequence[int]) -> FrameMemory:
        """Returns the memory that `frames` takes for the most costly of these frames."""
        headers = [self._header(index) for index in indices]
        size = max((header.size for header in headers), key=math.prod)
        peak = max(header.peak_bytes for header in headers)
        first = self._frames[0]
        if _is_array(first) and _as_numpy(first).dtype.kind == "f":
            peak += _FLOAT_COPIES * _as_numpy(first).nbytes
        return FrameMemory(size, peak, max(header.result_bytes for header in headers))

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image]:
        return (self._source(index).decode() for index in indices)

    def _header(self, index: int) -> ImageHeader:
        if _is_array(self._frames):  # they have one size, and measuring a frame converts it
            index = 0
        if index not in self._headers:
            self._headers[index] = self._source(index).header()
        return self._headers[index]

    def _read_times(self, metadata: Mapping[str, Any], fps: float) -> None:
        rate, indices = metadata.get("fps"), metadata.get("frames_indices")
        if rate is None and indices is not None:
            raise InputError("its metadata has frames_indices, which need the original's fps")
        self.fps = fps if rate is None else validation.positive("fps", rate)
        self.times = [index / self.fps for index in range(self.count)]
        if indices is not None:
            listed = np.asarray(indices).reshape(-1).tolist()
            if len(listed) != self.count:
                raise InputError(f"it has {self.count} frames, but {len(listed)} frames_indices")
            self.times = [
                validation.number("each of frames_indices", index, 0) / self.fps for index in listed
            ]
            total = metadata.get("total_num_frames")
            if total is None:  # the last frame then lasts as long as the others do
                total = (max(listed) - min(listed)) * self.count / max(
                    self.count - 1, 1
                ) or self.count
            self.fps = validation.positive(
                "its frames' rate",
                self.fps * self.count / validation.positive("total_num_frames", total),
            )
        self.whole = rate is not None and indices is None  # it is the original, not a sample of it
        wish = metadata.get("do_sample_frames")
        self.wants_sampling = None if wish is None else validation.boolean("do_sample_frames", wish)

    def _source(self, index: int) -> ImageSource:
        stop_if_abandoned()
        name, frame = f"frame {index + 1} of {self.name}", self._frames[index]
        try:
            return ImageSource(_as_bytes(_as_numpy(frame)) if _is_array(frame) else frame, name)
        except ValueError as error:
            raise InputError(f"cannot use {name}: {error}") from error


def open_video(source: object, name: str, fps: float) -> VideoFile | VideoFrames:
    return VideoFile(source, name) if is_file(source) else VideoFrames(source, name, fps)


def is_one_video(given: Sequence[object]) -> bool:
    """Whether a list or tuple is one video rather than several."""
    first = next(iter(given), None)
    return (
        _is_pair(given)
        or isinstance(first, Image.Image)
        or (_is_array(first) and np.ndim(first) == 3)  # type: ignore[arg-type]
    )


def _is_pair(source: object) -> bool:
    return (
        isinstance(source, list | tuple)
        and len(source) == 2
        and isinstance(source[1], Mapping | None)
    )


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _as_numpy(array: object) -> NDArray[Any]:
    try:
        return np.asarray(array)
    except (TypeError, RuntimeError) as error:  # a tensor on a GPU, or of a type that NumPy lacks
        raise InputError(validation.one_line(error)) from error


def _unpack(source: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    frames, metadata = source if _is_pair(source) else (source, None)
    if _is_array(frames):
        frames = _as_numpy(frames)
        if frames.ndim != 4:
            raise InputError(
                f"an array must be [frames, height, width, 3], not {list(frames.shape)}"
            )
    elif not isinstance(frames, list | tuple):
        raise InputError(f"it must be {_FORMS}, not {type(frames).__name__}")
    if not len(frames):
        raise InputError("it has no frames")
    return frames, dict(metadata or {})


def _as_bytes(frame: NDArray[Any]) -> NDArray[Any]:
    """qwen-vl-utils gives floats from 0 to 255, with the channels first."""
    if frame.ndim == 3 and frame.shape[0] == 3 and frame.shape[2] not in (1, 3, 4):
        frame = frame.transpose(1, 2, 0)
    if frame.dtype.kind != "f" or not frame.size:
        return frame
    if not np.isfinite(frame).all() or (np.abs(frame).max() < 3 and (frame != frame.round()).any()):
        raise InputError("floats must be finite and range from 0 to 255, not be normalised")
    rounded: NDArray[np.uint8] = frame.clip(0, 255).round().astype(np.uint8)
    return rounded
