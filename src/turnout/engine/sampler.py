"""Turns hidden states into tokens and log-probabilities, without waiting for the device."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.dispatch.op import Function
from turnout.engine.sampling_metadata import (
    OUTPUT_COUNT_UNIT,
    LogitBiases,
    Penalties,
    PromptTargets,
    RequestedTokens,
    SamplingMetadata,
    TokenCounts,
    TokenMasks,
)
from turnout.engine.sequence_states import SequenceStates
from turnout.engine.transfer import upload_together
from turnout.layers.builder import Builder
from turnout.ops.sampling.op import SAMPLING, RowSettings, SamplingSpec
from turnout.outputs.events import TokenLogprobs
from turnout.platforms.device import Arrays, Device

_LOGPROBS_TENSORS = ("token_id", "logprob", "rank", "top_token_ids", "top_logprobs")


class SamplerOutput(NamedTuple):
    """A step's results on the host, in the order of its chunks."""

    token_ids: list[int]  # one for each row; NO_TOKEN where none could be chosen
    logprobs: list[TokenLogprobs]  # one for each row, or none if no row asked
    prompt_logprobs: list[TokenLogprobs]  # one for each prompt target

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "SamplerOutput":
        """Reads the downloaded tensors that `Sampler` returned."""
        token_ids = arrays["token_ids"].tolist() if "token_ids" in arrays else []
        logprobs = _read_logprobs(arrays, "output")
        if "requested.rows" in arrays:
            _add_requested_logprobs(logprobs, arrays)
        return cls(token_ids, logprobs, _read_logprobs(arrays, "prompt"))


def prompt_logprobs_batch_size(max_num_seqs: int) -> int:
    """Returns how many prompt tokens' logits are computed at once.

    The logits of a whole step, 8,192 tokens over a vocabulary of 152,000, would take 5 GB.
    """
    return min(max(2 * max_num_seqs, 32), 256)


def build_sampling_ops(builder: Builder, vocab_size: int) -> dict[torch.dtype, Function]:
    """Returns the sampling op for each dtype that logits come in.

    That is the model's dtype, or float32 once penalties, biases or masks have changed them.
    """
    roles = {torch.float32: "adjusted logits", builder.dtype: "logits"}
    ops = {}
    for dtype, role in roles.items():
        spec = SamplingSpec(dtype=dtype, vocab_size=vocab_size)
        ops[dtype] = builder.op(SAMPLING, spec, role, per_sequence=True)
    return ops


