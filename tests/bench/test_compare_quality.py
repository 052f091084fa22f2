"""The KL divergence and top-1 agreement of `turnout bench compare`, beside transformers'."""

import json
import shutil
import weakref

import pytest
import torch

from tests.support.oracle import Oracle
from tests.support.ranks import SHARED_DEVICE, UNCOMPILED_KERNELS, worker_processes
from turnout.bench.compare import quality
from turnout.bench.compare.contender import Contender
from turnout.bench.compare.text import QualityText, TextTokens
from turnout.config.engine import EngineConfig
from turnout.engine.model_runner import ModelRunner
from turnout.engine.startup.model_setup import make_setup
from turnout.platforms.backends import detect, open_device

TEXT = """The tide came in over the flats,
and the birds rose together.
Nobody saw it but the ferryman."""
WINDOW = 32
QUICK = ["--no-trial", "--dtype=float32", "--starts=2", "--rounds=1", "--num-prompts=1"]
QUICK += ["--input-len=2", "--output-len=2", f"--text-window={WINDOW}"]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture
def compare(turnout, text_file):
    return lambda model, *flags: turnout(
        "bench", "compare", model, *QUICK, "--text", text_file, *flags
    )


@pytest.fixture
def measure(compare):
    def quality_of(model, *flags):
        status, out, err = compare(model, "--json", *flags)
        assert status == 0, err
        return json.loads(out)["quality"]

    return quality_of


@pytest.fixture
def pair(tiny):
    """Two checkpoints with the same weights, whose rotary embeddings differ a little."""
    return tiny("qwen3"), tiny("qwen3", rope_theta=10.5)


def expected_quality(folder_a, folder_b):
    """Returns the figures for TEXT, whose 93 bytes are tokens, from transformers' logits."""
    from transformers import AutoTokenizer

    token_ids = torch.tensor(AutoTokenizer.from_pretrained(folder_a).encode(TEXT))
    windows = [token_ids[:31], token_ids[30:62], token_ids[61:]]
    targets = token_ids[1:]

    @torch.inference_mode()
    def distributions(folder):
        model = Oracle(folder).model
        logits = [model(window[None, :-1]).logits[0] for window in windows]
        return torch.distributions.Categorical(logits=torch.cat(logits).double())

    a = distributions(folder_a)
    b = distributions(folder_b)
    kl = torch.distributions.kl_divergence(a, b)
    return {
        "kl_divergence": kl.mean().item(),
        "kl_divergence_p99": kl.quantile(0.99).item(),
        "top1_agreement": (a.mode == b.mode).double().mean().item(),
        "a": (-a.log_prob(targets)).mean().exp().item(),
        "b": (-b.log_prob(targets)).mean().exp().item(),
    }


def assert_matches_transformers(found, folder_a, folder_b):
    expected = expected_quality(folder_a, folder_b)
    assert expected["kl_divergence"] > 1e-3
    assert 0 < expected["top1_agreement"] < 1
    assert (found["tokens"], found["windows"], found["window_len"]) == (92, 3, WINDOW)
    for phase in ("prefill", "decode"):
        figures = found[phase] | found[phase]["perplexity"]
        assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_the_figures_are_those_of_transformers(measure, pair):
    found = measure(pair[0], f"--b=model={pair[1]}")
    assert_matches_transformers(found, *pair)
    assert found["prefill"]["step_tokens"]["b"] == {"min": 31, "max": 32}
    assert found["decode"]["step_tokens"]["b"] == {"min": 2, "max": 3}


def test_small_steps_and_sliding_windows_change_no_figure(measure, tiny):
    a = tiny("gpt_oss")
    b = tiny("gpt_oss", sliding_window=7)
    found = measure(a, f"--b=model={b},max_num_batched_tokens=10,block_size=4,max_num_seqs=2")
    assert_matches_transformers(found, a, b)
    assert found["prefill"]["step_tokens"]["b"] == {"min": 2, "max": 10}
    assert found["decode"]["step_tokens"]["a"] == {"min": 1, "max": 2}


def test_a_split_model_gives_the_same_figures_and_its_ranks_end(measure, pair):
    side = f"--b=model={pair[1]},tensor_parallel_size=2,{UNCOMPILED_KERNELS}"
    assert_matches_transformers(measure(pair[0], side, "--device", SHARED_DEVICE), *pair)
    assert worker_processes() == []


def test_with_little_memory_one_engine_and_one_window_are_held_at_a_time(
    measure, pair, monkeypatch
):
    monkeypatch.setattr(type(open_device(detect())), "free_memory", lambda self: 900 << 20)
    monkeypatch.setattr(quality, "_MAX_KEPT_BYTES", 1)
    runners = weakref.WeakSet()
    num_alive = []
    start = Contender.start

    def watched(self):
        core = start(self)
        runners.add(core.runner)
        num_alive.append(len(runners))
        return core

    monkeypatch.setattr(Contender, "start", watched)
    found = measure(pair[0], f"--b=model={pair[1]}", "--enforce-eager")
    assert_matches_transformers(found, *pair)
    assert found["decode"]["step_tokens"]["a"] == {"min": 1, "max": 1}
    assert set(num_alive) == {1}


