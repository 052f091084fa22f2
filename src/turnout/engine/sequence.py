"""The state of one completion."""

import random
from array import array
from dataclasses import dataclass, field
from typing import TypeAlias

from turnout.config.sampling import SamplingParams
from turnout.outputs.events import TokenLogprobs
from turnout.prompts.prompt import Prompt
from turnout.structured_output.masks import TokenMask

BlockTable: TypeAlias = (
    "array[int]"  # of int32: each step copies it, which for a list would go item by item
)


@dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    request_id: str
    index: int
    prompt: Prompt
    params: SamplingParams
    max_length: int  # of prompt and output together
    stop_token_ids: frozenset[int]
    seed: str
    token_mask: TokenMask | None = None
    has_grammar: bool = False  # its masks can take any time, so they are computed on other threads
    mask_debt: float = 0.0  # seconds by which its recent masks exceeded their allowance

    tokens: list[int]  # the prompt, and the output that has reached the host
    length: int  # `tokens`, and the output that is scheduled but has not
    computed: int = (
        0  # tokens whose keys and values are in the cache, or will be before the next step runs
    )
    sampled_row: int = 0  # of its newest token, among those sampled in that step
    all_scheduled: bool = False
    finished: bool = False

    unscored: range = range(
        0
    )  # prompt tokens whose log-probabilities are wanted and not yet scheduled
    prompt_scores: list[TokenLogprobs] = field(default_factory=list)
    cached_tokens: int | None = None  # found in the prefix cache at its first admission
    scheduled_at: float = 0.0  # that admission, by time.monotonic

    seat: int = 0  # its place among the running, and so its row of the penalty counts
    counted: bool = False  # that row holds its tokens
    block_tables: list[BlockTable] = field(default_factory=list)  # for each cache group
    block_hashes: list[bytes] = field(default_factory=list)
    published_blocks: int = 0  # offered to the prefix cache
    needed_blocks: int = 0  # to be admitted, when it was last refused
    needed_since: int = 0  # the pool's count of published blocks then

    paused_seconds: float = 0.0  # that it has spent waiting for masks, up to its last resumption

    random: "random.Random" = field(
        init=False
    )  # its own stream, so that the batch cannot change its draws
    prompt_length: int = field(init=False)
    penalised: bool = field(init=False)

    def __post_init__(self) -> None:
        """These are read at every step."""
        params = self.params
        self.random = random.Random(self.seed)
        self.prompt_length = len(self.prompt.token_ids)
        self.penalised = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )

    def take_back_sample(self) -> None:
        """Undoes the scheduling of its next token, whose step must then run again.

        The tokens before that one must have reached the host.
        """
        self.length -= 1
        self.computed -= 1
        self.all_scheduled = False
        self.counted = False  # the device has counted a token that is to be dropped
        self.random.seed(self.seed)
        for _ in range(self.length - self.prompt_length):  # each token took one draw
            self.random.random()
