import json
from dataclasses import replace

import pytest
import torch

from tests.support.described import GIB, H100, setup_for
from turnout.engine.startup.memory import plan_memory


@pytest.fixture(scope="module")
def four_billion(tiny, tmp_path_factory):
    """A config with the sizes of Qwen3-VL-4B."""
    folder, config = (
        tmp_path_factory.mktemp("4b"),
        json.loads((tiny("qwen3_vl") / "config.json").read_text()),
    )
    text, vision = config["text_config"], config["vision_config"]
    text.update(
        vocab_size=151936,
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        head_dim=128,
    )
    text.update(num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=262144)
    text["rope_scaling"]["mrope_section"] = [24, 20, 20]
    vision.update(
        depth=24,
        hidden_size=1024,
        intermediate_size=4096,
        num_heads=16,
        num_position_embeddings=2304,
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def limits(folder, memory, **settings):
    return plan_memory(
        setup_for(folder, replace(H100, memory=memory * GIB), **settings), memory * GIB - GIB // 2
    )


def test_a_large_card_keeps_the_model_s_limits(four_billion):
    fitted = limits(four_billion, 80)
    assert (fitted.cache_length, fitted.media.allowed.max_pixels, fitted.warnings) == (
        262144,
        1 << 24,
        (),
    )


def test_unified_memory_keeps_a_tenth_of_what_is_free_for_the_host(four_billion):
    def blocks(free, **platform):
        return plan_memory(
            setup_for(four_billion, replace(H100, **platform)), free * GIB
        ).num_blocks

    assert blocks(73, unified_memory=True) == blocks(73, memory=73 * GIB) < blocks(73)


def test_24_gib_shrinks_the_context_and_says_so(four_billion):
    fitted = limits(four_billion, 24)
    assert 32768 < fitted.cache_length < 262144
    assert (
        f"the context is limited to {fitted.cache_length} of 262144 tokens" in fitted.warnings[-1]
    )


def test_images_shrink_too_unless_the_user_has_set_their_size(four_billion):
    fitted = limits(four_billion, 16)
    assert fitted.media.allowed.max_pixels == 1 << 22
    assert "images are scaled to 4194304 pixels" in fitted.warnings[0]
    assert (
        limits(
            four_billion, 16, mm_processor_kwargs={"max_pixels": 1 << 23}
        ).media.allowed.max_pixels
        == 1 << 23
    )


@pytest.mark.parametrize(
    ("memory", "settings", "message"),
    [
        (
            8,
            {},
            "fit on NVIDIA H100.*: it needs 8.3 GiB for weights.* but 7.3 GiB is available",
        ),
        (24, dict(kv_cache_memory_bytes=48 * GIB), "48.0 GiB for the KV cache"),
        (24, dict(kv_cache_memory_bytes=1000), "kv_cache_memory_bytes is 1000, but the smallest"),
        (80, dict(max_model_len=262145), "made for 262144 tokens"),
    ],
)
def test_what_cannot_fit_is_refused_from_the_config_alone(four_billion, memory, settings, message):
    with pytest.raises(ValueError, match=message):
        limits(four_billion, memory, **settings)


def test_the_default_dtype_suits_the_device(four_billion):
    def dtype(**platform):
        requirements = setup_for(four_billion, replace(H100, **platform)).requirements
        return requirements.dtype, requirements.weight_dtype

    assert (dtype(), dtype(bfloat16=False)) == ((torch.bfloat16, None), (torch.float16, None))
    assert dtype(kind="cpu") == (torch.float32, torch.bfloat16)
    with pytest.raises(ValueError, match="has no bfloat16"):
        setup_for(four_billion, replace(H100, bfloat16=False), dtype="bfloat16")
