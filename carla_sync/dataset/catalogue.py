"""The sensor catalogue: each topic's role, name and frame, and which one a user's word means.

A recording's sidecar says what its sensors are. Elsewhere the content does, and a topic's name
only decides between readings that the content allows. The functions need no bag, so live nodes
follow the same rules.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import numpy as np

from carla_sync.bags.bag import Bag, Topic
from carla_sync.dataset.cameras.camera_info import CameraHistory, CameraInfos
from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.cameras.rectification import looks_rectified, says_rectified
from carla_sync.dataset.unread import is_recorded_twice, stands_for, unread_note
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.text import file_names
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError, Payload, frame_name
from carla_sync.messages.clouds import decode_cloud
from carla_sync.messages.images import decode_image
from carla_sync.messages.kinds import VELODYNE_SCAN, Kind, kind_of
from carla_sync.messages.topics import EGO
from carla_sync.messages.video import VideoDecoder, is_video
from carla_sync.recording.sidecar import find_sidecar


class Role(str, Enum):
    # An ordinary camera's pictures, grey ones too.
    COLOUR = "colour"
    DEPTH = "depth"
    # A class for each pixel, as an id or as a colour.
    LABELS = "labels"
    INSTANCES = "instances"
    # An event camera's output, as an image or as a cloud.
    EVENTS = "events"
    LIDAR = "lidar"
    RADAR = "radar"
    IMU = "imu"
    GNSS = "gnss"
    ODOMETRY = "odometry"
    BOXES_3D = "boxes_3d"
    BOXES_2D = "boxes_2d"
    OTHER = "other"


# The kinds that can be part of a frame.
SENSOR_KINDS = (Kind.IMAGE, Kind.CLOUD, Kind.SAMPLE)
RING_FIELDS = ("ring", "channel", "laser_id", "line")

_BY_TYPE = {
    cdr.IMU: Role.IMU,
    cdr.NAV_SAT_FIX: Role.GNSS,
    cdr.ODOMETRY: Role.ODOMETRY,
    cdr.BOXES_3D: Role.BOXES_3D,
    cdr.BOXES_2D: Role.BOXES_2D,
}
_BY_KIND = {Kind.IMAGE: Role.COLOUR, Kind.CLOUD: Role.LIDAR}
_BY_BLUEPRINT = {
    "sensor.camera.rgb": Role.COLOUR,
    "sensor.camera.depth": Role.DEPTH,
    "sensor.camera.semantic_segmentation": Role.LABELS,
    "sensor.camera.instance_segmentation": Role.INSTANCES,
    "sensor.lidar.ray_cast": Role.LIDAR,
    "sensor.lidar.ray_cast_semantic": Role.LIDAR,
    "sensor.other.radar": Role.RADAR,
}
# By role that a command can ask for: its option, its name in a sentence, and its kind.
_ASKED_FOR = {
    Role.COLOUR: ("camera", "camera", Kind.IMAGE),
    Role.LIDAR: ("lidar", "LiDAR", Kind.CLOUD),
    Role.IMU: ("imu", "IMU", Kind.SAMPLE),
}
_PROBES = 5
# The surest name first. A variance, a component or a compensated value is not the range rate.
_RANGE_RATE = [
    re.compile(f"(?!.*(comp|var|std|rms|cov|_[xyz]$)).*({words})", re.IGNORECASE)
    for words in ("range_?rate|radial_?(vel|speed)|^v_?r$", "doppler", "velocity|speed")
]
# Some LiDARs measure velocity too, but with far more points.
_MOST_RADAR_POINTS = 20_000
# Noise and shading keep most neighbouring pixels of a photo apart.
_FLAT_SHARE = 0.8
_SAMPLED_ROWS = 128
_MOST_CLASSES, _NO_CLASS = 64, 255
_CITYSCAPES_ROAD = (128, 64, 128)


@dataclass(frozen=True)
class Stream:
    """A topic of a bag, or its files in a folder. What the source does not say is left empty.
    Where the frame or the intrinsics change, these are the first, and a capture has its own."""

    name: str
    kind: Kind
    topic: str = ""
    type: str = ""
    frame_id: str = ""
    # Of an image message: its encoding, or its compressed format.
    encoding: str = ""
    intrinsics: Intrinsics | None = None
    # Added to this stream's stamps, it puts them on the clock that the frames were matched on.
    offset_ns: int = 0
    optional: bool = False
    role: Role = Role.OTHER
    # Why an image's camera_info, though recorded, cannot be used.
    doubt: str = ""
    # What an image's content and calibration show. None where they do not tell.
    looks_rectified: bool | None = None
    # The part of P's shift that an image's frame already holds.
    baseline_in_frame_m: tuple[float, ...] | None = None
    # A simulator's clouds are known to be what their point times say, or to be of one instant.
    is_simulated: bool = False

    @property
    def is_rectified(self) -> bool:
        return says_rectified(str(self)) if self.looks_rectified is None else self.looks_rectified

    def __str__(self) -> str:
        return self.topic or self.name


def stream_of_type(topic: str, type_name: str) -> Stream:
    """For a topic of which no message has been seen."""
    kind = kind_of(type_name)
    role = _BY_TYPE.get(type_name) or role_by_kind(kind)
    return Stream(file_names([topic])[0], kind, topic, type_name, role=role)


def stream_of_message(topic: str, payload: Payload, encoding: str | None = None) -> Stream:
    """`encoding` replaces the one that a raw image declares. Raises DecodeError."""
    return _examined(topic, payload, encoding)[0]


def _examined(topic: str, payload: Payload, encoding: str | None) -> tuple[Stream, Array | None]:
    """Also gives an image's pixels."""
    stream = stream_of_type(topic, payload.type)
    if stream.kind is Kind.IMAGE:
        image = decode_image(payload, encoding)
        pixels = image.pixels()
        role = image_role(topic, image.encoding, pixels)
        return replace(stream, frame_id=image.frame_id, encoding=image.encoding, role=role), pixels
    if stream.kind is Kind.CLOUD or payload.type == VELODYNE_SCAN:
        cloud = decode_cloud(payload)
        role = cloud_role(topic, cloud.points)
        return replace(stream, kind=Kind.CLOUD, frame_id=cloud.frame_id, role=role), None
    return replace(stream, frame_id=frame_name(payload.message().header.frame_id)), None


