"""Tensors with marked bytes on both sides, so that a stray write shows and a stray read gives NaN."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from turnout.platforms.torch_calls import UNFILLED, tensors

_GUARD = 64 << 10  # bytes
_MAX_HELD = 1 << 30  # of results along the way, which would otherwise be freed
CopyStorage = Callable[
    [torch.Tensor], torch.Tensor
]  # from all of a storage, as one row, to its copy


def whole(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """All of the memory that a tensor is a view of, as one row."""
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage())


def copied(value: Any, copy: CopyStorage = torch.clone, lists: bool = True) -> Any:
    """A deep copy of arguments. Views keep their strides, and those that shared memory still do.

    Lists hold values on the host, which the engine leaves out of a graph.
    """
    copies: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def visit(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            if (key := (part.untyped_storage().data_ptr(), part.dtype)) not in copies:
                copies[key] = copy(whole(part))
            return copies[key].as_strided(part.shape, part.stride(), part.storage_offset())
        if isinstance(part, list) and not lists and not tensors(part):
            return ()
        if isinstance(part, tuple | list):
            return (
                type(part)(*map(visit, part))
                if hasattr(part, "_fields")
                else type(part)(map(visit, part))
            )
        return part

    return visit(value)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    ours, theirs = (
        each.contiguous().as_strided([each.numel()], [1]).view(torch.uint8)
        for each in (first, second)
    )
    if all(
        len(each) % 8 == 0 and each.storage_offset() % 8 == 0 for each in (ours, theirs)
    ):  # fewer values to compare
        ours, theirs = ours.view(torch.int64), theirs.view(torch.int64)
    return torch.equal(ours, theirs)


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _is_new(result: object, given: list[torch.Tensor]) -> bool:
    """Whether it has memory that nothing else knows of, and so can be moved."""
    if (
        type(result) is not torch.Tensor
        or result.layout != torch.strided
        or not result.numel()
        or result.is_meta
    ):
        return False
    ours = result.untyped_storage().resizable()  # which it is not if NumPy or a library owns it
    return ours and not any(
        share_memory(result, each) for each in given if each.layout == torch.strided
    )


class Guards(TorchFunctionMode):
    """As a context, it also guards the tensors that a kernel makes, and poisons those that it leaves unfilled."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[tuple[torch.Tensor, int]] = []  # each with its mark
        self._held = 0

    def copy(self, row: torch.Tensor) -> torch.Tensor:
        return self._poisoned(row).copy_(row)

    def intact(self) -> bool:
        edges = (
            torch.cat([each[: _GUARD // 2], each[-_GUARD // 2 :]]) != mark
            for each, mark in self._buffers
        )
        return not any([edge.any() for edge in edges])  # noqa: C419  # queue them all before waiting for the first

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        if torch.compiler.is_compiling() or not _is_new(
            result, tensors([*arguments, *(options or {}).values()])
        ):
            return result
        if (
            name := getattr(function, "__name__", "")
        ) == "__get__":  # an attribute that some tensor holds
            return result
        if name in UNFILLED:
            return copied(result, self._poisoned)
        self._held += result.untyped_storage().nbytes() + 2 * _GUARD
        return (
            copied(result, self.copy)
            if self._held <= _MAX_HELD and not result.is_pinned()
            else result
        )

    def _poisoned(self, row: torch.Tensor) -> torch.Tensor:
        """The mark is a signalling NaN in every float dtype. It differs by buffer, so that copying it shows too."""
        mark = -127 + len(self._buffers) % 63
        buffer = row.new_full((_GUARD + (row.nbytes + 1) // 2,), mark, dtype=torch.int16)
        self._buffers.append((buffer, mark))
        return row.new_empty(0).set_(buffer.untyped_storage()[_GUARD : _GUARD + row.nbytes])
