"""What to send: a data set's settings, and the requests that are drawn from it."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image


@dataclass(frozen=True)
class Request:
    prompt: str
    output_len: int
    prompt_len: int | None = None  # of the text alone; None without a tokenizer
    images: tuple[str, ...] = ()  # URLs, which follow the text in the message


@dataclass(frozen=True)
class Workload:
    """The defaults are vLLM's."""

    dataset_name: str = "random"
    dataset_path: str | None = None
    num_prompts: int = 1000  # below 1: every row
    seed: int = 0
    output_len: int | None = None  # None: the data set's own; -1: each row's `output_tokens`
    shuffle: bool = True
    oversample: bool = True
    template_kwargs: Mapping[str, Any] | None = None  # None: the client applies no chat template

    input_len: int = 1024
    prefix_len: int = 0
    range_ratio: tuple[float, float] = (0.0, 0.0)  # of the input and of the output

    images_per_request: int = 1
    images_range_ratio: float = 0.0
    image_limit: int = 255
    # Weights by (height, width).
    image_sizes: Mapping[tuple[int, int], float] = field(
        default_factory=lambda: {(256, 256): 0.5, (720, 1280): 0.5}
    )

    hf_name: str | None = None
    hf_subset: str | None = None
    hf_split: str | None = None
    hf_stream: bool = True


def jpeg_url(image: Image.Image) -> str:
    """At Pillow's default quality, as vLLM's client sends it, so that a server has the same decoding to do."""
    file = io.BytesIO()
    image.save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"
