"""How `turnout run-batch` reads its input, in the forms in which people save it."""

import codecs
import gzip
import json
import sys
import tracemalloc

import pytest

from turnout.server.batch.input_file import open_input

URL = "/v1/completions"
TEXTS = ["Zürich 東京 🙂", "a\u2028b\u2029c\x85d", 'a "quote", [a] {b}\\ and\r\na line']
ROWS = [
    dict(custom_id=f"row-{index}", method="POST", url=URL, body=dict(prompt=text))
    for index, text in enumerate(TEXTS)
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def read(tmp_path):
    """Returns the rows that can be sent, and by line the custom_id and problem of each other."""

    def run(content):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_input(path) as input_file:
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
        ("\r".join(LINES) + "\r", [1, 2, 3]),
    ],
    ids=["open", "windows", "joined", "blank", "ascii", "cr"],
)
def test_each_layout_gives_the_rows_of_a_clean_file(read, content, lines):
    clean_rows, _ = read("\n".join(LINES) + "\n")
    rows, problems = read(content)
    assert not problems
    assert [json.loads(row.body)["prompt"] for _, row in rows] == TEXTS
    assert [row.digest for _, row in rows] == [row.digest for _, row in clean_rows]
    assert [line for line, _ in rows] == lines


@pytest.mark.parametrize(
    ("line", "custom_id", "problem"),
    [
        (LINES[1][:30], None, "not valid UTF-8 JSON: Unterminated string starting at column 24"),
        (LINES[0].replace("東京 🙂", "").encode("cp1252"), None, "not UTF-8 text"),
        ('{"a":' * 100_000, None, "nested too deeply"),
        ("9" * 5000, None, "a number that is too long"),
        ('"text"', None, "must be a JSON object"),
        (dict(custom_id="row-0", url=None), None, "but the row has none"),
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
    rows, problems = read(b"\n".join([LINES[0].encode(), content, LINES[2].encode()]))
    assert [(number, row.custom_id) for number, row in rows] == [(1, "row-0"), (3, "row-2")]
    assert list(problems) == [2]
    assert problems[2][0] == custom_id
    assert problem in problems[2][1]


def test_a_row_near_the_limit_on_recursion_spares_the_others(read):
    depths = range(sys.getrecursionlimit() - 200, sys.getrecursionlimit())
    template = '{"custom_id": %d, "url": "/v1/completions", "body": {"a": %s}}\n'
    rows, problems = read("".join(template % (n, "[" * n + "]" * n) for n in depths))
    assert len(rows) + len(problems) == len(depths)
    assert set(problems.values()) <= {(None, "the row is nested too deeply")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (codecs.BOM_UTF8 + b"\r\n", "has no rows"),
        (json.dumps(ROWS).encode(), "line 1: a row must be an object on one line; `jq -c '.[]'`"),
        (json.dumps(ROWS[0], indent=2).encode(), "line 1: a row must be on one line, as `jq -c .`"),
        ("\r\n".join(LINES).encode("utf-16"), "line 1: the row is not UTF-8 text"),
        (json.dumps(ROWS[0]).encode("utf-16-le"), "line 1: the row is not valid UTF-8 JSON"),
        (gzip.compress(LINES[0].encode(), mtime=0), "line 1: the row is not UTF-8 text"),
        (b"id,prompt\n1,Hi\n", "line 1: the row is not valid UTF-8 JSON"),
        (b'\n{"prompt": "Hi"}\n', "line 2: the row has no custom_id"),
        (dict(url="/v1/chat/completions", body={}), "line 1: messages"),
        (dict(body=dict(prompt="Hi", model="gpt-4o")), "'gpt-4o'; --served-model-name can give"),
    ],
    ids=range(11),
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


def test_memory_does_not_grow_with_the_file(tmp_path):
    rows = (ROWS[0] | dict(custom_id=f"{index:01000}") for index in range(3000))
    content = "\n".join(map(json.dumps, rows))
    path = tmp_path / "in.jsonl"
    path.write_text(content)
    tracemalloc.start()
    try:
        with open_input(path) as input_file:
            assert sum(1 for _ in input_file.pending_rows()) == 3000
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(content) / 4
