"""Stands in for a model under a grammar: it checks a reply against the masks, or samples one."""

import numpy as np

from tests.outputs.streams import stream
from turnout import SamplingParams, StructuredOutputsParams
from turnout.outputs.parsers import detect_reply_format
from turnout.structured_output import bitmask
from turnout.structured_output.manager import StructuredOutputManager


class MaskedModel:
    """A tokenizer and a prompt. As in a real model, `padding` logits have no token."""

    def __init__(self, tokenizer, prompt, *eos_tokens, padding=5, chat_template=None):
        self.chat_template = chat_template
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.eos_token_ids = frozenset(map(tokenizer.token_to_id, eos_tokens))
        self.vocab_size = tokenizer.get_vocab_size() + padding
        reply_format = detect_reply_format(tokenizer, chat_template)
        self.manager = StructuredOutputManager(reply_format, self.vocab_size, self.eos_token_ids)

    def compile(self, options, structured=None, after="", **params):
        """Returns the maker of masks for a request whose prompt goes on with `after`."""
        structured_outputs = structured and StructuredOutputsParams(**structured)
        params = SamplingParams(structured_outputs=structured_outputs, **params)
        return self.manager.compile(self.tokenizer.encode(self.prompt + after).ids, params, options)

    def allows(self, reply, *request, **settings):
        """Returns whether the masks allow every token of a reply, which is text or token ids."""
        mask = self.compile(*request, **settings)()
        if isinstance(reply, str):
            reply = self.tokenizer.encode(reply, add_special_tokens=False).ids
        return all(bitmask.is_allowed(mask(reply[:i]), token) for i, token in enumerate(reply))

    def walks(self, options, structured=None, after="", count=12):
        """Yields completions that are sampled at random from what the masks allow.

        Added tokens and JSON's closing marks are favoured, so that each part ends soon.
        """
        make_mask = self.compile(options, structured, after)
        rng = np.random.default_rng(0)
        weights = np.ones(self.vocab_size)
        weights[list(self.tokenizer.get_added_tokens_decoder())] = 30
        weights[self.tokenizer.encode('"}]').ids] = 30
        weights[self.tokenizer.encode(" ").ids] = 10  # which begins harmony's recipient
        for _ in range(count):
            tokens = self.sample(make_mask(), weights, rng)
            yield self.parse(tokens, options, after)

    def parse(self, tokens, options, after="", **params):
        """Returns the completion that a reply's tokens make."""
        prompt = self.prompt + after
        ends = self.eos_token_ids
        completion, _ = stream(
            self.tokenizer, prompt, tokens, options, ends, self.chat_template, **params
        )
        return completion

    def sample(self, mask, weights, rng):
        """Returns the tokens of one reply, drawn with these weights. It must meet no dead end."""
        tokens = []
        num_tokens = self.tokenizer.get_vocab_size()
        while not tokens or tokens[-1] not in self.eos_token_ids:
            odds = np.cumsum(weights * bitmask.unpack(mask(tokens), self.vocab_size))
            assert odds[-1], self.tokenizer.decode(tokens)
            tokens.append(int(np.searchsorted(odds, rng.random() * odds[-1], side="right")))
            assert tokens[-1] < num_tokens
        return tokens
