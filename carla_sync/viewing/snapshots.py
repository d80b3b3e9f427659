"""Reads everything that is shown of a synchronised frame, and puts it in the vehicle's axes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from carla_sync.alignment.drawing import surroundings, visible_points
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector, View, lidar_of
from carla_sync.dataset.catalogue import Role, Stream, find_stream
from carla_sync.dataset.ground_truth import Boxes, GroundTruth, TrafficLights
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.matching_options import Matching, Usage
from carla_sync.dataset.road_map import road_map_of
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture
from carla_sync.dataset.sources.losses import losses_of
from carla_sync.dataset.streams import CAMERA_ROLES, each_sensor_once
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.text import counted
from carla_sync.geometry.boxes import edges
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.messages.boxes import Box2D
from carla_sync.messages.kinds import Kind
from carla_sync.runtime import Progress

# A lens bends a box's edges, so each is projected in pieces.
_EDGE_SHARES = np.linspace(0, 1, 9)[:, None]
_POINTS_NEED = "Points can be drawn only with a LiDAR and a calibrated camera."


def for_viewing(matching: Matching, cameras: Sequence[str]) -> Matching:
    """Returns synchronisation options that make a frame of every message of the reference topic,
    even if other sensors have no message near its timestamp."""
    extras = (Role.LIDAR, Role.RADAR, Role.IMU, *(() if cameras else CAMERA_ROLES))
    return replace(matching, usage=Usage(extras=extras, cameras=cameras, needs_lidar=True))


class Outline(NamedTuple):
    """Holds the edges of a 3D box, projected into an image."""

    # An object's class, or a traffic light's state.
    class_name: str
    # N x 2 x 2: the pixels at both ends of each piece of its edges.
    segments_px: Array


class CameraImage(NamedTuple):
    """Holds one camera's image, with the boxes and points to draw on it."""

    # As recorded.
    pixels: Array
    # This projects from the vehicle at the frame's time. It is None for an uncalibrated camera.
    view: View | None = None
    outlines: Sequence[Outline] = ()
    boxes_2d: Sequence[Box2D] = ()
    # The LiDAR's points that the camera sees, if they were asked for.
    points: InView | None = None


@dataclass(frozen=True)
class Snapshot:
    """Holds all that is shown of one frame. Missing and undecodable sensors are left out."""

    index: int
    # None in a folder that has no stamps.
    time_ns: int | None
    # These two are None where there are no poses.
    world_from_ego: Array | None
    speed_m_s: float | None
    # By stream, N x 3 points in the vehicle's frame at `time_ns`.
    clouds: Mapping[str, Array]
    images: Mapping[str, CameraImage]
    boxes: Boxes | None
    lights: TrafficLights | None


