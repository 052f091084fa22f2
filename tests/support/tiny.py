"""Tiny random checkpoints in each family's published format.

Names and shapes are spelled out here, independently of transformers. So that bugs change the greedy
tokens, attention is sharp, rope_theta is small (every frequency turns within a short prompt) and no
norm or bias is neutral. Token ids 0 to 255 are the bytes, and the special tokens follow.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.tiny_experts import (
    PUBLISHED_LAYOUTS,
    QWEN3_EXPERTS,
    add_gpt_oss_experts,
    add_qwen_experts,
    in_layout,
    is_sparse,
)
from tests.support.tiny_hybrid import add_gated_delta, as_published, finish_decoder, hybrid_config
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
    qwen3_5="Qwen3_5ForConditionalGeneration",
    qwen3_5_moe="Qwen3_5MoeForConditionalGeneration",
    qwen3_5_moe_text="Qwen3_5MoeForCausalLM",
    qwen3_5_text="Qwen3_5ForCausalLM",
    qwen3_moe="Qwen3MoeForCausalLM",
    qwen3_vl="Qwen3VLForConditionalGeneration",
    qwen3_vl_moe="Qwen3VLMoeForConditionalGeneration",
)
# These only combine the parts of other families, so they have fewer tests, of their own.
DERIVED_FAMILIES = ("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_vl_moe")
FAMILIES = tuple(family for family in ARCHITECTURES if family not in DERIVED_FAMILIES)
# The families with Qwen3-VL's tower, processors and tensor names.
QWEN3_VISION = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
VL_PLACEHOLDERS = {
    kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")
}
OMNI_PLACEHOLDERS = dict(
    image="<|vision_bos|><|IMAGE|><|vision_eos|>",
    video="<|vision_bos|><|VIDEO|><|vision_eos|>",
    audio="<|audio_bos|><|AUDIO|><|audio_eos|>",
)
PLACEHOLDERS = dict(
    dict.fromkeys(["qwen2_5_vl", *QWEN3_VISION], VL_PLACEHOLDERS), qwen2_5_omni=OMNI_PLACEHOLDERS
)
VISION_FAMILIES = tuple(family for family in FAMILIES if family in PLACEHOLDERS)
VOCAB = 288  # larger than the tokenizer, as in the published Qwen checkpoints

# The names of the special tokens, in the order of their ids.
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

# The special tokens' ids in the Qwen families. The first three are the same in all families.
PAD = 256
START = 257
EOS = 258
VISION_START = 259
VISION_END = 260
IMAGE = 261
VIDEO = 262
AUDIO = 263
AUDIO_START = 264
AUDIO_END = 265


def decoder_config(family: str) -> Json:
    """Returns the config of a family's tiny decoder."""
    config: Json = dict(
        vocab_size=VOCAB,
        intermediate_size=192,
        num_hidden_layers=4,
        hidden_act="silu",
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        rms_norm_eps=1e-6,
        rope_theta=10.0,
        rope_scaling=None,
        tie_word_embeddings=family in ("llama", "qwen3_vl"),
        bos_token_id=START if family == "llama" else PAD,
        eos_token_id=EOS,
        use_cache=True,
    )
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
        if family == "qwen2_5_vl":
            kind = dict(type="mrope")
        else:
            kind = dict(type="default", rope_type="default")
        config.update(hidden_size=256, rope_scaling=dict(kind, mrope_section=[8, 12, 12]))
        config.update(sliding_window=8, use_sliding_window=False)
    elif family == "gpt_oss":
        unquantized = [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ]
        yarn = dict(rope_type="yarn", factor=32.0, beta_fast=32.0, beta_slow=1.0, truncate=False)
        config.update(
            hidden_size=160,
            intermediate_size=96,
            head_dim=64,
            attention_bias=True,
            rms_norm_eps=1e-5,
            num_local_experts=8,
            num_experts_per_tok=4,
            swiglu_limit=7.0,
            pad_token_id=PAD,
            bos_token_id=None,
            sliding_window=8,
            layer_types=["sliding_attention", "full_attention"] * 2,
            rope_theta=1000,
            rope_scaling=dict(yarn, original_max_position_embeddings=256),
            quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=unquantized),
        )
    elif family.startswith("qwen3_5"):
        config.update(hybrid_config(family))
    else:
        mrope = dict(mrope_interleaved=True, mrope_section=[12, 10, 10], rope_type="default")
        config.update(hidden_size=160, head_dim=64, rope_scaling=mrope if "_vl" in family else None)
        if "moe" in family:
            config.update(QWEN3_EXPERTS, num_attention_heads=6)
    return config


