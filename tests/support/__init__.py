"""Helpers that the tests share: tiny checkpoints, oracles, engines, servers and processes."""