def image_role(name: str, encoding: str, pixels: Array) -> Role:
    """`pixels` are as decoded, with colour as BGR(A)."""

    def says(words: str) -> bool:
        return bool(re.search(words, name, re.IGNORECASE))

    channels = np.atleast_3d(pixels[:: 1 + len(pixels) // _SAMPLED_ROWS])
    is_grey = channels.shape[2] < 3
    channels = channels[..., : 1 if is_grey else 3]
    if is_grey and pixels.dtype.kind == "f":
        return Role.DEPTH
    if is_grey and pixels.itemsize >= 4:
        return Role.LABELS if says("semantic|label|class") else Role.INSTANCES
    repeats = (channels[:, 1:] == channels[:, :-1]).all(axis=2)
    is_flat = repeats.sum() >= _FLAT_SHARE * repeats.size
    if is_flat and says("instance|panoptic"):
        return Role.INSTANCES
    if is_flat and says("semantic|semseg|(?<![a-z])seg|label|class|mask"):
        return Role.LABELS
    if is_grey and pixels.itemsize == 2:
        return Role.DEPTH if encoding.upper().startswith("16UC1") or says("depth") else Role.COLOUR
    if is_grey:
        return Role.LABELS if is_flat and _holds_class_ids(channels[..., 0]) else Role.COLOUR
    # Events are drawn in full blue and full red on black.
    if not channels[..., 1].any() and np.isin(channels, (0, 255)).all():
        is_sparse = 0 < channels.any(axis=2).mean() < 0.5
        return Role.EVENTS if is_sparse or says("dvs|event") else Role.COLOUR
    if _is_packed_depth(channels):
        return Role.DEPTH
    is_palette = is_flat and (channels == _CITYSCAPES_ROAD).all(2).any()
    return Role.LABELS if is_palette else Role.COLOUR


def _is_packed_depth(pixels: Array) -> bool:
    """CARLA's raw depth has its lowest byte in red, which is all but noise, and its highest in
    blue. A photo's channels change together."""
    blue, _, red = abs(np.diff(pixels.astype(float), axis=0)).sum(axis=(0, 1))
    return bool(pixels.dtype == np.uint8 and red > max(5 * blue, 20 * pixels[..., 0].size))


def _holds_class_ids(pixels: Array) -> bool:
    """A few numbers, mostly small, that jump at outlines. A dark photo climbs in steps of one."""
    ids = np.unique(pixels[pixels != _NO_CLASS])
    steps = abs(np.diff(pixels.astype(int)))
    is_few = 2 <= len(ids) <= _MOST_CLASSES and np.median(pixels) < _MOST_CLASSES
    return bool(is_few and (steps == 1).sum() < 2 * (steps > 1).sum())


def cloud_role(name: str, points: Array) -> Role:
    fields = set(points.dtype.names or ())
    if fields & {"pol", "polarity"} and "z" not in fields:
        return Role.EVENTS
    signs = (
        "radar" in name.lower(),
        bool(range_rate_field(fields) or rcs_field(fields)),
        points.size < _MOST_RADAR_POINTS and fields.isdisjoint(RING_FIELDS),
    )
    return Role.RADAR if sum(signs) >= 2 else Role.LIDAR


def range_rate_field(fields: Collection[str]) -> str | None:
    """Which of a radar's fields holds its velocity along the ray."""
    return next((name for rule in _RANGE_RATE for name in fields if rule.match(name)), None)


def rcs_field(fields: Collection[str]) -> str | None:
    return next((name for name in fields if "rcs" in name.lower()), None)


def role_by_kind(kind: Kind) -> Role:
    """Where no content tells more, an image counts as colour and a cloud as a LiDAR's."""
    return _BY_KIND.get(kind, Role.OTHER)


def streams_named(streams: Iterable[Stream], wanted: str, kind: Kind | None = None) -> list[Stream]:
    """Those with that name or topic or, failing that, with it as a part of their topic, such as a
    sensor's id. Without a `kind`, any sensor will do."""
    among, bare = _sensors(streams, kind), wanted.strip("/")
    return (
        [s for s in among if s.topic and wanted == s.topic]
        or [s for s in among if bare and bare in (s.name, s.topic.strip("/"))]
        or [s for s in among if bare and f"/{bare}/" in f"/{s.topic.strip('/')}/"]
    )


def find_stream(streams: Iterable[Stream], wanted: str, kind: Kind | None = None) -> Stream:
    among = _sensors(streams, kind)
    found = streams_named(among, wanted, kind)
    if len(found) > 1:
        raise BadInputError(f"{wanted} could mean {_listed(found)}; give one of them in full.")
    if not found:
        what = f"{kind.value} stream" if kind else "sensor"
        raise BadInputError(f"There is no {what} {wanted}; there are: {_listed(among)}.")
    return found[0]


def one_stream(streams: Iterable[Stream], role: Role, wanted: str | None = None) -> Stream:
    """The camera, LiDAR or IMU that the user named, or else the only one."""
    option, noun, kind = _ASKED_FOR[role]
    among = [s for s in streams if s.kind is kind and (kind is not Kind.SAMPLE or s.role is role)]
    if not among:
        raise BadInputError(f"The source has no {noun}; give one that has.")
    if wanted is not None:
        return find_stream(among, wanted, kind)
    found = [stream for stream in among if stream.role is role]
    if len(found) != 1:
        cause = f"more than one {noun}" if found else f"nothing that looks like a {noun}"
        raise BadInputError(
            f"The source has {cause}; name one of {_listed(found or among)}.", Option(option)
        )
    return found[0]


def default_reference(streams: Iterable[Stream]) -> Stream:
    """The LiDAR, or else the camera, or else the only image or cloud, or the only stream."""
    streams = list(streams)
    found = (
        [s for s in streams if s.role is Role.LIDAR]
        or [s for s in streams if s.role is Role.COLOUR]
        or [s for s in streams if s.kind in _BY_KIND]
        or streams
    )
    if len(found) != 1:
        raise BadInputError(
            f"The reference is ambiguous; choose one of {_listed(found)}.", Option("reference")
        )
    return found[0]


def _sensors(streams: Iterable[Stream], kind: Kind | None) -> list[Stream]:
    return [stream for stream in streams if stream.kind in ((kind,) if kind else SENSOR_KINDS)]


def _listed(streams: Iterable[Stream]) -> str:
    return ", ".join(map(str, streams)) or "none"


class Catalogue:
    """Every topic of a bag that has messages."""

    def __init__(self, bag: Bag) -> None:
        self.bag = bag
        # None unless this is one of our recordings.
        self.sidecar = find_sidecar(bag.path)
        self.is_simulated = bool(self.sidecar and self.sidecar.is_simulated)
        sensors = self.sidecar.sensors.values() if self.sidecar else ()
        self._roles = {sensor.topic: _BY_BLUEPRINT.get(sensor.type) for sensor in sensors}
        # Sensors come first, so that theirs are the plain names where two would clash.
        topics = sorted(bag.of_kind(*Kind), key=lambda topic: topic.kind not in SENSOR_KINDS)
        names = file_names(self._short(topic.name) for topic in topics)
        # By topic.
        self.streams: dict[str, Stream] = {}
        # By topic, why none of its first messages decodes.
        self.undecodable: dict[str, DecodeError] = {}
        # By image topic.
        self.cameras: dict[str, CameraHistory] = {}
        self._camera_infos = CameraInfos(bag)
        self._videos: dict[str, VideoDecoder] = {}
        plain = bag.of_kind(Kind.IMAGE, Kind.CLOUD)
        # The cameras and LiDARs that were recorded only in another form, such as packets.
        self._encoded = {
            t.name for t in topics if stands_for(t) and not is_recorded_twice(t, plain)
        }
        for name, topic in zip(names, topics, strict=True):
            try:
                self.streams[topic.name] = self.describe(name, topic)
            except DecodeError as error:
                self.undecodable[topic.name] = error
                by_type = stream_of_type(topic.name, topic.type)
                self.streams[topic.name] = replace(by_type, name=name)
        # By topic, on each of those that gives no images or clouds.
        self.unread: dict[str, Note] = {
            topic.name: unread_note(topic, self.undecodable.get(topic.name))
            for topic in topics
            if topic.name in self._encoded and self.streams[topic.name].kind not in SENSOR_KINDS
        }

    @property
    def unread_sentences(self) -> str:
        return "".join(f" {note.sentence}" for note in self.unread.values())

    def read(self, topic: str, number: int) -> Payload:
        """As the bag gives it, but video as a raw image. Raises DecodeError."""
        video = self._videos.get(topic)
        return video.image(number) if video else self.bag.read(topic, number)

    def of_role(self, *roles: Role) -> list[Stream]:
        return [stream for stream in self.streams.values() if stream.role in roles]

    def of_kind(self, *kinds: Kind) -> list[Stream]:
        return [stream for stream in self.streams.values() if stream.kind in kinds]

    def describe(self, name: str, topic: Topic, encoding: str | None = None) -> Stream:
        """From the first message that decodes. Raises DecodeError if none near the start does."""
        has_decoder = topic.kind is Kind.VIDEO or topic.type == VELODYNE_SCAN
        if topic.kind not in (*SENSOR_KINDS, Kind.BOXES) and not (
            has_decoder and topic.name in self._encoded
        ):
            return Stream(name, topic.kind, topic.name, topic.type)
        first, problems, read = 0, [], partial(self.bag.read, topic.name)
        if topic.kind is Kind.VIDEO or (topic.kind is Kind.IMAGE and is_video(read(0))):
            self._videos[topic.name] = VideoDecoder(read, len(topic))
            first = self._videos[topic.name].first_key
        for number in range(first, len(topic))[:_PROBES]:
            try:
                stream, pixels = _examined(topic.name, self.read(topic.name, number), encoding)
            except DecodeError as error:
                problems.append(error)
                continue
            role = self._roles.get(topic.name) or stream.role
            stream = replace(
                stream, name=name, type=topic.type, role=role, is_simulated=self.is_simulated
            )
            return stream if pixels is None else self._with_camera(stream, topic, number, pixels)
        raise problems[0]

    def _with_camera(self, stream: Stream, topic: Topic, number: int, pixels: Array) -> Stream:
        history = self._camera_infos.history(topic, (pixels.shape[1], pixels.shape[0]))
        self.cameras[topic.name] = history
        info = history.at(number) or next(iter(history.models), None)
        verdict = False if self.is_simulated else None
        if info and stream.role is Role.COLOUR and not self.is_simulated:
            verdict = looks_rectified(info, pixels)
        frame_id = stream.frame_id or history.frame_id
        stream = replace(stream, doubt=history.doubt)
        return replace(stream, frame_id=frame_id, intrinsics=info, looks_rectified=verdict)

    def _short(self, topic: str) -> str:
        """In our recordings, a sensor goes by its id."""
        if not self.sidecar:
            return topic
        vehicle = r"/carla/[^/]+" if self.is_simulated else EGO
        return re.sub(f"^{vehicle}|/image$", "", topic)
