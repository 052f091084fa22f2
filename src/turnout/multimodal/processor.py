"""Matches a prompt's media with its placeholder tokens, decodes them, and puts each in its place.

It also has what a call with many prompts needs: a cache of decoded media, and a pool of threads.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from turnout import validation
from turnout.config.allowed_media import AllowedMedia
from turnout.config.media import MEDIA_KINDS, MediaOptions
from turnout.errors import InputError
from turnout.multimodal import segments
from turnout.multimodal.audio import AudioInput
from turnout.multimodal.image import ImageInput
from turnout.multimodal.io import cancel_event, is_file, raise_if_cancelled
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.multimodal.memory import MemoryAccount, MemoryBudget, memory_account, reserve_memory
from turnout.multimodal.segments import Segment
from turnout.multimodal.video import TokenizerLike, VideoInput, VideoSampler, split_token_budget
from turnout.multimodal.video_decode import VideoFile
from turnout.multimodal.video_source import VideoFrames, VideoSource, is_one_video, open_video
from turnout.platforms.host import usable_cores

Media = Mapping[str, list[object]]  # the user's sources by kind, in the prompt's order
MediaInput = ImageInput | VideoInput | AudioInput

# Rotary angles are computed in float32, which holds no larger whole number exactly.
MAX_POSITION = 1 << 24
# Videos shrink to leave this much of the context for the reply, and at least as much for the text.
_SPARE_CONTEXT_FRACTION = 0.1
_MAX_THREADS = 8

logger = logging.getLogger(__name__)


def read_media(multi_modal_data: object) -> Media:
    """Returns `multi_modal_data` with a list for each kind, where users give one item or a list."""
    media = {}
    for kind, value in validation.mapping("multi_modal_data", multi_modal_data).items():
        if value is None:
            continue
        validation.one_of("multi_modal_data of kind", kind, MEDIA_KINDS)
        media[kind] = [value] if _is_one_item(kind, value) else list(value)
    return media


def _is_one_item(kind: str, value: object) -> bool:
    """Returns whether a value is one image, video or audio clip, as opposed to a list of them."""
    if not isinstance(value, list | tuple):
        return True
    if not value or kind == "image":
        return False
    if kind == "video":
        return is_one_video(value)
    # One audio clip ends in a number, whether it is (array, rate) or a list of samples.
    last = value[-1]
    return isinstance(last, int | float) or getattr(last, "ndim", None) == 0


class ExpandedPrompt(NamedTuple):
    """A prompt's tokens, after each placeholder token has been replaced by those of its media."""

    token_ids: list[int]
    placeholders: tuple[Placeholder, ...]
    positions: NDArray[np.int32]  # [3, tokens]
    position_delta: int  # a generated token's position is its index plus this


class _MatchedSource(NamedTuple):
    """One of the user's sources, matched with its placeholder token."""

    token_index: int
    source: object
    name: str  # for messages, such as "image 2"


