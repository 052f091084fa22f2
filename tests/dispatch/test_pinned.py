import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.described import H100, setup_for, without
from tests.support.planted import plant
from tests.support.trials import declared, tried, warnings, winners
from turnout.dispatch.plan_file import pin, plan_as_json
from turnout.platforms.presets import preset_platform


@pytest.fixture
def save(tmp_path):
    def saved(plan, change=lambda content: None, encoding="utf-8"):
        change(content := plan_as_json(plan))
        (tmp_path / "plan.json").write_text(
            json.dumps(content, indent=2), encoding=encoding, newline="\r\n"
        )
        return tmp_path / "plan.json"

    return saved


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_brings_back_the_choices_and_the_key(tiny, save, caplog, encoding):
    unusual = setup_for(
        tiny("gpt_oss"), kernels="rope=reference,linear=triton,mxfp4_moe=triton"
    ).plan
    pinned = setup_for(tiny("gpt_oss"), plan=save(unusual, encoding=encoding)).plan
    assert pinned.key == unusual.key != setup_for(tiny("gpt_oss")).plan.key
    assert not warnings(caplog)


def test_a_file_of_version_1_opens(tiny):
    """The file is as `turnout explain --save` wrote it on an H100. It must never be changed."""
    path = Path(__file__).with_name("plan_v1.json")
    wanted = [
        (each["op"], each["min_tokens"], each["provider"])
        for each in json.loads(path.read_text())["ops"]
    ]
    choices = setup_for(tiny("gpt_oss"), plan=path).plan.choices
    assert [
        (each.kernel.op.name, each.tokens.start, each.kernel.provider) for each in choices
    ] == wanted


def test_a_field_that_the_file_lacks_is_at_its_default(tiny, save):
    def forget(content):
        for each in content["ops"]:
            each["spec"].pop("adjacent", None)
            each["spec"].get("frequencies", {}).pop("factor", None)

    plan = setup_for(tiny("qwen3")).plan
    assert setup_for(tiny("qwen3"), plan=save(plan, forget)).plan.key == plan.key


def test_an_opt_in_kernel_can_be_pinned_and_other_versions_only_warn(tiny, save, caplog):
    path = save(
        setup_for(
            tiny("gpt_oss"),
            preset_platform("b200", ["flashinfer==0.7.8"]),
            kernels="+flashinfer_mxfp8",
        ).plan
    )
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


def first_linear(content):
    return next(each for each in content["ops"] if each["op"] == "linear")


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
            lambda content: [each.update(provider="triton") for each in content["ops"][1:]],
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


@pytest.mark.usefixtures("store")
def test_a_pinned_kernel_is_still_checked(monkeypatch, tmp_path, save):
    plant(monkeypatch, tmp_path, "wrong")
    with pytest.raises(
        ValueError,
        match=r"for norm \(decoder\) it has wrong, which failed its trial: it returns wrong",
    ):
        tried(pin(declared(), save(declared())))
