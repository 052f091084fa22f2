"""The models that Turnout runs. To add one, start in `families/`.

- `families/` has one file for each architecture, which is data about it.
- `hf_config/` reads a checkpoint's config files into a `ModelConfig`, as its family directs.
- `decoder.py` is the one decoder-only transformer that serves every family.
- `vision.py` and `audio.py` are the towers that encode media for it.
- `loader.py` fills the weights from safetensors files.
"""
