"""Names a bag's sensors as nuScenes channels, and encodes their files."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from carla_sync.dataset.cameras.model import load_image_for
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import RING_FIELDS, Role, Stream, range_rate_field, rcs_field
from carla_sync.dataset.formats.file_formats import encode_points, jpeg
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep, time_ns_of
from carla_sync.dataset.scales import ImageScale, has_colour
from carla_sync.dataset.sources.frames import Capture
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.export.exporter import BagExport, exported_cameras
from carla_sync.files.text import file_names
from carla_sync.geometry.camera_model import CameraModel, Rectifier
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points
from carla_sync.messages.kinds import Kind

CAMERA, LIDAR, RADAR = "camera", "lidar", "radar"
LIDAR_TOP = "LIDAR_TOP"
_PREFIXES = {CAMERA: "CAM", LIDAR: "LIDAR", RADAR: "RADAR"}
# nuScenes names each sensor by the yaw, in degrees, at which it is mounted.
_PLACES = {
    CAMERA: {0: "FRONT", 55: "FRONT_LEFT", -55: "FRONT_RIGHT", 180: "BACK"}
    | {110: "BACK_LEFT", -110: "BACK_RIGHT"},
    RADAR: {0: "FRONT", 90: "FRONT_LEFT", -90: "FRONT_RIGHT", 175: "BACK_LEFT", -175: "BACK_RIGHT"},
}
# Rings count as ordered above this correlation with elevation. Interleaved rings are below it.
_IN_ORDER = 0.7
# The rotation from nuScenes' own LiDAR, which has x to the right and y ahead, to its vehicle.
EGO_FROM_STOCK_LIDAR = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
STOCK_CAMERAS = [f"CAM_{place}" for place in _PLACES[CAMERA].values()]


@dataclass(frozen=True, eq=False)
class SampleData:
    """Holds one decoded message, with the poses of its sensor and the vehicle."""

    capture: Capture
    time_ns: int
    world_from_ego: Array
    ego_from_sensor: Array
    # This is the pose of the frame in which the file's data is written.
    ego_from_file: Array
    # This returns the file's content, and can be called on any thread.
    encode: Callable[[], bytes]
    sweep: Sweep | None
    # This is the camera model of the image as written, after rectification.
    lens: CameraModel | None


class SensorChannel:
    """Reads one sensor's messages as the data of a nuScenes channel."""

    def __init__(
        self,
        stream: Stream,
        modality: str,
        projector: Projector,
        deskewing: Deskewing,
        bag: BagExport,
    ) -> None:
        notes, sidecar = bag.notes, bag.frames.sidecar
        self.stream, self.modality, self.name = stream, modality, ""
        # Whether its points are written in the axes of nuScenes' own LiDAR.
        self.has_stock_axes = False
        self._projector = projector
        own = [s for s in (sidecar.sensors.values() if sidecar else ()) if s.topic == stream.topic]
        self._rings = _RingOrder(own[0].attributes.get("channels", 0) if own else 0)
        if modality == CAMERA:
            # Rectifiers are cached by camera model, which may change between images.
            self._rectifiers = lru_cache(2)(Rectifier)
            self._scale = bag.scales.image(bag.frames, stream)
            notes += self._scale.notes
            if self._rectifiers(projector.lens(stream.name)).resamples:
                sentence = f"{stream.name} is resampled as a camera with no distortion."
                notes.append(Note("resampled", sentence))
            return
        deskewing = deskewing if modality == LIDAR else Deskewing(enabled=False)
        self._sweeps = SweepReader(bag.frames, stream, deskewing)
        notes += [note for note in self._sweeps.notes if note not in projector.notes]
        if modality == LIDAR:
            self._intensities = bag.scales.intensity(bag.frames, stream)
            notes += self._intensities.notes

    def mount(self, time_ns: int, capture: Capture | None = None) -> Array:
        """Returns the 4 x 4 transform from the sensor to the vehicle at this time."""
        projector, tree = self._projector, self._projector.tree
        if self.modality != CAMERA:
            return tree.mount(tree.ego, self._sweeps.frame_id, time_ns)
        ego_from_lidar = tree.mount(tree.ego, projector.lidar.frame_id, time_ns)
        return ego_from_lidar @ inverse(projector.mount(self.stream.name, time_ns, capture))

    def read(self, capture: Capture) -> SampleData:
        """Decodes a message and looks up its poses. Raises NoPose or BadInputError if it cannot."""
        tree, time_ns = self._projector.tree, time_ns_of(capture) or 0
        world_from_ego, mount = tree.world_from(tree.ego, time_ns)[0], self.mount(time_ns, capture)
        ego_from_file = rigid(EGO_FROM_STOCK_LIDAR, mount[:3, 3]) if self.has_stock_axes else mount
        placed = capture, time_ns, world_from_ego, mount, ego_from_file
        if self.modality == CAMERA:
            lens = self._projector.lens(self.stream.name, capture)
            image, rectifier = load_image_for(capture, lens), self._rectifiers(lens)
            encode = partial(_jpeg, rectifier, self._scale, image)
            return SampleData(*placed, encode, None, rectifier.lens)
        sweep = self._sweeps.load(capture)
        if self.modality == LIDAR:
            shares, rings = self._intensities.shares(sweep), self._rings.upwards(sweep)
            xyz = sweep.xyz
            if self.has_stock_axes:
                xyz = transform_points(inverse(ego_from_file) @ mount, xyz)
            encode = partial(lidar_file, xyz, shares, rings)
        else:
            encode = partial(radar_file, sweep, tree.rates(self._sweeps.frame_id, time_ns)[0])
        return SampleData(*placed, encode, sweep, None)


