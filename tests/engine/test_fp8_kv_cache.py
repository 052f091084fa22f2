"""Whole models with an FP8 KV cache, beside transformers with its cache quantized alike."""

import contextlib
import functools
import json
import sys
from unittest import mock

import pytest
import torch

from tests.support.cases import exhaustive, sampled
from tests.support.described import H100, card, setup_for
from tests.support.engines import (
    SLIDING,
    assert_drained,
    engine_of,
    greedy,
    logprobs_of,
    prompt_logprobs_of,
    small_llm,
)
from tests.support.kernels import DEVICE
from tests.support.oracle import Oracle
from tests.support.quantized.comparisons import random_prompt
from tests.support.quantized.layers import read_config, read_tensors, write_copy
from tests.support.ranks import split_llm
from tests.support.tiny import write_json
from tests.support.trials import plan_of, reasons, winners
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.kv_cache.tensors import allocate_kv_caches, block_bytes
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.model_setup import setup_as_json
from turnout.layers.batch import PagedKV
from turnout.ops.attention.cache import FP8
from turnout.platforms.cpu_graph import find_tensors

# A code that float32's own errors flip makes more flip in each later layer.
TWO_LAYERS = dict(num_hidden_layers=2)
MODELS = {
    "qwen3": ("qwen3", TWO_LAYERS),
    "sliding": ("qwen2", TWO_LAYERS | SLIDING),
    "sinks": ("gpt_oss", TWO_LAYERS | dict(layer_types=["sliding_attention", "full_attention"])),
}
PROMPTS = [random_prompt(length) for length in (5, 23, 38, 61)]
# Of the keys and the values of two heads. The smaller ones make some codes saturate.
STORED_SCALES = torch.tensor([[0.003, 0.05], [0.021, 0.002]])

oracle_for = functools.cache(Oracle)


@pytest.fixture
def model(request, tiny):
    family, changes = MODELS[request.param]
    return tiny(family, **changes)


@contextlib.contextmanager
def quantized_cache(oracle, stored_scales):
    """Has transformers quantize keys and values, with scales of [2, kv_heads] or their own."""
    code = sys.modules[type(oracle.model.get_decoder().layers[0].self_attn).__module__]
    attend = code.eager_attention_forward

    def fake_quantize(heads, index):
        if stored_scales is None:
            scales = heads.float().abs().amax(-1, keepdim=True) / 448
        else:
            scales = stored_scales[index].view(-1, 1, 1)
        codes = (heads.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() * scales).to(heads.dtype)

    def attend_to_quantized(layer, q, k, v, *arguments, **options):
        return attend(layer, q, fake_quantize(k, 0), fake_quantize(v, 1), *arguments, **options)

    with mock.patch.object(code, "eager_attention_forward", attend_to_quantized):
        yield


def generate(llm, prompts=PROMPTS, count=12, **params):
    return llm.generate([dict(prompt_token_ids=ids) for ids in prompts], greedy(count, **params))


def own_logprobs(outputs):
    """Returns the log-probability of each token that has one, in all the outputs."""
    values = []
    for output in outputs:
        if output.prompt_logprobs:
            values += prompt_logprobs_of(output)
        for completion in output.outputs:
            values += logprobs_of(completion)
    return torch.tensor(values)


def oracle_logprobs(oracle, outputs):
    """Returns what `own_logprobs` does, as the oracle scores the same tokens."""
    values = []
    for output in outputs:
        for completion in output.outputs:
            scores = oracle.score(output.prompt_token_ids, [], completion.token_ids)
            targets = torch.tensor(output.prompt_token_ids[1:] + completion.token_ids)
            chosen = scores[:-1].gather(1, targets[:, None])[:, 0]
            values.append(
                chosen if output.prompt_logprobs else chosen[-len(completion.token_ids) :]
            )
    return torch.cat(values)


def assert_quantized_alike(outputs, oracle, stored_scales=None):
    """Asserts that an oracle with an FP8 cache is far closer to the outputs than to one without.

    No bound on a single token would hold: float32's own errors flip a code now and then.
    """
    with quantized_cache(oracle, stored_scales):
        expected = oracle_logprobs(oracle, outputs)
    quantization_error = (oracle_logprobs(oracle, outputs) - expected).abs().mean()
    error = (own_logprobs(outputs) - expected).abs().mean()
    assert error < quantization_error / 10


