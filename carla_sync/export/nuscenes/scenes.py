"""Writes one bag as a nuScenes scene."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.cameras.projection import ProjectionOptions, why_no_poses
from carla_sync.dataset.ground_truth import Boxes
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.export.exporter import BagExport
from carla_sync.export.nuscenes.annotations import Annotator, count_points
from carla_sync.export.nuscenes.can_bus import write_can_bus
from carla_sync.export.nuscenes.channels import (
    CAMERA,
    EGO_FROM_STOCK_LIDAR,
    LIDAR,
    LIDAR_TOP,
    RADAR,
    SampleData,
    channels_of,
    projector_of,
)
from carla_sync.export.nuscenes.lidarseg import Lidarseg, PointLabeller
from carla_sync.export.nuscenes.map_expansion import MapExpansion
from carla_sync.export.nuscenes.occupancy import Occupancy
from carla_sync.export.nuscenes.occupancy_index import GridIndex
from carla_sync.export.nuscenes.tables import TableRow, Tables, placement, token
from carla_sync.export.nuscenes.timing import SceneTimes, key_frame_choices
from carla_sync.files.output import write_new
from carla_sync.geometry.transforms import Array, rigid

# The devkit moves points through the world in float32, which is coarser than a millimetre beyond.
_FAR_M = 8000.0
_SUFFIXES = {CAMERA: "jpg", LIDAR: "pcd.bin", RADAR: "pcd"}

Job = Callable[[], None]


class Shared(NamedTuple):
    """Holds the tables and writers that all of a dataset's scenes share."""

    folder: Path
    tables: Tables
    times: SceneTimes
    lidarseg: Lidarseg
    maps: MapExpansion
    # None unless occupancy is asked for.
    grid_index: GridIndex | None


