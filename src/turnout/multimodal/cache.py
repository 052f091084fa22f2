from turnout.multimodal.processor import MediaCache

__all__ = ["MediaCache"]
