"""Which of a video's frames the model sees, at what size, and as which tokens."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from turnout.config.media import MediaOptions
from turnout.config.vision import VideoConfig, VisionConfig
from turnout.prompts import passage
from turnout.prompts.passage import Passage
from turnout.prompts.prompt import Piece
from turnout.prompts.resize import Resizer, scaled
from turnout.prompts.tokenizer import Tokenizer
from turnout.prompts.video_file import VideoFile
from turnout.prompts.video_source import VideoFrames

_THREADS = 4  # that scale frames, while the next are decoded
_LEAST_TOKENS = 64  # of a step. To fit the context, frames shrink to this, and from there on fewer are taken.


class Video:
    """Planned from the header. Only `expand` decodes."""

    def __init__(
        self,
        source: VideoFile | VideoFrames,
        vision: VisionConfig,
        options: MediaOptions,
        room: int,
        tokenizer: Tokenizer,
    ) -> None:
        """`room` is the tokens that it should fit in."""
        assert vision.video
        self._source, self._vision, self._config, self._options = source, vision, vision.video, options
        self.given, self.settings = source.given, ("video", options, room)
        encode = partial(tokenizer.encode, add_special_tokens=False)
        stamped, step, cell = vision.video.design.timestamps, vision.temporal_patch_size, vision.token_side**2
        self.own_marks = vision.marks if stamped else None
        extra = len(encode(_stamp(source.count / source.fps))) + len(vision.marks) if stamped else 0
        least = max(_LEAST_TOKENS, (options.min_pixels or vision.video.min_pixels) // cell)
        smallest = math.prod(self._grid(step, least * cell))
        self._indices = _sample(source, vision.video, options, step, fitting=max(room // (smallest + extra), 1) * step)
        self._fps = len(self._indices) / source.count * source.fps
        self._indices += self._indices[-1:] * (-len(self._indices) % step)
        steps = len(self._indices) // step
        self.grid = self._grid(len(self._indices), max(room // steps - extra, least) * cell)
        times = [source.times[i] if isinstance(source, VideoFrames) else i / source.fps for i in self._indices]
        middles = [(first + last) / 2 for first, last in zip(times[::step], times[step - 1 :: step], strict=True)]
        self._before = [[*encode(_stamp(time)), vision.marks[0]] for time in middles] if stamped else []
        self.tokens = steps * math.prod(self.grid) + sum(len(ids) + 1 for ids in self._before)

    @property
    def decoded_pixels(self) -> int:
        return self._source.decoded_pixels(self._indices)

    def expand(self) -> Passage:
        frames, step = self._source.frames(self._indices), self._vision.temporal_patch_size
        groups = iter(lambda: list(itertools.islice(frames, step)), [])
        with ThreadPoolExecutor(_THREADS) as threads:
            scaling: list[Future[Piece]] = []
            for group in groups:
                if len(scaling) >= _THREADS:  # so that only a few frames are ever held at full size
                    scaling[-_THREADS].result()
                scaling.append(threads.submit(scaled, group, self.grid, self._vision.token_side))
        steps = [each.result() for each in scaling]
        if self._config.design.timestamps:
            return self._stamped(steps)
        return passage.pictures(steps, self.grid, self._config.token_id, self._positions(len(steps)))

    def _stamped(self, steps: Sequence[Piece]) -> Passage:
        parts, after = [], passage.text(self._vision.marks[1:])
        for before, step in zip(self._before, steps, strict=True):
            parts += [passage.text(before), passage.pictures([step], self.grid, self._config.token_id), after]
        return passage.join(parts)

    def _positions(self, steps: int) -> list[int]:
        """Seconds are multiplied before they are cut to whole positions, and in float32, as in transformers."""
        seconds, rate = np.float32(self._vision.temporal_patch_size / self._fps), self._config.positions_per_second
        numbers = np.arange(steps, dtype=np.float32)
        times: list[int] = (numbers * seconds * np.float32(rate)).astype(int).tolist()
        return times

    def _grid(self, frames: int, most: int) -> tuple[int, int]:
        config, options, side = self._config, self._options, self._vision.token_side
        width, height = self._source.size
        least, most = options.min_pixels or config.min_pixels, min(most, options.max_pixels or config.max_pixels)
        if not config.total_pixels:
            if isinstance(self._source, VideoFile) and not options.max_pixels:  # as Qwen's own tools read a file
                most = min(most, max(least, config.design.pixels[1]))
            return Resizer(side, least, most).grid(width, height)
        if (growth := side / min(width, height)) > 1:
            width, height = int(width * growth), int(height * growth)
        least, most = max(least * frames, config.total_pixels[0]), min(most * frames, config.total_pixels[1])
        return Resizer(side, least, most, frames).grid(width, height)


def _stamp(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"


def _sample(
    source: VideoFile | VideoFrames, config: VideoConfig, options: MediaOptions, step: int, fitting: int
) -> list[int]:
    """The frames to take. `fitting` is how many the context has room for."""
    total, most = source.count, min(options.max_frames or config.max_frames, config.max_frames)
    if not _is_sampled(source, config, options):
        if total > most:
            raise ValueError(f"a video has {total} frames, but max_frames is {most}; do_sample_frames=True takes fewer")
        return list(range(total))
    if options.num_frames:
        if options.num_frames > most:
            raise ValueError(f"num_frames is {options.num_frames}, but max_frames is {most}")
        count = options.num_frames if config.design.keeps_last_frame else round(options.num_frames / step) * step
    else:
        count = min(max(int(total / source.fps * (options.fps or [config.fps])[0]), config.min_frames), fitting)
    count = min(count, total, most)
    if config.design.keeps_last_frame:
        indices: list[int] = np.linspace(0, total - 1, count).round().astype(int).tolist()
        return indices
    count = count // step * step or 1
    return [index * total // count for index in range(count)]


def _is_sampled(source: VideoFile | VideoFrames, config: VideoConfig, options: MediaOptions) -> bool:
    if isinstance(source, VideoFile):
        return options.do_sample_frames is not False
    wishes = options.do_sample_frames, options.num_frames, source.wants_sampling, source.whole and config.samples_arrays
    return next(bool(each) for each in wishes if each is not None)
