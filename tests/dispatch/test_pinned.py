"""Plan files are written, read back and pinned, or refused with the difference."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.described import H100, setup_for, without
from tests.support.planted import plant
from tests.support.trials import norm_plan, trial_of, warnings, winners
from turnout.dispatch.plan_file import pin, plan_as_json
from turnout.platforms.presets import preset_platform


@pytest.fixture
def save(tmp_path):
    """Writes a plan to a file, once `change` has edited its JSON, and returns the path."""

    def save_plan(plan, change=lambda content: None, encoding="utf-8"):
        content = plan_as_json(plan)
        change(content)
        path = tmp_path / "plan.json"
        path.write_text(json.dumps(content, indent=2), encoding=encoding, newline="\r\n")
        return path

    return save_plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_brings_back_the_choices_and_the_key(tiny, save, caplog, encoding):
    kernels = "rope=reference,linear=triton,mxfp4_moe=triton"
    unusual = setup_for(tiny("gpt_oss"), kernels=kernels).plan
    pinned = setup_for(tiny("gpt_oss"), plan=save(unusual, encoding=encoding)).plan
    assert pinned.key == unusual.key != setup_for(tiny("gpt_oss")).plan.key
    assert not warnings(caplog)


def test_a_file_that_an_earlier_release_saved_still_pins(tiny):
    """The file is as `turnout explain --save` wrote it on an H100. It must never be changed."""
    path = Path(__file__).with_name("plan_v1.json")
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith("ed1cf227952e4cd6")
    entries = json.loads(path.read_text())["ops"]
    choices = setup_for(tiny("gpt_oss"), plan=path).plan.choices
    for choice, entry in zip(choices, entries, strict=True):
        assert choice.kernel.name == f"{entry['op']}.{entry['provider']}"
        assert choice.tokens.start == entry["min_tokens"]
        assert choice.reason == "pinned by the plan file"


def test_a_field_that_the_file_lacks_is_at_its_default(tiny, save):
    def forget(content):
        for entry in content["ops"]:
            entry["spec"].pop("adjacent", None)
            entry["spec"].get("frequencies", {}).pop("factor", None)

    plan = setup_for(tiny("qwen3")).plan
    assert setup_for(tiny("qwen3"), plan=save(plan, forget)).plan.key == plan.key


def test_an_opt_in_kernel_can_be_pinned_and_other_versions_only_warn(tiny, save, caplog):
    older = preset_platform("b200", ["flashinfer==0.7.8"])
    path = save(setup_for(tiny("gpt_oss"), older, kernels="+flashinfer_mxfp8").plan)
    plan = setup_for(tiny("gpt_oss"), preset_platform("b200", ["flashinfer==0.8"]), plan=path).plan
    assert winners(plan, "mxfp4_moe") == {"flashinfer_mxfp8"}
    assert warnings(caplog)[0].endswith("it was timed with flashinfer 0.7.8, not flashinfer 0.8")


@pytest.mark.parametrize(
    ("family", "settings", "difference"),
    [
        (
            "llama",
            dict(platform=replace(H100, arch="sm_80")),
            "it is for cuda sm_90, and this is cuda sm_80",
        ),
        (
            "llama",
            dict(dtype="float16"),
            r"for embedding \(tokens\) it has dtype=bfloat16, where this model has float16",
        ),
        (
            "llama",
            dict(block_size=32),
            r"for rope \(decoder\) it has cache_block=16, where this model has 32",
        ),
        ("gpt_oss", {}, "where this model has"),
        (
            "llama",
            dict(platform=without(H100, "triton")),
            "it has triton, which is out: needs triton>=3.6",
        ),
        (
            "llama",
            dict(kernels="-rope.triton"),
            r"rope \(decoder\) it has triton, which is out: banned",
        ),
        ("llama", dict(kernels="rope=reference"), "the kernels setting forces reference"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused_with_the_difference(
    tiny, save, family, settings, difference
):
    with pytest.raises(ValueError, match=f"plan.json does not fit: .*{difference}"):
        setup_for(tiny(family), plan=save(setup_for(tiny("llama")).plan), **settings)


@pytest.mark.parametrize(
    ("saved", "used", "difference"),
    [
        ("int8", None, r"it has no linear \(qkv\), only quantized_linear \(qkv\)$"),
        (None, "int8", r"it has no quantized_linear \(qkv\), only linear \(qkv\)$"),
        ("fp8", "int8", "it has weight_type=fp8, where this model has int8"),
    ],
)
def test_a_plan_for_another_quantization_is_refused(tiny, save, saved, used, difference):
    path = save(setup_for(tiny("llama"), quantization=saved).plan)
    with pytest.raises(ValueError, match=difference):
        setup_for(tiny("llama"), plan=path, quantization=used)


def first_linear(content):
    return next(entry for entry in content["ops"] if entry["op"] == "linear")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda content: content.update(version=2),
            "it has version 2, and this release reads version 1",
        ),
        (lambda content: content.pop("platform"), "it lacks 'platform'"),
        (lambda content: content.update(ops=[3]), "is not a plan"),
        (lambda content: content.update(ops=[]), r"it has no embedding \(tokens\)"),
        (lambda content: first_linear(content).update(min_tokens="1"), "is not a plan"),
        (
            lambda content: content["ops"][0]["spec"].update(new=1),
            "new=1, which this release does not know",
        ),
        (
            lambda content: first_linear(content).update(provider="marlin"),
            "it has marlin, which is not installed",
        ),
        (
            lambda content: content["ops"].remove(first_linear(content)),
            "do not cover each count once",
        ),
        (
            lambda content: content["ops"].append(first_linear(content)),
            "do not cover each count once",
        ),
        (
            lambda content: [entry.update(provider="triton") for entry in content["ops"][1:]],
            "does not take those token",
        ),
    ],
)
def test_a_damaged_plan_is_refused(tiny, save, change, message):
    with pytest.raises(ValueError, match=message):
        setup_for(tiny("llama"), plan=save(setup_for(tiny("llama")).plan, change))


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\xfe\xff", b"[" * 100_000, b" " * (17 << 20)], ids=range(5)
)
def test_another_kind_of_file_is_refused(tiny, tmp_path, content):
    (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(ValueError, match="is not a plan that `turnout explain --save` could write"):
        setup_for(tiny("llama"), plan=tmp_path / "plan.json")


@pytest.mark.usefixtures("store", "in_process")
def test_a_pinned_kernel_is_still_checked(monkeypatch, tmp_path, save):
    plant(monkeypatch, tmp_path, "wrong")
    pinned = pin(norm_plan(), save(norm_plan()))
    refusal = r"for norm \(decoder\) it has wrong, which failed its trial: it returns wrong"
    with pytest.raises(ValueError, match=refusal):
        trial_of(pinned)
