"""OpenAI's API: its request bodies, and the renderers of its responses."""