def add_decoder(weights: Weights, family: str, config: Json) -> None:
    root = "thinker." if family == "qwen2_5_omni" else ""
    prefix = "model.language_model" if family in QWEN3_VISION else f"{root}model"
    vocab_size = config["vocab_size"]
    hidden_size = config["hidden_size"]
    is_tied = config["tie_word_embeddings"]
    is_hybrid = family.startswith("qwen3_5")

    embedding_std = 0.25 if is_tied else 0.5
    weights.vocabulary(f"{prefix}.embed_tokens", vocab_size, hidden_size, std=embedding_std)
    for index in range(config["num_hidden_layers"]):
        layer = f"{prefix}.layers.{index}"
        weights.norm(f"{layer}.input_layernorm", hidden_size)
        weights.norm(f"{layer}.post_attention_layernorm", hidden_size)
        if is_hybrid and config["layer_types"][index] == "linear_attention":
            add_gated_delta(weights, config, f"{layer}.linear_attn")
        else:
            add_attention(weights, family, config, f"{layer}.self_attn")
        add_mlp(weights, config, f"{layer}.mlp", index)
    if is_tied:
        # The signs are mixed, or the LM head would favour repeating the input token.
        weights.add(f"{prefix}.norm.weight", hidden_size, std=0.6)
    else:
        weights.norm(f"{prefix}.norm", hidden_size)
        head_std = 2 / math.sqrt(hidden_size)
        weights.vocabulary(f"{root}lm_head", vocab_size, hidden_size, std=head_std)
    if is_hybrid:
        finish_decoder(weights, config, prefix)


def add_attention(weights: Weights, family: str, config: Json, name: str) -> None:
    hidden_size = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden_size // num_heads)
    q_size = num_heads * head_dim
    kv_size = config["num_key_value_heads"] * head_dim
    o_proj_bias = not family.startswith("qwen2") and config.get("attention_bias", False)
    qkv_bias = family.startswith("qwen2") or o_proj_bias
    sharpness = 1.1 if family == "gpt_oss" else 1.5  # gpt-oss's YaRN sharpens attention as well.

    q_outputs = 2 * q_size if family.startswith("qwen3_5") else q_size  # Each head has a gate.
    weights.linear(f"{name}.q_proj", q_outputs, hidden_size, bias=qkv_bias, gain=sharpness)
    weights.linear(f"{name}.k_proj", kv_size, hidden_size, bias=qkv_bias, gain=sharpness)
    weights.linear(f"{name}.v_proj", kv_size, hidden_size, bias=qkv_bias)
    weights.linear(f"{name}.o_proj", hidden_size, q_size, bias=o_proj_bias)
    if family.startswith("qwen3"):
        weights.norm(f"{name}.q_norm", head_dim, gain=sharpness)
        weights.norm(f"{name}.k_norm", head_dim, gain=sharpness)
    if family == "gpt_oss":
        weights.add(f"{name}.sinks", num_heads, std=1.0, mean=3.0)


def add_mlp(weights: Weights, config: Json, name: str, index: int) -> None:
    if is_sparse(config, index):
        add_qwen_experts(weights, config, name)
    elif "num_local_experts" in config:
        add_gpt_oss_experts(weights, config, name)
    else:
        sizes = (config["hidden_size"], config["intermediate_size"])
        weights.gated_mlp(name, *sizes, bias=config.get("mlp_bias", False))


def add_model(weights: Weights, family: str, config_changes: Json, vision_sizes: Json) -> Json:
    """Adds a whole model's weights, and returns its config.json."""
    text = decoder_config(family) | config_changes
    if family.startswith("qwen3_5"):
        text = as_published(text)
    add_decoder(weights, family, text)
    hidden_size = text["hidden_size"]
    config: Json = dict(architectures=[ARCHITECTURES[family]], model_type=family)
    vision_token_ids = dict(
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )

    if family == "gpt_oss":  # Its published config names no dtype.
        return config | text
    if family in QWEN3_VISION:
        if family.startswith("qwen3_5"):
            vision_sizes = dict(depth=2) | vision_sizes | dict(deepstack_blocks=())
        vision = add_qwen3_vision(weights, "model.visual", hidden_size, **vision_sizes)
        return dict(
            config | vision_token_ids,
            text_config=dict(model_type=f"{family}_text", dtype="bfloat16") | text,
            vision_config=dict(vision, model_type=family),
            tie_word_embeddings=text["tie_word_embeddings"],
        )
    config["torch_dtype"] = "bfloat16"
    if family == "qwen2_5_vl":
        vision = add_qwen2_5_vision(weights, "visual", hidden_size, fused_qkv=True)
        return dict(config | vision_token_ids | text, vision_config=vision)
    if family == "qwen2_5_omni":
        thinker = add_omni_towers(weights, text)
        return dict(config, thinker_config=thinker, enable_audio_output=False, enable_talker=False)
    return config | text


