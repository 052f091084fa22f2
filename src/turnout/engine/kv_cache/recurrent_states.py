"""A hybrid model's recurrent state on the device: its size, its tensors and copies of its slots."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from turnout.engine.inputs import RecurrentUpdates
from turnout.engine.kv_cache.tensors import allocate_stacks
from turnout.layers.batch import RecurrentState
from turnout.ops.gated_delta.op import GatedDeltaState
from turnout.platforms.device import Device


def state_slot_bytes(declared: Iterable[RecurrentState]) -> int:
    """Returns the memory that one sequence's state takes in all layers."""
    total = 0
    for state in declared:
        total += math.prod(state.conv_shape) * state.conv_dtype.itemsize
        total += math.prod(state.recurrent_shape) * torch.float32.itemsize
    return total


class RecurrentStates:
    """Every recurrent layer's state, in slots that the sequences and the snapshots share.

    The memory is left uninitialized, because a sequence's first token ignores what its slot holds.
    """

    def __init__(
        self,
        declared: Sequence[RecurrentState],
        num_slots: int,
        last_hidden_states: torch.Tensor,
        device: Device,
    ) -> None:
        """Allocates the slots. `last_hidden_states` is a buffer with a row for each `req_index`."""
        self._last_hidden_states = last_hidden_states
        # Layers of one shape share a tensor [layers, slots, ...], so one copy serves them all.
        self._stacks: list[torch.Tensor] = []
        unassigned: dict[RecurrentState, list[GatedDeltaState]] = {}
        for state, num_layers in Counter(declared).items():
            conv_shape = (num_slots, *state.conv_shape)
            recurrent_shape = (num_slots, *state.recurrent_shape)
            conv = self._allocate(num_layers, conv_shape, state.conv_dtype, device)
            recurrent = self._allocate(num_layers, recurrent_shape, torch.float32, device)
            unassigned[state] = list(map(GatedDeltaState, conv, recurrent))
        self.layers = [unassigned[state].pop(0) for state in declared]

    def copy_slot(self, source: int, destination: int) -> None:
        """Copies one slot of every layer to another.

        These must stay ordinary launches: kernels with dependent launch read the state early.
        """
        for stack in self._stacks:
            stack[:, destination].copy_(stack[:, source])

    def exchange_hidden_states(
        self, hidden_states: torch.Tensor, updates: RecurrentUpdates[torch.Tensor]
    ) -> None:
        """Keeps the rows that may be sampled again, and fills in those that now are."""
        kept = self._last_hidden_states
        if len(updates.saved_rows):
            kept[updates.saved_req_indices] = hidden_states[updates.saved_rows]
        if len(updates.restored_rows):
            hidden_states[updates.restored_rows] = kept[updates.restored_req_indices]

    def _allocate(
        self, count: int, shape: tuple[int, ...], dtype: torch.dtype, device: Device
    ) -> list[torch.Tensor]:
        stacks = allocate_stacks(count, shape, dtype, device)
        self._stacks += stacks
        return [tensor for stack in stacks for tensor in stack]
