"""The trial in real child processes, with kernels that really crash, hang and stray."""

import contextlib
import itertools
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import filelock
import psutil
import pytest

from tests.support.engines import TEXTS, assert_same, greedy, small_llm
from tests.support.kernels import DEVICE
from tests.support.oracle import Oracle
from tests.support.planted import plant
from tests.support.processes import run_python
from tests.support.trials import (
    SPEC,
    fill_store,
    norm_plan,
    plan_of,
    reasons,
    run_tasks_in_process,
    stand_in_children,
    trial_of,
    warnings,
    winners,
)
from turnout import LLM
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
GPU_FAULTS = dict(
    faults_the_device="illegal memory access",
    waits_for_the_host="failed its trial: it raised",
)
TRANSIENT = "it will be tried again at the next start"


def trial_children():
    processes = psutil.Process().children()
    return [process for process in processes if "trial.worker" in " ".join(process.cmdline())]


def assert_ends_soon(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.usefixtures("engine_store")
def test_faulty_kernels_are_set_aside_and_the_same_start_generates_correctly(
    tiny, monkeypatch, tmp_path, caplog
):
    folder = tiny("llama")
    faults = dict(FAULTS)
    if DEVICE.platform.graphs and DEVICE.platform.asynchronous:
        faults |= GPU_FAULTS
    plant(monkeypatch, tmp_path, *faults)

    llm = small_llm(folder, trial=True)
    (output,) = llm.generate(TEXTS[0], greedy())
    assert_same(output, Oracle(folder).greedy(TEXTS[0], count=12, raw=True))
    plan = plan_of(llm)
    assert plan.tried
    assert all(choice.error is not None and choice.timings for choice in plan.choices)
    for provider, reason in faults.items():
        assert reason in reasons(plan)[provider]
    assert len(warnings(caplog)) == 1
    assert not trial_children()

    # Later starts go by the stored verdicts.
    monkeypatch.setattr(sys, "executable", "/no/child/can/start")
    again = plan_of(small_llm(folder, trial=True, max_num_seqs=1))
    assert again.tried
    assert again.key == plan.key
    assert reasons(again) == reasons(plan)
    refusal = r"norm=wrong is not possible \(first layer\): it failed its trial"
    with pytest.raises(ValueError, match=refusal):
        small_llm(folder, trial=True, kernels="norm=wrong")
    assert "wrong" not in winners(plan_of(small_llm(folder, trial=True, kernels="+wrong")))


def test_a_hang_costs_one_wait_for_all_specs_and_waiting_for_a_lock_is_not_stored_as_one(
    monkeypatch, tmp_path
):
    start_child = Mock(wraps=child.TrialChild)
    monkeypatch.setattr(pool, "TrialChild", start_child)
    monkeypatch.setattr(pool, "max_children", lambda platform, free_memory: 1)
    monkeypatch.setattr(pool, "_POLL_INTERVAL", 0.1)
    monkeypatch.setattr(child, "KERNEL_TIMEOUT", 1)
    specs = [replace(SPEC, size=size) for size in (8, 16, 24)]
    fill_store(lambda: trial_of(norm_plan(specs=specs, tokens=1)))

    plant(monkeypatch, tmp_path, "hangs", "waits_for_a_lock")
    with filelock.FileLock(tmp_path / "mended"):
        plan = trial_of(norm_plan(specs=specs, tokens=1)).plan
    assert len(plan.choices) == len(specs)
    for choice in plan.choices:
        rejected = dict(choice.rejected)
        assert rejected["hangs"].startswith("failed its trial: it hung for")
        assert not rejected["hangs"].endswith(TRANSIENT)
        assert rejected["waits_for_a_lock"].endswith(f"waiting for a file lock; {TRANSIENT}")
    assert start_child.call_count == 2, "one for each kernel"
    assert not trial_children()


@pytest.mark.exhaustive
def test_waiting_for_a_compiler_is_not_hanging(monkeypatch, tmp_path):
    monkeypatch.setattr(child, "KERNEL_TIMEOUT", 5)
    plant(monkeypatch, tmp_path, "compiles_for_long")
    plan = trial_of(norm_plan("compiles_for_long", tokens=1)).plan
    assert winners(plan) == {"compiles_for_long"}


@pytest.mark.exhaustive
def test_children_side_by_side_reach_the_same_verdicts_and_a_fault_that_they_cause_is_not_one(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(pool, "max_children", lambda platform, free_memory: 2)
    plant(monkeypatch, tmp_path, "no_memory_once", "segfault", "wrong")
    plan = trial_of(norm_plan(specs=[SPEC, replace(SPEC, size=8)], tokens=4)).plan
    first_words = {
        (name, (verdict.failure or "passed").split()[0])
        for (name, _), verdict in plan.verdicts.items()
    }
    assert first_words == {
        ("norm.no_memory_once", "passed"),
        ("norm.reference", "passed"),
        ("norm.segfault", "crashed"),
        ("norm.wrong", "returns"),
    }
    assert not trial_children()


@pytest.mark.exhaustive
def test_a_kill_is_a_verdict_once_it_has_come_twice(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "killed")
    assert "crashed the process (SIGKILL" in reasons(trial_of().plan)["killed"]
    assert not trial_of().ran


@pytest.mark.usefixtures("in_process")
def test_a_slow_kernel_loses_whatever_its_priority(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "slow")
    untried = norm_plan(platform=replace(DEVICE.platform, graphs=False), tokens=64)
    assert winners(untried) == {"slow"}
    plan = trial_of(untried).plan
    assert winners(plan) == {"reference"}
    assert reasons(plan)["slow"].startswith("is slower: ")


def test_a_failure_keeps_its_cause_and_only_a_lasting_one_is_stored(monkeypatch, tmp_path):
    transient_causes = dict(
        no_memory="out of memory",
        no_network="Temporary failure in name resolution>",
        compiler_killed="Killed signal terminated cc1plus)",
        download_fails="Temporary failure in name resolution)",
    )
    fill_store(lambda: trial_of(norm_plan(tokens=1)))
    plant(monkeypatch, tmp_path, *transient_causes, "compiler_refuses")
    plan = trial_of(norm_plan(tokens=1)).plan
    for provider, cause in transient_causes.items():
        assert reasons(plan)[provider].endswith(f"{cause}; {TRANSIENT}")
    assert "Unsupported gpu architecture 'sm_90a')" in reasons(plan)["compiler_refuses"]

    store = Store(plan.platform)
    eligible = plan.candidates[0].eligible
    stored_failures = [kernel.provider for kernel in eligible if store.read(kernel, SPEC).failure]
    assert stored_failures == ["compiler_refuses"]

    (tmp_path / "mended").touch()
    run_tasks_in_process(monkeypatch)
    assert winners(trial_of(norm_plan("no_memory", tokens=1)).plan) == {"no_memory"}


def test_ctrl_c_ends_the_children_and_is_not_remembered(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "interrupts")
    untried = norm_plan("interrupts", tokens=1)
    with pytest.raises(KeyboardInterrupt):
        trial_of(untried)
    assert not trial_children()

    (tmp_path / "mended").touch()
    run_tasks_in_process(monkeypatch)
    assert winners(trial_of(untried).plan) == {"interrupts"}


def test_a_parent_that_is_killed_leaves_no_child_and_no_compiler(monkeypatch, tmp_path):
    folder = plant(monkeypatch, tmp_path, "outlives").parent
    script = (
        f"import os; os.chdir({str(folder)!r})\n"
        "from tests.support.trials import norm_plan, trial_of\n"
        "trial_of(norm_plan('outlives', tokens=1))"
    )
    status = run_python("-c", script).returncode
    assert status == -9, "the child must find plugins in the current folder, as -c does"
    for pid in (tmp_path / "mended").read_text().split():
        assert_ends_soon(int(pid))


def test_a_kernel_that_the_child_cannot_find_does_not_win(monkeypatch, tmp_path):
    fill_store(lambda: trial_of(norm_plan(tokens=1)))
    file = plant(monkeypatch, tmp_path, "wrong")
    untried = norm_plan(tokens=1)
    file.write_text("PLUGIN = []")
    plan = trial_of(untried).plan
    assert winners(plan) == {"reference"}
    assert not plan.tried
    assert "could not be checked" in reasons(plan)["wrong"]


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_a_trial_that_cannot_start_is_a_warning_and_no_verdict(
    monkeypatch, tmp_path, store, caplog, python
):
    plant(monkeypatch, tmp_path, "sound")
    monkeypatch.setattr(sys, "executable", python)
    plan = trial_of().plan
    assert not plan.tried
    assert winners(plan) == {"sound"}
    assert "the trial could not finish" in warnings(caplog)[-1]
    assert not list(store.rglob("*.json"))


def test_no_compiler_is_found_by_a_real_build_and_the_warning_says_what_to_install(
    monkeypatch, tmp_path
):
    pytest.importorskip("triton")
    platform = replace(DEVICE.platform, interpreted=())
    fill_store(lambda: trial_of(norm_plan(platform=platform, tokens=1)))
    plant(monkeypatch, tmp_path, "c_stub")
    untried = norm_plan(platform=platform, tokens=1)
    with monkeypatch.context() as no_compiler:
        no_compiler.setenv("PATH", str(tmp_path))
        no_compiler.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
        no_compiler.delenv("CC", raising=False)
        plan = trial_of(untried).plan
        assert "triton finds no C compiler: install gcc" in advice.warning(plan, graphs=False)
        assert not trial_of(untried).ran
    stand_in_children(monkeypatch, itertools.repeat(0))
    assert trial_of(untried).ran, "installing one must end the verdict"


@pytest.mark.gpu
def test_a_gpu_with_no_compiler_starts_with_one_warning(tiny, tmp_path):
    variables = dict(PATH=str(tmp_path), CC="gcc", TRITON_CACHE_DIR=str(tmp_path / "triton"))
    flags = ["--prompt=Hi", "--max-tokens=2", "--json"]
    done = run_python("-m", "turnout", "generate", tiny("llama"), *flags, **variables)
    assert done.returncode == 0, done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr
    cost = "will be much slower, and no graphs are captured"
    assert f"{cost}: triton finds no C compiler: install gcc" in done.stderr


def test_a_script_with_no_main_guard_runs_once(tiny, tmp_path):
    folder = str(tiny("llama"))
    settings = dict(kv_cache_memory_bytes=1 << 24, enforce_eager=True)
    fill_store(lambda: LLM(folder, kernels="reference", **settings))
    (tmp_path / "script.py").write_text(
        "print('started')\n"
        "from turnout import LLM\n"
        f"llm = LLM({folder!r}, kernels='reference,attention=torch', **{settings!r})\n"
        "print(llm._engine.setup.plan.tried)\n"
    )
    done = run_python(tmp_path / "script.py")
    assert done.stdout == "started\nTrue\n", done.stderr
