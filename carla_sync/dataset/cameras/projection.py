"""Projects a LiDAR sweep into the images that are synchronised with it, allowing for the vehicle's
motion between the sweep and each exposure."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.cameras.model import camera_model_of, load_image_for, mount_in_file
from carla_sync.dataset.catalogue import Role, Stream, find_stream
from carla_sync.dataset.checks.checklist import apply_checks
from carla_sync.dataset.checks.sensor import Sensor, Use
from carla_sync.dataset.formats.extrinsics import Extrinsics, GivenMounts
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep, time_ns_of
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture, spread
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL, CameraModel, InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.messages.kinds import Kind

# How many frames are looked at to see where the points land.
_PROBES = 5


@dataclass(frozen=True)
class ProjectionOptions:
    """Holds the options for projecting clouds into images. A camera can be given by its name, its
    topic or its id."""

    # By default, every image stream that has intrinsics.
    cameras: Sequence[str] = ()
    # These replace the recorded extrinsics of the cameras that they name.
    extrinsics: Sequence[Extrinsics] = ()
    # By default, it is judged from the image and its calibration, and else by the topic's name.
    rectified: bool | None = None
    deskewing: Deskewing = Deskewing()  # noqa: RUF009


class View(NamedTuple):
    """Holds a camera's model, and its pose relative to the LiDAR, for one sweep and image."""

    lens: CameraModel
    # From the LiDAR at the sweep's time to the camera at the exposure's.
    camera_from_lidar: Array
    # Why the motion between the two is not in that transform, or empty if it is.
    uncompensated: str

    def project(self, sweep: Sweep) -> InView:
        """Projects a sweep into the image. The result's `indices` refer to the recorded cloud,
        flattened."""
        seen = self.lens.in_view(transform_points(self.camera_from_lidar, sweep.xyz))
        return seen._replace(indices=sweep.indices[seen.indices])

    def through_motion(
        self, tree: TransformBuffer, lidar_frame: str, sweep_ns: int, exposure_ns: int
    ) -> "View":
        """Returns a copy of this view whose `camera_from_lidar` also includes the vehicle's motion
        between the sweep and the exposure. If the poses are missing, the copy's `uncompensated`
        says why."""
        if tree.track and sweep_ns == exposure_ns:
            return self
        try:
            at_sweep, at_exposure = tree.world_from(lidar_frame, [sweep_ns, exposure_ns])
        except NoPose as error:
            return self._replace(uncompensated=str(error))
        return View(self.lens, self.camera_from_lidar @ inverse(at_exposure) @ at_sweep, "")


def lidar_of(frames: AlignedFrames) -> Stream:
    """Returns the LiDAR whose clouds are projected. It is the reference sensor, or if that is a
    camera, the only LiDAR that every synchronised frame has."""
    if (reference := frames.streams[frames.reference]).kind is Kind.CLOUD:
        return reference
    clouds = [s for s in frames.streams.values() if s.kind is Kind.CLOUD and not s.optional]
    clouds = [s for s in clouds if s.role is Role.LIDAR] or clouds
    if len(clouds) != 1:
        has = " and ".join(s.name for s in clouds) or "no point cloud"
        raise BadInputError(
            f"The reference topic {reference} is not a LiDAR, and the source has {has}; make a "
            "LiDAR the reference, or in a folder keep the clouds of only one "
            f"LiDAR.{frames.unread}",
            Option("reference"),
        )
    return clouds[0]


