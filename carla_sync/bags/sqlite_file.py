"""Reads a rosbag2 SQLite file of any schema version."""

import operator
import sqlite3
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from carla_sync.bags.storage import (
    HEAD_BYTES,
    IN_PLACE,
    Batch,
    Block,
    FileIndex,
    Location,
    Storage,
    TopicMetadata,
    message_encoding,
)
from carla_sync.files.text import counted

MAGIC = b"SQLite format 3\0"
# SQLite quotes damaged text in its errors, which Python then cannot decode.
_PARSE_ERRORS = (sqlite3.Error, KeyError, TypeError, ValueError)
_PAGES = struct.Struct(">16xH10xI")
_ROWS_PER_BLOCK = 256
_ROWS_PER_BATCH = 1024
_LAST_ROW = 2**63 - 1


def whole_pages_bytes(path: Path) -> int:
    """Returns the file's size without any partial last page. SQLite would pad such a page with
    zeros, and return them as data."""
    size = path.stat().st_size
    return size - size % _pages(path)[0]


def _pages(path: Path) -> tuple[int, int]:
    """Returns the page size in bytes and the page count, as the file's header states them."""
    with path.open("rb") as file:
        page_bytes, count = _PAGES.unpack(file.read(_PAGES.size).ljust(_PAGES.size, b"\0"))
    return page_bytes if page_bytes > 1 else 1 << 16, count


class SqliteFile(Storage):
    """Scans and reads the messages of one `.db3` file."""

    def __init__(self, path: Path, *, has_log: bool) -> None:
        """Opens the file as immutable, because SQLite otherwise writes beside it even to read. That
        mode ignores a write-ahead log, so with `has_log` the path must be a writable copy."""
        super().__init__()
        mode = "mode=rw" if has_log else "immutable=1"
        self._size = path.stat().st_size
        page_bytes, pages = _pages(path)
        self._is_short = not has_log and self._size < page_bytes * max(pages, 1)
        self._database = sqlite3.connect(
            f"{path.resolve().as_uri()}?{mode}", uri=True, check_same_thread=False
        )
        # Lets SQLite open a file that is shorter than its header says.
        self._database.execute("PRAGMA writable_schema = ON")
        with suppress(*_PARSE_ERRORS):  # opens the log now, while a scratch copy still has its name
            self._database.execute("PRAGMA schema_version")
        self._scanned_bytes = 0

    def index(self) -> FileIndex | None:
        blocks, counts = [], Counter[int]()
        try:
            self._read_topics()
            rows = self._database.execute(
                "SELECT rowid / ?, topic_id, min(timestamp), max(timestamp), count(*) "
                "FROM messages GROUP BY 1, 2 ORDER BY 1",
                (_ROWS_PER_BLOCK,),
            )
            for number, group in groupby(rows, lambda row: row[0]):
                _, ids, starts_ns, ends_ns, sizes = zip(*group, strict=True)
                rows_in = number * _ROWS_PER_BLOCK, (number + 1) * _ROWS_PER_BLOCK
                blocks.append(Block(*rows_in, int(min(starts_ns)), int(max(ends_ns)), ids))
                counts.update(dict(zip(ids, sizes, strict=True)))
        except _PARSE_ERRORS:
            return None
        is_valid = not self._is_short and counts.keys() <= self.connections.keys()
        return FileIndex(self.connections, counts, blocks) if is_valid else None

    def batches(self, blocks: Sequence[Block] | None = None) -> Iterator[Batch]:
        count = 0
        spans = [(0, _LAST_ROW)] if blocks is None else [(b.first, b.end) for b in blocks]
        try:
            self._read_topics()
            for first, end in spans:
                for batch in self._rows(first, min(end, _LAST_ROW)):
                    count += len(batch.heads)
                    yield batch
            if self._is_short:
                raise ValueError("it is shorter than its header says")
            # SQLite counts by the index of times, and does not notice rows that a page has lost.
            if blocks is None and count < (stated := self._count()):
                raise ValueError(f"its index lists {counted(stated, 'message')}")
        except _PARSE_ERRORS as error:
            self.losses.append(f"is cut off or damaged after {counted(count, 'message')} ({error})")

    def read(self, place: Location) -> bytes:
        query = "SELECT CAST(data AS BLOB) FROM messages WHERE rowid = ?"
        try:
            return bytes(self._database.execute(query, (place.offset,)).fetchone()[0])
        except _PARSE_ERRORS:
            return b""  # counted when it fails to decode

    def scanned_share(self) -> float:
        return self._scanned_bytes / max(self._size, 1)

    def close(self) -> None:
        self._database.close()

    def _count(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM messages").fetchone()[0])

    def _rows(self, first: int, end: int) -> Iterator[Batch]:
        rows = self._database.execute(
            "SELECT rowid, topic_id, timestamp, length(data), "
            "ifnull(CAST(substr(data, 1, ?) AS BLOB), x'') "
            "FROM messages WHERE rowid >= ? AND rowid < ? ORDER BY rowid",
            (HEAD_BYTES, first, end),
        )
        while True:
            values: list[Any] = []
            damage = None
            try:
                for row in islice(rows, _ROWS_PER_BATCH):
                    values += row
            except _PARSE_ERRORS as error:  # the rows before it are still good
                damage = error
            while values and not self._is_valid(values, first):
                del values[-5:]
                damage = ValueError("a row is out of order, or lacks its topic, time or data")
            if values:
                numbers, topic_ids, receive_ns, lengths, heads = (values[n::5] for n in range(5))
                first, chunks = numbers[-1] + 1, [IN_PLACE] * len(heads)
                self._scanned_bytes += sum(lengths)
                yield Batch(topic_ids, receive_ns, receive_ns, chunks, numbers, lengths, heads)
            if damage:
                raise damage
            if not values:
                return

    def _is_valid(self, values: list[Any], first: int) -> bool:
        """Says whether the rows are in order and have valid topics, times and data. A damaged page
        can give rows in any order, and values of any type."""
        numbers = values[::5]
        return (
            set(map(type, values[2::5] + values[3::5])) == {int}
            and self.connections.keys() >= set(values[1::5])
            and all(map(operator.lt, [first - 1, *numbers], numbers))
        )

    def _read_topics(self) -> None:
        run = self._database.execute
        # A view in the place of a table could compute for ever.
        kinds = dict(run("SELECT lower(name), type FROM sqlite_master"))
        if not kinds.get("topics") == kinds.get("messages") == "table":
            raise ValueError("it has no tables of topics and messages")
        definitions = {}
        if kinds.get("message_definitions") == "table":
            query = (
                "SELECT topic_type, encoded_message_definition, encoding FROM message_definitions"
            )
            definitions = {name: rest for name, *rest in run(query)}
        rows = run("SELECT * FROM topics")
        columns = [column[0] for column in rows.description]
        for row in (dict(zip(columns, values, strict=True)) for values in rows):
            texts = (
                *(row[column] for column in ("name", "type", "serialization_format")),
                *definitions.get(row["type"], ("", "")),
                *(row.get(column) for column in ("offered_qos_profiles", "type_description_hash")),
            )
            topic, type_name, encoding, definition, layout, qos, type_hash = (
                str(text or "") for text in texts
            )
            encoding = message_encoding(encoding, type_name, layout)
            self.connections[row["id"]] = TopicMetadata(
                topic, type_name, encoding, definition, layout, qos, type_hash
            )
