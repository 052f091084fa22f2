from turnout.multimodal.processor import built_on_threads

__all__ = ["built_on_threads"]
