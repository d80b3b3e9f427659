"""One bag as one nuScenes scene."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.ground_truth import Boxes, GroundTruth
from carla_sync.dataset.projection import Projector, Viewing, why_no_poses
from carla_sync.errors import BadInputError
from carla_sync.export.ledger import EXPORTED, Ledger
from carla_sync.export.nuscenes.annotations import Annotator, count_points
from carla_sync.export.nuscenes.channels import (
    CAMERA,
    LIDAR,
    RADAR,
    Channel,
    Reading,
    channels_of,
)
from carla_sync.export.nuscenes.tables import Tables, placement, token
from carla_sync.files.output import write_new
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.process import Progress

_KEY_PERIOD_NS = 500_000_000
# A sweep this much before its turn still takes it, so that jitter does not skip to the next.
_EARLY_NS = 20_000_000
# The devkit moves points through the world in float32, which is coarser than a millimetre beyond.
_FAR_M = 8000.0
_SUFFIXES = {CAMERA: "jpg", LIDAR: "pcd.bin", RADAR: "pcd"}

Job = Callable[[], None]


class Scene:
    def __init__(
        self,
        name: str,
        folder: Path,
        tables: Tables,
        frames: BagFrames,
        viewing: Viewing,
        ledger: Ledger,
    ) -> None:
        self._name, self._folder, self._tables = name, folder, tables
        self._frames, self._ledger, self._truth = frames, ledger, GroundTruth(frames.bag)
        projector = Projector(frames, viewing)
        if not projector.tree.track:
            raise BadInputError(
                f"nuScenes needs the vehicle's poses, but {why_no_poses(projector.tree)}"
                "; record them, or export as kitti, which does without."
            )
        self.channels = channels_of(frames, projector, viewing, ledger)
        self._times_ns = {
            name: frames.tracks[name].stamps_ns + frames.streams[name].offset_ns
            for name in self.channels
        }
        self._require_one_clock()
        start_m = projector.tree.track.xyz_xyzw[0, :3]
        self.origin_m = start_m.round() * (abs(start_m).max() > _FAR_M)
        stamps_ns = self._times_ns[frames.reference]
        self.token = token(name, frames.bag.path.resolve().name, int(stamps_ns[0]), len(stamps_ns))
        self._annotator = Annotator(tables, self.token, self.origin_m, ledger.boxes)
        self.samples: list[str] = []
        self.start_ns = 0
        # By stream: its next message, the time of its last one, and its mount with its token.
        self._next = dict.fromkeys(self.channels, 0)
        self._last_us = dict.fromkeys(self.channels, -1)
        self._mounts: dict[str, tuple[Array, str]] = {}
        ledger.notes += projector.notes
        if not self._truth.exists:
            ledger.notes.append("The bag has no ground-truth boxes, so there are no annotations.")

    def jobs(self, on_progress: Progress, *, is_cut: tuple[bool, bool]) -> Iterator[Job]:
        """Fills the tables, and yields what writes each file. Where the bag is not cut, at its
        start or its end, the sweeps beyond the frames are kept too."""
        frames, last_turn = self._frames, -1
        if is_cut[0]:
            self._next |= {name: self._numbers(name).min() for name in self.channels}
        for index in range(len(frames)):
            on_progress(index / len(frames))
            numbers = {n: m for n, m in frames.messages(index).items() if n in self.channels}
            time_ns = int(self._times_ns[frames.reference][numbers[frames.reference]])
            self.start_ns = self.start_ns if self.samples else time_ns
            turn = (time_ns - self.start_ns + _EARLY_NS) // _KEY_PERIOD_NS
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
        self._annotator.finish()
        for table in self._tables.values():
            table.end_chains()

    def _numbers(self, stream: str) -> Array:
        """Of its messages that are in a frame, or else of none."""
        numbers = self._frames.alignment.messages[self._frames.streams[stream].topic]
        return numbers[numbers >= 0] if (numbers >= 0).any() else np.zeros(1, int)

    def _require_one_clock(self) -> None:
        reference = self._frames.reference
        if (np.diff(self._times_ns[reference][self._numbers(reference)]) < 0).any():
            raise BadInputError(
                f"The clock of {self._frames.streams[reference].topic} jumps back, and a scene "
                "cannot; export one stretch, with --start and --end."
            )

    def _read_key_frame(
        self, numbers: dict[str, int], time_ns: int
    ) -> tuple[dict[str, Reading], Boxes | None] | None:
        """None if this frame cannot be one, and then the next is tried."""
        readings = {}
        for name, number in numbers.items():
            if number >= self._next[name] and (reading := self._read(name, number)):
                readings[name] = reading
            elif not self.channels[name].stream.optional:
                return None
        boxes = self._truth.boxes(time_ns)
        if boxes is None and self._truth.exists:
            self._ledger.problems.setdefault("boxes", "Some frames have no ground truth near them.")
            return None
        return readings, boxes

    def _read(self, stream: str, number: int) -> Reading | None:
        topic = self._frames.streams[stream].topic
        if self._times_ns[stream][number] // 1000 <= self._last_us[stream]:
            self._ledger.mark(stream, number, "stamp_not_increasing")
            return None
        try:
            return self.channels[stream].read(self._frames.capture(stream, number))
        except NoPose as error:
            problem = f"Message {number} of {topic} has no pose, as {error}."
            self._ledger.mark(stream, number, "no_pose", problem)
        except BadInputError as error:
            self._ledger.mark(stream, number, "unusable", error)
        return None

    def _add_sample(
        self,
        time_ns: int,
        numbers: dict[str, int],
        readings: dict[str, Reading],
        boxes: Boxes | None,
    ) -> Iterator[Job]:
        sample = token(self.token, "sample", len(self.samples))
        self.samples.append(sample)
        record = {"token": sample, "timestamp": time_ns // 1000, "scene_token": self.token}
        self._tables["sample"].link(self.token, record)
        yield from self._add_sweeps({name: numbers[name] for name in readings}, readings)
        for name, reading in readings.items():
            self._next[name] = numbers[name] + 1
            yield self._add_reading(name, numbers[name], reading, is_key=True)
        if boxes:
            self._annotate(sample, boxes, readings)

    def _add_sweeps(
        self, ends: dict[str, int], keys: dict[str, Reading] | None = None
    ) -> Iterator[Job]:
        """In recorded order, so that the bag is read straight through."""
        due = [
            (self._frames.tracks[name].choice.topic.arrival_ns[number], name, number)
            for name, end in ends.items()
            for number in range(self._next[name], end)
        ]
        for _, name, number in sorted(due):
            if keys and self._times_ns[name][number] // 1000 >= keys[name].time_ns // 1000:
                self._ledger.mark(name, number, "stamp_not_increasing")
            elif reading := self._read(name, number):
                yield self._add_reading(name, number, reading, is_key=False)

    def _add_reading(self, stream: str, number: int, reading: Reading, *, is_key: bool) -> Job:
        channel, time_us = self.channels[stream], reading.time_ns // 1000
        self._last_us[stream] = time_us
        self._ledger.mark(stream, number, EXPORTED)
        if reading.sweep and channel.modality == LIDAR:
            self._ledger.sweeps[stream].add(reading.sweep)
        own, suffix = token(self.token, channel.name, number), _SUFFIXES[channel.modality]
        file = f"{self._name}__{channel.name}__{time_us}.{suffix}"
        filename = f"{'samples' if is_key else 'sweeps'}/{channel.name}/{file}"
        pose = reading.world_from_ego.copy()
        pose[:3, 3] -= self.origin_m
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
        return partial(_write, self._folder / filename, reading.encode)

    def _calibration(self, channel: Channel, ego_from_sensor: Array, first_use: str) -> str:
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

    def _annotate(self, sample: str, boxes: Boxes, readings: dict[str, Reading]) -> None:
        clouds = {
            name: (reading.world_from_ego @ reading.ego_from_sensor, reading.sweep.xyz)
            for name, reading in readings.items()
            if reading.sweep
        }
        radars = [cloud for name, cloud in clouds.items() if self.channels[name].modality == RADAR]
        visibility: dict[int, float] = {}
        for reading in (readings[name] for name in readings.keys() - clouds):
            for box in (self._truth.seen_in(reading.capture) or {}).values():
                visibility[box.id] = max(box.visibility, visibility.get(box.id, 0))
        on_lidar = count_points(boxes, [clouds[self._frames.reference]])
        self._annotator.add(sample, boxes, on_lidar, count_points(boxes, radars), visibility)


def _write(path: Path, encode: Callable[[], bytes]) -> None:
    write_new(path, encode())
