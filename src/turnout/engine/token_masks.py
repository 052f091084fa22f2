"""Combines a grammar, `allowed_token_ids`, banned words and forced tokens into one token mask."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache

import numpy as np

from turnout.config.generation import BannedTokens
from turnout.config.sampling import SamplingParams
from turnout.structured_output import bitmask
from turnout.structured_output.bitmask import Bitmask, TokenIds
from turnout.structured_output.masks import MaskFn, MaskFnFactory

# Takes a completion's tokens so far, and returns those of which one must come next, if any must.
ForcedFn = Callable[[list[int]], Collection[int]]
ForcedFnFactory = Callable[[], ForcedFn]  # each completion needs its own


class BannedWords:
    """Runs of tokens that are never completed: the last token of each is banned after the rest."""

    def __init__(self, words: Iterable[tuple[int, ...]], vocab_size: int) -> None:
        self._never_banned = bitmask.pack(np.ones(vocab_size, np.bool_))
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in words:
            if last >= vocab_size:
                continue
            if prefix:
                self._banned_after[tuple(prefix)].append(last)
            else:
                bitmask.forbid(self._never_banned, [last])
        self._prefix_lengths = sorted({len(prefix) for prefix in self._banned_after}, reverse=True)
        self.max_prefix_length = max(self._prefix_lengths, default=0)
        self._all_banned_after: dict[tuple[int, ...], TokenIds] = {}  # filled as prefixes are met

    def mask_after(self, token_ids: list[int]) -> Bitmask:
        """Returns a new mask of the tokens that complete no word after these."""
        bits = self._never_banned.copy()
        for length in self._prefix_lengths:
            prefix = tuple(token_ids[-length:])
            if prefix in self._banned_after:
                bitmask.forbid_array(bits, self._find_all_banned_after(prefix))
                break
        return bits

    def _find_all_banned_after(self, prefix: tuple[int, ...]) -> TokenIds:
        """Returns the tokens that are banned after a prefix, or after a shorter one at its end."""
        if prefix not in self._all_banned_after:
            token_ids: list[int] = []
            for start in range(len(prefix)):
                token_ids += self._banned_after.get(prefix[start:], ())
            self._all_banned_after[prefix] = np.array(token_ids, np.intp)
        return self._all_banned_after[prefix]


class MaskFnBuilder:
    """Makes the mask functions of one model's sequences.

    Forced tokens wait until a grammar and `min_tokens` allow them. The model's own bans give way
    where the request allows no other token. If the request itself allows none, the mask is empty.
    """

    def __init__(self, banned: BannedTokens, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._has_bans = bool(banned)
        self._banned_at_start = [token_id for token_id in banned.at_start if token_id < vocab_size]
        self._banned_words = BannedWords(banned.words, vocab_size)
        # A mask function that restricts nothing returns this very array, which a step skips.
        self.all_tokens = bitmask.pack(np.ones(vocab_size, np.bool_))

    def build(
        self,
        prompt_token_ids: list[int],
        params: SamplingParams,
        stop_token_ids: Collection[int],
        make_grammar_fn: MaskFnFactory | None,
        bad_words: Collection[tuple[int, ...]],
        make_forced_fn: ForcedFnFactory | None,
    ) -> list[MaskFn | None]:
        """Returns a mask function for each completion, or None where it may take any token."""
        allowed_token_ids = params.allowed_token_ids
        if not (
            make_grammar_fn or allowed_token_ids or self._has_bans or bad_words or make_forced_fn
        ):
            return [None] * params.n

        # These are made at first use, so that a waiting request holds no mask.
        allowed = cache(lambda: self._mask_of(allowed_token_ids or ()))
        without_stops = cache(lambda: ~self._mask_of(stop_token_ids))
        banned_words = cache(lambda: BannedWords(bad_words, self._vocab_size))

        def make_mask_fn() -> MaskFn:
            grammar_fn = make_grammar_fn() if make_grammar_fn else None
            forced_fn = make_forced_fn() if make_forced_fn else None

            def mask_fn(output_token_ids: list[int]) -> Bitmask:
                mask = grammar_fn(output_token_ids) if grammar_fn else self.all_tokens
                if len(output_token_ids) < params.min_tokens:
                    mask = mask & without_stops()
                forced_token_ids = forced_fn(output_token_ids) if forced_fn else ()
                if forced_token_ids:
                    forced = mask & self._mask_of(forced_token_ids)
                    if forced.any():
                        return forced
                if allowed_token_ids:
                    mask = mask & allowed()
                if bad_words:
                    mask = mask & banned_words().mask_after(output_token_ids)
                if self._has_bans:
                    mask = _narrow(mask, self._unbanned(prompt_token_ids, output_token_ids))
                return mask

            return mask_fn

        return [make_mask_fn() for _ in range(params.n)]

    def _mask_of(self, token_ids: Iterable[int]) -> Bitmask:
        bits = np.zeros(bitmask.num_words(self._vocab_size), np.int32)
        bitmask.allow_array(bits, np.fromiter(token_ids, np.intp))
        return bits

    def _unbanned(self, prompt_token_ids: list[int], output_token_ids: list[int]) -> Bitmask:
        """Returns the tokens that the model's own bans leave. Its words may begin in the prompt."""
        length = self._banned_words.max_prefix_length
        recent = prompt_token_ids[-length:] + output_token_ids[-length:] if length else []
        bits = self._banned_words.mask_after(recent)
        if not output_token_ids:
            bitmask.forbid(bits, self._banned_at_start)
        return bits


def _narrow(mask: Bitmask, unbanned: Bitmask) -> Bitmask:
    """Returns a mask without its banned tokens, unless it allows no others."""
    both = mask & unbanned
    return both if both.any() else mask
