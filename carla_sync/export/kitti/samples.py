"""Converts a bag's frames into KITTI samples, each with its own calibration."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.formats.png import encode_png
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.scales import ImageScale, has_colour
from carla_sync.dataset.sources.frames import AlignedFrame
from carla_sync.dataset.split import SIDES, Side
from carla_sync.errors import BadInputError, Option
from carla_sync.export.exporter import BagExport, ExportSummary, exported_cameras
from carla_sync.export.kitti.labels import Labeller
from carla_sync.files.output import write_new
from carla_sync.geometry.camera_model import CameraModel, Rectifier
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points
from carla_sync.runtime import in_order

_LEVEL_DEG, _STEEPEST_DEG = 0.01, 45.0
# Two cameras are a stereo pair if they are parallel and side by side within these limits.
_PARALLEL_DEG, _BESIDE_DEG, _LEAST_BASELINE_M = 5.0, 10.0, 0.02
_IMAGES = ("image_2", "image_3")
_SUFFIXES = {"velodyne": "bin", **dict.fromkeys(_IMAGES, "png")}
_ROAD_REACH_M, _ROAD_LAYER_M = 15.0, 0.1

# Maps each folder to a sample's file, or to a thread-safe function that encodes it.
Files = dict[str, bytes | Callable[[], bytes]]


class KittiExporter:
    def __init__(self, folder: Path, projection: ProjectionOptions) -> None:
        self._folder, self._projection = folder, projection
        # This says whether each sample so far is for training or for validation.
        self._sides: list[Side | None] = []
        self._last: Files = {}

    def add(self, bag: BagExport) -> int:
        bag.require_lidar()
        first, converter = len(self._sides), _FrameConverter(bag, self._projection)
        for _ in in_order(self._jobs(converter, bag.frame_sides())):
            pass
        for place, camera in zip(_IMAGES, converter.cameras, strict=False):
            setattr(bag.summary, place, camera)
        bag.summary.first_name = f"{first:06d}"
        if (lean_deg := converter.labeller.most_lean_deg) > _LEVEL_DEG:
            bag.note(
                "upright",
                f"Boxes were pitched or rolled by up to {lean_deg:.2f} degrees, and are written "
                "upright, because KITTI's labels have only a yaw angle.",
            )
        return len(self._sides) - first

    def finish(self) -> ExportSummary:
        sets: dict[str, list[int]] = {
            wanted: [number for number, side in enumerate(self._sides) if side == wanted]
            for wanted in SIDES
        }
        # mmdetection3d fails on an empty test set, so the last sample stands there too.
        sets |= {"trainval": sets["train"] + sets["val"], "test": [0]}
        self._write("testing", 0, {k: v for k, v in self._last.items() if k != "label_2"})
        for name, numbers in sets.items():
            text = "".join(f"{number:06d}\n" for number in numbers)
            write_new(self._folder / "ImageSets" / f"{name}.txt", text.encode())
        return ExportSummary(format="kitti", splits={name: len(s) for name, s in sets.items()})

    def _jobs(
        self, converter: "_FrameConverter", sides: list[Side | None]
    ) -> Iterator[Callable[[], None]]:
        for index, files in converter.samples():
            yield partial(self._write, "training", len(self._sides), files)
            self._sides.append(sides[index])
            self._last = files

    def _write(self, part: str, number: int, files: Files) -> None:
        for place, data in files.items():
            path = self._folder / part / place / f"{number:06d}.{_SUFFIXES.get(place, 'txt')}"
            write_new(path, data() if callable(data) else data)


class _FrameConverter:
    def __init__(self, bag: BagExport, projection: ProjectionOptions) -> None:
        self._bag, self._truth = bag, bag.truth
        # Odometry may not reach every frame, and the others are no worse off than without it.
        self._may_lack_poses = bag.supply_poses(projection.deskewing)
        self._projector = projector = Projector(bag.frames, projection, uses_every_camera=False)
        self._lidar, tree = projector.lidar, projector.tree
        projector.notes += projector.level()
        try:
            self._ego_from_lidar = tree.mount(tree.ego, self._lidar.frame_id, bag.middle_ns)
            mounts = {
                name: self._ego_from_lidar @ inverse(projector.mount(name, bag.middle_ns))
                for name in exported_cameras(bag, projector, projection)
            }
        except NoPose as error:
            raise BadInputError(
                f"A sensor's pose on the vehicle is unknown, as {error}; record /tf_static."
            ) from None
        # Left, and then right if there is a stereo pair.
        self.cameras = left, *_ = self._choose(mounts)
        projector.require_usable(self.cameras)
        if len(projection.cameras) > len(self.cameras):
            sentence = (
                "A KITTI export has one camera or a stereo pair; name only one camera, or the two "
                "of a stereo pair."
            )
            raise BadInputError(sentence, Option("cameras"))
        bag.frames.use_only(self.cameras)
        self._camera_from_ego = inverse(mounts[left])
        level = self._levelling(mounts[left]) if self._truth.exists else np.eye(3)
        # Each rotation goes from a camera's own axes to the rectified axes.
        self._rotations = {
            name: _identity_if_tiny(level @ mounts[left][:3, :3].T @ mounts[name][:3, :3])
            for name in self.cameras
        }
        projector.require_points_in_view(self.cameras)
        # Each camera caches its rectifiers, since its intrinsics may change between images.
        self._rectifiers = {
            name: lru_cache(2)(partial(Rectifier, rectified_from_camera=turn))
            for name, turn in self._rotations.items()
        }
        self.labeller = Labeller(bag)
        self._intensities = bag.scales.intensity(bag.frames, self._lidar)
        self._scales = {n: bag.scales.image(bag.frames, projector.cameras[n]) for n in self.cameras}
        bag.notes += [*projector.notes, *bag.truth.notes, *self._intensities.notes]
        for place, name in zip(_IMAGES, self.cameras, strict=False):
            bag.note("camera", f"{place} is {name}.")
            bag.notes += self._scales[name].notes
            if self._rectifiers[name](projector.lens(name)).resamples:
                bag.note("resampled", f"{name} is resampled as a level camera with no distortion.")
        if not self._truth.exists:
            bag.note("no-boxes", "The bag has no ground-truth boxes, so there are no labels.")

    def samples(self) -> Iterator[tuple[int, Files]]:
        """Yields the frame index and the files of each sample."""
        bag, streams = self._bag, (self._lidar.name, *self.cameras)
        is_nearest = bag.is_nearest(self.cameras[0])
        for index in bag.frame_indices():
            frame, numbers = bag.frames[index], bag.frames.messages(index)
            messages = {name: numbers[name] for name in streams if name in numbers}
            if len(messages) < len(streams):
                bag.leave_out(messages, "no_image")
            elif not is_nearest[index]:
                bag.leave_out(messages, "image_has_a_nearer_sweep")
            else:
                with bag.leaving_out_failures(messages, f"Frame {index}"):
                    if files := self._files(frame):
                        bag.keep(messages)
                        yield index, files
                    else:
                        problem = f"Frame {index} has no ground truth near its time."
                        bag.leave_out(messages, "no_boxes", problem)

    def _choose(self, mounts: dict[str, Array]) -> list[str]:
        """Picks the camera that looks most nearly ahead, or the stereo pair that it is in. A rig
        may have a grey pair beside a colour pair, as KITTI's has, so colour is preferred. Of
        several partners, the furthest is taken."""
        streams = self._projector.cameras
        colour = {name: has_colour(self._bag.frames, streams[name]) for name in mounts}
        ahead = max(mounts, key=lambda n: (round(mounts[n][0, 2], 2), colour[n], mounts[n][1, 3]))
        # A partner that is optional would cost the frames that it misses.
        others = [name for name in mounts if streams[name].optional <= streams[ahead].optional]
        baseline_m = {name: math.dist(mounts[name][:3, 3], mounts[ahead][:3, 3]) for name in others}
        others.sort(key=lambda name: (colour[name] != colour[ahead], -baseline_m[name]))
        pairs = [pair for name in others for pair in ([ahead, name], [name, ahead])]
        stereo = (p for p in pairs if _is_to_the_right(inverse(mounts[p[0]]) @ mounts[p[1]]))
        return next((pair for pair in stereo if self._are_alike(*pair)), [ahead])

    def _are_alike(self, left: str, right: str) -> bool:
        """Says whether two cameras have the same image size and a similar focal length."""
        one, other = self._projector.lens(left), self._projector.lens(right)
        is_same_size = (one.width, one.height) == (other.width, other.height)
        return is_same_size and math.isclose(one.focal_px, other.focal_px, rel_tol=0.1)

    def _files(self, frame: AlignedFrame) -> Files | None:
        """Returns one frame's files, or None if the bag has boxes but none for this frame."""
        projector, left = self._projector, self.cameras[0]
        files: Files = {}
        rectified_from_lidar, lenses = [], []
        for place, name in zip(_IMAGES, self.cameras, strict=False):
            pixels, view = projector.image(frame, name), projector.view(frame, name)
            rectifier = self._rectifiers[name](view.lens)
            files[place] = partial(_png, rectifier, self._scales[name], pixels)
            lenses.append(rectifier.lens)
            if view.uncompensated and projector.tree.track and not self._may_lack_poses:
                raise NoPose(view.uncompensated)
            rectified_from_lidar.append(
                rigid(self._rotations[name], (0, 0, 0)) @ view.camera_from_lidar
            )
        sweep = projector.sweep(frame)
        rectified_from_ego = rectified_from_lidar[0] @ inverse(self._ego_from_lidar)
        # A label's heading needs the very direction of this exposure. Without labels the mount's
        # will do, and the points then do not turn from frame to frame.
        velodyne_from_ego = self._velodyne_from_ego(
            rectified_from_ego if self._truth.exists else self._camera_from_ego
        )
        velodyne_from_lidar = velodyne_from_ego @ self._ego_from_lidar
        xyz = transform_points(velodyne_from_lidar, sweep.xyz)
        points = np.column_stack([xyz, self._intensities.shares(sweep)])
        files["velodyne"] = points.astype("<f4").tobytes()
        from_velodyne = [pose @ inverse(velodyne_from_lidar) for pose in rectified_from_lidar]
        files["calib"] = self._calibration(lenses, from_velodyne, velodyne_from_ego).encode()
        if self._truth.exists:
            sweep_ns, image = sweep.time_ns or 0, frame.captures[left]
            if (boxes := self._truth.boxes(sweep_ns)) is None:
                return None
            (world_from_lidar,) = projector.tree.world_from(self._lidar.frame_id, sweep_ns)
            rectified_from_world = rectified_from_lidar[0] @ inverse(world_from_lidar)
            exposure_ns, seen = time_ns_of(image) or 0, self._truth.seen_in(image)
            text = self.labeller.text(lenses[0], boxes, exposure_ns, rectified_from_world, seen)
            files["label_2"] = text.encode()
            files["planes"] = _plane(rectified_from_ego, self._road_height_m(sweep.xyz)).encode()
        self._bag.sweeps[self._lidar.name].add(sweep)
        return files

    def _velodyne_from_ego(self, rectified_from_ego: Array) -> Array:
        """Returns the transform to KITTI's LiDAR frame, which detectors assume: its origin is at
        the LiDAR, x points the way that the camera looks, and z points up."""
        yaw_rad = math.atan2(rectified_from_ego[2, 1], rectified_from_ego[2, 0])
        cos, sin = math.cos(yaw_rad), math.sin(yaw_rad)
        turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        return inverse(rigid(turn, self._ego_from_lidar[:3, 3]))

    def _road_height_m(self, xyz: Array) -> float:
        """Estimates the road's height in the vehicle's frame, from the densest layer of nearby
        points. It need not be zero, because a real vehicle's origin may be at an axle."""
        if self._lidar.is_simulated and not self._projector.tree.is_fixed:
            return 0.0
        x, y, z = transform_points(self._ego_from_lidar, xyz).T
        heights_m = z[(np.hypot(x, y) < _ROAD_REACH_M) & (z < self._ego_from_lidar[2, 3])]
        if not len(heights_m):
            return 0.0
        layers, counts = np.unique((heights_m / _ROAD_LAYER_M).round(), return_counts=True)
        is_road = abs(heights_m / _ROAD_LAYER_M - layers[counts.argmax()]) <= 1
        return float(np.median(heights_m[is_road]))

    def _calibration(
        self,
        lenses: list[CameraModel],
        rectified_from_velodyne: list[Array],
        velodyne_from_ego: Array,
    ) -> str:
        left = rectified_from_velodyne[0]
        projections = [
            lens.k @ np.column_stack([np.eye(3), (pose @ inverse(left))[:3, 3].round(9)])
            for lens, pose in zip(lenses, rectified_from_velodyne, strict=True)
        ]
        turn = self._rotations[self.cameras[0]]
        matrices = {
            **{f"P{number}": projections[number % len(projections)] for number in range(4)},
            "R0_rect": turn,
            "Tr_velo_to_cam": turn.T @ left[:3],
            "Tr_imu_to_velo": velodyne_from_ego[:3],
        }
        return "".join(f"{name}: {_numbers(matrix)}\n" for name, matrix in matrices.items())

    def _levelling(self, ego_from_camera: Array) -> Array:
        """Returns the rotation that makes the camera's y axis point straight down. KITTI's labels
        can rotate only about that axis."""
        down = -ego_from_camera[2, :3]
        if math.degrees(math.asin(min(abs(down[2]), 1))) > _STEEPEST_DEG:
            raise BadInputError(
                f"{self.cameras[0]} looks up or down by over {_STEEPEST_DEG:g} degrees, which "
                "KITTI's labels cannot describe; choose another camera.",
                Option("cameras"),
            )
        right = np.cross(down, (0, 0, 1))
        right = right / np.linalg.norm(right)
        return np.array([right, down, np.cross(right, down)])


