"""Installed packages add kernels, layouts and platforms, and a broken one is skipped."""

import hashlib
import json
import os
import shutil
import tomllib

import pytest

from tests.support.described import setup_for
from tests.support.engines import TEXTS, assert_same, greedy, small_llm
from tests.support.kernels import CATALOG
from tests.support.oracle import Oracle
from tests.support.planted import plant
from tests.support.plugins import install
from tests.support.processes import ROOT, run_python
from tests.support.trials import norm_plan, plan_of, trial_of, warnings, winners
from turnout import dispatch, ops
from turnout.dispatch import advice
from turnout.platforms.backends import detect

EXAMPLE = ROOT / "examples" / "plugin"
KERNEL = """
from dataclasses import replace
from tests.support.planted import KERNELS
sound = KERNELS["sound"]
"""
PLATFORM = "from turnout.dispatch import *\nfrom turnout.platforms.presets import PRESETS\n"
WITH_A_LAYOUT = """
from turnout.dispatch import *
from turnout.dispatch.kernel import reference_kernel
from turnout.ops import *
from dataclasses import replace

LAYOUT = Layout(name="roomy", arrange=lambda spec, *weights: weights, {})
PLUGIN = replace(reference_kernel(MXFP4_MOE), provider="roomy", layout=LAYOUT, priority=99)
"""


@pytest.mark.usefixtures("store", "in_process")
def test_the_example_runs_unedited(tiny, monkeypatch, tmp_path):
    """Released plugins look like it, so no change to Turnout may need a change to it."""
    source = (EXAMPLE / "turnout_example_plugin.py").read_text()
    assert hashlib.sha256(source.encode()).hexdigest().startswith("ced9e3da6e6d25e1")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, entry_points),) = project["entry-points"].items()
    install(monkeypatch, tmp_path, source, group, target=entry_points["example"].partition(":")[2])

    (choice,) = trial_of(norm_plan("+example", tokens=16)).plan.choices
    assert choice.kernel.provider == "example"
    assert choice.timings

    llm = small_llm(tiny("llama"), kernels="norm=example")
    (output,) = llm.generate(TEXTS[0], greedy())
    assert_same(output, Oracle(tiny("llama")).greedy(TEXTS[0], count=12, raw=True))


def test_a_plugin_that_is_installed_or_removed_between_starts_is_noticed(monkeypatch, tmp_path):
    site = plant(monkeypatch, tmp_path, "sound").parent
    (info,) = site.glob("*.dist-info")
    assert winners(norm_plan()) == {"sound"}
    for source, target, expected in [(site, tmp_path, "reference"), (tmp_path, site, "sound")]:
        modified = site.stat().st_mtime
        (source / info.name).rename(target / info.name)
        os.utime(site, (modified + 1, modified + 1))  # a file system's clock may be coarse
        assert winners(norm_plan()) == {expected}


@pytest.mark.pypi
@pytest.mark.exhaustive
def test_the_example_is_installed_and_chosen(tiny, tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    site = tmp_path / "site"
    done = run_python("-m", "pip", "install", "--quiet", "--target", site, source)
    assert done.returncode == 0, done.stderr
    script = f"import sys; sys.path.append({str(site)!r}); import turnout.__main__"
    flags = "--json", "--device=cpu", "--dtype=float32", "--kernels=-numba"
    done = run_python("-c", script, "explain", tiny("llama"), *flags)
    norms = [entry for entry in json.loads(done.stdout)["ops"] if entry["op"] == "norm"]
    assert "example" in {entry["provider"] for entry in norms if entry["timings"]}, norms


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_library", "ModuleNotFoundError: No module named 'absent_library'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("def broken(:", "SyntaxError"),
        ("", "AttributeError"),
        ("PLUGIN = [print]", "must be a Kernel, not a builtin_function_or_method"),
        (
            KERNEL + "PLUGIN = replace(sound, provider='triton')",
            "norm already has a provider named triton",
        ),
        (
            KERNEL + "PLUGIN = replace(sound, provider='reference')",
            "already has a provider named reference",
        ),
        (KERNEL + "PLUGIN = replace(sound, provider='a-b')", "must be one word"),
        (
            KERNEL + "PLUGIN = replace(sound, provider='b', requires='triton')",
            "a tuple of import names",
        ),
        (
            KERNEL + "PLUGIN = replace(sound, op=replace(sound.op, name='conv'))",
            "that turnout.ops exports, not conv",
        ),
        (KERNEL + "PLUGIN = replace(sound, provider='b', error_bound=9)", "so it must be opt-in"),
        (KERNEL + "PLUGIN = replace(sound, provider='b', platforms=None)", "platforms"),
        (KERNEL + "PLUGIN = replace(sound, provider='b', handles=dict(sise=[1]))", "sise"),
    ],
)
def test_a_broken_plugin_is_reported_once_and_skipped(
    monkeypatch, tmp_path, caplog, source, message
):
    plant(monkeypatch, tmp_path, "sound")
    name = install(monkeypatch, tmp_path, source).stem
    assert winners(norm_plan()) == winners(norm_plan()) == {"sound"}
    (warning,) = warnings(caplog)
    assert warning.startswith(f"the plugin {name} ({name}:PLUGIN) is skipped: ")
    assert message in warning