@pytest.mark.parametrize("model", MODELS, indirect=True)
def test_prompts_in_chunks_and_their_replies(model):
    llm = small_llm(model, kv_cache_dtype="fp8", max_num_batched_tokens=37)
    assert_quantized_alike(generate(llm, prompt_logprobs=0), oracle_for(model))


@pytest.mark.parametrize("provider", ["reference", "torch", exhaustive("triton")])
@pytest.mark.parametrize("model", ["sliding"], indirect=True)
def test_other_providers(model, provider):
    rope = "reference" if provider == "torch" else provider
    llm = small_llm(model, kv_cache_dtype="fp8", kernels=f"attention={provider},rope={rope}")
    assert winners(plan_of(llm), "attention") == {provider}
    assert_quantized_alike(generate(llm, PROMPTS[:2], 4, prompt_logprobs=0), oracle_for(model))


@pytest.mark.parametrize("model", sampled(["qwen3", "sliding"], "sliding"), indirect=True)
def test_blocks_that_are_shared_preempted_and_reused(model):
    settings = dict(kv_cache_dtype="fp8", block_size=4, max_num_batched_tokens=16)
    caches = small_llm(model, **settings)._engine.setup.requirements.caches
    spec = KVCacheSpec.for_layers(tuple(cache.window for cache in caches), 4, 16)
    size = (spec.peak_blocks(90) + 1) * block_bytes(spec, caches)
    llm = small_llm(model, kv_cache_memory_bytes=size, **settings)

    outputs = generate(llm, count=24, n=2, temperature=1, seed=0)
    assert engine_of(llm).stats().num_preemptions
    outputs += generate(llm, [PROMPTS[1]]) + generate(llm, [PROMPTS[1]])
    assert outputs[-1].num_cached_tokens == 20
    assert_quantized_alike(outputs, oracle_for(model))
    assert_drained(llm)


@pytest.fixture
def calibrated(tiny, tmp_path):
    """Returns a function that writes 16-bit weights with scales for each head of the cache."""
    source = tiny("qwen3", **TWO_LAYERS)

    def write(**changes):
        tensors = read_tensors(source)
        for layer in range(2):
            scales = dict(zip(("k_scale", "v_scale"), STORED_SCALES[..., None, None], strict=True))
            for name, value in (scales | changes).items():
                if value is not None:
                    tensors[f"model.layers.{layer}.self_attn.{name}"] = value.clone()
        write_copy(source, tensors, tmp_path)
        scheme = dict(num_bits=8, type="float", strategy="attn_head", dynamic=False)
        stated = dict(quant_method="compressed-tensors", kv_cache_scheme=scheme)
        write_json(tmp_path / "config.json", read_config(source) | dict(quantization_config=stated))
        return tmp_path, oracle_for(source)

    return write


def test_each_rank_takes_the_checkpoint_s_scales_for_its_heads(calibrated):
    folder, oracle = calibrated()
    assert_quantized_alike(generate(split_llm(folder), prompt_logprobs=0), oracle, STORED_SCALES)


@pytest.mark.parametrize(
    ("setting", "changes"), [("fp8_per_token_head", {}), ("auto", dict(k_scale=None, v_scale=None))]
)
def test_scales_are_found_on_request_or_where_the_checkpoint_has_none(calibrated, setting, changes):
    folder, oracle = calibrated(**changes)
    llm = small_llm(folder, kv_cache_dtype=setting)
    assert_quantized_alike(generate(llm, prompt_logprobs=0), oracle)


@pytest.mark.parametrize(
    "v_scale",
    [None, torch.tensor(0.0), torch.tensor(torch.inf), torch.tensor(torch.nan), torch.ones(3)],
    ids=["missing", "zero", "infinite", "nan", "misshapen"],
)
def test_a_bad_scale_is_refused_by_name(calibrated, v_scale):
    folder, _ = calibrated(v_scale=v_scale)
    with pytest.raises(ValueError, match=r"model\.layers\.\d\.self_attn\.v_scale") as refusal:
        small_llm(folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("fp8_e5m2", "kv_cache_dtype 'fp8_e5m2' is not supported; Turnout supports auto, fp8"),
        ("float16", "kv_cache_dtype is float16, but the model runs in bfloat16"),
    ],
)
def test_other_dtypes_are_refused(tiny, setting, message):
    with pytest.raises(ValueError, match=message):
        setup_for(tiny("qwen3"), kv_cache_dtype=setting)


