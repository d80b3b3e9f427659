"""The nuScenes exporter, which makes one scene of each bag."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

import cv2
import numpy as np

from carla_sync.dataset.ground_truth import Boxes
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.projection import ProjectionOptions, Projector, why_no_poses
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.export.exporter import BagExport, ExportSummary
from carla_sync.export.nuscenes.annotations import Annotator, add_vocabulary, count_points
from carla_sync.export.nuscenes.channels import (
    CAMERA,
    LIDAR,
    RADAR,
    SampleData,
    SensorChannel,
    channels_of,
)
from carla_sync.export.nuscenes.tables import NAMES, JsonTable, Tables, placement, token
from carla_sync.export.split import held_out
from carla_sync.files.output import write_new
from carla_sync.geometry.transforms import Array
from carla_sync.runtime import in_order

VERSION = "v1.0-trainval"
_MAP_FILE, _MAP_PX = "maps/blank.png", 2000
_KEY_PERIOD_NS = 500_000_000
# A sweep this much before its turn still takes it, so that jitter does not skip to the next.
_EARLY_NS = 20_000_000
# The devkit moves points through the world in float32, which is coarser than a millimetre beyond.
_FAR_M = 8000.0
_SUFFIXES = {CAMERA: "jpg", LIDAR: "pcd.bin", RADAR: "pcd"}

Job = Callable[[], None]


class NuscenesExporter:
    def __init__(
        self,
        folder: Path,
        projection: ProjectionOptions,
        matching: Matching,
        validation_share: float,
    ) -> None:
        if matching.every != 1:
            sentence = "nuScenes has its own key frames, at 2 Hz; skip no frames."
            raise BadInputError(sentence, Option("every"))
        self._folder, self._projection, self._share = folder, projection, validation_share
        self._is_cut = matching.start_ns > 0, matching.end_ns is not None
        self._tables = {name: JsonTable(folder / VERSION / f"{name}.json") for name in NAMES}
        # By scene, the token of its log.
        self._logs: dict[str, str] = {}
        self._modalities: dict[str, str] = {}

    def add(self, bag: BagExport) -> int:
        name = f"scene-{len(self._logs) + 1:04d}"
        scene = _SceneWriter(name, self._folder, self._tables, bag, self._projection)
        for _ in in_order(scene.jobs(is_cut=self._is_cut)):
            pass
        if scene.samples:
            self._logs[name] = scene.finish()
        self._modalities |= {channel.name: channel.modality for channel in scene.channels.values()}
        return len(scene.samples)

    def finish(self) -> ExportSummary:
        tables, names = self._tables, list(self._logs)
        add_vocabulary(tables)
        for name, modality in self._modalities.items():
            tables["sensor"].add({"token": token(name), "channel": name, "modality": modality})
        # The devkit wants a map for every log, and a bag has none.
        about = {"category": "semantic_prior", "filename": _MAP_FILE}
        tables["map"].add({"token": token("map"), "log_tokens": [*self._logs.values()], **about})
        blank = cv2.imencode(".png", np.zeros((_MAP_PX, _MAP_PX), np.uint8))[1]
        write_new(self._folder / _MAP_FILE, blank.data)
        for table in tables.values():
            table.finish()
        # The devkit ignores a split of ours that has the name of one of its own, such as `val`.
        training = len(names) - held_out(len(names), self._share)
        splits = {"all": names, "custom_train": names[:training], "custom_val": names[training:]}
        write_new(self._folder / VERSION / "splits.json", json.dumps(splits, indent=2).encode())
        return ExportSummary(
            format="nuscenes",
            version=VERSION,
            records={name: table.count for name, table in tables.items()},
            splits={name: len(scenes) for name, scenes in splits.items()},
        )


class _SceneWriter:
    def __init__(
        self, name: str, folder: Path, tables: Tables, bag: BagExport, projection: ProjectionOptions
    ) -> None:
        self._name, self._folder, self._tables, self._bag = name, folder, tables, bag
        self._frames = frames = bag.frames
        projector = Projector(frames, projection)
        if not projector.tree.track:
            raise BadInputError(
                f"nuScenes needs the vehicle's poses, but {why_no_poses(projector.tree)}"
                "; record them, or export as kitti, which does without."
            )
        self.channels = channels_of(bag, projector, projection)
        self._times_ns = {
            name: frames.timelines[name].stamps_ns + frames.streams[name].offset_ns
            for name in self.channels
        }
        self._require_one_clock()
        start_m = projector.tree.track.xyz_xyzw[0, :3]
        self._origin_m = start_m.round() * (abs(start_m).max() > _FAR_M)
        stamps_ns = self._times_ns[frames.reference]
        self._token = token(name, bag.summary.bag, int(stamps_ns[0]), len(stamps_ns))
        self._annotator = Annotator(tables, self._token, self._origin_m, bag)
        self.samples: list[str] = []
        self._start_ns = 0
        # By stream: its next message, the time of its last one, and its mount with its token.
        self._next = dict.fromkeys(self.channels, 0)
        self._last_us = dict.fromkeys(self.channels, -1)
        self._mounts: dict[str, tuple[Array, str]] = {}
        bag.notes += [*projector.notes, *bag.truth.notes]
        if not bag.truth.exists:
            bag.note("no-boxes", "The bag has no ground-truth boxes, so there are no annotations.")

    def jobs(self, *, is_cut: tuple[bool, bool]) -> Iterator[Job]:
        """Fills the tables, and yields what writes each file. Where the bag is not cut, at its
        start or its end, the sweeps beyond the frames are kept too."""
        frames, last_turn = self._frames, -1
        if is_cut[0]:
            self._next |= {name: self._numbers(name).min() for name in self.channels}
        for index in self._bag.frame_indices():
            numbers = {n: m for n, m in frames.messages(index).items() if n in self.channels}
            time_ns = int(self._times_ns[frames.reference][numbers[frames.reference]])
            self._start_ns = self._start_ns if self.samples else time_ns
            turn = (time_ns - self._start_ns + _EARLY_NS) // _KEY_PERIOD_NS
            if turn > last_turn and (key := self._read_key_frame(numbers, time_ns)):
                last_turn = turn
                yield from self._add_sample(time_ns, numbers, *key)
        if self.samples:
            yield from self._add_sweeps(
                {
                    name: self._numbers(name).max() + 1 if is_cut[1] else len(times_ns)
                    for name, times_ns in self._times_ns.items()
                }
            )

    def finish(self) -> str:
        """Returns the token of its log."""
        self._annotator.finish()
        for table in self._tables.values():
            table.end_chains()
        bag, summary, sidecar = self._bag, self._bag.summary, self._frames.catalogue.sidecar
        log = {
            "token": token(self._token, "log"),
            "logfile": summary.bag,
            "vehicle": (sidecar and sidecar.simulator) or "unknown",
            "date_captured": f"{datetime.fromtimestamp(self._start_ns / 1e9, timezone.utc):%F}",
            "location": (sidecar and sidecar.map) or "unknown",
        }
        scene = {
            "token": self._token,
            "log_token": log["token"],
            "nbr_samples": len(self.samples),
            "first_sample_token": self.samples[0],
            "last_sample_token": self.samples[-1],
            "name": self._name,
            "description": (sidecar and sidecar.scenario_id) or summary.bag,
        }
        self._tables["log"].add(log)
        self._tables["scene"].add(scene)
        summary.scene, summary.origin_m = self._name, (self._origin_m + 0).tolist()
        summary.channels = {c.name: c.stream.topic for c in self.channels.values()}
        for stream, channel in self.channels.items():
            if channel.name != stream:
                bag.note("channel", f"{stream} is {channel.name}.")
        if self._origin_m.any():
            bag.note("origin", f"Positions count from {summary.origin_m} in the bag's world.")
        return log["token"]

    def _numbers(self, stream: str) -> Array:
        """Of its messages that are in a frame, or else of none."""
        numbers = self._frames.matched[stream]
        return numbers[numbers >= 0] if (numbers >= 0).any() else np.zeros(1, int)

    def _require_one_clock(self) -> None:
        reference = self._frames.reference
        if (np.diff(self._times_ns[reference][self._numbers(reference)]) < 0).any():
            raise BadInputError(
                f"The clock of {self._frames.streams[reference].topic} jumps back, and a scene "
                "cannot; export one stretch.",
                Option("start_ns"),
                Option("end_ns"),
            )

    def _read_key_frame(
        self, numbers: dict[str, int], time_ns: int
    ) -> tuple[dict[str, SampleData], Boxes | None] | None:
        """None if this frame cannot be one, and then the next is tried."""
        readings = {}
        for name, number in numbers.items():
            if number >= self._next[name] and (reading := self._read(name, number)):
                readings[name] = reading
            elif not self.channels[name].stream.optional:
                return None
        boxes = self._bag.truth.boxes(time_ns)
        if boxes is None and self._bag.truth.exists:
            problem = Note("no_boxes", "Some frames have no ground truth near them.")
            self._bag.problems.setdefault((self._frames.reference, problem.code), problem)
            return None
        return readings, boxes

    def _read(self, stream: str, number: int) -> SampleData | None:
        if self._times_ns[stream][number] // 1000 <= self._last_us[stream]:
            self._bag.leave_out({stream: number}, "stamp_not_increasing")
            return None
        subject = f"Message {number} of {self._frames.streams[stream].topic}"
        with self._bag.leaving_out_failures({stream: number}, subject):
            return self.channels[stream].read(self._frames.capture(stream, number))
        return None

    def _add_sample(
        self,
        time_ns: int,
        numbers: dict[str, int],
        readings: dict[str, SampleData],
        boxes: Boxes | None,
    ) -> Iterator[Job]:
        sample = token(self._token, "sample", len(self.samples))
        self.samples.append(sample)
        record = {"token": sample, "timestamp": time_ns // 1000, "scene_token": self._token}
        self._tables["sample"].link(self._token, record)
        yield from self._add_sweeps({name: numbers[name] for name in readings}, readings)
        for name, reading in readings.items():
            self._next[name] = numbers[name] + 1
            yield self._add_reading(name, numbers[name], reading, is_key=True)
        if boxes:
            self._annotate(sample, boxes, readings)

    def _add_sweeps(
        self, ends: dict[str, int], keys: dict[str, SampleData] | None = None
    ) -> Iterator[Job]:
        """In recorded order, so that the bag is read straight through."""
        due = [
            (self._frames.timelines[name].arrival_ns[number], name, number)
            for name, end in ends.items()
            for number in range(self._next[name], end)
        ]
        for _, name, number in sorted(due):
            if keys and self._times_ns[name][number] // 1000 >= keys[name].time_ns // 1000:
                self._bag.leave_out({name: number}, "stamp_not_increasing")
            elif reading := self._read(name, number):
                yield self._add_reading(name, number, reading, is_key=False)

    def _add_reading(self, stream: str, number: int, reading: SampleData, *, is_key: bool) -> Job:
        channel, time_us = self.channels[stream], reading.time_ns // 1000
        self._last_us[stream] = time_us
        self._bag.keep({stream: number})
        if reading.sweep and channel.modality == LIDAR:
            self._bag.sweeps[stream].add(reading.sweep)
        own, suffix = token(self._token, channel.name, number), _SUFFIXES[channel.modality]
        file = f"{self._name}__{channel.name}__{time_us}.{suffix}"
        filename = f"{'samples' if is_key else 'sweeps'}/{channel.name}/{file}"
        pose = reading.world_from_ego.copy()
        pose[:3, 3] -= self._origin_m
        self._tables["ego_pose"].add({"token": own, "timestamp": time_us, **placement(pose)})
        lens = channel.rectifier.lens if channel.rectifier else None
        record = {
            "token": own,
            "sample_token": self.samples[-1],
            "ego_pose_token": own,
            "calibrated_sensor_token": self._calibration(channel, reading.ego_from_sensor, own),
            "timestamp": time_us,
            "fileformat": suffix[:3],
            "is_key_frame": is_key,
            "height": lens.height if lens else 0,
            "width": lens.width if lens else 0,
            "filename": filename,
        }
        self._tables["sample_data"].link(stream, record)
        return lambda: write_new(self._folder / filename, reading.encode())

    def _calibration(self, channel: SensorChannel, ego_from_sensor: Array, first_use: str) -> str:
        """A sensor on a moving joint gets a new record whenever it has moved."""
        known = self._mounts.get(channel.name)
        if known is None or abs(known[0] - ego_from_sensor).max() > 1e-9:
            known = self._mounts[channel.name] = ego_from_sensor, token(first_use, "calibration")
            record = {
                "token": known[1],
                "sensor_token": token(channel.name),
                **placement(ego_from_sensor),
                "camera_intrinsic": channel.rectifier.lens.k.tolist() if channel.rectifier else [],
            }
            self._tables["calibrated_sensor"].add(record)
        return known[1]

    def _annotate(self, sample: str, boxes: Boxes, readings: dict[str, SampleData]) -> None:
        clouds = {
            name: (reading.world_from_ego @ reading.ego_from_sensor, reading.sweep.xyz)
            for name, reading in readings.items()
            if reading.sweep
        }
        radars = [cloud for name, cloud in clouds.items() if self.channels[name].modality == RADAR]
        visibility: dict[int, float] = {}
        for reading in (readings[name] for name in readings.keys() - clouds):
            for box in (self._bag.truth.seen_in(reading.capture) or {}).values():
                visibility[box.id] = max(box.visibility, visibility.get(box.id, 0))
        on_lidar = count_points(boxes, [clouds[self._frames.reference]])
        self._annotator.add(sample, boxes, on_lidar, count_points(boxes, radars), visibility)
