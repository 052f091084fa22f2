"""Chooses a kernel for each op, and says why the others lost. Knows no op and no model."""

__all__: list[str] = []
