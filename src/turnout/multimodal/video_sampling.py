"""Chooses which of a video's frames the model sees, and at what size.

Only what the user left open shrinks to fit the context. A video whose settings leave too little
open stays too long, and its prompt is refused.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnout.config.media import MediaOptions
from turnout.config.vision import VisionConfig
from turnout.errors import InputError
from turnout.multimodal.resize import Resizer
from turnout.multimodal.video_decode import VideoFile
from turnout.multimodal.video_source import VideoFrames
from turnout.prompts.tokenizer import Tokenizer

_MIN_STEP_TOKENS = 64  # frames shrink to this, and from there on fewer are taken


class Sampling(NamedTuple):
    num_frames: int
    grid: tuple[int, int]  # rows and columns of tokens in each step


class VideoSampler:
    """Plans one video. Settings that ask for more than `frame_limit` frames are refused."""

    def __init__(
        self,
        source: VideoFile | VideoFrames,
        vision: VisionConfig,
        options: MediaOptions,
        frame_limit: int,
        tokenizer: Tokenizer,
    ) -> None:
        assert vision.video
        self.source = source
        self.options = options
        self._config = vision.video
        self._step = vision.temporal_patch_size
        self._side = vision.token_side
        self._frame_limit = frame_limit
        self._fps = options.fps[0] if options.fps else vision.video.fps
        self._is_sampled = self._choose_whether_to_sample()
        self._timestamp_tokens = 0  # in each step, at most
        if vision.video.design.timestamps:
            longest = tokenizer.encode(
                timestamp(source.count / source.fps), add_special_tokens=False
            )
            self._timestamp_tokens = len(longest) + len(vision.marks)
        num_frames = self._choose_num_frames()
        self.wanted = Sampling(num_frames, self._grid(num_frames))  # if the context had room

    def fit(self, room: int) -> Sampling:
        """Returns the sampling that fits in `room` tokens, or the nearest that settings allow."""
        if self.tokens(self.wanted) <= room:
            return self.wanted
        options = self.options
        size_is_open = not options.max_pixels
        count_is_open = self._is_sampled and not (
            options.fps or options.num_frames or options.max_frames
        )
        least = max(
            _MIN_STEP_TOKENS, (options.min_pixels or self._config.min_pixels) // self._side**2
        )
        num_frames, grid = self.wanted
        if count_is_open:
            smallest = self._grid(self._step, least) if size_is_open else grid
            steps = max(room // (math.prod(smallest) + self._timestamp_tokens), 1)
            num_frames = min(num_frames, steps * self._step)
        if size_is_open:
            step_tokens = room // self._steps(num_frames) - self._timestamp_tokens
            grid = self._grid(num_frames, max(step_tokens, least))
        return Sampling(num_frames, grid)

    def tokens(self, sampling: Sampling) -> int:
        """Returns the most tokens that a sampling takes."""
        return self._steps(sampling.num_frames) * (
            math.prod(sampling.grid) + self._timestamp_tokens
        )

    def indices(self, num_frames: int) -> list[int]:
        """Returns the numbers of so many frames, spread evenly over the video."""
        total = self.source.count
        if self._config.design.keeps_last_frame:
            indices: list[int] = np.linspace(0, total - 1, num_frames).round().astype(int).tolist()
            return indices
        return [index * total // num_frames for index in range(num_frames)]

    def describe_changes(self, sampling: Sampling) -> list[str]:
        """Returns a line for each way in which the model sees less than the settings suggest."""
        name = self.source.name
        options = self.options
        wanted = self.wanted
        changes = []
        if self._is_sampled and options.num_frames:
            if wanted.num_frames < min(options.num_frames, self.source.count):
                changes.append(
                    f"{name} gives {wanted.num_frames} frames for a num_frames of {options.num_frames}, "
                    f"since the model takes {self._step} at a time"
                )
        elif self._is_sampled and wanted.num_frames < self._whole_steps(self._frames_at_fps()):
            left_to_max_frames = (
                options.max_frames and not options.fps and options.max_frames <= self._frame_limit
            )
            if not left_to_max_frames:
                changes.append(
                    f"{self._describe_fps()}, and max_frames leaves {wanted.num_frames} of them"
                )
        if options.max_pixels and self._exceeds_total_pixels():
            changes.append(
                f"{name} has {self._describe(wanted)}, under max_pixels, to keep to the model's "
                "limit on a whole video; min_pixels overrules that"
            )
        if sampling != wanted:
            changes.append(
                f"{name} shrinks to fit the context, from {self._describe(wanted)} to {self._describe(sampling)}"
            )
        return changes

    def _exceeds_total_pixels(self) -> bool:
        """Returns whether the model's limit on a whole video makes the wanted frames smaller."""
        total_pixels = self._config.total_pixels
        alone = math.prod(self._grid(self._step))  # the tokens of a step, if it were the only one
        if not total_pixels or alone <= math.prod(self.wanted.grid):
            return False
        return alone * self._side**2 * self.wanted.num_frames > total_pixels[1]

    def _choose_whether_to_sample(self) -> bool:
        source = self.source
        options = self.options
        if isinstance(source, VideoFile):
            return options.do_sample_frames is not False
        by_default = source.whole and self._config.samples_arrays
        wishes = (options.do_sample_frames, options.num_frames, source.wants_sampling, by_default)
        return next(bool(wish) for wish in wishes if wish is not None)

    def _choose_num_frames(self) -> int:
        """Returns the number of frames that the settings ask for, whatever the context."""
        options = self.options
        total = self.source.count
        limit = self._frame_limit
        max_frames = min(options.max_frames or limit, limit)
        if not self._is_sampled:
            if total > max_frames:
                raise InputError(
                    f"{self.source.name} has {total} frames, but max_frames is {max_frames}; "
                    "do_sample_frames=True takes fewer"
                )
            return total
        if options.num_frames:
            if options.num_frames > max_frames:
                raise InputError(
                    f"num_frames is {options.num_frames}, but max_frames is {max_frames}"
                )
            count = options.num_frames
            if not self._config.design.keeps_last_frame:
                count = round(count / self._step) * self._step
            return self._whole_steps(min(count, total, max_frames))
        count = self._frames_at_fps()
        asked = self._whole_steps(min(count, options.max_frames or count))
        if options.fps and asked > max(limit, self._config.min_frames):
            raise InputError(
                f"{self._describe_fps()}, but the engine's max_frames is {limit}; "
                f"lower fps, or give a max_frames of up to {limit} beside it"
            )
        return self._whole_steps(min(count, max_frames))

    def _frames_at_fps(self) -> int:
        source = self.source
        count = int(source.count / source.fps * self._fps)
        return min(max(count, self._config.min_frames), source.count)

    def _whole_steps(self, count: int) -> int:
        """Rounds a number of frames down, for a model whose processor samples whole steps."""
        if self._config.design.keeps_last_frame:
            return count
        return count // self._step * self._step or 1

    def _steps(self, num_frames: int) -> int:
        return -(-num_frames // self._step)

    def _grid(self, num_frames: int, max_tokens: int | None = None) -> tuple[int, int]:
        """Returns a step's rows and columns of tokens, within `max_tokens` if min_pixels allows."""
        config = self._config
        options = self.options
        side = self._side
        width, height = self.source.size
        least = options.min_pixels or config.min_pixels
        ceiling = options.max_pixels or max(config.max_pixels, options.min_pixels or 0)
        most = min(ceiling, max_tokens * side**2) if max_tokens else ceiling
        if config.total_pixels:
            growth = side / min(width, height)
            if growth > 1:
                width, height = int(width * growth), int(height * growth)
            frames = self._steps(num_frames) * self._step
            total_least = max(least * frames, config.total_pixels[0])
            total_most = min(most * frames, config.total_pixels[1])
            grid = Resizer(side, total_least, total_most, frames).grid(width, height)
            most = total_most // frames
        else:
            if (
                isinstance(self.source, VideoFile) and not options.max_pixels
            ):  # as Qwen's own tools read a file
                most = min(most, max(least, config.design.pixels[1]))
            grid = Resizer(side, least, most).grid(width, height)
        if options.min_pixels and most < ceiling and math.prod(grid) * side**2 < least:
            # Round up to the user's min_pixels, which only the ceiling overrules.
            scale = math.sqrt(least / (width * height)) / side
            grid = (math.ceil(height * scale), math.ceil(width * scale))
            if math.prod(grid) * side**2 > ceiling:
                grid = Resizer(side, least, ceiling).grid(width, height)
        return grid

    def _describe_fps(self) -> str:
        return f"{self.source.name} has {self._frames_at_fps()} frames at an fps of {self._fps:g}"

    def _describe(self, sampling: Sampling) -> str:
        rows, columns = sampling.grid
        return f"{sampling.num_frames} frames of {columns * self._side}x{rows * self._side} pixels"


def share_room(samplers: Sequence[VideoSampler], room: int) -> int:
    """Returns the tokens that each video may take, so that together they fit in `room`.

    The shares are equal, except that a short video leaves its rest to the others, and one that
    cannot shrink takes from them.
    """
    bounds = [
        (sampler.tokens(sampler.fit(0)), sampler.tokens(sampler.wanted)) for sampler in samplers
    ]

    def total(share: int) -> int:
        return sum(min(max(share, least), most) for least, most in bounds)

    return bisect.bisect_right(range(1, room + 1), room, key=total)


def timestamp(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"
