"""The tiny checkpoints' vision and audio towers, and their processors' files. Each `add_` returns a config."""

from typing import Any

from tests.support.weights import Weights

Json = dict[str, Any]


def add_qwen2_5_vision(w: Weights, root: str, out: int, fused_qkv: bool) -> Json:
    size, inner, depth = 64, 84, 4
    w.linear(f"{root}.patch_embed.proj", size, 3, 2, 14, 14)
    for block in (f"{root}.blocks.{index}" for index in range(depth)):
        w.norm(f"{block}.norm1", size)
        w.norm(f"{block}.norm2", size)
        for name in ["qkv"] if fused_qkv else ["q", "k", "v"]:
            w.linear(f"{block}.attn.{name}", len(name) * size, size, bias=True, gain=1.3)
        w.linear(f"{block}.attn.proj", size, size, bias=True, gain=0.5)
        w.gated_mlp(f"{block}.mlp", size, inner, bias=True)
    w.norm(f"{root}.merger.ln_q", size)
    w.linear(f"{root}.merger.mlp.0", 4 * size, 4 * size, bias=True)
    w.linear(f"{root}.merger.mlp.2", out, 4 * size, bias=True)
    return dict(
        depth=depth, hidden_size=size, intermediate_size=inner, out_hidden_size=out, num_heads=2, in_chans=3,
        hidden_act="silu", patch_size=14, spatial_patch_size=14, spatial_merge_size=2, temporal_patch_size=2,
        window_size=112, fullatt_block_indexes=[1, 3], tokens_per_second=2 if fused_qkv else 25,
    )  # fmt: skip


def add_qwen3_vision(w: Weights, root: str, out: int) -> Json:
    size, inner, depth, taps = 64, 96, 5, [1, 2, 3]
    w.linear(f"{root}.patch_embed.proj", size, 3, 2, 16, 16, bias=True, gain=2.0)
    w.add(f"{root}.pos_embed.weight", 36, size, std=1.0)
    for block in (f"{root}.blocks.{index}" for index in range(depth)):
        w.norm(f"{block}.norm1", size, bias=True)
        w.norm(f"{block}.norm2", size, bias=True)
        w.linear(f"{block}.attn.qkv", 3 * size, size, bias=True, gain=1.3)
        w.linear(f"{block}.attn.proj", size, size, bias=True, gain=0.5)
        w.linear(f"{block}.mlp.linear_fc1", inner, size, bias=True)
        w.linear(f"{block}.mlp.linear_fc2", size, inner, bias=True)
    for name in ["merger", *(f"deepstack_merger_list.{index}" for index in range(len(taps)))]:
        w.norm(f"{root}.{name}.norm", size if name == "merger" else 4 * size, bias=True)
        w.linear(f"{root}.{name}.linear_fc1", 4 * size, 4 * size, bias=True)
        w.linear(f"{root}.{name}.linear_fc2", out, 4 * size, bias=True)
    return dict(
        model_type="qwen3_vl", depth=depth, hidden_size=size, intermediate_size=inner, out_hidden_size=out,
        num_heads=2, in_channels=3, hidden_act="gelu_pytorch_tanh", patch_size=16, spatial_merge_size=2,
        temporal_patch_size=2, num_position_embeddings=36, deepstack_visual_indexes=taps,
    )  # fmt: skip


def add_audio(w: Weights, root: str, out: int) -> Json:
    size, inner, depth = 64, 96, 2
    w.linear(f"{root}.conv1", size, 128, 3, bias=True, gain=2.0)
    w.linear(f"{root}.conv2", size, size, 3, bias=True, gain=2.0)
    w.add(f"{root}.audio_bos_eos_token.weight", 2, out, std=0.5)
    for layer in (f"{root}.layers.{index}" for index in range(depth)):
        for name in ("q", "k", "v", "out"):
            w.linear(f"{layer}.self_attn.{name}_proj", size, size, bias=name != "k")
        w.norm(f"{layer}.self_attn_layer_norm", size, bias=True)
        w.norm(f"{layer}.final_layer_norm", size, bias=True)
        w.linear(f"{layer}.fc1", inner, size, bias=True)
        w.linear(f"{layer}.fc2", size, inner, bias=True)
    w.norm(f"{root}.ln_post", size, bias=True)
    w.linear(f"{root}.proj", out, size, bias=True, gain=0.6)
    return dict(
        model_type="qwen2_5_omni_audio_encoder", d_model=size, encoder_ffn_dim=inner, encoder_layers=depth,
        encoder_attention_heads=2, output_dim=out, num_mel_bins=128, max_source_positions=1500, n_window=100,
        activation_function="gelu", scale_embedding=False,
    )  # fmt: skip


def processor_files(family: str) -> dict[str, Json]:
    common: Json = dict(temporal_patch_size=2, merge_size=2)
    if family == "qwen3_vl":
        common.update(
            patch_size=16,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
            processor_class="Qwen3VLProcessor",
        )
        image, video = (
            dict(common, size=dict(shortest_edge=4096, longest_edge=n * 32 * 32)) for n in (64, 512)
        )
        return dict(
            preprocessor_config=dict(image, image_processor_type="Qwen2VLImageProcessorFast"),
            video_preprocessor_config=dict(video, video_processor_type="Qwen3VLVideoProcessor"),
        )
    common.update(
        patch_size=14, min_pixels=3136, max_pixels=64 * 28 * 28, image_processor_type="Qwen2VLImageProcessor",
        image_mean=[0.48145466, 0.4578275, 0.40821073], image_std=[0.26862954, 0.26130258, 0.27577711],
        processor_class="Qwen2_5OmniProcessor" if family == "qwen2_5_omni" else "Qwen2_5_VLProcessor",
    )  # fmt: skip
    if family == "qwen2_5_omni":
        common.update(
            feature_extractor_type="WhisperFeatureExtractor",
            feature_size=128,
            return_attention_mask=True,
        )
        common.update(n_fft=400, hop_length=160, chunk_length=30, sampling_rate=16000)
    return dict(preprocessor_config=common)