class Sampler:
    """Computes logits, applies biases, penalties and masks to them, and samples."""

    def __init__(
        self,
        lm_head: Callable[[Tensor], Tensor],
        ops: Mapping[torch.dtype, Function],
        device: Device,
        max_num_seqs: int,
        vocab_size: int,
    ) -> None:
        self.lm_head = lm_head
        self._ops = ops
        self._device = device
        self._prompt_batch_size = prompt_logprobs_batch_size(max_num_seqs)
        # By req_index. A row is filled in when a sequence with penalties takes it.
        self._token_counts = torch.empty(
            1 + max_num_seqs, vocab_size, dtype=torch.int32, device=device.torch
        )
        bit_values = [1 << bit for bit in range(8)]
        self._bit_values = torch.tensor(bit_values, dtype=torch.uint8, device=device.torch)

    def __call__(
        self, hidden_states: Tensor, metadata: SamplingMetadata, states: SequenceStates
    ) -> dict[str, Tensor]:
        """Returns the tensors of a SamplerOutput, and saves the sampled tokens in `states`."""
        rows, penalties, token_counts, biases, masks, requested, prompt_targets = upload_together(
            self._device,
            metadata.rows,
            metadata.penalties,
            metadata.token_counts,
            metadata.biases,
            metadata.masks,
            metadata.requested_tokens,
            metadata.prompt_targets,
        )
        results = {}
        if token_counts:
            self._set_token_counts(token_counts)
        if rows:
            if len(rows.hidden_indices) == len(hidden_states):
                logits = self.lm_head(hidden_states)
            else:
                logits = self.lm_head(hidden_states.index_select(0, rows.hidden_indices))
            adjusted = self._adjust_logits(logits, biases, penalties, masks)
            settings = RowSettings(rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.draw)
            results["token_ids"] = self._ops[adjusted.dtype](adjusted, settings)

            # A row with NO_TOKEN goes on with token 0 until the host sees it, a step later.
            token_ids = results["token_ids"].clamp(min=0)
            states.last_token_ids[rows.req_indices] = token_ids
            if penalties:
                self._token_counts[penalties.req_indices, token_ids[penalties.rows]] += (
                    OUTPUT_COUNT_UNIT
                )
            if metadata.num_logprobs is not None:
                results |= _output_logprobs(logits, token_ids, metadata.num_logprobs, requested)
        if prompt_targets:
            num_top = metadata.num_prompt_logprobs or 0
            logprobs = self._prompt_logprobs(hidden_states, prompt_targets, num_top)
            results |= _name_logprobs("prompt", logprobs)
        return results

    def lm_head_calls(self, metadata: SamplingMetadata) -> list[NDArray[np.int64]]:
        """Returns the hidden states' indices for each call of the LM head that sampling makes.

        The other tensor-parallel ranks must make the same calls.
        """
        calls = []
        if metadata.rows:
            calls.append(metadata.rows.hidden_indices)
        if metadata.prompt_targets:
            indices = metadata.prompt_targets.hidden_indices
            for start in range(0, len(indices), self._prompt_batch_size):
                calls.append(indices[start : start + self._prompt_batch_size])
        return calls

    def _set_token_counts(self, new: TokenCounts[Tensor]) -> None:
        self._token_counts.index_fill_(0, new.cleared_req_indices, 0)
        self._token_counts[new.req_indices, new.token_ids] = new.counts

    def _adjust_logits(
        self,
        logits: Tensor,
        biases: LogitBiases[Tensor] | None,
        penalties: Penalties[Tensor] | None,
        masks: TokenMasks[Tensor] | None,
    ) -> Tensor:
        """Returns the logits to sample from. Any changes are made in a float32 copy."""
        if not (biases or penalties or masks):
            return logits
        logits = logits.to(torch.float32, copy=True)
        if biases:
            logits[biases.rows, biases.token_ids] += biases.values
        if penalties:
            logits[penalties.rows] = self._apply_penalties(logits[penalties.rows], penalties)
        if masks:
            self._apply_masks(logits, masks)
        return logits

    def _apply_penalties(self, logits: Tensor, penalties: Penalties[Tensor]) -> Tensor:
        """Applies the repetition penalty to all tokens so far, and the others to the output's."""
        counts = self._token_counts[penalties.req_indices]
        repetition = penalties.repetition[:, None]
        factors = torch.where(logits > 0, 1 / repetition, repetition)
        logits *= factors.masked_fill_(counts == 0, 1)
        output_counts = counts.floor_divide_(OUTPUT_COUNT_UNIT)
        logits -= penalties.frequency[:, None] * output_counts
        logits -= penalties.presence[:, None] * (output_counts > 0)
        return logits

    def _apply_masks(self, logits: Tensor, masks: TokenMasks[Tensor]) -> None:
        """Sets the logits of the tokens whose bits are clear to minus infinity, in place."""
        mask_bytes = masks.bitmasks.view(torch.uint8)
        is_clear = (mask_bytes[:, :, None] & self._bit_values) == 0
        forbidden = is_clear.flatten(1)[:, : logits.shape[1]]
        if len(masks.rows) == len(logits):
            logits.masked_fill_(forbidden, -torch.inf)
        else:
            logits[masks.rows] = logits[masks.rows].masked_fill_(forbidden, -torch.inf)

    def _prompt_logprobs(
        self, hidden_states: Tensor, targets: PromptTargets[Tensor], num_top: int
    ) -> list[Tensor]:
        """Returns the prompt targets' log-probabilities, computed a batch of logits at a time."""
        all_indices = targets.hidden_indices.split(self._prompt_batch_size)
        all_token_ids = targets.token_ids.split(self._prompt_batch_size)
        batches = []
        for indices, token_ids in zip(all_indices, all_token_ids, strict=True):
            logprobs = _log_softmax(self.lm_head(hidden_states[indices]))
            batches.append(_gather_logprobs(logprobs, token_ids, num_top))
            del logprobs  # or two batches would be in memory at once
        return [torch.cat(field) for field in zip(*batches, strict=True)]


def _log_softmax(logits: Tensor) -> Tensor:
    """Returns the model's own log-probabilities, before temperature, penalties and filters."""
    return logits.log_softmax(-1, dtype=torch.float32)


def _output_logprobs(
    logits: Tensor, token_ids: Tensor, num_top: int, requested: RequestedTokens[Tensor] | None
) -> dict[str, Tensor]:
    """Returns the named tensors for the sampled tokens, the likeliest and the requested ones."""
    logprobs = _log_softmax(logits)
    tensors = _name_logprobs("output", _gather_logprobs(logprobs, token_ids.long(), num_top))
    if requested:
        tensors["requested.rows"] = requested.rows
        tensors["requested.token_ids"] = requested.token_ids
        tensors["requested.logprobs"] = logprobs[requested.rows, requested.token_ids]
    return tensors


def _gather_logprobs(logprobs: Tensor, token_ids: Tensor, num_top: int) -> list[Tensor]:
    """Returns the `_LOGPROBS_TENSORS`, which are the leading fields of TokenLogprobs."""
    chosen = logprobs.gather(1, token_ids[:, None])
    ranks = (logprobs > chosen).sum(-1, dtype=torch.int32) + 1
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    return [token_ids, chosen[:, 0], ranks, top.indices, top.values]


def _name_logprobs(kind: str, tensors: list[Tensor]) -> dict[str, Tensor]:
    names = [f"{kind}.{field}" for field in _LOGPROBS_TENSORS]
    return dict(zip(names, tensors, strict=True))


def _read_logprobs(arrays: Arrays, kind: str) -> list[TokenLogprobs]:
    if f"{kind}.token_id" not in arrays:
        return []
    fields = [arrays[f"{kind}.{field}"].tolist() for field in _LOGPROBS_TENSORS]
    return list(map(TokenLogprobs, *fields))


def _add_requested_logprobs(logprobs: list[TokenLogprobs], arrays: Arrays) -> None:
    """Gives each row that has `logprob_token_ids` their log-probabilities, in place."""
    columns = [arrays[f"requested.{name}"].tolist() for name in ("rows", "token_ids", "logprobs")]
    by_row: dict[int, dict[int, float]] = defaultdict(dict)
    for row, token_id, logprob in zip(*columns, strict=True):
        by_row[row][token_id] = logprob
    for row, requested in by_row.items():
        logprobs[row] = logprobs[row]._replace(requested=requested)
