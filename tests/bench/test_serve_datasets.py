import base64
import io
import json
import sys

import pytest
import tokenizers
from PIL import Image

from tests.bench.mock_openai import needs_datasets, write_vision_arena, write_word_model
from turnout.bench.serving.datasets import DatasetConfig, make_requests
from turnout.checkpoint.files import ModelFiles
from turnout.prompts.tokenizer import Tokenizer

PROMPTS = ["naïve café", "日本語\u2028のテキスト", "مرحبا 🙂"]
LINES = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]


@pytest.fixture
def words(tmp_path):
    return Tokenizer(ModelFiles.find(str(write_word_model(tmp_path / "model"))))


@pytest.fixture
def load(tmp_path):
    def requests(name, content, tokenizer=None, **settings):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(
            content if isinstance(content, bytes) else json.dumps(content, indent=1).encode()
        )
        return make_requests(
            DatasetConfig(name, str(path), **{"num_prompts": 0, "shuffle": False, **settings}),
            tokenizer,
        )

    return requests


def image_size(url):
    return Image.open(
        io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))), formats=["JPEG"]
    ).size


def exchange(*lengths, **more):
    return {
        "conversations": [{"from": "human", "value": "w1 " * length} for length in lengths],
        **more,
    }


def test_random_prompts_keep_their_length_when_tokens_merge(tmp_path):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [json.__doc__, *PROMPTS * 2], 700, special_tokens=["<s>"], show_progress=False
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(ModelFiles.find(str(tmp_path)))
    for request in make_requests(DatasetConfig(num_prompts=30, input_len=200), tokenizer):
        assert len(tokenizer.encode(request.prompt)) == request.prompt_len == 200
        assert "<s>" not in request.prompt and "\ufffd" not in request.prompt


def test_random_lengths_vary_around_the_mean_after_a_shared_prefix(words):
    workload = DatasetConfig(
        num_prompts=200, input_len=10, output_len=4, prefix_len=5, range_ratio=(0.2, 0.5)
    )
    requests = make_requests(workload, words)
    assert {len(request.prompt.split()) for request in requests} == set(range(13, 18))
    assert {request.output_len for request in requests} == set(range(2, 7))
    assert [
        len({tuple(request.prompt.split()[:count]) for request in requests}) for count in (5, 13)
    ] == [1, 200]


def test_a_seed_fixes_the_requests_whatever_the_warm_ups(words):
    settings = dict(dataset_name="random-mm", num_prompts=3, input_len=8, image_sizes={(8, 8): 1})
    plain = make_requests(DatasetConfig(**settings), words)
    warmed = make_requests(DatasetConfig(**settings), words, warmups=2)
    assert warmed[:3] == plain != make_requests(DatasetConfig(**settings, seed=1), words)
    assert (
        len({request.prompt for request in warmed})
        == len({request.images for request in warmed})
        == 5
    )


def test_random_images_have_the_sizes_and_numbers_asked_for(words):
    images = dict(
        images_per_request=2,
        images_range_ratio=1.0,
        image_limit=3,
        image_sizes={(8, 16): 3, (24, 8): 1},
    )
    requests = make_requests(
        DatasetConfig("random-mm", num_prompts=40, input_len=2, **images), words
    )
    assert {len(request.images) for request in requests} == {0, 1, 2, 3}
    assert {image_size(url) for request in requests for url in request.images} == {(16, 8), (8, 24)}


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n".join(["", *LINES, " ", ""])).encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        "\r\n".join(LINES).encode("utf-16"),
        b"".join(f"{line}\n\n".encode("utf-8-sig") for line in LINES),
        f"[{','.join(LINES)}]\n".encode("utf-8-sig"),
        "\n".join(json.dumps({"prompt": prompt}, indent=2) for prompt in PROMPTS).encode(),
    ],
)
def test_files_load_as_people_save_them(load, content):
    assert [request.prompt for request in load("custom", content)] == PROMPTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON.*line 4, column 1"),
        (b"{'prompt': 'a'}", "not valid JSON"),
        (b'{"text": "a"}', "there is no \"prompt\", only 'text'"),
        (b'{"prompt": null}', '"prompt" must hold text, not None'),
        (b'{"prompt": "\\ud83d"}', "the text is not valid Unicode"),
        (b'"a"', "expected a JSON object"),
        ('{"prompt": "é"}'.encode("cp1252"), "not UTF-8 text"),
    ],
)
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_a_bad_line_is_named(load, start, line, cause):
    with pytest.raises(ValueError, match=f"rows.jsonl, line 3: {cause}"):
        load(
            "custom",
            start + b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}',
            num_prompts=1,
        )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no row"),
        (b'[{"prompt": "a"}\n', "line 2: not valid JSON: Expecting ',' delimiter"),
        (b"[]\n[]", "line 2: not valid JSON: Extra data"),
    ],
)
def test_an_empty_or_broken_array_is_refused(load, content, cause):
    with pytest.raises(ValueError, match=cause):
        load("custom", content)


