"""Turns what users send into what the engine takes: the tokenizer, chat templates and prompts."""
