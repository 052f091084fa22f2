"""The sizes, routing and activation of a model's mixtures of experts."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """The mixture of experts in each sparse layer."""

    num_experts: int
    top_k: int  # routed experts for each token
    intermediate_size: int  # of one routed expert
    sparse_layers: frozenset[int]  # The other layers have a dense MLP.
    shared_intermediate_size: int | None = None  # of the expert that every token goes through
    # The weights of a token's experts sum to one. Otherwise they are a softmax over all experts.
    renormalize: bool = True
    # gpt-oss's activation caps the gate at the limit, and clamps the up projection on both sides.
    swiglu_limit: float | None = None
    swiglu_alpha: float | None = None  # the slope of its gate's sigmoid
