"""An image, video or sound that many prompts of one call use is decoded once, and held once."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import PurePath

from turnout.multimodal.segments import Segment


@dataclass
class _Source:
    given: object  # holding it keeps its id from being reused
    lock: threading.Lock = field(default_factory=threading.Lock)
    passages: dict[Hashable, Segment] = field(default_factory=dict)


class MediaCache:
    """It must not outlive the call: a file or a PIL image may have changed by the next one. Threads may share it."""

    def __init__(self) -> None:
        self._sources: dict[object, _Source] = {}

    def once(self, given: object, settings: Hashable, expand: Callable[[], Segment]) -> Segment:
        key = given if isinstance(given, str | bytes | PurePath) else id(given)
        source = self._sources.setdefault(key, _Source(given))
        with source.lock:
            if settings not in source.passages:
                source.passages[settings] = expand()
            return source.passages[settings]
