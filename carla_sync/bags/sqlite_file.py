"""A rosbag2 SQLite file, of any schema version."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from carla_sync.bags.storage import (
    HEAD_BYTES,
    IN_PLACE,
    Location,
    Storage,
    StoredMessage,
    TopicMetadata,
)

MAGIC = b"SQLite format 3\0"


class SqliteFile(Storage):
    def __init__(self, path: Path, *, is_private_copy: bool) -> None:
        """SQLite writes beside a file even to read it, unless it is declared immutable. That
        also ignores a write-ahead log, so a file that has one is opened as a copy."""
        super().__init__()
        mode = "mode=rw" if is_private_copy else "immutable=1"
        self._database = sqlite3.connect(
            f"{path.resolve().as_uri()}?{mode}", uri=True, check_same_thread=False
        )
        # Lets SQLite open a file that is shorter than its header says.
        self._database.execute("PRAGMA writable_schema = ON")
        self._size = path.stat().st_size
        self._scanned_bytes = 0

    def scan(self) -> Iterator[StoredMessage]:
        count = 0
        try:
            self._read_topics()
            for row, topic_id, receive_ns, length, head in self._database.execute(
                "SELECT id, topic_id, timestamp, length(data), substr(data, 1, ?) FROM messages "
                "ORDER BY id",
                (HEAD_BYTES,),
            ):
                connection = self.connections[topic_id]
                count, self._scanned_bytes = count + 1, self._scanned_bytes + length
                yield StoredMessage(
                    connection, receive_ns, head or b"", Location(IN_PLACE, row, length)
                )
        except (sqlite3.DatabaseError, KeyError, TypeError) as error:
            self.losses.append(f"is cut off or damaged after {count:,} messages ({error})")

    def read(self, place: Location) -> bytes:
        query = "SELECT data FROM messages WHERE id = ?"
        return bytes(self._database.execute(query, (place.offset,)).fetchone()[0])

    def share_before(self, place: Location) -> float:
        return self._scanned_bytes / self._size

    def close(self) -> None:
        self._database.close()

    def _read_topics(self) -> None:
        run = self._database.execute
        definitions = {}
        if run("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchone():
            query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
            definitions = dict(run(query))
        for number, topic, type_name, encoding in run(
            "SELECT id, name, type, serialization_format FROM topics"
        ):
            definition = definitions.get(type_name, "")
            self.connections[number] = TopicMetadata(topic, type_name, encoding, definition)
