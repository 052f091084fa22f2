"""The tiny checkpoints' vision and audio towers, and their processors' files.

Each `add_` function adds a tower's weights and returns its config.
"""

from collections.abc import Sequence
from typing import Any

from tests.support.weights import Weights

Json = dict[str, Any]


def add_qwen2_5_vision(weights: Weights, prefix: str, output_size: int, fused_qkv: bool) -> Json:
    size = 64
    inner = 84
    depth = 4
    weights.linear(f"{prefix}.patch_embed.proj", size, 3, 2, 14, 14)
    for index in range(depth):
        block = f"{prefix}.blocks.{index}"
        weights.norm(f"{block}.norm1", size)
        weights.norm(f"{block}.norm2", size)
        for name in ["qkv"] if fused_qkv else ["q", "k", "v"]:
            weights.linear(f"{block}.attn.{name}", len(name) * size, size, bias=True, gain=1.3)
        weights.linear(f"{block}.attn.proj", size, size, bias=True, gain=0.5)
        weights.gated_mlp(f"{block}.mlp", size, inner, bias=True)
    weights.norm(f"{prefix}.merger.ln_q", size)
    weights.linear(f"{prefix}.merger.mlp.0", 4 * size, 4 * size, bias=True)
    weights.linear(f"{prefix}.merger.mlp.2", output_size, 4 * size, bias=True)
    return dict(
        depth=depth,
        hidden_size=size,
        intermediate_size=inner,
        out_hidden_size=output_size,
        num_heads=2,
        in_chans=3,
        hidden_act="silu",
        patch_size=14,
        spatial_patch_size=14,
        spatial_merge_size=2,
        temporal_patch_size=2,
        window_size=112,
        fullatt_block_indexes=[1, 3],
        tokens_per_second=2 if fused_qkv else 25,
    )


def add_qwen3_vision(
    weights: Weights,
    prefix: str,
    output_size: int,
    size: int = 64,
    inner: int = 96,
    depth: int = 5,
    deepstack_blocks: Sequence[int] = (1, 2, 3),
) -> Json:
    weights.linear(f"{prefix}.patch_embed.proj", size, 3, 2, 16, 16, bias=True, gain=2.0)
    weights.add(f"{prefix}.pos_embed.weight", 36, size, std=1.0)
    for index in range(depth):
        block = f"{prefix}.blocks.{index}"
        weights.norm(f"{block}.norm1", size, bias=True)
        weights.norm(f"{block}.norm2", size, bias=True)
        weights.linear(f"{block}.attn.qkv", 3 * size, size, bias=True, gain=1.3)
        weights.linear(f"{block}.attn.proj", size, size, bias=True, gain=0.5)
        weights.linear(f"{block}.mlp.linear_fc1", inner, size, bias=True)
        weights.linear(f"{block}.mlp.linear_fc2", size, inner, bias=True)
    deepstack_mergers = [f"deepstack_merger_list.{index}" for index in range(len(deepstack_blocks))]
    for name in ["merger", *deepstack_mergers]:
        weights.norm(f"{prefix}.{name}.norm", size if name == "merger" else 4 * size, bias=True)
        weights.linear(f"{prefix}.{name}.linear_fc1", 4 * size, 4 * size, bias=True)
        weights.linear(f"{prefix}.{name}.linear_fc2", output_size, 4 * size, bias=True)
    return dict(
        depth=depth,
        hidden_size=size,
        intermediate_size=inner,
        out_hidden_size=output_size,
        num_heads=2,
        in_channels=3,
        hidden_act="gelu_pytorch_tanh",
        patch_size=16,
        spatial_merge_size=2,
        temporal_patch_size=2,
        num_position_embeddings=36,
        deepstack_visual_indexes=list(deepstack_blocks),
    )


def add_audio(weights: Weights, prefix: str, output_size: int) -> Json:
    size = 64
    inner = 96
    depth = 2
    weights.linear(f"{prefix}.conv1", size, 128, 3, bias=True, gain=2.0)
    weights.linear(f"{prefix}.conv2", size, size, 3, bias=True, gain=2.0)
    weights.add(f"{prefix}.audio_bos_eos_token.weight", 2, output_size, std=0.5)
    for index in range(depth):
        layer = f"{prefix}.layers.{index}"
        for name in ("q", "k", "v", "out"):
            weights.linear(f"{layer}.self_attn.{name}_proj", size, size, bias=name != "k")
        weights.norm(f"{layer}.self_attn_layer_norm", size, bias=True)
        weights.norm(f"{layer}.final_layer_norm", size, bias=True)
        weights.linear(f"{layer}.fc1", inner, size, bias=True)
        weights.linear(f"{layer}.fc2", size, inner, bias=True)
    weights.norm(f"{prefix}.ln_post", size, bias=True)
    weights.linear(f"{prefix}.proj", output_size, size, bias=True, gain=0.6)
    return dict(
        model_type="qwen2_5_omni_audio_encoder",
        d_model=size,
        encoder_ffn_dim=inner,
        encoder_layers=depth,
        encoder_attention_heads=2,
        output_dim=output_size,
        num_mel_bins=128,
        max_source_positions=1500,
        n_window=100,
        activation_function="gelu",
        scale_embedding=False,
    )


def processor_files(family: str) -> dict[str, Json]:
    """Returns the content of a family's processor files, by their names without ".json"."""
    common: Json = dict(temporal_patch_size=2, merge_size=2)
    if family.startswith("qwen3"):
        common.update(
            patch_size=16,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
            processor_class="Qwen3VLProcessor",
        )
        image = dict(common, size=dict(shortest_edge=4096, longest_edge=64 * 32 * 32))
        video = dict(common, size=dict(shortest_edge=4096, longest_edge=512 * 32 * 32))
        return dict(
            preprocessor_config=dict(image, image_processor_type="Qwen2VLImageProcessorFast"),
            video_preprocessor_config=dict(video, video_processor_type="Qwen3VLVideoProcessor"),
        )
    is_omni = family == "qwen2_5_omni"
    common.update(
        patch_size=14,
        min_pixels=3136,
        max_pixels=64 * 28 * 28,
        image_processor_type="Qwen2VLImageProcessor",
        image_mean=[0.48145466, 0.4578275, 0.40821073],
        image_std=[0.26862954, 0.26130258, 0.27577711],
        processor_class="Qwen2_5OmniProcessor" if is_omni else "Qwen2_5_VLProcessor",
    )
    if is_omni:
        common.update(
            feature_extractor_type="WhisperFeatureExtractor",
            feature_size=128,
            return_attention_mask=True,
        )
        common.update(n_fft=400, hop_length=160, chunk_length=30, sampling_rate=16000)
    return dict(preprocessor_config=common)
