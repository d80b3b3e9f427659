"""The `Matching` options, and the topics and the reference that they select in a bag."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

from carla_sync.bags.bag import Bag
from carla_sync.bags.window import Window
from carla_sync.dataset.catalogue import (
    SENSOR_KINDS,
    Catalogue,
    Role,
    Stream,
    default_reference,
    find_stream,
)
from carla_sync.dataset.transforms.buffer import FrameChoice
from carla_sync.dataset.unread import stands_for, unread_note
from carla_sync.errors import BadInputError, Option
from carla_sync.messages import cdr
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.kinds import Kind
from carla_sync.messages.point_times import SHARE_OF_SWEEP

DEFAULT_THRESHOLD_NS = 50_000_000
_CAN_SET_FRAMES = (Kind.IMAGE, Kind.CLOUD)


@dataclass(frozen=True)
class Matching:
    """What decides a bag's frames. A sensor goes by its name, its topic or its id."""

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
    # The vehicle's frame and the world's. By default they are found from how the links move.
    base_frame: str | None = None
    world_frame: str | None = None

    @property
    def window(self) -> Window | None:
        """The part of a bag that has to be read."""
        if not self.start_ns and self.end_ns is None:
            return None
        reach_ns = (self.threshold_ns or 0) + max(map(abs, self.offsets_ns.values()), default=0)
        return Window(self.start_ns, self.end_ns, reach_ns)

    @property
    def frame_choice(self) -> FrameChoice:
        names = self.base_frame, self.world_frame
        return FrameChoice(*(name and cdr.frame_name(name) for name in names))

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
    """One stream, and how the user wants it matched and decoded."""

    stream: Stream
    # An offset of 0, unlike none, says that the stream's clock is known to be right.
    trusts_clock: bool
    on_receive_time: bool
    encoding: str | None


def select(catalogue: Catalogue, matching: Matching) -> list[Choice]:
    """The reference comes first."""
    sync = catalogue.sidecar.sync if catalogue.sidecar else None
    optional = {_usable(catalogue, name).topic for name in matching.optional}
    # Our own recordings also give the samples that are known to share the sensors' clock.
    streams = [_usable(catalogue, name) for name in matching.topics] or [
        stream
        for stream in catalogue.of_kind(*SENSOR_KINDS)
        if stream.kind in _CAN_SET_FRAMES
        or catalogue.is_simulated
        or (sync and stream.topic in sync.streams)
    ]
    reference = _reference(catalogue, matching, streams).topic
    topics = dict.fromkeys([reference, *(stream.topic for stream in streams), *sorted(optional)])
    if sync and not matching.topics:
        # What the recording did not need for a frame, its reader does not need either.
        optional |= {*sync.optional, *(topics.keys() - {sync.reference, *sync.streams})}

    def among(name: str) -> str:
        if (topic := _usable(catalogue, name).topic) not in topics:
            raise BadInputError(
                f"An option names {topic}, which is not matched; add it.", Option("topics", topic)
            )
        return topic

    offsets_ns = dict(sync.offsets_ns if sync else {})
    offsets_ns |= {among(name): ns for name, ns in matching.offsets_ns.items()}
    encodings = {among(name): text for name, text in matching.encodings.items()}
    on_receive_time = set(map(among, matching.receive_time))
    return [
        Choice(
            replace(
                _decodable(catalogue, topic, encodings.get(topic)),
                offset_ns=offsets_ns.get(topic, 0),
                optional=topic in optional and topic != reference,
            ),
            offsets_ns.get(topic) == 0,
            topic in on_receive_time,
            encodings.get(topic),
        )
        for topic in topics
    ]


def threshold_ns(catalogue: Catalogue, matching: Matching) -> int:
    if matching.threshold_ns is not None:
        return matching.threshold_ns
    sidecar = catalogue.sidecar
    return sidecar.sync.threshold_ns if sidecar else DEFAULT_THRESHOLD_NS


def _reference(catalogue: Catalogue, matching: Matching, streams: list[Stream]) -> Stream:
    if matching.reference is not None:
        if (named := _usable(catalogue, matching.reference)).kind not in _CAN_SET_FRAMES:
            raise BadInputError(f"{named} cannot be the reference; {_sensors_of(catalogue.bag)}.")
        return named
    sensors = [stream for stream in streams if stream.kind in _CAN_SET_FRAMES]
    lidars = [stream for stream in sensors if stream.role is Role.LIDAR]
    recorded = catalogue.sidecar and catalogue.streams.get(catalogue.sidecar.sync.reference)
    if recorded and recorded.kind in _CAN_SET_FRAMES and (recorded in sensors or not lidars):
        return recorded
    lidars = lidars or catalogue.of_role(Role.LIDAR)
    packets = [note for note in catalogue.unread.values() if note.code == "packets-only"]
    if packets and not lidars and not matching.topics:
        raise BadInputError(packets[0].sentence)
    if not (lidars or sensors):
        unread = catalogue.unread_sentences
        raise BadInputError(f"There is nothing to match: {_sensors_of(catalogue.bag)}.{unread}")
    return default_reference(lidars or sensors)


def _usable(catalogue: Catalogue, name: str) -> Stream:
    """A topic that the bag has, and that is no sensor's, is refused with the reason."""
    bag = catalogue.bag
    if topic := bag.topics.get(name, bag.topics.get(f"/{name}")):
        kind = catalogue.streams[topic.name].kind if len(topic) else topic.kind
        if kind not in SENSOR_KINDS and stands_for(topic):
            raise BadInputError((catalogue.unread.get(topic.name) or unread_note(topic)).sentence)
        if kind not in SENSOR_KINDS:
            raise BadInputError(
                f"{topic.name} is a {topic.type}; choose an image, cloud, IMU, GNSS or odometry."
            )
        if not len(topic):
            raise BadInputError(f"{topic.name} has no messages in {bag.path}; leave it out.")
    return find_stream(catalogue.streams.values(), name)


def _decodable(catalogue: Catalogue, topic: str, encoding: str | None) -> Stream:
    """A topic that does not decode is refused before any work is done."""
    stream, problem = catalogue.streams[topic], catalogue.undecodable.get(topic)
    if encoding and stream.type != cdr.IMAGE:
        raise BadInputError(f"{topic} is not a raw image topic; give it no encoding.")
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
