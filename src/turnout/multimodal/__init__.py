"""Decodes images, video and audio, and lays them out as tokens with 3-D positions."""
