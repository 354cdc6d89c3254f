"""Says which row a row is, wherever it stands in the input.

Stored answers are found by these keys and sampling noise is drawn from them, so they are part of
the output format.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline.sources.source import Values
from pipeline.sources.values import without_nulls
from pipeline.task import Ask

# One for each output row.
ROW_KEY = np.dtype(
    [
        ("content", "<u8", 2),  # of the values that the answer depends on
        ("identity", "<u8", 2),  # of the id; or the content, and which copy of it this is
        ("sample", "<u4"),
        ("is_sampled", "?"),  # if not, equal content has one answer whatever its identity
        ("state", "u1"),
    ]
)
# In a job with questions, one for each sample of each question. `content` is then of the row's prompt alone.
QUESTION_KEY = np.dtype(
    [
        *ROW_KEY.descr,
        ("question", "<u8"),  # its id
        ("ask_content", "<u8"),  # of the other values that it reads
        ("question_index", "<u4"),  # among the job's; no answer depends on it
    ]
)
# A row that could not be read has no identity of its own. A rerun tries a `RETRY` row again.
ANSWERED, FAILED, RETRY, UNREADABLE = range(4)
KEYS_VERSION = 1  # raise it when a row would get another key
Marks = npt.NDArray[np.uint64]  # one for each row, which alters its key unless it is 0
RowKeys = npt.NDArray[np.void]
Mask = npt.NDArray[np.bool_]
Digests = npt.NDArray[np.bytes_]  # 16 bytes each: sortable, and much smaller than Python's sets


def digest(row: dict[str, Any], names: Iterable[str]) -> bytes:
    """Of the named values, in that order. A null is the same as no column."""
    text = ""
    for name in names:
        if isinstance(value := row[name], str):
            text += f"{name}\0{len(value)}\0{value}"
        elif value is not None:
            text += f"{name}\0json\0{_ENCODER.encode(without_nulls(value))}\0"
    return xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"))


def is_flat(table: pa.Table, names: Iterable[str]) -> bool:
    """Whether the named columns hold only whole numbers and valid text, so that `digests_of` can take them."""
    try:
        (table := table.select(list(names))).validate(full=True)
    except (KeyError, pa.ArrowInvalid):
        return False
    kinds = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer)
    return all(any(is_kind(column.type) for is_kind in kinds) for column in table.columns)


def digests_of(table: pa.Table, names: Iterable[str]) -> npt.NDArray[np.uint64]:
    """`digest` of every row, as words."""
    texts = [pa.repeat("", len(table)).cast(pa.large_string())]
    for name in names:
        text = table[name].cast(pa.large_string())
        if pa.types.is_integer(table[name].type):
            texts.append(_concatenated(f"{name}\0json\0", text, "\0").fill_null(""))
        else:
            length = pc.utf8_length(text).cast(pa.large_string())
            texts.append(_concatenated(f"{name}\0", length, "\0", text).fill_null(""))
    return _hashed(_concatenated(*texts))


def id_digests_of(ids: pa.ChunkedArray) -> npt.NDArray[np.uint64]:
    """`id_digest` of every value, as words."""
    return _hashed(_concatenated("id:", ids.cast(pa.large_string())))


def _concatenated(*parts: str | pa.ChunkedArray) -> pa.ChunkedArray:
    typed = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*typed)


def _hashed(texts: pa.ChunkedArray) -> npt.NDArray[np.uint64]:
    return as_words(list(map(xxhash.xxh3_128_digest, texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False))))


def nan_marks(rows: list[Values | str], names: Sequence[str]) -> Marks:
    """Alters the key of a row with NaN, because older folders hold answers to prompts that printed it."""
    marks = [not isinstance(row, str) and any(_has_nan(row[name]) for name in names) for row in rows]
    return np.array(marks, np.uint64) << np.uint64(63)


def reasoning_marks(rows: list[Values | str], ask: Ask) -> Marks:
    return np.array([ask.has_reasoning_mark(row) for row in rows], np.uint64) << np.uint64(2)


def _has_nan(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_nan, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and value != value


def order_marks(rows: list[Values | str], templated: Sequence[str], chat_columns: Sequence[str] = ()) -> Marks:
    """A digest ignores the order of an object's keys, and those that are null. The model may see both."""
    marks = np.zeros(len(rows), np.uint64)
    for index, row in enumerate(rows if templated or chat_columns else ()):
        if isinstance(row, str):
            continue
        orders: list[list[Any]] = []
        for name in templated:
            _add_key_orders(row[name], orders, has_nulls=True)
        for name in chat_columns:
            _add_key_orders(_without_message_keys(row[name]), orders, has_nulls=False)
        if orders:
            marks[index] = xxhash.xxh3_64_intdigest(ascii(orders).encode())
    return marks