class MediaPlan:
    """All that the headers of a prompt's media tell.

    With it, a prompt that is past a limit can be refused before anything is decoded.
    """

    def __init__(
        self,
        token_ids: list[int],
        media: Media,
        allowed: AllowedMedia,
        options: MediaOptions,
        tokenizer: TokenizerLike,
        context_length: int,
    ) -> None:
        """Plans media with a request's `options`. Videos shrink to fit in `context_length`."""
        self._token_ids = token_ids
        self._allowed = allowed
        self._options = options
        self._tokenizer = tokenizer
        self._use_audio_in_video = options.with_defaults(allowed.options).use_audio_in_video
        self._warnings: list[str] = []  # for the log, if the prompt is not refused
        # Both are keyed by the index of the placeholder token. A track has that of its video.
        self._inputs: dict[int, MediaInput] = {}
        self._tracks: dict[int, AudioInput] = {}

        matched = self._match_placeholders(media)
        videos = matched.get("video", [])
        for image in matched.get("image", []):
            self._add_image(image)
        video_indices = {video.token_index for video in videos}
        for clip in matched.get("audio", []):
            self._add_audio(clip, is_track=clip.token_index in video_indices)
        if videos:
            self._add_videos(videos, context_length)

    @property
    def media_tokens(self) -> int:
        """The number of tokens that the media take, with the two marks of each track."""
        input_tokens = sum(media_input.num_tokens for media_input in self._inputs.values())
        return input_tokens + sum(track.num_tokens + 2 for track in self._tracks.values())

    @property
    def length(self) -> int:
        """The number of tokens in the expanded prompt."""
        num_replaced = sum(len(self._replaced_tokens(index)) for index in self._inputs)
        return len(self._token_ids) - num_replaced + self.media_tokens

    @property
    def video_frames(self) -> int:
        """The number of frames that are taken from all the videos."""
        inputs = self._inputs.values()
        return sum(video.num_frames for video in inputs if isinstance(video, VideoInput))

    def decoded_pixels(self, kind: type[ImageInput | VideoInput]) -> int:
        """Returns the pixels that will be decoded for all the images, or for all the videos."""
        inputs = self._inputs.values()
        return sum(visual.decoded_pixels for visual in inputs if isinstance(visual, kind))

    def decode(self, cache: "MediaCache") -> ExpandedPrompt:
        """Decodes the media, once the memory for that is free, and returns the whole prompt."""
        # The inputs are decoded one at a time, and every result is kept.
        inputs = [*self._inputs.values(), *self._tracks.values()]
        estimates = [media_input.estimate_memory() for media_input in inputs]
        working_bytes = max(estimate.working for estimate in estimates)
        decoded_bytes = sum(estimate.decoded for estimate in estimates)

        parts = []
        text_start = 0
        with reserve_memory(working_bytes, decoded_bytes):
            for warning in self._warnings:
                logger.warning("%s", warning)
            for token_index in sorted(self._inputs):
                raise_if_cancelled()
                replaced = self._replaced_tokens(token_index)
                parts.append(segments.text(self._token_ids[text_start : replaced.start]))
                parts.append(self._expand_input(token_index, cache))
                text_start = replaced.stop
        parts.append(segments.text(self._token_ids[text_start:]))
        whole = segments.join(parts)

        end = int(whole.positions.max()) + 1
        if end > MAX_POSITION:
            raise InputError(
                f"the prompt's videos reach position {end:,} in time, "
                f"but the most is {MAX_POSITION:,}"
            )
        return ExpandedPrompt(
            token_ids=whole.token_ids,
            placeholders=tuple(whole.placeholders),
            # A track's mark is at -1 where its video opens the prompt with no mark of its own.
            positions=whole.positions.clip(min=0).astype(np.int32),
            position_delta=whole.next_position - len(whole.token_ids),
        )

    def _match_placeholders(self, media: Media) -> dict[str, list[_MatchedSource]]:
        """Pairs the sources of each kind with that kind's placeholder tokens, in order."""
        token_indices = {
            kind: _find_token(self._token_ids, token_id)
            for kind, token_id in self._allowed.placeholders.items()
        }
        # Each video's track may be given as an audio item, which has no placeholder of its own.
        if self._use_audio_in_video and token_indices.get("video"):
            with_tracks = sorted(token_indices.get("audio", []) + token_indices["video"])
            if len(media.get("audio", ())) == len(with_tracks):
                token_indices["audio"] = with_tracks

        matched = {}
        for kind, indices in token_indices.items():
            sources = media.get(kind, [])
            if len(indices) != len(sources):
                token = self._tokenizer.convert_ids_to_tokens(self._allowed.placeholders[kind])
                raise InputError(
                    f"the prompt has {len(sources)} {kind}(s) but {len(indices)} {token} "
                    f"placeholder(s); it needs one for each {kind}"
                )
            matched[kind] = [
                _MatchedSource(index, source, f"{kind} {number}")
                for number, (index, source) in enumerate(zip(indices, sources, strict=True), 1)
            ]
        return matched

    def _add_image(self, image: _MatchedSource) -> None:
        assert self._allowed.vision
        options = self._allowed.for_images(self._options)
        image_input = ImageInput(image.source, image.name, self._allowed.vision, options)
        self._inputs[image.token_index] = image_input
        if image_input.header.has_more_frames:
            self._warnings.append(
                f"{image.name} has several frames or pages, and the model sees the first; "
                "send them as a video or as separate images to show them all"
            )

    def _add_audio(self, clip: _MatchedSource, is_track: bool) -> None:
        assert self._allowed.audio
        audio_input = AudioInput(clip.source, clip.name, self._allowed.audio)
        if is_track:
            self._tracks[clip.token_index] = audio_input
        else:
            self._inputs[clip.token_index] = audio_input

    def _add_videos(self, videos: list[_MatchedSource], context_length: int) -> None:
        """Plans the videos, which share the tokens that the rest of the prompt leaves."""
        vision = self._allowed.vision
        assert vision
        rates = self._options.fps or ()
        if len(rates) not in (0, 1, len(videos)):
            raise InputError(
                f"mm_processor_kwargs has {len(rates)} values of fps, for {len(videos)} video(s)"
            )
        samplers = {}
        for number, video in enumerate(videos):
            options = self._options
            if len(rates) > 1:
                options = replace(options, fps=(rates[number],))
            sampler = self._make_sampler(video, options)
            samplers[video.token_index] = sampler
            self._plan_track(video.token_index, sampler.video, video.name)

        reply_tokens = int(_SPARE_CONTEXT_FRACTION * context_length)
        text_tokens = max(len(self._token_ids), reply_tokens)
        total_budget = context_length - reply_tokens - text_tokens - self.media_tokens
        budget = split_token_budget(list(samplers.values()), total_budget)
        for token_index, sampler in samplers.items():
            self._inputs[token_index] = VideoInput(sampler, budget, vision, self._tokenizer)

    def _make_sampler(self, video: _MatchedSource, request_options: MediaOptions) -> VideoSampler:
        vision = self._allowed.vision
        assert vision and vision.video
        options = self._allowed.for_video(request_options, is_file(video.source))
        default_fps = options.fps[0] if options.fps else vision.video.fps
        reader = open_video(video.source, video.name, default_fps)
        frame_limit = self._allowed.frame_limit(is_file(video.source))
        return VideoSampler(reader, vision, options, frame_limit, self._tokenizer)

    def _plan_track(self, token_index: int, video: VideoSource, name: str) -> None:
        """Adds a video's audio track if it is asked for, or warns that it is left out."""
        audio = self._allowed.audio
        has_audio = isinstance(video, VideoFile) and video.has_audio
        if self._use_audio_in_video is None and audio and has_audio:
            self._warnings.append(
                f"{name} has sound, which the model hears only with use_audio_in_video"
            )
        if not self._use_audio_in_video or token_index in self._tracks:
            return
        if audio and isinstance(video, VideoFrames):
            raise InputError(
                f"with use_audio_in_video, {name} needs its sound as an audio item, "
                "since it is no file"
            )
        if audio and not has_audio:
            return
        num_clips = sum(isinstance(clip, AudioInput) for clip in self._inputs.values())
        try:
            # This also refuses a model that takes no audio.
            self._allowed.check_count("audio", num_clips + len(self._tracks) + 1)
        except InputError as error:
            raise InputError(f"with use_audio_in_video, {error}") from error
        assert audio
        track = AudioInput(video.source, f"the sound of {name}", audio, is_track=True)
        self._tracks[token_index] = track

    def _replaced_tokens(self, token_index: int) -> range:
        """Returns the indices of the prompt's tokens that an input's own tokens replace.

        A video with timestamps has marks around each step, in place of those around the whole.
        """
        media_input = self._inputs[token_index]
        if isinstance(media_input, VideoInput) and media_input.has_timestamps:
            assert self._allowed.vision
            before = self._token_ids[token_index - 1 : token_index]
            after = self._token_ids[token_index + 1 : token_index + 2]
            if (*before, *after) == self._allowed.vision.marks:
                return range(token_index - 1, token_index + 2)
        return range(token_index, token_index + 1)

    def _expand_input(self, token_index: int, cache: "MediaCache") -> Segment:
        """Returns the tokens of one input, interleaved with those of its track if it has one."""
        segment = cache.expand(self._inputs[token_index])
        track = self._tracks.get(token_index)
        if track is None:
            return segment
        vision = self._allowed.vision
        audio = self._allowed.audio
        assert vision and vision.video and audio
        chunk_size = int(audio.chunk_seconds * vision.video.positions_per_second)
        return segments.interleave(segment, cache.expand(track), chunk_size, audio.marks)


