"""The forms in which users hold their data, checked and brought to three: text, chat and token ids."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any

from gemcut.errors import ArgumentError
from gemcut.models import chats

MOST_RECORDS = 100_000  # later ones are not read, since a data set may be an endless stream
KEYS = ("input_ids", "messages", "text")  # of a record, in the order of preference
_FORMS = 'a text, a chat, token ids, or an object with "text", "messages" or "input_ids"'


@dataclass(frozen=True)
class Document:
    content: str | chats.Chat | list[int]
    origin: str  # for messages, such as "data.jsonl, line 7"


def from_values(values: Any) -> list[Document]:
    """Reads a collection of records. A single chat, one row of ids or a tokenizer's output also works."""
    if isinstance(values, Mapping) and "input_ids" in values:
        values = _rows_of_batch(values)
    if isinstance(values, io.IOBase):  # iterating it would take the lines of a JSON file for prose
        raise ArgumentError("the data is an open file; give its path")
    if hasattr(values, "columns") and _ndim(values) == 2:  # iterating a DataFrame gives its column names
        raise ArgumentError('the data is a table; give one of its columns, such as data["text"]')
    if not isinstance(values, Iterable) or isinstance(values, Mapping | bytes) or _ndim(values) == 0:
        raise ArgumentError(
            'the data must be "self", the path of a file, or a list of texts, chats or token ids, not '
            f"{type(values).__name__}; of a data set with several splits, give one"
        )
    records = list(islice(values, MOST_RECORDS))
    if records and (_is_message(records[0]) or isinstance(records[0], Integral) or _ndim(records[0]) == 0):
        records = [[_plain(record) for record in records]]
    return documents(
        ((record, f"item {index} of the data") for index, record in enumerate(records)), "the data"
    )


def documents(records: Iterable[tuple[Any, str]], name: str) -> list[Document]:
    """Checks pairs of a record and its origin. Blank records, which data sets are full of, are skipped."""
    found = [Document(content, origin) for record, origin in records if (content := _content(record, origin))]
    if not found:
        raise ArgumentError(f"{name} is empty; give some text, chats or token ids")
    return found


def _content(record: Any, origin: str) -> Any:
    if isinstance(record, Mapping):
        key = next((key for key in KEYS if not _is_absent(record.get(key))), None)
        if key is None:
            if any(name in record for name in KEYS):
                return ""
            held = ", ".join(f"{key!r:.40}" for key in islice(record, 6) if record[key] is not None)
            raise ArgumentError(
                f'{origin} has no "text", "messages" or "input_ids", only {held or "empty fields"}; '
                "put what the model should read under one of those names"
            )
        value = _plain(record[key])
        if isinstance(value, str) != (key == "text"):
            kind = "a string" if key == "text" else "a list"
            raise ArgumentError(f'{origin}: "{key}" must be {kind}, not {value!r:.60}')
        record = _unpadded(value, record.get("attention_mask"), origin) if key == "input_ids" else value
    record = _plain(record)
    if isinstance(record, str):
        return record if record.strip() else ""
    if isinstance(record, list | tuple):
        if all(isinstance(token, Integral) and not isinstance(token, bool) for token in record):
            return [int(token) for token in record]
        if chats.is_chat(record):
            return chats.normalized(record, origin)
    raise ArgumentError(f"{origin} must be {_FORMS}, not {record!r:.60}")


def _rows_of_batch(batch: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    ids, masks = _plain(batch["input_ids"]), _plain(batch.get("attention_mask"))
    if not (isinstance(ids, list) and ids and _ndim(ids[0]) != 0 and isinstance(ids[0], Iterable)):
        return [batch]
    if masks is not None and len(masks) != len(ids):
        raise ArgumentError(f"the data has {len(ids)} rows of input_ids, but {len(masks)} of attention_mask")
    return [{"input_ids": row, "attention_mask": masks and masks[index]} for index, row in enumerate(ids)]


def _unpadded(ids: Any, mask: Any, origin: str) -> Any:
    if mask is None or not isinstance(ids, list):
        return ids
    if not isinstance(mask := _plain(mask), list) or len(mask) != len(ids):
        raise ArgumentError(f"{origin}: the attention_mask must be a list as long as the input_ids")
    return [token for token, counts in zip(ids, mask, strict=True) if counts]


def _is_absent(value: Any) -> bool:
    """A table with several kinds of record fills the columns that a row lacks with null or an empty list."""
    return value is None or (isinstance(value, list) and not value)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _ndim(value: Any) -> int | None:
    return getattr(value, "ndim", None)


def _plain(value: Any) -> Any:
    """Turns a tensor or an array into lists. A batch of one, as a tokenizer gives, loses its outer axis."""
    if not hasattr(value, "tolist"):
        return value
    return (value[0] if _ndim(value) == 2 and len(value) == 1 else value).tolist()
