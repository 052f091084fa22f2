"""Chooses which of a video's frames the model sees and at what size, and lays them out as tokens.

The tower takes `temporal_patch_size` frames together, which is called a step here.

Only what the user left unset shrinks to fit the context. A video whose settings leave too little
unset stays too long, and its prompt is refused.
"""

import bisect
import itertools
import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, Protocol

import numpy as np

from turnout.config.media import MediaOptions
from turnout.config.towers import VisionConfig
from turnout.errors import InputError
from turnout.multimodal import segments
from turnout.multimodal.image import Resizer, estimate_resize_memory, resize_frames
from turnout.multimodal.items import MediaItem
from turnout.multimodal.memory import MemoryEstimate
from turnout.multimodal.segments import Segment
from turnout.multimodal.video_decode import VideoFile
from turnout.multimodal.video_source import VideoFrames, VideoSource
from turnout.platforms.host import usable_cores

_RESIZE_THREADS = min(4, usable_cores())  # they resize frames while the next are decoded
_MIN_STEP_TOKENS = 64  # frames shrink to this, and from there on fewer are taken

logger = logging.getLogger(__name__)


class TokenizerLike(Protocol):
    """What media need of a tokenizer: it encodes timestamps, and names placeholders in errors."""

    def encode(self, text: str, /, *, add_special_tokens: bool) -> list[int]: ...

    def convert_ids_to_tokens(self, token_id: int, /) -> object: ...


class FrameSampling(NamedTuple):
    """How many frames are taken from a video, and at what size."""

    num_frames: int
    grid: tuple[int, int]  # rows and columns of tokens in each step


class VideoInput:
    """One video of a prompt. It is planned from its header, and only `expand` decodes it."""

    def __init__(
        self,
        sampler: "VideoSampler",
        token_budget: int,
        vision: VisionConfig,
        tokenizer: TokenizerLike,
    ) -> None:
        """Chooses the frames, within `token_budget` tokens as far as the settings allow."""
        assert vision.video
        self._video = sampler.video
        self._vision = vision
        self._config = vision.video
        self._frames_per_step = vision.temporal_patch_size

        sampling = sampler.fit(token_budget)
        self._warnings = sampler.describe_changes(sampling)
        self._grid = sampling.grid
        self.source = self._video.source
        self.cache_key = ("video", sampler.options, sampling)  # all else that decides the result
        self.num_frames = sampling.num_frames

        # The last frame is repeated to fill the last step.
        self._indices = sampler.frame_indices(sampling.num_frames)
        self._indices += self._indices[-1:] * (-len(self._indices) % self._frames_per_step)
        num_steps = len(self._indices) // self._frames_per_step
        self.num_tokens = num_steps * math.prod(self._grid)

        # With timestamps, each step has its time and an opening mark before it, and a closing
        # mark after it.
        self.has_timestamps = vision.video.spec.timestamps
        self._step_prefixes: list[list[int]] = []
        if self.has_timestamps:
            for seconds in self._step_times():
                prefix = [*_encode_timestamp(tokenizer, seconds), vision.marks[0]]
                self._step_prefixes.append(prefix)
                self.num_tokens += len(prefix) + 1

    @property
    def decoded_pixels(self) -> int:
        return self._video.decoded_pixels(self._indices)

    def estimate_memory(self) -> MemoryEstimate:
        """Returns the memory that `expand` takes: the decoder, waiting frames and resizing."""
        num_frames = len(self._indices)
        frame = self._video.frame_memory(self._indices)
        resizing = estimate_resize_memory(frame.size, self._grid, self._vision.token_side)
        num_waiting = min(num_frames, (_RESIZE_THREADS + 1) * self._frames_per_step)
        num_resizing = min(num_frames, _RESIZE_THREADS * self._frames_per_step)
        working = frame.peak_bytes
        working += num_waiting * frame.result_bytes
        working += num_resizing * resizing.working
        return MemoryEstimate(working, decoded=num_frames * resizing.decoded)

    def expand(self) -> Segment:
        """Decodes and resizes the frames, and returns their tokens with one item for each step."""
        for warning in self._warnings:
            logger.warning("%s", warning)
        steps = self._decode_steps()
        if self.has_timestamps:
            return self._join_with_timestamps(steps)
        times = self._time_positions(len(steps))
        return segments.vision(steps, self._grid, self._config.token_id, times)

    def _decode_steps(self) -> list[MediaItem]:
        token_side = self._vision.token_side
        resample = self._config.resample
        futures: list[Future[MediaItem]] = []
        with (
            closing(self._video.frames(self._indices)) as frames,
            ThreadPoolExecutor(_RESIZE_THREADS) as pool,
        ):
            while step := list(itertools.islice(frames, self._frames_per_step)):
                # Wait for a free thread, so that only a few frames are ever held at full size.
                if len(futures) >= _RESIZE_THREADS:
                    futures[-_RESIZE_THREADS].result()
                futures.append(pool.submit(resize_frames, step, self._grid, token_side, resample))
        return [future.result() for future in futures]

    def _step_times(self) -> list[float]:
        """Returns the second that lies midway between each step's first and last frame."""
        if isinstance(self._video, VideoFrames):
            times = [self._video.times[index] for index in self._indices]
        else:
            times = [index / self._video.fps for index in self._indices]
        size = self._frames_per_step
        return [
            (times[start] + times[start + size - 1]) / 2 for start in range(0, len(times), size)
        ]

    def _join_with_timestamps(self, steps: Sequence[MediaItem]) -> Segment:
        closing_mark = segments.text(self._vision.marks[1:])
        parts = []
        for prefix, step in zip(self._step_prefixes, steps, strict=True):
            parts.append(segments.text(prefix))
            parts.append(segments.vision([step], self._grid, self._config.token_id))
            parts.append(closing_mark)
        return segments.join(parts)

    def _time_positions(self, num_steps: int) -> list[int]:
        """Returns each step's position on the time axis.

        As in transformers, seconds are multiplied in float32 before they are cut to integers.
        """
        sampled_fps = self.num_frames / self._video.count * self._video.fps
        seconds_per_step = np.float32(self._frames_per_step / sampled_fps)
        seconds = np.arange(num_steps, dtype=np.float32) * seconds_per_step
        positions = seconds * np.float32(self._config.positions_per_second)
        whole_positions: list[int] = positions.astype(int).tolist()
        return whole_positions


