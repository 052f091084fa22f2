"""An opened device: its memory, transfers, CUDA graphs and timers.

Nothing outside this package touches `torch.cuda`.
"""

import gc
import itertools
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.platforms.activity import KernelActivity
from turnout.platforms.cpu_graph import CPUGraph
from turnout.platforms.garbage_collection import gc_disabled
from turnout.platforms.host import host_memory
from turnout.platforms.platform import Platform

Arrays = Mapping[str, NDArray[Any]]
_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is aligned to less


class Graph(Protocol):
    """A CUDA graph, or another device's equivalent."""

    def replay(self) -> None: ...


class Device:
    """The host as a device, and the base of all others. Its work is done when a call returns."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.torch = torch.device("cpu")

    @cached_property
    def activity(self) -> KernelActivity:
        """The kernel calls of the models on this device."""
        return KernelActivity()

    @property
    def identity(self) -> str:
        """A name for the physical device that is unique across machines and processes."""
        return f"{socket.gethostname()} {self.torch}"

    def collectives(self, store: Any, rank: int, count: int, timeout: timedelta) -> Any:
        """Returns a torch.distributed backend whose collectives a graph can hold, or None for Gloo.

        `count` is the world size.
        """

    def current(self) -> AbstractContextManager[Any]:
        """Returns a context that makes this the current device. Kernels are launched inside it."""
        return nullcontext()

    def fork_rng(self) -> AbstractContextManager[Any]:
        """Returns a context that restores the user's random number generators when it ends."""
        devices = [] if self.torch.type == "cpu" else [self.torch]
        return torch.random.fork_rng(devices, device_type=self.torch.type)

    def free_memory(self) -> int:
        """Returns the bytes that can still be allocated."""
        return host_memory().available

    def release_memory(self, if_over: int = 0) -> None:
        """Frees the memory that PyTorch's allocator has cached, for other processes to use.

        It does nothing while the allocator holds less than `if_over` bytes in all.
        """

    def synchronize(self) -> None:
        """Waits for all queued work, and raises any error that it caused."""

    def upload(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        """Starts copying arrays to the device. The caller must not change them afterwards."""
        return {
            name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()
        }

    def download(self, tensors: Mapping[str, torch.Tensor]) -> Callable[[], Arrays]:
        """Starts copying tensors to the host, and returns a function that waits for the arrays.

        That function does not wait for work that is queued later.
        """
        return lambda: {name: tensor.numpy() for name, tensor in tensors.items()}

    def capture(self, run: Callable[[], object], share: Graph | None = None) -> Graph:
        """Captures the work of `run` in a graph.

        The new graph allocates from the memory pool of `share`, an earlier graph, if given. Graphs
        in one pool must not be replayed at the same time, and the tensors that their `run` makes
        may not exist until their first replay.
        """
        if self.torch.type != "cpu":
            raise ValueError(f"{self.platform.name} cannot capture graphs")
        return CPUGraph(run, share if isinstance(share, CPUGraph) else None)

    def seconds(self, run: Callable[[], object]) -> float:
        """Calls `run`, and returns the seconds that its work took on the device."""
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def intervals(self, run: Callable[[], object], count: int) -> list[float]:
        """Makes `count` calls back to back, and returns the seconds of each."""
        return [self.seconds(run) for _ in range(count)]


class Accelerator(Device):
    """A device that PyTorch drives through a module shaped like `torch.cuda`.

    Work is queued on the current stream.
    """

    def __init__(self, platform: Platform, device_type: str) -> None:
        self.platform = platform
        self.torch = torch.device(device_type, platform.index)
        self._runtime: Any = getattr(torch, device_type)

    def current(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._runtime.device(self.platform.index)
        return context

    def free_memory(self) -> int:
        gc.collect()  # a dropped engine's tensors may wait in a reference cycle
        self.release_memory()
        # With unified memory, the driver counts the page cache as used and ignores containers.
        if not self.platform.unified_memory:
            try:
                return int(self._runtime.mem_get_info(self.platform.index)[0])
            except RuntimeError:
                if self.platform.kind != "xpu":  # Intel's integrated GPUs cannot tell
                    raise
        reserved = int(self._runtime.memory_reserved(self.platform.index))
        return min(self.platform.memory - reserved, host_memory().available)

    def release_memory(self, if_over: int = 0) -> None:
        if not if_over or self._runtime.memory_reserved(self.platform.index) >= if_over:
            self._runtime.empty_cache()

    def synchronize(self) -> None:
        self._runtime.synchronize(self.platform.index)

    def upload(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        # One pinned buffer and one copy. PyTorch does not reuse the buffer until the copy has run.
        spans = {}
        total_bytes = 0
        for name, array in arrays.items():
            spans[name] = slice(total_bytes, total_bytes + array.nbytes)
            total_bytes += (array.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT

        pinned = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=True)
        staging = pinned.numpy()
        for name, array in arrays.items():
            staging[spans[name]].view(array.dtype).reshape(array.shape)[...] = array

        packed = pinned.to(self.torch, non_blocking=True)
        return {
            name: packed[spans[name]].view(getattr(torch, array.dtype.name)).view(array.shape)
            for name, array in arrays.items()
        }

    def download(self, tensors: Mapping[str, torch.Tensor]) -> Callable[[], Arrays]:
        copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        done = self._runtime.Event()
        done.record()

        def wait() -> Arrays:
            done.synchronize()
            return {name: tensor.numpy() for name, tensor in copies.items()}

        return wait

    def seconds(self, run: Callable[[], object]) -> float:
        start = self._runtime.Event(enable_timing=True)
        end = self._runtime.Event(enable_timing=True)
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def intervals(self, run: Callable[[], object], count: int) -> list[float]:
        events = [self._runtime.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            run()  # one call comes before the first event, so that the queue is never empty
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]


class CudaDevice(Accelerator):
    """An NVIDIA or AMD GPU, which can also capture CUDA graphs."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform, "cuda")
        self._capture_stream = torch.cuda.Stream(self.torch)

    @property
    def identity(self) -> str:
        return str(torch.cuda.get_device_properties(self.torch).uuid)

    def collectives(self, store: Any, rank: int, count: int, timeout: timedelta) -> Any:
        if not torch.distributed.is_nccl_available():
            return None
        options = torch.distributed.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return torch.distributed.ProcessGroupNCCL(store, rank, count, options)

    def capture(self, run: Callable[[], object], share: Graph | None = None) -> Graph:
        graph = torch.cuda.CUDAGraph()
        pool = share.pool() if isinstance(share, torch.cuda.CUDAGraph) else None
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):
            # A capture can neither compile kernels nor give cuBLAS its workspace for this stream.
            run()
            torch.cuda.synchronize()
            with gc_disabled():  # collecting some other graph now would void the capture
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        return graph
