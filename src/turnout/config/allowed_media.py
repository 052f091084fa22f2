"""The media that an engine takes: what its model can, under the user's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from turnout.config.engine import EngineConfig
from turnout.config.media import MediaOptions
from turnout.config.model import ModelConfig
from turnout.config.towers import AudioConfig, VisionConfig
from turnout.errors import InputError
from turnout.validation import listed

ONE = {"image": "an image", "video": "a video", "audio": "audio"}
SEVERAL = {"image": "images", "video": "videos", "audio": "audio clips"}


@dataclass(frozen=True)
class AllowedMedia:
    placeholders: Mapping[str, int]  # the token of each kind that the model knows, allowed or not
    counts: Mapping[str, int]  # in a prompt. A kind that is left out has no limit.
    options: MediaOptions  # for what a request leaves out
    file_options: MediaOptions  # for video files, under those
    vision: VisionConfig | None  # None where no allowed kind needs the tower
    audio: AudioConfig | None

    @property
    def largest(self) -> int:
        """The pixels of the largest image or frame, by which memory is set aside."""
        if self.vision is None:
            return 0
        image = self.vision.max_pixels if self.counts.get("image") != 0 else 0
        return max(
            image,
            self.vision.video.max_pixels
            if self.vision.video and self.counts.get("video") != 0
            else 0,
        )

    def capped(self, pixels: int) -> "AllowedMedia":
        assert self.vision
        video = self.vision.video and replace(
            self.vision.video, max_pixels=min(self.vision.video.max_pixels, pixels)
        )
        return replace(
            self,
            vision=replace(
                self.vision, max_pixels=min(self.vision.max_pixels, pixels), video=video
            ),
        )

    def check_count(self, kind: str, count: int) -> None:
        if count and kind not in self.placeholders:
            taken = listed(["text", *(SEVERAL[each] for each in self.placeholders)])
            raise InputError(f"this model takes only {taken}, but the prompt has {ONE[kind]}")
        if count > (most := self.counts.get(kind, count)):
            if not most:
                raise InputError(
                    f"the prompt has {ONE[kind]}, but limit_mm_per_prompt switches {SEVERAL[kind]} off"
                )
            raise InputError(
                f"the prompt has {count} {SEVERAL[kind]}, but limit_mm_per_prompt allows {most}"
            )

    def options_for(self, given: object) -> MediaOptions:
        """Reads a request's `mm_processor_kwargs`, which cannot ask for more than memory was set aside for."""
        asked = MediaOptions.read(given)
        if not self.placeholders and asked != MediaOptions():
            raise InputError(
                "mm_processor_kwargs is for images, video and audio, and this model takes only text"
            )
        for name, pixels in (("min_pixels", asked.min_pixels), ("max_pixels", asked.max_pixels)):
            if self.vision and (pixels or 0) > self.largest:
                raise InputError(
                    f"{name} is {pixels}, but the engine was started with a max_pixels of {self.largest}"
                )
        return asked

    def for_images(self, asked: MediaOptions) -> MediaOptions:
        """Returns a request's options over the engine's. The model's max_pixels yields to a min_pixels."""
        assert self.vision
        options = asked.over(self.options)
        usual = max(self.vision.max_pixels, options.min_pixels or 0)
        return replace(options, max_pixels=options.max_pixels or usual)

    def for_video(self, asked: MediaOptions, is_file: bool) -> MediaOptions:
        """Returns a request's options over the engine's, for one video.

        The `max_frames` of the result may thin out an `fps`. The engine's does not thin out a
        request's, so it is left out then, and acts as the `frame_limit`.
        """
        defaults = self.options.over(self.file_options) if is_file else self.options
        if asked.fps:
            defaults = replace(defaults, max_frames=None)
        elif defaults.max_frames:
            defaults = replace(defaults, max_frames=self.frame_limit(is_file))
        if asked.fps and is_file:  # for decoded frames it may only say how far apart they are
            defaults = replace(defaults, do_sample_frames=None)
        return asked.over(defaults)

    def frame_limit(self, is_file: bool) -> int:
        """Returns the most frames of a video that a request can ask for."""
        assert self.vision and self.vision.video
        limit = self.vision.video.max_frames
        return min(limit, self.file_options.max_frames or limit) if is_file else limit


def allowed_media(config: EngineConfig, model: ModelConfig) -> AllowedMedia:
    counts, options, placeholders = config.media_counts, config.media_options, {}
    if model.vision:
        placeholders["image"] = model.vision.image_token_id
    if model.vision and model.vision.video:
        placeholders["video"] = model.vision.video.token_id
    if model.audio:
        placeholders["audio"] = model.audio.token_id
    allowed = {kind for kind in placeholders if counts.get(kind) != 0}
    if options.use_audio_in_video and "audio" not in allowed:
        cause = (
            "limit_mm_per_prompt switches audio off"
            if model.audio
            else f"{config.model} takes no audio"
        )
        raise InputError(f"mm_processor_kwargs has use_audio_in_video, but {cause}")
    for_files = config.file_options
    vision = (
        _under(options, for_files, model.vision) if model.vision and allowed - {"audio"} else None
    )
    return AllowedMedia(
        placeholders,
        counts,
        options,
        for_files,
        vision,
        model.audio if "audio" in allowed else None,
    )


def _under(options: MediaOptions, for_files: MediaOptions, vision: VisionConfig) -> VisionConfig:
    def most(usual: int) -> int:
        return options.max_pixels or max(usual, options.min_pixels or 0)

    if video := vision.video:
        frames = options.max_frames or max(video.max_frames, for_files.max_frames or 0)
        video = replace(video, max_pixels=most(video.max_pixels), max_frames=frames)
    least = options.min_pixels or min(vision.min_pixels, most(vision.max_pixels))
    return replace(vision, min_pixels=least, max_pixels=most(vision.max_pixels), video=video)