def _add_key_orders(value: Any, orders: list[list[Any]], has_nulls: bool) -> None:
    if isinstance(value, dict):
        orders.append([key for key, item in value.items() if has_nulls or item is not None])
        value = value.values()
    elif not isinstance(value, list | tuple):
        return
    for item in value:
        if not isinstance(item, str):
            _add_key_orders(item, orders, has_nulls)


def _without_message_keys(value: Any) -> Any:
    """A chat template reads a message's own keys by name, but prints a tool or a call's arguments whole."""
    if not isinstance(value, list):
        return value
    return [
        [item[key] for key in sorted(item)] if isinstance(item, dict) and "role" in item else item for item in value
    ]


def id_digest(value: Any) -> bytes:
    """7 in JSON, "7" in CSV and 7.0 from a frame with nulls are one id."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return xxhash.xxh3_128_digest(b"id:" + text.encode())


def as_words(digests: list[bytes]) -> npt.NDArray[np.uint64]:
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def spread(row_keys: RowKeys, asks: Sequence[Ask], rows: list[Values | str]) -> RowKeys:
    """From one key for each row, to one for each sample of each question. A row that is a string could not be read."""
    keys = np.zeros((len(rows), len(asks)), QUESTION_KEY if asks[0].name else ROW_KEY)
    counts = np.empty(keys.shape, np.int64)
    for name in ("content", "identity", "state"):
        keys[name] = row_keys[name][:, None]
    for index, ask in enumerate(asks):
        shapes = [ask.task.shape({} if isinstance(row, str) else row) for row in rows]
        counts[:, index], keys["is_sampled"][:, index] = np.array(shapes, np.int64).reshape(-1, 2).T
        if ask.name:
            digests = [digest({}, []) if isinstance(row, str) else digest(row, ask.columns) for row in rows]
            keys["ask_content"][:, index] = as_words(digests)[:, 0] ^ nan_marks(rows, ask.columns)
            keys["ask_content"][:, index] ^= reasoning_marks(rows, ask)
            keys["question"][:, index], keys["question_index"][:, index] = ask.id, index
    for index, ask in enumerate(asks):  # what follows a sample is as random as that
        keys["is_sampled"][:, index] |= keys["is_sampled"][:, list(ask.earlier)].any(1)
    repeats = counts.reshape(-1)
    spread_keys = keys.reshape(-1).repeat(repeats)
    spread_keys["sample"] = np.arange(len(spread_keys)) - (np.cumsum(repeats) - repeats).repeat(repeats)
    return spread_keys


def with_order_marks(keys: RowKeys, asks: Sequence[Ask], rows: list[Values | str], row_marks: Marks) -> RowKeys:
    """A copy with the rows' own marks, and those of each question's columns. Doing it again takes them off."""
    keys, row_of = keys.copy(), input_row_of(keys)
    keys["content"][:, 0] ^= row_marks[row_of]
    for ask in asks:
        if ask.columns:
            places = places_of(ask, keys)
            keys["ask_content"][places] ^= order_marks(rows, ask.columns)[row_of[places]]
    return keys


def adopt(earlier: RowKeys, asks: Sequence[Ask], rows: list[Values | str]) -> tuple[RowKeys, npt.NDArray[np.intp]]:
    """This job's keys for rows that another set of questions was asked of, and where each was, or -1."""
    starts = row_starts(earlier)
    earlier_row = earlier[: len(earlier) // len(starts)]
    offsets = {pair: offset for offset, pair in enumerate(earlier_row[["question", "sample"]].tolist())}
    keys = with_order_marks(spread(earlier[starts], asks, rows), asks, rows, np.zeros(len(rows), np.uint64))
    keys = keys.reshape(len(starts), -1)  # [rows, keys of a row]
    keys["state"] = np.where(keys["state"] == UNREADABLE, UNREADABLE, RETRY)
    places = np.full(keys.shape, -1)
    for offset, pair in enumerate(keys[0][["question", "sample"]].tolist()):
        if pair in offsets:
            places[:, offset] = starts + offsets[pair]
            for name in ("ask_content", "state"):
                keys[name][:, offset] = earlier[name][places[:, offset]]
    return keys.reshape(-1), places.reshape(-1)


def places_of(ask: Ask, keys: RowKeys) -> npt.NDArray[np.intp]:
    return np.flatnonzero(keys["question"] == ask.id) if keys.dtype == QUESTION_KEY else np.arange(len(keys))


def identities(keys: RowKeys) -> Digests:
    return _as_digests(keys["identity"])


def contents(keys: RowKeys) -> Digests:
    return _as_digests(keys["content"])


def answer_keys(keys: RowKeys) -> Digests:
    words = keys["content"].copy()
    # Multiplied, because an identity without an id is nearly its content, and would cancel it.
    words[keys["is_sampled"]] += keys["identity"][keys["is_sampled"]][:, ::-1] * np.uint64(0x9E3779B97F4A7C15)
    words[:, 1] += keys["sample"]
    if keys.dtype == QUESTION_KEY:
        words[:, 0] += keys["question"]
        words[:, 1] += keys["ask_content"]
    return _as_digests(words)


def starts_a_row(keys: RowKeys) -> Mask:
    is_first: Mask = keys["sample"] == 0
    if keys.dtype == QUESTION_KEY:
        is_first &= keys["question_index"] == 0
    return is_first


def input_row_of(keys: RowKeys) -> npt.NDArray[np.intp]:
    """For each key, the number of its input row. A row has a key for each of its samples."""
    rows: npt.NDArray[np.intp] = np.cumsum(starts_a_row(keys)) - 1
    return rows


def row_starts(keys: RowKeys) -> npt.NDArray[np.intp]:
    """For each input row, the position of its first key."""
    return np.flatnonzero(starts_a_row(keys))


def number_copies(keys: RowKeys) -> None:
    """Gives rows without an id their identity. `keys` holds the whole input, in order."""
    starts = row_starts(keys)
    words = keys["content"][starts]
    words[:, 0] = keys["identity"][starts, 0]  # the content's first word, before a changed file altered it
    order = np.argsort(_as_digests(words), kind="stable")
    words[order, 1] += copy_numbers(_as_digests(words)[order]).astype("u8")
    keys["identity"] = words[input_row_of(keys)]


def copy_numbers(ordered: Digests) -> npt.NDArray[np.intp]:
    """For each, how many equal ones stand before it."""
    ranks = np.arange(len(ordered))
    return ranks - np.maximum.accumulate(np.where(starts_a_run(ordered), ranks, 0))


def starts_a_run(ordered: Digests) -> npt.NDArray[np.bool_]:
    return np.concatenate([np.ones(min(len(ordered), 1), bool), ordered[1:] != ordered[:-1]])


def positions_in(ordered: Digests, wanted: Digests) -> npt.NDArray[np.intp]:
    """Where each of `wanted` first stands in a sorted array, or -1."""
    if not len(ordered):
        return np.full(len(wanted), -1)
    found = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[found] == wanted, found, -1)


def is_in(ordered: Digests, wanted: Digests) -> Mask:
    return positions_in(ordered, wanted) >= 0


def sorted_digests(arrays: Iterable[Digests]) -> Digests:
    return np.sort(np.concatenate([np.empty(0, "S16"), *arrays]))


def joined(arrays: list[RowKeys]) -> RowKeys:
    return np.concatenate([keys for keys in arrays if len(keys)] or [np.empty(0, ROW_KEY)])


def _as_digests(words: npt.NDArray[Any]) -> Digests:
    return np.ascontiguousarray(words).view("S16").reshape(-1)


def _as_text(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(value) if isinstance(value, bytes) else str(value)


_ENCODER = json.JSONEncoder(sort_keys=True, default=_as_text)
