"""Describes what a topic or a folder of files holds, and finds the one that a user's name means."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.cameras.rectification import says_rectified
from carla_sync.errors import BadInputError, Option
from carla_sync.messages.kinds import Kind
from carla_sync.messages.ros_bridge import OBJECTS
from carla_sync.messages.topics import MAP_FRAME
from carla_sync.recording.sidecar import Sidecar


class Role(str, Enum):
    """Says what kind of data a stream holds."""

    # An ordinary camera's pictures, grey ones too.
    COLOUR = "colour"
    DEPTH = "depth"
    # A class for each pixel, as an id or as a colour.
    LABELS = "labels"
    INSTANCES = "instances"
    # An event camera's output, as an image or as a cloud.
    EVENTS = "events"
    # A LiDAR's ranges, signal or ambient light, with a pixel for each ray.
    PANORAMA = "panorama"
    LIDAR = "lidar"
    RADAR = "radar"
    IMU = "imu"
    GNSS = "gnss"
    ODOMETRY = "odometry"
    BOXES_3D = "boxes_3d"
    BOXES_2D = "boxes_2d"
    OTHER = "other"


# The roles of what a camera gives.
CAMERA_ROLES = (Role.COLOUR, Role.DEPTH, Role.LABELS, Role.INSTANCES, Role.EVENTS)


class Origin(str, Enum):
    """Says what an image or cloud topic is if it is not a sensor's own output, such as a compressed
    copy, a merged cloud or a map."""

    # The same measurements in another form: compressed, rectified, filtered or transformed.
    COPY = "copy"
    # Other data that was made from a sensor's, or from those of several.
    CAMERA_CLOUD = "camera_cloud"
    MERGED = "merged"
    PANORAMA = "panorama"
    # No sensor's measurements at all.
    MAP = "map"
    SENT_ONCE = "sent_once"
    VISUALISATION = "visualisation"


NO_SENSOR = (Origin.MAP, Origin.SENT_ONCE, Origin.VISUALISATION)
# The kinds that can be part of a frame.
SENSOR_KINDS = (Kind.IMAGE, Kind.CLOUD, Kind.SAMPLE)
# For each role that a command can ask for, this gives its option, its noun and its kind.
_ASKED_FOR = {
    Role.COLOUR: ("camera", "camera", Kind.IMAGE),
    Role.LIDAR: ("lidar", "LiDAR", Kind.CLOUD),
    Role.RADAR: ("radar", "radar", Kind.CLOUD),
    Role.IMU: ("imu", "IMU", Kind.SAMPLE),
}


@dataclass(frozen=True)
class Stream:
    """Describes one sensor's data: a topic of a bag, or its files in a folder. Unknown fields are
    left empty. If the `frame_id` or the intrinsics change during the recording, this holds the
    first values, and each `Capture` holds its own."""

    name: str
    kind: Kind
    topic: str = ""
    type: str = ""
    frame_id: str = ""
    # For images, this is the encoding or the compressed format.
    encoding: str = ""
    intrinsics: Intrinsics | None = None
    # Added to this stream's stamps, it puts them on the clock that the frames were matched on.
    offset_ns: int = 0
    # What `rewrite` has already added to the stamps that the driver gave.
    rewritten_ns: int = 0
    optional: bool = False
    role: Role = Role.OTHER
    # Why an image's camera_info, though recorded, cannot be used.
    camera_info_conflict: str = ""
    # This is what an image's content and calibration show, or None if they do not decide.
    looks_rectified: bool | None = None
    # The part of P's shift that an image's frame already holds.
    baseline_in_frame_m: tuple[float, ...] | None = None
    # A simulator's clouds are known to be what their point times say, or to be of one instant.
    is_simulated: bool = False
    # None for a sensor's main stream.
    origin: Origin | None = None
    # The main topics of the sensors that it was made from, as far as they were recorded.
    made_from: tuple[str, ...] = ()

    @property
    def is_camera(self) -> bool:
        return self.kind is Kind.IMAGE and self.role is not Role.PANORAMA

    @property
    def is_rectified(self) -> bool:
        return says_rectified(str(self)) if self.looks_rectified is None else self.looks_rectified

    def __str__(self) -> str:
        return self.topic or self.name


def is_fixed(sensor: Stream, sidecar: Sidecar | None) -> bool:
    """Says whether a simulated sensor is fixed in the world. ros-bridge gives such a sensor a topic
    directly under /carla, and a frame of the same name."""
    if sidecar and sidecar.is_simulated:
        recorded = sidecar.sensors.values()
        return any(s.attach_to == "world" and s.frame_id == sensor.frame_id for s in recorded)
    topic, frame = sensor.topic.removesuffix("/image"), sensor.frame_id
    return "/" not in frame and topic.endswith(f"/carla/{frame}")


def is_bridge_objects(stream: Stream) -> bool:
    """Says whether a stream is ros-bridge's list of actors. Other programs use that message type
    too, but with the pose at the box's centre."""
    is_carlas = "/carla/" in stream.topic and stream.frame_id == MAP_FRAME
    return stream.type == OBJECTS and is_carlas


def streams_named(streams: Iterable[Stream], wanted: str, kind: Kind | None = None) -> list[Stream]:
    """Returns the streams with that name or topic, or else those whose topic has it as a part, such
    as a sensor's id. Without a `kind`, all sensors are searched."""
    among, bare = _sensors(streams, kind), wanted.strip("/")
    return (
        [s for s in among if s.topic and wanted == s.topic]
        or [s for s in among if bare and bare in (s.name, s.topic.strip("/"))]
        or [s for s in among if bare and f"/{bare}/" in f"/{s.topic.strip('/')}/"]
    )


