"""The sparse Qwen3.5, 3.6 and 3.8: the dense models, with experts in place of each MLP."""

from dataclasses import replace

from turnout.models.families import qwen3_5, qwen3_5_moe_text

FAMILY = replace(
    qwen3_5.FAMILY,
    architectures=("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    model_types=("qwen3_5_moe",),
    schema=qwen3_5_moe_text.FAMILY.schema,
    layers=qwen3_5_moe_text.FAMILY.layers,
)
