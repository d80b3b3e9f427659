"""Defines the options for synchronising a bag by timestamp, and uses them to select the bag's
topics and the reference topic."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

from carla_sync.bags.bag import Bag
from carla_sync.bags.window import Window
from carla_sync.dataset.catalogue import Catalogue
from carla_sync.dataset.sensors.grouping import set_aside_notes
from carla_sync.dataset.sensors.unread import carried_kind, unread_note
from carla_sync.dataset.streams import (
    NO_SENSOR,
    SENSOR_KINDS,
    Origin,
    Role,
    Stream,
    candidates,
    default_reference,
    find_stream,
    is_fixed,
    streams_named,
)
from carla_sync.dataset.time_offsets import TimeOffset
from carla_sync.dataset.transforms.buffer import AXES, TRUSTABLE, FrameChoice
from carla_sync.errors import BadInputError, Option
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.kinds import Kind
from carla_sync.messages.point_times import SHARE_OF_SWEEP
from carla_sync.sync import clocks
from carla_sync.sync.clocks import SAME_CLOCK_NS

DEFAULT_THRESHOLD_NS = 50_000_000
_CAN_SET_FRAMES = (Kind.IMAGE, Kind.CLOUD)


class Usage(NamedTuple):
    """Says which sensors a command synchronises with the reference topic by default, when the user
    lists no topics."""

    # The job picks among the sensors of these roles, and tells `AlignedFrames.use_only`.
    candidates: Collection[Role] = ()
    # Sensors of these roles are used in the frames that have them.
    extras: Collection[Role] = ()
    # The cameras that the user named. Then no other image is a candidate.
    cameras: Sequence[str] = ()
    # Every frame needs the LiDAR, even where a camera is the reference.
    needs_lidar: bool = False


@dataclass(frozen=True)
class Matching:
    """Holds the options that decide how a bag's messages are grouped by timestamp into synchronised
    frames. A sensor can be given by its name, its topic or its id."""

    reference: str | None = None
    topics: Sequence[str] = ()
    optional: Collection[str] = ()
    threshold_ns: int | None = None
    offsets_ns: Mapping[str, int] = field(default_factory=dict)
    # Topics to match on the time that they were received.
    receive_time: Collection[str] = ()
    encodings: Mapping[str, str] = field(default_factory=dict)
    # `start`, `middle` or `end`: match clouds on that instant of the sweep, not on the stamp.
    sweep_instant: str | None = None
    # The time window is measured from the reference's first message.
    start_ns: int = 0
    end_ns: int | None = None
    every: int = 1
    # The vehicle's frame and the world's. By default they are found from how the links move.
    base_frame: str | None = None
    world_frame: str | None = None
    # Takes each cloud as a sweep, even where it holds only a part of a turn.
    keep_partial_sweeps: bool = False
    # Set by the job, not by the user. Without one, a frame holds every sensor.
    usage: Usage | None = field(default=None, compare=False, repr=False)
    # These come from the extrinsics files in use. `offsets_ns` overrules them.
    time_offsets: tuple[TimeOffset, ...] = ()
    # These decide what a check cannot. `poses` is the topic of the vehicle's poses, or `none`.
    poses: str | None = None
    # The LiDAR's axis that points most nearly up, such as `-z`.
    lidar_up: str | None = None
    # `optical` if the images' frames have z forward, or `body` if they have x forward.
    camera_axes: str | None = None
    # The codes of checks that are not to be applied, so that the data is taken as recorded.
    trust: Collection[str] = ()

    def in_window(self, elapsed_ns: Array) -> Array:
        """Says which of these times since the reference's first message are in the time window."""
        return (elapsed_ns >= self.start_ns) & (self.end_ns is None or elapsed_ns < self.end_ns)

    @property
    def window(self) -> Window | None:
        """Returns the part of the bag that has to be read, or None for all of it."""
        if not self.start_ns and self.end_ns is None:
            return None
        offsets_ns = *self.offsets_ns.values(), *(file.offset_ns for file in self.time_offsets)
        reach_ns = (self.threshold_ns or 0) + max(map(abs, offsets_ns), default=0)
        return Window(self.start_ns, self.end_ns, reach_ns)

    @property
    def frame_choice(self) -> FrameChoice:
        names = self.base_frame, self.world_frame
        base, world = (name and cdr.frame_name(name) for name in names)
        return FrameChoice(
            base, world, self.poses, self.lidar_up, self.camera_axes, frozenset(self.trust)
        )

    def __post_init__(self) -> None:
        require_choice("sweep_instant", self.sweep_instant, SHARE_OF_SWEEP)
        require_choice("lidar_up", self.lidar_up, AXES)
        require_choice("camera_axes", self.camera_axes, ("optical", "body"))
        for code in [self.trust] if isinstance(self.trust, str) else self.trust:
            require_choice("trust", code, TRUSTABLE)
        if isinstance(self.trust, str):
            raise BadInputError(f"trust takes a list of codes, as in [{self.trust!r}].")
        for name in ("topics", "optional", "receive_time"):
            if isinstance(topic := getattr(self, name), str):
                raise BadInputError(f"{name} takes a list of topics, as in [{topic!r}].")
        for name, least in (("threshold_ns", 0), ("start_ns", 0), ("end_ns", 0), ("every", 1)):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, Integral) and least <= int(value) < 2**62
            ):
                raise BadInputError(
                    f"{name} takes an integer from {least} to 2**62; got {value!r}."
                )
        # Stamps plus an offset must stay within 64 bits.
        if not all(isinstance(ns, Integral) and abs(ns) < 2**62 for ns in self.offsets_ns.values()):
            raise BadInputError(f"offsets_ns takes integer nanoseconds; got {self.offsets_ns!r}.")


