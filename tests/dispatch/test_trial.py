"""The trial in real child processes, with kernels that really crash, hang and stray."""

import contextlib
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import filelock
import psutil
import pytest

from tests.support.cases import exhaustive
from tests.support.engines import TEXTS, assert_same, greedy, small_llm
from tests.support.kernels import DEVICE
from tests.support.oracle import Oracle
from tests.support.planted import plant
from tests.support.processes import run_python
from tests.support.trials import SPEC, declared, plan_of, reasons, tried, warnings, winners
from turnout.dispatch import advice
from turnout.dispatch.trial import child, pool
from turnout.dispatch.trial.store import Store

pytestmark = pytest.mark.usefixtures("store")
FAULTS = dict(
    raises="failed its trial: it raised RuntimeError: no kernel image is available",
    wrong="failed its trial: it returns wrong numbers: an error of 0.05, where",
    wrong_when_large="failed its trial: it returns wrong numbers",
    wrong_when_few="failed its trial: it returns wrong numbers",
    out_of_bounds="failed its trial: it writes outside its output",
    segfault="failed its trial: it crashed the process (SIGSEGV",
    exits="failed its trial: it crashed the process (exit status 0",
)
ON_A_GPU = dict(
    faults_the_device="illegal memory access",
    waits_for_the_host="failed its trial: it raised",
)


def children():
    return [
        each for each in psutil.Process().children() if "trial.worker" in " ".join(each.cmdline())
    ]


@pytest.mark.parametrize(
    "names", [("wrong", "segfault"), exhaustive(tuple(FAULTS))], ids=["two", "all"]
)
def test_faulty_kernels_are_set_aside_and_the_same_start_generates_correctly(
    tiny, monkeypatch, tmp_path, caplog, names
):
    faults = {name: FAULTS[name] for name in names} | (
        ON_A_GPU if DEVICE.platform.graphs and DEVICE.platform.asynchronous else {}
    )
    plant(monkeypatch, tmp_path, *faults)
    llm = small_llm(tiny("llama"), trial=True)
    assert_same(
        llm.generate(TEXTS[0], greedy())[0],
        Oracle(tiny("llama")).greedy(TEXTS[0], count=12, raw=True),
    )
    plan = plan_of(llm)
    assert plan.tried
    assert all(choice.error is not None and choice.timings for choice in plan.choices)
    for provider, reason in faults.items():
        assert reason in reasons(plan)[provider]
    assert len(warnings(caplog)) == 1
    assert not children()

    monkeypatch.setattr(sys, "executable", "/no/child/can/start")
    again = plan_of(small_llm(tiny("llama"), trial=True, max_num_seqs=1))
    assert (again.tried, again.key, reasons(again)) == (True, plan.key, reasons(plan))
    with pytest.raises(
        ValueError, match=r"norm=wrong is not possible \(first layer\): it failed its trial"
    ):
        small_llm(tiny("llama"), trial=True, kernels="norm=wrong")
    assert "wrong" not in winners(plan_of(small_llm(tiny("llama"), trial=True, kernels="+wrong")))


def test_a_kernel_that_hangs_is_ended_and_costs_one_wait_for_all_its_specs(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "PATIENCE", 3)
    monkeypatch.setattr(pool, "max_children", lambda platform, free: 1)
    monkeypatch.setattr(pool, "Child", started := Mock(wraps=child.Child))
    plant(monkeypatch, tmp_path, "hangs")
    plan, _ = tried(declared(specs=[replace(SPEC, size=size) for size in (8, 16, 24)]))
    assert [dict(each.rejected)["hangs"][:29] for each in plan.choices] == [
        "failed its trial: it hung for"
    ] * 3
    assert started.call_count == 2
    assert not children()


@pytest.mark.exhaustive
def test_waiting_for_a_compiler_is_not_hanging(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "PATIENCE", 5)
    plant(monkeypatch, tmp_path, "compiles_for_long")
    assert winners(tried(declared("compiles_for_long"))[0]) == {"compiles_for_long"}


