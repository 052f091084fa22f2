"""Graphs for the host: a function's kernel launches and PyTorch calls, recorded so that its Python need not run again.

Launches that follow one another become one native program. A function that reads a tensor's values in any other way,
as NumPy would, cannot be recorded. Its graph then calls it at each replay, which is as right, and slower.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from turnout.platforms.torch_calls import UNFILLED, tensors

_SHAPES = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
# Where these return their argument's memory, they have not changed it.
_VIEWS = {
    *(
        "__get__",
        "__getitem__",
        "chunk",
        "contiguous",
        "expand",
        "flatten",
        "float",
        "reshape",
        "split",
    ),
    *("split_with_sizes", "squeeze", "to", "transpose", "unbind", "unflatten", "unsqueeze", "view"),
}
_SIZED_BY_VALUES = {
    "argwhere",
    "bincount",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique",
}


class _Memory:
    """What graphs compute in. A block is lent again when the tensors in it are gone, but is never freed."""

    def __init__(self) -> None:
        self._blocks: dict[int, torch.Tensor] = {}  # by address
        self._loans: defaultdict[int, dict[int, weakref.ref[Any]]] = defaultdict(
            dict
        )  # by size, then address

    def lend(self, like: torch.Tensor) -> torch.Tensor:
        size = 1 << max(like.untyped_storage().nbytes() - 1, 63).bit_length()
        free = next(
            (self._blocks[place] for place, loan in self._loans[size].items() if loan() is None),
            None,
        )
        block = torch.empty(size, dtype=torch.uint8, device="cpu") if free is None else free
        loan = block.numpy()  # which lives as long as any view of the result
        self._blocks[block.data_ptr()], self._loans[size][block.data_ptr()] = (
            block,
            weakref.ref(loan),
        )
        return _placed(torch.from_numpy(loan), like)

    def unlent(self, value: Any) -> Any:
        """The same, with tensors that do not keep their blocks from being lent again."""
        if (
            isinstance(value, torch.Tensor)
            and (block := self._blocks.get(_start(value))) is not None
        ):
            return _placed(block, value)
        if isinstance(value, dict):
            return {name: self.unlent(each) for name, each in value.items()}
        return type(value)(map(self.unlent, value)) if type(value) in (tuple, list) else value


class Recorder(TorchFunctionMode):
    """Kernels add their own launches to `steps`. They also run them, if it is `live`."""

    def __init__(self, memory: _Memory, live: bool) -> None:
        super().__init__()
        self.live, self.complete = live, True
        self.steps: list[Any] = []
        self.held: dict[int, torch.Tensor] = {}
        self._memory, self._watching = memory, True

    def address(self, tensor: torch.Tensor) -> int:
        """For a launch that is recorded."""
        with self._unwatched():
            if (start := _start(tensor)) not in self.held:
                self.held[start] = self._memory.unlent(tensor)
            return tensor.data_ptr()

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._watching = False
        try:
            yield
        finally:
            self._watching = True

    def _unfilled(self, tensor: torch.Tensor) -> torch.Tensor:
        """Zeros where no launch will fill it, since other code may read it."""
        return tensor if self.live else tensor.zero_()

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options := options or {}))
        if torch.compiler.is_compiling():  # whose code will run unseen
            self.complete = False
        name = getattr(function, "__name__", "")
        if not (self._watching and self.complete):
            return self._unfilled(result) if name in UNFILLED else result
        if not (found := tensors(result)) and name != "__setitem__":
            self.complete = name in _SHAPES
            return result
        if name in _SIZED_BY_VALUES or (name == "__getitem__" and _reads_values(arguments[1])):
            self.complete = False
            return result
        given = {_start(each) for each in tensors([*arguments, *options.values()])}
        old = all(_start(each) in given for each in found)
        if old and name in _VIEWS:
            return result
        again = partial(function, *self._memory.unlent(arguments), **self._memory.unlent(options))
        if old:
            self.steps.append(again)
            return result
        if not isinstance(result, torch.Tensor) or not result.is_cpu:
            self.complete = False
            return result
        kept = self._memory.lend(result)
        if name in UNFILLED:
            return self._unfilled(kept)
        target = self._memory.unlent(kept)
        self.steps.append(lambda: target.copy_(again()))
        return kept.copy_(result)


class _Recording(threading.local):
    recorder: Recorder | None = None


recording = _Recording()


class CPUGraph:
    """One that shares another's memory is recorded by its first replay, so that those never needed cost nothing."""

    alive: ClassVar[weakref.WeakSet["CPUGraph"]] = (
        weakref.WeakSet()
    )  # each holds its `run`, and so its owner

    def __init__(self, run: Callable[[], object], share: "CPUGraph | None" = None) -> None:
        self._run, self._memory = run, share._memory if share else _Memory()  # type: ignore[has-type]
        self._recorded = None if share else self._record(live=False)
        self.alive.add(self)

    @torch.inference_mode()
    def replay(self) -> None:
        if self._recorded is None:
            self._recorded = self._record(live=True)
        else:
            for step in self._recorded.steps:
                step()

    def _record(self, live: bool) -> Recorder:
        try:
            recording.recorder = recorder = Recorder(self._memory, live)
            with recorder:
                self._run()
        finally:
            recording.recorder = None
        if not recorder.complete:
            recorder.steps, recorder.held = [self._run], {}
        return recorder


def _reads_values(index: Any) -> bool:
    """Whether a tensor in this index decides the place of a view, or the size of a copy."""
    if isinstance(index, slice):
        return bool(tensors([index.start, index.stop, index.step]))
    if isinstance(index, tuple):
        return any(map(_reads_values, index))
    return isinstance(index, torch.Tensor) and (not index.ndim or index.dtype == torch.bool)


def _start(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _placed(block: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return block.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
