"""Rotary embedding, plain or multimodal, with the q/k norm before it and the KV-cache write after it."""