@pytest.mark.exhaustive
def test_a_plugin_adds_a_platform_that_the_engine_and_the_trial_run_on(tiny, monkeypatch, tmp_path):
    source = """
def find(index):
    if not index:
        return Platform(kind="abacus", arch="wood", name="Abacus", memory=4 << 30, processors=1)

PLUGIN = Backend(name="abacus", detect=find, open=Device)
"""
    install(monkeypatch, tmp_path, PLATFORM + source, "turnout.platforms")
    llm = small_llm(tiny("qwen3"), trial=True)
    assert (plan_of(llm).platform.kind, plan_of(llm).tried) == ("abacus", True)
    (output,) = llm.generate(TEXTS[0], greedy())
    assert_same(output, Oracle(tiny("qwen3")).greedy(TEXTS[0], count=12, raw=True))
    assert detect("cpu").kind == "cpu"
    with pytest.raises(ValueError, match="abacus:1 is not available"):
        detect("abacus:1")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (
            "name='broken', detect=lambda index: 1 / 0",
            "the broken platform is skipped: ZeroDivisionError",
        ),
        ("name='vague', detect=lambda index: True", "the vague platform is skipped: TypeError"),
        (
            "name='shut', detect=lambda index: PRESETS['t4']",
            "the shut platform is skipped: TypeError",
        ),
        ("name='cuda', detect=None", "its name must be one word, and none of auto, cpu, cuda"),
    ],
)
def test_a_broken_platform_is_reported_and_skipped(monkeypatch, tmp_path, caplog, backend, message):
    usual = detect()
    source = f"{PLATFORM}PLUGIN = Backend({backend}, open=None)"
    install(monkeypatch, tmp_path, source, "turnout.platforms")
    assert detect() == usual
    assert message in warnings(caplog)[0]


@pytest.mark.parametrize(
    ("declaration", "warning"),
    [
        ("extra_bytes=lambda spec: 1 << 50", "the roomy layout pads the weights by"),
        (
            "objection=lambda weight: 1 / 0",
            "the roomy layout raised ZeroDivisionError on model.layers.0",
        ),
    ],
)
def test_a_layout_that_cannot_be_had_gives_way_to_another(
    tiny, monkeypatch, tmp_path, caplog, declaration, warning
):
    install(monkeypatch, tmp_path, WITH_A_LAYOUT.format(declaration))
    assert winners(setup_for(tiny("gpt_oss")).plan, "mxfp4_moe") == {"roomy"}
    assert "roomy" not in winners(plan_of(small_llm(tiny("gpt_oss"))), "mxfp4_moe")
    assert warning in warnings(caplog)[-1]


def test_the_context_that_padding_leaves_is_the_only_one_reported(
    tiny, monkeypatch, tmp_path, caplog
):
    install(monkeypatch, tmp_path, WITH_A_LAYOUT.format("extra_bytes=lambda spec: 1 << 20"))
    llm = small_llm(tiny("gpt_oss"), kv_cache_memory_bytes=1 << 18, enforce_eager=True)
    assert winners(plan_of(llm), "mxfp4_moe") == {"roomy"}
    (warning,) = warnings(caplog)
    assert f"the KV cache holds {llm._engine.memory.cache_length} tokens" in warning


def test_the_warning_is_about_the_plan_that_the_weights_leave(tiny, monkeypatch, tmp_path, caplog):
    source = WITH_A_LAYOUT.format("objection=lambda weight: 'it is odd'")
    install(monkeypatch, tmp_path, source)
    monkeypatch.setattr(
        advice, "warning", lambda plan, graphs: f"about {winners(plan, 'mxfp4_moe')}"
    )
    running = winners(plan_of(small_llm(tiny("gpt_oss"))), "mxfp4_moe")
    assert "roomy" not in running
    assert warnings(caplog)[-1] == f"about {running}"


def test_what_a_library_prints_as_it_loads_stays_out_of_the_results(
    tiny, monkeypatch, tmp_path, capsys
):
    kernel = "PLUGIN = replace(sound, build=lambda *args: print('built') or sound.build(*args))"
    install(monkeypatch, tmp_path, f"{KERNEL}print('imported')\n{kernel}")
    backend = "PLUGIN = Backend(name='absent', detect=lambda index: print('detected'), open=None)"
    install(monkeypatch, tmp_path, PLATFORM + backend, "turnout.platforms")
    small_llm(tiny("llama"))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert {"imported", "detected", "built"} <= set(printed.err.split())


def test_what_plugins_may_import():
    assert dispatch.__all__ == [
        "ANY",
        "Accelerator",
        "Backend",
        "Device",
        "Kernel",
        "Layout",
        "Platform",
    ]
    exported = [getattr(ops, name) for name in ops.__all__]
    assert all(op in exported and op.spec in exported for op in CATALOG.ops)
