"""The backend beside lm_eval's hf backend on tiny checkpoints, and with scripted replies."""

import json
import math
import shutil
from functools import cache
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support.engines import greedy
from tests.support.tasks import (
    CHOICE,
    GENERATION,
    PERPLEXITY,
    TASKS,
    needs_lm_eval,
    responses,
    run_tasks,
)
from turnout.engine.core import EngineCore

pytestmark = needs_lm_eval

SMALL = dict(
    dtype="float32", trial=False, enforce_eager=True, max_num_seqs=8, kv_cache_memory_bytes=16 << 20
)
QUESTION = [{"role": "user", "content": "Why?"}]
THOUGHT = "<|channel|>analysis<|message|>Q: hm\n<|end|><|start|>assistant"


def backend_class():
    """Imports the backend, and with it lm_eval, which is too slow for collection."""
    from turnout.integrations.lm_eval import TurnoutLM

    return TurnoutLM


def backend(folder, **arguments):
    return backend_class()(folder, **(SMALL | dict(max_length=256) | arguments))


def hf(folder, **arguments):
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), dtype="float32", device="cpu", **arguments)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("generate_until", {}, args, index) for index, args in enumerate(arguments)]


def generate(lm, context="Hi", **gen_kwargs):
    return lm.generate_until(requests((context, dict(max_gen_toks=12) | gen_kwargs)))[0]


def assert_same_scores(ours, theirs):
    our_logprobs = [logprob for logprob, _ in ours]
    assert our_logprobs == pytest.approx([logprob for logprob, _ in theirs], abs=0.001)
    assert [flag for _, flag in ours] == [flag for _, flag in theirs]


@pytest.fixture(scope="module")
def shared(tiny):
    return cache(lambda family="llama": backend(tiny(family)))


@pytest.fixture
def changed(tiny, tmp_path):
    """A checkpoint with other entries in its tokenizer_config.json."""

    def folder(family="llama", **config):
        copy = shutil.copytree(tiny(family), tmp_path / "model")
        path = copy / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        if "chat_template" in config:
            (copy / "chat_template.jinja").unlink()
        return copy

    return folder


@pytest.fixture
def calls(shared, monkeypatch):
    """Records the shared backend's calls of LLM.generate."""
    spy = Mock(wraps=shared().llm.generate)
    monkeypatch.setattr(shared().llm, "generate", spy)
    return spy


@pytest.fixture
def answer(monkeypatch):
    """Returns the backend's response to a chat, if the model says `text` and then "x" for ever."""
    add_request = EngineCore.add_request

    def respond(lm, text, context=None, **gen_kwargs):
        script = lm.tokenizer.encode(text)
        num_mask_bits = math.ceil(lm.llm._engine.validator.vocab_size / 32) * 32

        def allow_only_the_next_token(output):
            token_id = script[len(output)] if len(output) < len(script) else ord("x")
            allowed = np.arange(num_mask_bits) == token_id
            return np.packbits(allowed, bitorder="little").view(np.int32)

        def add_scripted(engine, request_id, prompt, params, *_, **__):
            return add_request(
                engine, request_id, prompt, params, lambda: allow_only_the_next_token
            )

        monkeypatch.setattr(EngineCore, "add_request", add_scripted)
        context = context or lm.apply_chat_template(QUESTION)
        return generate(lm, context, max_gen_toks=len(script) + 2, **gen_kwargs)

    return respond


@pytest.mark.parametrize(("family", "chat"), [("llama", False), ("qwen3", True)])
def test_tasks_get_the_responses_of_the_hf_backend(tiny, shared, tasks, family, chat):
    options = dict(tasks=TASKS, num_fewshot=1, apply_chat_template=chat)
    ours, theirs = (run_tasks(tasks, lm, **options) for lm in (shared(family), hf(tiny(family))))
    assert responses(ours, GENERATION) == responses(theirs, GENERATION)
    assert len(set(responses(ours, GENERATION))) > 1
    for task in (CHOICE, PERPLEXITY):
        assert responses(ours, task) == pytest.approx(responses(theirs, task), abs=1e-3)
    assert ours["results"][CHOICE] == theirs["results"][CHOICE]


