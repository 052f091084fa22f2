"""Declares what Turnout does with each key of a checkpoint's config files.

A `Schema` mirrors one config or processor class of transformers. The readers see a file only
through it, so they can neither honour a key that transformers ignores for that family nor
assume another default. The tests compare each schema with its class, and change each key in turn.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from turnout import validation


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The keys that transformers knows in one JSON object. Any other key is ignored, as there."""

    # The class's fields that Turnout honours, each with its value when it is left out.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # The same, for keys that are not fields of the class but that transformers reads anyway.
    extras: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Keys that are refused unless they are left out or have one of these values.
    restricted: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, hash=False)
    # Fields that cannot change the logits, or that only repeat a tensor's shape.
    inert: tuple[str, ...] = ()
    # Second names of fields (`attribute_map`). The second name wins if both are given.
    aliases: Mapping[str, str] = field(default_factory=dict, hash=False)

    def extend(self, **additions: Any) -> "Schema":
        """Returns the schema of a subclass, which adds these keys or gives them other values."""
        added = Schema(**additions)
        return Schema(
            defaults={**self.defaults, **added.defaults},
            extras={**self.extras, **added.extras},
            restricted={**self.restricted, **added.restricted},
            inert=self.inert + added.inert,
            aliases={**self.aliases, **added.aliases},
        )

    def read(self, given: object, where: str) -> dict[str, Any]:
        """Returns the value of every honoured key. A null stays None, as in transformers."""
        given = validation.mapping(where, given)
        for key, allowed in self.restricted.items():
            if key in given and given[key] not in allowed:
                value = json.dumps(given[key])[:60]
                usual = json.dumps(allowed[0])
                raise ValueError(f"{key} is {value} in {where}, but Turnout supports only {usual}")
        declared = {**self.defaults, **self.extras}
        values = {key: given.get(key, default) for key, default in declared.items()}
        for alias, key in self.aliases.items():
            if given.get(alias) is not None:
                values[key] = given[alias]
        return values


def read_flag(values: Mapping[str, Any], key: str) -> bool:
    """Returns a boolean setting, which is off if it is null or the family has no such key."""
    value = values.get(key)
    return value is not None and validation.boolean(key, value)


# PreTrainedConfig, which every config class inherits.
PRETRAINED = Schema(
    defaults={"dtype": None},
    extras={"torch_dtype": None, "quantization_config": None},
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