def add_omni_towers(weights: Weights, text: Json) -> Json:
    """Adds all of Qwen2.5-Omni but its decoder, and returns its thinker_config."""
    vision = add_qwen2_5_vision(weights, "thinker.visual", text["hidden_size"], fused_qkv=False)
    audio = add_audio(weights, "thinker.audio_tower", text["hidden_size"])
    # These stand in for the speech stages, which a loader must skip.
    weights.norm("talker.model.norm", 8)
    weights.linear("token2wav.code2wav_dit_model.proj_out", 8, 8)
    return dict(
        model_type="qwen2_5_omni_thinker",
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        image_token_index=IMAGE,
        video_token_index=VIDEO,
        audio_token_index=AUDIO,
        audio_start_token_id=AUDIO_START,
        audio_end_token_id=AUDIO_END,
        bos_token_id=START,
        eos_token_id=EOS,
        pad_token_id=PAD,
        position_id_per_seconds=25,
        seconds_per_chunk=2,
        text_config=text
        | dict(model_type="qwen2_5_omni_text", bos_token_id=None, eos_token_id=None),
        vision_config=dict(vision, model_type="qwen2_5_omni_vision_encoder"),
        audio_config=audio,
    )


def byte_level_alphabet() -> list[str]:
    """Returns the character that stands for each byte in a byte-level BPE vocabulary."""
    alphabet = [chr(byte) for byte in range(256)]
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    for index, byte in enumerate(unprintable):
        alphabet[byte] = chr(256 + index)
    return alphabet


def write_tokenizer(family: str, folder: Path) -> None:
    """Writes tokenizer.json, tokenizer_config.json and the chat template."""
    vocab = {character: byte for byte, character in enumerate(byte_level_alphabet())}
    names = dict(llama=CHATML, gpt_oss=HARMONY, qwen2_5_omni=OMNI).get(family, QWEN)
    special_tokens = [f"<|{name}|>" for name in names]
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    config: Json = dict(
        tokenizer_class="PreTrainedTokenizerFast",
        pad_token=tokenizer.id_to_token(PAD),
        eos_token=tokenizer.id_to_token(EOS),
    )
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
        config.update(tokenizer_class="Qwen2Tokenizer", bos_token=None, unk_token=None)
    if family.startswith("qwen3"):
        tokenizer.add_tokens(["<think>", "</think>"])
    if family == "qwen2_5_omni":
        media_names = [name for name in OMNI if name not in CHATML]
        config["extra_special_tokens"] = {
            f"{name.lower()}_token": f"<|{name}|>" for name in media_names
        }
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    (folder / "chat_template.jinja").write_text(chat_template(family))


def chat_template(family: str) -> str:
    """Returns a minimal template in the family's format, which is ChatML or Harmony."""
    parts = {"text": "{{ part.text }}"} | PLACEHOLDERS.get(family, {})
    branches = "".join(
        f"{{% if part.type == '{kind}' %}}{text}{{% endif %}}" for kind, text in parts.items()
    )
    content = "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    content += branches + "{% endfor %}{% endif %}"
    if family == "gpt_oss":
        channel = "{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        turn = "<|start|>{{ m.role }}" + channel + "<|message|>" + content + "<|end|>"
        generation_prompt = "<|start|>assistant"
    else:
        turn = "<|im_start|>{{ m.role }}\n" + content + "<|im_end|>\n"
        generation_prompt = "<|im_start|>assistant\n"
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"


def write_sharded_weights(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Writes two files and their index. The tensors alternate, so every layer spans both files."""
    file_names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {name: file_names[index % 2] for index, name in enumerate(tensors)}
    for file_name in file_names:
        names = [name for name in tensors if weight_map[name] == file_name]
        shard = {name: tensors[name] for name in names}
        save_file(shard, folder / file_name, {"format": "pt"})
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = dict(metadata=dict(total_size=total_size), weight_map=weight_map)
    write_json(folder / "model.safetensors.index.json", index)


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def make_tiny(
    family: str,
    folder: Path,
    seed: int = 0,
    vision_sizes: Json | None = None,
    experts_layout: str | None = None,
    **config_changes: Any,
) -> Path:
    """Writes a checkpoint into `folder`, and returns the folder.

    `config_changes` update the decoder's config before its weights are made. For Qwen3-VL,
    `vision_sizes` are arguments of `add_qwen3_vision`. Qwen's experts have their family's
    published layout, or the `experts_layout`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    weights = Weights(seed)
    config = add_model(weights, family, config_changes, vision_sizes or {})
    layout = experts_layout or PUBLISHED_LAYOUTS.get(family, "stacked")
    weights.tensors = in_layout(weights.tensors, layout)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", dict(eos_token_id=[EOS, PAD], pad_token_id=PAD))
    if family in PLACEHOLDERS:
        for name, content in processor_files(family).items():
            write_json(folder / f"{name}.json", content)
    write_tokenizer(family, folder)
    if family == "llama":
        save_file(weights.tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        write_sharded_weights(weights.tensors, folder)
    return folder
