"""Verdicts are kept, found again, and never stop a start."""

import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.kernels import DEVICE
from tests.support.planted import plant
from tests.support.plugins import install
from tests.support.trials import SPEC, norm_plan, reasons, trial_of, warnings, winners
from turnout.dispatch import disk_cache, hashing
from turnout.dispatch.trial.store import Store
from turnout.dispatch.verdict import Timing, Verdict

pytestmark = pytest.mark.usefixtures("store")

PLATFORM = DEVICE.platform
PASSED = Verdict(errors={1: 1e-7}, timings={1: Timing(2.5, 0.01, 1.0)})


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """A plugin's kernel that is correct."""
    plant(monkeypatch, tmp_path, "sound")
    return norm_plan().choices[0].kernel


@pytest.mark.usefixtures("in_process")
def test_a_moved_folder_hits_and_other_choices_change_the_key(kernel, monkeypatch, tmp_path, store):
    first = trial_of()
    assert first.ran
    with_plugin = trial_of(norm_plan("+sound"))
    with_reference = trial_of(norm_plan("+reference"))
    assert not with_plugin.ran
    assert not with_reference.ran
    assert with_plugin.plan.key != with_reference.plan.key

    shutil.copytree(store, tmp_path / "home" / ".cache" / "turnout")
    monkeypatch.delenv("TURNOUT_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    moved = trial_of()
    assert not moved.ran
    assert moved.plan.key == first.plan.key
    assert trial_of(norm_plan(tokens=2048)).ran, "a larger batch has not been checked"


@pytest.mark.parametrize(
    "change",
    [
        dict(name="other"),
        dict(arch="other"),
        dict(details="driver 2"),
        dict(libraries={"torch": "2.99"}),
    ],
    ids=str,
)
def test_another_device_or_version_misses(kernel, change):
    Store(PLATFORM).write(kernel, SPEC, PASSED)
    equivalent = replace(PLATFORM, index=3, libraries={**PLATFORM.libraries, "unused": "1"})
    different = replace(PLATFORM, **change)
    assert Store(equivalent).read(kernel, SPEC) == PASSED
    assert Store(different).read(kernel, SPEC) == Verdict()
    assert Store(PLATFORM).read(kernel, replace(SPEC, size=97)) == Verdict()
    assert norm_plan(platform=different).key != norm_plan().key


def test_changed_source_misses(monkeypatch, tmp_path):
    source = plant(monkeypatch, tmp_path, "sound")
    kernel = norm_plan().choices[0].kernel
    key = norm_plan().key
    Store(PLATFORM).write(kernel, SPEC, PASSED)
    source.write_text(source.read_text() + "# changed\n")
    hashing.source_hash.cache_clear()  # as in the next process
    assert Store(PLATFORM).read(kernel, SPEC) == Verdict()
    assert norm_plan().key != key


def test_a_change_anywhere_in_a_plugin_s_package_or_in_its_version_misses(monkeypatch, tmp_path):
    module = plant(monkeypatch, tmp_path, "sound")
    package = module.with_suffix("")
    (package / "inner").mkdir(parents=True)
    module.rename(package / "inner" / "__init__.py")
    (info,) = module.parent.glob("*.dist-info")
    entry_points = f"[turnout.kernels]\nnested = {package.name}.inner:PLUGIN"
    (info / "entry_points.txt").write_text(entry_points)

    changes = [
        (package / "code.py", "a = 1"),
        (package / "code.py", "a = 2"),
        (info / "METADATA", "Name: a\nVersion: 2"),
    ]
    keys = set()
    for file, text in changes:
        file.write_text(text)
        hashing.source_hash.cache_clear()
        plan = norm_plan()
        kernel = plan.choices[0].kernel
        assert Store(PLATFORM).read(kernel, SPEC) == Verdict()
        Store(PLATFORM).write(kernel, SPEC, PASSED)
        keys.add(plan.key)
    assert len(keys) == len(changes)


@pytest.mark.usefixtures("in_process")
def test_a_failure_stands_until_a_package_is_installed_or_the_user_retries(
    kernel, monkeypatch, tmp_path
):
    untried = norm_plan(tokens=1)
    Store(PLATFORM).write(kernel, SPEC, Verdict("raised ImportError"))
    reason = reasons(trial_of(untried).plan)["sound"]
    assert reason.endswith("it raised ImportError; `turnout explain --retry` tries it again")
    with monkeypatch.context() as later:
        install(later, tmp_path, "PLUGIN = []")
        assert Store(PLATFORM).read(kernel, SPEC) == Verdict()
    assert trial_of(untried, retry=True).plan.verdicts["norm.sound", SPEC].errors


@pytest.mark.usefixtures("in_process")
def test_a_failure_at_a_large_batch_does_not_hold_against_smaller_ones(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "wrong_when_large")
    small = norm_plan("+wrong_when_large", tokens=512)
    large = norm_plan("+wrong_when_large", tokens=2048)
    first = trial_of(small).plan
    assert winners(first) == {"wrong_when_large"}
    assert "is allowed, at 2048 tokens;" in reasons(trial_of(large).plan)["wrong_when_large"]

    small_again = trial_of(small)
    assert not small_again.ran
    assert small_again.plan.key == first.key
    large_again = trial_of(large)
    assert not large_again.ran
    assert winners(large_again.plan) == {"reference"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\udcff\x00",
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: json.dumps(json.loads(text) | dict(version=2)),
        lambda text: json.dumps(json.loads(text) | dict(key="another's")),
        lambda text: json.dumps(json.loads(text) | dict(errors=None)),
        lambda text: json.dumps(json.loads(text) | dict(failure=7)),
        lambda text: json.dumps(json.loads(text) | dict(failed_at=None)),
        lambda text: text.replace("2.5", "NaN"),
        lambda text: text.replace("2.5", "0"),
        lambda text: text.replace("2.5", "9" * 400),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(kernel, store, damage):
    Store(PLATFORM).write(kernel, SPEC, PASSED)
    (entry,) = store.rglob("*.json")
    assert json.loads(entry.read_text())["version"] == 1
    entry.write_text(damage(entry.read_text()), errors="surrogateescape")
    (entry.parent / ".left-by-a-dead-process").touch()
    assert Store(PLATFORM).read(kernel, SPEC) == Verdict()
    Store(PLATFORM).write(kernel, SPEC, PASSED)
    assert Store(PLATFORM).read(kernel, SPEC) == PASSED


@pytest.mark.usefixtures("in_process")
def test_a_folder_that_cannot_be_written_costs_one_warning_and_no_second_trial(
    kernel, monkeypatch, tmp_path, store, caplog
):
    store.touch()  # a file in the folder's place stops even root
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert trial_of(norm_plan(tokens=1)).ran
    assert not trial_of(norm_plan(tokens=1)).ran
    (warning,) = warnings(caplog)
    assert f"cannot write to {store}, so {tmp_path}/turnout-" in warning


def test_a_read_only_folder_is_still_read(kernel, monkeypatch, store):
    Store(PLATFORM).write(kernel, SPEC, PASSED)
    access = os.access  # permissions would not stop root
    monkeypatch.setattr(os, "access", lambda path, *rest: path != store and access(path, *rest))
    assert Store(PLATFORM).read(kernel, SPEC) == PASSED


def test_a_temporary_folder_that_others_can_write_to_is_not_used(monkeypatch, tmp_path, store):
    store.touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    disk_cache.write("entry", b"ours")
    assert list(disk_cache.read("entry")) == [b"ours"]
    fallback = disk_cache.writable_folder()
    fallback.chmod(0o777)
    assert list(disk_cache.read("entry")) == []
    assert disk_cache.writable_folder() != fallback


def test_readers_never_see_part_of_an_entry(kernel):
    large = [Verdict(errors=dict.fromkeys(range(2000), error)) for error in (0.25, 0.5)]
    store = Store(PLATFORM)
    store.write(kernel, SPEC, large[0])

    def write_and_read(turn):
        store.write(kernel, SPEC, large[turn % 2])
        return store.read(kernel, SPEC) in large

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(60)))


def test_two_first_starts_at_once_both_succeed(kernel):
    untried = norm_plan(tokens=1)
    with ThreadPoolExecutor(2) as pool:
        assert all(result.plan.tried for result in pool.map(trial_of, [untried, untried]))
    assert not trial_of(untried).ran
