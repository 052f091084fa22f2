"""From hidden states to tokens and log-probabilities, without waiting for the device."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.dispatch.op import Function
from turnout.engine.sampling_metadata import PER_OUTPUT, SamplingStep
from turnout.layers.builder import Builder
from turnout.ops.sampling.op import SAMPLING, RowSettings, SamplingSpec
from turnout.outputs.events import TokenLogprobs
from turnout.platforms.device import Arrays, Device

Tensors = dict[str, torch.Tensor]


def scored_at_once(seats: int) -> int:
    """Rows of a prompt. All of 8,192 rows over 152,000 tokens would take 5 GB in float32."""
    return min(max(2 * seats, 32), 256)


def sampling_ops(builder: Builder, vocab_size: int) -> dict[torch.dtype, Function]:
    """Logits are sampled as the head made them, or in float32 once penalties, biases or masks have changed them."""
    roles = {torch.float32: "adjusted logits", builder.dtype: "logits"}
    return {
        dtype: builder.op(
            SAMPLING, SamplingSpec(dtype=dtype, vocab_size=vocab_size), role, per_sequence=True
        )
        for dtype, role in roles.items()
    }


class Sampler:
    def __init__(
        self,
        head: Callable[[torch.Tensor], torch.Tensor],
        ops: Mapping[torch.dtype, Function],
        device: Device,
        seats: int,
        vocab_size: int,
    ) -> None:
        self.head, self.ops, self.device = head, ops, device
        self.counts = torch.empty(seats, vocab_size, dtype=torch.int32, device=device.torch)

    def __call__(
        self, hidden: torch.Tensor, step: SamplingStep, masks: Mapping[int, NDArray[np.bool_]]
    ) -> Tensors:
        """`masks` holds the allowed tokens of some rows. The result is read by `read_scores`."""
        arrays = dict(step.arrays)
        if masks:
            rows = sorted(masks)
            arrays |= dict(
                mask_rows=np.array(rows, np.int64),
                mask_allowed=np.stack([masks[row] for row in rows]),
            )
        given = self.device.upload(arrays) if arrays else {}
        results: Tensors = {}
        if "sample_from" in given:
            every_token = len(given["sample_from"]) == len(hidden)
            logits = self.head(
                hidden if every_token else hidden.index_select(0, given["sample_from"])
            )
            adjusted = self._adjust(logits, given)
            tokens = self.ops[adjusted.dtype](
                adjusted, RowSettings(*(given[name] for name in RowSettings._fields))
            )
            results["tokens"] = tokens
            if "penalty_rows" in given:
                self.counts[
                    given["penalty_seats"], tokens[given["penalty_rows"]].clamp_(min=0)
                ] += PER_OUTPUT
            if step.logprobs is not None:
                results |= _score("output", logits, tokens.long().clamp_(min=0), step.logprobs)
        if step.prompt_logprobs is not None:
            at_once = scored_at_once(len(self.counts))
            pieces = zip(
                *(given[name].split(at_once) for name in ("score_from", "score_tokens")),
                strict=True,
            )
            scores = [
                _score("prompt", self.head(hidden[rows]), ids, step.prompt_logprobs)
                for rows, ids in pieces
            ]
            results |= {name: torch.cat([piece[name] for piece in scores]) for name in scores[0]}
        return results

    def head_passes(self, step: SamplingStep) -> list[NDArray[np.int64]]:
        """The rows that a call gives the head, pass by pass. Other ranks must give theirs the same."""
        scored, at_once = (
            step.arrays.get("score_from", np.empty(0, np.int64)),
            scored_at_once(len(self.counts)),
        )
        pieces = [scored[start : start + at_once] for start in range(0, len(scored), at_once)]
        return [step.arrays["sample_from"], *pieces] if "sample_from" in step.arrays else pieces

    def _adjust(self, logits: torch.Tensor, given: Tensors) -> torch.Tensor:
        if given.keys().isdisjoint(("bias_rows", "penalty_rows", "mask_rows")):
            return logits
        logits = logits.to(torch.float32, copy=True)
        if "bias_rows" in given:
            logits[given["bias_rows"], given["bias_tokens"]] += given["bias_values"]
        if "reset_seats" in given:
            self.counts.index_fill_(0, given["reset_seats"], 0)
            self.counts[given["count_seats"], given["count_tokens"]] = given["count_values"]
        if "penalty_rows" in given:
            logits[given["penalty_rows"]] = self._penalise(logits[given["penalty_rows"]], given)
        if "mask_rows" in given:
            rows = given["mask_rows"]
            if len(rows) == len(logits):
                return torch.where(given["mask_allowed"], logits, -torch.inf)
            logits[rows] = logits[rows].masked_fill_(~given["mask_allowed"], -torch.inf)
        return logits

    def _penalise(self, logits: torch.Tensor, given: Tensors) -> torch.Tensor:
        """Repetition counts the prompt and the output; frequency and presence count the output alone."""
        counts = self.counts[given["penalty_seats"]]
        repetition = given["penalty_repetition"][:, None]
        logits *= torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(counts == 0, 1)
        counts //= PER_OUTPUT
        logits -= given["penalty_frequency"][:, None] * counts
        logits -= given["penalty_presence"][:, None] * (counts > 0)
        return logits


def _score(kind: str, logits: torch.Tensor, tokens: torch.Tensor, top: int) -> Tensors:
    """The model's own log-probabilities: before temperature, penalties and filters."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    chosen, best = logprobs.gather(1, tokens[:, None]), logprobs.topk(min(top, logits.shape[1]))
    values = (
        tokens,
        chosen[:, 0],
        (logprobs > chosen).sum(-1, dtype=torch.int32) + 1,
        best.indices,
        best.values,
    )
    return {
        f"{kind}_{name}": value for name, value in zip(TokenLogprobs._fields, values, strict=True)
    }


def read_scores(kind: str, results: Arrays) -> Iterator[TokenLogprobs]:
    """The scores of the "output" or "prompt" tokens in a step's downloaded results, if it has any."""
    if f"{kind}_token_id" in results:
        yield from map(
            TokenLogprobs, *(results[f"{kind}_{name}"].tolist() for name in TokenLogprobs._fields)
        )
