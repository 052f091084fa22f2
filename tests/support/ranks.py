"""Tensor-parallel engines and servers whose ranks share the first GPU, or else the CPU."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from tests.support.engines import TEXTS, logprobs_of, prompt_logprobs_of, small_llm
from tests.support.media_cases import media_cases
from tests.support.processes import descendants
from tests.support.tiny import VISION_FAMILIES
from turnout.distributed.group import Group
from turnout.distributed.rank_info import RankInfo

SHARED_DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
# A `kernels` setting for tests of how processes start and end, which need not wait for a compiler.
UNCOMPILED_KERNELS = "-numba"


def split_llm(folder, world_size=2, **settings):
    """Returns a small LLM that runs on several ranks."""
    defaults = dict(tensor_parallel_size=world_size, device=SHARED_DEVICE)
    return small_llm(folder, **(defaults | settings))


def split_server(folder, *flags, world_size=2, **options):
    """Starts a server that runs on several ranks."""
    from tests.support.servers import Server

    parallel_flags = ["--tensor-parallel-size", world_size, "--device", SHARED_DEVICE]
    return Server(folder, *parallel_flags, *flags, **options)


def prompts_for(family):
    """Returns text prompts, and three with media if the family takes any."""
    cases = list(media_cases(family).values()) if family in VISION_FAMILIES else []
    return TEXTS + [case.prompt(family) for case in cases[:2] + cases[-1:]]


def assert_alike(outputs, expected_outputs):
    """Asserts that two engines gave the same tokens, and nearly the same log-probabilities."""
    for output, expected in zip(outputs, expected_outputs, strict=True):
        token_ids = [completion.token_ids for completion in output.outputs]
        assert token_ids == [completion.token_ids for completion in expected.outputs]
        logprobs = logprobs_of(output.outputs[0])
        assert logprobs == pytest.approx(logprobs_of(expected.outputs[0]), abs=1e-4)
        if expected.prompt_logprobs:
            logprobs = prompt_logprobs_of(output)
            assert logprobs == pytest.approx(prompt_logprobs_of(expected), abs=1e-4)


def worker_processes(ancestor=None):
    """Returns the running workers below a process (by default this one), in order of rank."""
    return [
        process
        for process in descendants(ancestor and ancestor.pid)
        if process.status() != psutil.STATUS_ZOMBIE
        and "turnout.engine.worker_main" in process.cmdline()
    ]


def torchrun_launchers():
    """Returns what goes between `python` and the program, for each of two nodes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(free_port)]
    return [[*launcher, "--node-rank", str(node)] for node in (0, 1)]


def on_threads(world_size, work):
    """Returns the result of `work(group)` for each rank of a group whose ranks are threads."""
    barrier = threading.Barrier(world_size, timeout=60)
    values = [None] * world_size

    class ThreadGroup(Group):
        def all_gather_object(self, value):
            values[self.rank_info.rank] = json.loads(json.dumps(value))
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

    def run_rank(rank):
        group = ThreadGroup()
        group.rank_info = replace(RankInfo.driver(world_size), rank=rank)
        return work(group)

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run_rank, range(world_size)))
