"""Writes Occ3D's annotations.json, where its loaders look up each sample's grid and cameras."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from carla_sync.export.nuscenes.tables import TableRow


class GridIndex:
    """Writes the file sample by sample, so memory does not grow with the drive."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "annotations.json"
        self._scene = ""
        # The last sample's token and entry, which waits to learn its `next`.
        self._last: tuple[str, TableRow] | None = None
        self._path.write_text('{"scene_infos": {')

    def add(self, scene: str, sample: TableRow, channels: Sequence[Mapping[str, TableRow]]) -> None:
        """Adds a sample, given each channel's records by table. The first channel gives the ego
        pose."""
        before = self._last[0] if self._last and scene == self._scene else ""
        if before:
            self._write_last(sample["token"], ",")
        else:
            self._write_last("", "},")
            self._append(f"\n{json.dumps(scene)}: {{")
        cameras = {
            rows["sample_data"]["token"]: {
                "img_path": rows["sample_data"]["filename"].removeprefix("samples/"),
                "intrinsic": rows["calibrated_sensor"]["camera_intrinsic"],
                "extrinsic": _placement_in(rows["calibrated_sensor"]),
                "ego_pose": _placement_in(rows["ego_pose"]),
            }
            for rows in channels
            if rows["calibrated_sensor"]["camera_intrinsic"]
        }
        entry = {
            "timestamp": str(sample["timestamp"]),
            "camera_sensor": cameras,
            "ego_pose": _placement_in(channels[0]["ego_pose"]),
            "gt_path": f"gts/{scene}/{sample['token']}/labels.npz",
            "prev": before,
        }
        self._scene, self._last = scene, (sample["token"], entry)

    def finish(self, training: Sequence[str], validation: Sequence[str]) -> None:
        self._write_last("", "}")
        splits = json.dumps({"train_split": training, "val_split": validation})
        self._append(f"}},\n{splits.removeprefix('{')}\n")

    def _write_last(self, following: str, ending: str) -> None:
        if self._last:
            token, entry = self._last
            self._append(f'\n"{token}": {json.dumps(entry | {"next": following})}{ending}')

    def _append(self, text: str) -> None:
        with self._path.open("a") as file:
            file.write(text)


def _placement_in(record: TableRow) -> TableRow:
    return {key: record[key] for key in ("translation", "rotation")}
