"""Masks the tokens that a model's generation config bans."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from turnout.config.generation import BannedTokens
from turnout.structured_output.masks import TokenMask


class BannedTokenMasks:
    """Makes the masks of one model's completions."""

    def __init__(self, banned: BannedTokens, vocab_size: int) -> None:
        self._at_start = [token for token in banned.at_start if token < vocab_size]
        self._allowed = np.ones(vocab_size, np.bool_)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in banned.words:
            if last >= vocab_size:
                continue
            if prefix:
                self._banned_after[tuple(prefix)].append(last)
            else:
                self._allowed[last] = False
        self._prefix_lengths = {len(prefix) for prefix in self._banned_after}

    def mask_for(self, prompt_token_ids: list[int], own_mask: TokenMask | None) -> TokenMask:
        """Returns a completion's mask, given that of its request. A ban gives way where the request allows no other."""

        def mask(output: list[int]) -> NDArray[np.bool_]:
            unbanned = self._unbanned(prompt_token_ids, output)
            if own_mask is None:
                return unbanned
            wanted = own_mask(output)
            both = wanted & unbanned
            return both if both.any() else wanted

        return mask

    def _unbanned(self, prompt_token_ids: list[int], output: list[int]) -> NDArray[np.bool_]:
        allowed = self._allowed.copy()
        if not output:
            allowed[self._at_start] = False
        for length in self._prefix_lengths:
            recent = prompt_token_ids[-length:] + output[-length:]  # a word may begin in the prompt
            allowed[self._banned_after.get(tuple(recent[-length:]), [])] = False
        return allowed
