from turnout.multimodal.image import ImageSource

__all__ = ["ImageSource"]
