"""The user's settings for images, video and audio, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from turnout import validation
from turnout.errors import InputError

MEDIA_KINDS = ("image", "video", "audio")  # of media; vLLM calls them modalities
MAX_FPS = 1000
# Keys of `limit_mm_per_prompt` that are ignored. In vLLM they size the memory and limit no input.
_SIZE_HINTS = ("width", "height", "num_frames", "length")
# Keys of `size` in `mm_processor_kwargs`. To Qwen's processors the "edges" are areas.
_SIZE_KEYS = {
    "shortest_edge": "min_pixels",
    "longest_edge": "max_pixels",
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
}
_NO_LIMIT = -1  # in `media_io_kwargs`, as in vLLM


@dataclass(frozen=True)
class MediaOptions:
    """The checked form of `mm_processor_kwargs`. An option that is None is left to the model."""

    min_pixels: int | None = None  # of an image, or of a video's frame
    max_pixels: int | None = None
    fps: tuple[float, ...] | None = None  # one rate for all videos, or one for each
    num_frames: int | None = None
    max_frames: int | None = None
    do_sample_frames: bool | None = None
    use_audio_in_video: bool | None = None

    @classmethod
    def read(cls, mm_processor_kwargs: object) -> "MediaOptions":
        """Checks and converts the user's dict, which may be None."""
        names = [field.name for field in fields(cls)]
        given = validation.mapping("mm_processor_kwargs", mm_processor_kwargs)
        values = _read_size(given.pop("size", None))
        for key, value in given.items():
            validation.one_of("the mm_processor_kwargs key", key, [*names, "size"])
            if value is not None:
                values[key] = _check_option(key, value)
        options = cls(**values)
        options._refuse_contradictions()
        return options

    def _refuse_contradictions(self) -> None:
        if self.fps and self.num_frames:
            raise InputError("mm_processor_kwargs may have fps or num_frames, but not both")
        if self.num_frames and self.do_sample_frames is False:
            raise InputError(
                "mm_processor_kwargs has num_frames, but do_sample_frames=False takes every frame"
            )
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise InputError(
                f"min_pixels ({self.min_pixels}) is more than max_pixels ({self.max_pixels})"
            )

    def with_defaults(self, defaults: "MediaOptions") -> "MediaOptions":
        """Returns these options, filled in with those of the defaults that do not conflict."""
        if self.fps or self.num_frames:
            defaults = replace(defaults, fps=None, num_frames=None)
        if self.num_frames:
            defaults = replace(defaults, do_sample_frames=None)
        explicit = {name: value for name, value in vars(self).items() if value is not None}
        return replace(defaults, **explicit)


def _read_size(size: object) -> dict[str, Any]:
    """Returns the options that `size` stands for. min_pixels and max_pixels overrule them."""
    name = "mm_processor_kwargs['size']"
    bounds = {}
    for key, pixels in validation.mapping(name, size).items():
        validation.one_of(f"the {name} key", key, _SIZE_KEYS)
        if pixels is not None:
            bounds[_SIZE_KEYS[key]] = validation.integer(f"{name}[{key!r}]", pixels, low=1)
    return bounds


def _check_option(key: str, value: object) -> Any:
    name = f"mm_processor_kwargs[{key!r}]"
    if key == "fps":
        # qwen-vl-utils gives a list, which is empty where there is no video.
        rates = value if isinstance(value, list | tuple) else [value]
        return tuple(validation.positive(name, rate, high=MAX_FPS) for rate in rates) or None
    if key in ("do_sample_frames", "use_audio_in_video"):
        return validation.boolean(name, value)
    return validation.integer(name, value, low=1)


def read_counts(limit_mm_per_prompt: object) -> dict[str, int]:
    """Returns the limit on each kind of media in a prompt. A kind that is left out has none."""
    counts = {}
    for kind, limit in validation.mapping("limit_mm_per_prompt", limit_mm_per_prompt).items():
        validation.one_of("limit_mm_per_prompt key", kind, MEDIA_KINDS)
        name = f"limit_mm_per_prompt[{kind!r}]"
        if not isinstance(limit, Mapping):
            counts[kind] = validation.integer(name, limit, low=0)
            continue
        for key in limit:
            validation.one_of(f"{name} key", key, ("count", *_SIZE_HINTS))
        if limit.get("count") is not None:
            counts[kind] = validation.integer(name, limit["count"], low=0)
    return counts


def read_io_options(media_io_kwargs: object) -> MediaOptions:
    """Returns `media_io_kwargs` as the options that have the same effect on a video file."""
    by_kind = validation.mapping("media_io_kwargs", media_io_kwargs)
    for kind in by_kind:
        validation.one_of("the media_io_kwargs key", kind, ["video"])
    name = "media_io_kwargs['video']"
    video = validation.mapping(name, by_kind.get("video"))
    for key in video:
        validation.one_of(f"the {name} key", key, ("num_frames", "fps"))

    max_frames = None
    if video.get("num_frames", _NO_LIMIT) != _NO_LIMIT:
        max_frames = validation.integer(f"{name}['num_frames']", video["num_frames"], low=1)
    fps = None
    if video.get("fps", _NO_LIMIT) != _NO_LIMIT:
        fps = (validation.positive(f"{name}['fps']", video["fps"], high=MAX_FPS),)
    return MediaOptions(max_frames=max_frames, fps=fps)
