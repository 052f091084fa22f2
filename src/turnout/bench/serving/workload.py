from turnout.bench.serving.datasets import DatasetConfig as Workload
from turnout.bench.serving.datasets import jpeg_url

__all__ = ["Workload", "jpeg_url"]
