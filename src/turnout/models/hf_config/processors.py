"""Reads the files of the image processor, the video processor and the audio feature extractor."""

from collections.abc import Mapping
from typing import Any, Literal

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.family import ProcessorSpec
from turnout.config.towers import Normalization
from turnout.models.hf_config.sections import read_flag, read_section

ProcessorKind = Literal["image_processor", "video_processor", "feature_extractor"]
_NUM_CHANNELS = 3


def read_processor(files: ModelFiles, spec: ProcessorSpec, kind: ProcessorKind) -> dict[str, Any]:
    """Returns the settings with which transformers would call one processor."""
    stored, where = _find_processor(files, kind)
    settings = read_section(spec.published if stored is None else stored, spec.schema, where)
    settings.update(spec.overrides)
    if kind == "feature_extractor":
        return settings

    # Arguments of AutoProcessor.from_pretrained, such as max_pixels, are saved with the tokenizer
    # too, and transformers passes that copy to the image and video processors on every call.
    tokenizer_config = files.json("tokenizer_config.json")
    for key, value in read_section(tokenizer_config, spec.schema, "tokenizer_config.json").items():
        if tokenizer_config.get(key) is not None:
            settings[key] = value
    return settings


def _find_processor(files: ModelFiles, kind: ProcessorKind) -> tuple[object, str]:
    """Returns a processor's stored settings, or None if no file has them, and where they are.

    transformers 5 saves all processors in processor_config.json. Published checkpoints have a file
    for one processor, or a flat preprocessor_config.json for all.
    """
    combined = files.json("processor_config.json")
    keys = [kind, "audio_processor"] if kind == "feature_extractor" else [kind]
    for key in keys:
        if combined.get(key) is not None:
            return combined[key], f"processor_config.json's {key}"

    file_names = ["preprocessor_config.json"]
    if kind == "video_processor":
        file_names.insert(0, "video_preprocessor_config.json")
    for file_name in file_names:
        if (files.folder / file_name).is_file():
            return files.json(file_name), file_name
    return None, kind


def read_pixel_bounds(processor: Mapping[str, Any], spec: ProcessorSpec) -> tuple[int, int]:
    """Returns a processor's min_pixels and max_pixels."""
    min_pixels = _read_pixel_bound(processor, spec, "min_pixels", edge="shortest_edge")
    max_pixels = _read_pixel_bound(processor, spec, "max_pixels", edge="longest_edge")
    return min_pixels, max_pixels


def _read_pixel_bound(
    processor: Mapping[str, Any], spec: ProcessorSpec, key: str, edge: str
) -> int:
    """Returns one bound, which may stand in three places. The "edges" in `size` are areas."""
    size = validation.mapping("size", processor["size"])
    name = f"{key} (size.{edge})"
    for value in (processor.get(key), size.get(edge), size.get(key)):
        if value is not None:
            return validation.integer(name, value, low=1)
    if size:
        raise ValueError(
            f"the processor's size must give shortest_edge and longest_edge, not {size}"
        )
    return validation.integer(name, spec.schema.defaults["size"][edge], low=1)


def read_resample(processor: Mapping[str, Any]) -> int:
    """Returns the number of the Pillow filter that a processor resizes with."""
    return validation.integer("resample", processor["resample"], low=0, high=5)


def read_normalization(processor: Mapping[str, Any]) -> Normalization:
    """Returns how a processor turns bytes into the tower's inputs."""
    rescale = 1.0
    if read_flag(processor, "do_rescale"):
        rescale = validation.positive("rescale_factor", processor["rescale_factor"])
    if not read_flag(processor, "do_normalize"):
        return Normalization(rescale, mean=(0.0,) * _NUM_CHANNELS, std=(1.0,) * _NUM_CHANNELS)

    means = _per_channel(processor, "image_mean")
    mean = tuple(validation.number("image_mean", value) for value in means)
    stds = _per_channel(processor, "image_std")
    std = tuple(validation.positive("image_std", value) for value in stds)
    return Normalization(rescale, mean, std)


def _per_channel(processor: Mapping[str, Any], key: str) -> list[Any]:
    """Returns a setting's value for each channel. One number stands for all three."""
    values = processor[key]
    if not isinstance(values, list):
        return [values] * _NUM_CHANNELS
    if len(values) != _NUM_CHANNELS:
        raise ValueError(f"{key} must be one number or three, not {values!r}")
    return values
