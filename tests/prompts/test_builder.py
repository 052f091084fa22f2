from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ImageFile

from tests.support.oracle import Oracle, picture
from tests.support.tiny import IMAGE, START, VISION_END, VISION_START, VOCAB

SMALL = picture(64, 64)  # four tokens


def with_images(ids, images, **options):
    return {
        "prompt_token_ids": ids,
        "multi_modal_data": {"image": images},
        "mm_processor_kwargs": options,
    }


def test_every_form_of_a_prompt_gives_the_same_tokens(builder):
    ids = [START, 97]
    for form in ("<|im_start|>a", {"prompt": "<|im_start|>a", "multi_modal_data": None}):
        assert (builder.build(form).token_ids, builder.build(form).text) == (ids, "<|im_start|>a")
    for form in (ids, tuple(ids), np.array(ids), list(np.array(ids)), {"prompt_token_ids": ids}):
        prompt = builder.build(form)
        assert (prompt.token_ids, prompt.text, prompt.positions) == (ids, None, None)
        assert {type(token) for token in prompt.token_ids} == {int}
        assert prompt.token_ids is not form


def test_low_detail_scales_down_only_the_image_that_asks_for_it(make_builder):
    builder = make_builder(mm_processor_kwargs={"max_pixels": 1 << 20})
    large = {"type": "image", "image": picture(1024, 1024)}
    content = [large | {"detail": "low"}, large, {"image": SMALL, "detail": "low"}]
    prompt = builder.chat([{"role": "user", "content": content}])
    sizes = [placeholder.item.data.shape[1:3] for placeholder in prompt.placeholders]
    assert sizes == [(512, 512), (1024, 1024), (64, 64)]


def test_positions_around_an_image_are_those_worked_out_by_hand(builder):
    prompt = builder.build(with_images([1, 2, 3, IMAGE, 4, 5], picture(64, 96)))
    assert prompt.token_ids == [1, 2, 3, *[IMAGE] * 6, 4, 5]
    (placeholder,) = prompt.placeholders
    assert (placeholder.start, placeholder.stop) == (3, 9)
    assert placeholder.item.data.shape == (1, 64, 96, 3)
    assert prompt.positions.tolist() == [
        [0, 1, 2, 3, 3, 3, 3, 3, 3, 6, 7],
        [0, 1, 2, 3, 3, 3, 4, 4, 4, 6, 7],
        [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7],
    ]
    assert prompt.position_delta == -3


def test_a_chat_with_several_images_has_the_tokens_and_positions_of_transformers(builder, vl_files):
    images = [picture(150, 70, 1), picture(20, 30, 2), picture(300, 500, 3)]
    oracle = Oracle(vl_files.folder)
    content = [*({"type": "image", "image": image} for image in images), "Which?"]
    prompt = builder.chat([{"role": "user", "content": content}])
    inputs = oracle.inputs("Which?", images)
    positions, delta = oracle.model.model.get_rope_index(
        inputs["input_ids"],
        mm_token_type_ids=inputs["mm_token_type_ids"],
        image_grid_thw=inputs["image_grid_thw"],
    )
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    assert prompt.positions.tolist() == positions[:, 0].tolist()
    assert prompt.position_delta == delta.item()


def test_raw_text_gets_placeholders_unless_it_has_them(builder):
    image = [VISION_START, *[IMAGE] * 4, VISION_END]
    assert builder.raw("a", [("image", SMALL)] * 2).token_ids == [*image, *image, 97]
    assert builder.raw("a<|image_pad|>", [("image", SMALL)]).token_ids == [97, *[IMAGE] * 4]
    assert builder.raw("a", []).token_ids == [97]


def test_a_request_can_narrow_the_size_of_its_images(builder):
    assert len(builder.build(with_images([IMAGE], SMALL, max_pixels=1024)).token_ids) == 1
    assert len(builder.build(with_images([IMAGE], SMALL, min_pixels=16 * 1024)).token_ids) == 16