@pytest.mark.exhaustive
def test_children_side_by_side_reach_the_same_verdicts_and_a_fault_that_they_cause_is_not_one(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(pool, "max_children", lambda platform, free: 2)
    plant(monkeypatch, tmp_path, "no_memory_once", "segfault", "wrong")
    plan, _ = tried(declared(specs=[SPEC, replace(SPEC, size=8)], tokens=4))
    failures = {(name, (verdict.failure or "")[:7]) for (name, _), verdict in plan.verdicts.items()}
    expected = dict(no_memory_once="", reference="", segfault="crashed", wrong="returns")
    assert failures == {(f"norm.{provider}", start) for provider, start in expected.items()}
    assert not children()


@pytest.mark.exhaustive
def test_a_kill_is_a_verdict_once_it_has_come_twice(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "killed")
    assert "crashed the process (SIGKILL" in reasons(tried()[0])["killed"]
    assert not tried()[1]


def test_a_slow_kernel_loses_whatever_its_priority(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "slow")
    assert winners(declared()) == {"slow"}
    plan = tried(declared(platform=replace(DEVICE.platform, graphs=False)))[0]
    assert winners(plan) == {"reference"}
    assert reasons(plan)["slow"].startswith("is slower: ")


def test_lack_of_memory_or_of_a_network_is_not_remembered(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "no_memory", "no_network")
    plan, _ = tried()
    assert reasons(plan)["no_network"].endswith("it will be tried again at the next start")
    assert reasons(plan)["no_memory"].endswith(
        "out of memory; it will be tried again at the next start"
    )
    (tmp_path / "mended").touch()
    assert winners(tried(declared("no_memory"))[0]) == {"no_memory"}


def test_a_build_s_cause_is_kept_and_only_a_lasting_one_is_stored(monkeypatch, tmp_path):
    causes = dict(
        compiler_killed="Killed signal terminated cc1plus); it will be tried again at the next start",
        download_fails="Temporary failure in name resolution); it will be tried again at the next start",
        compiler_refuses="Unsupported gpu architecture 'sm_90a')",
    )
    plant(monkeypatch, tmp_path, *causes)
    plan, _ = tried(declared(tokens=1))
    for provider, cause in causes.items():
        assert cause in reasons(plan)[provider]
    store = Store(plan.platform)
    stored = [
        kernel.provider
        for kernel in plan.candidates[0].eligible
        if store.read(kernel, SPEC).failure
    ]
    assert stored == ["compiler_refuses"]


def test_waiting_for_another_process_s_lock_is_not_stored_as_a_hang(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "PATIENCE", 2)
    plant(monkeypatch, tmp_path, "waits_for_a_lock")
    with filelock.FileLock(tmp_path / "mended"):
        plan, _ = tried(declared(tokens=1))
    assert reasons(plan)["waits_for_a_lock"].endswith(
        "waiting for a file lock; it will be tried again at the next start"
    )


def test_ctrl_c_ends_the_children_and_is_not_remembered(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "interrupts")
    with pytest.raises(KeyboardInterrupt):
        tried(declared("interrupts", tokens=1))
    assert not children()
    (tmp_path / "mended").touch()
    assert winners(tried(declared("interrupts"))[0]) == {"interrupts"}


def test_a_parent_that_is_killed_leaves_no_child_and_no_compiler(monkeypatch, tmp_path):
    folder = plant(monkeypatch, tmp_path, "outlives").parent
    script = f"import os; os.chdir({str(folder)!r}); from tests.support.trials import *"
    script += "; tried(declared('outlives', tokens=1))"
    assert run_python("-c", script).returncode == -9, (
        "the child must find plugins in the current folder, as -c does"
    )
    for pid in map(int, (tmp_path / "mended").read_text().split()):
        with contextlib.suppress(psutil.NoSuchProcess):
            for _ in range(300):
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.1)
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_kernel_that_the_child_cannot_find_does_not_win(monkeypatch, tmp_path):
    file = plant(monkeypatch, tmp_path, "wrong")
    plan = declared()
    file.write_text("PLUGIN = []")
    plan, _ = tried(plan)
    assert (winners(plan), plan.tried) == ({"reference"}, False)
    assert "could not be checked" in reasons(plan)["wrong"]


def test_a_trial_that_cannot_start_is_a_warning_and_no_verdict(
    monkeypatch, tmp_path, store, caplog
):
    plant(monkeypatch, tmp_path, "sound")
    for program in ("/no/such/python", "/bin/false"):
        monkeypatch.setattr(sys, "executable", program)
        plan, _ = tried()
        assert (plan.tried, winners(plan)) == (False, {"sound"})
        assert "the trial could not finish" in warnings(caplog)[-1]
    assert not list(store.rglob("*.json"))


def test_no_compiler_is_found_by_a_real_build_and_the_warning_says_what_to_install(
    monkeypatch, tmp_path
):
    pytest.importorskip("triton")
    plant(monkeypatch, tmp_path, "c_stub")
    platform = replace(DEVICE.platform, interpreted=())
    with monkeypatch.context() as slim:
        slim.setenv("PATH", str(tmp_path))
        slim.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
        slim.delenv("CC", raising=False)
        plan, _ = tried(declared(platform=platform))
        assert "triton finds no C compiler: install gcc" in advice.warning(plan, graphs=False)
    assert tried(declared(platform=platform))[1], "installing one must end the verdict"


@pytest.mark.gpu
def test_a_gpu_with_no_compiler_starts_with_one_warning(tiny, tmp_path):
    variables = dict(PATH=str(tmp_path), CC="gcc", TRITON_CACHE_DIR=str(tmp_path / "triton"))
    done = run_python(
        "-m",
        "turnout",
        "generate",
        tiny("llama"),
        "--prompt=Hi",
        "--max-tokens=2",
        "--json",
        **variables,
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert (
        "will be much slower, and no graphs are captured: triton finds no C compiler: install gcc"
        in done.stderr
    )


def test_a_script_with_no_main_guard_runs_once(tiny, tmp_path):
    (tmp_path / "script.py").write_text(
        "print('started')\n"
        "from turnout import LLM\n"
        f"llm = LLM({str(tiny('llama'))!r}, kernels='reference,attention=torch', kv_cache_memory_bytes=1 << 24)\n"
        "print(llm._engine.setup.plan.tried)\n"
    )
    done = run_python(tmp_path / "script.py")
    assert done.stdout == "started\nTrue\n", done.stderr
