"""Gives each linear layer its weight format, and converts its tensors to a `QuantizedWeight`.

- `formats/` has one file for each checkpoint format, which reads that format's config.
- `scheme.py` defines a `Scheme`: the tensors of one layer, and how they are converted.
- `common_schemes.py` has the schemes that several formats use.
- `online.py` has the schemes of the `quantization` setting, which quantize a 16-bit weight.
- `model.py` decides which scheme each of a model's layers has.
- `merging.py` and `param.py` merge and shard the converted weights.
- `kv_scales.py` loads the scales that a checkpoint has for an FP8 KV cache.
"""