def require_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise BadInputError(f"{name} is one of {', '.join(choices)}; got {value!r}.")


class Choice(NamedTuple):
    """Holds one topic, and the user's options for synchronising and decoding it."""

    stream: Stream
    # An offset of 0, unlike none, says that the stream's clock is known to be right.
    trusts_clock: bool
    on_receive_time: bool
    encoding: str | None
    # The job has yet to say whether it uses this stream. Until then, no frame depends on it.
    is_undecided: bool = False


class Selection(NamedTuple):
    """Holds the topics of a bag that a job will synchronise, and those that it leaves out."""

    # The reference comes first.
    choices: list[Choice]
    # The sensors that the job has no use for.
    unused: list[Stream]
    # The topics that no job takes unless the user names them.
    set_aside: list[Stream]


def select(catalogue: Catalogue, matching: Matching) -> Selection:
    """Chooses the topics to synchronise: those that the user names, or else all that the job may
    use."""
    sync, usage = catalogue.sidecar.sync if catalogue.sidecar else None, matching.usage
    listed = [_usable(catalogue, name) for name in matching.topics]
    optional = [_usable(catalogue, name, listed) for name in matching.optional]
    cameras = [
        _usable(catalogue, name, [*listed, *optional], Kind.IMAGE)
        for name in (usage.cameras if usage else ())
    ]
    sensors = _sensors(catalogue)
    reference = _reference(catalogue, matching, listed or sensors, cameras)
    if usage and Role.IMU in usage.extras:
        sensors += [
            s for s in _imus_on_its_clock(catalogue, reference, matching) if s not in sensors
        ]
    named = [reference, *listed, *cameras, *optional]
    # A sensor counts once, so a topic that is named takes the place of its main stream.
    replaced = {topic for s in named if s.origin is Origin.COPY for topic in s.made_from}
    merged = {topic for s in named if s.origin is Origin.MERGED for topic in s.made_from}
    defaults = [s for s in sensors if not listed and s not in named and s.topic not in replaced]
    if usage:
        wanted = [s for s in defaults if not s.origin and s.topic not in merged]
        undecided = [s for s in wanted if s.role in usage.candidates]
        undecided = [s for s in undecided if not (cameras and s.kind is Kind.IMAGE)]
        optional += [s for s in wanted if s.role in usage.extras and s not in undecided]
        taken = [*named, *undecided, *optional]
        if usage.needs_lidar and reference.kind is not Kind.CLOUD:
            taken += candidates(defaults, Role.LIDAR)
        if [stream.role for stream in undecided] == [Role.COLOUR]:  # there is nothing to pick
            undecided = []
    else:
        optional += [s for s in defaults if s.origin or s.topic in merged]
        taken, undecided = [*named, *defaults], []

    def topic_of(name: str) -> str:
        """Returns the topic that an option names, and adds it to the job's streams if needed."""
        stream = _usable(catalogue, name, taken)
        # A real bag's IMU, GNSS and odometry are not among the defaults, but naming one adds it.
        can_add = stream in defaults or not (listed or stream.kind in _CAN_SET_FRAMES)
        if stream not in taken and not can_add:
            raise BadInputError(
                f"An option names {stream}, which is not among the topics to synchronise; add it "
                "to them.",
                Option("topics", stream.topic),
            )
        if stream not in taken:
            taken.append(stream)
            (undecided if usage else optional).append(stream)
        return stream.topic

    offsets_ns = dict(sync.offsets_ns if sync else {})
    offsets_ns |= {topic_of(name): ns for name, ns in matching.offsets_ns.items()}
    encodings = {topic_of(name): text for name, text in matching.encodings.items()}
    on_receive_time = set(map(topic_of, matching.receive_time))
    in_order = (s.topic for s in (reference, *(listed or sensors), *taken) if s in taken)
    topics, may_lack = dict.fromkeys(in_order), {stream.topic for stream in optional}
    if sync and not listed:
        # What the recording did not need for a frame, its reader does not need either.
        may_lack |= {*sync.optional, *(topics.keys() - {sync.reference, *sync.streams})}
    choices = [
        Choice(
            replace(
                _decodable(catalogue, topic, encodings.get(topic)),
                offset_ns=offsets_ns.get(topic, 0),
                optional=topic in may_lack and topic != reference.topic,
            ),
            offsets_ns.get(topic) == 0,
            topic in on_receive_time,
            encodings.get(topic),
            catalogue.streams[topic] in undecided,
        )
        for topic in topics
    ]
    others = [s for s in catalogue.of_kind(*_CAN_SET_FRAMES) if not listed and s not in taken]
    unused = [stream for stream in defaults if stream not in taken and not stream.origin]
    return Selection(choices, unused, [stream for stream in others if stream.origin])


