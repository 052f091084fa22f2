"""A rank that fails, dies or hangs ends the group, is named, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.cases import exhaustive
from tests.support.engines import greedy
from tests.support.planted import plant
from tests.support.processes import environment
from tests.support.ranks import SHARED, followers, split_llm, split_server
from tests.support.servers import assert_gone, eventually
from turnout.distributed.rank_info import RankProcess
from turnout.distributed.watchdog import RankHeartbeat as Heartbeat
from turnout.distributed.watchdog import find_hang

ENDLESS = dict(max_tokens=8000, extra_body=dict(ignore_eos=True))
IDLE, BUSY, LONG_BUSY = Heartbeat("idle", 9999), Heartbeat("busy", 1), Heartbeat("busy", 61)


@pytest.mark.parametrize(
    ("pulses", "verdict"),
    [
        ([IDLE, IDLE], None),
        ([LONG_BUSY, LONG_BUSY], None),  # one long layer on a CPU
        ([Heartbeat("waiting", 5), LONG_BUSY], None),
        ([Heartbeat("waiting", 9999), BUSY], None),  # which loads from a slow disk
        (
            [Heartbeat("waiting", 61), BUSY, LONG_BUSY],
            "rank 2 (pid 12 on h) hangs: another rank has waited for it for 60",
        ),
        ([LONG_BUSY, Heartbeat("waiting", 61)], "rank 0 (pid 10 on h) hangs"),
        (
            [Heartbeat("busy", 600), Heartbeat("busy", 601)],
            "rank 1 (pid 11 on h) hangs: it has made no progress for 600 s",
        ),
        ([Heartbeat("waiting", 119), IDLE], None),
        (
            [Heartbeat("waiting", 121), IDLE],
            "a device or a link between ranks hangs: rank 0 (pid 10 on h) waited for 120",
        ),
    ],
)
def test_slow_work_is_told_from_a_hang(pulses, verdict):
    found = find_hang(
        dict(enumerate(pulses)), [RankProcess(rank, 10 + rank, "h") for rank in range(3)], 60
    )
    assert found == verdict or found.startswith(verdict)


@pytest.fixture
def cue(monkeypatch, tmp_path):
    monkeypatch.setenv("PLANTED_CUE", str(tmp_path / "cue"))
    return lambda process: (tmp_path / "cue").write_text(str(process.pid))


@pytest.mark.parametrize(
    ("fault", "count", "told"),
    [
        (signal.SIGKILL, 4, r"died \(SIGKILL\)"),
        exhaustive(signal.SIGSTOP, 2, "hangs, or was cut off: it has not answered for 3 s"),
        ("hangs_on_cue", 2, "hangs: another rank has waited for it for 3 s"),
        ("raises_on_cue", 2, "failed: an illegal memory access"),
    ],
)
def test_a_call_raises_the_name_of_the_rank_at_fault(
    tiny, monkeypatch, tmp_path, cue, fault, count, told
):
    if isinstance(fault, str):
        plant(monkeypatch, tmp_path, fault)
    llm = split_llm(tiny("qwen3"), count, distributed_timeout_seconds=60 if count > 2 else 3)
    others = followers()[1 - count :]
    culprit = others[count // 2 - 1]
    cue(culprit) if isinstance(fault, str) else culprit.send_signal(fault)
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=rf"^rank {count // 2} \(pid {culprit.pid} on \S+\) {told}"
        ):
            llm.generate("Hi", greedy())
    assert not any(each.is_running() for each in others)


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("import os; os._exit(7)", r"died \(exit status 7\)"),
        ("raise ImportError('no libcuda')", "failed: no libcuda"),
    ],
)
def test_a_rank_that_ends_before_it_joins_is_named(tiny, monkeypatch, tmp_path, source, told):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=rf"rank 1 \(pid \d+ on \S+\) {told}"):
        split_llm(tiny("qwen3"))


def test_a_start_that_fails_leaves_no_rank(tiny):
    before = followers()
    with pytest.raises(ValueError, match="each rank needs"):
        split_llm(tiny("qwen3"), kv_cache_memory_bytes=1 << 50)
    assert set(followers()) <= set(before)


@pytest.mark.exhaustive
def test_the_others_rest_with_a_program_under_ctrl_z_and_end_with_it(tiny):
    command = [
        sys.executable,
        "-m",
        "turnout",
        "generate",
        tiny("qwen3"),
        "-tp",
        "2",
        "--device",
        SHARED,
        "--no-trial",
    ]
    command += "--prompt Hi --ignore-eos --max-tokens 8000 --kv-cache-memory-bytes 64M".split()  # noqa: SIM905
    command += ["--distributed-timeout-seconds", "2"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as program:
        assert program.stdout.read(1)
        others = followers(program)
        program.send_signal(signal.SIGSTOP)
        time.sleep(5)
        program.send_signal(signal.SIGCONT)
        with pytest.raises(subprocess.TimeoutExpired):
            program.wait(1)
        assert others == followers(program)
        program.kill()
    assert_gone(others)


@pytest.mark.parametrize(
    ("rank", "number", "told"),
    [
        (1, signal.SIGKILL, "died (SIGKILL)"),
        exhaustive(0, signal.SIGSTOP, "hangs: it has not answered for 3 s"),
    ],
)
def test_the_server_fails_its_requests_and_exits(tiny, rank, number, told):
    openai = pytest.importorskip("openai")
    with split_server(tiny("qwen3"), "--distributed-timeout-seconds", 60 if rank else 3) as server:
        ranks, stream = server.children(), server.complete(stream=True, **ENDLESS)
        next(stream)
        os.kill(ranks[rank].pid, number)
        with pytest.raises(openai.APIError, match=rf"rank {rank} \(pid {ranks[rank].pid} on"):
            list(stream)
        assert server.process.wait(60) == 1
        assert server.log.endswith(f"{told}\n")
        assert_gone(ranks)


@pytest.mark.exhaustive
def test_sigterm_for_one_rank_drains_the_server_and_is_named(tiny):
    pytest.importorskip("openai")
    with split_server(tiny("qwen3")) as server:
        ranks = server.children()
        stream = server.complete(
            stream=True, stream_options=dict(include_usage=True), **ENDLESS | dict(max_tokens=90)
        )
        ranks[1].terminate()
        assert list(stream)[-1].usage.completion_tokens == 90
        assert eventually(server.process.poll) == 1
        assert f"error: rank 1 (pid {ranks[1].pid} on" in server.log
        assert server.log.endswith("got SIGTERM\n")
        assert_gone(ranks)
