"""Checkpoints with scales for an FP8 KV cache, beside transformers with a quantized cache."""

import pytest
import torch

from tests.support.engines import small_llm
from tests.support.quantized.checkpoint import save_with_compressed_tensors
from tests.support.quantized.comparisons import (
    all_logprobs_of,
    assert_matches,
    generate,
    random_prompt,
    scores_of,
)
from tests.support.quantized.formats import MODELOPT_KV_CACHE, RAGGED
from tests.support.quantized.layers import read_tensors

# transformers 5.17 has no other name for that argument.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
ATTENTION = "model.layers.0.self_attn"


def assert_uses_kv_scales(folder, oracle, key_scale, value_scale):
    """Asserts that a model of one layer quantizes its keys and values with these scales.

    If the user asks for a float32 cache, the model must ignore them.
    """
    from transformers import DynamicCache

    def fake_quantize(states, scale):
        return (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    class Fp8Cache(DynamicCache):
        def update(self, keys, values, *rest, **options):
            keys = fake_quantize(keys, key_scale.float())
            values = fake_quantize(values, value_scale.float())
            return super().update(keys, values, *rest, **options)

    prompt = random_prompt(90)
    (output,) = generate(small_llm(folder), [prompt], 8)
    reply = output.outputs[0].token_ids
    with torch.no_grad():
        logits = oracle.model(torch.tensor([prompt + reply]), past_key_values=Fp8Cache()).logits
    expected = scores_of(output, logits[0].log_softmax(-1))
    unquantized = scores_of(output, oracle.score(prompt, [], reply))
    # A key on the edge between two codes may get either, so there is no bound for each token.
    assert (all_logprobs_of(output) - expected).norm() < 0.1 * (unquantized - expected).norm()

    assert_matches(small_llm(folder, kv_cache_dtype="float32"), oracle)


def test_kv_scales_from_modelopt(quantized):
    checkpoint = quantized(MODELOPT_KV_CACHE)
    tensors = checkpoint.layers.tensors
    scales = [tensors[f"{ATTENTION}.{name}"] for name in ("k_proj.k_scale", "v_proj.v_scale")]
    assert_uses_kv_scales(checkpoint.folder, checkpoint.oracle, *scales)


@pytest.mark.parametrize(
    ("strategy", "presets"),
    [("tensor", {"Linear": "FP8"}), ("attn_head", {"Linear": "W4A16"}), ("tensor", {})],
    ids=["one scale", "a scale for each head", "16-bit weights"],
)
def test_kv_scales_from_compressed_tensors(tiny, tmp_path, strategy, presets):
    scheme = dict(num_bits=8, type="float", strategy=strategy)
    source = tiny("qwen3", **RAGGED)
    oracle = save_with_compressed_tensors(source, tmp_path, presets, kv_cache_scheme=scheme)
    tensors = read_tensors(tmp_path)
    scales = [tensors[f"{ATTENTION}.{name}"] for name in ("k_scale", "v_scale")]
    assert_uses_kv_scales(tmp_path, oracle, *scales)