def _sensors(catalogue: Catalogue) -> list[Stream]:
    """Lists every image and cloud topic that is not a copy, a map or a visualisation. For our own
    recordings it adds the IMU, GNSS and odometry topics that are known to share their clock."""
    sync = catalogue.sidecar.sync if catalogue.sidecar else None
    return [
        stream
        for stream in catalogue.of_kind(*SENSOR_KINDS)
        if stream.origin not in (Origin.COPY, *NO_SENSOR)
        if stream.kind in _CAN_SET_FRAMES
        or catalogue.is_simulated
        or (sync and stream.topic in sync.streams)
    ]


def _imus_on_its_clock(catalogue: Catalogue, reference: Stream, matching: Matching) -> list[Stream]:
    """Lists the IMUs whose stamps are valid and on the reference's clock, so that adding them by
    default cannot make the job fail."""
    topics = catalogue.bag.topics
    if any(abs(ns) > SAME_CLOCK_NS for ns in matching.offsets_ns.values()):
        return []
    return [
        imu
        for imu in catalogue.of_role(Role.IMU)
        if imu.topic not in catalogue.undecodable
        if len(topics[imu.topic]) and len(topics[reference.topic])
        if not clocks.stamp_fault(topics[imu.topic].timing)
        if abs(clocks.offset_ns(topics[imu.topic].timing, topics[reference.topic].timing))
        <= SAME_CLOCK_NS
    ]


def threshold_ns(catalogue: Catalogue, matching: Matching) -> int:
    """Returns how far apart two timestamps may be and still be paired. The threshold is the user's,
    or else the recording's, or else the default."""
    if matching.threshold_ns is not None:
        return matching.threshold_ns
    sidecar = catalogue.sidecar
    return sidecar.sync.threshold_ns if sidecar else DEFAULT_THRESHOLD_NS


