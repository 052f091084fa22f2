"""Which device each rank takes, and the NCCL backend that joins GPUs."""

import threading

import pytest
import torch

from tests.support.engines import engine_of, greedy, small_llm
from tests.support.plugins import install
from tests.support.ranks import assert_alike, prompts_for, split_llm, worker_processes
from turnout.distributed.devices import count_local_devices, detect_rank_platform, open_rank_device
from turnout.distributed.rank_info import RankInfo
from turnout.platforms.backends import detect

THREE_CARDS = """
    from dataclasses import replace
    from turnout.dispatch import Backend, Device
    from turnout.platforms.presets import PRESETS

    find = lambda index: replace(PRESETS["xpu"], index=index or 0) if (index or 0) < 3 else None
    PLUGIN = Backend(name="cards", detect=find, open=Device)
"""
# NCCL refuses two ranks on one GPU unless it takes them for two machines, and then uses sockets.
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


def test_a_rank_takes_the_device_of_its_local_rank(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, THREE_CARDS, "turnout.platforms")
    rank_info = RankInfo(
        rank=5, world_size=6, local_rank=2, local_world_size=3, under_torchrun=True
    )
    for device, index in (("auto", 2), ("cards", 2), ("cards:1", 1)):
        platform = detect_rank_platform(rank_info, device, ())
        assert platform.index == index
        assert platform.memory == detect("cards").memory


def test_a_launcher_may_show_each_rank_only_its_own_device(monkeypatch, tmp_path):
    one_card = THREE_CARDS.replace("< 3", "< 1")
    install(monkeypatch, tmp_path, one_card, "turnout.platforms")
    rank_info = RankInfo(
        rank=5, world_size=8, local_rank=5, local_world_size=8, under_torchrun=True
    )
    platform = detect_rank_platform(rank_info, "auto", ())
    assert platform.index == 0
    assert count_local_devices(rank_info, "auto", platform) == 8
    assert count_local_devices(RankInfo.driver(8), "auto", platform) == 1


def test_more_ranks_than_devices_are_refused_with_the_sizes_that_fit(tiny, monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, THREE_CARDS, "turnout.platforms")
    message = r"puts 4 ranks .* devices for 3: alone, it can run a size of 1 or 2\."
    with pytest.raises(ValueError, match=message):
        small_llm(tiny("qwen3"), tensor_parallel_size=4)


def test_ranks_divide_a_cpu_s_threads_and_restore_the_program_s_number():
    num_threads = torch.get_num_threads()
    torch.set_num_threads(6)
    try:
        rank_info = RankInfo.driver(2)
        device = open_rank_device(rank_info, detect_rank_platform(rank_info, "cpu", ()))
        with device.current():
            assert torch.get_num_threads() == 3
        assert torch.get_num_threads() == 6
    finally:
        torch.set_num_threads(num_threads)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "freeze"), [("gpt_oss", False), ("qwen3_vl", True)])
def test_nccl_all_reduces_inside_graphs_and_aborts_cleanly(
    tiny, monkeypatch, tmp_path, family, freeze
):
    device = "cuda"
    if torch.cuda.device_count() == 1:
        install(monkeypatch, tmp_path, AS_TWO_MACHINES, "turnout.platforms")
        device = "apart:0"
    prompts = prompts_for(family)
    params = greedy(prompt_logprobs=0)
    llm = split_llm(tiny(family), device=device, distributed_timeout_seconds=10)
    assert engine_of(llm).runner.runner.graphs
    outputs = llm.generate(prompts, params)
    assert_alike(outputs, small_llm(tiny(family), device="cuda").generate(prompts, params))
    if freeze:
        worker_processes()[-1].suspend()
        with pytest.raises(RuntimeError, match=r"rank 1 .* hangs"):
            llm.generate(prompts, params)
    llm._engine.worker.group.close()
    assert "turnout-abort" not in [thread.name for thread in threading.enumerate()]
    assert torch.ones(1, device="cuda").item() == 1
