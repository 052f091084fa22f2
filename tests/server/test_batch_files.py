"""How `turnout run-batch` reads its input, in the forms in which people save it."""

import codecs
import gzip
import json
import random
import tracemalloc

import pytest

from turnout.server.batch import splitter
from turnout.server.batch.input_file import open_input

URL = "/v1/completions"
TEXTS = ["Zürich 東京 🙂", "a\u2028b\u2029c\x85d", 'a "quote", [a] {b}\\ and\r\na line']
ROWS = [
    dict(custom_id=f"row-{index}", method="POST", url=URL, body=dict(prompt=text))
    for index, text in enumerate(TEXTS)
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
INDENTED = [json.dumps(row, ensure_ascii=False, indent=2) for row in ROWS]  # eight lines each


@pytest.fixture
def read(tmp_path):
    """Returns the rows that can be sent, and by line the custom_id and problem of each other."""

    def run(content, max_row_bytes=1 << 20):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_input(path, max_row_bytes) as input_file:
            invalid = input_file.invalid_rows()
            problems = {line: (error.custom_id, str(error)) for line, error in invalid}
            return list(input_file.pending_rows()), problems

    return run


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("\n".join(LINES), [1, 2, 3]),
        ("\ufeff" + "\r\n".join(LINES) + "\r\n", [1, 2, 3]),
        ("".join(f"\ufeff{line}\n" for line in LINES), [1, 2, 3]),
        ("\ufeff\n \t\n" + "  \n\r\n".join(LINES) + "\n\n", [3, 5, 7]),
        ("\n".join(map(json.dumps, ROWS)), [1, 2, 3]),
        (json.dumps(ROWS), [1, 1, 1]),
        ("[\n" + ",\n".join(LINES) + "\n]\n", [2, 3, 4]),
        ("\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"), [2, 10, 18]),
        ("\n".join(INDENTED), [1, 9, 17]),
    ],
    ids=["open", "windows", "joined", "blank", "ascii", "array", "rows", "indented", "jq"],
)
def test_each_layout_gives_the_rows_of_a_clean_file(read, content, lines):
    clean_rows, _ = read("\n".join(LINES) + "\n")
    rows, problems = read(content)
    assert not problems
    assert [json.loads(row.body)["prompt"] for _, row in rows] == TEXTS
    assert [row.digest for _, row in rows] == [row.digest for _, row in clean_rows]
    assert [line for line, _ in rows] == lines


def test_an_array_is_split_alike_wherever_its_blocks_end(read, monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices("".join(TEXTS), k=rng.randrange(60))) for _ in range(40)]
    rows = [dict(custom_id=i, url=URL, body=dict(prompt=text)) for i, text in enumerate(texts)]
    for block_bytes in range(8, 200, 13):
        monkeypatch.setattr(splitter, "_BLOCK_BYTES", block_bytes)
        found, _ = read(json.dumps(rows, ensure_ascii=False, indent=1))
        assert [json.loads(row.body)["prompt"] for _, row in found] == texts
        assert [line for line, _ in found] == list(range(2, 2 + 7 * 40, 7))


@pytest.mark.parametrize(
    ("line", "custom_id", "problem"),
    [
        (LINES[1][:30], None, "not valid UTF-8 JSON: invalid control character at column 31"),
        (LINES[0].replace("東京 🙂", "").encode("cp1252"), None, "not UTF-8 text"),
        ("[" * 5000, None, "nested too deeply"),
        ("9" * 5000, None, "a number is too long"),
        ('"text"', None, "must be a JSON object"),
        ("x" * 200_000, None, "larger than 10,000 bytes (--max-body-bytes)"),
        (dict(custom_id=None), None, "has no custom_id"),
        (dict(custom_id=["a"]), None, "custom_id must be a string, not ['a']"),
        (dict(custom_id="row-0"), None, "the custom_id 'row-0' is already used on line 1"),
        (dict(method="GET"), "row-1", "method must be POST, not 'GET'"),
        (dict(url="/v1/embeddings"), "row-1", "not '/v1/embeddings'"),
        (dict(url=None), "row-1", "but the row has none"),
        (dict(custom_id="\ud800", body="{}"), "\ud800", "body must be a JSON object"),
    ],
    ids=range(13),
)
def test_a_bad_row_is_named_by_its_line_and_spares_the_others(read, line, custom_id, problem):
    if isinstance(line, dict):
        line = json.dumps(ROWS[1] | line)
    content = line.encode() if isinstance(line, str) else line
    rows, problems = read(b"\n".join([LINES[0].encode(), content, LINES[2].encode()]), 10_000)
    assert [(number, row.custom_id) for number, row in rows] == [(1, "row-0"), (3, "row-2")]
    assert list(problems) == [2]
    assert problems[2][0] == custom_id
    assert problem in problems[2][1]


def test_a_fault_in_indented_json_is_named_by_its_line(read):
    content = "\n".join(INDENTED).replace('"row-1",', '"row-1"')
    with pytest.raises(ValueError, match=r"in.jsonl, line 9: .* ',' delimiter on line 11"):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (codecs.BOM_UTF8 + b"\r\n", "has no rows"),
        (b"[]", "has no rows"),
        ("\r\n".join(LINES).encode("utf-16"), "line 1: the row is not UTF-8 text"),
        (json.dumps(ROWS[0]).encode("utf-16-le"), "line 1: the row is not valid UTF-8 JSON"),
        (gzip.compress(LINES[0].encode(), mtime=0), "line 1: the row is not UTF-8 text"),
        (b"id,prompt\n1,Hi\n", "line 1: the row is not valid UTF-8 JSON"),
        (b'\n{"prompt": "Hi"}\n', "line 2: the row has no custom_id"),
        (dict(url="/v1/chat/completions", body={}), "line 1: messages"),
        (dict(body=dict(prompt="Hi", model="gpt-4o")), "'gpt-4o'; --served-model-name can give"),
    ],
    ids=range(10),
)
def test_an_unusable_file_is_refused_before_the_model_loads(turnout, tmp_path, content, message):
    if isinstance(content, dict):
        content = json.dumps(ROWS[0] | content).encode()
    source = tmp_path / "in.jsonl"
    source.write_bytes(content)
    status, _, errors = turnout("run-batch", "./absent", "-i", source, "-o", tmp_path / "out")
    assert status == 1
    assert message in errors
    assert errors.count("\n") == 1
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("separator", ["\n", ","], ids=["lines", "array"])
def test_memory_does_not_grow_with_the_file(tmp_path, separator):
    rows = (ROWS[0] | dict(custom_id=f"{index:01000}") for index in range(3000))
    content = separator.join(map(json.dumps, rows))
    path = tmp_path / "in.json"
    path.write_text(content if separator == "\n" else f"[{content}]")
    tracemalloc.start()
    try:
        with open_input(path, 1 << 25) as input_file:
            assert sum(1 for _ in input_file.pending_rows()) == 3000
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(content) / 4
