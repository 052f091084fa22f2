"""The media that an engine takes: what its model can, under the user's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from turnout.config.audio import AudioConfig
from turnout.config.checks import listed
from turnout.config.engine import EngineConfig
from turnout.config.media import MediaOptions
from turnout.config.model import ModelConfig
from turnout.config.vision import VisionConfig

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
        return max(image, self.vision.video.max_pixels if self.vision.video and self.counts.get("video") != 0 else 0)

    def capped(self, pixels: int) -> "AllowedMedia":
        assert self.vision
        video = self.vision.video and replace(self.vision.video, max_pixels=min(self.vision.video.max_pixels, pixels))
        return replace(self, vision=replace(self.vision, max_pixels=min(self.vision.max_pixels, pixels), video=video))

    def check_count(self, kind: str, count: int) -> None:
        if count and kind not in self.placeholders:
            taken = listed(["text", *(SEVERAL[each] for each in self.placeholders)])
            raise ValueError(f"this model takes only {taken}, but the prompt has {ONE[kind]}")
        if count > (most := self.counts.get(kind, count)):
            if not most:
                raise ValueError(f"the prompt has {ONE[kind]}, but limit_mm_per_prompt switches {SEVERAL[kind]} off")
            raise ValueError(f"the prompt has {count} {SEVERAL[kind]}, but limit_mm_per_prompt allows {most}")

    def options_for(self, given: object) -> MediaOptions:
        """A request's `mm_processor_kwargs`, which cannot ask for more than memory was set aside for."""
        asked = MediaOptions.read(given)
        if not self.placeholders and asked != MediaOptions():
            raise ValueError("mm_processor_kwargs is for images, video and audio, and this model takes only text")
        for name, pixels in (("min_pixels", asked.min_pixels), ("max_pixels", asked.max_pixels)):
            if self.vision and (pixels or 0) > self.largest:
                raise ValueError(f"{name} is {pixels}, but the engine was started with a max_pixels of {self.largest}")
        return asked.over(self.options)

    def for_file(self, options: MediaOptions) -> MediaOptions:
        limits = filter(None, (options.max_frames, self.file_options.max_frames))
        return replace(options.over(self.file_options), max_frames=min(limits, default=None))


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
        cause = "limit_mm_per_prompt switches audio off" if model.audio else f"{config.model} takes no audio"
        raise ValueError(f"mm_processor_kwargs has use_audio_in_video, but {cause}")
    for_files = config.file_options
    vision = _under(options, for_files, model.vision) if model.vision and allowed - {"audio"} else None
    return AllowedMedia(placeholders, counts, options, for_files, vision, model.audio if "audio" in allowed else None)


def _under(options: MediaOptions, for_files: MediaOptions, vision: VisionConfig) -> VisionConfig:
    def most(usual: int) -> int:
        return options.max_pixels or max(usual, options.min_pixels or 0)

    if video := vision.video:
        frames = options.max_frames or max(video.max_frames, for_files.max_frames or 0)
        video = replace(video, max_pixels=most(video.max_pixels), max_frames=frames)
    least = options.min_pixels or min(vision.min_pixels, most(vision.max_pixels))
    return replace(vision, min_pixels=least, max_pixels=most(vision.max_pixels), video=video)