class Projector:
    """Projects a source's sweeps into its cameras. It loads and checks the calibration once."""

    def __init__(
        self,
        frames: AlignedFrames,
        options: ProjectionOptions | None = None,
        *,
        has_lidar: bool = True,
        uses_every_camera: bool = True,
    ) -> None:
        """Chooses the cameras and checks their calibration. With `has_lidar=False`, camera poses
        are given relative to the vehicle instead of a LiDAR. A caller that will use only some of
        the cameras passes `uses_every_camera=False`, and later calls `require_usable` with its
        choice."""
        self._options = options = options or ProjectionOptions()
        self._frames = frames
        if has_lidar:
            lidar = lidar_of(frames)
        else:
            ego = frames.transform_buffer(frames.streams[frames.reference].frame_id).ego
            lidar = Stream("the vehicle", Kind.CLOUD, frame_id=ego)
        self._has_lidar = has_lidar
        self.sweeps = SweepReader(frames, lidar, options.deskewing, uses_poses=True)
        # `lidar` names the frame that the loaded sweeps are in.
        self.lidar, self.tree = replace(lidar, frame_id=self.sweeps.frame_id), self.sweeps.tree
        self.notes = [_motion_note(self.tree), *self.sweeps.notes]
        self.notes += [note for note in frames.notes if note.code == "time-offset"]
        # For each image stream that is not among `cameras`, this gives the reason.
        self.left_out: dict[str, str] = {}
        self.cameras, self.are_cameras_named = self._choose(frames.streams), bool(options.cameras)
        self._models: dict[tuple[str, Intrinsics | None], tuple[CameraModel, Array]] = {}
        # The cameras whose frame has x forward, not z.
        self._x_forward: set[str] = set()
        # For each camera that the checks refuse, this holds the error.
        self._refusals: dict[str, BadInputError] = {}
        for name, stream in self.cameras.items():
            try:
                self.lens(name)
                camera = Sensor.of(frames, stream, rectified=options.rectified)
                self.notes += apply_checks(camera, Use.INTRINSICS)
            except BadInputError as refusal:
                if uses_every_camera:
                    raise
                self._refusals[name] = refusal
        if self._refusals.keys() == self.cameras.keys():
            self.require_usable(list(self.cameras))
        first_ns = time_ns_of(frames[0].captures[frames.reference]) or 0
        given = GivenMounts(frames.all_streams, self.cameras, self.lidar, self.tree, first_ns)
        for extrinsics in options.extrinsics:
            self.notes += given.add(extrinsics)
        self._given = {
            name: mount_in_file(file, self.cameras[name], options.rectified)
            for name, file in given.files.items()
        }
        for name, stream in list(self.cameras.items()):
            if name not in self._given and not self._is_mounted(stream):
                self._lacks_mount(name)
        for name in (name for name in self.cameras if name not in self._given):
            camera = Sensor.of(frames, self.cameras[name], rectified=options.rectified)
            camera.lidar = self.sweeps.sensor
            try:
                self.notes += apply_checks(camera, Use.MOUNT)
            except BadInputError as refusal:
                if uses_every_camera:
                    raise
                self._refusals.setdefault(name, refusal)
                self._x_forward.add(
                    name
                )  # only by this reading could it be the one that looks ahead
            if camera.has_x_forward:
                self._x_forward.add(name)
        for name, cause in self.left_out.items():
            self.notes.append(Note("camera-left-out", f"{name} is left out: {cause}."))

    def require_usable(self, cameras: Sequence[str]) -> None:
        """Raises BadInputError if any of these cameras has a calibration problem that cannot be
        corrected."""
        for camera in cameras:
            if camera in self._refusals:
                raise self._refusals[camera]

    def lens(self, camera: str, capture: Capture | None = None) -> CameraModel:
        """Returns the camera model for one image, or without `capture` for the camera's first
        image. The same object is returned for as long as the intrinsics stay the same."""
        return self._model(capture.stream if capture else self.cameras[camera])[0]

    def sweep(self, frame: AlignedFrame) -> Sweep:
        return self.sweeps.load(frame.captures[self.lidar.name])

    def image(self, frame: AlignedFrame, camera: str) -> Array:
        capture = frame.captures[camera]
        return load_image_for(capture, self.lens(camera, capture))

    def mount(self, camera: str, time_ns: int, capture: Capture | None = None) -> Array:
        """Returns the transform from the LiDAR to a camera at one time. Raises NoPose if tf has
        none then, as for a camera on a moving joint."""
        stream = capture.stream if capture else self.cameras[camera]
        optical_from_lidar = self._given.get(camera)
        if optical_from_lidar is None:
            if not self._is_mounted(stream):
                raise NoPose(f"no transform links its frame {stream.frame_id} to the LiDAR")
            optical_from_lidar = self.tree.mount(stream.frame_id, self.lidar.frame_id, time_ns)
            if camera in self._x_forward:
                optical_from_lidar = inverse(BODY_FROM_OPTICAL) @ optical_from_lidar
        if camera in self._refusals:  # it may have no model, and this is enough to choose by
            return optical_from_lidar
        return self._model(stream)[1] @ optical_from_lidar

    def lens_from_frame(self, camera: str) -> Array:
        """Returns the transform from the `frame_id` of a camera's images to the camera's own
        optical frame. The two can differ, as in a stereo pair."""
        from_optical = self._model(self.cameras[camera])[1]
        return (
            from_optical @ inverse(BODY_FROM_OPTICAL) if camera in self._x_forward else from_optical
        )

    def level(self, *, world: bool = False) -> list[Note]:
        """Makes z point up in the vehicle's frame, and with `world` in the world frame too, and
        returns a note on each correction. The cameras help to show which way is up."""
        lidar = self.sweeps.sensor
        usable = (name for name in self.cameras if name not in self._refusals)
        views = (view for name in usable for _, view in islice(self._probes(name), 1))
        lidar.camera_mounts = [view.camera_from_lidar for view in views]
        lidar.has_cameras_on_tf = bool(self.cameras.keys() - self._given.keys())
        return self.sweeps.level(world=world)

    def require_points_in_view(self, cameras: Sequence[str]) -> None:
        """Raises BadInputError if the calibration puts no LiDAR point in any of these cameras'
        images."""
        counts = [self._points_in_view(camera) for camera in cameras]
        if 0 in counts and not any(counts):
            frames = ", ".join(self.cameras[name].frame_id or name for name in cameras)
            raise BadInputError(
                f"No point of {self.lidar} lands in an image of {', '.join(cameras)}; check that "
                f"{frames} is an optical frame, with z forward, and that its transform is not "
                "inverted, or choose a camera that sees what the LiDAR does.",
                Option("extrinsics"),
                Option("cameras"),
            )

    def view(self, frame: AlignedFrame, camera: str) -> View:
        """Returns a camera's model and its pose relative to the LiDAR, for one synchronised frame.
        Raises NoPose if tf does not give that pose at the image's time."""
        image = frame.captures[camera]
        sweep_ns, exposure_ns = map(time_ns_of, (frame.captures.get(self.lidar.name, image), image))
        mounted = View(self.lens(camera, image), self.mount(camera, exposure_ns or 0, image), "")
        if sweep_ns is None or exposure_ns is None:
            return mounted._replace(uncompensated="the source has no stamps")
        return mounted.through_motion(self.tree, self.lidar.frame_id, sweep_ns, exposure_ns)

    def _model(self, stream: Stream) -> tuple[CameraModel, Array]:
        if (key := (stream.name, stream.intrinsics)) not in self._models:
            self._models[key] = camera_model_of(stream, self._options.rectified)
        return self._models[key]

    def _probes(self, camera: str) -> Iterator[tuple[AlignedFrame, View]]:
        """Yields a few synchronised frames, spread over the source, in which a camera's pose is
        known."""
        for index in spread(self._frames.indices_with(camera), _PROBES):
            with suppress(NoPose):
                yield (frame := self._frames[index]), self.view(frame, camera)

    def _points_in_view(self, camera: str) -> int | None:
        """Counts the points in a camera's image, for the first of a few sample sweeps that has any
        in view. Returns None if all the sampled sweeps are empty."""
        count = None
        for frame, view in self._probes(camera) if self._has_lidar else ():
            with suppress(BadInputError):  # counted when the frame's turn comes
                if len((sweep := self.sweep(frame)).xyz):
                    count = len(view.project(sweep).indices)
            if count:
                break
        return count

    def _choose(self, streams: Mapping[str, Stream]) -> dict[str, Stream]:
        if wanted := self._options.cameras:
            return {
                s.name: s for s in (find_stream(streams.values(), w, Kind.IMAGE) for w in wanted)
            }
        images = {name: stream for name, stream in streams.items() if stream.is_camera}
        if not images:
            raise BadInputError(
                f"There is no image to project {self.lidar} into; use a bag or a folder with a "
                f"camera.{self._frames.unread}"
            )
        calibrated = {name: stream for name, stream in images.items() if stream.intrinsics}
        self.left_out |= {name: "no intrinsics" for name in images if name not in calibrated}
        return calibrated or images

    def _is_mounted(self, camera: Stream) -> bool:
        """Says whether tf links a camera to the LiDAR. Sharing the LiDAR's frame does not count,
        since that is a driver's mistake."""
        frames = camera.frame_id, self.lidar.frame_id
        return frames[0] != frames[1] and self.tree.connects(*frames)

    def _lacks_mount(self, name: str) -> None:
        stream = self.cameras.pop(name)
        cause = f"no transform links it to {self.lidar.frame_id or self.lidar.name}"
        if self._options.cameras or not self.cameras:
            raise BadInputError(
                f"Cannot project into {stream}, as {cause}; record /tf_static, or "
                "give an extrinsics file, which `carla-sync calibrate` can make.",
                Option("extrinsics"),
            )
        self.left_out[name] = cause


def _motion_note(tree: TransformBuffer) -> Note:
    if track := tree.track:
        child = track.child or "the LiDAR"
        poses = f"the poses of {child} in {track.parent}, from {track.topic}"
        return Note("motion", f"Motion was compensated with {poses}.")
    return Note("no-motion", f"Motion was not compensated: {why_no_poses(tree)}.")


def why_no_poses(tree: TransformBuffer) -> str:
    """Returns a clause that says why a transform buffer has no vehicle poses."""
    if tree.has_world_as_base:
        return (
            f"the base frame is set to {tree.ego}, which is a world frame, not one on the vehicle "
            "such as base_link"
        )
    for odometry in tree.unconnected_odometry:
        return (
            f"no transform links the LiDAR to {odometry.child!r}, the child frame of "
            f"{odometry.topic}"
        )
    return "the source has no poses on /tf, or on an odometry or pose topic"
