"""Which device a rank takes, and what joins them."""

import threading

import pytest
import torch

from tests.support.engines import engine_of, greedy, small_llm
from tests.support.plugins import install
from tests.support.ranks import assert_alike, followers, prompts_for, split_llm
from turnout.distributed.devices import detect_for, devices_found, open_for
from turnout.distributed.rank_info import RankInfo
from turnout.platforms.backends import detect

THREE_CARDS = """
    from dataclasses import replace
    from turnout.dispatch import Backend, Device
    from turnout.platforms.presets import PRESETS

    find = lambda index: replace(PRESETS["xpu"], index=index or 0) if (index or 0) < 3 else None
    PLUGIN = Backend(name="cards", detect=find, open=Device)
"""
# NCCL refuses two ranks on one GPU, unless it takes them for two machines. It then sums over sockets.
AS_TWO_MACHINES = """
    import os
    from turnout.dispatch import Backend
    from turnout.platforms.backends import _detect_cuda
    from turnout.platforms.device import CudaDevice

    class Apart(CudaDevice):
        identity = str(os.getpid())

    os.environ.update(NCCL_HOSTID=Apart.identity, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    PLUGIN = Backend(name="apart", detect=_detect_cuda, open=Apart)
"""


def test_a_rank_takes_the_device_of_its_number_on_its_machine(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, THREE_CARDS, "turnout.platforms")
    place, whole = RankInfo(5, 6, 2, 3, launched=True), detect("cards").memory
    found = [detect_for(place, device, ()) for device in ("auto", "cards", "cards:1")]
    assert [(each.index, each.memory) for each in found] == [(2, whole), (2, whole), (1, whole)]


def test_a_launcher_may_show_each_rank_only_its_own_device(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, THREE_CARDS.replace("< 3", "< 1"), "turnout.platforms")
    platform = detect_for(place := RankInfo(5, 8, 5, 8, launched=True), "auto", ())
    assert (platform.index, devices_found(place, "auto", platform)) == (0, 8)
    assert devices_found(RankInfo.first(8), "auto", platform) == 1


def test_more_ranks_than_devices_are_refused_with_the_sizes_that_fit(tiny, monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, THREE_CARDS, "turnout.platforms")
    with pytest.raises(
        ValueError, match=r"puts 4 ranks .* devices for 3: alone, it can run a size of 1 or 2\."
    ):
        small_llm(tiny("qwen3"), tensor_parallel_size=4)


def test_ranks_share_out_a_cpu_s_threads_and_leave_the_program_its_own():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    try:
        with open_for(RankInfo.first(2), detect_for(RankInfo.first(2), "cpu", ())).current():
            assert torch.get_num_threads() == 3
        assert torch.get_num_threads() == 6
    finally:
        torch.set_num_threads(before)


def test_bench_compare_refuses_a_split_model(tiny, turnout):
    status, _, errors = turnout(
        "bench", "compare", tiny("qwen3"), "-tp", 2, "--a", "default", "--b", "reference"
    )
    assert (status, "runs on one rank" in errors) == (1, True)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "frozen"), [("gpt_oss", False), ("qwen3_vl", True)])
def test_nccl_sums_inside_graphs_and_lets_go(tiny, monkeypatch, tmp_path, family, frozen):
    device = "cuda"
    if torch.cuda.device_count() == 1:
        install(monkeypatch, tmp_path, AS_TWO_MACHINES, "turnout.platforms")
        device = "apart:0"
    prompts, params = prompts_for(family), greedy(prompt_logprobs=0)
    llm = split_llm(tiny(family), device=device, distributed_timeout_seconds=10)
    assert engine_of(llm).runner.runner.graphs
    assert_alike(
        llm.generate(prompts, params),
        small_llm(tiny(family), device="cuda").generate(prompts, params),
    )
    if frozen:
        followers()[-1].suspend()
        with pytest.raises(RuntimeError, match=r"rank 1 .* hangs"):
            llm.generate(prompts, params)
    llm._engine.worker.group.close()
    assert "turnout-abort" not in [each.name for each in threading.enumerate()]
    assert torch.ones(1, device="cuda").item() == 1
