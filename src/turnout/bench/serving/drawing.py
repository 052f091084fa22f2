from turnout.bench.serving.datasets import make_requests

__all__ = ["make_requests"]
