"""Qwen2.5-Omni's thinker, which writes text. The talker and token2wav, which speak it, are skipped."""

from dataclasses import replace

from turnout.config.families.qwen2_5_vl import BLOCK, VIDEO, VISION
from turnout.config.family import AudioDesign, BlockDesign, Family

AUDIO_BLOCK = BlockDesign(
    norms=("self_attn_layer_norm", "final_layer_norm"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    unbiased=("self_attn.k_proj",),
    output="self_attn.out_proj",
    up=("fc1",),
    down="fc2",
    eps=1e-5,
)
FAMILY = Family(
    architectures=(
        "Qwen2_5OmniModel",
        "Qwen2_5OmniForConditionalGeneration",
        "Qwen2_5OmniThinkerForConditionalGeneration",
    ),
    section="thinker_config",
    prefix="thinker.model",
    head="thinker.lm_head",
    skipped=("talker.", "token2wav.", "thinker.audio_tower.audio_bos_eos_token."),
    spellings={  # of a thinker that was saved alone
        "model.language_model.": "thinker.model.",
        **{f"model.{part}.": f"thinker.{part}." for part in ("visual", "audio_tower")},
        **{f"{part}.": f"thinker.{part}." for part in ("model", "lm_head", "visual", "audio_tower")},
    },
    qkv_bias=True,
    vision=replace(VISION, prefix="thinker.visual", block=replace(BLOCK, qkv=("attn.q", "attn.k", "attn.v"))),
    video=replace(VIDEO, fixed_pixels=True),
    audio=AudioDesign(prefix="thinker.audio_tower", block=AUDIO_BLOCK),
)