def test_continuations_of_any_length_are_scored_as_by_hf(tiny, shared):
    pairs = requests(
        ("", "Hi"),
        ("", "H"),
        ("A trailing space ", "x"),
        ("Bye", "<|im_end|>"),
        ("¿Dónde?", " 東京"),
    )
    assert_same_scores(shared().loglikelihood(pairs), hf(tiny("llama")).loglikelihood(pairs))


def test_a_continuation_is_greedy_only_if_each_of_its_tokens_is(shared):
    context = shared().tok_encode("The sky is")
    first, second = shared().llm.generate(context, greedy(2))[0].outputs[0].token_ids
    # As text, these bytes would not be UTF-8.
    ends = [
        [first],
        [first, second],
        [first + 1],
        [first, second + 1],
    ]
    scores = shared()._loglikelihood_tokens([(("", ""), context, end) for end in ends])
    assert [is_greedy for _, is_greedy in scores] == [True, True, False, False]


def test_empty_texts_have_a_response(shared):
    lm = shared()
    assert lm.loglikelihood(requests(("Hi", ""))) == [(0.0, True)]
    assert lm.loglikelihood(requests((" ", "a"))) == lm.loglikelihood(requests(("", " a")))
    assert lm.loglikelihood_rolling(requests(("",), ("Hi",)))[0] == 0
    assert generate(lm, "") == generate(lm, lm.tokenizer.eos_token)
    assert lm.generate_until([]) == lm.loglikelihood([]) == lm.loglikelihood_rolling([]) == []


def test_choices_of_one_token_share_their_context(shared, monkeypatch):
    outputs = []
    run = shared().llm.generate
    monkeypatch.setattr(
        shared().llm,
        "generate",
        lambda *given, **named: outputs.extend(run(*given, **named)) or outputs,
    )
    shared().loglikelihood(requests(*[("Pick a letter. " * 3 + "Go:", letter) for letter in "ABC"]))
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 32]


def test_long_texts_are_cut_as_by_hf_with_a_warning(tiny, caplog, monkeypatch):
    warn = Mock()
    monkeypatch.setattr("lm_eval.models.utils.maybe_warn", warn)
    lm = backend(tiny("llama"), max_length=24)
    text = "The quick brown fox jumps over the lazy dog, twice."
    assert generate(lm, text) == generate(hf(tiny("llama"), max_length=24), text, do_sample=False)
    assert "exceeds model's max length (24)" in warn.call_args.args[0]
    # The vllm backend scores two tokens fewer than hf does.
    theirs = hf(tiny("llama"), max_length=22)
    pairs = requests((text, " Yes"), (text, "!"), ("Short", " one"))
    assert_same_scores(lm.loglikelihood(pairs), theirs.loglikelihood(pairs))
    assert "cutting the start of 2 context(s) to fit max_model_len, which is 24" in caplog.text
    texts = requests((text,), ("Hi",), (text[:44],))
    assert lm.loglikelihood_rolling(texts) == pytest.approx(
        theirs.loglikelihood_rolling(texts), abs=1e-3
    )
    with pytest.raises(
        ValueError, match="a continuation of 23 tokens is too long: max_model_len is 24"
    ):
        lm.loglikelihood(requests(("Hi", text[:23])))


def test_a_long_text_keeps_its_bos_token(changed, monkeypatch):
    lm = backend(changed(bos_token="<|im_start|>"), max_length=16, add_bos_token=True)
    spy = Mock(wraps=lm.llm.generate)
    monkeypatch.setattr(lm.llm, "generate", spy)
    generate(lm, "Drop this, keep end")
    lm.loglikelihood(requests(("Drop this, and keep the end", "ing")))
    prompts = [lm.tokenizer.decode(call.args[0][0]) for call in spy.call_args_list]
    assert prompts == ["<|im_start|>end", "<|im_start|>eep the ending"]


