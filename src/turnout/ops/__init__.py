"""A folder for each op: `op.py` has its spec and reference, and every other file is one provider's kernel."""

__all__: list[str] = []
