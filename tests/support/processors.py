"""transformers' processors for the vision families, made to run without torchvision.

Sampling, sizes, patches, timestamps and placeholders are all transformers' own. Only torchvision's resize and
normalise are stood in for. Its resize differs from Pillow's by up to two 8-bit levels.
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


def _import_without_torchvision(module: str) -> Any:
    """For a module that imports torchvision only for its annotations."""
    names = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    names = (
        []
        if importlib.util.find_spec("torchvision")
        else [*names, "torchvision.transforms.v2.functional"]
    )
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
        resized = np.stack(
            [Image.fromarray(frame).resize((size.width, size.height), resample) for frame in frames]
        )
        return (
            torch.from_numpy(resized)
            .permute(0, 3, 1, 2)
            .unflatten(0, image.shape[:-3])
            .contiguous()
        )

    def normalize(self, image, mean, std, **_):
        return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


class _Qwen2Videos(_qwen2.Qwen2VLVideoProcessor, _WithPillow):
    pass


class _Qwen3Videos(Qwen3VLVideoProcessor, _WithPillow):
    pass


# A processor is saved with the name of its class.
_Qwen2Videos.__name__ = "Qwen2VLVideoProcessor"
_Qwen3Videos.__name__ = "Qwen3VLVideoProcessor"
VIDEO_PROCESSORS = dict(qwen2_5_omni=_Qwen2Videos, qwen2_5_vl=_Qwen2Videos, qwen3_vl=_Qwen3Videos)


class _AnyParts:
    def check_argument_for_proper_class(self, name, part):
        """Without torchvision, the class that a video processor is checked against is a dummy."""


class _Qwen2_5VL(_AnyParts, hf.Qwen2_5_VLProcessor):
    pass


class _Qwen3VL(_AnyParts, hf.Qwen3VLProcessor):
    pass


class _Omni(_AnyParts, hf.Qwen2_5OmniProcessor):
    def replace_video_token(self, video_inputs, video_idx, **kwargs):
        """Give each video its true rate. The processor takes one `fps` for all, whatever was sampled."""
        rate = self.rates[video_idx]
        video_inputs["video_second_per_grid"][video_idx] = (
            self.video_processor.temporal_patch_size / rate
        )
        return super().replace_video_token(video_inputs, video_idx, **kwargs)


class Processor:
    """From a prompt as `LLM.generate` takes it, whose media are lists, to the model's inputs."""

    def __init__(self, path: Path, family: str, tokenizer: Any) -> None:
        videos = VIDEO_PROCESSORS[family].from_pretrained(path)
        images = hf.Qwen2VLImageProcessorPil.from_pretrained(path)
        parts = dict(image_processor=images, video_processor=videos, tokenizer=tokenizer)
        if family == "qwen2_5_omni":
            parts["feature_extractor"] = hf.WhisperFeatureExtractor.from_pretrained(path)
        self.family = family
        self.processor = dict(qwen2_5_omni=_Omni, qwen2_5_vl=_Qwen2_5VL, qwen3_vl=_Qwen3VL)[family](
            **parts
        )

    def __call__(self, prompt: dict[str, Any]) -> dict[str, Any]:
        media, options = prompt["multi_modal_data"], prompt.get("mm_processor_kwargs", {})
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
        if sound := options.get("use_audio_in_video"):
            arguments.update(
                load_audio_from_video=True, audio_from_video_indices=self._owners(prompt["prompt"])
            )
        inputs = dict(self.processor(text=[prompt["prompt"]], return_tensors="pt", **arguments))
        return inputs | (dict(use_audio_in_video=True) if sound else {})

    def save(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    def _videos(
        self, videos: list[Any], options: dict[str, Any], size: dict[str, int] | None
    ) -> dict[str, Any]:
        frames, metadata = map(
            list, zip(*(self._sample(video, options) for video in videos), strict=True)
        )
        self.processor.rates = [each.sampled_fps for each in metadata]
        if size and self.family == "qwen3_vl":  # whose limits are on the whole video
            (count,) = {len(each) + len(each) % 2 for each in frames}
            size = {edge: pixels * count for edge, pixels in size.items()}
        settings = dict(
            video_metadata=metadata, do_sample_frames=False, input_data_format="channels_last"
        )
        return dict(videos=frames, videos_kwargs=settings | (dict(size=size) if size else {}))

    def _sample(self, video: Any, options: dict[str, Any]) -> tuple[np.ndarray, VideoMetadata]:
        """One at a time, because a call to the processor samples all of its videos or none."""
        bare = dict(fps=options.get("fps", 2), do_sample_frames=False)
        frames, given = video if isinstance(video, tuple) else (video, bare)
        indices = list(given.get("frames_indices", range(len(frames))))
        metadata = VideoMetadata(
            given.get("total_num_frames", len(frames)), given["fps"], frames_indices=indices
        )
        videos = self.processor.video_processor
        if "frames_indices" not in given and (options | given).get(
            "do_sample_frames", videos.do_sample_frames
        ):
            wanted = {name: options[name] for name in ("fps", "num_frames") if name in options}
            metadata.frames_indices = videos.sample_frames(metadata, **wanted).tolist()
            frames = frames[metadata.frames_indices]
        return frames, metadata

    def _owners(self, text: str) -> list[int | None]:
        """For each clip of audio in the prompt's order, the video whose sound it is."""
        video, audio = self.processor.video_token_id, self.processor.audio_token_id
        marks = [
            token for token in self.processor.tokenizer.encode(text) if token in (video, audio)
        ]
        return [
            marks[:place].count(video) if token == video else None
            for place, token in enumerate(marks)
        ]
