"""Data files and collections, as users hold them."""

import io
import json

import numpy as np
import pytest
import texts
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemcut.errors import ArgumentError
from gemcut.models.corpus import files
from gemcut.models.corpus.documents import MOST_RECORDS, Document, from_values
from gemcut.models.corpus.files import read_file
from gemcut.models.corpus.windows import Reader, windows

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Grüß dich\u2028!"}]
RECORDS = [{"text": "one\ntwo", "id": 7}, {"messages": CHAT}, {"input_ids": [3, 4]}, "bare", CHAT, [5, 6]]
CONTENTS = ["one\ntwo", CHAT, [3, 4], "bare", CHAT, [5, 6]]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def contents(documents):
    return [document.content for document in documents]


def reader(start=()):
    made = Reader(texts.byte_tokenizer, 258, None)
    made.start = list(start)
    return made


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff" + LINES.replace("\n", "\r\n") + "\r\n"),
        ("a.ndjson", "\n" + LINES.replace("\n", " \n\n") + '\n{"text": " "}\n'),
        ("a.json", LINES),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.jsonl", json.dumps(RECORDS)),
    ],
)
def test_records_however_they_were_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert contents(read_file(tmp_path / name)) == CONTENTS


def test_a_text_from_windows(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\n\r\n{x}\r\n".encode())
    assert contents(read_file(str(tmp_path / "a.txt"))) == ["café\n\n{x}\n"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", None, "No such file"),
        ("", None, "Is a directory"),
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.json", b"[]", "is empty"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "NUL"),
        ("a.parquet", b"PAR1", "is a .parquet file"),
        ("a.txt", b'{"text": "a"}\n', "end the name in .jsonl"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3, column 10, is not JSON"),
        ("a.json", b'[\n  "a",\n  "b",\n]', "line [34], .* is not JSON"),
        ("a.jsonl", b"[" * 100_000, "too deep"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "b"}', "line 2 has no .* only 'prompt'"),
        ("a.jsonl", b'{"text": 3}', '"text" must be a string'),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "lacks a `role`"),
        ("a.jsonl", b'{"input_ids": [1.5]}', "must be a text, a chat"),
        ("a.txt", b"x" * 200_001, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, monkeypatch, name, data, cause):
    monkeypatch.setattr(files, "MOST_BYTES", 200_000)
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ArgumentError, match=cause) as caught:
        read_file(tmp_path / name)
    assert str(caught.value).count(str(tmp_path / name)) == 1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (iter(RECORDS), CONTENTS),
        ([{"text": None, "id": 1}, {"messages": [], "input_ids": None, "text": "a"}], ["a"]),
        (CHAT, [CHAT]),
        ([1, 2], [[1, 2]]),
        (torch.tensor([1, 2]), [[1, 2]]),
        (np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        ([torch.tensor([[1, 2]])], [[1, 2]]),
        ({"input_ids": torch.tensor([[1, 2]])}, [[1, 2]]),
        (
            {"input_ids": [[0, 1, 2], [3, 4, 5]], "attention_mask": [[0, 1, 1], [1, 1, 1]]},
            [[1, 2], [3, 4, 5]],
        ),
    ],
)
def test_collections(values, expected):
    assert contents(from_values(values)) == expected


@pytest.mark.parametrize(
    "values",
    [True, b"text", {"train": ["a"]}, [], [None], torch.rand(2, 3), torch.tensor(1), io.StringIO(LINES)],
)
def test_what_is_no_data(values):
    with pytest.raises(ArgumentError):
        from_values(values)


def test_a_table_is_not_read_as_its_column_names():
    class Table(list):  # as pandas' DataFrame
        columns, ndim = ("text",), 2

    with pytest.raises(ArgumentError, match="columns"):
        from_values(Table(Table.columns))


def test_a_stream_without_end():
    assert len(from_values(iter(lambda: "text", None))) == MOST_RECORDS


@pytest.mark.parametrize(
    ("content", "cause"),
    [([1, 258], "token 258"), ([-1, 1], "token -1"), ("\ud800", "surrogate"), ("a", "only 1")],
)
def test_what_the_model_cannot_read(content, cause):
    with pytest.raises(ArgumentError, match=cause):
        windows([Document(content, "here")], reader(), 100, 10, 0)


def test_rows_of_ids_stay_as_they_are_and_need_no_tokenizer():
    rows = torch.randint(258, (6, 20))
    assert windows(from_values(rows), Reader(pytest.fail, 258, None), 1000, 64, 0) == rows.tolist()


def test_a_chat_goes_through_its_template():
    (window,) = windows(from_values([CHAT]), reader(), 1000, 1000, 0)
    assert texts.byte_tokenizer().decode(window).startswith("<|im_start|>user\nHi<|im_end|>")


@given(
    st.lists(st.integers(2, 90), min_size=1, max_size=8),
    st.integers(4, 40),
    st.integers(64, 600),
    st.booleans(),
)
def test_windows_keep_to_their_limits_and_lose_nothing_within_them(lengths, length, tokens, has_start):
    start = [256] * has_start
    found = windows(from_values(["a" * count for count in lengths]), reader(start), tokens, length, 0)
    assert 0 < sum(map(len, found)) <= tokens and len({len(window) for window in found[:-1]}) <= 1
    assert all(2 <= len(window) <= length and window[: len(start)] == start for window in found)
    if 3 * sum(lengths) <= tokens:
        assert sum(token != 256 for window in found for token in window) >= sum(lengths) - 1


def test_a_long_text_is_sampled_all_over_by_its_seed():
    text = "".join(f"{letter * 99}\n" * 400 for letter in "abcdefghijklmnopqrst")
    first, again, other = (windows(from_values([text]), reader(), 20_000, 500, seed) for seed in (0, 0, 1))
    assert first == again != other and len({window[0] for window in first}) > 2
