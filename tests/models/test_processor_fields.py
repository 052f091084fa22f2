"""Every field of the processors' files gives transformers' result, or a refusal that names it."""

import functools
import inspect
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.engines import assert_same
from tests.support.record import TOO_OLD
from tests.support.sweep import ABSENT, Sweep, check_each, declared_keys, edit_json
from tests.support.tiny import VISION_FAMILIES
from turnout.checkpoint.files import ModelFiles
from turnout.models.families import find_family
from turnout.models.hf_config import read_model_config

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning:transformers")

IMAGE_FILE = "preprocessor_config.json"
VIDEO_FILE = "video_preprocessor_config.json"
PIXEL_CHANGES = dict(
    do_resize=[False],
    size=[dict(shortest_edge=50_000, longest_edge=90_000), dict(height=56, width=56)],
    min_pixels=[30_000],
    max_pixels=[13_000],
    resample=[0],
    do_rescale=[False],
    rescale_factor=[1 / 100],
    do_normalize=[False],
    image_mean=[[0.1, 0.2, 0.3], 0.25],
    image_std=[[0.9, 0.5, 0.7]],
    patch_size=[7],
    merge_size=[1],
    temporal_patch_size=[1],
    do_convert_rgb=[False],
    default_to_square=[True],
    do_center_crop=[True],
    crop_size=[dict(height=28, width=28)],
    do_pad=[True],
    pad_size=[dict(height=280, width=280)],
    data_format=["channels_last"],
    input_data_format=["channels_first"],
    device=["cpu"],
    return_tensors=["np"],
    disable_grouping=[True],
    image_seq_length=[3],
    image_processor_type=["CLIPImageProcessor"],
)
VIDEO_CHANGES = dict(
    do_sample_frames=[True, False],
    fps=[1],
    num_frames=[2],
    min_frames=[2],
    max_frames=[2],
    cap_pixels_per_frame=[True],
    max_video_tokens=[4],
    return_metadata=[True],
    video_metadata=[[dict(fps=1.0, total_num_frames=4)]],
    video_processor_type=["LlavaOnevisionVideoProcessor"],
)
AUDIO_CHANGES = dict(
    feature_size=[80],
    sampling_rate=[8000],
    hop_length=[200],
    chunk_length=[3],
    n_fft=[512],
    padding_value=[0.5],
    padding_side=["left"],
    dither=[0.1],
    return_attention_mask=[False],
    n_samples=[1600],
    nb_max_frames=[10],
    feature_extractor_type=["SeamlessM4TFeatureExtractor"],
)


@pytest.fixture(scope="module")
def sweeps(tiny, tmp_path_factory):
    @functools.cache
    def sweep(family):
        folder = tmp_path_factory.mktemp("sweep") / family
        shutil.copytree(tiny(family, num_hidden_layers=2), folder)
        if family == "qwen2_5_vl":
            # Sampling needs a rate. Turnout never exceeds max_pixels, so that must be above the
            # video processor's default min_pixels.
            edit_json(folder / IMAGE_FILE, dict(fps=2, max_pixels=150_000))
        return Sweep(folder)

    yield sweep
    sweep.cache_clear()


def field_cases(sweep, name, changes):
    """Returns the edits of one file that change each key, set it to null or leave it out."""
    stored = json.loads((sweep.folder / name).read_text())
    cases = []
    for key, values in changes.items():
        others = [value for value in (*values, None, ABSENT) if value != stored.get(key, ABSENT)]
        # An older transformers overwrites these keys' defaults as it loads.
        if TOO_OLD and key in ("size", "min_pixels", "max_pixels"):
            others = values
        cases += [(name, {key: value}) for value in others]
    return cases


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_every_image_and_video_field_of_transformers_is_declared_with_its_default(name):
    from transformers import Qwen2VLImageProcessorPil

    from tests.support.processors import VIDEO_PROCESSORS

    family = find_family({"model_type": name})
    for spec, processor_class in (
        (family.vision, Qwen2VLImageProcessorPil),
        (family.video, VIDEO_PROCESSORS[name]),
    ):
        schema = spec.processor.schema
        assert set(processor_class.valid_kwargs.__annotations__) <= declared_keys(schema)
        assert declared_keys(schema) <= set(PIXEL_CHANGES | VIDEO_CHANGES)
        if not TOO_OLD:  # Its processors change their class's `size` when they are made
            defaults = {key: getattr(processor_class, key, None) for key in schema.defaults}
            assert schema.defaults == json.loads(json.dumps(defaults))


