"""The CPU's equivalent of a CUDA graph: a function's calls, recorded so that its Python is skipped.

Both kernel launches and PyTorch calls are recorded. Launches that follow one another become one
native program. A function that reads a tensor's values in any other way, as NumPy would, cannot
be recorded. Its graph then calls it at each replay, which gives the same results more slowly.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# PyTorch's functions that leave their result uninitialized.
EMPTY_FUNCTIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

# These return no tensor, but read only metadata.
_METADATA_FUNCTIONS = {
    "__get__",
    "__len__",
    "dim",
    "element_size",
    "is_contiguous",
    "numel",
    "size",
    "stride",
}
# Where these return their argument's memory, they have not changed it.
_VIEW_FUNCTIONS = {
    "__get__",
    "__getitem__",
    "chunk",
    "contiguous",
    "expand",
    "flatten",
    "float",
    "reshape",
    "split",
    "split_with_sizes",
    "squeeze",
    "to",
    "transpose",
    "unbind",
    "unflatten",
    "unsqueeze",
    "view",
}
# The shape of these functions' results depends on their arguments' values.
_DYNAMIC_SHAPE_FUNCTIONS = {
    "argwhere",
    "bincount",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique",
}
_MIN_BLOCK_BYTES = 64


def find_tensors(value: object) -> list[torch.Tensor]:
    """Returns the tensors in a call's arguments or result, looking into tuples and lists."""
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in find_tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class _MemoryPool:
    """The memory for graphs' intermediate tensors.

    A block is reused once the tensors in it are gone. It is never freed, because recorded steps
    hold its address.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, torch.Tensor] = {}  # by address
        # By block size and then address: a weak reference that is alive while the block is in use.
        self._users: defaultdict[int, dict[int, weakref.ref[Any]]] = defaultdict(dict)

    def allocate(self, like: torch.Tensor) -> torch.Tensor:
        """Returns an uninitialized tensor with the dtype, shape and strides of `like`."""
        num_bytes = max(like.untyped_storage().nbytes(), _MIN_BLOCK_BYTES)
        block_size = 1 << (num_bytes - 1).bit_length()
        block = self._unused_block(block_size)
        # This array lives for exactly as long as any view of the tensor that is made from it.
        array = block.numpy()
        self._users[block_size][block.data_ptr()] = weakref.ref(array)
        return _view_like(torch.from_numpy(array), like)

    def untracked(self, value: Any) -> Any:
        """Returns `value` with aliases of its tensors that do not keep their blocks in use."""
        if isinstance(value, torch.Tensor):
            block = self._blocks.get(_storage_address(value))
            return value if block is None else _view_like(block, value)
        if isinstance(value, dict):
            return {name: self.untracked(item) for name, item in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(self.untracked, value))
        return value

    def _unused_block(self, block_size: int) -> torch.Tensor:
        for address, user in self._users[block_size].items():
            if user() is None:
                return self._blocks[address]
        block = torch.empty(block_size, dtype=torch.uint8, device="cpu")
        self._blocks[block.data_ptr()] = block
        return block


class Recorder(TorchFunctionMode):
    """Records a function's PyTorch calls in `steps`, to which CPU kernels add their launches.

    Kernels also run their launches if the recorder is `live`.
    """

    def __init__(self, pool: _MemoryPool, live: bool) -> None:
        super().__init__()
        self.live = live
        self.steps: list[Any] = []
        self.complete = True  # until the function does something that the steps cannot repeat
        self._pool = pool
        self._launch_tensors: dict[int, torch.Tensor] = {}  # kept alive, by storage address
        self._paused = False

    def address(self, tensor: torch.Tensor) -> int:
        """Returns a tensor's address for a recorded launch, and keeps its memory alive."""
        with self._pause():
            storage = _storage_address(tensor)
            if storage not in self._launch_tensors:
                self._launch_tensors[storage] = self._pool.untracked(tensor)
            return tensor.data_ptr()

    def fall_back_to(self, run: Callable[[], object]) -> None:
        """Replaces all that was recorded with a plain call of `run`."""
        self.steps = [run]
        self._launch_tensors = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():  # the compiled code will run unseen
            self.complete = False
        name = getattr(function, "__name__", "")
        if self._paused or not self.complete:
            return self._zero_unless_live(result) if name in EMPTY_FUNCTIONS else result

        outputs = find_tensors(result)
        if not outputs and name != "__setitem__":
            self.complete = name in _METADATA_FUNCTIONS
            return result
        if name in _DYNAMIC_SHAPE_FUNCTIONS or (name == "__getitem__" and _reads_values(args[1])):
            self.complete = False
            return result

        input_storages = set(map(_storage_address, find_tensors([*args, *kwargs.values()])))
        aliases_inputs = all(_storage_address(output) in input_storages for output in outputs)
        if aliases_inputs and name in _VIEW_FUNCTIONS:
            return result
        repeat = partial(function, *self._pool.untracked(args), **self._pool.untracked(kwargs))
        if aliases_inputs:  # so it works in place
            self.steps.append(repeat)
            return result
        return self._record_new_result(name, repeat, result)

    def _record_new_result(self, name: str, repeat: Callable[[], Any], result: Any) -> Any:
        """Moves a new tensor into the pool, and records a step that computes it there again."""
        if not isinstance(result, torch.Tensor) or not result.is_cpu:
            self.complete = False
            return result
        pooled = self._pool.allocate(result)
        if name in EMPTY_FUNCTIONS:
            return self._zero_unless_live(pooled)
        target = self._pool.untracked(pooled)
        self.steps.append(lambda: target.copy_(repeat()))
        return pooled.copy_(result)

    def _zero_unless_live(self, tensor: torch.Tensor) -> torch.Tensor:
        """Zeroes an empty tensor if no launch will fill it, because other code may read it."""
        return tensor if self.live else tensor.zero_()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False


class _Recording(threading.local):
    recorder: Recorder | None = None


recording = _Recording()  # CPU kernels look here to see whether this thread is capturing


class CPUGraph:
    """A recording of `run`.

    A graph that uses another's memory pool is recorded by its first replay, so that graphs which
    are never needed cost nothing.
    """

    def __init__(self, run: Callable[[], object], pool_owner: "CPUGraph | None" = None) -> None:
        self._run = run
        self._pool: _MemoryPool = pool_owner._pool if pool_owner else _MemoryPool()
        self._recorder = None if pool_owner else self._record(live=False)

    @torch.inference_mode()
    def replay(self) -> None:
        if self._recorder is None:
            self._recorder = self._record(live=True)
        else:
            for step in self._recorder.steps:
                step()

    def _record(self, live: bool) -> Recorder:
        recorder = Recorder(self._pool, live)
        try:
            recording.recorder = recorder
            with recorder:
                self._run()
        finally:
            recording.recorder = None
        if not recorder.complete:
            recorder.fall_back_to(self._run)
        return recorder


def _reads_values(index: Any) -> bool:
    """Returns whether a tensor in this index decides the offset of a view or the size of a copy."""
    if isinstance(index, slice):
        return bool(find_tensors([index.start, index.stop, index.step]))
    if isinstance(index, tuple):
        return any(map(_reads_values, index))
    return isinstance(index, torch.Tensor) and (not index.ndim or index.dtype == torch.bool)


def _storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view_like(block: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return block.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
