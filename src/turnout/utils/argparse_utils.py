"""The argument parser, under the name that it has in vLLM."""

from turnout.cli.parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
