"""The KITTI object layout, with a calibration for each frame."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.frames import AlignedFrame
from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.images import Rectifier, holds_photos
from carla_sync.dataset.projection import Projector, Viewing
from carla_sync.dataset.sweeps import time_ns_of
from carla_sync.errors import BadInputError
from carla_sync.export.intensities import IntensityScale
from carla_sync.export.job import held_out
from carla_sync.export.kitti_labels import Labeller
from carla_sync.export.ledger import EXPORTED, Ledger
from carla_sync.files.output import write_new
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points
from carla_sync.process import Progress, in_order

_LEVEL_DEG, _STEEPEST_DEG = 0.01, 45.0

# By path in `training`, without the frame's name.
Files = dict[tuple[str, str], bytes]


class _NoBoxes(Exception):
    pass


class KittiExporter:
    def __init__(self, folder: Path, viewing: Viewing, validation_share: float) -> None:
        if len(viewing.cameras) > 1:
            raise BadInputError("A KITTI export has one camera; give --camera once.")
        self._folder, self._viewing, self._share = folder, viewing, validation_share
        self._counts: list[int] = []

    def add(self, frames: BagFrames, ledger: Ledger, on_progress: Progress) -> int:
        drive = _Drive(frames, self._viewing, ledger)
        first = sum(self._counts)
        samples = enumerate(drive.samples(on_progress), first)
        jobs = (partial(self._write, f"{number:06d}", *sample) for number, sample in samples)
        self._counts.append(sum(1 for _ in in_order(jobs)))
        ledger.extra |= {"image_2": drive.camera, "first_name": f"{first:06d}"}
        if (lean_deg := drive.labeller.most_lean_deg) > _LEVEL_DEG:
            ledger.notes.append(f"Boxes leaned by up to {lean_deg:.2f} degrees, and are upright.")
        return self._counts[-1]

    def finish(self) -> dict[str, Any]:
        counts, total = self._counts, sum(self._counts)
        if len(counts) > 1:
            training = sum(counts[: len(counts) - held_out(len(counts), self._share)])
        else:
            training = total - held_out(total, self._share)
        sets = {"train": range(training), "val": range(training, total), "trainval": range(total)}
        for name, numbers in (sets | {"test": range(0)}).items():
            text = "".join(f"{number:06d}\n" for number in numbers)
            write_new(self._folder / "ImageSets" / f"{name}.txt", text.encode())
        return {"format": "kitti", "splits": {name: len(part) for name, part in sets.items()}}

    def _write(self, name: str, files: Files, picture: Callable[[], Array]) -> None:
        files["image_2", "png"] = cv2.imencode(".png", picture())[1].tobytes()
        for (place, suffix), data in files.items():
            write_new(self._folder / "training" / place / f"{name}.{suffix}", data)


class _Drive:
    def __init__(self, frames: BagFrames, viewing: Viewing, ledger: Ledger) -> None:
        self._frames, self._ledger, self._truth = frames, ledger, GroundTruth(frames.bag)
        self._projector = projector = Projector(frames, viewing)
        self._lidar = projector.lidar
        middle_ns = time_ns_of(frames[len(frames) // 2].captures[frames.reference]) or 0
        try:
            self._ego_from_lidar = projector.tree.mount(
                projector.tree.ego, self._lidar.frame_id, middle_ns
            )
            mounts = {
                name: self._ego_from_lidar @ inverse(projector.mount(name, middle_ns))
                for name, stream in projector.cameras.items()
                if viewing.cameras or holds_photos(stream)
            }
        except NoPose as error:
            raise BadInputError(f"A sensor has no mount, as {error}; record /tf_static.") from None
        if not mounts:
            raise BadInputError("There is no colour or grey camera; name an image with --camera.")
        # The one that looks most nearly ahead; of a stereo pair, the left.
        self.camera = max(
            mounts, key=lambda name: (round(mounts[name][0, 2], 2), mounts[name][1, 3])
        )
        self._turn = self._levelling(mounts[self.camera]) if self._truth.exists else np.eye(3)
        self._rectifier = Rectifier(projector.lens(self.camera), self._turn)
        self.labeller = Labeller(self._rectifier.lens, ledger.boxes)
        self._intensities = IntensityScale(self._lidar.name, ledger.notes)
        ledger.notes += [*projector.notes, f"image_2 is {self.camera}."]
        if self._rectifier.resamples:
            ledger.notes.append(f"{self.camera} is resampled as a level camera with no distortion.")
        if not self._truth.exists:
            ledger.notes.append("The bag has no ground-truth boxes, so there are no labels.")

    def samples(self, on_progress: Progress) -> Iterator[tuple[Files, Callable[[], Array]]]:
        for index, frame in enumerate(self._frames):
            on_progress(index / len(self._frames))
            fate, problem = EXPORTED, ""
            try:
                if self.camera in frame.captures:
                    image = self._projector.image(frame, self.camera)
                    yield self._files(frame), partial(self._rectifier.picture, image)
                else:
                    fate = "no_image"
            except BadInputError as error:
                fate, problem = "unusable", str(error)
            except NoPose as error:
                fate, problem = "no_pose", f"Frame {index} has no pose, as {error}."
            except _NoBoxes:
                fate, problem = "no_boxes", f"Frame {index} has no ground truth near its time."
            self._ledger.mark_frame(index, (self._lidar.name, self.camera), fate)
            if problem:
                self._ledger.problems.setdefault(fate, problem)

    def _files(self, frame: AlignedFrame) -> Files:
        projector = self._projector
        view = projector.view(frame, self.camera)
        if view.uncompensated and projector.tree.track:
            raise NoPose(view.uncompensated)
        sweep = projector.sweep(frame)
        # Detectors crop and anchor in KITTI's axes: x forward and z up, from the LiDAR.
        velodyne_from_lidar = rigid(self._ego_from_lidar[:3, :3], (0, 0, 0))
        xyz = transform_points(velodyne_from_lidar, sweep.xyz)
        points = np.column_stack([xyz, self._intensities.shares(sweep)]).astype("<f4")
        camera_from_velodyne = view.camera_from_lidar @ inverse(velodyne_from_lidar)
        files = {
            ("velodyne", "bin"): points.tobytes(),
            ("calib", "txt"): self._calibration(camera_from_velodyne).encode(),
        }
        if self._truth.exists:
            sweep_ns, image = sweep.time_ns or 0, frame.captures[self.camera]
            if (boxes := self._truth.boxes(sweep_ns)) is None:
                raise _NoBoxes
            (world_from_lidar,) = projector.tree.world_from(self._lidar.frame_id, sweep_ns)
            camera_from_world = view.camera_from_lidar @ inverse(world_from_lidar)
            rectified_from_world = rigid(self._turn, (0, 0, 0)) @ camera_from_world
            files["label_2", "txt"] = self.labeller.text(
                boxes, time_ns_of(image) or 0, rectified_from_world, self._truth.seen_in(image)
            ).encode()
        self._ledger.sweeps[self._lidar.name].add(sweep)
        return files

    def _calibration(self, camera_from_velodyne: Array) -> str:
        projection = np.column_stack([self._rectifier.lens.k, np.zeros(3)])
        matrices = {
            **{f"P{number}": projection for number in range(4)},
            "R0_rect": self._turn,
            "Tr_velo_to_cam": camera_from_velodyne[:3],
            "Tr_imu_to_velo": rigid(np.eye(3), -self._ego_from_lidar[:3, 3])[:3],
        }
        return "".join(
            f"{name}: {' '.join(f'{value + 0.0:.12e}' for value in matrix.ravel())}\n"
            for name, matrix in matrices.items()
        )

    def _levelling(self, ego_from_camera: Array) -> Array:
        """A label turns only about the camera's y axis, so that axis must point straight down."""
        down = -ego_from_camera[2, :3]
        if math.degrees(math.acos(min(down[1], 1))) < _LEVEL_DEG:
            return np.eye(3)
        if math.degrees(math.asin(min(abs(down[2]), 1))) > _STEEPEST_DEG:
            raise BadInputError(
                f"{self.camera} looks up or down by over {_STEEPEST_DEG:g} degrees, which KITTI's "
                "labels cannot describe; choose another with --camera."
            )
        right = np.cross(down, (0, 0, 1))
        right = right / np.linalg.norm(right)
        return np.array([right, down, np.cross(right, down)])
