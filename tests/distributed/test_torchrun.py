"""Two torchrun nodes, on loopback."""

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
from tests.support.ranks import SHARED, followers, split_server, torchrun_nodes
from tests.support.servers import assert_gone
from turnout.distributed import rendezvous
from turnout.distributed.rank_info import RankInfo, RankProcess, find_rank_info

LAUNCHED = dict(
    RANK="3",
    WORLD_SIZE="4",
    LOCAL_RANK="1",
    LOCAL_WORLD_SIZE="2",
    MASTER_ADDR="127.0.0.1",
    MASTER_PORT="1",
)
SCRIPT = """
import json, sys
from tests.support.engines import greedy, logprobs_of, small_llm
settings = dict(tensor_parallel_size=2, device=sys.argv[2])
llm = small_llm(sys.argv[1], **settings)
print(json.dumps(llm.generate("Hi", greedy())[0].outputs[0].token_ids))
try:
    small_llm(sys.argv[1], **settings)
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("count", "changes", "expected"),
    [
        (4, {}, RankInfo(3, 4, 1, 2, launched=True)),
        (1, {}, RankInfo.first(1)),
        (4, dict(MASTER_ADDR=""), RankInfo.first(4)),
        (4, dict(RANK="0", WORLD_SIZE="1"), RankInfo.first(4)),
        (2, {}, "tensor_parallel_size is 2, but torchrun started 4 processes"),
        (4, dict(RANK="4"), "RANK is 4, but it must be below WORLD_SIZE"),
        (4, dict(LOCAL_RANK="-1"), "LOCAL_RANK must be a whole number"),
    ],
)
def test_a_process_finds_its_place(monkeypatch, count, changes, expected):
    for name, value in (LAUNCHED | changes).items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            find_rank_info(count)
    else:
        assert find_rank_info(count) == expected


def test_ranks_that_torchrun_restarts_do_not_meet_the_dead(monkeypatch):
    store, pids = torch.distributed.HashStore(), itertools.count(1)
    monkeypatch.setattr(RankProcess, "here", lambda rank: RankProcess(rank, next(pids), "h"))

    def join(rank, timeout=60):
        return rendezvous.join_group(store, RankInfo(rank, 3, rank, 3, launched=True), (), timeout)[1]

    with monkeypatch.context() as patch:
        for rank, missing in ((0, "1 and 2"), (2, "0")):
            with pytest.raises(RuntimeError, match=f"rank {missing} did not join"):
                join(rank, 0.1)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(join, range(3))
    assert (others, {each.pid for each in first}) == ([first, first], {3, 4, 5})


@pytest.fixture
def nodes(tiny):
    pytest.importorskip("openai")
    with ExitStack() as stack:

        def start(*flags, **variables):
            options = dict(wait=False, GLOO_SOCKET_IFNAME="lo", **variables)
            both = [
                split_server(tiny("qwen3"), *flags, launcher=each, **options)
                for each in torchrun_nodes()
            ]
            first, _ = map(stack.enter_context, both)
            first.wait()
            wanted = small_llm(tiny("qwen3")).generate("Hi", greedy())[0].outputs[0].text
            assert first.complete("Hi", extra_body=dict(ignore_eos=True)).choices[0].text == wanted
            return both

        yield start


@pytest.mark.parametrize("victim", [exhaustive(0), 1])
def test_killing_one_node_ends_the_other(nodes, victim):
    both = nodes()
    survivor, everyone = both[1 - victim], [child for node in both for child in node.children()]
    for process in (both[victim].process, *both[victim].children()):
        process.kill()
    assert survivor.process.wait(120) == 1
    assert re.search(rf"turnout: error: .*rank {victim} \(pid \d+ on \S+\) died", survivor.log)
    assert_gone(everyone)


@pytest.mark.exhaustive
def test_a_rank_that_freezes_is_ended_on_its_own_node(nodes):
    both = nodes("--distributed-timeout-seconds", 4)
    everyone, (frozen,) = (
        [child for node in both for child in node.children()],
        followers(both[1].process),
    )
    frozen.suspend()
    for node in both:
        assert node.process.wait(120) == 1
        assert re.search(rf"turnout: error: .*rank 1 \(pid {frozen.pid} on \S+\) hangs", node.log)
    assert_gone(everyone)


@pytest.mark.exhaustive
def test_a_kernel_that_fails_its_trial_on_one_node_runs_on_neither(tiny, monkeypatch, tmp_path):
    plugin, settings = (
        plant(monkeypatch, tmp_path, "wrong_on_rank_1"),
        "-numba,-torch,-triton,-torch_triton",
    )
    command = [
        "-m",
        "turnout",
        "generate",
        tiny("llama", num_hidden_layers=1),
        "--raw",
        "--prompt",
        "Hi",
        "--json",
    ]
    command += [
        "-tp",
        "2",
        "--device",
        SHARED,
        "--dtype",
        "float32",
        "--max-tokens",
        "12",
        "--ignore-eos",
    ]
    command += [f"--kernels={settings}", "--kv-cache-memory-bytes", "64M"]
    monkeypatch.setenv("PYTHONPATH", str(plugin.parent), prepend=os.pathsep)
    (out, errors), (other_out, _) = run_on_nodes(command, tmp_path)
    assert "norm.wrong_on_rank_1 is out on rank 1: failed its trial" in errors
    wanted = (
        small_llm(tiny("llama", num_hidden_layers=1), kernels="reference")
        .generate("Hi", greedy())[0]
        .outputs[0]
    )
    assert json.loads(out)["logprobs"] == pytest.approx(logprobs_of(wanted), abs=1e-4)
    assert not other_out


@pytest.mark.exhaustive
def test_a_script_goes_on_in_the_first_process_alone(tiny, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (out, _), (other_out, _) = run_on_nodes(
        [tmp_path / "script.py", tiny("qwen3"), SHARED], tmp_path
    )
    tokens, refusal = out.splitlines()
    assert (
        json.loads(tokens)
        == small_llm(tiny("qwen3")).generate("Hi", greedy())[0].outputs[0].token_ids
    )
    assert "can start only one split model" in refusal
    assert not other_out


def run_on_nodes(command, folder):
    """Each node's output and errors. As two machines would, they have a cache each."""
    with ExitStack() as stack:
        both = []
        for node, launcher in enumerate(torchrun_nodes()):
            variables = environment(
                GLOO_SOCKET_IFNAME="lo", TURNOUT_CACHE_DIR=str(folder / f"cache{node}")
            )
            pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            both.append(
                subprocess.Popen([sys.executable, *launcher, *command], env=variables, **pipes)
            )
            stack.callback(both[-1].terminate)
        results = [node.communicate(timeout=400) for node in both]
        assert [node.returncode for node in both] == [0, 0], results
        return results
