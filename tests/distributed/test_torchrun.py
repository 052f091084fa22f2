"""Tensor parallelism under torchrun, with two nodes on loopback."""

import itertools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from tests.support.cases import exhaustive
from tests.support.engines import greedy, logprobs_of, small_llm
from tests.support.planted import plant
from tests.support.processes import environment
from tests.support.ranks import (
    SHARED_DEVICE,
    UNCOMPILED_KERNELS,
    split_server,
    torchrun_launchers,
    worker_processes,
)
from tests.support.servers import assert_gone
from turnout.distributed import rendezvous
from turnout.distributed.rank_info import RankInfo, RankProcess, find_rank_info

TORCHRUN_VARIABLES = dict(
    RANK="3",
    WORLD_SIZE="4",
    LOCAL_RANK="1",
    LOCAL_WORLD_SIZE="2",
    MASTER_ADDR="127.0.0.1",
    MASTER_PORT="1",
)
TWO_MODELS_SCRIPT = """
import json, sys
from tests.support.engines import greedy, small_llm
settings = dict(tensor_parallel_size=2, device=sys.argv[2], kernels=sys.argv[3])
llm = small_llm(sys.argv[1], **settings)
print(json.dumps(llm.generate("Hi", greedy())[0].outputs[0].token_ids))
try:
    small_llm(sys.argv[1], **settings)
except ValueError as error:
    print(error)
"""


def set_torchrun_variables(monkeypatch, changes):
    for name, value in (TORCHRUN_VARIABLES | changes).items():
        monkeypatch.setenv(name, value)


def single_rank_completion(folder, kernels=UNCOMPILED_KERNELS):
    return small_llm(folder, kernels=kernels).generate("Hi", greedy())[0].outputs[0]


@pytest.mark.parametrize(
    ("size", "changes", "expected"),
    [
        (
            4,
            {},
            RankInfo(rank=3, world_size=4, local_rank=1, local_world_size=2, under_torchrun=True),
        ),
        (1, {}, RankInfo.driver(1)),
        (4, dict(MASTER_ADDR=""), RankInfo.driver(4)),
        (4, dict(RANK="0", WORLD_SIZE="1"), RankInfo.driver(4)),
    ],
)
def test_a_process_finds_its_rank(monkeypatch, size, changes, expected):
    set_torchrun_variables(monkeypatch, changes)
    assert find_rank_info(size) == expected


@pytest.mark.parametrize(
    ("size", "changes", "message"),
    [
        (2, {}, "tensor_parallel_size is 2, but torchrun started 4 processes"),
        (4, dict(RANK="4"), "RANK is 4, but it must be below WORLD_SIZE"),
        (4, dict(LOCAL_RANK="-1"), "LOCAL_RANK must be a whole number"),
    ],
)
def test_variables_that_cannot_be_right_are_refused(monkeypatch, size, changes, message):
    set_torchrun_variables(monkeypatch, changes)
    with pytest.raises(ValueError, match=message):
        find_rank_info(size)


def test_ranks_that_torchrun_restarts_ignore_the_keys_of_dead_ranks(monkeypatch):
    store = torch.distributed.HashStore()
    pids = itertools.count(1)
    monkeypatch.setattr(RankProcess, "here", lambda rank: RankProcess(rank, next(pids), "h"))

    def join(rank, timeout=60):
        rank_info = RankInfo(
            rank, world_size=3, local_rank=rank, local_world_size=3, under_torchrun=True
        )
        _, processes = rendezvous.join_group(store, rank_info, timeout=timeout)
        return processes

    with pytest.raises(RuntimeError, match="rank 1 and 2 did not join"):
        join(0, timeout=0.1)
    with pytest.raises(RuntimeError, match="rank 0 did not join"):
        join(2, timeout=0.1)
    with ThreadPoolExecutor(3) as pool:
        seen_by_driver, *seen_by_workers = pool.map(join, range(3))
    assert seen_by_workers == [seen_by_driver, seen_by_driver]
    assert {process.pid for process in seen_by_driver} == {3, 4, 5}


