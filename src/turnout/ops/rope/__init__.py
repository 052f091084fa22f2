"""Rotary embedding, plain or multimodal, with the q/k norm and the KV-cache write."""