def test_custom_rows_can_give_their_own_lengths(load):
    rows = [{"prompt": "a", "output_tokens": length} for length in (3, 4.0, "5")]
    assert [request.output_len for request in load("custom", rows, output_len=-1)] == [3, 4, 5]
    assert [request.output_len for request in load("custom", rows)] == [256] * 3
    with pytest.raises(ValueError, match='row 1: "output_tokens" must be an integer'):
        load("custom", [{"prompt": "a", "output_tokens": 2.5}], output_len=-1)


def test_too_few_rows_are_repeated_unless_that_is_forbidden(load, caplog):
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    assert [request.prompt for request in load("custom", rows, num_prompts=5)] == list("ababa")
    assert "2 usable rows for 5 prompts" in caplog.text
    assert len(load("custom", rows, num_prompts=5, oversample=False)) == 2


def test_rows_are_shuffled_by_the_seed(load):
    rows = [{"prompt": letter} for letter in "abcdefgh"]
    first, again, other = (
        [r.prompt for r in load("custom", rows, shuffle=True, seed=seed)] for seed in (0, 0, 1)
    )
    assert first == again != other and sorted(first) == list("abcdefgh")


@pytest.mark.parametrize("name", ["sharegpt", "hf"])
def test_conversations_are_filtered_by_length(load, words, name):
    rows = [
        exchange(5, 6, 9),
        exchange(5),
        exchange(3, 6),
        exchange(6, 3),
        exchange(1025, 6),
        exchange(1024, 1025),
    ]
    assert [(request.prompt_len, request.output_len) for request in load(name, rows, words)] == [
        (5, 6)
    ]
    assert [request.prompt_len for request in load(name, rows, words, output_len=2)] == [5, 6, 1024]


def test_sharegpt_needs_a_tokenizer_only_for_its_lengths(load):
    assert [request.output_len for request in load("sharegpt", [exchange(5, 6)], output_len=9)] == [
        9
    ]
    with pytest.raises(ValueError, match="--tokenizer or --output-len"):
        load("sharegpt", [exchange(5, 6)])


def test_a_conversations_image_is_found_beside_its_file(load, words, tmp_path):
    Image.new("P", (7, 5)).save(tmp_path / "a.png")
    size = image_size(load("sharegpt", [exchange(5, 6, image="a.png")], words)[0].images[0])
    assert size == (7, 5)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"conversations": [{"content": "a"}, {"content": "b"}]}, 'each with a "value"'),
        ({"conversations": [{"value": None}, {"value": "b"}]}, '"value" that is text'),
        ({"prompt": "a"}, 'no "conversations"'),
        (exchange(5, 6, image="missing.png"), "missing.png"),
        (exchange(5, 6, video="a.mp4"), "video is not supported"),
    ],
)
def test_a_bad_conversation_is_named(load, words, row, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        load("sharegpt", [row], words)


@pytest.mark.parametrize("stream", [True, False])
@needs_datasets
def test_a_parquet_file_in_vision_arenas_columns_loads(tmp_path, monkeypatch, stream):
    from turnout.bench.serving.datasets import _import_datasets

    monkeypatch.setattr(_import_datasets().config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(_import_datasets().config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    path = write_vision_arena(tmp_path / "arena [1].parquet", 4)
    requests = make_requests(DatasetConfig("hf", str(path), num_prompts=4, hf_stream=stream), None)
    found = sorted(
        (request.prompt, request.output_len, *map(image_size, request.images))
        for request in requests
    )
    assert found == [(f"question {number}", 128, (20 + number, 10)) for number in range(4)]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="cannot read the data set"):
        make_requests(DatasetConfig("hf", str(path), hf_stream=stream), None)


def test_hf_rows_are_understood_by_their_columns(load, words):
    rows = [{"turns": ["a", "b"]}, {"question": "c", "answer": "d"}, {"prompt": "e"}]
    assert [request.prompt for request in load("hf", rows, words, template_kwargs={})] == [
        f"<user> {x} <bot>" for x in "ace"
    ]
    with pytest.raises(ValueError, match="row 1: its columns, text, include none of"):
        load("hf", [{"text": "a"}])
    with pytest.raises(ValueError, match='no "conversation"'):
        load("hf", rows, hf_name="lmarena-ai/VisionArena-Chat")


def test_a_single_file_has_no_other_split(load):
    assert len(load("hf", [{"prompt": "a"}], hf_split="train")) == 1
    assert len(load("hf", [{"question": "a"}], hf_split="test", hf_name="openai/gsm8k")) == 1
    with pytest.raises(ValueError, match="is one file, and has no split nosuch"):
        load("hf", [{"prompt": "a"}], hf_split="nosuch")


@pytest.mark.parametrize(("name", "count"), [("custom", 2), ("sharegpt", 1), ("hf", 1)])
def test_a_custom_row_sends_all_its_images_and_a_conversation_its_first(load, words, name, count):
    urls = ("data:image/png;base64,AAAA", "data:image/png;base64,BBBB")
    assert load(name, [exchange(5, 6, prompt="a", images=urls)], words)[0].images == urls[:count]


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match="pip install datasets"):
        make_requests(DatasetConfig("hf", str(tmp_path)), None)