def test_a_chat_is_the_one_that_llm_chat_builds(shared):
    lm = shared("qwen3")
    messages = [{"role": "developer", "content": "Be brief."}, *QUESTION]
    text = lm.apply_chat_template(messages)
    assert text.startswith("<|im_start|>system\nBe brief.")
    assert text == lm.llm.chat(messages, greedy(1))[0].prompt


def test_the_truncation_side_is_honoured(tiny, shared):
    lm = backend(tiny("llama"), max_length=16, truncation_side="right")
    assert generate(lm, "Keep this, not that") == generate(shared(), "Keep")


def test_the_context_is_what_the_cache_holds_by_default(tiny):
    lm = backend(tiny("llama"), max_length=None, kv_cache_memory_bytes=1 << 20)
    assert lm.max_length < 1000
    assert generate(lm, "long " * 200, max_gen_toks=2)


@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_the_bos_token_is_added_as_by_hf(changed, add_bos_token):
    folder = changed(bos_token="<|im_start|>")
    ours = backend(folder, add_bos_token=add_bos_token)
    theirs = hf(folder, add_bos_token=add_bos_token)
    for text in ("Hi", "<|im_start|>Hi"):
        assert ours.tok_encode(text) == theirs.tok_encode(text)
    assert ours.prefix_token_id == theirs.prefix_token_id


def test_gen_kwargs_reach_the_sampler(shared, calls):
    generate(
        shared(),
        until="\n",
        stop=["Q:", ""],
        temperature=0.5,
        top_k=-1.0,
        top_p=0.9,
        seed=3,
        num_beams=1,
    )
    generate(shared(), do_sample=False, temperature=0.5)
    generate(shared(), do_sample=True, max_gen_toks=None, max_new_tokens=3)
    generate(shared())
    first, *others = (call.args[1][0] for call in calls.call_args_list)
    assert first.stop == ["\n", "Q:"]
    assert first.temperature == 0.5
    assert first.top_k == -1
    assert first.top_p == 0.9
    assert first.seed == 3
    limits = [(params.temperature, params.max_tokens) for params in others]
    assert limits == [(0, 12), (1, 3), (0, 12)]


@pytest.mark.parametrize(
    ("gen_kwargs", "message"),
    [
        (dict(num_beams=4), "num_beams=4 is not supported"),
        (dict(n=2), "n=2 is not supported"),
        (dict(top_pp=0.9), "top_pp is not a setting of Turnout; did you mean top_p"),
        (dict(temperature="warm"), "temperature must be a finite number"),
        (dict(until=[1]), "until must be a string or a list of them"),
        (dict(max_gen_toks=0), "max_gen_toks must be an integer of at least 1"),
        (
            dict(max_gen_toks=256),
            r"max_gen_toks \(256\) leaves no room for a prompt: max_model_len is 256",
        ),
    ],
)
def test_bad_gen_kwargs_are_refused_before_any_request_runs(
    shared, calls, monkeypatch, gen_kwargs, message
):
    monkeypatch.setattr(shared(), "batch_size", 1)
    with pytest.raises(ValueError, match=message):
        shared().generate_until(
            requests(("Hi", dict(max_gen_toks=1)), ("Hi", dict(max_gen_toks=1) | gen_kwargs))
        )
    calls.assert_not_called()


@pytest.mark.parametrize("length", ["-1", "auto"])
def test_an_automatic_length_is_the_default(tiny, length):
    settings = SMALL | dict(pretrained=tiny("llama"), max_model_len=None)
    given = ",".join(
        f"{name}={value}" for name, value in (settings | dict(max_model_len=length)).items()
    )
    assert (
        backend_class().create_from_arg_string(given).max_length
        == backend_class()(**settings).max_length
    )


