"""Matches a prompt's media with its placeholders, and puts each in its place."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from turnout import validation
from turnout.config.allowed_media import AllowedMedia
from turnout.config.media import KINDS, MediaOptions
from turnout.errors import InputError
from turnout.multimodal import segments
from turnout.multimodal.audio import AudioInput
from turnout.multimodal.cache import MediaCache
from turnout.multimodal.cancellation import stop_if_abandoned
from turnout.multimodal.container import is_file
from turnout.multimodal.decoding_memory import MemoryUse, audio_memory, image_memory
from turnout.multimodal.image import ImageInput
from turnout.multimodal.image_source import ImageHeader, ImageSource
from turnout.multimodal.memory_budget import reserve_memory
from turnout.multimodal.segments import Segment
from turnout.multimodal.video import VideoInput
from turnout.multimodal.video_decode import VideoFile
from turnout.multimodal.video_sampling import VideoSampler, share_room
from turnout.multimodal.video_source import VideoFrames, is_one_video, open_video
from turnout.prompts.prompt import Prompt
from turnout.prompts.tokenizer import Tokenizer

Media = Mapping[str, list[object]]  # by kind, in the prompt's order
MAX_POSITION = (
    1 << 24
)  # rotary angles are computed in float32, which holds no larger whole number exactly
_SPARE = 0.1  # of the context. Videos shrink to leave this much for the reply, and at least as much for the text.
logger = logging.getLogger(__name__)


def read_media(data: object) -> Media:
    """`multi_modal_data`, in which each kind has one item or a list."""
    media = {}
    for kind, value in validation.mapping("multi_modal_data", data).items():
        if value is not None:
            validation.one_of("multi_modal_data of kind", kind, KINDS)
            several = isinstance(value, list | tuple) and not (value and _IS_ONE[kind](value))
            media[kind] = list(value) if several else [value]
    return media


def _is_one_sound(given: list[object] | tuple[object, ...]) -> bool:
    """An array and its rate, or a list of samples."""
    last = given[-1]
    return isinstance(last, int | float) or getattr(last, "ndim", None) == 0


_IS_ONE: dict[str, Callable[..., bool]] = {
    "image": lambda _: False,
    "video": is_one_video,
    "audio": _is_one_sound,
}


class MediaPlan:
    """All that the headers tell. A prompt that is past a limit can so be refused before anything is decoded."""

    def __init__(
        self,
        ids: list[int],
        media: Media,
        allowed: AllowedMedia,
        options: MediaOptions,
        tokenizer: Tokenizer,
        context: int,
    ) -> None:
        """`options` are the request's own."""
        self._ids, self._allowed, self._options = ids, allowed, options
        self._use_audio_in_video = options.over(allowed.options).use_audio_in_video
        self._image_headers: dict[int, ImageHeader] = {}  # by the index of its placeholder
        self._warnings: list[str] = []  # for the log, if the prompt is not refused
        self._items: dict[
            int, ImageInput | VideoInput | AudioInput
        ] = {}  # by the index of its placeholder
        self._tracks: dict[int, AudioInput] = {}
        places = {kind: _indices(ids, token_id) for kind, token_id in allowed.placeholders.items()}
        videos, sounds = places.get("video", []), places.get("audio", [])
        heard = bool(self._use_audio_in_video and videos)
        if heard and len(media.get("audio", ())) == len(sounds) + len(
            videos
        ):  # each video's sound is given apart
            places["audio"] = sorted(sounds + videos)
        for kind, found in places.items():
            if len(found) != (count := len(media.get(kind, ()))):
                name = tokenizer.convert_ids_to_tokens(allowed.placeholders[kind])
                raise InputError(
                    f"the prompt has {count} {kind}(s) but {len(found)} {name} placeholder(s); "
                    f"it needs one for each {kind}"
                )

        def given(kind: str) -> Iterator[tuple[int, object, str]]:
            for number, (place, item) in enumerate(
                zip(places.get(kind, ()), media.get(kind, ()), strict=True), 1
            ):
                yield place, item, f"{kind} {number}"

        for place, item, name in given("image"):
            self._add_image(place, item, name)
        if audio := allowed.audio:
            for place, item, name in given("audio"):
                (self._tracks if place in videos else self._items)[place] = AudioInput(
                    item, name, audio
                )
        if videos:
            self._add_videos(list(given("video")), heard, tokenizer, context)

    @property
    def media_tokens(self) -> int:
        tracks = sum(track.tokens + 2 for track in self._tracks.values())  # with their marks
        return sum(item.tokens for item in self._items.values()) + tracks

    @property
    def length(self) -> int:
        return (
            len(self._ids)
            - sum(len(self._replaced(place)) for place in self._items)
            + self.media_tokens
        )

    @property
    def video_frames(self) -> int:
        return sum(item.num_frames for item in self._items.values() if isinstance(item, VideoInput))

    def decoded_pixels(self, kind: type[ImageInput | VideoInput]) -> int:
        return sum(item.decoded_pixels for item in self._items.values() if isinstance(item, kind))

    def expand(self, text: str | None, shared: MediaCache) -> Prompt:
        """Decodes the media, once the memory for that is free, and returns the whole prompt."""
        memory = self._memory()
        parts, done = [], 0
        with reserve_memory(memory.working, memory.decoded):
            for warning in self._warnings:
                logger.warning("%s", warning)
            for place in sorted(self._items):
                stop_if_abandoned()
                replaced = self._replaced(place)
                parts += [
                    segments.text(self._ids[done : replaced.start]),
                    self._passage(place, shared),
                ]
                done = replaced.stop
        whole = segments.join([*parts, segments.text(self._ids[done:])])
        if (end := int(whole.positions.max()) + 1) > MAX_POSITION:
            raise InputError(
                f"the prompt's videos reach position {end:,} in time, but the most is {MAX_POSITION:,}"
            )
        # A sound track's mark is at -1 where its video opens the prompt with no mark of its own.
        positions = whole.positions.clip(min=0).astype(np.int32)
        return Prompt(
            whole.token_ids, text, tuple(whole.spans), positions, whole.next - len(whole.token_ids)
        )

    def _memory(self) -> MemoryUse:
        """Returns what `expand` takes. It decodes one item at a time, and keeps every result."""
        uses = []
        for place, item in [*self._items.items(), *self._tracks.items()]:
            if isinstance(item, ImageInput):
                uses.append(image_memory(self._image_headers[place], item.settings))
            elif isinstance(item, VideoInput):
                uses.append(item.memory())
            else:
                assert self._allowed.audio
                uses.append(audio_memory(item.tokens, self._allowed.audio))
        return MemoryUse(max(use.working for use in uses), sum(use.decoded for use in uses))

    def _add_image(self, place: int, item: object, name: str) -> None:
        assert self._allowed.vision
        options = self._allowed.for_images(self._options)
        self._items[place] = ImageInput(item, name, self._allowed.vision, options)
        self._image_headers[place] = ImageSource(item, name).header()
        if self._image_headers[place].has_more_frames:
            self._warnings.append(
                f"{name} has several frames or pages, and the model sees the first; "
                "send them as a video or as separate images to show them all"
            )

    def _add_videos(
        self, videos: list[tuple[int, object, str]], heard: bool, tokenizer: Tokenizer, context: int
    ) -> None:
        """Plans the videos, which share the room that the rest of the prompt leaves."""
        allowed = self._allowed
        vision = allowed.vision
        assert vision and vision.video
        rates = self._options.fps or ()
        if len(rates) not in (0, 1, len(videos)):
            raise InputError(
                f"mm_processor_kwargs has {len(rates)} values of fps, for {len(videos)} video(s)"
            )
        samplers: dict[int, VideoSampler] = {}
        for index, (place, item, name) in enumerate(videos):
            asked = (
                replace(self._options, fps=(rates[index % len(rates)],)) if rates else self._options
            )
            options = allowed.for_video(asked, is_file(item))
            source = open_video(item, name, (options.fps or [vision.video.fps])[0])
            samplers[place] = VideoSampler(
                source, vision, options, allowed.frame_limit(is_file(item)), tokenizer
            )
            if heard and place not in self._tracks:
                self._add_track(place, source, name)
            has_sound = isinstance(source, VideoFile) and source.has_sound
            if has_sound and allowed.audio and self._use_audio_in_video is None:
                self._warnings.append(
                    f"{name} has sound, which the model hears only with use_audio_in_video"
                )
        spare = int(_SPARE * context)
        room = context - spare - max(len(self._ids), spare) - self.media_tokens
        share = share_room(list(samplers.values()), room)
        for place, sampler in samplers.items():
            self._items[place] = VideoInput(sampler, share, vision, tokenizer)

    def _add_track(self, place: int, video: VideoFile | VideoFrames, name: str) -> None:
        audio, count = (
            self._allowed.audio,
            sum(isinstance(item, AudioInput) for item in self._items.values()),
        )
        if audio and isinstance(video, VideoFrames):
            raise InputError(
                f"with use_audio_in_video, {name} needs its sound as an audio item, since it is no file"
            )
        if audio and isinstance(video, VideoFile) and not video.has_sound:
            return
        try:
            self._allowed.check_count("audio", count + len(self._tracks) + 1)
        except InputError as error:
            raise InputError(f"with use_audio_in_video, {error}") from error
        assert audio
        self._tracks[place] = AudioInput(video.given, f"the sound of {name}", audio, track=True)

    def _replaced(self, place: int) -> range:
        """A video with timestamps has marks around each step, in place of those around the whole."""
        item, around = (
            self._items[place],
            (*self._ids[place - 1 : place], *self._ids[place + 1 : place + 2]),
        )
        marks = int(isinstance(item, VideoInput) and around == item.own_marks)
        return range(place - marks, place + 1 + marks)

    def _passage(self, place: int, shared: MediaCache) -> Segment:
        item = self._items[place]
        alone = shared.once(item.given, item.settings, item.expand)
        if (track := self._tracks.get(place)) is None:
            return alone
        vision, audio = self._allowed.vision, self._allowed.audio
        assert vision and vision.video and audio
        turn = int(audio.chunk_seconds * vision.video.positions_per_second)
        return segments.interleave(
            alone, shared.once(track.given, track.settings, track.expand), turn, audio.marks
        )


def _indices(ids: list[int], token_id: int) -> list[int]:
    return [index for index, each in enumerate(ids) if each == token_id] if token_id in ids else []
