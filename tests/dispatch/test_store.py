"""Verdicts are kept, found again, and never stop a start."""

import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.kernels import DEVICE
from tests.support.planted import plant
from tests.support.plugins import install
from tests.support.trials import SPEC, declared, reasons, tried, warnings, winners
from turnout.dispatch import disk_cache, hashing
from turnout.dispatch.trial.store import Store
from turnout.dispatch.verdict import Timing, Verdict

pytestmark = pytest.mark.usefixtures("store")
HERE = DEVICE.platform
PASSED = Verdict(errors={1: 1e-7}, timings={1: Timing(2.5, 0.01, 1.0)})


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "sound")
    return declared().choices[0].kernel


@pytest.mark.exhaustive
def test_a_moved_folder_hits_and_other_choices_change_the_key(kernel, monkeypatch, tmp_path, store):
    first, ran = tried()
    assert ran
    keys = [tried(declared(setting)) for setting in ("+sound", "+reference")]
    assert [ran for _, ran in keys] == [False, False]
    assert keys[0][0].key != keys[1][0].key
    shutil.copytree(store, tmp_path / "home" / ".cache" / "turnout")
    monkeypatch.delenv("TURNOUT_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    again, ran = tried()
    assert (again.key, ran) == (first.key, False)
    assert tried(declared(tokens=2048))[1], "a larger batch has not been checked"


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
    Store(HERE).write(kernel, SPEC, PASSED)
    assert (
        Store(replace(HERE, index=3, libraries={**HERE.libraries, "unused": "1"})).read(
            kernel, SPEC
        )
        == PASSED
    )
    assert Store(replace(HERE, **change)).read(kernel, SPEC) == Verdict()
    assert Store(HERE).read(kernel, replace(SPEC, size=97)) == Verdict()
    assert declared(platform=replace(HERE, **change)).key != declared().key


def test_changed_source_misses(monkeypatch, tmp_path):
    source = plant(monkeypatch, tmp_path, "sound")
    kernel, key = declared().choices[0].kernel, declared().key
    Store(HERE).write(kernel, SPEC, PASSED)
    source.write_text(source.read_text() + "# changed\n")
    hashing.source_hash.cache_clear()  # as in the next process
    assert Store(HERE).read(kernel, SPEC) == Verdict()
    assert declared().key != key


def test_a_change_anywhere_in_a_plugin_s_package_or_in_its_version_misses(monkeypatch, tmp_path):
    module = plant(monkeypatch, tmp_path, "sound")
    (inner := module.with_suffix("") / "inner").mkdir(parents=True)
    module.rename(inner / "__init__.py")
    (info,) = module.parent.glob("*.dist-info")
    (info / "entry_points.txt").write_text(
        f"[turnout.kernels]\nnested = {module.stem}.inner:PLUGIN"
    )
    keys = []
    for file, text in [
        (inner.parent / "code.py", "a = 1"),
        (inner.parent / "code.py", "a = 2"),
        (info / "METADATA", "Name: a\nVersion: 2"),
    ]:
        file.write_text(text)
        hashing.source_hash.cache_clear()
        keys.append(declared().key)
    assert len(set(keys)) == 3


def test_a_failure_stands_until_a_package_is_installed_or_the_user_retries(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "sound")
    kernel = declared().choices[0].kernel
    Store(HERE).write(kernel, SPEC, Verdict("raised ImportError"))
    assert reasons(tried()[0])["sound"].endswith(
        "it raised ImportError; `turnout explain --retry` tries it again"
    )
    with monkeypatch.context() as later:
        install(later, tmp_path, "PLUGIN = []")
        assert Store(HERE).read(kernel, SPEC) == Verdict()
    assert tried(retry=True)[0].verdicts["norm.sound", SPEC].errors


def test_a_failure_at_a_large_batch_does_not_hold_against_smaller_ones(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "wrong_when_large")
    small, large = (declared("+wrong_when_large", tokens=tokens) for tokens in (512, 2048))
    first, _ = tried(small)
    assert winners(first) == {"wrong_when_large"}
    assert "is allowed, at 2048 tokens;" in reasons(tried(large)[0])["wrong_when_large"]
    (again, small_ran), (still, large_ran) = tried(small), tried(large)
    assert (again.key, winners(still), small_ran, large_ran) == (
        first.key,
        {"reference"},
        False,
        False,
    )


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
    Store(HERE).write(kernel, SPEC, PASSED)
    (entry,) = store.rglob("*.json")
    assert json.loads(entry.read_text())["version"] == 1
    entry.write_text(damage(entry.read_text()), errors="surrogateescape")
    (entry.parent / ".left-by-a-dead-process").touch()
    assert Store(HERE).read(kernel, SPEC) == Verdict()
    Store(HERE).write(kernel, SPEC, PASSED)
    assert Store(HERE).read(kernel, SPEC) == PASSED


def test_a_folder_that_cannot_be_written_costs_one_warning_and_no_second_trial(
    kernel, monkeypatch, tmp_path, caplog
):
    (tmp_path / "cache").touch()  # a file in the folder's place stops even root
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert [tried()[1], tried()[1]] == [True, False]
    (warning,) = warnings(caplog)
    assert f"cannot write to {tmp_path / 'cache'}, so {tmp_path}/turnout-" in warning


def test_a_read_only_folder_is_still_read(kernel, monkeypatch, tmp_path):
    Store(HERE).write(kernel, SPEC, PASSED)
    monkeypatch.setattr(disk_cache, "_writable", lambda place: False)
    assert Store(HERE).read(kernel, SPEC) == PASSED


def test_a_temporary_folder_that_others_can_write_to_is_not_used(monkeypatch, tmp_path):
    (tmp_path / "cache").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    disk_cache.write("entry", b"ours")
    assert list(disk_cache.read("entry")) == [b"ours"]
    (spare := disk_cache.writable_folder()).chmod(0o777)
    assert list(disk_cache.read("entry")) == []
    assert disk_cache.writable_folder() != spare


def test_readers_never_see_part_of_an_entry(kernel):
    large = [Verdict(errors=dict.fromkeys(range(2000), error)) for error in (0.25, 0.5)]
    Store(HERE).write(kernel, SPEC, large[0])

    def write_and_read(turn):
        Store(HERE).write(kernel, SPEC, large[turn % 2])
        return Store(HERE).read(kernel, SPEC) in large

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(60)))


def test_two_first_starts_at_once_both_succeed(kernel):
    with ThreadPoolExecutor(2) as pool:
        assert all(plan.tried for plan, _ in pool.map(tried, [declared(), declared()]))
    assert not tried()[1]
