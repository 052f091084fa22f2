"""transformers' processors for the vision families, made to run without torchvision.

Sampling, sizes, patches, timestamps and placeholders are all transformers' own. Only torchvision's
resize and normalize are replaced. Its resize differs from Pillow's by up to two 8-bit levels.

This module takes seconds to import, so import it inside the tests that use it.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from tests.support.tiny import QWEN3_VISION


def _import_without_torchvision(module: str) -> Any:
    """Imports a module that needs torchvision only for its annotations."""
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module(module)
    names = [
        "torchvision",
        "torchvision.transforms",
        "torchvision.transforms.v2",
        "torchvision.transforms.v2.functional",
    ]
    sys.modules.update({name: types.ModuleType(name) for name in names})
    try:
        return importlib.import_module(module)
    finally:
        for name in names:
            del sys.modules[name]


_qwen2 = _import_without_torchvision("transformers.models.qwen2_vl.video_processing_qwen2_vl")


class _WithPillow(BaseVideoProcessor):
    def convert_to_rgb(self, video):
        return video

    def resize(self, image, size, resample, **_):
        frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
        target = (size.width, size.height)
        resized = np.stack([Image.fromarray(frame).resize(target, resample) for frame in frames])
        channels_first = torch.from_numpy(resized).permute(0, 3, 1, 2)
        return channels_first.unflatten(0, image.shape[:-3]).contiguous()

    def normalize(self, image, mean, std, **_):
        return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


class _Qwen2Videos(_qwen2.Qwen2VLVideoProcessor, _WithPillow):
    pass


class _Qwen3Videos(Qwen3VLVideoProcessor, _WithPillow):
    pass


# A processor is saved with the name of its class.
_Qwen2Videos.__name__ = "Qwen2VLVideoProcessor"
_Qwen3Videos.__name__ = "Qwen3VLVideoProcessor"
VIDEO_PROCESSORS = dict(
    dict.fromkeys(QWEN3_VISION, _Qwen3Videos), qwen2_5_omni=_Qwen2Videos, qwen2_5_vl=_Qwen2Videos
)


class _AnyParts:
    def check_argument_for_proper_class(self, name, part):
        """Skips the check, which without torchvision is against a dummy class."""


class _Qwen2_5VL(_AnyParts, hf.Qwen2_5_VLProcessor):
    pass


class _Qwen3VL(_AnyParts, hf.Qwen3VLProcessor):
    pass


class _Omni(_AnyParts, hf.Qwen2_5OmniProcessor):
    def replace_video_token(self, video_inputs, video_idx, **kwargs):
        """Gives each video its true rate. The processor would take one `fps` for all of them."""
        rate = self.rates[video_idx]
        video_inputs["video_second_per_grid"][video_idx] = (
            self.video_processor.temporal_patch_size / rate
        )
        return super().replace_video_token(video_inputs, video_idx, **kwargs)


_PROCESSORS = dict(dict.fromkeys(QWEN3_VISION, _Qwen3VL), qwen2_5_omni=_Omni, qwen2_5_vl=_Qwen2_5VL)


class Processor:
    """Turns a prompt as `LLM.generate` takes it, with its media in lists, into model inputs."""

    def __init__(self, path: Path, family: str, tokenizer: Any) -> None:
        videos = VIDEO_PROCESSORS[family].from_pretrained(path)
        images = hf.Qwen2VLImageProcessorPil.from_pretrained(path)
        parts = dict(image_processor=images, video_processor=videos, tokenizer=tokenizer)
        if family == "qwen2_5_omni":
            parts["feature_extractor"] = hf.WhisperFeatureExtractor.from_pretrained(path)
        self.family = family
        self.processor = _PROCESSORS[family](**parts)

    def __call__(self, prompt: dict[str, Any]) -> dict[str, Any]:
        media = prompt["multi_modal_data"]
        options = prompt.get("mm_processor_kwargs", {})
        edges = dict(
            shortest_edge=options.get("min_pixels"), longest_edge=options.get("max_pixels")
        )
        size = edges if any(edges.values()) else None
        if size and not all(edges.values()):
            raise ValueError("the oracle takes min_pixels and max_pixels only together")
        arguments: dict[str, Any] = {}
        if "image" in media:
            arguments.update(images=media["image"], images_kwargs=dict(size=size) if size else {})
        if "video" in media:
            arguments.update(self._videos(media["video"], options, size))
        if "audio" in media:
            arguments.update(audio=[samples for samples, _ in media["audio"]])
        use_audio_in_video = options.get("use_audio_in_video")
        if use_audio_in_video:
            video_indices = self._video_of_each_clip(prompt["prompt"])
            arguments.update(load_audio_from_video=True, audio_from_video_indices=video_indices)
        inputs = dict(self.processor(text=[prompt["prompt"]], return_tensors="pt", **arguments))
        if use_audio_in_video:
            inputs["use_audio_in_video"] = True
        return inputs

    def save(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    def _videos(
        self, videos: list[Any], options: dict[str, Any], size: dict[str, int] | None
    ) -> dict[str, Any]:
        """Returns the processor's arguments for the videos, which are sampled here."""
        samples = [self._sample(video, options) for video in videos]
        all_frames = [frames for frames, _ in samples]
        all_metadata = [metadata for _, metadata in samples]
        self.processor.rates = [metadata.sampled_fps for metadata in all_metadata]
        if size and self.family in QWEN3_VISION:  # Its limits are on the whole video.
            (padded_length,) = {len(frames) + len(frames) % 2 for frames in all_frames}
            size = {edge: pixels * padded_length for edge, pixels in size.items()}
        settings = dict(
            video_metadata=all_metadata, do_sample_frames=False, input_data_format="channels_last"
        )
        if size:
            settings["size"] = size
        return dict(videos=all_frames, videos_kwargs=settings)

    def _sample(self, video: Any, options: dict[str, Any]) -> tuple[np.ndarray, VideoMetadata]:
        """Samples one video. A call to the processor would sample all of its videos or none."""
        if isinstance(video, tuple):
            frames, info = video
        else:
            frames = video
            info = dict(fps=options.get("fps", 2), do_sample_frames=False)
        metadata = VideoMetadata(
            total_num_frames=info.get("total_num_frames", len(frames)),
            fps=info["fps"],
            frames_indices=list(info.get("frames_indices", range(len(frames)))),
        )
        video_processor = self.processor.video_processor
        do_sample = (options | info).get("do_sample_frames", video_processor.do_sample_frames)
        if do_sample and "frames_indices" not in info:
            sampling = {name: options[name] for name in ("fps", "num_frames") if name in options}
            metadata.frames_indices = video_processor.sample_frames(metadata, **sampling).tolist()
            frames = frames[metadata.frames_indices]
        return frames, metadata

    def _video_of_each_clip(self, text: str) -> list[int | None]:
        """Returns, for each audio clip in the prompt, the video whose sound it is, or None."""
        video_indices: list[int | None] = []
        num_videos = 0
        for token_id in self.processor.tokenizer.encode(text):
            if token_id == self.processor.video_token_id:
                video_indices.append(num_videos)
                num_videos += 1
            elif token_id == self.processor.audio_token_id:
                video_indices.append(None)
        return video_indices
