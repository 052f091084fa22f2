"""The state of one completion. A request with `n` completions has `n` sequences."""

import random
from array import array
from dataclasses import dataclass, field
from typing import TypeAlias

from turnout.config.sampling import SamplingParams
from turnout.outputs.events import TokenLogprobs
from turnout.outputs.request_output import RequestStateStats
from turnout.prompts.prompt import Prompt
from turnout.structured_output.masks import MaskFn

BlockTable: TypeAlias = "array[int]"  # of int32 block ids
NULL_REQ_INDEX = 0  # It marks a sequence that is not running, and a graph's padding.
NULL_STATE_SLOT = 0  # It is never allocated, and padding refers to it.


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    """One completion, from its request to its last token.

    With overlap, the scheduler runs one step ahead of the host's knowledge. So the counts here
    include what is scheduled, while `token_ids` holds only what has reached the host.
    """

    request_id: str
    index: int  # Which of the request's completions this is.
    prompt: Prompt
    params: SamplingParams
    max_total_tokens: int  # The limit on the prompt and the output together.
    stop_token_ids: frozenset[int]
    seed: str
    priority: int = 0  # A lower value is more urgent.
    stats: RequestStateStats = field(default_factory=RequestStateStats)  # The whole request's.

    # Progress.
    token_ids: list[int] = field(init=False)  # The prompt, and the output that the host has.
    num_prompt_tokens: int = field(init=False)
    num_tokens: int = field(init=False)  # len(token_ids), plus one if a token is being sampled.
    num_computed_tokens: int = 0  # Tokens in the KV cache, counting those of a step in flight.
    is_fully_scheduled: bool = False  # Its last step has been scheduled.
    is_finished: bool = False

    # What the request's first event reports.
    pending_prompt_logprobs: range = range(0)  # Prompt positions that have yet to be scored.
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    num_cached_tokens: int | None = None  # Prefix-cache hits at its first admission.

    # The KV cache, kept by KVCacheManager.
    block_tables: list[BlockTable] = field(default_factory=list)  # One for each group of layers.
    block_hashes: list[bytes] = field(default_factory=list)
    num_blocks_in_prefix_cache: int = 0  # Its leading blocks that other sequences can find.
    num_needed_at_refusal: int = 0  # The free blocks that it needed when it last did not fit.
    num_cached_at_refusal: int = 0  # BlockPool.num_blocks_ever_cached at that time.

    # Recurrent state, kept by HybridCacheManager.
    state_slot: int = NULL_STATE_SLOT
    snapshot_positions: list[int] = field(default_factory=list)  # Those still ahead, in order.
    last_snapshot_position: int = 0  # Of the one that it started from, or has saved since.
    supersedes_snapshot: bool = False  # That one will be of no use once it has saved its next.

    # Its index in the device's SequenceStates, and what the host has written there. The name is
    # vLLM's, where each completion is a request of its own.
    req_index: int = NULL_REQ_INDEX
    num_blocks_on_device: int = 0
    num_computed_on_device: int | None = None
    has_token_counts_on_device: bool = False

    # Sampling.
    rng: random.Random = field(init=False)  # Its own, so that the batch cannot change its draws.
    has_penalties: bool = field(init=False)
    mask_fn: MaskFn | None = None  # Gives the tokens that may come next.
    mask_input: list[int] = field(default_factory=list)  # The output that `mask_fn` last got.
    has_grammar: bool = False  # Its masks can take any time, so other threads compute them.
    excess_mask_seconds: float = 0.0  # How far its recent masks ran over their time budget.
    paused_seconds: float = 0.0  # The total length of its pauses that have ended.

    def __post_init__(self) -> None:
        params = self.params
        self.token_ids = list(self.prompt.token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.num_tokens = len(self.token_ids)
        if params.prompt_logprobs is not None and self.index == 0:
            self.pending_prompt_logprobs = range(1, self.num_prompt_tokens)
        self.rng = random.Random(self.seed)
        self.has_penalties = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )

    @property
    def output_token_ids(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    @property
    def num_blocks(self) -> int:
        """The length of each of its block tables."""
        return len(self.block_tables[0])

    @property
    def is_resident(self) -> bool:
        """Whether it holds KV-cache blocks and a `req_index`."""
        return self.req_index != NULL_REQ_INDEX

    def assign_req_index(self, req_index: int) -> None:
        """Gives it a `req_index`, at which the device still holds another sequence's state."""
        self.req_index = req_index
        self.num_blocks_on_device = 0
        self.num_computed_on_device = None
        self.has_token_counts_on_device = False

    def discard_sampled_token(self) -> None:
        """Undoes the scheduling of its next token, whose step must then run again.

        The tokens before that one must have reached the host. Recurrent state cannot be rewound, so
        a hybrid model samples again from a hidden state that it has kept (see `RecurrentUpdates`).
        """
        self.num_tokens -= 1
        self.num_computed_tokens -= 1
        self.is_fully_scheduled = False
        self.has_token_counts_on_device = False  # the device has counted the discarded token
        self.rng.seed(self.seed)
        for _ in range(self.num_tokens - self.num_prompt_tokens):  # each token took one draw
            self.rng.random()
