"""A frame's cloud in its images, through the vehicle's motion between sweep and exposure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.catalogue import Role, Stream, find_stream
from carla_sync.dataset.extrinsics import Extrinsics, GivenMounts
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames, Capture
from carla_sync.dataset.sweeps import Deskewing, Sweep, load_sweep, time_ns_of
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.geometry.camera_model import CameraModel, InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points
from carla_sync.messages.kinds import Kind

_RECTIFIED = re.compile(r"(^|[/_])rect(ified)?($|[/_])")


@dataclass(frozen=True)
class ProjectionOptions:
    """How clouds are put into images. A camera goes by its name, its topic or its id."""

    # By default, every image stream that has intrinsics.
    cameras: Sequence[str] = ()
    # In place of the recorded mounts of the cameras that they name.
    extrinsics: Sequence[Extrinsics] = ()
    # By default, an image is rectified if its topic says `rect`.
    rectified: bool | None = None
    deskewing: Deskewing = Deskewing()  # noqa: RUF009


class View(NamedTuple):
    """One camera in one frame."""

    lens: CameraModel
    # From the LiDAR at the sweep's time to the camera at the exposure's.
    camera_from_lidar: Array
    # Why the motion between the two is not in that transform, or empty if it is.
    uncompensated: str

    def project(self, sweep: Sweep) -> InView:
        """Its `indices` count in the flattened cloud as recorded."""
        seen = self.lens.in_view(transform_points(self.camera_from_lidar, sweep.xyz))
        return seen._replace(indices=sweep.indices[seen.indices])

    def through_motion(
        self, tree: TransformBuffer, lidar_frame: str, sweep_ns: int, exposure_ns: int
    ) -> "View":
        """From a view that holds only the mount."""
        if tree.track and sweep_ns == exposure_ns:
            return self
        try:
            at_sweep, at_exposure = tree.world_from(lidar_frame, [sweep_ns, exposure_ns])
        except NoPose as error:
            return self._replace(uncompensated=str(error))
        return View(self.lens, self.camera_from_lidar @ inverse(at_exposure) @ at_sweep, "")


def camera_model_of(stream: Stream, rectified: bool | None = None) -> tuple[CameraModel, Array]:
    """Also gives the camera from its optical frame: a rectified stereo image's P moves the camera
    along the baseline, as in ROS's image_geometry."""
    name, info = str(stream), stream.intrinsics
    if info is None:
        raise BadInputError(
            f"{name} has no intrinsics; record its camera_info, or unpack the bag and add "
            f"calibration/{stream.name}.yaml."
        )
    try:
        if _RECTIFIED.search(name) and info.p[0, 0] if rectified is None else rectified:
            lens = CameraModel(info.width, info.height, info.p[:, :3])
            return lens, rigid(np.eye(3), np.linalg.solve(lens.k, info.p[:, 3]))
        model = {"fisheye": "equidistant"}.get(info.distortion_model, info.distortion_model)
        if model in ("", "none") and not info.d.any():
            model = "plumb_bob"
        # Some drivers name the short model and send the long one's coefficients.
        if model == "plumb_bob" and len(info.d) == 8:
            model = "rational_polynomial"
        return CameraModel(info.width, info.height, info.k, model, info.d), np.eye(4)
    except ValueError as error:
        raise BadInputError(f"Cannot project into {name}: {error}; calibrate it again.") from None


def load_image_for(capture: Capture, lens: CameraModel) -> Array:
    image = capture.load()
    if image.shape[1::-1] != (lens.width, lens.height):
        raise BadInputError(
            f"{capture.file or capture.stream.topic} is {' x '.join(map(str, image.shape[1::-1]))}"
            f", but its intrinsics are for {lens.width} x {lens.height}; calibrate at this size."
        )
    return image


def lidar_of(frames: AlignedFrames) -> Stream:
    """The reference, or where a camera sets the frames, the one LiDAR that they all have."""
    if (reference := frames.streams[frames.reference]).kind is Kind.CLOUD:
        return reference
    clouds = [s for s in frames.streams.values() if s.kind is Kind.CLOUD and not s.optional]
    clouds = [s for s in clouds if s.role is Role.LIDAR] or clouds
    if len(clouds) != 1:
        has = " and ".join(s.name for s in clouds) or "no point cloud"
        raise BadInputError(
            f"The frames follow {reference} and have {has}; match the "
            "bag to a LiDAR, or give a folder one stream of .pcd or .npy clouds.",
            Option("reference"),
        )
    return clouds[0]


