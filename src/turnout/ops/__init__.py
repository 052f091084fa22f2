"""A folder for each op: `op.py` has its spec and reference, and each provider has a file of its own name."""

__all__: list[str] = []
