"""Combines a grammar, `allowed_token_ids` and a model's banned tokens into one token mask."""

from collections import defaultdict
from functools import cache

import numpy as np

from turnout.config.generation import BannedTokens
from turnout.structured_output import bitmask
from turnout.structured_output.bitmask import Bitmask
from turnout.structured_output.masks import MaskFn


class MaskFnBuilder:
    """Makes the mask functions of one model's sequences."""

    def __init__(self, banned: BannedTokens, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._has_bans = bool(banned)
        self._banned_at_start = [token_id for token_id in banned.at_start if token_id < vocab_size]
        self._never_banned = bitmask.pack(np.ones(vocab_size, np.bool_))
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in banned.words:
            if last >= vocab_size:
                continue
            if prefix:
                self._banned_after[tuple(prefix)].append(last)
            else:
                bitmask.forbid(self._never_banned, [last])
        self._prefix_lengths = {len(prefix) for prefix in self._banned_after}

    def build(
        self,
        prompt_token_ids: list[int],
        allowed_token_ids: list[int] | None,
        grammar_mask_fn: MaskFn | None,
    ) -> MaskFn | None:
        """Returns a sequence's mask function, or None if it may take any token."""
        mask_fn = grammar_mask_fn
        if allowed_token_ids:
            mask_fn = self._only_allowed(mask_fn, allowed_token_ids)
        if self._has_bans:
            mask_fn = self._without_banned(mask_fn, prompt_token_ids)
        return mask_fn

    def _only_allowed(self, inner: MaskFn | None, token_ids: list[int]) -> MaskFn:
        @cache  # made at first use, so that a waiting request holds no mask
        def allowed() -> Bitmask:
            bits = np.zeros(bitmask.num_words(self._vocab_size), np.int32)
            bitmask.allow_array(bits, np.array(token_ids, np.intp))
            return bits

        def mask_fn(output_token_ids: list[int]) -> Bitmask:
            if inner is None:
                return allowed()
            return allowed() & inner(output_token_ids)

        return mask_fn

    def _without_banned(self, inner: MaskFn | None, prompt_token_ids: list[int]) -> MaskFn:
        """Adds the bans to a mask function. They give way where it allows no other token."""

        def mask_fn(output_token_ids: list[int]) -> Bitmask:
            unbanned = self._unbanned(prompt_token_ids, output_token_ids)
            if inner is None:
                return unbanned
            requested = inner(output_token_ids)
            both = requested & unbanned
            return both if both.any() else requested

        return mask_fn

    def _unbanned(self, prompt_token_ids: list[int], output_token_ids: list[int]) -> Bitmask:
        bits = self._never_banned.copy()
        if not output_token_ids:
            bitmask.forbid(bits, self._banned_at_start)
        for length in self._prefix_lengths:
            # A banned word may begin in the prompt.
            recent = prompt_token_ids[-length:] + output_token_ids[-length:]
            bitmask.forbid(bits, self._banned_after.get(tuple(recent[-length:]), []))
        return bits