def test_every_audio_field_of_transformers_is_declared_with_its_default():
    from transformers import WhisperFeatureExtractor

    schema = find_family({"model_type": "qwen2_5_omni"}).audio.processor.schema
    parameters = inspect.signature(WhisperFeatureExtractor).parameters
    assert set(parameters) - {"kwargs"} <= declared_keys(schema) <= set(AUDIO_CHANGES)
    assert schema.defaults == {key: parameters[key].default for key in schema.defaults}


@pytest.mark.parametrize(
    ("family", "name", "changes"),
    [
        ("qwen2_5_vl", IMAGE_FILE, PIXEL_CHANGES | VIDEO_CHANGES),  # which serves for video too
        ("qwen2_5_omni", IMAGE_FILE, AUDIO_CHANGES | dict(max_pixels=[13_000])),
        ("qwen3_vl", VIDEO_FILE, PIXEL_CHANGES | VIDEO_CHANGES),
        (
            "qwen3_vl",
            IMAGE_FILE,
            {key: PIXEL_CHANGES[key] for key in ("size", "image_mean", "patch_size")},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_field_changed_left_out_or_null(sweeps, family, name, changes):
    sweep = sweeps(family)
    assert_same(sweep.output(), sweep.baseline)
    check_each(sweep.check_processor, field_cases(sweep, name, changes))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_of_several_files_the_one_that_transformers_reads_is_used(sweeps, family):
    sweep = sweeps(family)
    settings = json.loads((sweep.folder / IMAGE_FILE).read_text())
    combined = dict(
        image_processor=settings | dict(image_mean=[0.1] * 3),
        audio_processor=settings | dict(n_fft=512),
    )
    with (
        sweep.edited(VIDEO_FILE, settings | dict(image_std=[0.9] * 3)),
        sweep.edited("processor_config.json", combined),
    ):
        assert_same(sweep.output(), sweep.reprocessed())
        with sweep.edited(
            "processor_config.json", dict(video_processor=settings | dict(resample=0))
        ):
            assert_same(sweep.output(), sweep.reprocessed())


@pytest.mark.skipif(TOO_OLD, reason="transformers 5.17 takes the two bounds only together")
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_pixel_bounds_that_were_saved_with_the_tokenizer_win(sweeps, family):
    sweep = sweeps(family)
    with sweep.edited("tokenizer_config.json", dict(max_pixels=13_000, min_pixels=4000)):
        assert_same(sweep.output(), sweep.reprocessed(new_tokenizer=True))
        assert len(sweep.output().prompt_token_ids) < len(sweep.baseline.prompt_token_ids)


def test_the_older_form_of_size_is_honoured(sweeps):
    sweep = sweeps("qwen2_5_vl")
    bounds = dict(min_pixels=4000, max_pixels=13_000)
    with sweep.edited(IMAGE_FILE, bounds):
        expected = sweep.reprocessed()
    with sweep.edited(IMAGE_FILE, dict(size=bounds, min_pixels=ABSENT, max_pixels=ABSENT)):
        assert_same(sweep.output(), expected)


def media_settings(folder):
    model = read_model_config(ModelFiles.find(str(folder)))
    return model.vision, model.audio


def without_processor_files(source, folder):
    shutil.copy(source / "config.json", folder)
    return folder


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_folder_without_processor_files_gets_its_own_family_s_normalization(
    tiny, tmp_path, family
):
    bare, _ = media_settings(without_processor_files(tiny(family), tmp_path))
    whole, _ = media_settings(tiny(family))
    assert bare.normalization == whole.normalization
    assert bare.video.normalization == whole.video.normalization


@pytest.mark.skipif(
    "PUBLISHED_MODELS" not in os.environ, reason="needs copies of the published configs"
)
@pytest.mark.parametrize("name", ["qwen2.5-vl-7b", "qwen2.5-omni-7b", "qwen3-vl-4b"])
def test_a_folder_without_processor_files_gets_the_published_settings(tmp_path, name):
    published = Path(os.environ["PUBLISHED_MODELS"], name)
    assert media_settings(without_processor_files(published, tmp_path)) == media_settings(published)
