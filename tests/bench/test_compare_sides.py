"""How `--a` and `--b` of `turnout bench compare` are written, and which pairs are refused."""

import json
import shutil

import pytest

from turnout.bench.compare.sides import make_setups
from turnout.cli.compare_sides import read_side

SHARED = {"model": "shared", "dtype": "float32", "max_model_len": 100}


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("default", {}),
        ("-triton, rope=reference", {"kernels": "-triton,rope=reference"}),
        ("kernels=rope=triton,reference", {"kernels": "rope=triton,reference"}),
        ("block-size=32, dtype = half", {"block_size": 32, "dtype": "half"}),
        ("max_model_len=2K,+triton", {"max_model_len": 2048, "kernels": "+triton"}),
        ("max_model_len=None", {"max_model_len": None}),
        ("enforce_eager,trial=False", {"enforce_eager": True, "trial": False}),
        ("enforce-eager,no-trial", {"enforce_eager": True, "trial": False}),
        ("model=~/my models/a=b", {"model": "~/my models/a=b"}),
        (
            'limit_mm_per_prompt={"image": 1, "video": 0},mm_processor_kwargs.fps=1',
            {"limit_mm_per_prompt": {"image": 1, "video": 0}, "mm_processor_kwargs": {"fps": 1}},
        ),
        ("--block_size 32 --kernels -triton", {"block_size": 32, "kernels": "-triton"}),
        ("-tp 2 --model 'a,b'", {"tensor_parallel_size": 2, "model": "a,b"}),
        ("enable_prefix_caching=true", {"enable_prefix_caching": True}),
    ],
)
def test_a_side_s_settings_replace_the_shared_ones(text, settings):
    side = read_side("--b", text, SHARED)
    assert (side.label, side.settings) == (text, settings)
    expected = SHARED | {"kernels": "", "enable_prefix_caching": False} | settings
    assert {name: getattr(side.config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quantisation=fp8", "quantisation is neither a setting .* did you mean quantization"),
        ("roep=triton", "roep is neither a setting of the engine nor an op; did you mean rope"),
        ("float16", "'float16' is neither SETTING=VALUE nor .* did you mean dtype=float16"),
        ("fp8", "did you mean quantization=fp8 or kv_cache_dtype=fp8"),
        ("Qwen/Qwen3-8B-AWQ", "did you mean model=Qwen/Qwen3-8B-AWQ"),
        ("--blok-size 8", "--blok-size is not a flag of the engine; did you mean --block-size"),
        ("dtype=float8", "--dtype: invalid choice: 'float8'"),
        ("dtype", "dtype needs a value"),
        ("block_size=12", "block_size must be a power of two"),
        ("block_size=8 dtype=half", "separate settings with commas"),
        ("trial=maybe", "trial must be true or false"),
        ("seed=1", "seed cannot differ"),
        ("cpu_offload_gb=4", "cpu_offload_gb=4.0 is not supported"),
        ("--model 'a", "No closing quotation"),
    ],
)
def test_a_bad_side_is_refused_by_name(text, message):
    with pytest.raises(ValueError, match=f"^--b: .*{message}"):
        read_side("--b", text, SHARED)


def sides_of(folder_a, folder_b):
    shared = {"model": str(folder_a)}
    return {"a": read_side("--a", "", shared), "b": read_side("--b", f"model={folder_b}", shared)}


def test_a_setting_that_does_not_suit_the_model_is_blamed_on_its_side(tiny, turnout):
    status, _, err = turnout("bench", "compare", tiny("qwen3"), "--b", "quantization=awq")
    assert (status, "error: with --b, quantization is awq, but" in err) == (1, True)


def test_different_vocabularies_are_refused(tiny):
    with pytest.raises(ValueError, match="different vocabularies: A has 288 tokens, and B has 320"):
        make_setups(sides_of(tiny("qwen3"), tiny("qwen3", vocab_size=320)))
    with pytest.raises(ValueError, match=r"different vocabularies: the id \d+ is '<.*' for A, and"):
        make_setups(sides_of(tiny("qwen3"), tiny("gpt_oss")))


def test_a_padding_token_that_only_one_side_names_is_allowed(tiny, tmp_path):
    from tokenizers import Tokenizer

    folder = shutil.copytree(tiny("qwen3"), tmp_path / "padded")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|padding|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert make_setups(sides_of(tiny("qwen3"), folder))["b"].files.folder == folder


def test_torchrun_is_refused(tiny, turnout, monkeypatch):
    variables = dict(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, _, err = turnout("bench", "compare", tiny("qwen3"), "-tp", 2, "--b", "reference")
    assert (status, "cannot run under torchrun" in err) == (1, True)


def test_the_report_has_each_side_s_settings_and_compares_kernels_across_dtypes(tiny, turnout):
    flags = ["--no-trial", "--no-quality", "--starts=2", "--rounds=1", "--device=cpu"]
    flags += ["--dtype=float32", "--num-prompts=1", "--input-len=2", "--output-len=2", "--json"]
    sides = ["--a=reference", "--b=reference,dtype=bfloat16,attention=torch"]
    status, out, err = turnout("bench", "compare", tiny("qwen3"), *sides, *flags)
    assert status == 0, err
    report = json.loads(out)
    assert (report["a"]["kernels"], report["b"]["kernels"]) == (
        "reference",
        "reference,attention=torch",
    )
    assert report["b"]["settings"]["dtype"] == "bfloat16"
    assert [report[side]["model"]["dtype"] for side in "ab"] == ["float32", "bfloat16"]
    differences = [(entry["op"], entry["a"], entry["b"]) for entry in report["kernels"]]
    assert differences == [("attention", "reference", "torch")]
    assert report["quality"] is None