def test_model_args_of_the_vllm_backend_are_honoured(tiny):
    folder = tiny("llama")
    model_args = f"pretrained={folder}/,tokenizer={folder},dtype=float32,max_model_len=64,"
    model_args += "gpu_memory_utilization=0.8,swap_space=4,max_gen_toks=3,"
    model_args += "tensor_parallel_size=1,data_parallel_size=1,trust_remote_code=True,"
    model_args += "max_lora_rank=16,distributed_executor_backend=mp,enable_expert_parallel=False,"
    model_args += "revision=123,tokenizer_revision=123,prefix_token_id=7,trial=False,device=cpu"
    lm = backend_class().create_from_arg_string(
        model_args, dict(device="cuda:0", batch_size="auto:4", max_batch_size=2)
    )
    config = lm.llm._engine.setup.config
    assert config.device == "cpu"
    assert config.dtype == "float32"
    assert config.revision == "123"
    assert config.seed == 1234
    assert config.max_model_len == 64
    assert config.max_num_seqs == 2
    assert config.gpu_memory_utilization == 0.8
    assert (lm.batch_size, lm.max_length, lm.prefix_token_id) == ("auto", 64, 7)
    assert lm.generate_until(requests(("Hi", {}))) == [generate(lm, max_gen_toks=3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(pretrained=None), "model_args needs pretrained=MODEL"),
        (dict(tensor_parallel_size=99), "tensor_parallel_size is 99, but this model"),
        (dict(data_parallel_size=2), "data_parallel_size=2 is not supported"),
        (
            dict(distributed_executor_backend="ray"),
            "distributed_executor_backend='ray' is not supported",
        ),
        (dict(enable_expert_parallel=True), "enable_expert_parallel=True is not supported"),
        (dict(lora_local_path="adapter"), "lora_local_path='adapter' is not supported"),
        (dict(tokenizer="another"), "tokenizer='another' is not supported"),
        (dict(tokenizer_revision="v2"), "tokenizer_revision='v2' is not supported"),
        (dict(dtpye="half"), "dtpye is not a setting of Turnout; did you mean dtype"),
        (
            dict(max_length=64, max_model_len=32),
            r"max_length \(64\) and max_model_len \(32\) differ",
        ),
        (dict(batch_size="0"), "batch_size must be auto or a positive integer"),
        (dict(truncation_side="top"), "truncation_side 'top' is not supported"),
        (dict(chat_template_args="low"), "chat_template_args must be a dict"),
        (dict(enable_thinking=True), "enable_thinking=True needs think_end_token"),
    ],
)
def test_other_model_args_are_refused_by_name(tiny, arguments, message):
    with pytest.raises(ValueError, match=message):
        backend_class()(**(SMALL | dict(pretrained=tiny("llama")) | arguments))


@pytest.mark.parametrize(
    ("batch_size", "max_scored_tokens", "sizes"),
    [("auto", 99, [5]), (2, 99, [2, 2, 1]), ("auto", 12, [3, 2])],
)
def test_batches_bound_a_call_and_keep_the_order(
    shared, calls, monkeypatch, batch_size, max_scored_tokens, sizes
):
    pairs = requests(*[("Hi", f" {index}") for index in range(5)])
    alone = [shared().loglikelihood([pair])[0] for pair in pairs]
    calls.reset_mock()
    monkeypatch.setattr(shared(), "batch_size", batch_size)
    monkeypatch.setattr("turnout.integrations.lm_eval._MAX_SCORED_TOKENS", max_scored_tokens)
    assert_same_scores(shared().loglikelihood(pairs), alone)
    assert [len(call.args[0]) for call in calls.call_args_list] == sizes