class Snapshots:
    """Reads the images, clouds and boxes of a bag or folder for display, one synchronised frame at
    a time. Data that cannot be shown is left out with a warning."""

    def __init__(
        self, frames: AlignedFrames, options: ProjectionOptions, *, with_points: bool | None = False
    ) -> None:
        """Prepares the readers. `with_points` draws the LiDAR's points on the colour images, and
        None does so only where that is possible."""
        self.frames = frames
        streams = each_sensor_once(list(frames.streams.values()), options.cameras)
        named = [find_stream(streams, name, Kind.IMAGE) for name in options.cameras]
        colour_first = sorted(streams, key=lambda stream: stream.role is not Role.COLOUR)
        self.cameras = {s.name: s for s in named or colour_first if s.kind is Kind.IMAGE}
        self._warnings = [Note("loss", sentence) for sentence in losses_of(frames)]
        # These count each stream's messages that could not be shown, and keep the first cause.
        self._failures: Counter[str] = Counter()
        self._causes: dict[str, str] = {}
        # How many frames have been read.
        self.count = 0

        self._lidar: Stream | None = None
        with suppress(BadInputError):
            self._lidar = lidar_of(frames)
        # By stream. The LiDAR comes first, and decides which frame is the vehicle's.
        self.clouds: dict[str, SweepReader] = {}
        if self._lidar:
            self.clouds[self._lidar.name] = SweepReader(frames, self._lidar, options.deskewing)
        first = self._lidar or frames.streams[frames.reference]
        self._tree = frames.transform_buffer(first.frame_id)
        for stream in streams:
            if stream.kind is Kind.CLOUD and stream.name not in self.clouds:
                self._add_cloud(stream, options)
        self._projector = self._calibration(options, is_required=bool(with_points))
        self._level()
        self.with_points = with_points is not False and bool(self._lidar and self._projector)
        if with_points and not self.with_points:
            raise BadInputError(_POINTS_NEED)
        for name in (*self.cameras, *self.clouds):
            if not any(name in frame.captures for frame in frames):
                sentence = (
                    f"{name} is not shown, as none of its stamps is close enough to those of "
                    f"{frames.reference}; `carla-sync inspect` says how far apart they are."
                )
                fixes = Option("threshold_ns"), Option("offsets_ns")
                self._warnings.append(Note("not-shown", sentence, fixes))
        self._truth = GroundTruth(frames)
        self._warnings += self._truth.notes
        self.has_boxes = self._truth.exists
        # The map's dividers, stop lines and traffic lights, each as N x 3 points in the world.
        self.road_lines_m = self._road_lines_m()

    @property
    def has_poses(self) -> bool:
        return self._tree.track is not None

    @property
    def path_m(self) -> Array:
        """Returns the vehicle's N x 3 recorded positions in the world."""
        return self._tree.track.xyz_xyzw[:, :3] if self._tree.track else np.empty((0, 3))

    @cached_property
    def height_share(self) -> float:
        """Returns the largest height-to-width ratio among the cameras, but at most 1."""
        shares = []
        for name in self.cameras:
            for index in self.frames.indices_with(name)[:1]:
                with suppress(BadInputError):  # it is counted when its frame is drawn
                    height, width = self.frames[index].captures[name].load().shape[:2]
                    shares.append(height / width)
        return min(max(shares, default=9 / 16), 1)

    @property
    def warnings(self) -> list[Note]:
        """Says what the source lacks, and what could not be shown of the frames read so far."""
        return self._warnings + [
            Note(
                "not-shown",
                f"{name} is left out of {counted(count, 'frame')}. {self._causes[name]}",
            )
            for name, count in self._failures.items()
        ]

    def read(self, on_progress: Progress = lambda _: None) -> Iterator[Snapshot]:
        """Yields every frame's snapshot. Raises BadInputError at the end if all were empty."""
        has_shown = False
        for index in range(len(self.frames)):
            on_progress(index / len(self.frames))
            snapshot = self.snapshot(index)
            has_shown |= bool(snapshot.clouds or snapshot.images)
            self.count = index + 1
            yield snapshot
        if not has_shown:
            causes = " ".join(self._causes.values())
            raise BadInputError(f"No image or cloud can be shown. {causes}".strip())

    def leave_out(self, name: str, error: Exception) -> None:
        """Counts one more frame in which the sensor or data called `name` could not be shown, and
        keeps the first such error for the warning."""
        self._failures[name] += 1
        sentence = error.sentence if isinstance(error, BadInputError) else f"The cause: {error}."
        self._causes.setdefault(name, sentence)

    def _add_cloud(self, stream: Stream, options: ProjectionOptions) -> None:
        try:
            reader = SweepReader(self.frames, stream, options.deskewing)
            if not self._tree.connects(reader.frame_id, self._tree.ego):
                raise BadInputError(f"No transform links it to {self._tree.ego}.")
            self.clouds[stream.name] = reader
        except BadInputError as error:
            sentence = f"{stream} is not shown. {error.sentence}"
            self._warnings.append(Note("not-shown", sentence, error.options))

    def _level(self) -> None:
        """Rotates the vehicle's frame so that z is up, as the exports do. It needs a LiDAR, and
        warns if it cannot tell which way is up."""
        try:
            if self._lidar:
                (self._projector or self.clouds[self._lidar.name]).level()
        except BadInputError as error:
            sentence = f"The view from above may be tilted or upside down. {error.sentence}"
            self._warnings.append(Note("not-level", sentence, error.options))

    def _road_lines_m(self) -> list[Array]:
        try:
            road_map = road_map_of(self.frames, self._tree)
        except BadInputError as error:
            self._warnings.append(Note("not-shown", f"The map is not shown. {error.sentence}"))
            return []
        shapes = (feature.shape for feature in road_map.features) if road_map else ()
        return [np.array(shape.coords) for shape in shapes if shape.geom_type == "LineString"]

    def _calibration(self, options: ProjectionOptions, *, is_required: bool) -> Projector | None:
        if not self.cameras and not options.extrinsics:
            return None
        try:
            projector = Projector(self.frames, options, has_lidar=bool(self._lidar))
        except BadInputError as error:
            if options.extrinsics:
                raise
            if is_required:
                raise BadInputError(f"{_POINTS_NEED} {error.sentence}", *error.options) from None
            sentence = f"The cameras are shown without their calibration. {error.sentence}"
            self._warnings.append(Note("no-calibration", sentence, error.options))
            return None
        for name, cause in projector.left_out.items():
            sentence = f"{name} is shown without its calibration: {cause}."
            self._warnings.append(Note("no-calibration", sentence))
        return projector

    def snapshot(self, index: int) -> Snapshot:
        frame = self.frames[index]
        time_ns = time_ns_of(frame.captures[self.frames.reference])
        world_from_ego = speed_m_s = boxes = lights = None
        if time_ns is not None:
            with suppress(NoPose):
                (world_from_ego,) = self._tree.world_from(self._tree.ego, time_ns)
                speed_m_s = float(np.linalg.norm(self._tree.rates(self._tree.ego, time_ns)[0]))
        if time_ns is not None and world_from_ego is not None:
            try:
                boxes, lights = self._truth.boxes(time_ns), self._truth.traffic_lights(time_ns)
            except BadInputError as error:
                self.leave_out("The ground truth", error)
        clouds: dict[str, Array] = {}
        images: dict[str, CameraImage] = {}
        snapshot = Snapshot(
            index, time_ns, world_from_ego, speed_m_s, clouds, images, boxes, lights
        )
        for name in (name for name in (*self.clouds, *self.cameras) if name in frame.captures):
            try:
                if name in self.clouds:
                    reader, capture = self.clouds[name], frame.captures[name]
                    xyz = surroundings(self.frames, reader.frame_id, reader.load(capture))
                    ego_from_lidar = self._ego_from(reader.frame_id, capture, snapshot)
                    clouds[name] = transform_points(ego_from_lidar, xyz)
                else:
                    images[name] = self._image(frame, name, snapshot)
            except (BadInputError, NoPose) as error:
                self.leave_out(name, error)
        return snapshot

    def _ego_from(self, frame_id: str, capture: Capture, snapshot: Snapshot) -> Array:
        """Returns the transform from a sensor at capture time to the vehicle at the snapshot's
        time."""
        time_ns = time_ns_of(capture) or 0
        if snapshot.world_from_ego is not None and time_ns != snapshot.time_ns:
            with suppress(NoPose):
                world_from_frame = self._tree.world_from(frame_id, time_ns)[0]
                return inverse(snapshot.world_from_ego) @ world_from_frame
        return self._tree.mount(self._tree.ego, frame_id, time_ns)

    def _image(self, frame: AlignedFrame, name: str, snapshot: Snapshot) -> CameraImage:
        projector, capture = self._projector, frame.captures[name]
        if not projector or name not in projector.cameras:
            return CameraImage(capture.load())
        pixels, lidar = projector.image(frame, name), projector.lidar
        try:
            from_lidar = projector.view(frame, name)
            sweep = frame.captures.get(lidar.name, capture)
            ego_from_lidar = self._ego_from(lidar.frame_id, sweep, snapshot)
        except NoPose as error:
            self.leave_out(f"The mount of {name}", error)
            return CameraImage(pixels)
        camera_from_ego = from_lidar.camera_from_lidar @ inverse(ego_from_lidar)
        view = from_lidar._replace(camera_from_lidar=camera_from_ego)
        if self.cameras[name].role is not Role.COLOUR:
            return CameraImage(pixels, view)
        points = None
        if self.with_points and lidar.name in snapshot.clouds:
            xyz = transform_points(inverse(ego_from_lidar), snapshot.clouds[lidar.name])
            points = visible_points(from_lidar, xyz)
        seen = self._truth.seen_in(capture)
        outlines = list(_outlines(snapshot, view, time_ns_of(capture) or 0, seen))
        return CameraImage(pixels, view, outlines, list((seen or {}).values()), points)


