"""Split models, whose ranks share the CPU, or the first GPU if there is one."""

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
from tests.support.servers import Server
from tests.support.tiny import VISION_FAMILIES
from turnout.distributed.group import Group
from turnout.distributed.rank_info import RankInfo

SHARED = "cuda:0" if torch.cuda.is_available() else "cpu"


def split_llm(folder, count=2, **settings):
    return small_llm(folder, **(dict(tensor_parallel_size=count, device=SHARED) | settings))


def split_server(folder, *flags, count=2, **options):
    return Server(folder, "--tensor-parallel-size", count, "--device", SHARED, *flags, **options)


def prompts_for(family):
    cases = list(media_cases(family).values()) if family in VISION_FAMILIES else []
    return TEXTS + [case.prompt(family) for case in cases[:2] + cases[-1:]]


def assert_alike(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert [each.token_ids for each in output.outputs] == [
            each.token_ids for each in wanted.outputs
        ]
        assert logprobs_of(output.outputs[0]) == pytest.approx(
            logprobs_of(wanted.outputs[0]), abs=1e-4
        )
        if wanted.prompt_logprobs:
            assert prompt_logprobs_of(output) == pytest.approx(prompt_logprobs_of(wanted), abs=1e-4)


def followers(process=None):
    """In the order of their ranks."""
    alive = (
        each
        for each in descendants(process and process.pid)
        if each.status() != psutil.STATUS_ZOMBIE
    )
    return [each for each in alive if "turnout.engine.worker_main" in each.cmdline()]


def torchrun_nodes():
    """What goes between `python` and the program, for each of two nodes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    common = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    return [[*common.split(), "--node-rank", str(node)] for node in (0, 1)]


def on_threads(count, work):
    """The results of `work(group)` for each rank of a group that exchanges values between threads."""
    barrier, values = threading.Barrier(count, timeout=60), [None] * count

    class Threads(Group):
        def all_gather_object(self, value):
            values[self.rank_info.rank] = json.loads(json.dumps(value))
            barrier.wait()
            everyone = list(values)
            barrier.wait()
            return everyone

    def run(rank):
        group = Threads()
        group.rank_info = replace(RankInfo.first(count), rank=rank)
        return work(group)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))
