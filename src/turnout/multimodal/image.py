"""An image as tokens."""

import math

from turnout.config.media import MediaOptions
from turnout.config.vision import VisionConfig
from turnout.multimodal import segments
from turnout.multimodal.image_source import ImageSource
from turnout.multimodal.resize import Resizer, scaled
from turnout.multimodal.segments import Segment


class ImageInput:
    """Planned from the header. Only `expand` decodes."""

    def __init__(
        self, given: object, name: str, vision: VisionConfig, options: MediaOptions
    ) -> None:
        least, most = (
            options.min_pixels or vision.min_pixels,
            options.max_pixels or vision.max_pixels,
        )
        self.given, self.settings = given, Resizer(vision.token_side, least, most)
        self._source, self._vision = ImageSource(given, name), vision
        size = self._source.size()
        self.tokens, self.decoded_pixels = math.prod(self.settings.grid(*size)), math.prod(size)

    def expand(self) -> Segment:
        image = self._source.decode()
        grid = self.settings.grid(*image.size)
        piece = scaled([image], grid, self._vision.token_side, self._vision.resample)
        return segments.pictures([piece], grid, self._vision.image_token_id)
