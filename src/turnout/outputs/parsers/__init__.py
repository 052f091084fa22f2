"""Parsers of reasoning and tool calls, with one file for each reply format."""