class Projector:
    """Loads poses and calibration once."""

    def __init__(self, frames: AlignedFrames, options: ProjectionOptions | None = None) -> None:
        self._options = options = options or ProjectionOptions()
        self.lidar = lidar_of(frames)
        self.tree = TransformBuffer(frames.static_transforms, frames.poses, self.lidar.frame_id)
        self.notes = [_motion_note(self.tree)]
        # By image stream that is not among `cameras`, why not.
        self.left_out: dict[str, str] = {}
        self.cameras = self._choose(frames.streams)
        self._lenses = {
            name: camera_model_of(s, options.rectified) for name, s in self.cameras.items()
        }
        first_ns = time_ns_of(frames[0].captures[frames.reference]) or 0
        given = GivenMounts(frames.streams, self.cameras, self.lidar, self.tree, first_ns)
        for extrinsics in options.extrinsics:
            self.notes += given.add(extrinsics)
        self._given = given.optical_from_lidar
        for name, stream in list(self.cameras.items()):
            if name not in self._given and not self._is_mounted(stream):
                self._lacks_mount(name)
        for name, cause in self.left_out.items():
            self.notes.append(Note("camera-left-out", f"{name} is left out: {cause}."))

    def lens(self, camera: str) -> CameraModel:
        return self._lenses[camera][0]

    def sweep(self, frame: AlignedFrame) -> Sweep:
        return load_sweep(frame.captures[self.lidar.name], self.tree, self._options.deskewing)

    def image(self, frame: AlignedFrame, camera: str) -> Array:
        return load_image_for(frame.captures[camera], self.lens(camera))

    def mount(self, camera: str, time_ns: int) -> Array:
        """Camera from LiDAR at one time. Raises NoPose only for a camera on a moving joint."""
        optical_from_lidar = self._given.get(camera)
        if optical_from_lidar is None:
            frame_id = self.cameras[camera].frame_id
            optical_from_lidar = self.tree.mount(frame_id, self.lidar.frame_id, time_ns)
        return self._lenses[camera][1] @ optical_from_lidar

    def view(self, frame: AlignedFrame, camera: str) -> View:
        """Raises NoPose as `mount` does."""
        sweep_ns, exposure_ns = (time_ns_of(frame.captures[n]) for n in (self.lidar.name, camera))
        mounted = View(self.lens(camera), self.mount(camera, exposure_ns or 0), "")
        if sweep_ns is None or exposure_ns is None:
            return mounted._replace(uncompensated="the source has no stamps")
        return mounted.through_motion(self.tree, self.lidar.frame_id, sweep_ns, exposure_ns)

    def _choose(self, streams: Mapping[str, Stream]) -> dict[str, Stream]:
        if wanted := self._options.cameras:
            return {
                s.name: s for s in (find_stream(streams.values(), w, Kind.IMAGE) for w in wanted)
            }
        images = {name: s for name, s in streams.items() if s.kind is Kind.IMAGE}
        if not images:
            raise BadInputError(
                f"There is no image to go with {self.lidar}; use a source with a camera."
            )
        calibrated = {name: stream for name, stream in images.items() if stream.intrinsics}
        self.left_out |= {name: "no intrinsics" for name in images if name not in calibrated}
        return calibrated or images

    def _is_mounted(self, camera: Stream) -> bool:
        """A camera cannot share the LiDAR's frame, whatever its driver says."""
        frames = camera.frame_id, self.lidar.frame_id
        return frames[0] != frames[1] and self.tree.connects(*frames)

    def _lacks_mount(self, name: str) -> None:
        stream = self.cameras.pop(name)
        cause = f"no transform links it to {self.lidar.frame_id or self.lidar.name}"
        if self._options.cameras or not self.cameras:
            raise BadInputError(
                f"Cannot project into {stream}, as {cause}; record /tf_static, or "
                "give an extrinsics file.",
                Option("extrinsics"),
            )
        self.left_out[name] = cause


def _motion_note(tree: TransformBuffer) -> Note:
    if track := tree.track:
        return Note(
            "motion", f"Motion is that of {track.child} in {track.parent}, from {track.topic}."
        )
    return Note("no-motion", f"Motion was not compensated: {why_no_poses(tree)}.")


def why_no_poses(tree: TransformBuffer) -> str:
    for odometry in tree.unconnected_odometry:
        return f"no transform links the LiDAR to {odometry.child!r}, which {odometry.topic} follows"
    return "the source has no poses on /tf or an odometry topic"