@pytest.mark.parametrize(
    ("method", "rest"),
    [
        ("generate_until", [dict(until=["\n"], max_new_tokens=4)]),
        ("loglikelihood", [" no"]),
        ("loglikelihood_rolling", []),
    ],
)
def test_an_interrupted_run_resumes_from_the_response_cache(
    shared, calls, monkeypatch, tmp_path, method, rest
):
    from lm_eval.api.model import CachingLM

    lm = shared()
    asked = requests(("One", *rest), ("Two", *rest))
    monkeypatch.setattr(lm, "batch_size", 1)
    monkeypatch.setattr(lm, "cache_hook", lm.cache_hook)  # CachingLM replaces it
    expected = getattr(lm, method)(asked)
    cached = CachingLM(lm, str(tmp_path / "responses.db"))
    calls.side_effect = [DEFAULT, KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        getattr(cached, method)(asked)
    calls.reset_mock(side_effect=True)
    assert getattr(cached, method)(asked) == expected
    assert calls.call_count == 1
    cached.dbdict.close()


def test_logits_that_are_not_finite_are_an_error_and_not_a_score(changed):
    path = changed() / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * float("nan")}, path)
    lm = backend(path.parent)
    for ask in (
        lambda: generate(lm),
        *(lambda end=end: lm.loglikelihood(requests(("Hi", end))) for end in ("a", "ab")),
    ):
        with pytest.raises(RuntimeError, match="logits are not finite"):
            ask()


def test_the_answer_of_gpt_oss_is_its_final_channel(shared, answer):
    lm = shared("gpt_oss")
    assert answer(lm, f"{THOUGHT}<|channel|>final<|message|>So.\nMore", until=["\n", "Q:"]) == "So."
    assert answer(lm, "<|channel|>analysis<|message|>Cut off") == ""
    begun = lm.apply_chat_template(
        [*QUESTION, {"role": "assistant", "content": "As"}], add_generation_prompt=False
    )
    assert answer(lm, " ever.<|return|>", begun) == " ever."
    assert answer(lm, "a<|end|>b", "No chat", until=["<|end|>"]) == "a"


def test_gpt_oss_also_takes_the_arguments_that_the_vllm_backend_needs(tiny, answer):
    lm = backend(tiny("gpt_oss"), enable_thinking=True, think_end_token="<|message|>")
    assert answer(lm, f"{THOUGHT}<|channel|>final<|message|>So.<|return|>", until=["Q:"]) == "So."
    with pytest.raises(ValueError, match="reasoning_effort 'most' is not supported"):
        backend(tiny("gpt_oss"), chat_template_args={"reasoning_effort": "most"})


@pytest.mark.parametrize("as_id", [False, True])
def test_thinking_is_dropped_before_the_stop_strings_apply(tiny, shared, answer, as_id):
    end = shared("qwen3").tokenizer.convert_tokens_to_ids("</think>") if as_id else "</think>"
    lm = backend(tiny("qwen3"), enable_thinking=True, think_end_token=end)
    said = "<think>a\nb</think>\n\nSo.\nMore"
    assert answer(lm, said, until=["\n"]) == "So."
    assert answer(shared("qwen3"), said, until=["\n"]) == "<think>a"
    with pytest.raises(ValueError, match="enable_thinking=True needs a generation task"):
        lm.loglikelihood(requests(("Hi", " there")))


def test_a_template_gets_its_variables_and_can_be_chosen_by_name(changed):
    sources = dict(
        default="{{ messages[0].content }} {{ mood }}",
        plain="{{ mood }}: {{ messages[0].content }}",
    )
    folder = changed(
        chat_template=[dict(name=name, template=source) for name, source in sources.items()]
    )
    lm = backend(folder, enable_thinking=False, chat_template_args={"mood": "calm"})
    assert lm.chat_template(True) == sources["default"]
    assert lm.apply_chat_template(QUESTION) == "Why? calm"
    name = lm.tokenizer_name
    assert lm.chat_template("plain") == sources["plain"]
    assert lm.apply_chat_template(QUESTION) == "calm: Why?"
    assert lm.tokenizer_name != name


def test_a_system_message_that_the_template_refuses_goes_before_the_question(changed):
    refusing = "{% for m in messages %}"
    refusing += "{{ m.content if m.role == 'user' else raise_exception('users only') }}{% endfor %}"
    lm = backend(changed(chat_template=refusing))
    text = lm.apply_chat_template([{"role": "system", "content": "Be brief."}, *QUESTION])
    assert text == "Be brief.\n\nWhy?"
    with pytest.raises(ValueError, match="users only"):
        lm.apply_chat_template([{"role": "assistant", "content": "Hi"}])
