"""The KITTI object layout, with a calibration for each frame."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from carla_sync.dataset.frames import AlignedFrame
from carla_sync.dataset.ground_truth import Boxes
from carla_sync.dataset.image_display import as_bgr
from carla_sync.dataset.projection import ProjectionOptions, Projector
from carla_sync.dataset.sweeps import IntensityScale, time_ns_of
from carla_sync.errors import BadInputError, Option
from carla_sync.export.exporter import BagExport, ExportSummary, exported_cameras
from carla_sync.export.split import held_out
from carla_sync.files.output import write_new
from carla_sync.geometry.boxes import corners, pixel_bounds
from carla_sync.geometry.camera_model import CameraModel, Pinhole, Rectifier
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points
from carla_sync.messages.boxes import Box2D
from carla_sync.runtime import in_order

_LEVEL_DEG, _STEEPEST_DEG = 0.01, 45.0
_TYPES = {
    "car": "Car",
    "truck": "Truck",
    "train": "Tram",
    "person": "Pedestrian",
    "rider": "Cyclist",
    "bicycle": "Cyclist",
}
_FULLY_VISIBLE, _PARTLY_OCCLUDED = 0.9, 0.5
_OCCLUSION_UNKNOWN = 3

# By path in `training`, without the frame's name.
Files = dict[tuple[str, str], bytes]


class KittiExporter:
    def __init__(
        self, folder: Path, projection: ProjectionOptions, validation_share: float
    ) -> None:
        if len(projection.cameras) > 1:
            raise BadInputError("A KITTI export has one camera; name only one.", Option("cameras"))
        self._folder, self._projection, self._share = folder, projection, validation_share
        self._counts: list[int] = []

    def add(self, bag: BagExport) -> int:
        first, converter = sum(self._counts), _FrameConverter(bag, self._projection)
        samples = enumerate(converter.samples(), first)
        jobs = (partial(self._write, f"{number:06d}", *sample) for number, sample in samples)
        self._counts.append(sum(1 for _ in in_order(jobs)))
        bag.summary.image_2, bag.summary.first_name = converter.camera, f"{first:06d}"
        if (lean_deg := converter.labeller.most_lean_deg) > _LEVEL_DEG:
            bag.note("upright", f"Boxes leaned by up to {lean_deg:.2f} degrees, and are upright.")
        return self._counts[-1]

    def finish(self) -> ExportSummary:
        counts, total = self._counts, sum(self._counts)
        if len(counts) > 1:
            training = sum(counts[: len(counts) - held_out(len(counts), self._share)])
        else:
            training = total - held_out(total, self._share)
        sets = {"train": range(training), "val": range(training, total), "trainval": range(total)}
        for name, numbers in (sets | {"test": range(0)}).items():
            text = "".join(f"{number:06d}\n" for number in numbers)
            write_new(self._folder / "ImageSets" / f"{name}.txt", text.encode())
        return ExportSummary(format="kitti", splits={name: len(s) for name, s in sets.items()})

    def _write(self, name: str, files: Files, picture: Callable[[], Array]) -> None:
        files["image_2", "png"] = cv2.imencode(".png", picture())[1].tobytes()
        for (place, suffix), data in files.items():
            write_new(self._folder / "training" / place / f"{name}.{suffix}", data)


class _FrameConverter:
    def __init__(self, bag: BagExport, projection: ProjectionOptions) -> None:
        self._bag, self._truth = bag, bag.truth
        self._projector = projector = Projector(bag.frames, projection)
        self._lidar, tree = projector.lidar, projector.tree
        try:
            self._ego_from_lidar = tree.mount(tree.ego, self._lidar.frame_id, bag.middle_ns)
            mounts = {
                name: self._ego_from_lidar @ inverse(projector.mount(name, bag.middle_ns))
                for name in exported_cameras(projector, projection)
            }
        except NoPose as error:
            raise BadInputError(f"A sensor has no mount, as {error}; record /tf_static.") from None
        # The one that looks most nearly ahead; of a stereo pair, the left.
        self.camera = max(
            mounts, key=lambda name: (round(mounts[name][0, 2], 2), mounts[name][1, 3])
        )
        self._turn = self._levelling(mounts[self.camera]) if self._truth.exists else np.eye(3)
        self._rectifier = Rectifier(projector.lens(self.camera), self._turn)
        self.labeller = _Labeller(self._rectifier.lens, bag)
        self._intensities = IntensityScale(self._lidar.name, bag.notes)
        bag.notes += [*projector.notes, *bag.truth.notes]
        bag.note("camera", f"image_2 is {self.camera}.")
        if self._rectifier.resamples:
            sentence = f"{self.camera} is resampled as a level camera with no distortion."
            bag.note("resampled", sentence)
        if not self._truth.exists:
            bag.note("no-boxes", "The bag has no ground-truth boxes, so there are no labels.")

    def samples(self) -> Iterator[tuple[Files, Callable[[], Array]]]:
        bag, streams = self._bag, (self._lidar.name, self.camera)
        for index in bag.frame_indices():
            frame, numbers = bag.frames[index], bag.frames.messages(index)
            messages = {name: numbers[name] for name in streams if name in numbers}
            if self.camera not in messages:
                bag.leave_out(messages, "no_image")
                continue
            with bag.leaving_out_failures(messages, f"Frame {index}"):
                image = self._projector.image(frame, self.camera)
                if files := self._files(frame):
                    bag.keep(messages)
                    yield files, partial(self._rectified, image)
                else:
                    problem = f"Frame {index} has no ground truth near its time."
                    bag.leave_out(messages, "no_boxes", problem)

    def _rectified(self, image: Array) -> Array:
        return self._rectifier.rectify(as_bgr(image))

    def _files(self, frame: AlignedFrame) -> Files | None:
        """None if the bag has boxes, but none for this frame."""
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
                return None
            (world_from_lidar,) = projector.tree.world_from(self._lidar.frame_id, sweep_ns)
            camera_from_world = view.camera_from_lidar @ inverse(world_from_lidar)
            rectified_from_world = rigid(self._turn, (0, 0, 0)) @ camera_from_world
            files["label_2", "txt"] = self.labeller.text(
                boxes, time_ns_of(image) or 0, rectified_from_world, self._truth.seen_in(image)
            ).encode()
        self._bag.sweeps[self._lidar.name].add(sweep)
        return files

    def _calibration(self, camera_from_velodyne: Array) -> str:
        p = np.column_stack([self._rectifier.lens.k, np.zeros(3)])
        matrices = {
            **{f"P{number}": p for number in range(4)},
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
                "labels cannot describe; choose another.",
                Option("cameras"),
            )
        right = np.cross(down, (0, 0, 1))
        right = right / np.linalg.norm(right)
        return np.array([right, down, np.cross(right, down)])


class _Labeller:
    """Boxes as the lines of a label file."""

    def __init__(self, lens: CameraModel, bag: BagExport) -> None:
        (fx, _, cx), (_, fy, cy) = lens.k[:2].tolist()
        self._camera = Pinhole(lens.width, lens.height, fx, fy, cx, cy)
        self._bag = bag
        # The format has one angle for a box, so one that leans is stood upright.
        self.most_lean_deg = 0.0

    def text(
        self,
        boxes: Boxes,
        exposure_ns: int,
        rectified_from_world: Array,
        seen: Mapping[int, Box2D] | None,
    ) -> str:
        """A 3D box is where the LiDAR met it, and its 2D box where the camera did."""
        poses = rectified_from_world @ boxes.world_from_box
        at_exposure = rectified_from_world @ boxes.at(exposure_ns).world_from_box
        low, high = pixel_bounds(self._camera, corners(at_exposure, boxes.size_m / 2))
        last = (self._camera.width - 1, self._camera.height - 1)
        inside = np.hstack([low.clip(0, last), high.clip(0, last)])
        lines = []
        for i, object_id in enumerate(boxes.ids):
            extent = inside[i, 2:] - inside[i, :2]
            if extent.min() <= 0:
                self._bag.boxes_left_out["out_of_view"] += 1
            elif seen is not None and object_id not in seen:
                self._bag.boxes_left_out["hidden"] += 1
            else:
                self._bag.boxes_kept += 1
                truncation = max(1 - extent.prod() / (high[i] - low[i]).prod(), 0)
                occlusion = _occlusion(seen[object_id]) if seen else _OCCLUSION_UNKNOWN
                head = f"{_TYPES.get(boxes.classes[i], 'Misc')} {truncation:.2f} {occlusion}"
                numbers = self._numbers(poses[i], boxes.size_m[i], inside[i])
                lines.append(" ".join([head, *(f"{number:.4f}" for number in numbers)]) + "\n")
        return "".join(lines)

    def _numbers(self, pose: Array, size_m: Array, window: Array) -> list[float]:
        length, width, height = size_m
        x, y, z = pose[:3, 3]
        rotation_y = math.atan2(-pose[2, 0], pose[0, 0])
        alpha = math.remainder(rotation_y - math.atan2(x, z), math.tau)
        lean_deg = math.degrees(math.acos(np.clip(-pose[1, 2], -1, 1)))
        self.most_lean_deg = max(self.most_lean_deg, lean_deg)
        return [alpha, *window, height, width, length, x, y + height / 2, z, rotation_y]


def _occlusion(box: Box2D) -> int:
    return 0 if box.visibility >= _FULLY_VISIBLE else 1 if box.visibility >= _PARTLY_OCCLUDED else 2
