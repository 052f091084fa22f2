"""Stands in for a model under a grammar: it recites a reply, or walks through the masks at random."""

import numpy as np

from tests.outputs.streams import stream
from turnout import SamplingParams, StructuredOutputsParams
from turnout.outputs.parsers import detect_reply_format
from turnout.structured_output import bitmask
from turnout.structured_output.manager import StructuredOutputManager


class Model:
    def __init__(self, tokenizer, prompt, *ends, padding=5):
        self.tokenizer, self.prompt = tokenizer, prompt
        self.ends = frozenset(map(tokenizer.token_to_id, ends))
        self.size = tokenizer.get_vocab_size() + padding
        self.grammars = StructuredOutputManager(
            detect_reply_format(tokenizer), self.size, self.ends
        )

    def compile(self, reading, structured=None, after="", **params):
        params = SamplingParams(
            structured_outputs=structured and StructuredOutputsParams(**structured), **params
        )
        return self.grammars.compile(
            self.tokenizer.encode(self.prompt + after).ids, params, reading
        )

    def allows(self, reply, *request, **settings):
        mask = self.compile(*request, **settings)()
        tokens = (
            self.tokenizer.encode(reply, add_special_tokens=False).ids
            if isinstance(reply, str)
            else reply
        )
        return all(
            bitmask.is_allowed(mask(tokens[:index]), token) for index, token in enumerate(tokens)
        )

    def walks(self, reading, structured=None, after="", count=12):
        """Added tokens and JSON's closing marks are favoured, so that each part ends soon."""
        new_mask, random = self.compile(reading, structured, after), np.random.default_rng(0)
        weights = np.ones(self.size)
        weights[[*self.tokenizer.get_added_tokens_decoder(), *self.tokenizer.encode('"}]').ids]] = (
            30
        )
        weights[self.tokenizer.encode(" ").ids] = 10  # which begins harmony's recipient
        for _ in range(count):
            mask, tokens = new_mask(), []
            while not tokens or tokens[-1] not in self.ends:
                odds = weights * bitmask.unpack(mask(tokens), self.size)
                tokens.append(int(random.choice(self.size, p=odds / odds.sum())))
                assert tokens[-1] < self.tokenizer.get_vocab_size()
            yield stream(self.tokenizer, self.prompt + after, tokens, reading, self.ends)[0]
