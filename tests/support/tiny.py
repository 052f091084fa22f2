"""Tiny random checkpoints in each family's published format.

Names and shapes are spelled out here, independent of transformers. So that bugs change the greedy tokens, attention
is sharp, rope_theta is small (every frequency turns within a short prompt) and no norm or bias is neutral.
Token ids 0..255 are the bytes; special tokens follow, with rows scaled down so that they lose the argmax.
"""

import json
import math
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.tiny_towers import (
    Json,
    add_audio,
    add_qwen2_5_vision,
    add_qwen3_vision,
    processor_files,
)
from tests.support.weights import Weights

ARCHITECTURES = dict(
    gpt_oss="GptOssForCausalLM",
    llama="LlamaForCausalLM",
    qwen2="Qwen2ForCausalLM",
    qwen2_5_omni="Qwen2_5OmniModel",
    qwen2_5_vl="Qwen2_5_VLForConditionalGeneration",
    qwen3="Qwen3ForCausalLM",
    qwen3_vl="Qwen3VLForConditionalGeneration",
)
FAMILIES = tuple(ARCHITECTURES)
VL_PLACEHOLDERS = {
    kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")
}
OMNI_PLACEHOLDERS = dict(
    image="<|vision_bos|><|IMAGE|><|vision_eos|>",
    video="<|vision_bos|><|VIDEO|><|vision_eos|>",
    audio="<|audio_bos|><|AUDIO|><|audio_eos|>",
)
PLACEHOLDERS = dict(
    qwen2_5_omni=OMNI_PLACEHOLDERS, qwen2_5_vl=VL_PLACEHOLDERS, qwen3_vl=VL_PLACEHOLDERS
)
VISION_FAMILIES = tuple(PLACEHOLDERS)
VOCAB = 288  # larger than the tokenizer, as in the published Qwen checkpoints
CHATML = ["endoftext", "im_start", "im_end"]
QWEN = [*CHATML, "vision_start", "vision_end", "image_pad", "video_pad"]
OMNI = [*CHATML, "vision_bos", "vision_eos", "IMAGE", "VIDEO", "AUDIO", "audio_bos", "audio_eos"]
HARMONY = [
    "endoftext",
    "startoftext",
    "return",
    "constrain",
    "channel",
    "start",
    "end",
    "message",
    "call",
]
PAD, START, EOS, VISION_START, VISION_END, IMAGE, VIDEO, AUDIO, AUDIO_START, AUDIO_END = range(
    256, 266
)


def decoder_config(family: str) -> Json:
    config: Json = dict(
        vocab_size=VOCAB, intermediate_size=192, num_hidden_layers=4, hidden_act="silu",
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=8192, rms_norm_eps=1e-6,
        rope_theta=10.0, rope_scaling=None, tie_word_embeddings=family in ("llama", "qwen3_vl"),
        bos_token_id=START if family == "llama" else PAD, eos_token_id=EOS, use_cache=True,
    )  # fmt: skip
    if family == "llama":
        config.update(
            hidden_size=192,
            num_attention_heads=6,
            rms_norm_eps=1e-5,
            attention_bias=False,
            mlp_bias=False,
        )
    elif family == "qwen2":
        config.update(hidden_size=320, num_attention_heads=10)
        # The published window is switched off too; this one is short enough to punish using it.
        config.update(sliding_window=8, use_sliding_window=False, max_window_layers=2)
    elif family.startswith("qwen2_5"):
        kind = (
            dict(type="mrope")
            if family == "qwen2_5_vl"
            else dict(type="default", rope_type="default")
        )
        config.update(hidden_size=256, rope_scaling=dict(kind, mrope_section=[8, 12, 12]))
        config.update(sliding_window=8, use_sliding_window=False)
    elif family == "gpt_oss":
        kept = [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ]
        yarn = dict(rope_type="yarn", factor=32.0, beta_fast=32.0, beta_slow=1.0, truncate=False)
        config.update(
            hidden_size=160, intermediate_size=96, head_dim=64, attention_bias=True, rms_norm_eps=1e-5,
            num_local_experts=8, num_experts_per_tok=4, swiglu_limit=7.0, pad_token_id=PAD, bos_token_id=None,
            sliding_window=8, layer_types=["sliding_attention", "full_attention"] * 2, rope_theta=1000,
            rope_scaling=dict(yarn, original_max_position_embeddings=256),
            quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=kept),
        )  # fmt: skip
    else:
        mrope = dict(mrope_interleaved=True, mrope_section=[12, 10, 10], rope_type="default")
        config.update(
            hidden_size=160, head_dim=64, rope_scaling=mrope if family == "qwen3_vl" else None
        )
    return config