def _find_token(token_ids: list[int], wanted_id: int) -> list[int]:
    """Returns every index at which a token occurs."""
    if wanted_id not in token_ids:  # the usual case, which needs no loop in Python
        return []
    return [index for index, token_id in enumerate(token_ids) if token_id == wanted_id]


@dataclass
class _CachedSource:
    source: object  # holding it keeps its id from being reused
    lock: threading.Lock = field(default_factory=threading.Lock)
    segments: dict[Hashable, Segment] = field(default_factory=dict)  # by the input's cache key


class MediaCache:
    """Decodes and holds an input only once, however many prompts of one call use it.

    Threads may share the cache. It must not outlive the call, since a file or a PIL image may have
    changed by the next one.
    """

    def __init__(self) -> None:
        self._sources: dict[object, _CachedSource] = {}

    def expand(self, media_input: MediaInput) -> Segment:
        """Returns `media_input.expand()`, or the result for the same source and settings."""
        source = media_input.source
        key = source if isinstance(source, str | bytes | PurePath) else id(source)
        cached = self._sources.setdefault(key, _CachedSource(source))
        with cached.lock:
            if media_input.cache_key not in cached.segments:
                cached.segments[media_input.cache_key] = media_input.expand()
            return cached.segments[media_input.cache_key]


