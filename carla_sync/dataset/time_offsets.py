"""Works out which streams an extrinsics file's time offset applies to, and by how much."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.catalogue import Catalogue
from carla_sync.dataset.streams import Origin, Role, Stream, streams_named
from carla_sync.errors import Note, Option
from carla_sync.messages.kinds import Kind
from carla_sync.sync import clocks
from carla_sync.sync.clocks import SAME_CLOCK_NS

# How far the first stream's stamps are ahead of the second's, or None if nothing shows it.
ClockGap = Callable[[Stream, Stream], int | None]


class TimeOffset(NamedTuple):
    """Holds the time offset from one extrinsics file, and the sensors that it is for."""

    path: Path
    # Added to the stamps that the sensor's driver gave, this puts them on the LiDAR's clock.
    offset_ns: int
    role: Role
    # What the file calls the two sensors, if it names them.
    sensor: str = ""
    lidar: str = ""
    # The sensors that the user chose. The file is for those, unless it names another.
    chosen: Sequence[str] = ()


def named_in_file(streams: Iterable[Stream], name: str) -> list[Stream]:
    """Finds the streams that a name in an extrinsics file refers to. The name can be a tf frame, a
    stream's name, or a topic without its first slash."""
    return [s for s in streams if name and name in (s.name, s.frame_id, s.topic.removeprefix("/"))]


def offsets_to_apply(
    files: Iterable[TimeOffset],
    known: Collection[Stream],
    used: Sequence[Stream],
    given: Collection[str],
    ahead_ns: ClockGap,
) -> tuple[dict[str, int], list[Note]]:
    """Returns the total time offset of each stream that an extrinsics file applies to, by the
    stream's name, and notes on what was applied. `known` are all of the source's streams, `used`
    those of the job, and `given` those with the user's own offset."""
    offsets_ns, notes = dict[str, int](), []
    # A LiDAR is moved before the sensors that were calibrated against it.
    for file in sorted(files, key=lambda file: file.role is not Role.LIDAR):
        meant = {stream.name for stream in _sensors_of(file, known)}
        clouds = [s for s in used if s.kind is Kind.CLOUD and s.name not in meant]
        lidars = named_in_file(clouds, file.lidar) or [s for s in clouds if s.role is Role.LIDAR]
        if not (lidar := next(iter(lidars or clouds), None)):
            continue
        for sensor in (stream for stream in used if stream.name in meant):
            left_ns = file.offset_ns - (sensor.rewritten_ns - lidar.rewritten_ns)
            gap_ns = ahead_ns(sensor, lidar)
            # A file that is seconds off was made before the clocks were synchronised.
            parts_clocks = gap_ns is not None and (
                abs(gap_ns + sensor.offset_ns - lidar.offset_ns)
                <= SAME_CLOCK_NS
                < abs(gap_ns + left_ns)
            )
            subject = f"The time offset in {file.path}"
            if sensor.name in given or lidar.name in given:
                sentence = f"{subject} is not applied to {sensor}, as another offset was given."
            elif parts_clocks or (file.offset_ns and not left_ns):
                sentence = (
                    f"{subject} is not applied, as the stamps of {sensor} already include it."
                )
                if not parts_clocks:
                    offsets_ns[sensor.name] = offsets_ns.get(lidar.name, lidar.offset_ns)
            else:
                offsets_ns[sensor.name] = left_ns + offsets_ns.get(lidar.name, lidar.offset_ns)
                sentence = f"{subject} adds {left_ns / 1e6:g} ms to the stamps of {sensor}."
            notes.append(Note("time-offset", sentence, (Option("offsets_ns"),)))
    return offsets_ns, notes


def offsets_in_bag(
    files: Iterable[TimeOffset], catalogue: Catalogue, used: Sequence[Stream], given: Iterable[str]
) -> tuple[dict[str, int], list[Note]]:
    """Calls `offsets_to_apply` for a bag, whose clocks are compared by receive time. `given` holds
    the names as the user typed them."""
    known = catalogue.streams.values()

    def ahead_ns(one: Stream, other: Stream) -> int | None:
        topics = [catalogue.bag.topics[stream.topic] for stream in (one, other)]
        if all(np.array_equal(topic.receive_ns, topic.timing.stamps_ns) for topic in topics):
            return None  # a converter copied the stamps into the receive times
        return clocks.offset_ns(*(topic.timing for topic in topics))

    names = {stream.name for name in given for stream in streams_named(known, name)}
    return offsets_to_apply(files, known, used, names, ahead_ns)


def _sensors_of(file: TimeOffset, known: Collection[Stream]) -> list[Stream]:
    is_camera = file.role is Role.COLOUR
    alike = [s for s in known if (s.kind is Kind.IMAGE if is_camera else s.role is file.role)]
    chosen = [stream for name in file.chosen for stream in streams_named(alike, name)]
    named = named_in_file(alike, file.sensor) or chosen or streams_named(alike, file.sensor)
    meant = named or [stream for stream in alike if stream.role is file.role] or alike
    # A compressed or rectified copy of a sensor's data has that sensor's stamps.
    sensors = set(map(_main_topics, meant))
    return [stream for stream in alike if _main_topics(stream) in sensors]


def _main_topics(stream: Stream) -> tuple[str, ...]:
    return (stream.origin is Origin.COPY and stream.made_from) or (str(stream),)