def find_stream(streams: Iterable[Stream], wanted: str, kind: Kind | None = None) -> Stream:
    """Finds the stream that a name means. A name that fits several topics of one sensor means
    that sensor's main stream."""
    among = _sensors(streams, kind)
    found = streams_named(among, wanted, kind)
    found = [stream for stream in found if stream.origin not in NO_SENSOR] or found
    topics = {stream.topic for stream in found}
    found = [stream for stream in found if topics.isdisjoint(stream.made_from)]
    pictures = [stream for stream in found if stream.role is not Role.DEPTH]
    if kind is Kind.IMAGE and [stream.role for stream in pictures] == [Role.COLOUR]:
        return pictures[0]  # a depth camera's name stands for its pictures
    if len(found) > 1:
        raise BadInputError(f"{wanted} could mean {_listed(found)}; give one of them in full.")
    if not found:
        what = f"{kind.value} stream" if kind else "sensor"
        raise BadInputError(f"There is no {what} {wanted}; there are: {_typed_names(among)}.")
    return found[0]


def candidates(streams: Iterable[Stream], role: Role) -> list[Stream]:
    """Lists the streams that can serve in a role, such as LiDAR, when the user names none. These
    are the sensors' own outputs, or if there are none, derived streams such as a depth camera's
    cloud."""
    found = [s for s in streams if s.role is role and s.origin not in NO_SENSOR]
    main = [stream for stream in found if stream.origin is None]
    if len(main) > 1:  # the user has to choose, and may well want the cloud that has them all
        return main + [stream for stream in found if stream.origin is Origin.MERGED]
    return main or [stream for stream in found if stream.origin is not Origin.COPY] or found


def each_sensor_once(streams: Sequence[Stream], named: Iterable[str]) -> list[Stream]:
    """Returns the streams without the optional ones that duplicate another's data, such as a copy
    or a part of a merged cloud. A stream that the user named is always kept."""
    wanted = [stream for name in named for stream in streams_named(streams, name)]
    merged = {
        t for s in streams if s.origin is Origin.MERGED and not s.optional for t in s.made_from
    }
    return [
        s for s in streams if s in wanted or not (s.optional and (s.origin or s.topic in merged))
    ]


def one_stream(streams: Iterable[Stream], role: Role, wanted: str | None = None) -> Stream:
    """Returns the camera, LiDAR, radar or IMU that the user named, or else the only one."""
    option, noun, kind = _ASKED_FOR[role]
    among = [s for s in streams if s.kind is kind and (kind is not Kind.SAMPLE or s.role is role)]
    if not among:
        raise BadInputError(f"The source has no {noun}; use a bag or a folder that has one.")
    if wanted is not None:
        return _named_for(role, among, wanted)
    found = candidates(among, role)
    if len(found) != 1:
        cause = f"more than one {noun}" if found else f"nothing that looks like a {noun}"
        raise BadInputError(
            f"The source has {cause}; name one of {_listed(found or among)}.", Option(option)
        )
    return found[0]


def _named_for(role: Role, streams: Sequence[Stream], wanted: str) -> Stream:
    """Finds the sensor that a name means, looking first among those that have the role. There, one
    word of a name is enough, such as `front` for `radar_front`. Other streams can still be named,
    because a role may have been guessed wrongly."""
    _, noun, kind = _ASKED_FOR[role]
    own = [s for s in streams if s.role is role or s.topic == wanted]
    if streams_named(own, wanted, kind):
        return find_stream(own, wanted, kind)
    found = [s for s in candidates(own, role) if wanted in re.split("[/_]", str(s).strip("/"))]
    if len(found) == 1:
        return found[0]
    if found:
        raise BadInputError(f"{wanted} could mean {_listed(found)}; give one of them in full.")
    if own and not streams_named(streams, wanted, kind):
        raise BadInputError(f"There is no {noun} {wanted}; there are: {_typed_names(own)}.")
    return find_stream(streams, wanted, kind)


def default_reference(streams: Iterable[Stream]) -> Stream:
    """Chooses the stream whose timestamps the others are synchronised to: the LiDAR, or else the
    camera, or else the only image or cloud, or the only stream. Raises BadInputError if that is
    ambiguous."""
    streams = list(streams)
    found = (
        candidates(streams, Role.LIDAR)
        or candidates(streams, Role.COLOUR)
        or [s for s in streams if s.kind in (Kind.IMAGE, Kind.CLOUD) and not s.origin]
        or [s for s in streams if s.kind in (Kind.IMAGE, Kind.CLOUD)]
        or streams
    )
    if len(found) != 1:
        raise BadInputError(
            "The reference is ambiguous: several topics could set the time of each frame; choose "
            f"one of {_listed(found)}.",
            Option("reference"),
        )
    return found[0]


def _sensors(streams: Iterable[Stream], kind: Kind | None) -> list[Stream]:
    return [stream for stream in streams if stream.kind in ((kind,) if kind else SENSOR_KINDS)]


def _typed_names(streams: Iterable[Stream]) -> str:
    """Lists streams as users type them: by a recording's sensor ids, and otherwise by topic."""
    names = (s.name if f"/{s.name}/" in f"{s.topic}/"[1:] else str(s) for s in streams)
    return ", ".join(dict.fromkeys(names)) or "none"


def _listed(streams: Iterable[Stream]) -> str:
    return ", ".join(map(str, streams)) or "none"