def add_decoder(w: Weights, family: str, config: Json) -> None:
    root = "thinker." if family == "qwen2_5_omni" else ""
    model = "model.language_model" if family == "qwen3_vl" else f"{root}model"
    size, inner, heads = (
        config["hidden_size"],
        config["intermediate_size"],
        config["num_attention_heads"],
    )
    head_dim = config.get("head_dim", size // heads)
    kv_size = config["num_key_value_heads"] * head_dim
    output_bias = not family.startswith("qwen2") and config.get("attention_bias", False)
    qkv_bias = family.startswith("qwen2") or output_bias
    tied, sharp = (
        config["tie_word_embeddings"],
        1.1 if family == "gpt_oss" else 1.5,
    )  # YaRN sharpens as well
    w.vocabulary(f"{model}.embed_tokens", config["vocab_size"], size, std=0.25 if tied else 0.5)
    for index in range(config["num_hidden_layers"]):
        layer = f"{model}.layers.{index}"
        w.norm(f"{layer}.input_layernorm", size)
        w.norm(f"{layer}.post_attention_layernorm", size)
        w.linear(f"{layer}.self_attn.q_proj", heads * head_dim, size, bias=qkv_bias, gain=sharp)
        w.linear(f"{layer}.self_attn.k_proj", kv_size, size, bias=qkv_bias, gain=sharp)
        w.linear(f"{layer}.self_attn.v_proj", kv_size, size, bias=qkv_bias)
        w.linear(f"{layer}.self_attn.o_proj", size, heads * head_dim, bias=output_bias)
        if family in ("qwen3", "qwen3_vl"):
            w.norm(f"{layer}.self_attn.q_norm", head_dim, gain=sharp)
            w.norm(f"{layer}.self_attn.k_norm", head_dim, gain=sharp)
        if experts := config.get("num_local_experts"):
            w.add(f"{layer}.self_attn.sinks", heads, std=1.0, mean=3.0)
            w.linear(f"{layer}.mlp.router", experts, size, bias=True)
            w.mxfp4(
                f"{layer}.mlp.experts.gate_up_proj", experts, 2 * inner, size, gain=5.0
            )  # reaches the clamp
            w.mxfp4(f"{layer}.mlp.experts.down_proj", experts, size, inner, gain=0.07)
        else:
            w.gated_mlp(f"{layer}.mlp", size, inner, bias=config.get("mlp_bias", False))
    if tied:  # mixed signs, or the output head would favour repeating the input token
        w.add(f"{model}.norm.weight", size, std=0.6)
    else:
        w.norm(f"{model}.norm", size)
        w.vocabulary(f"{root}lm_head", config["vocab_size"], size, std=2 / math.sqrt(size))


def add_model(family: str, w: Weights, config_changes: Json) -> Json:
    """Make the weights and return config.json."""
    text = decoder_config(family) | config_changes
    add_decoder(w, family, text)
    head: Json = dict(architectures=[ARCHITECTURES[family]], model_type=family)
    if family == "gpt_oss":  # whose published config names no dtype
        return head | text
    size, marks = (
        text["hidden_size"],
        dict(vision_start_token_id=VISION_START, vision_end_token_id=VISION_END),
    )
    ids = dict(marks, image_token_id=IMAGE, video_token_id=VIDEO)
    if family == "qwen3_vl":
        return dict(
            head | ids,
            text_config=dict(model_type="qwen3_vl_text", dtype="bfloat16") | text,
            vision_config=add_qwen3_vision(w, "model.visual", size),
            tie_word_embeddings=text["tie_word_embeddings"],
        )
    head["torch_dtype"] = "bfloat16"
    if family == "qwen2_5_vl":
        return dict(
            head | ids | text, vision_config=add_qwen2_5_vision(w, "visual", size, fused_qkv=True)
        )
    if family == "qwen2_5_omni":
        vision = add_qwen2_5_vision(w, "thinker.visual", size, fused_qkv=False)
        thinker = dict(
            marks, model_type="qwen2_5_omni_thinker", image_token_index=IMAGE, video_token_index=VIDEO,
            audio_token_index=AUDIO, audio_start_token_id=AUDIO_START, audio_end_token_id=AUDIO_END,
            bos_token_id=START, eos_token_id=EOS, pad_token_id=PAD, position_id_per_seconds=25, seconds_per_chunk=2,
            text_config=dict(text, model_type="qwen2_5_omni_text", bos_token_id=None, eos_token_id=None),
            vision_config=dict(vision, model_type="qwen2_5_omni_vision_encoder"),
            audio_config=add_audio(w, "thinker.audio_tower", size),
        )  # fmt: skip
        w.norm("talker.model.norm", 8)  # stand-ins for the speech stages, which a loader must skip
        w.linear("token2wav.code2wav_dit_model.proj_out", 8, 8)
        return dict(head, thinker_config=thinker, enable_audio_output=False, enable_talker=False)
    return head | text


def write_tokenizer(family: str, out: Path) -> None:
    """Write tokenizer.json, tokenizer_config.json and the chat template."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    tokens = [
        f"<|{name}|>"
        for name in dict(llama=CHATML, gpt_oss=HARMONY, qwen2_5_omni=OMNI).get(family, QWEN)
    ]
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(tokens)
    config: Json = dict(
        tokenizer_class="PreTrainedTokenizerFast", pad_token=tokens[0], eos_token=tokens[2]
    )
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens(
            ["<tool_call>", "</tool_call>", *(["<think>", "</think>"] if "qwen3" in family else [])]
        )
        config.update(tokenizer_class="Qwen2Tokenizer", bos_token=None, unk_token=None)
    if family == "qwen2_5_omni":
        config["extra_special_tokens"] = {
            f"{name.lower()}_token": f"<|{name}|>" for name in OMNI[3:]
        }
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "tokenizer_config.json").write_text(json.dumps(config, indent=2))

    parts = {"text": "{{ part.text }}"} | PLACEHOLDERS.get(family, {})
    branches = "".join(
        f"{{% if part.type == '{kind}' %}}{text}{{% endif %}}" for kind, text in parts.items()
    )
    body = "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    body += branches + "{% endfor %}{% endif %}"
    turn, reply = "<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n", "<|im_start|>assistant\n"
    if family == "gpt_oss":
        channel = "{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        turn, reply = (
            "<|start|>{{ m.role }}" + channel + "<|message|>" + body + "<|end|>",
            "<|start|>assistant",
        )
    template = (
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + reply
        + "{% endif %}"
    )
    (out / "chat_template.jinja").write_text(template)


def make_tiny(family: str, out: Path, seed: int = 0, **config_changes: Any) -> Path:
    """Write a checkpoint into `out`. `config_changes` update the decoder's config before its weights are made."""
    out.mkdir(parents=True, exist_ok=True)
    w = Weights(seed)
    files = dict(config=add_model(family, w, config_changes))
    files["generation_config"] = dict(eos_token_id=[EOS, PAD], pad_token_id=PAD)
    if family in VISION_FAMILIES:
        files |= processor_files(family)
    write_tokenizer(family, out)
    shards = (
        ["model.safetensors"]
        if family == "llama"
        else [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    )
    where = {
        name: shards[index % len(shards)] for index, name in enumerate(w.tensors)
    }  # layers span shards
    for shard in shards:
        save_file(
            {name: t for name, t in w.tensors.items() if where[name] == shard},
            out / shard,
            {"format": "pt"},
        )
    if len(shards) > 1:
        metadata = dict(total_size=sum(tensor.nbytes for tensor in w.tensors.values()))
        files["model.safetensors.index"] = dict(metadata=metadata, weight_map=where)
    for name, content in files.items():
        (out / f"{name}.json").write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    return out
