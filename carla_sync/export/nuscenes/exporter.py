"""A nuScenes dataset, with one scene for each bag."""

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.projection import Viewing
from carla_sync.dataset.selection import Matching
from carla_sync.errors import BadInputError
from carla_sync.export.job import held_out
from carla_sync.export.ledger import Ledger
from carla_sync.export.nuscenes.annotations import add_vocabulary
from carla_sync.export.nuscenes.scene import Scene
from carla_sync.export.nuscenes.tables import NAMES, Table, token
from carla_sync.files.output import write_new
from carla_sync.process import Progress, in_order

VERSION = "v1.0-trainval"
_MAP_FILE = "maps/blank.png"
_MAP_PX = 2000


class NuscenesExporter:
    def __init__(
        self, folder: Path, viewing: Viewing, matching: Matching, validation_share: float
    ) -> None:
        if matching.every != 1:
            raise BadInputError("nuScenes has its own key frames, at 2 Hz; leave out --every.")
        self._folder, self._viewing, self._share = folder, viewing, validation_share
        self._is_cut = matching.start_ns > 0, matching.end_ns is not None
        self._tables = {name: Table(folder / VERSION / f"{name}.json") for name in NAMES}
        # Names, with the tokens of their logs.
        self._scenes: dict[str, str] = {}
        self._modalities: dict[str, str] = {}

    def add(self, frames: BagFrames, ledger: Ledger, on_progress: Progress) -> int:
        name = f"scene-{len(self._scenes) + 1:04d}"
        scene = Scene(name, self._folder, self._tables, frames, self._viewing, ledger)
        for _ in in_order(scene.jobs(on_progress, is_cut=self._is_cut)):
            pass
        if scene.samples:
            self._describe(name, scene, frames)
        channels = scene.channels.values()
        self._modalities |= {channel.name: channel.modality for channel in channels}
        renamed = {channel.name: channel.stream.topic for channel in channels}
        ledger.extra |= {
            "scene": name,
            "channels": renamed,
            "origin_m": (scene.origin_m + 0).tolist(),
        }
        ledger.notes += [
            f"{c.stream.name} is {c.name}." for c in channels if c.name != c.stream.name
        ]
        if scene.origin_m.any():
            ledger.notes.append(
                f"Positions count from {scene.origin_m.tolist()} in the bag's world."
            )
        return len(scene.samples)

    def finish(self) -> dict[str, Any]:
        tables, names = self._tables, list(self._scenes)
        add_vocabulary(tables)
        for channel, modality in self._modalities.items():
            tables["sensor"].add(
                {"token": token(channel), "channel": channel, "modality": modality}
            )
        # The devkit wants a map for every log, and a bag has none.
        about = {"category": "semantic_prior", "filename": _MAP_FILE}
        tables["map"].add({"token": token("map"), "log_tokens": [*self._scenes.values()], **about})
        blank = cv2.imencode(".png", np.zeros((_MAP_PX, _MAP_PX), np.uint8))[1]
        write_new(self._folder / _MAP_FILE, blank.data)
        for table in tables.values():
            table.finish()
        # The devkit ignores a split of ours that has the name of one of its own, such as `val`.
        training = len(names) - held_out(len(names), self._share)
        splits = {"all": names, "custom_train": names[:training], "custom_val": names[training:]}
        write_new(self._folder / VERSION / "splits.json", json.dumps(splits, indent=2).encode())
        return {
            "format": "nuscenes",
            "version": VERSION,
            "records": {name: table.count for name, table in tables.items()},
            "splits": {name: len(scenes) for name, scenes in splits.items()},
        }

    def _describe(self, name: str, scene: Scene, frames: BagFrames) -> None:
        sidecar, bag = frames.bag.sidecar or {}, frames.bag.path.resolve().name
        self._scenes[name] = token(scene.token, "log")
        log = {
            "token": self._scenes[name],
            "logfile": bag,
            "vehicle": sidecar.get("simulator", "unknown"),
            "date_captured": f"{datetime.fromtimestamp(scene.start_ns / 1e9, timezone.utc):%F}",
            "location": sidecar.get("map") or "unknown",
        }
        self._tables["log"].add(log)
        record = {
            "token": scene.token,
            "log_token": self._scenes[name],
            "nbr_samples": len(scene.samples),
            "first_sample_token": scene.samples[0],
            "last_sample_token": scene.samples[-1],
            "name": name,
            "description": sidecar.get("scenario_id") or bag,
        }
        self._tables["scene"].add(record)
