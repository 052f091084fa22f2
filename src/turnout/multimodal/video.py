"""A video as tokens: its frames decoded, scaled and laid out with their times."""

import itertools
import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from turnout.config.vision import VisionConfig
from turnout.multimodal import segments
from turnout.multimodal.decoding_memory import MemoryUse, scaling_memory
from turnout.multimodal.items import MediaItem
from turnout.multimodal.resize import scaled
from turnout.multimodal.segments import Segment
from turnout.multimodal.video_sampling import VideoSampler, timestamp
from turnout.multimodal.video_source import VideoFrames
from turnout.platforms.host import usable_cores
from turnout.prompts.tokenizer import Tokenizer

_THREADS = min(4, usable_cores())  # that scale frames, while the next are decoded
logger = logging.getLogger(__name__)


class VideoInput:
    """Planned from the header. Only `expand` decodes."""

    def __init__(
        self, sampler: VideoSampler, room: int, vision: VisionConfig, tokenizer: Tokenizer
    ) -> None:
        """`room` is the tokens that it should fit in."""
        assert vision.video
        source = sampler.source
        self._source = source
        self._vision = vision
        self._config = vision.video
        sampling = sampler.fit(room)
        self._changes = sampler.describe_changes(sampling)
        self.given = source.given
        self.settings = ("video", sampler.options, sampling)
        self.num_frames = sampling.num_frames
        self.grid = sampling.grid
        self.own_marks = vision.marks if vision.video.design.timestamps else None

        step = vision.temporal_patch_size
        self._fps = sampling.num_frames / source.count * source.fps
        self._indices = sampler.indices(sampling.num_frames)
        self._indices += self._indices[-1:] * (-len(self._indices) % step)
        times = [
            source.times[i] if isinstance(source, VideoFrames) else i / source.fps
            for i in self._indices
        ]
        middles = [
            (first + last) / 2
            for first, last in zip(times[::step], times[step - 1 :: step], strict=True)
        ]
        encode = partial(tokenizer.encode, add_special_tokens=False)
        self._before = (
            [[*encode(timestamp(time)), vision.marks[0]] for time in middles]
            if self.own_marks
            else []
        )
        self.tokens = len(middles) * math.prod(self.grid) + sum(
            len(ids) + 1 for ids in self._before
        )

    @property
    def decoded_pixels(self) -> int:
        return self._source.decoded_pixels(self._indices)

    def memory(self) -> MemoryUse:
        """Returns what `expand` takes: the decoder, the frames that wait, and their scaling."""
        step = self._vision.temporal_patch_size
        count = len(self._indices)
        frame = self._source.frame_memory(self._indices)
        scaling = scaling_memory(frame.size, self.grid, self._vision.token_side)
        waiting = min(count, (_THREADS + 1) * step) * frame.result_bytes
        working = frame.peak_bytes + waiting + min(count, _THREADS * step) * scaling.working
        return MemoryUse(working, count * scaling.decoded)

    def expand(self) -> Segment:
        for change in self._changes:
            logger.warning("%s", change)
        step = self._vision.temporal_patch_size
        with (
            closing(self._source.frames(self._indices)) as frames,
            ThreadPoolExecutor(_THREADS) as threads,
        ):
            groups = iter(lambda: list(itertools.islice(frames, step)), [])
            scaling: list[Future[MediaItem]] = []
            for group in groups:
                if len(scaling) >= _THREADS:  # so that only a few frames are ever held at full size
                    scaling[-_THREADS].result()
                scaling.append(
                    threads.submit(
                        scaled, group, self.grid, self._vision.token_side, self._config.resample
                    )
                )
        steps = [each.result() for each in scaling]
        if self._config.design.timestamps:
            return self._stamped(steps)
        return segments.pictures(
            steps, self.grid, self._config.token_id, self._positions(len(steps))
        )

    def _stamped(self, steps: Sequence[MediaItem]) -> Segment:
        parts, after = [], segments.text(self._vision.marks[1:])
        for before, step in zip(self._before, steps, strict=True):
            parts += [
                segments.text(before),
                segments.pictures([step], self.grid, self._config.token_id),
                after,
            ]
        return segments.join(parts)

    def _positions(self, steps: int) -> list[int]:
        """Seconds are multiplied before they are cut to whole positions, and in float32, as in transformers."""
        seconds, rate = (
            np.float32(self._vision.temporal_patch_size / self._fps),
            self._config.positions_per_second,
        )
        numbers = np.arange(steps, dtype=np.float32)
        times: list[int] = (numbers * seconds * np.float32(rate)).astype(int).tolist()
        return times
