"""The rules that keep a prompt and its reply within the context length.

1. A prompt may have at most `max_model_len` tokens, those of its media included.
2. A `max_tokens` that does not fit after the prompt is clamped offline and refused by the server,
   as in vLLM.
3. No request may need more tokens than the KV cache holds for one sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from turnout.config.allowed_media import PLURAL
from turnout.config.sampling import SamplingParams
from turnout.errors import InputError
from turnout.prompts.errors import PromptTooLongError, ReplyTooLongError

OnOverflow = Literal["clamp", "refuse"]

_MEDIA_HINTS = {
    "image": "; a lower max_pixels in mm_processor_kwargs makes images smaller",
    "video": (
        "; num_frames or a lower fps in mm_processor_kwargs takes fewer than these {frames} frames"
    ),
}


class MediaTokens(NamedTuple):
    """The part of a prompt that its media take, for the message that refuses the prompt."""

    num_tokens: int
    kinds: Sequence[str]
    num_video_frames: int


def check_prompt_length(
    prompt_len: int, max_model_len: int, media: MediaTokens | None = None
) -> None:
    """Raises PromptTooLongError if the prompt alone is longer than `max_model_len`."""
    if prompt_len <= max_model_len:
        return
    breakdown = ""
    hints = ""
    if media:
        kinds = " and ".join(PLURAL[kind] for kind in media.kinds)
        breakdown = f", {media.num_tokens} of them for {kinds}"
        for kind in media.kinds:
            hints += _MEDIA_HINTS.get(kind, "").format(frames=media.num_video_frames)
    raise PromptTooLongError(
        f"the prompt has {prompt_len} tokens{breakdown}, "
        f"but max_model_len is {max_model_len}{hints}",
        prompt_len,
    )


def min_reply_tokens(params: SamplingParams) -> int:
    """Returns the tokens that must stay free after the prompt if the reply is not to be clamped."""
    if params.max_tokens is None:
        return max(params.min_tokens, 1)
    return params.max_tokens


@dataclass(frozen=True, kw_only=True)
class ContextLength:
    """An engine's limits on the tokens of a prompt and its reply together."""

    max_model_len: int  # the user's or the model's limit
    cache_length: int  # the longest sequence that the KV cache holds, up to max_model_len
    # The user did not set max_model_len, so a reply with no limit may end where the cache does.
    shrinks_to_cache: bool = True

    def check_reply(self, prompt_len: int, params: SamplingParams, on_overflow: OnOverflow) -> None:
        """Raises InputError if the reply does not fit after the prompt."""
        if on_overflow == "refuse":
            self._check_whole_reply(prompt_len, min_reply_tokens(params))
        else:
            self._check_clamped_reply(prompt_len, params.max_tokens)

    def max_prompt_length(self, params: SamplingParams, on_overflow: OnOverflow) -> int:
        """Returns the length of the longest prompt that a reply can follow."""
        reply_len = min_reply_tokens(params)
        if on_overflow == "clamp" and self.cache_length == self.max_model_len:
            reply_len = min(reply_len, max(params.min_tokens, 1))
        return self.cache_length - reply_len

    def max_sequence_length(self, prompt_len: int, max_tokens: int | None) -> int:
        """Returns the length at which a sequence ends. This is what clamps `max_tokens`."""
        if max_tokens is None:
            return self.cache_length
        return min(prompt_len + max_tokens, self.cache_length)

    def default_max_tokens(self, prompt_len: int, preferred: int | None, min_tokens: int) -> int:
        """Returns `max_tokens` for a request that sets none: `preferred`, or else all that fits."""
        fitting = self.max_sequence_length(prompt_len, preferred) - prompt_len
        return max(fitting, min_tokens, 1)

    def _check_whole_reply(self, prompt_len: int, reply_len: int) -> None:
        needed = prompt_len + reply_len
        if needed <= self.cache_length:
            return
        message = (
            f"this model's maximum context length is {self.cache_length} tokens, but the request "
            f"needs {needed}: {prompt_len} of prompt and {reply_len} of reply"
        )
        if prompt_len < self.cache_length:
            raise ReplyTooLongError(message)
        raise PromptTooLongError(message, prompt_len)

    def _check_clamped_reply(self, prompt_len: int, max_tokens: int | None) -> None:
        shortest_reply = 0 if max_tokens == 0 else 1
        if prompt_len + shortest_reply > self.max_model_len:
            raise InputError(
                f"the prompt has {prompt_len} tokens, which leaves no room for a reply: "
                f"max_model_len is {self.max_model_len}"
            )
        if max_tokens is None:
            max_tokens = 1 if self.shrinks_to_cache else self.max_model_len
        needed = min(prompt_len + max_tokens, self.max_model_len)
        if needed > self.cache_length:
            raise InputError(
                f"the request needs {needed} tokens ({prompt_len} of prompt and "
                f"{needed - prompt_len} of reply), but the KV cache holds {self.cache_length}; "
                "shorten it, or raise kv_cache_memory_bytes"
            )
