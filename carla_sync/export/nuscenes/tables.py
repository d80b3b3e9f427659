"""Writes nuScenes' JSON tables incrementally, so that memory does not grow with a scene."""

import hashlib
import json
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from carla_sync.geometry.transforms import Array, quaternion_xyzw

NAMES = (
    "attribute", "calibrated_sensor", "category", "ego_pose", "instance", "log", "map", "sample",
    "sample_annotation", "sample_data", "scene", "sensor", "visibility",
)  # fmt: skip
_BATCH = 2000

TableRow = dict[str, Any]


def token(*identity: object) -> str:
    """Returns a record's token as a hash of its identity, so that exports are repeatable."""
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def placement(parent_from_child: Array) -> TableRow:
    """Converts a 4 x 4 transform to nuScenes' translation and w, x, y, z rotation."""
    x, y, z, w = quaternion_xyzw(parent_from_child).tolist()
    return {"translation": parent_from_child[:3, 3].tolist(), "rotation": [w, x, y, z]}


class JsonTable:
    """Appends records to one table's JSON file, in batches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: list[str] = []
        # The last record of each chain is held back until its `next` is known.
        self._ends: dict[Hashable, TableRow] = {}
        self.count = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("[")

    def add(self, record: TableRow) -> None:
        self._lines.append(f"{',' if self.count else ''}\n{json.dumps(record, allow_nan=False)}")
        self.count += 1
        if len(self._lines) >= _BATCH:
            self._flush()

    def link(self, chain: Hashable, record: TableRow) -> None:
        """Appends a record to the linked list that `chain` names, and fills in the `prev` and
        `next` tokens."""
        before = self._ends.get(chain)
        self._ends[chain] = record | {"prev": before["token"] if before else "", "next": ""}
        if before:
            self.add(before | {"next": record["token"]})

    def end_chains(self) -> None:
        for record in self._ends.values():
            self.add(record)
        self._ends.clear()

    def finish(self) -> None:
        self._lines.append("\n]\n")
        self._flush()

    def _flush(self) -> None:
        with self._path.open("a") as file:
            file.writelines(self._lines)
        self._lines.clear()


Tables = dict[str, JsonTable]