class _RingOrder:
    """Renumbers rings from the lowest beam, as nuScenes does. Some LiDARs count from the highest,
    and the first sweep with several rings shows which way this one counts."""

    def __init__(self, known_count: int) -> None:
        self._count = known_count
        self._descends: bool | None = None

    def upwards(self, sweep: Sweep) -> Array:
        """Returns each point's ring counted from the lowest, or zeros if the cloud has no rings."""
        ring = sweep.field(*RING_FIELDS)
        if ring is None or not len(ring):
            return np.zeros(len(sweep.xyz))
        ring = ring.astype(float)
        if self._descends is None and np.ptp(ring):
            x, y, z = sweep.xyz.T
            elevation_rad = np.arctan2(z, np.hypot(x, y))
            self._descends = bool(
                np.cov(ring, elevation_rad)[0, 1] < -_IN_ORDER * ring.std() * elevation_rad.std()
            )
        # The lowest beam meets the ground, so the last ring is hardly ever missing.
        self._count = max(self._count, int(ring.max()) + 1)
        return self._count - 1 - ring if self._descends else ring


def projector_of(bag: BagExport, projection: ProjectionOptions) -> Projector:
    """Returns the bag's projector, which uses the vehicle's frame if there is no LiDAR."""
    frames = bag.frames
    reference = frames.streams[frames.reference]
    own = [s for s in frames.streams.values() if frames.is_fixed(s) == frames.is_fixed(reference)]
    if reference.kind is Kind.CLOUD or any(s.role is Role.LIDAR for s in own):
        bag.require_lidar()
        return Projector(frames, projection)
    if projection.extrinsics:
        sentence = (
            "Extrinsics give a camera's pose relative to a LiDAR, and the bag has no LiDAR; leave "
            "out the extrinsics."
        )
        raise BadInputError(sentence, Option("extrinsics"))
    return Projector(frames, projection, has_lidar=False)


def channels_of(
    bag: BagExport, projector: Projector, projection: ProjectionOptions
) -> dict[str, SensorChannel]:
    """Returns the channel of each exported stream, with the reference first."""
    channels, cameras = {}, exported_cameras(bag, projector, projection)
    projector.require_points_in_view(cameras)
    for name, stream in bag.frames.streams.items():
        if name in cameras:
            modality = CAMERA
        elif name == projector.lidar.name:
            modality = LIDAR
        elif stream.role not in (Role.LIDAR, Role.RADAR) or not bag.goes_with_reference(stream):
            continue
        elif projector.tree.connects(stream.frame_id, projector.lidar.frame_id):
            modality = RADAR if stream.role is Role.RADAR else LIDAR
        else:
            bag.note("no-mount", f"{name} is left out: no transform links it to the vehicle.")
            continue
        channels[name] = SensorChannel(stream, modality, projector, projection.deskewing, bag)
    bag.frames.use_only(channels)
    if lidar := channels.get(projector.lidar.name):
        lidar.name = LIDAR_TOP
    # Of two cameras that face the same way, trainers should get the colour one as CAM_FRONT.
    grey = {name for name in cameras if not has_colour(bag.frames, bag.frames.streams[name])}
    _name([channels[name] for name in sorted(channels, key=grey.__contains__)], bag.middle_ns)
    return channels


