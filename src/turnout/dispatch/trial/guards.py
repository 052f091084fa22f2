"""Puts guard bytes around tensors, so that a stray write shows and a stray read gives NaN."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from turnout.platforms.cpu_graph import EMPTY_FUNCTIONS, find_tensors

_GUARD_BYTES = 64 << 10  # on each side
_GUARD_VALUES = _GUARD_BYTES // 2  # a guard is made of int16
# These int16 values are signalling NaNs in every float dtype.
_POISON_VALUES = range(-127, -64)
_MAX_HELD_BYTES = 1 << 30  # of intermediate results, which would otherwise be freed

# Takes the whole of a storage as a flat tensor, and returns its replacement.
CopyStorage = Callable[[torch.Tensor], torch.Tensor]


def flat_storage(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns all of the memory that a tensor is a view of, as a flat tensor."""
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage())


def copy_arguments(
    value: Any, copy_storage: CopyStorage = torch.clone, *, drop_host_lists: bool = False
) -> Any:
    """Returns a deep copy of arguments. Views keep their strides, and aliases stay aliases.

    `drop_host_lists` empties the lists of values on the host, as the engine does for a CUDA graph.
    """
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in storages:
            storages[key] = copy_storage(flat_storage(tensor))
        return storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return _map_tensors(copy_tensor, value, drop_host_lists)


def _map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor], value: Any, drop_host_lists: bool
) -> Any:
    """Returns nested tuples and lists with `function` applied to each tensor in them.

    A nested function that called itself would be a cycle, and keep gigabytes until a collection.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if not isinstance(value, tuple | list):
        return value
    if drop_host_lists and isinstance(value, list) and not find_tensors(value):
        return ()
    items = [_map_tensors(function, item, drop_host_lists) for item in value]
    is_named_tuple = hasattr(value, "_fields")
    return type(value)(*items) if is_named_tuple else type(value)(items)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether two tensors are equal bit for bit, NaNs included."""
    return torch.equal(*_as_integers(first, second))


def find_changed(tensors: Sequence[torch.Tensor], originals: Sequence[torch.Tensor]) -> list[bool]:
    """Returns whether each tensor differs in any bit from its original."""
    flags = []
    for tensor, original in zip(tensors, originals, strict=True):
        if tensor.is_cpu or tensor.nbytes != original.nbytes:  # there is nothing to wait for
            flags.append(torch.tensor(not same_bits(tensor, original), device="cpu"))
        else:
            flags.append(torch.ne(*_as_integers(tensor, original)).any())
    return _read_flags(flags)


def same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether two tensors are views of one allocation."""
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


class _GuardedBuffer(NamedTuple):
    values: torch.Tensor  # a guard, a tensor's memory, and another guard
    poison: int


class Guards(TorchFunctionMode):
    """Makes guarded copies of tensors, and checks their guards afterwards.

    As a context, it also guards the tensors that a kernel allocates, and fills those that are
    uninitialized with NaN.
    """

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[_GuardedBuffer] = []
        self._held_bytes = 0

    def copy(self, flat: torch.Tensor) -> torch.Tensor:
        """Returns a copy of a flat tensor with a guard on each side."""
        return self._allocate_poisoned(flat).copy_(flat)

    def intact(self) -> bool:
        """Returns whether nothing has written to any guard."""
        overwritten = []
        for values, poison in self._buffers:
            guards = torch.cat([values[:_GUARD_VALUES], values[-_GUARD_VALUES:]])
            overwritten.append((guards != poison).any())
        return not any(_read_flags(overwritten))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if not _is_new_allocation(result, inputs=find_tensors([*args, *kwargs.values()])):
            return result
        name = getattr(function, "__name__", "")
        if name == "__get__":  # an attribute, which some tensor holds
            return result
        if name in EMPTY_FUNCTIONS:
            return copy_arguments(result, self._allocate_poisoned)
        self._held_bytes += result.untyped_storage().nbytes() + 2 * _GUARD_BYTES
        if self._held_bytes > _MAX_HELD_BYTES or result.is_pinned():
            return result
        return copy_arguments(result, self.copy)

    def _allocate_poisoned(self, like: torch.Tensor) -> torch.Tensor:
        """Returns a guarded flat tensor that is full of NaN.

        The NaN differs from buffer to buffer, so that copying one guard over another shows too.
        """
        poison = _POISON_VALUES[len(self._buffers) % len(_POISON_VALUES)]
        num_values = 2 * _GUARD_VALUES + (like.nbytes + 1) // 2
        values = like.new_full((num_values,), poison, dtype=torch.int16)
        self._buffers.append(_GuardedBuffer(values, poison))
        between_guards = values.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + like.nbytes]
        return like.new_empty(0).set_(between_guards)


def _read_flags(flags: list[torch.Tensor]) -> list[bool]:
    """Returns the values of boolean scalars, with one wait for their device.

    Each wait can take a time slice of every other child that shares the GPU.
    """
    if len({flag.device for flag in flags}) != 1:
        return [bool(flag) for flag in flags]
    return torch.stack(flags).tolist()


def _as_integers(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the bits of two tensors as flat integers."""
    first = _flat_bytes(first)
    second = _flat_bytes(second)
    if _fits_int64(first) and _fits_int64(second):  # there are then fewer values to compare
        return first.view(torch.int64), second.view(torch.int64)
    return first, second


def _flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _fits_int64(flat_bytes: torch.Tensor) -> bool:
    return len(flat_bytes) % 8 == 0 and flat_bytes.storage_offset() % 8 == 0


def _is_new_allocation(result: object, inputs: list[torch.Tensor]) -> bool:
    """Returns whether a result has memory that nothing else knows of, and so can be moved."""
    if type(result) is not torch.Tensor or result.layout != torch.strided:
        return False
    if not result.numel() or result.is_meta:
        return False
    if not result.untyped_storage().resizable():  # NumPy or another library owns the memory
        return False
    strided = [tensor for tensor in inputs if tensor.layout == torch.strided]
    return not any(same_storage(result, tensor) for tensor in strided)
