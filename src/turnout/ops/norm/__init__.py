"""RMSNorm or LayerNorm, with the residual addition before it."""