def _name(channels: list[SensorChannel], time_ns: int) -> None:
    """Gives each channel a nuScenes name. A name such as CAM_FRONT is kept. Other sensors are named
    for their direction, or for their stream if that name is taken."""
    wishes: list[Callable[[SensorChannel], str]] = [
        lambda c: c.stream.name if c.stream.name.startswith(f"{_PREFIXES[c.modality]}_") else "",
        lambda c: _by_direction(c, time_ns),
    ]
    for wish in wishes:
        for channel in channels:
            if not channel.name and wish(channel) not in (other.name for other in channels):
                channel.name = wish(channel)
    ordered = sorted(channels, key=lambda channel: not channel.name)
    wanted = (c.name or f"{_PREFIXES[c.modality]}_{c.stream.name.upper()}" for c in ordered)
    for channel, name in zip(ordered, file_names(wanted), strict=True):
        channel.name = name


def _by_direction(channel: SensorChannel, time_ns: int) -> str:
    with suppress(NoPose):
        if places := _PLACES.get(channel.modality):
            x, y = channel.mount(time_ns)[:2, 2 if channel.modality == CAMERA else 0]
            yaw_deg = math.degrees(math.atan2(y, x))
            nearest = min(places, key=lambda place: abs(math.remainder(place - yaw_deg, 360)))
            return f"{_PREFIXES[channel.modality]}_{places[nearest]}"
    return ""


def _jpeg(rectifier: Rectifier, scale: ImageScale, image: Array) -> bytes:
    return jpeg(rectifier.rectify(scale.as_bgr(image)))


_RADAR_POINT = np.dtype(
    [
        *((name, "<f4") for name in "xyz"),
        ("dyn_prop", "i1"),
        ("id", "<i2"),
        *((name, "<f4") for name in ("rcs", "vx", "vy", "vx_comp", "vy_comp")),
        *((name, "i1") for name in ("is_quality_valid", "ambig_state", "x_rms", "y_rms")),
        *((name, "i1") for name in ("invalid_state", "pdh0", "vx_rms", "vy_rms")),
    ]
)
_MOVING, _STATIONARY, _UNAMBIGUOUS = 0, 1, 3
_STATIONARY_M_S = 0.5


def lidar_file(xyz: Array, intensity_shares: Array, rings: Array) -> bytes:
    """Encodes each point as five float32 values: x, y, z, intensity (0 to 255) and ring."""
    return np.column_stack([xyz, 255 * intensity_shares, rings]).astype("<f4").tobytes()


def radar_file(sweep: Sweep, own_velocity_m_s: Array) -> bytes:
    """Encodes a radar scan as nuScenes' PCD file. Range rates are positive away from the sensor,
    and `own_velocity_m_s` is the sensor's velocity in its own axes."""
    points = np.zeros(len(sweep.xyz), _RADAR_POINT)
    points["x"], points["y"], points["z"] = sweep.xyz.T
    points["id"] = np.arange(len(points))
    points["is_quality_valid"], points["pdh0"], points["ambig_state"] = 1, 1, _UNAMBIGUOUS
    names = sweep.cloud.dtype.names or ()
    if (rcs := sweep.field(rcs_field(names) or "")) is not None:
        points["rcs"] = rcs
    rate_m_s = sweep.field(range_rate_field(names) or "")
    points["dyn_prop"] = _STATIONARY
    if rate_m_s is not None:
        rays = sweep.xyz / np.linalg.norm(sweep.xyz, axis=1, keepdims=True)
        over_ground_m_s = rate_m_s + rays @ own_velocity_m_s
        points["vx"], points["vy"] = rays.T[:2] * rate_m_s
        points["vx_comp"], points["vy_comp"] = rays.T[:2] * over_ground_m_s
        points["dyn_prop"][abs(over_ground_m_s) > _STATIONARY_M_S] = _MOVING
    if not len(points):  # the devkit's sign of an empty cloud
        points = np.zeros(1, _RADAR_POINT)
        points["x"] = np.nan
    # The devkit counts header lines from a comment, and reads a byte past the last point.
    return b"".join([b"# .PCD v0.7\n", *encode_points(points, as_npy=False)[1], b"\n"])
