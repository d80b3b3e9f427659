"""Which bags show one drive, and so belong on one side of the split."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from carla_sync.bags.bag import LONGEST_RUN_NS, Bag
from carla_sync.bags.bag_files import OpenParts, list_parts
from carla_sync.bags.window import CAMERA_LIDAR_KINDS
from carla_sync.errors import CarlaSyncError
from carla_sync.recording.sidecar import Sidecar, find_sidecar

# A recorder that splits its output opens the next file within this.
_SEAM_NS = 1_000_000_000
# The year 2001. An earlier time counts from a boot, or from a simulation's start.
_FIRST_DATE_NS = 10**18
# Of each sensor. A second recorder may have dropped some of them.
_LAST_MESSAGES = 5


def drives_of(bags: Sequence[Path]) -> list[list[Path]]:
    """In order of appearance."""
    sidecars = {bag: find_sidecar(bag) for bag in bags}
    ways = {bag: _way_of(s) for bag, s in sidecars.items() if s and s.is_simulated}
    keys = {bag: ways.get(bag, str(bag)) for bag in bags}
    for one, other in combinations([_RealBag(bag) for bag in bags if bag not in ways], 2):
        old, new = keys[other.path], keys[one.path]
        if old != new and _is_one_drive(one, other):
            keys = {bag: new if key == old else key for bag, key in keys.items()}
    drives: dict[str, list[Path]] = {}
    for bag in bags:
        drives.setdefault(keys[bag], []).append(bag)
    return list(drives.values())


def _way_of(sidecar: Sidecar) -> str:
    """Equal for simulated runs that pass the same places, whatever their weather and traffic."""
    scenario = sidecar.rig.get("scenario", {})
    town = (sidecar.map or "").rpartition("/")[2].removesuffix("_Opt")
    if sidecar.simulator == "builtin":  # the seed makes the street, which is one short ring
        way = [sidecar.seed]
    else:
        way = scenario.get("route") or [sidecar.seed, scenario.get("spawn_point")]
    return json.dumps([sidecar.simulator, town, way], sort_keys=True)


class _RealBag:
    """What cannot be read is passed over here, and reported when the bag is exported."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def span_ns(self) -> tuple[int, int] | None:
        """The first and last receive times, less strays such as a message logged at zero."""
        with suppress(CarlaSyncError, OSError):
            if len(times_ns := np.sort(self._indexed_times_ns() or self._receive_times_ns())):
                own_ns = times_ns[abs(times_ns - times_ns[len(times_ns) // 2]) < LONGEST_RUN_NS]
                return int(own_ns[0]), int(own_ns[-1])
        return None

    @cached_property
    def digests(self) -> list[list[int]]:
        """By camera or LiDAR, one for each message's bytes, which hold its stamp too."""
        with suppress(CarlaSyncError), Bag(self.path) as bag:
            topics = bag.of_kind(*CAMERA_LIDAR_KINDS)
            return [[hash(bytes(m.data)) for m in bag.messages(topic.name)] for topic in topics]
        return []

    def holds_the_end_of(self, other: "_RealBag") -> bool:
        last = {digest for own in other.digests for digest in own[-_LAST_MESSAGES:]}
        return any(not last.isdisjoint(own) for own in self.digests)

    def _indexed_times_ns(self) -> list[int]:
        listing = list_parts(self.path)
        series: dict[str, list[int]] = {}
        for number, path in enumerate(listing.paths):
            series.setdefault(listing.series_of(path), []).append(number)
        with closing(OpenParts(listing.paths)) as parts:
            indexes = [parts[n].index() for own in series.values() for n in {own[0], own[-1]}]
        blocks = [block for index in indexes if index for block in index.blocks]
        return [ns for b in blocks for ns in (b.start_ns, b.end_ns)] if all(indexes) else []

    def _receive_times_ns(self) -> list[int]:
        with Bag(self.path) as bag:
            return [ns for topic in bag.topics.values() for ns in topic.receive_ns.tolist()]


def _is_one_drive(one: _RealBag, other: _RealBag) -> bool:
    """Whether one goes on where the other ends, or they were recorded at the same time."""
    if not (one.span_ns and other.span_ns):
        return False
    (start_ns, end_ns), (next_ns, _) = sorted([one.span_ns, other.span_ns])
    if abs(next_ns - end_ns) < min(_SEAM_NS, (end_ns - start_ns) / 2):
        return True
    if next_ns > end_ns:
        return False
    # Clocks that start at zero overlap whatever was recorded.
    return next_ns >= _FIRST_DATE_NS or one.holds_the_end_of(other) or other.holds_the_end_of(one)
