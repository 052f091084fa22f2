"""A rank that fails, dies or hangs ends the group, is named, and leaves no process behind."""

import signal
import subprocess
import sys
import time

import pytest

from tests.support.cases import exhaustive
from tests.support.engines import greedy
from tests.support.planted import plant
from tests.support.processes import environment
from tests.support.ranks import (
    SHARED_DEVICE,
    UNCOMPILED_KERNELS,
    split_llm,
    split_server,
    worker_processes,
)
from tests.support.servers import assert_gone, eventually
from turnout.distributed.rank_info import RankProcess
from turnout.distributed.watchdog import RankHeartbeat, find_hang

KERNELS_FLAG = f"--kernels={UNCOMPILED_KERNELS}"
IGNORE_EOS = dict(ignore_eos=True)
IDLE = RankHeartbeat("idle", 9999)


def busy(seconds):
    return RankHeartbeat("busy", seconds)


def waiting(seconds):
    return RankHeartbeat("waiting", seconds)


def hang_among(heartbeats):
    processes = [RankProcess(rank, pid=10 + rank, host="h") for rank in range(3)]
    return find_hang(dict(enumerate(heartbeats)), processes, timeout=60)


@pytest.mark.parametrize(
    "heartbeats",
    [
        pytest.param([IDLE, IDLE], id="no work"),
        pytest.param([busy(61), busy(61)], id="one long layer on a CPU"),
        pytest.param([waiting(5), busy(61)], id="one rank finishes a long layer first"),
        pytest.param([waiting(9999), busy(1)], id="one rank loads from a slow disk"),
        pytest.param([waiting(119), IDLE], id="a long wait for no busy rank"),
    ],
)
def test_slow_work_is_no_hang(heartbeats):
    assert hang_among(heartbeats) is None


@pytest.mark.parametrize(
    ("heartbeats", "message"),
    [
        (
            [waiting(61), busy(1), busy(61)],
            "rank 2 (pid 12 on h) hangs: another rank has waited for it for 60",
        ),
        ([busy(61), waiting(61)], "rank 0 (pid 10 on h) hangs"),
        ([busy(600), busy(601)], "rank 1 (pid 11 on h) hangs: it has made no progress for 600 s"),
        (
            [waiting(121), IDLE],
            "a device or a link between ranks hangs: rank 0 (pid 10 on h) waited for 120",
        ),
    ],
)
def test_a_hang_is_blamed_on_the_right_rank(heartbeats, message):
    assert hang_among(heartbeats).startswith(message)


@pytest.mark.parametrize(
    ("fault", "world_size", "timeout", "message"),
    [
        (signal.SIGKILL, 4, 60, r"died \(SIGKILL\)"),
        exhaustive(signal.SIGSTOP, 2, 2, "hangs, or was cut off: it has not answered for 2 s"),
        ("hangs_on_cue", 2, 2, "hangs: another rank has waited for it for 2 s"),
        ("raises_on_cue", 2, 60, "failed: an illegal memory access"),
    ],
)
def test_a_call_raises_the_name_of_the_rank_at_fault(
    tiny, monkeypatch, tmp_path, fault, world_size, timeout, message
):
    is_planted = isinstance(fault, str)
    cue_file = tmp_path / "cue"
    if is_planted:
        monkeypatch.setenv("PLANTED_CUE", str(cue_file))
        plant(monkeypatch, tmp_path, fault)
    llm = split_llm(
        tiny("qwen3"), world_size, distributed_timeout_seconds=timeout, kernels=UNCOMPILED_KERNELS
    )
    workers = worker_processes()[1 - world_size :]
    rank = world_size // 2
    culprit = workers[rank - 1]
    if is_planted:
        cue_file.write_text(str(culprit.pid))
    else:
        culprit.send_signal(fault)

    expected = rf"^rank {rank} \(pid {culprit.pid} on \S+\) {message}"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=expected):
            llm.generate("Hi", greedy())
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize(
    ("fake_torch", "message"),
    [
        ("import os; os._exit(7)", r"died \(exit status 7\)"),
        ("raise ImportError('no libcuda')", "failed: no libcuda"),
    ],
)
def test_a_rank_that_ends_before_it_joins_is_named(
    tiny, monkeypatch, tmp_path, fake_torch, message
):
    (tmp_path / "torch.py").write_text(fake_torch)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=rf"rank 1 \(pid \d+ on \S+\) {message}"):
        split_llm(tiny("qwen3"))


def test_a_start_that_fails_leaves_no_rank(tiny):
    workers_before = worker_processes()
    with pytest.raises(ValueError, match="each rank needs"):
        split_llm(tiny("qwen3"), kv_cache_memory_bytes=1 << 50)
    assert set(worker_processes()) <= set(workers_before)


@pytest.mark.exhaustive
def test_workers_wait_for_a_driver_under_ctrl_z_and_die_with_it(tiny):
    command = [sys.executable, "-m", "turnout", "generate", tiny("qwen3"), KERNELS_FLAG]
    command += ["-tp", "2", "--device", SHARED_DEVICE, "--distributed-timeout-seconds", "2"]
    command += ["--prompt", "Hi", "--ignore-eos", "--max-tokens", "8000"]
    command += ["--no-trial", "--kv-cache-memory-bytes", "64M"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as driver:
        assert driver.stdout.read(1)
        workers = worker_processes(driver)
        driver.send_signal(signal.SIGSTOP)
        time.sleep(5)  # more than twice the timeout
        driver.send_signal(signal.SIGCONT)
        with pytest.raises(subprocess.TimeoutExpired):
            driver.wait(1)
        assert worker_processes(driver) == workers
        driver.kill()
    assert_gone(workers)


@pytest.mark.parametrize(
    ("rank", "signal_number", "timeout", "message"),
    [
        (1, signal.SIGKILL, 60, "died (SIGKILL)"),
        exhaustive(0, signal.SIGSTOP, 3, "hangs: it has not answered for 3 s"),
    ],
)
def test_the_server_fails_its_requests_and_exits(tiny, rank, signal_number, timeout, message):
    openai = pytest.importorskip("openai")
    flags = [KERNELS_FLAG, "--distributed-timeout-seconds", timeout]
    with split_server(tiny("qwen3"), *flags) as server:
        ranks = server.children()
        stream = server.complete(stream=True, max_tokens=8000, extra_body=IGNORE_EOS)
        next(stream)
        ranks[rank].send_signal(signal_number)
        with pytest.raises(openai.APIError, match=rf"rank {rank} \(pid {ranks[rank].pid} on"):
            list(stream)
        assert server.process.wait(60) == 1
        assert server.log.endswith(f"{message}\n")
        assert_gone(ranks)


@pytest.mark.exhaustive
def test_sigterm_for_one_rank_drains_the_server_and_is_named(tiny):
    pytest.importorskip("openai")
    with split_server(tiny("qwen3"), KERNELS_FLAG) as server:
        ranks = server.children()
        stream = server.complete(
            stream=True,
            stream_options=dict(include_usage=True),
            max_tokens=90,
            extra_body=IGNORE_EOS,
        )
        ranks[1].terminate()
        assert list(stream)[-1].usage.completion_tokens == 90
        assert eventually(server.process.poll) == 1
        assert f"error: rank 1 (pid {ranks[1].pid} on" in server.log
        assert server.log.endswith("got SIGTERM\n")
        assert_gone(ranks)
