"""The forms in which users give a prompt, with vLLM's names."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """A prompt that is given as text."""

    prompt: str
    # Each of "image", "video" and "audio" has one item or a list.
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]  # such as max_pixels or fps
    cache_salt: NotRequired[str]  # only prompts with the same salt share what is cached


class TokensPrompt(TypedDict):
    """A prompt that is given as token ids."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]
    cache_salt: NotRequired[str]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