class VideoSampler:
    """Chooses one video's frames. Settings that ask for more than `frame_limit` are refused."""

    def __init__(
        self,
        video: VideoSource,
        vision: VisionConfig,
        options: MediaOptions,
        frame_limit: int,
        tokenizer: TokenizerLike,
    ) -> None:
        assert vision.video
        self.video = video
        self.options = options
        self._config = vision.video
        self._frames_per_step = vision.temporal_patch_size
        self._token_side = vision.token_side
        self._frame_limit = frame_limit
        self._fps = options.fps[0] if options.fps else vision.video.fps
        self._is_sampled = self._should_sample()
        self._timestamp_tokens = 0  # in each step, at most
        if vision.video.spec.timestamps:
            longest = _encode_timestamp(tokenizer, video.count / video.fps)
            self._timestamp_tokens = len(longest) + len(vision.marks)
        num_frames = self._requested_num_frames()
        # What the settings ask for, and what the video gets if the context has room.
        self.requested = FrameSampling(num_frames, self._grid(num_frames))

    def fit(self, token_budget: int) -> FrameSampling:
        """Returns the sampling that fits the budget, or the nearest that the settings allow."""
        if self.max_tokens(self.requested) <= token_budget:
            return self.requested
        options = self.options
        size_may_shrink = not options.max_pixels
        count_is_set = options.fps or options.num_frames or options.max_frames
        count_may_shrink = self._is_sampled and not count_is_set
        min_pixels = options.min_pixels or self._config.min_pixels
        min_step_tokens = max(_MIN_STEP_TOKENS, min_pixels // self._token_side**2)

        num_frames, grid = self.requested
        if count_may_shrink:
            smallest_grid = grid
            if size_may_shrink:
                smallest_grid = self._grid(self._frames_per_step, min_step_tokens)
            step_tokens = math.prod(smallest_grid) + self._timestamp_tokens
            num_steps = max(token_budget // step_tokens, 1)
            num_frames = min(num_frames, num_steps * self._frames_per_step)
        if size_may_shrink:
            step_tokens = token_budget // self._num_steps(num_frames) - self._timestamp_tokens
            grid = self._grid(num_frames, max(step_tokens, min_step_tokens))
        return FrameSampling(num_frames, grid)

    def max_tokens(self, sampling: FrameSampling) -> int:
        """Returns the tokens that a sampling takes, if every timestamp is the longest one."""
        step_tokens = math.prod(sampling.grid) + self._timestamp_tokens
        return self._num_steps(sampling.num_frames) * step_tokens

    def frame_indices(self, num_frames: int) -> list[int]:
        """Returns the indices of so many frames, spread evenly over the video."""
        total = self.video.count
        if self._config.spec.keeps_last_frame:
            indices: list[int] = np.linspace(0, total - 1, num_frames).round().astype(int).tolist()
            return indices
        return [index * total // num_frames for index in range(num_frames)]

    def describe_changes(self, sampling: FrameSampling) -> list[str]:
        """Returns a line for each way in which the model sees less than the settings suggest."""
        name = self.video.name
        changes = []
        dropped_frames = self._describe_dropped_frames()
        if dropped_frames:
            changes.append(dropped_frames)
        if self.options.max_pixels and self._exceeds_total_pixels():
            changes.append(
                f"{name} has {self._describe(self.requested)}, under max_pixels, to keep to the "
                "model's limit on a whole video; min_pixels overrules that"
            )
        if sampling != self.requested:
            changes.append(
                f"{name} shrinks to fit the context, "
                f"from {self._describe(self.requested)} to {self._describe(sampling)}"
            )
        return changes

    def _describe_dropped_frames(self) -> str | None:
        """Returns why there are fewer frames than `num_frames` or `fps` suggests, if there are."""
        if not self._is_sampled:
            return None
        options = self.options
        num_frames = self.requested.num_frames
        if options.num_frames:
            if num_frames >= min(options.num_frames, self.video.count):
                return None
            return (
                f"{self.video.name} gives {num_frames} frames for a num_frames of "
                f"{options.num_frames}, since the model takes {self._frames_per_step} at a time"
            )
        if num_frames >= self._round_to_steps(self._num_frames_at_fps()):
            return None
        if options.max_frames and not options.fps and options.max_frames <= self._frame_limit:
            return None  # the user left the count to max_frames
        return f"{self._describe_fps()}, and max_frames leaves {num_frames} of them"

    def _exceeds_total_pixels(self) -> bool:
        """Returns whether the model's limit on a whole video makes the requested frames smaller."""
        if not self._config.total_pixels:
            return False
        _, max_total_pixels = self._config.total_pixels
        lone_step_tokens = math.prod(self._grid(self._frames_per_step))
        if lone_step_tokens <= math.prod(self.requested.grid):
            return False
        frame_pixels = lone_step_tokens * self._token_side**2
        return frame_pixels * self.requested.num_frames > max_total_pixels

    def _should_sample(self) -> bool:
        """Returns whether frames are sampled from the video, as opposed to all being taken."""
        if self.options.do_sample_frames is not None:
            return self.options.do_sample_frames
        if isinstance(self.video, VideoFile) or self.options.num_frames:
            return True
        if self.video.do_sample_frames is not None:
            return bool(self.video.do_sample_frames)
        return self.video.is_original and self._config.samples_arrays

    def _requested_num_frames(self) -> int:
        """Returns the number of frames that the settings ask for, whatever the context."""
        options = self.options
        total = self.video.count
        limit = self._frame_limit
        max_frames = min(options.max_frames or limit, limit)
        if not self._is_sampled:
            if total > max_frames:
                raise InputError(
                    f"{self.video.name} has {total} frames, but max_frames is {max_frames}; "
                    "do_sample_frames=True takes fewer"
                )
            return total

        if options.num_frames:
            count = options.num_frames
            if count > max_frames:
                raise InputError(f"num_frames is {count}, but max_frames is {max_frames}")
            if not self._config.spec.keeps_last_frame:
                count = round(count / self._frames_per_step) * self._frames_per_step
            return self._round_to_steps(min(count, total, max_frames))

        count = self._num_frames_at_fps()
        without_limit = self._round_to_steps(min(count, options.max_frames or count))
        if options.fps and without_limit > max(limit, self._config.min_frames):
            raise InputError(
                f"{self._describe_fps()}, but the engine's max_frames is {limit}; "
                f"lower fps, or give a max_frames of up to {limit} beside it"
            )
        return self._round_to_steps(min(count, max_frames))

    def _num_frames_at_fps(self) -> int:
        count = int(self.video.count / self.video.fps * self._fps)
        return min(max(count, self._config.min_frames), self.video.count)

    def _round_to_steps(self, num_frames: int) -> int:
        """Rounds a number of frames down, for a model whose processor samples whole steps."""
        if self._config.spec.keeps_last_frame:
            return num_frames
        return max(1, num_frames // self._frames_per_step * self._frames_per_step)

    def _num_steps(self, num_frames: int) -> int:
        return math.ceil(num_frames / self._frames_per_step)

    def _grid(self, num_frames: int, max_tokens: int | None = None) -> tuple[int, int]:
        """Returns a step's rows and columns of tokens, within `max_tokens` if min_pixels allows."""
        config = self._config
        options = self.options
        side = self._token_side
        width, height = self.video.size
        min_pixels = options.min_pixels or config.min_pixels
        hard_max_pixels = options.max_pixels or max(config.max_pixels, options.min_pixels or 0)
        max_pixels = min(hard_max_pixels, max_tokens * side**2) if max_tokens else hard_max_pixels

        if config.total_pixels:
            growth = side / min(width, height)
            if growth > 1:
                width = int(width * growth)
                height = int(height * growth)
            padded_frames = self._num_steps(num_frames) * self._frames_per_step
            model_min_total, model_max_total = config.total_pixels
            min_total = max(min_pixels * padded_frames, model_min_total)
            max_total = min(max_pixels * padded_frames, model_max_total)
            grid = Resizer(side, min_total, max_total, padded_frames).grid(width, height)
            max_pixels = max_total // padded_frames
        else:
            if isinstance(self.video, VideoFile) and not options.max_pixels:
                # This is the limit with which Qwen's own tools read a file.
                max_pixels = min(max_pixels, max(min_pixels, config.spec.pixels[1]))
            grid = Resizer(side, min_pixels, max_pixels).grid(width, height)

        is_too_small = math.prod(grid) * side**2 < min_pixels
        if options.min_pixels and is_too_small and max_pixels < hard_max_pixels:
            # Round up to the user's min_pixels, which only the hard limit overrules.
            scale = math.sqrt(min_pixels / (width * height)) / side
            grid = (math.ceil(height * scale), math.ceil(width * scale))
            if math.prod(grid) * side**2 > hard_max_pixels:
                grid = Resizer(side, min_pixels, hard_max_pixels).grid(width, height)
        return grid

    def _describe_fps(self) -> str:
        num_frames = self._num_frames_at_fps()
        return f"{self.video.name} has {num_frames} frames at an fps of {self._fps:g}"

    def _describe(self, sampling: FrameSampling) -> str:
        rows, columns = sampling.grid
        size = f"{columns * self._token_side}x{rows * self._token_side}"
        return f"{sampling.num_frames} frames of {size} pixels"


def split_token_budget(samplers: Sequence[VideoSampler], total_budget: int) -> int:
    """Returns the largest budget for each video with which they all fit in `total_budget`.

    The budgets are equal, but a short video leaves the rest of its own to the others, and one that
    cannot shrink takes from them.
    """
    bounds = [
        (sampler.max_tokens(sampler.fit(0)), sampler.max_tokens(sampler.requested))
        for sampler in samplers
    ]

    def total_tokens(budget: int) -> int:
        return sum(min(max(budget, smallest), largest) for smallest, largest in bounds)

    return bisect.bisect_right(range(1, total_budget + 1), total_budget, key=total_tokens)


def _encode_timestamp(tokenizer: TokenizerLike, seconds: float) -> list[int]:
    return tokenizer.encode(f"<{seconds:.1f} seconds>", add_special_tokens=False)
