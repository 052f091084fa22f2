"""The experts of the tiny checkpoints, in each of the layouts that published ones have."""

import re

import torch

from tests.support.tiny_towers import Json
from tests.support.weights import Weights

Tensors = dict[str, torch.Tensor]

LAYOUTS = ("separate", "stacked", "transposed")
PUBLISHED_LAYOUTS = dict(qwen3_moe="separate", qwen3_vl_moe="transposed")
# The hidden size is 160, so it differs from one expert's size and from twice that.
QWEN3_EXPERTS = dict(
    num_hidden_layers=3,
    mlp_only_layers=[1],
    decoder_sparse_step=1,
    num_experts=7,
    num_experts_per_tok=3,
    moe_intermediate_size=96,
    intermediate_size=224,
    norm_topk_prob=True,
)
_STACKED_NAME = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


def is_sparse(config: Json, index: int) -> bool:
    """Returns whether a layer of a Qwen model has experts."""
    is_dense = index in config.get("mlp_only_layers", ())
    has_experts = config.get("num_experts", 0) > 0
    return has_experts and not is_dense and (index + 1) % config.get("decoder_sparse_step", 1) == 0


def add_qwen_experts(weights: Weights, config: Json, name: str) -> None:
    """Adds a router, experts that are stacked as in Qwen3.5, and any shared expert."""
    hidden_size = config["hidden_size"]
    inner_size = config["moe_intermediate_size"]
    num_experts = config["num_experts"]
    weights.linear(f"{name}.gate", num_experts, hidden_size)
    gate_up_shape = (num_experts, 2 * inner_size, hidden_size)
    down_shape = (num_experts, hidden_size, inner_size)
    weights.add(f"{name}.experts.gate_up_proj", *gate_up_shape, std=hidden_size**-0.5)
    weights.add(f"{name}.experts.down_proj", *down_shape, std=inner_size**-0.5)
    shared_size = config.get("shared_expert_intermediate_size")
    if shared_size:
        weights.gated_mlp(f"{name}.shared_expert", hidden_size, shared_size)
        weights.linear(f"{name}.shared_expert_gate", 1, hidden_size)


def add_gpt_oss_experts(weights: Weights, config: Json, name: str) -> None:
    """Adds a router and experts, which are in 16 bits if there is no `quantization_config`."""
    hidden_size = config["hidden_size"]
    inner_size = config["intermediate_size"]
    num_experts = config["num_local_experts"]
    weights.linear(f"{name}.router", num_experts, hidden_size, bias=True)
    projections = {
        "gate_up_proj": (2 * inner_size, hidden_size, 5.0),  # The activation reaches its clamp.
        "down_proj": (hidden_size, inner_size, 0.07),
    }
    for projection, (outputs, inputs, gain) in projections.items():
        stack = f"{name}.experts.{projection}"
        if config["quantization_config"]:
            weights.mxfp4(stack, num_experts, outputs, inputs, gain=gain)
        else:
            weights.add(stack, num_experts, inputs, outputs, std=gain * inputs**-0.5)
            weights.add(f"{stack}_bias", num_experts, outputs, std=0.3)


def in_layout(tensors: Tensors, layout: str) -> Tensors:
    """Returns a checkpoint's tensors, with its stacked experts in one of `LAYOUTS`."""
    result = {}
    for name, tensor in tensors.items():
        match = _STACKED_NAME.fullmatch(name)
        if match is None or layout == "stacked":
            result[name] = tensor
        elif layout == "transposed":
            result[name] = tensor.mT.contiguous()
        else:
            module, projection = match.groups()
            parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
            for expert, merged in enumerate(tensor):
                for part, weight in zip(parts, merged.chunk(len(parts)), strict=True):
                    result[f"{module}.{expert}.{part}.weight"] = weight.clone()
    return result