def test_the_length_limit_is_exact_and_counts_images(make_builder):
    builder = make_builder(max_length=64)
    for length in (63, 64):
        assert len(builder.build("a" * length).token_ids) == length
    with pytest.raises(ValueError, match="has 65 tokens, but max_model_len is 64"):
        builder.build("a" * 65)
    assert len(builder.build(with_images([1] * 60 + [IMAGE], SMALL)).token_ids) == 64
    with pytest.raises(
        ValueError, match="has 65 tokens, 4 of them for images, but max_model_len is 64"
    ):
        builder.build(with_images([1] * 61 + [IMAGE], SMALL))


def test_a_huge_text_is_refused_after_tokenizing_a_little_of_it(builder, vl_tokenizer, monkeypatch):
    encode = Mock(wraps=vl_tokenizer.encode)
    monkeypatch.setattr(vl_tokenizer, "encode", encode)
    text = "word " * 1_000_000
    for send in (builder.build, lambda text: builder.chat([{"role": "user", "content": text}])):
        with pytest.raises(ValueError, match=r"at least \d+ tokens \(50000\d\d characters\)"):
            send(text)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 200_000


def test_a_long_text_of_few_tokens_is_accepted(builder):
    assert len(builder.build("<|endoftext|>" * 8192).token_ids) == 8192


def test_images_that_cannot_fit_are_refused_before_any_is_decoded(builder, tmp_path, monkeypatch):
    path = tmp_path / "a.jpg"
    picture(256, 256).save(path)
    load = Mock()
    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    with pytest.raises(ValueError, match="has 64000 tokens"):
        builder.build(with_images([IMAGE] * 1000, [path] * 1000))
    load.assert_not_called()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "qwen3"}, "takes only text"),
        ({"limit_mm_per_prompt": {"image": 0}}, "switches images off"),
        ({"limit_mm_per_prompt": {"image": 1}}, "allows 1"),
    ],
)
def test_images_beyond_what_the_engine_takes_are_refused(settings, message, make_builder):
    builder = make_builder(**settings)
    with pytest.raises(ValueError, match=message):
        builder.raw("a", [("image", SMALL)] * 2)
    with pytest.raises(ValueError, match=message):
        builder.chat([{"role": "user", "content": [{"type": "image", "image": SMALL}] * 2}])
    assert builder.build(with_images([1], [])).token_ids == [1]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "is empty"),
        ([], "is empty"),
        (None, "not NoneType"),
        (b"hello", "not bytes"),
        ({}, 'needs "prompt"'),
        ({"prompt": 5}, "must be a string"),
        ({"prompt_token_ids": "12"}, "flat list"),
        (np.ones((1, 2), dtype=int), "flat list"),
        ({"prompt": "a", "prompt_embeds": 1}, "'prompt_embeds' is not supported"),
        ([1, VOCAB], f"from 0 to {VOCAB - 1}, not {VOCAB}"),
        ([-1], "not -1"),
        ([1, True], "not True"),
        ([1.0], r"not 1\.0"),
        ("a\udc80", "lone surrogate"),
        ({"prompt": "a", "multi_modal_data": {"depth": []}}, "'depth' is not supported"),
        (
            {"prompt": "a", "multi_modal_data": {"audio": b"a"}},
            "takes only text, images and videos",
        ),
        ({"prompt": "a", "multi_modal_data": SMALL}, "must be a dict"),
        (with_images([1], SMALL), r"1 image\(s\) but 0 <\|image_pad\|>"),
        ([IMAGE], r"0 image\(s\) but 1"),
        (with_images([IMAGE] * 2, [SMALL, 5]), "image 2: it must be a PIL image"),
        (with_images([IMAGE], SMALL, do_resize=2), "'do_resize' is not supported"),
        (with_images([IMAGE], SMALL, max_pixels=262145), "started with a max_pixels of 262144"),
        (with_images([IMAGE], SMALL, min_pixels=9000, max_pixels=8000), "is more than max_pixels"),
    ],
)
def test_a_bad_prompt_gets_one_clear_line(prompt, message, builder):
    with pytest.raises(ValueError, match=message) as caught:
        builder.build(prompt)
    assert "\n" not in str(caught.value)