class SceneWriter:
    """Chooses a bag's key frames, and writes its samples, sweeps and annotations."""

    def __init__(
        self, name: str, shared: Shared, bag: BagExport, projection: ProjectionOptions
    ) -> None:
        self._name, self._shared, self._tables, self._bag = name, shared, shared.tables, bag
        self._frames = frames = bag.frames
        bag.supply_poses(projection.deskewing, in_one_world=True)
        projector = projector_of(bag, projection)
        projector.notes += projector.level(world=True)
        self._tree = tree = projector.tree
        if not tree.track and tree.has_world_as_base:
            raise BadInputError(
                f"nuScenes needs the vehicle's poses, but {why_no_poses(tree)}. Give {tree.ego} as "
                "the world frame instead.",
                Option("world_frame", tree.ego),
            )
        if not tree.track:
            raise BadInputError(
                f"nuScenes needs the vehicle's poses, but {why_no_poses(tree)}; record them, or "
                "export as kitti, which needs no poses."
            )
        self.channels = channels_of(bag, projector, projection)
        self._require_stamps()
        self._has_lidar = projector.lidar.name in self.channels
        self._times_ns = {
            name: frames.timelines[name].stamps_ns + frames.streams[name].offset_ns
            for name in (*self.channels, frames.reference)
        }
        self._frame_times_ns = self._times_ns[frames.reference][frames.matched[frames.reference]]
        self._require_one_clock()
        self._shift_ns = shared.times.shift_ns(*self._frame_times_ns[[0, -1]].tolist())
        start_m = tree.track.xyz_xyzw[0, :3]
        self._origin_m = start_m.round() * (abs(start_m).max() > _FAR_M)
        if town := bag.road_map(tree):
            bag.summary.location, self._origin_m = shared.maps.place(town, self._origin_m)
            # Models that use the map assume nuScenes' own LiDAR axes for turns and map crops.
            if lidar := self.channels.get(projector.lidar.name):
                lidar.has_stock_axes = True
        stamps_ns = self._times_ns[frames.reference]
        self._token = token(name, bag.summary.bag, int(stamps_ns[0]), len(stamps_ns))
        self._annotator = Annotator(self._tables, self._origin_m, bag)
        self._labeller = PointLabeller(frames)
        grids = shared.folder / "gts" / name
        self._occupancy = (
            Occupancy(grids, self._labeller, frames.reference) if shared.grid_index else None
        )
        self.samples: list[str] = []
        # By table, the records that make the first sample, less its annotations.
        self.first_sample: list[tuple[str, TableRow]] = []
        # By channel and table, the records of the latest sample's data.
        self._key_rows: dict[str, dict[str, TableRow]] = {}
        # By stream: its next message, and the time of its last one.
        self._next = dict.fromkeys(self.channels, 0)
        self._last_us = dict.fromkeys(self.channels, -1)
        # By channel, its mount and the record of it.
        self._calibrations: dict[str, tuple[Array, TableRow]] = {}
        self.modalities = {LIDAR_TOP: LIDAR} | {c.name: c.modality for c in self.channels.values()}
        bag.notes += [*projector.notes, *bag.truth.notes]
        if not bag.truth.exists:
            bag.note("no-boxes", "The bag has no ground-truth boxes, so there are no annotations.")
        if not self._has_lidar:
            sentence = (
                f"With no LiDAR, {LIDAR_TOP} holds empty clouds at the vehicle's origin, and a "
                "box that a camera sees counts as having one point."
            )
            bag.note("no-lidar", sentence)

    def jobs(self, *, is_cut: tuple[bool, bool]) -> Iterator[Job]:
        """Fills the tables, and yields a job to write each file. `is_cut` says whether the user's
        time window trims the bag's start, and its end. At an end that is not trimmed, the sweeps
        outside the synchronised frames are kept too."""
        if is_cut[0]:
            self._next |= {name: self._numbers(name).min() for name in self.channels}
        cameras = (name for name, channel in self.channels.items() if channel.modality == CAMERA)
        gaps_ns = np.max([self._bag.gaps_ns(name) for name in cameras], axis=0)
        choices = key_frame_choices(self._frame_times_ns, gaps_ns)
        for index in self._bag.frame_indices():
            yield from self._add_first_usable(choices.get(index, ()))
        if self.samples:
            yield from self._add_sweeps(
                {
                    name: self._numbers(name).max() + 1 if is_cut[1] else len(self._times_ns[name])
                    for name in self.channels
                }
            )
        if self._occupancy:
            yield from self._occupancy.finish()

    def finish(self) -> str:
        """Writes the scene's remaining records and its CAN bus, and returns its log's token."""
        self._annotator.finish()
        for table in self._tables.values():
            table.end_chains()
        bag, summary, sidecar = self._bag, self._bag.summary, self._frames.sidecar
        span_ns = self._frame_times_ns[[0, -1]].tolist()
        folder = self._shared.folder
        write_can_bus(folder, self._name, self._tree, span_ns, self._shift_ns, self._origin_m)
        town = (sidecar and sidecar.map) or "unknown"
        log = {
            "token": token(self._token, "log"),
            "logfile": summary.bag,
            "vehicle": (sidecar and sidecar.simulator) or "unknown",
            "date_captured": f"{datetime.fromtimestamp(span_ns[0] / 1e9, timezone.utc):%F}",
            "location": summary.location or town,
            "town": town,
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
        for table_name, record in (("log", log), ("scene", scene)):
            self._tables[table_name].add(record)
            self.first_sample.append((table_name, record))
        summary.scene, summary.origin_m = self._name, (self._origin_m + 0).tolist()
        summary.time_shift_ns = self._shift_ns
        summary.channels = {c.name: str(c.stream) for c in self.channels.values()}
        for stream, channel in self.channels.items():
            if channel.name != stream:
                bag.note("channel", f"{stream} is {channel.name}.")
        if summary.location:
            sentence = (
                f"The map is in maps/expansion/{summary.location}.json, under the name of a "
                "nuScenes map, because the devkit accepts only its own four map names."
            )
            bag.note("location", sentence)
            bag.note("lidar-axes", f"{LIDAR_TOP} has x to the right and y ahead, as in nuScenes.")
        if self._origin_m.any():
            bag.note(
                "origin",
                f"Positions are relative to the point {summary.origin_m} in the bag's world frame.",
            )
        return log["token"]

    def _timestamp_us(self, time_ns: int) -> int:
        return (time_ns + self._shift_ns) // 1000

    def _numbers(self, stream: str) -> Array:
        """Returns the indices of a stream's messages that are in a synchronised frame, or [0] if
        none is."""
        numbers = self._frames.matched[stream]
        return numbers[numbers >= 0] if (numbers >= 0).any() else np.zeros(1, int)

    def _require_stamps(self) -> None:
        for name in self.channels:
            if any(capture.stamp_ns is None for capture in self._frames.captures(name)[:1]):
                raise BadInputError(
                    f"nuScenes needs stamps, and {name} has none; add a timestamps.txt to its "
                    "folder, or export as kitti, which needs no stamps."
                )

    def _require_one_clock(self) -> None:
        reference = self._frames.reference
        if (np.diff(self._frame_times_ns) < 0).any():
            raise BadInputError(
                f"The clock of {self._frames.streams[reference]} jumps back, but time in a "
                "nuScenes scene must go forward; export only the part before or after the jump.",
                Option("start_ns"),
                Option("end_ns"),
            )

    def _add_first_usable(self, indices: Sequence[int]) -> Iterator[Job]:
        for index in indices:
            numbers = {n: m for n, m in self._frames.messages(index).items() if n in self.channels}
            time_ns = int(self._frame_times_ns[index])
            if key := self._read_key_frame(numbers, time_ns):
                yield from self._add_sample(time_ns, numbers, *key)
                return

    def _read_key_frame(
        self, numbers: dict[str, int], time_ns: int
    ) -> tuple[dict[str, SampleData], Boxes | None] | None:
        """Reads a frame's data and boxes, or returns None if it cannot be a key frame."""
        readings = {}
        for name, number in numbers.items():
            if number >= self._next[name] and (reading := self._read(name, number)):
                readings[name] = reading
            elif not self.channels[name].stream.optional:
                return None
        if not readings:
            return None
        boxes = self._bag.truth.boxes(time_ns)
        if boxes is None and self._bag.truth.exists:
            problem = Note("no_boxes", "Some frames have no ground truth near their time.")
            self._bag.problems.setdefault((self._frames.reference, problem.code), problem)
            return None
        return readings, boxes

    def _read(self, stream: str, number: int) -> SampleData | None:
        if self._times_ns[stream][number] // 1000 <= self._last_us[stream]:
            self._bag.leave_out({stream: number}, "stamp_not_increasing")
            return None
        subject = f"Message {number} of {self._frames.streams[stream]}"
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
        record = {
            "token": sample,
            "timestamp": self._timestamp_us(time_ns),
            "scene_token": self._token,
        }
        self._tables["sample"].link(self._token, record)
        self._key_rows = {}
        if len(self.samples) == 1:
            self.first_sample.append(("sample", record))
        yield from self._add_sweeps({name: numbers[name] for name in readings}, readings)
        for name, reading in readings.items():
            self._next[name] = numbers[name] + 1
            yield self._add_reading(name, numbers[name], reading, is_key=True)
        lidars = {
            token(self._token, self.channels[name].name, numbers[name]): reading
            for name, reading in readings.items()
            if self.channels[name].modality == LIDAR
        }
        if not self._has_lidar:
            yield self._add_empty_sweep(next(iter(readings.values())))
        self._shared.lidarseg.add(lidars, self._labeller, boxes)
        if self._shared.grid_index and self._occupancy:
            self._shared.grid_index.add(self._name, record, list(self._key_rows.values()))
            yield from self._occupancy.add(sample, list(readings.values()), boxes)
        if boxes:
            self._annotate(sample, boxes, readings)

    def _add_sweeps(
        self, ends: dict[str, int], keys: dict[str, SampleData] | None = None
    ) -> Iterator[Job]:
        """Adds the messages between key frames, in recorded order so as to read the bag once."""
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
        channel = self.channels[stream]
        self._last_us[stream] = reading.time_ns // 1000
        self._bag.keep({stream: number})
        if reading.sweep and channel.modality == LIDAR:
            self._bag.sweeps[stream].add(reading.sweep)
        return self._add_data(channel.name, number, reading, is_key=is_key)

    def _add_empty_sweep(self, image: SampleData) -> Job:
        """Adds an empty LIDAR_TOP cloud, since loaders take a sample's pose from it."""
        axes = EGO_FROM_STOCK_LIDAR if self._bag.summary.location else np.eye(3)
        nothing = replace(image, ego_from_file=rigid(axes, (0, 0, 0)), encode=bytes, lens=None)
        return self._add_data(LIDAR_TOP, len(self.samples), nothing, is_key=True)

    def _add_data(self, channel: str, number: int, data: SampleData, *, is_key: bool) -> Job:
        own, suffix = token(self._token, channel, number), _SUFFIXES[self.modalities[channel]]
        time_us, lens = self._timestamp_us(data.time_ns), data.lens
        file = f"{self._name}__{channel}__{time_us}.{suffix}"
        filename = f"{'samples' if is_key else 'sweeps'}/{channel}/{file}"
        world_from_ego = data.world_from_ego.copy()
        world_from_ego[:3, 3] -= self._origin_m
        pose = {"token": own, "timestamp": time_us, **placement(world_from_ego)}
        calibration = self._calibration(channel, data, own)
        record = {
            "token": own,
            "sample_token": self.samples[-1],
            "ego_pose_token": own,
            "calibrated_sensor_token": calibration["token"],
            "timestamp": time_us,
            "fileformat": suffix[:3],
            "is_key_frame": is_key,
            "height": lens.height if lens else 0,
            "width": lens.width if lens else 0,
            "filename": filename,
        }
        self._tables["ego_pose"].add(pose)
        self._tables["sample_data"].link(channel, record)
        if is_key:
            rows = {"ego_pose": pose, "calibrated_sensor": calibration, "sample_data": record}
            self._key_rows[channel] = rows
            if len(self.samples) == 1:
                self.first_sample += rows.items()
        return lambda: write_new(self._shared.folder / filename, data.encode())

    def _calibration(self, channel: str, data: SampleData, first_use: str) -> TableRow:
        """Returns a channel's calibration record, adding one if its pose or intrinsics changed."""
        ego_from_sensor, k = data.ego_from_file, data.lens.k.tolist() if data.lens else []
        mount, record = self._calibrations.get(channel, (np.inf, {}))
        if abs(mount - ego_from_sensor).max() > 1e-9 or record["camera_intrinsic"] != k:
            record = {
                "token": token(first_use, "calibration"),
                "sensor_token": token(channel),
                **placement(ego_from_sensor),
                "camera_intrinsic": k,
            }
            self._tables["calibrated_sensor"].add(record)
            self._calibrations[channel] = ego_from_sensor, record
        return record

    def _annotate(self, sample: str, boxes: Boxes, readings: dict[str, SampleData]) -> None:
        clouds = {
            name: (reading.world_from_ego @ reading.ego_from_sensor, reading.sweep.xyz)
            for name, reading in readings.items()
            if reading.sweep
        }
        radars = [cloud for name, cloud in clouds.items() if self.channels[name].modality == RADAR]
        images = [self._bag.truth.seen_in(r.capture) for r in readings.values() if not r.sweep]
        visibility: dict[int, float] = {}
        for box in (box for seen in images if seen for box in seen.values()):
            visibility[box.id] = max(box.visibility, visibility.get(box.id, 0))
        if self._has_lidar:
            on_lidar = count_points(boxes, [clouds[self._frames.reference]])
        else:  # trainers and the devkit drop a box that has no point
            on_lidar = np.isin(boxes.ids, list(visibility)) | (None in images)
        self._annotator.add(sample, boxes, on_lidar, count_points(boxes, radars), visibility)
