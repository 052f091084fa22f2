"""From what users send to what the engine takes: tokenizer, chat templates, images and positions."""
