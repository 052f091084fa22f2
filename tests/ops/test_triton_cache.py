"""Triton's disk cache must never stop a start.

Each start here is a process that compiles a kernel and a C stub.
"""

import json
import os
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.support.processes import run_python
from turnout.ops.catalog import built_in_catalog
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS

triton = pytest.importorskip("triton")

from tests.support.compile_ahead import eligible, format_specs  # noqa: E402
from turnout.ops.cache_code import CheckedCache, install  # noqa: E402

builds_stubs = pytest.mark.skipif(
    not (shutil.which("gcc") or shutil.which("clang"))
    or not Path(sysconfig.get_path("include"), "Python.h").exists(),
    reason="needs a C compiler and Python's headers",
)

START = """
import hashlib, json, sys, torch
from triton import knobs
from triton.runtime.build import compile_module_from_src
from tests.support.compile_ahead import AbsentGpu
from turnout.ops.norm.op import NormSpec
from turnout.ops.norm.triton import KERNEL

STUB = '''#include <Python.h>
static struct PyModuleDef stub = {PyModuleDef_HEAD_INIT, "stub", "works", -1};
PyMODINIT_FUNC PyInit_stub(void) { return PyModule_Create(&stub); }
'''
gpu, kernels, hits = AbsentGpu("sm_90"), [], []
knobs.compilation.listener = lambda *, cache_hit, **others: hits.append(cache_hit)
for size in range(1, int(sys.argv[1]) + 1):
    spec = NormSpec(dtype=torch.float16, size=size, eps=1e-6)
    kernels += [compiled for _, compiled in gpu.compile(KERNEL, spec)]
stub = compile_module_from_src(src=STUB, name="stub")
assert stub.__doc__ == "works"
code = [hashlib.sha256(compiled.kernel).hexdigest() for compiled in kernels]
files = [compiled.metadata_group for compiled in kernels]
print(json.dumps(dict(hits=hits, code=code, files=files, stub=stub.__file__)))
"""
KEYS = """
import json, sys, torch
from tests.support.compile_ahead import AbsentGpu, eligible

gpu, keys = AbsentGpu("sm_90"), {}
def launcher(function, grid):
    return lambda *_, **__: keys.setdefault(repr(function), function.cache_key)
gpu.launcher = launcher
for kernel, spec in eligible(gpu.platform, torch.bfloat16)[:: int(sys.argv[1])]:
    gpu.compile(kernel, spec)
print(json.dumps(keys))
"""
CONSTANTS = """
import json, sys, triton.language as tl
from turnout.ops import cache_code, fp8_code
from turnout.ops.norm.triton_code import norm_kernel

fp8_code._FROM_FLOAT32 = tl.constexpr(sys.argv[1])  # which only a helper's helper uses
cache_code.settle_keys()
print(json.dumps([norm_kernel.cache_key, len(norm_kernel.used_global_vals)]))
"""
KEY = "ab" * 32


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Puts every cache at its usual place, in a home folder of this test's own."""
    for name in [name for name in os.environ if name.startswith(("TRITON_", "TURNOUT_", "XDG_"))]:
        if name != "TRITON_INTERPRET":
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    for name in ("HOME", "TRITON_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    with triton.knobs.cache.scope():
        del triton.knobs.cache.manager_class
        yield tmp_path / "home"


def start(kernels=1, **variables):
    done = run_python("-c", START, kernels, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | dict(warnings=done.stderr.splitlines())


def cache():
    install()
    return triton.runtime.cache.get_cache_manager(KEY)


def empty(path):
    path.write_bytes(b"")


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])


@builds_stubs
@pytest.mark.exhaustive
def test_damaged_entries_are_compiled_again_and_then_hit(home):
    patterns = ["__grp__*.json", "norm_kernel.json", "*.cubin", "*.cubin.sha256"]
    harms = [(pattern, harm) for pattern in patterns for harm in (empty, truncate, Path.unlink)]
    count = len(harms) + 1
    first = start(count)
    assert Path(first["stub"]).is_relative_to(home / ".triton/cache")
    for (pattern, harm), files in zip(harms, first["files"], strict=False):
        (path,) = Path(files["norm_kernel.json"]).parent.glob(pattern)
        harm(path)
    truncate(Path(first["stub"]))

    second = start(count)
    assert second["hits"] == [False] * len(harms) + [True]
    assert (second["code"], second["warnings"]) == (first["code"], [])

    empty(Path(first["stub"]))
    assert start(count)["hits"] == [True] * count