def test_a_fault_of_decode_steps_alone_shows_in_their_figure(measure, tiny, monkeypatch):
    execute_model = ModelRunner.execute_model

    def faulty(self, inputs):
        execute_model(self, inputs)
        is_side_b = not self.graphs
        if is_side_b and len(inputs.decode_seq_lens):
            self.hidden_states = self.hidden_states * 0.5

    monkeypatch.setattr(ModelRunner, "execute_model", faulty)
    found = measure(tiny("qwen3"), "--b=enforce_eager")
    assert found["prefill"]["kl_divergence"] < 1e-6
    assert found["decode"]["kl_divergence"] > 1e-2


def test_a_setting_against_itself_agrees_entirely(compare, tiny, text_file):
    status, out, _ = compare(tiny("qwen3"), "--b=default")
    words = " ".join(out.split())
    assert status == 0
    assert "By prefill 31 to 32 0 0 100.0%" in words
    assert "By decode 2 to 3 0 0 100.0%" in words
    assert f"Text {text_file}: 92 tokens predicted, in 3 windows of up to 32" in words


def test_random_weights_get_no_figure(turnout, tiny):
    flags = [flag for flag in QUICK if "--text" not in flag]
    status, out, _ = turnout("bench", "compare", tiny("qwen3"), *flags, "--b=load_format=dummy")
    assert (status, "KL" in out) == (0, False)
    assert "Quality   not measured: with random weights it would mean nothing" in out


def test_logits_that_are_not_finite_name_their_side(compare, tiny, monkeypatch):
    compute_logits = ModelRunner.compute_logits
    monkeypatch.setattr(ModelRunner, "compute_logits", lambda *call: compute_logits(*call) / 0)
    status, _, err = compare(tiny("qwen3"), "--b=default")
    assert status == 1
    assert "error: with --a, the model's logits are not finite" in err


def tokens_of(folder, path=None):
    return QualityText(path).tokenize(make_setup(EngineConfig.from_arguments(folder)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_is_read_as_editors_save_it(tiny, tmp_path, encoding, newline):
    path = tmp_path / "saved.txt"
    path.write_text("Café\nau lait\n", encoding=encoding, newline=newline)
    assert bytes(tokens_of(tiny("qwen3"), path).token_ids).decode() == "Café\nau lait\n"


def test_the_built_in_text_has_prose_and_code(tiny):
    text = bytes(tokens_of(tiny("qwen3")).token_ids).decode()
    assert len(text.split()) > 1000
    assert "def " in text


def test_a_tokenizer_that_adds_a_start_token_gets_one_in_each_window(tiny, tmp_path, text_file):
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = ("<|im_start|>", tokenizer.token_to_id("<|im_start|>"))
    tokenizer.post_processor = processors.TemplateProcessing(f"{start[0]} $A", None, [start])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": start[0]}))
    windows = tokens_of(folder, text_file).windows(WINDOW)
    assert [window[0] for window in windows] == [start[1]] * 3
    assert b"".join(bytes(window[1:]) for window in windows).decode() == TEXT


@pytest.mark.parametrize("length", [2, 5, 6, 9, 10, 131])
def test_windows_predict_each_token_once_and_are_of_one_length(length):
    windows = TextTokens(list(range(length)), bos_token_id=None).windows(5)
    assert [token for window in windows for token in window[1:]] == list(range(1, length))
    assert all(window[0] == window[1] - 1 for window in windows)
    lengths = list(map(len, windows))
    assert max(lengths) <= min(5, min(lengths) + 1)


@pytest.mark.parametrize(
    ("content", "flag", "message"),
    [
        (b" \r\n", "--b=default", "text.txt has no text"),
        (b"a", "--b=default", "text.txt is too short"),
        (b"one\ncaf\xe9", "--b=default", "text.txt, line 2: not UTF-8 text"),
        (b"words", "--text=missing.txt", "cannot read missing.txt: No such file"),
        (b"words", "--text-window=1", "--text-window must be an integer of at least 2"),
        (b"words", "--max-model-len=16", "--text-window is 32, but max_model_len is 16"),
        (b"words", "--no-quality", "--text and --text-window cannot go with --no-quality"),
        (b"words", "--load-format=dummy", "cannot go with random weights"),
        (TEXT.encode(), "--b=kv_cache_memory_bytes=70k", "with --b, the KV cache holds 16 tokens"),
    ],
)
def test_a_bad_text_is_refused_before_any_engine_starts(
    compare, tiny, text_file, monkeypatch, content, flag, message
):
    monkeypatch.delattr(Contender, "start")
    text_file.write_bytes(content)
    status, out, err = compare(tiny("qwen3"), "--b=default", flag)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]
