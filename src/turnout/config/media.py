"""The user's settings for images, video and audio, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from turnout import validation
from turnout.errors import InputError

KINDS = ("image", "video", "audio")
MAX_FPS = 1000
_SIZE_HINTS = (
    "width",
    "height",
    "num_frames",
    "length",
)  # in vLLM they size the memory and limit no input


@dataclass(frozen=True)
class MediaOptions:
    """`mm_processor_kwargs`. One that is None is left to the model."""

    min_pixels: int | None = None  # of an image, or of a video's frame
    max_pixels: int | None = None
    fps: tuple[float, ...] | None = None  # one for all videos, or one for each
    num_frames: int | None = None
    max_frames: int | None = None
    do_sample_frames: bool | None = None
    use_audio_in_video: bool | None = None

    @classmethod
    def read(cls, given: object) -> "MediaOptions":
        names = [each.name for each in fields(cls)]
        values = {
            validation.one_of("the mm_processor_kwargs key", key, names): value
            if value is None
            else _option(key, value)
            for key, value in validation.mapping("mm_processor_kwargs", given).items()
        }
        options = cls(**values)
        if options.fps and options.num_frames:
            raise InputError("mm_processor_kwargs may have fps or num_frames, but not both")
        if options.num_frames and options.do_sample_frames is False:
            raise InputError(
                "mm_processor_kwargs has num_frames, but do_sample_frames=False takes every frame"
            )
        if options.min_pixels and options.max_pixels and options.min_pixels > options.max_pixels:
            raise InputError(
                f"min_pixels ({options.min_pixels}) is more than max_pixels ({options.max_pixels})"
            )
        return options

    def over(self, defaults: "MediaOptions") -> "MediaOptions":
        """Returns these options, with the defaults for those that they leave open."""
        if self.fps or self.num_frames:
            defaults = replace(defaults, fps=None, num_frames=None)
        if self.num_frames:
            defaults = replace(defaults, do_sample_frames=None)
        return replace(
            defaults, **{name: value for name, value in vars(self).items() if value is not None}
        )


def _option(key: str, value: object) -> Any:
    name = f"mm_processor_kwargs[{key!r}]"
    if key == "fps":  # qwen-vl-utils gives a list, which is empty where there is no video
        rates = value if isinstance(value, list | tuple) else [value]
        return tuple(validation.positive(name, rate, MAX_FPS) for rate in rates) or None
    if key in ("do_sample_frames", "use_audio_in_video"):
        return validation.boolean(name, value)
    return validation.integer(name, value, 1)


def read_counts(given: object) -> dict[str, int]:
    """`limit_mm_per_prompt`. A kind that is left out has no limit."""
    counts = {}
    for kind, limit in validation.mapping("limit_mm_per_prompt", given).items():
        name = f"limit_mm_per_prompt[{validation.one_of('limit_mm_per_prompt key', kind, KINDS)!r}]"
        if isinstance(limit, Mapping):
            for key in limit:
                validation.one_of(f"{name} key", key, ("count", *_SIZE_HINTS))
            if (limit := limit.get("count")) is None:
                continue
        counts[kind] = validation.integer(name, limit, 0)
    return counts


def read_io_options(given: object) -> MediaOptions:
    """`media_io_kwargs`, as the options that have the same effect on a file. In vLLM, -1 means no limit."""
    kinds = validation.mapping("media_io_kwargs", given)
    for kind in kinds:
        validation.one_of("the media_io_kwargs key", kind, ["video"])
    video = validation.mapping("media_io_kwargs['video']", kinds.get("video"))
    for key in video:
        validation.one_of("the media_io_kwargs['video'] key", key, ("num_frames", "fps"))
    frames, fps = video.get("num_frames", -1), video.get("fps", -1)
    return MediaOptions(
        max_frames=None
        if frames == -1
        else validation.integer("media_io_kwargs['video']['num_frames']", frames, 1),
        fps=None
        if fps == -1
        else (validation.positive("media_io_kwargs['video']['fps']", fps, MAX_FPS),),
    )