def _outlines(
    snapshot: Snapshot, view: View, time_ns: int, seen: Mapping[int, Box2D] | None
) -> Iterator[Outline]:
    """Yields the edges of the 3D boxes, moved to an image's time and projected into it. If `seen`
    is given, only those objects are drawn. Of the traffic lights, only the one that governs the
    vehicle is drawn."""
    if not snapshot.boxes or snapshot.world_from_ego is None:
        return
    boxes, lens = snapshot.boxes.at(time_ns), view.lens
    shown = [i for i, number in enumerate(boxes.ids) if seen is None or number in seen]
    names = [boxes.classes[i] for i in shown]
    poses, sizes_m = boxes.world_from_box[shown], boxes.size_m[shown]
    if lights := snapshot.lights:
        names += compress(lights.states, lights.governs_ego)
        poses = np.vstack([poses, lights.world_from_box[lights.governs_ego]])
        sizes_m = np.vstack([sizes_m, lights.size_m[lights.governs_ego]])
    camera_from_world = view.camera_from_lidar @ inverse(snapshot.world_from_ego)
    ends = edges(camera_from_world @ poses, sizes_m / 2)
    along = ends[:, :, :1] + _EDGE_SHARES * (ends[:, :, 1:] - ends[:, :, :1])
    found = lens.in_view(along.reshape(-1, 3), margin_px=2 * lens.width)
    pixels = np.full((*along.shape[:3], 2), np.nan)
    pixels.reshape(-1, 2)[found.indices] = found.pixels
    segments = np.stack([pixels[:, :, :-1], pixels[:, :, 1:]], axis=3)
    is_whole = np.isfinite(segments).all(axis=(3, 4))
    for name, own, is_kept in zip(names, segments, is_whole, strict=True):
        if is_kept.any():
            yield Outline(name, own[is_kept])
