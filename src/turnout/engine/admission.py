"""Turns a request into sequences, or refuses it before it can affect any other."""

import random
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from turnout.config.generation import BannedTokens
from turnout.config.sampling import SamplingParams
from turnout.engine.banned_tokens import BannedTokenMasks
from turnout.engine.sequence import Sequence
from turnout.errors import InputError
from turnout.prompts.prompt import Prompt
from turnout.structured_output.masks import MaskFactory, TokenMask


@dataclass
class Admission:
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_length: int  # the user's or the model's limit
    cache_length: int  # the longest sequence that the KV cache holds, up to max_length
    max_logprobs: int
    seed: int  # of the seeds for requests that bring none
    shrinks: bool = True  # the user did not set max_length, so a reply with no limit may end where the cache does
    banned: BannedTokens = field(default_factory=BannedTokens)

    def __post_init__(self) -> None:
        self._banned_masks = BannedTokenMasks(self.banned, self.vocab_size) if self.banned else None
        self._seeds = random.Random(str(self.seed))

    def check(self, prompt: Prompt, params: SamplingParams) -> None:
        length = len(prompt.token_ids)
        if length + (params.max_tokens != 0) > self.max_length:
            raise InputError(
                f"the prompt has {length} tokens, which leaves no room for a reply: max_model_len is {self.max_length}"
            )
        open_ended = 1 if self.shrinks else self.max_length
        wanted = min(
            length + (open_ended if params.max_tokens is None else params.max_tokens),
            self.max_length,
        )
        if wanted > self.cache_length:
            raise InputError(
                f"the request needs {wanted} tokens ({length} of prompt and {wanted - length} of reply), but the KV "
                f"cache holds {self.cache_length}; shorten it, or raise kv_cache_memory_bytes"
            )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self.max_logprobs:
                raise InputError(
                    f"{name} is {count}, more than the engine's max_logprobs of {self.max_logprobs}"
                )
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            if (token := max(getattr(params, name) or [0])) >= self.vocab_size:
                raise InputError(
                    f"{name} has the token id {token}, outside the vocabulary of {self.vocab_size}"
                )
        allowed = params.allowed_token_ids or range(self.vocab_size)
        if params.min_tokens and all(map(self._stops(params).__contains__, allowed)):
            which = "one of allowed_token_ids" if params.allowed_token_ids else "token"
            raise InputError(f"min_tokens cannot be met: every {which} is a stop token")

    def sequences(
        self, request_id: str, prompt: Prompt, params: SamplingParams, new_mask: MaskFactory | None
    ) -> list[Sequence]:
        self.check(prompt, params)
        length = len(prompt.token_ids)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        reply = self.cache_length if params.max_tokens is None else params.max_tokens
        if params.structured_outputs and not new_mask:
            raise InputError("structured_outputs needs the masks that Grammars.compile makes")
        only = self._only(params.allowed_token_ids) if params.allowed_token_ids else None
        return [
            Sequence(
                request_id=request_id,
                index=index,
                prompt=prompt,
                params=params,
                max_length=min(length + reply, self.cache_length),
                stop_token_ids=self._stops(params),
                seed=f"{seed}/{index}",
                token_mask=self._with_bans(prompt, _both(only, new_mask() if new_mask else None)),
                has_grammar=new_mask is not None,
                tokens=list(prompt.token_ids),
                length=length,
                unscored=range(
                    1, length if params.prompt_logprobs is not None and index == 0 else 1
                ),
            )
            for index in range(params.n)
        ]

    def _with_bans(self, prompt: Prompt, mask: TokenMask | None) -> TokenMask | None:
        return self._banned_masks.mask_for(prompt.token_ids, mask) if self._banned_masks else mask

    def _stops(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else self.eos_token_ids
        )

    def _only(self, token_ids: list[int]) -> TokenMask:
        @cache  # at first use, so that a waiting request holds no array as long as the vocabulary
        def allowed() -> NDArray[np.bool_]:
            mask = np.zeros(self.vocab_size, np.bool_)
            mask[token_ids] = True
            return mask

        return lambda output: allowed()


def _both(first: TokenMask | None, second: TokenMask | None) -> TokenMask | None:
    return (lambda output: first(output) & second(output)) if first and second else first or second
