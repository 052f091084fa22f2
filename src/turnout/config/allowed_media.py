"""The media that an engine accepts: what its model can take, narrowed by the user's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from turnout.config.engine import EngineConfig
from turnout.config.media import MediaOptions
from turnout.config.model import ModelConfig
from turnout.config.towers import AudioConfig, VisionConfig
from turnout.errors import InputError, MediaError
from turnout.validation import listed

# How messages name each kind of media.
SINGULAR = {"image": "an image", "video": "a video", "audio": "audio"}
PLURAL = {"image": "images", "video": "videos", "audio": "audio clips"}


@dataclass(frozen=True)
class AllowedMedia:
    """An engine's limits and default options for images, video and audio."""

    # The placeholder token's id for each kind that the model knows, whether or not it is allowed.
    placeholders: Mapping[str, int]
    counts: Mapping[str, int]  # in one prompt. A kind that is left out has no limit.
    counts_setting: str  # the name of the setting that `counts` comes from
    options: MediaOptions  # the engine's `mm_processor_kwargs`, for what a request leaves out
    file_options: MediaOptions  # `media_io_kwargs`, for what both leave out about a video file
    vision: VisionConfig | None  # None if no allowed kind needs the tower
    audio: AudioConfig | None

    @property
    def max_pixels(self) -> int:
        """The pixels of the largest image or frame, for which the engine reserves memory."""
        if self.vision is None:
            return 0
        pixels = 0
        if self.counts.get("image") != 0:
            pixels = self.vision.max_pixels
        if self.vision.video and self.counts.get("video") != 0:
            pixels = max(pixels, self.vision.video.max_pixels)
        return pixels

    def with_max_pixels(self, max_pixels: int) -> "AllowedMedia":
        """Returns a copy in which no image or frame has more than `max_pixels`."""
        assert self.vision
        video = self.vision.video
        if video:
            video = replace(video, max_pixels=min(video.max_pixels, max_pixels))
        image_pixels = min(self.vision.max_pixels, max_pixels)
        return replace(self, vision=replace(self.vision, max_pixels=image_pixels, video=video))

    def check_count(self, kind: str, count: int) -> None:
        """Raises MediaError if a prompt may not have this many items of a kind."""
        if count == 0:
            return
        if kind not in self.placeholders:
            accepted = listed(["text", *(PLURAL[known] for known in self.placeholders)])
            raise MediaError(
                f"this model takes only {accepted}, but the prompt has {SINGULAR[kind]}"
            )
        limit = self.counts.get(kind)
        if limit == 0:
            raise MediaError(
                f"the prompt has {SINGULAR[kind]}, but {self.counts_setting} switches "
                f"{PLURAL[kind]} off"
            )
        if limit is not None and count > limit:
            raise MediaError(
                f"the prompt has {count} {PLURAL[kind]}, but limit_mm_per_prompt allows {limit}"
            )

    def options_for(self, mm_processor_kwargs: object) -> MediaOptions:
        """Reads a request's options, which cannot ask for more pixels than there is memory for."""
        requested = MediaOptions.read(mm_processor_kwargs)
        if not self.placeholders and requested != MediaOptions():
            raise InputError(
                "mm_processor_kwargs is for images, video and audio, and this model takes only text"
            )
        bounds = {"min_pixels": requested.min_pixels, "max_pixels": requested.max_pixels}
        for name, pixels in bounds.items():
            if self.vision and pixels and pixels > self.max_pixels:
                raise InputError(
                    f"{name} is {pixels}, "
                    f"but the engine was started with a max_pixels of {self.max_pixels}"
                )
        return requested

    def for_images(self, requested: MediaOptions) -> MediaOptions:
        """Returns the options for a request's images, with the engine's as defaults."""
        assert self.vision
        options = requested.with_defaults(self.options)
        return replace(options, max_pixels=_max_pixels(options, self.vision.max_pixels))

    def for_video(self, requested: MediaOptions, is_file: bool) -> MediaOptions:
        """Returns the options for one of a request's videos, with the engine's as defaults.

        The result's `max_frames` may lower the rate that `fps` asks for. The engine's `max_frames`
        must not lower a request's own `fps`, so it is then left out and acts only as `frame_limit`.
        """
        defaults = self.options.with_defaults(self.file_options) if is_file else self.options
        if requested.fps:
            defaults = replace(defaults, max_frames=None)
        elif defaults.max_frames:
            defaults = replace(defaults, max_frames=self.frame_limit(is_file))
        # For a file, an fps asks for sampling. For decoded frames it may only give their spacing.
        if requested.fps and is_file:
            defaults = replace(defaults, do_sample_frames=None)
        return requested.with_defaults(defaults)

    def frame_limit(self, is_file: bool) -> int:
        """Returns the maximum number of a video's frames that a request can ask for."""
        assert self.vision and self.vision.video
        limit = self.vision.video.max_frames
        if is_file and self.file_options.max_frames:
            return min(limit, self.file_options.max_frames)
        return limit


def allowed_media(config: EngineConfig, model: ModelConfig) -> AllowedMedia:
    """Combines what a model can take with the engine's settings."""
    placeholders = {}
    if model.vision:
        placeholders["image"] = model.vision.image_token_id
    if model.vision and model.vision.video:
        placeholders["video"] = model.vision.video.token_id
    if model.audio:
        placeholders["audio"] = model.audio.token_id

    counts = config.media_counts
    counts_setting = "language_model_only" if config.language_model_only else "limit_mm_per_prompt"
    allowed_kinds = {kind for kind in placeholders if counts.get(kind) != 0}
    options = config.media_options
    file_options = config.file_options
    if options.use_audio_in_video and "audio" not in allowed_kinds:
        if model.audio:
            cause = f"{counts_setting} switches audio off"
        else:
            cause = f"{config.model} takes no audio"
        raise InputError(f"mm_processor_kwargs has use_audio_in_video, but {cause}")

    vision = None
    if model.vision and allowed_kinds & {"image", "video"}:
        vision = _apply_options(model.vision, options, file_options)
    return AllowedMedia(
        placeholders=placeholders,
        counts=counts,
        counts_setting=counts_setting,
        options=options,
        file_options=file_options,
        vision=vision,
        audio=model.audio if "audio" in allowed_kinds else None,
    )


def _apply_options(
    vision: VisionConfig, options: MediaOptions, file_options: MediaOptions
) -> VisionConfig:
    """Returns the model's vision config with the engine's limits on pixels and frames."""
    video = vision.video
    if video:
        video = replace(
            video,
            max_pixels=_max_pixels(options, video.max_pixels),
            max_frames=options.max_frames or max(video.max_frames, file_options.max_frames or 0),
        )
    max_pixels = _max_pixels(options, vision.max_pixels)
    min_pixels = options.min_pixels or min(vision.min_pixels, max_pixels)
    return replace(vision, min_pixels=min_pixels, max_pixels=max_pixels, video=video)


def _max_pixels(options: MediaOptions, default: int) -> int:
    """Returns the options' max_pixels, or else the default, raised to their min_pixels."""
    return options.max_pixels or max(default, options.min_pixels or 0)
