"""OpenAI's API: its request bodies, their translation to engine requests, and its renderers."""
