"""The schemas of transformers' base classes, which the files in `families/` extend."""

from turnout.config.schema import Schema

# PreTrainedConfig, which every config class inherits.
PRETRAINED = Schema(
    defaults={"dtype": None},
    extras={"torch_dtype": None, "quantization_config": None, "compression_config": None},
    restricted={
        "is_encoder_decoder": (False, None),
        "per_layer_config": (None, {}),
        "configuration_files": (None,),
    },
    inert=(
        "architectures",
        "transformers_version",
        "output_hidden_states",
        "return_dict",
        "chunk_size_feed_forward",
        "id2label",
        "label2id",
        "problem_type",
        "initializer_range",
    ),
)

# What the config classes of all decoders share.
DECODER = PRETRAINED.extend(
    defaults={"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_parameters": None},
    extras={
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "partial_rotary_factor": None,
        "original_max_position_embeddings": None,
    },
    restricted={"is_causal": (True,), "kv_sharing_modes": (None,)},
    # The end-of-sequence tokens are read with the generation config.
    inert=("use_cache", "attention_dropout", "pad_token_id", "bos_token_id", "eos_token_id"),
)

# The fields by which the Qwen2 and Qwen3 classes give their later layers a sliding window.
QWEN_WINDOW_DEFAULTS = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}

# The keys that transformers' KV cache obeys even where the model's attention has no window.
CACHE_WINDOW_EXTRAS = {"sliding_window": None, "attention_chunk_size": None, "layer_types": None}

# What the config classes of all vision towers share.
VISION_TOWER = PRETRAINED.extend(
    defaults={
        "num_heads": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "rope_parameters": None,
    },
    extras={"rope_theta": 10000.0, "rope_scaling": None},
    restricted={"is_causal": (False, None)},
    inert=("in_channels", "out_hidden_size"),
    aliases={"num_attention_heads": "num_heads", "num_hidden_layers": "depth"},
)

# What the image and video processors of the Qwen families share. They neither crop nor pad.
PIXEL_PROCESSOR = Schema(
    defaults={
        "resample": 3,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "patch_size": 14,
        "merge_size": 2,
        "temporal_patch_size": 2,
    },
    restricted={"do_resize": (True,), "input_data_format": (None,)},
    inert=(
        "do_convert_rgb",
        "default_to_square",
        "do_center_crop",
        "crop_size",
        "do_pad",
        "pad_size",
        "data_format",
        "device",
        "return_tensors",
    ),
)
