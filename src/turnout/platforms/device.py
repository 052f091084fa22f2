"""The running side of a Platform: memory, transfers, graphs and clocks. Nothing else touches `torch.cuda`."""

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
from turnout.platforms.host import host_memory
from turnout.platforms.platform import Platform

Arrays = Mapping[str, NDArray[Any]]
_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is aligned to less


class Graph(Protocol):
    def replay(self) -> None: ...


class Device:
    """The host. Work is done by the time a call returns."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.torch = torch.device("cpu")

    @cached_property
    def activity(self) -> KernelActivity:
        """The kernel calls of the models on this device."""
        return KernelActivity()

    @property
    def identity(self) -> str:
        """The same in every process that uses this device, on any machine."""
        return f"{socket.gethostname()} {self.torch}"

    def collectives(self, store: Any, rank: int, count: int, timeout: timedelta) -> Any:
        """The torch.distributed backend that joins such devices, and whose work a graph can hold. None for Gloo."""

    def current(self) -> AbstractContextManager[Any]:
        """Kernels are launched inside this context."""
        return nullcontext()

    def own_random_numbers(self) -> AbstractContextManager[Any]:
        """What is drawn inside this context leaves the user's generators as they were."""
        return torch.random.fork_rng(
            [] if self.torch.type == "cpu" else [self.torch], device_type=self.torch.type
        )

    def free_memory(self) -> int:
        if CPUGraph.alive:  # a dropped engine's tensors wait in a cycle
            gc.collect()
        return host_memory().available

    def release_memory(self) -> None:
        """Give other processes what PyTorch holds in reserve."""

    def synchronize(self) -> None:
        """Wait for all work, and raise any fault of it."""

    def upload(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        """Put arrays on the device without waiting for it. They must not be changed afterwards."""
        return {
            name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()
        }

    def download(self, tensors: Mapping[str, torch.Tensor]) -> Callable[[], Arrays]:
        """Start copying tensors to the host. The function returned waits for them, and for no later work."""
        return lambda: {name: tensor.numpy() for name, tensor in tensors.items()}

    def capture(self, run: Callable[[], object], share: Graph | None = None) -> Graph:
        """Record `run`. Graphs that `share` memory must not be replayed at the same time, and the tensors that their
        `run` makes may not exist until their first replay."""
        if self.torch.type != "cpu":
            raise ValueError(f"{self.platform.name} cannot capture graphs")
        return CPUGraph(run, share if isinstance(share, CPUGraph) else None)

    def seconds(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def intervals(self, run: Callable[[], object], count: int) -> list[float]:
        """Makes `count` calls back to back, and returns the seconds of each."""
        return [self.seconds(run) for _ in range(count)]


class Accelerator(Device):
    """A device that PyTorch drives through a module shaped like `torch.cuda`. Work is queued on its current stream."""

    def __init__(self, platform: Platform, device_type: str) -> None:
        self.platform = platform
        self.torch = torch.device(device_type, platform.index)
        self._runtime: Any = getattr(torch, device_type)

    def current(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._runtime.device(self.platform.index)
        return context

    def free_memory(self) -> int:
        gc.collect()  # a dropped engine's tensors may wait in a cycle
        self.release_memory()
        # On unified memory, the driver counts the host's page cache as used and ignores containers.
        if not self.platform.unified_memory:
            try:
                return int(self._runtime.mem_get_info(self.platform.index)[0])
            except RuntimeError:
                if self.platform.kind != "xpu":  # Intel's integrated GPUs cannot tell
                    raise
        reserved = int(self._runtime.memory_reserved(self.platform.index))
        return min(self.platform.memory - reserved, host_memory().available)

    def release_memory(self) -> None:
        self._runtime.empty_cache()

    def synchronize(self) -> None:
        self._runtime.synchronize(self.platform.index)

    def upload(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        # One pinned buffer and one copy. PyTorch does not reuse the buffer until the copy has run.
        starts = np.cumsum(
            [0, *(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values())]
        ).tolist()
        pinned = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)
        staged = pinned.numpy()
        for start, array in zip(starts, arrays.values(), strict=False):
            staged[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        packed = pinned.to(self.torch, non_blocking=True)
        return {
            name: packed[start : start + array.nbytes]
            .view(getattr(torch, array.dtype.name))
            .view(array.shape)
            for start, (name, array) in zip(starts, arrays.items(), strict=False)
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
        start, end = (
            self._runtime.Event(enable_timing=True),
            self._runtime.Event(enable_timing=True),
        )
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
    """An NVIDIA or AMD GPU, which can also capture graphs."""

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
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        pool = share.pool() if isinstance(share, torch.cuda.CUDAGraph) else None
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):
            run()  # compiles kernels and gives cuBLAS its workspace for this stream, which a capture cannot do
            torch.cuda.synchronize()
            gc.disable()  # collecting some other graph now would void the capture
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
            finally:
                if collecting:
                    gc.enable()
        return graph
