"""The paged KV cache: its shape, its blocks and the prefix cache."""