@pytest.fixture
def start_nodes(tiny):
    """Starts a server on two nodes, checks one reply, and returns both nodes."""
    pytest.importorskip("openai")
    with ExitStack() as stack:

        def start(*flags):
            nodes = []
            for launcher in torchrun_launchers():
                node = split_server(
                    tiny("qwen3"),
                    f"--kernels={UNCOMPILED_KERNELS}",
                    *flags,
                    launcher=launcher,
                    wait=False,
                    GLOO_SOCKET_IFNAME="lo",
                )
                nodes.append(stack.enter_context(node))
            expected = single_rank_completion(tiny("qwen3"))
            nodes[0].wait()
            reply = nodes[0].complete("Hi", extra_body=dict(ignore_eos=True))
            assert reply.choices[0].text == expected.text
            return nodes

        yield start


@pytest.mark.parametrize("victim", [exhaustive(0), 1])
def test_killing_one_node_ends_the_other(start_nodes, victim):
    nodes = start_nodes()
    all_processes = nodes[0].children() + nodes[1].children()
    for process in (nodes[victim].process, *nodes[victim].children()):
        process.kill()
    survivor = nodes[1 - victim]
    assert survivor.process.wait(120) == 1
    assert re.search(rf"turnout: error: .*rank {victim} \(pid \d+ on \S+\) died", survivor.log)
    assert_gone(all_processes)


@pytest.mark.exhaustive
def test_a_rank_that_freezes_is_ended_on_its_own_node(start_nodes):
    nodes = start_nodes("--distributed-timeout-seconds", 4)
    all_processes = nodes[0].children() + nodes[1].children()
    (frozen,) = worker_processes(nodes[1].process)
    frozen.suspend()
    for node in nodes:
        assert node.process.wait(120) == 1
        assert re.search(rf"turnout: error: .*rank 1 \(pid {frozen.pid} on \S+\) hangs", node.log)
    assert_gone(all_processes)


@pytest.mark.exhaustive
def test_a_kernel_that_fails_its_trial_on_one_node_runs_on_neither(tiny, monkeypatch, tmp_path):
    plugin = plant(monkeypatch, tmp_path, "wrong_on_rank_1")
    monkeypatch.setenv("PYTHONPATH", str(plugin.parent), prepend=os.pathsep)
    folder = tiny("llama", num_hidden_layers=1)
    command = ["-m", "turnout", "generate", folder, "-tp", "2", "--device", SHARED_DEVICE]
    command += ["--raw", "--prompt", "Hi", "--json", "--max-tokens", "12", "--ignore-eos"]
    command += ["--dtype", "float32", "--kv-cache-memory-bytes", "64M"]
    command += ["--kernels=-numba,-torch,-triton,-torch_triton"]

    driver, worker = run_on_nodes(command, tmp_path)
    assert "norm.wrong_on_rank_1 is out on rank 1: failed its trial" in driver.stderr
    expected = logprobs_of(single_rank_completion(folder, kernels="reference"))
    assert json.loads(driver.stdout)["logprobs"] == pytest.approx(expected, abs=1e-4)
    assert not worker.stdout


@pytest.mark.exhaustive
def test_a_script_goes_on_in_the_driver_alone(tiny, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(TWO_MODELS_SCRIPT)
    command = [script, tiny("qwen3"), SHARED_DEVICE, UNCOMPILED_KERNELS]
    driver, worker = run_on_nodes(command, tmp_path)
    token_ids, refusal = driver.stdout.splitlines()
    assert json.loads(token_ids) == single_rank_completion(tiny("qwen3")).token_ids
    assert "can start only one split model" in refusal
    assert not worker.stdout


def run_on_nodes(command, folder):
    """Runs a program on two nodes, and returns their results. Each has a cache of its own."""
    with ExitStack() as stack:
        nodes = []
        for index, launcher in enumerate(torchrun_launchers()):
            cache_dir = folder / f"cache{index}"
            node = subprocess.Popen(
                [sys.executable, *launcher, *command],
                env=environment(GLOO_SOCKET_IFNAME="lo", TURNOUT_CACHE_DIR=str(cache_dir)),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.callback(node.terminate)
            nodes.append(node)
        results = []
        for node in nodes:
            stdout, stderr = node.communicate(timeout=400)
            results.append(subprocess.CompletedProcess(node.args, node.returncode, stdout, stderr))
        assert [result.returncode for result in results] == [0, 0], results
        return results
