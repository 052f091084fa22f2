"""The sparse decoder of Qwen3.5, 3.6 and 3.8, exported without the vision tower.

Every layer has routed experts and a shared one.
"""

from dataclasses import replace

from turnout.models.families import qwen3_5_text

FAMILY = replace(
    qwen3_5_text.FAMILY,
    architectures=("Qwen3_5MoeForCausalLM",),
    model_types=("qwen3_5_moe_text",),
    schema=qwen3_5_text.HYBRID_DECODER.extend(
        defaults=dict(
            hidden_size=2048,
            num_hidden_layers=40,
            num_key_value_heads=2,
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
        inert=("router_aux_loss_coef", "output_router_logits"),
    ),
    layers=qwen3_5_text.LAYERS._replace(experts="moe.SparseMoeBlock"),
)