def _reference(
    catalogue: Catalogue, matching: Matching, streams: list[Stream], cameras: list[Stream]
) -> Stream:
    if matching.reference is not None:
        named = _usable(catalogue, matching.reference, streams if matching.topics else ())
        if named.kind not in _CAN_SET_FRAMES:
            raise BadInputError(f"{named} cannot be the reference; {_sensors_of(catalogue.bag)}.")
        return named
    sensors = [stream for stream in streams if stream.kind in _CAN_SET_FRAMES]
    lidars = [stream for stream in sensors if stream.role is Role.LIDAR]
    recorded = catalogue.sidecar and catalogue.streams.get(catalogue.sidecar.sync.reference)
    is_usable = recorded and recorded.kind in _CAN_SET_FRAMES and recorded.origin not in NO_SENSOR
    if recorded and is_usable and (recorded in sensors or not lidars):
        return recorded
    lidars = lidars or candidates(catalogue.streams.values(), Role.LIDAR)
    packets = [note for note in catalogue.unread.values() if note.code == "packets-only"]
    if packets and not lidars and not matching.topics:
        raise BadInputError(packets[0].sentence)
    if not (lidars or sensors):
        aside = (note.sentence for note in set_aside_notes(catalogue.streams.values()))
        unread = " ".join([catalogue.unread_sentences, *aside]).rstrip()
        raise BadInputError(
            f"There is nothing to synchronise: {_sensors_of(catalogue.bag)}.{unread}"
        )
    if on_vehicle := [s for s in (*lidars, *sensors) if not is_fixed(s, catalogue.sidecar)]:
        lidars, sensors = ([s for s in found if s in on_vehicle] for found in (lidars, sensors))
    return default_reference(lidars or cameras[:1] or sensors)


def _usable(
    catalogue: Catalogue, name: str, chosen: Sequence[Stream] = (), of_kind: Kind | None = None
) -> Stream:
    """Returns the stream that a user's name refers to, preferring one in `chosen`. Raises
    BadInputError if its topic cannot be synchronised, as when it is empty or is no sensor's."""
    bag = catalogue.bag
    if topic := bag.topics.get(name, bag.topics.get(f"/{name}")):
        kind = catalogue.streams[topic.name].kind if len(topic) else topic.kind
        if kind not in SENSOR_KINDS and carried_kind(topic):
            raise BadInputError((catalogue.unread.get(topic.name) or unread_note(topic)).sentence)
        if kind not in SENSOR_KINDS:
            raise BadInputError(
                f"{topic.name} is a {topic.type}; choose an image, cloud, IMU, GNSS or odometry."
            )
        if not len(topic):
            raise BadInputError(f"{topic.name} has no messages in {bag.path}; leave it out.")
    named = streams_named(catalogue.streams.values(), name, of_kind)
    among = [stream for stream in named if stream in chosen] or catalogue.streams.values()
    return find_stream(among, name, of_kind)


def _decodable(catalogue: Catalogue, topic: str, encoding: str | None) -> Stream:
    """Returns a topic's stream, or raises BadInputError before any work if it does not decode."""
    stream, problem = catalogue.streams[topic], catalogue.undecodable.get(topic)
    if encoding and stream.type != cdr.IMAGE:
        raise BadInputError(
            f"{topic} is not a raw image topic; an encoding can be set only for sensor_msgs/Image."
        )
    if encoding:
        try:
            return catalogue.describe(stream.name, catalogue.bag.topics[topic], encoding)
        except DecodeError as error:
            problem = error
    if problem:
        raise BadInputError(
            f"Cannot decode {topic}: {problem}; or choose other topics.",
            *problem.options,
            Option("topics"),
        )
    return stream


def _sensors_of(bag: Bag) -> str:
    if sensors := bag.of_kind(*_CAN_SET_FRAMES):
        return f"the images and clouds of {bag.path} are on {', '.join(t.name for t in sensors)}"
    others = ", ".join(name for name, topic in bag.topics.items() if len(topic))
    damage = "".join(f"; {loss}" for loss in bag.losses)
    found = f"no image or cloud, only {others}" if others else "no messages"
    return f"{bag.path} has {found}{damage}"