@builds_stubs
@pytest.mark.exhaustive
def test_an_unwritable_home_gives_one_warning_and_a_private_folder(home, tmp_path):
    home.rmdir()
    home.touch()  # even root cannot write below a file
    first = start(TMPDIR=str(tmp_path))
    (warning,) = first["warnings"]
    assert "cannot write to" in warning
    for path in [first["stub"], *first["files"][0].values()]:
        assert Path(path).is_relative_to(tmp_path / f"turnout-{os.getuid()}")
    second = start(TMPDIR=str(tmp_path), CC="no-such-compiler")
    assert (second["hits"], second["code"]) == ([True], first["code"])


@pytest.mark.exhaustive
def test_a_kernel_s_key_does_not_depend_on_the_kernels_that_ran_before():
    """Otherwise the engine would compile again what the trial's children have compiled."""
    runs = [run_python("-c", KEYS, step) for step in (1, -1)]
    assert [done.returncode for done in runs] == [0, 0], [done.stderr for done in runs]
    forwards, backwards = (json.loads(done.stdout) for done in runs)
    assert list(forwards) != list(backwards)
    assert forwards == backwards


def test_a_helpers_constant_is_in_the_key_but_no_launch_compares_it():
    runs = [run_python("-c", CONSTANTS, value) for value in ("old", "new")]
    assert [done.returncode for done in runs] == [0, 0], [done.stderr for done in runs]
    (old_key, num_compared), (new_key, _) = (json.loads(done.stdout) for done in runs)
    assert old_key != new_key
    assert num_compared == 0


def test_turnouts_folder_takes_what_tritons_cannot(home, monkeypatch, caplog):
    monkeypatch.setenv("TURNOUT_CACHE_DIR", str(home / "turnout"))
    (home / ".triton").touch()
    path = cache().put(b"code", "kernel.cubin")
    assert Path(path).is_relative_to(home / "turnout/triton")
    assert cache().get_file("kernel.cubin") == path
    assert not caplog.records


def test_a_kernel_is_stored_even_if_neither_folder_takes_it(home, monkeypatch, caplog):
    monkeypatch.setenv("TURNOUT_CACHE_DIR", str(home))
    (home / ".triton").touch()
    (home / "triton").touch()
    paths = [cache().put(name, name) for name in ("one", "two")]
    assert [Path(path).read_text() for path in paths] == ["one", "two"]
    assert len(caplog.records) == 1


def test_a_filled_cache_is_read_where_it_has_been_moved_to(home, monkeypatch):
    cache().put_group("kernel.json", {"kernel.cubin": cache().put(b"code", "kernel.cubin")})
    monkeypatch.setenv("TRITON_CACHE_DIR", str((home / ".triton/cache").rename(home / "moved")))
    assert Path(cache().get_group("kernel.json")["kernel.cubin"]).read_bytes() == b"code"


def test_a_hand_edited_kernel_still_overrides(home):
    plain = Path(triton.runtime.cache.get_override_manager(KEY).cache_dir, "kernel.ptx")
    plain.parent.mkdir(parents=True)
    plain.write_text("edited")
    install()
    assert triton.runtime.cache.get_override_manager(KEY).get_file("kernel.ptx") == str(plain)


def test_the_users_own_manager_is_kept(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:FileCacheManager")
    assert type(cache()) is triton.runtime.cache.FileCacheManager


@pytest.mark.parametrize(
    "kernel",
    [kernel for kernel in built_in_catalog().kernels if kernel.libraries == ["triton"]],
    ids=lambda kernel: f"{kernel.op.name}.{kernel.provider}",
)
def test_building_any_triton_kernel_installs_the_manager(kernel):
    assert triton.knobs.cache.manager_class is None
    platform = PRESETS["h100"]
    specs = dict(eligible(platform, torch.bfloat16))
    for dtype in (torch.bfloat16, torch.float16):
        specs.update(eligible(platform, dtype, cases=format_specs))
    kernel.bind(specs[kernel], Device(platform))
    assert triton.knobs.cache.manager_class is CheckedCache
    assert kernel.build.__module__.startswith(f"turnout.ops.{kernel.op.name}.")


def test_a_file_that_another_engine_has_just_stored_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    path = Path(CheckedCache("key").put(b"code", "stub.so"))
    with path.open("rb") as loaded:
        CheckedCache("key").put(b"code", "stub.so")
        assert os.fstat(loaded.fileno()).st_nlink == 1
    CheckedCache("key").put(b"other code", "stub.so")
    assert Path(CheckedCache("key").get_file("stub.so")).read_bytes() == b"other code"
