"""The forms in which users give a prompt, with vLLM's names."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[dict[str, Any] | None]  # {"image": one image or a list of them}
    mm_processor_kwargs: NotRequired[dict[str, int] | None]  # min_pixels, max_pixels


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, int] | None]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
