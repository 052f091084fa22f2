"""`turnout generate` and `turnout explain` with video and audio."""

import json
import sys

import pytest

pytest.importorskip("av")

from tests.support.containers import audio_bytes, numbered_frames, tone, video_bytes
from tests.support.engines import PICTURES, greedy, logprobs_of, small_llm
from tests.support.tiny import PLACEHOLDERS

NAMES = dict(image="picture.png", video="clip.mp4", audio="tone.flac")
SMALL = (
    "--no-trial --enforce-eager --dtype float32 --max-model-len 1024 --kv-cache-memory-bytes 32M"
)
FEW = dict(media_io_kwargs=dict(video=dict(num_frames=4)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    PICTURES[0].save(folder / "picture.png")
    clip = video_bytes(numbered_frames(30, 64, 96), sound=tone(440, 3, 44100))
    (folder / "clip.mp4").write_bytes(clip)
    (folder / "cut.mp4").write_bytes(clip[: len(clip) // 2])
    (folder / "tone.flac").write_bytes(audio_bytes(tone(300, 1, 22050), 22050, "flac"))
    return folder


@pytest.mark.parametrize(
    ("family", "kinds", "raw", "settings"),
    [
        ("qwen2_5_omni", ["audio", "image", "video", "audio"], False, {}),
        (
            "qwen2_5_omni",
            ["video", "audio", "image"],
            True,
            dict(mm_processor_kwargs=dict(use_audio_in_video=True)),
        ),
        ("qwen2_5_vl", ["video", "image"], False, FEW),
        ("qwen3_vl", ["image", "video"], True, FEW),
    ],
)
def test_generate_gives_what_llm_gives_in_the_order_of_the_flags(
    turnout, tiny, files, family, kinds, raw, settings
):
    llm = small_llm(tiny(family), enforce_eager=True, **settings)
    paths = {kind: files / NAMES[kind] for kind in kinds}
    if raw:
        text = "".join(PLACEHOLDERS[family][kind] for kind in kinds) + "Hi"
        (expected,) = llm.generate(dict(prompt=text, multi_modal_data=paths), greedy(4))
    else:
        content = [
            *({"type": kind, kind: paths[kind]} for kind in kinds),
            dict(type="text", text="Hi"),
        ]
        (expected,) = llm.chat([dict(role="user", content=content)], greedy(4))
    flags = [f"--{kind}={paths[kind]}" for kind in kinds] + ["--raw"] * raw + SMALL.split()
    flags += [f"--{name}={json.dumps(value)}" for name, value in settings.items()]
    status, out, err = turnout(
        "generate", tiny(family), "--prompt=Hi", "--max-tokens=4", "--ignore-eos", "--json", *flags
    )
    assert status == 0, err
    reply = json.loads(out)
    assert reply["prompt_token_ids"] == expected.prompt_token_ids
    assert reply["token_ids"] == expected.outputs[0].token_ids
    assert reply["logprobs"] == pytest.approx(logprobs_of(expected.outputs[0]), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("qwen2_5_omni", "--video cut.mp4", "cannot use video 1 ('cut.mp4'): it is cut short"),
        ("qwen2_5_omni", "--video tone.flac --raw", "it is audio, with no video"),
        ("qwen2_5_omni", "--audio absent.wav", "there is no such file"),
        (
            "qwen2_5_omni",
            "--audio tone.flac --raw --limit-mm-per-prompt.audio 0",
            "switches audio clips off",
        ),
        (
            "qwen2_5_omni",
            "--video clip.mp4 --video clip.mp4 --limit-mm-per-prompt.video 1",
            "has 2 videos, but",
        ),
        ("qwen2_5_omni", "--media-io-kwargs.video.frames 4", "Turnout supports num_frames, fps"),
        (
            "qwen2_5_vl",
            "--audio tone.flac --raw",
            "takes only text, images and videos, but the prompt has audio",
        ),
        ("qwen3", "--video clip.mp4", "takes only text, but the prompt has a video"),
    ],
)
def test_bad_media_get_one_line_before_anything_is_loaded(
    turnout, tiny, files, monkeypatch, family, flags, message
):
    monkeypatch.chdir(files)
    status, out, err = turnout("generate", tiny(family), "--prompt=Hi", *flags.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize("kind", ["video", "audio"])
def test_without_pyav_the_error_gives_the_install_command(turnout, tiny, files, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "av", None)
    status, _, err = turnout(
        "generate", tiny("qwen2_5_omni"), "--prompt=Hi", f"--{kind}", files / NAMES[kind]
    )
    assert status == 1
    assert err.endswith("pip install av\n")


@pytest.mark.parametrize(
    ("family", "limits", "roles"),
    [
        ("qwen2_5_vl", dict(image=0), {"vision", "vision windows"}),
        ("qwen2_5_omni", {}, {"vision", "vision windows", "audio windows"}),
        ("qwen2_5_omni", dict(image=0, video=0), {"audio windows"}),
        ("qwen2_5_omni", dict(image=0, video=0, audio=0), set()),
    ],
)
def test_explain_plans_the_towers_that_the_allowed_kinds_need(turnout, tiny, family, limits, roles):
    flags = [
        "explain",
        tiny(family),
        "--platform",
        "h100",
        "--limit-mm-per-prompt",
        json.dumps(limits),
    ]
    ops = json.loads(turnout(*flags, "--json")[1])["ops"]
    assert {
        role for choice in ops if choice["op"] == "vision_attention" for role in choice["roles"]
    } == roles
    status, out, _ = turnout(*flags)
    assert (status, "vision_attention" in out) == (0, bool(roles))