class _HasPlaceholders(Protocol):
    @property
    def placeholders(self) -> Sequence[Placeholder]: ...


PromptT = TypeVar("PromptT", bound=_HasPlaceholders)


@contextmanager
def built_on_threads(
    build: Callable[[Any], PromptT], inputs: Sequence[Any], free_bytes: int
) -> Iterator[Iterator[PromptT]]:
    """Builds a call's prompts on a pool of threads, and gives an iterator over them in order.

    Threads help because decoding, resizing and hashing release the GIL. Decoding may take half of
    the host's `free_bytes` at a time, and its results the other half.
    """
    limit = free_bytes // 2
    budget = MemoryBudget(limit, f"{limit >> 20:,} MiB, half of the free memory")
    cancelled = threading.Event()
    built_media = _DecodedMediaCounter(budget)

    def init_thread() -> None:
        cancel_event.set(cancelled)
        memory_account.set(MemoryAccount(budget))

    def build_one(prompt_input: Any) -> PromptT:
        # The threads may be far ahead of the caller, which waits for a slow prompt.
        built_media.check()
        prompt = build(prompt_input)
        built_media.add(prompt)
        return prompt

    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS), initializer=init_thread)
    # The threads change the warning filters, and cannot be trusted to restore them.
    with warnings.catch_warnings():
        try:
            yield _limit_decoded_media(pool.map(build_one, inputs), budget)
        finally:
            cancelled.set()  # after an error or Ctrl-C, long videos are not waited for
            pool.shutdown(cancel_futures=True)


def _limit_decoded_media(prompts: Iterator[PromptT], budget: MemoryBudget) -> Iterator[PromptT]:
    """Yields the prompts, and raises at the first one that takes their media past the limit."""
    counter = _DecodedMediaCounter(budget)
    for prompt in prompts:
        counter.add(prompt)
        counter.check()
        yield prompt


class _DecodedMediaCounter:
    """Counts the bytes of prompts' media, which are all held before any prompt runs."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._items: set[MediaItem] = set()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def add(self, prompt: _HasPlaceholders) -> None:
        with self._lock:
            new_items = {placeholder.item for placeholder in prompt.placeholders} - self._items
            self._items |= new_items
            self._num_bytes += sum(item.data.nbytes for item in new_items)

    def check(self) -> None:
        if self._num_bytes > self._budget.limit:
            raise InputError(
                f"the call's decoded media take over {self._budget.description}; "
                "send fewer prompts in a call"
            )