def _angle_deg(rotation: Array) -> float:
    return math.degrees(math.acos(np.clip((np.trace(rotation[:3, :3]) - 1) / 2, -1, 1)))


def _identity_if_tiny(turn: Array) -> Array:
    return np.eye(3) if _angle_deg(turn) < _LEVEL_DEG else turn


def _is_to_the_right(left_from_right: Array) -> bool:
    x, y, z = left_from_right[:3, 3]
    is_beside = (
        x > _LEAST_BASELINE_M and math.degrees(math.atan2(math.hypot(y, z), x)) < _BESIDE_DEG
    )
    return is_beside and _angle_deg(left_from_right) < _PARALLEL_DEG


def _png(rectifier: Rectifier, scale: ImageScale, image: Array) -> bytes:
    return encode_png(rectifier.rectify(scale.as_bgr(image)))


def _plane(rectified_from_ego: Array, height_m: float) -> str:
    """Returns KITTI's plane file: the road as a x + b y + c z + d = 0, with its normal up."""
    road = np.array([0, 0, 1, -height_m]) @ inverse(rectified_from_ego)
    return f"# Plane\nWidth 4\nHeight 1\n{_numbers(road)}\n"


def _numbers(values: Array) -> str:
    return " ".join(f"{value + 0.0:.12e}" for value in values.ravel())
