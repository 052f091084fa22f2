"""An image that many prompts of one call use is decoded once, and held once."""

import os
from dataclasses import replace

from turnout.prompts.image_source import ImageSource
from turnout.prompts.prompt import ImageSpan
from turnout.prompts.resize import Resizer


class SharedImages:
    """It must not outlive the call: a file or a PIL image may have changed by the next one."""

    def __init__(self) -> None:
        self._spans: dict[object, tuple[object, ImageSpan]] = {}  # holding the source keeps its id from being reused

    def span(self, source: ImageSource, resizer: Resizer, start: int) -> ImageSpan:
        given = source.given
        key = (given if isinstance(given, str | bytes | os.PathLike) else id(given), resizer)
        if key not in self._spans:
            self._spans[key] = given, resizer.span(source.decode(), start)
        return replace(self._spans[key][1], start=start)
