from turnout.multimodal.io import read_base64, read_url

__all__ = ["read_base64", "read_url"]
