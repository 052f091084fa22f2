"""Mixtures of experts.

- `blocks.py` has the layers that families name: a router, the experts and any shared expert.
- `experts.py` holds the routed experts' weights, in 16 bits or in any scheme, and calls their op.
- `mxfp4.py` does the same for gpt-oss's MXFP4 weights.
- `stored.py` finds how a checkpoint stores the experts, and reads many of them as one stack.
- `param.py` fills a rank's shard of one projection of all experts.

The experts are tensor-parallel, not expert-parallel: in each of them, the gate and up projections
are column-parallel and the down projection is row-parallel. All ranks then have the same work,
whatever the routing.
"""

from turnout.layers.moe.blocks import GptOssMoE, SparseMoeBlock

__all__ = ["GptOssMoE", "SparseMoeBlock"]
