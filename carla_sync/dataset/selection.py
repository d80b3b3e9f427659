"""Which topics of a bag are matched, and to which reference."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

from carla_sync.bags.bag import Bag, Topic
from carla_sync.errors import BadInputError
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.clouds import decode_cloud, is_radar
from carla_sync.messages.kinds import Kind, packet_decoder
from carla_sync.messages.point_times import SHARE_OF_SWEEP

DEFAULT_THRESHOLD_NS = 50_000_000
_SENSORS = (Kind.IMAGE, Kind.CLOUD)


@dataclass(frozen=True)
class Matching:
    """The options of `unpack` that decide the frames. Topics may lack the leading slash."""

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
    # From the reference's first message.
    start_ns: int = 0
    end_ns: int | None = None
    every: int = 1

    def __post_init__(self) -> None:
        require_choice("sweep_instant", self.sweep_instant, SHARE_OF_SWEEP)
        for name in ("topics", "optional", "receive_time"):
            if isinstance(topic := getattr(self, name), str):
                raise BadInputError(f"{name} takes a list of topics, as in [{topic!r}].")
        for name, least in (("threshold_ns", 0), ("start_ns", 0), ("end_ns", 0), ("every", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise BadInputError(f"{name} takes an integer, {least} or more; got {value!r}.")
        if not all(isinstance(ns, Integral) for ns in self.offsets_ns.values()):
            raise BadInputError(f"offsets_ns takes integer nanoseconds; got {self.offsets_ns!r}.")


def require_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise BadInputError(f"{name} is one of {', '.join(choices)}; got {value!r}.")


class Choice(NamedTuple):
    topic: Topic
    optional: bool
    # None if the user gave none, which differs from 0.
    offset_ns: int | None
    on_receive_time: bool
    encoding: str | None


class Selection(NamedTuple):
    # The reference first.
    choices: list[Choice]
    threshold_ns: int


def select(bag: Bag, matching: Matching) -> Selection:
    recorded = bag.sidecar["sync"] if bag.sidecar else {}
    optional = {_usable(bag, name).name for name in matching.optional}
    topics = [_usable(bag, name) for name in matching.topics] or _default_topics(bag)
    reference = _reference(bag, matching, topics)
    names = dict.fromkeys([reference.name, *(topic.name for topic in topics), *sorted(optional)])
    if not matching.topics:
        # What the recording did not need for a frame, unpacking does not need either.
        needed = {recorded.get("reference"), *recorded.get("streams", ())}
        optional |= {*recorded.get("optional", ()), *(names.keys() - needed if recorded else ())}
    offsets_ns = {_among(bag, names, name): ns for name, ns in matching.offsets_ns.items()}
    encodings = {_among(bag, names, name): text for name, text in matching.encodings.items()}
    on_receive_time = {_among(bag, names, name) for name in matching.receive_time}
    for name in encodings:
        if bag.topics[name].type != cdr.IMAGE:
            raise BadInputError(f"{name} is not a raw image topic; leave out its --encoding.")
    choices = [
        Choice(
            bag.topics[name],
            name in optional and name != reference.name,
            offsets_ns.get(name),
            name in on_receive_time,
            encodings.get(name),
        )
        for name in names
    ]
    default_ns = round(recorded["threshold_ms"] * 1e6) if recorded else DEFAULT_THRESHOLD_NS
    return Selection(
        choices, default_ns if matching.threshold_ns is None else matching.threshold_ns
    )


def lidars(bag: Bag, topics: Iterable[Topic]) -> list[Topic]:
    return [topic for topic in topics if topic.kind is Kind.CLOUD and not _is_radar(bag, topic)]


def packets_advice(topic: Topic) -> str:
    return (
        f"{topic.name} holds raw LiDAR packets, not points; play the bag through "
        f"{packet_decoder(topic.type)} and record its PointCloud2 first."
    )


def _default_topics(bag: Bag) -> list[Topic]:
    """Our own recordings also give the samples that are known to share the sensors' clock."""
    matched = bag.sidecar["sync"]["streams"] if bag.sidecar else ()
    return [
        topic
        for topic in bag.of_kind(*_SENSORS, Kind.SAMPLE)
        if topic.kind in _SENSORS or bag.is_simulated or topic.name in matched
    ]


def _reference(bag: Bag, matching: Matching, topics: list[Topic]) -> Topic:
    if matching.reference is not None:
        if (named := _usable(bag, matching.reference)).kind not in _SENSORS:
            raise BadInputError(f"{named.name} cannot be the reference; {_sensors_of(bag)}.")
        return named
    sensors = [topic for topic in topics if topic.kind in _SENSORS]
    recorded = bag.topics.get(bag.sidecar["sync"]["reference"]) if bag.sidecar else None
    if recorded and recorded.kind in _SENSORS and not lidars(bag, sensors):
        sensors.append(recorded)
    if recorded and recorded.name in (topic.name for topic in sensors):
        return recorded
    candidates = lidars(bag, sensors) or lidars(bag, bag.of_kind(Kind.CLOUD))
    if not candidates and (packets := bag.of_kind(Kind.PACKETS)) and not matching.topics:
        raise BadInputError(packets_advice(max(packets, key=lambda t: "imu" not in t.name)))
    candidates = candidates or sensors
    if not candidates:
        raise BadInputError(f"There is nothing to unpack: {_sensors_of(bag)}.")
    if len(candidates) > 1:
        raise BadInputError(
            "The reference is ambiguous; give --reference with one of "
            f"{', '.join(topic.name for topic in candidates)}."
        )
    return candidates[0]


def _is_radar(bag: Bag, topic: Topic) -> bool:
    try:
        return is_radar(topic.name, decode_cloud(bag.read(topic.name, 0)).points)
    except DecodeError:
        return False


def _find(bag: Bag, name: str) -> Topic:
    for spelling in (name, f"/{name}", name.removeprefix("/")):
        if spelling in bag.topics:
            return bag.topics[spelling]
    raise BadInputError(f"There is no topic {name}: {_sensors_of(bag)}.")


def _usable(bag: Bag, name: str) -> Topic:
    topic = _find(bag, name)
    if topic.kind is Kind.PACKETS:
        raise BadInputError(packets_advice(topic))
    if topic.kind not in (*_SENSORS, Kind.SAMPLE):
        raise BadInputError(
            f"{topic.name} is a {topic.type}; choose image, cloud, IMU, GNSS or odometry topics."
        )
    if not len(topic):
        raise BadInputError(f"{topic.name} has no messages in {bag.path}; leave it out.")
    return topic


def _among(bag: Bag, chosen: Collection[str], name: str) -> str:
    if (found := _find(bag, name).name) not in chosen:
        raise BadInputError(f"An option names {found}, which is not unpacked; add it with --topic.")
    return found


def _sensors_of(bag: Bag) -> str:
    if sensors := bag.of_kind(*_SENSORS):
        return f"the images and clouds of {bag.path} are on {', '.join(t.name for t in sensors)}"
    others = ", ".join(name for name, topic in bag.topics.items() if len(topic))
    damage = "".join(f"; {loss}" for loss in bag.losses)
    found = f"no image or cloud, only {others}" if others else "no messages"
    return f"{bag.path} has {found}{damage}"