def test_the_same_memory_holds_nearly_twice_the_tokens(tiny):
    def usable_blocks(kv_cache_dtype):
        settings = dict(kv_cache_dtype=kv_cache_dtype, kv_cache_memory_bytes=33 << 20)
        setup = setup_for(tiny("qwen3", head_dim=128, **TWO_LAYERS), **settings)
        return plan_memory(setup, H100.memory).num_blocks - 1

    assert usable_blocks("fp8_e4m3") * (128 + 4) == usable_blocks("auto") * 256


def test_layers_get_the_caches_that_they_declare_in_the_memory_that_was_planned():
    declared = [
        PagedKV(kv_heads=2, head_dim=8, dtype=FP8, window=None),
        PagedKV(kv_heads=2, head_dim=8, dtype=FP8, window=6),
        PagedKV(kv_heads=1, head_dim=16, dtype=torch.float16, window=None),
        PagedKV(kv_heads=3, head_dim=8, dtype=FP8, window=6),
    ]
    spec = KVCacheSpec.for_layers((None, 6, None, 6), block_size=4, max_num_batched_tokens=8)
    caches = allocate_kv_caches(spec, declared, 5, DEVICE)
    for cache, wanted in zip(caches, declared, strict=True):
        data = find_tensors(cache.values)[0]
        assert (data.dtype, data.shape) == (wanted.dtype, (5, wanted.kv_heads, 4, wanted.head_dim))
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in find_tensors(caches)}
    assert sum(sizes.values()) == 5 * block_bytes(spec, declared)


@pytest.mark.parametrize(
    ("platform", "provider"), [(H100, "gluon_hopper"), (card("sm_75", 16, 65536), "triton")]
)
def test_the_plan_names_the_cache_and_has_kernels_for_it(tiny, platform, provider):
    setup = setup_for(tiny("qwen3", head_dim=128), platform, kv_cache_dtype="fp8")
    assert winners(setup.plan, "attention") == {provider}
    assert winners(setup.plan, "rope") == {"triton"}
    assert setup_as_json(setup)["model"]["kv_cache_dtype"] == "float8_e4m3fn"


def test_a_provider_with_two_kernels_gives_the_reason_of_the_closer_one(tiny):
    setup = setup_for(tiny("qwen3", head_dim=96), kv_cache_dtype="fp8")
    assert reasons(setup.plan, "attention")["gluon_hopper"] == "does not handle head_dim=96"


def test_a_plan_file_pins_only_the_cache_that_it_was_made_for(tiny, tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps(setup_as_json(setup_for(tiny("qwen3"), kv_cache_dtype="fp8"))))
    pinned = setup_for(tiny("qwen3"), kv_cache_dtype="fp8", plan=plan)
    assert winners(pinned.plan, "rope") == {"triton"}
    with pytest.raises(ValueError, match=r"does not fit: for rope .* cache_dtype=float8_e4m3fn"):
        setup_for(tiny("qwen3"), plan=plan)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "gluon_hopper"])
def test_in_bfloat16_the_error_is_within_twice_that_of_transformers(tiny, provider):
    if provider == "gluon_hopper" and DEVICE.platform.arch != "sm_90":
        pytest.skip("it needs a Hopper GPU")
    folder = tiny("qwen3", head_dim=128, **TWO_LAYERS)
    kernels = f"attention={provider}"
    llm = small_llm(folder, dtype="bfloat16", kv_cache_dtype="fp8", kernels=kernels)
    outputs = generate(llm, [*PROMPTS, random_prompt(700)], 40, prompt_logprobs=0)

    exact = oracle_logprobs(oracle_for(folder), outputs)
    peer = Oracle(folder, torch.bfloat16, DEVICE.torch)
    with quantized_cache(peer, None):
        peer_errors = oracle_logprobs(peer, outputs) - exact
    errors = own_logprobs(outputs) - exact
    assert errors.norm() < 2 * peer_errors.norm()
    assert errors[-40:].norm() < 2 * peer_errors[-40:].norm()  # the longest prompt's reply
