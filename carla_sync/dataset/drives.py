"""Groups the bags that show the same drive, which must stay together in either training or
validation."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from carla_sync.bags.bag import LONGEST_RUN_NS, Bag
from carla_sync.bags.bag_files import OpenParts, list_parts
from carla_sync.bags.window import CAMERA_LIDAR_KINDS
from carla_sync.dataset.driven_paths import PathOverlap, read_path, simulated_world
from carla_sync.dataset.sources.folder_frames import FolderFrames, is_unpacked_folder
from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.transforms import Array
from carla_sync.recording.sidecar import Sidecar, find_sidecar

# A recorder that splits its output opens the next file within this.
_SPLIT_GAP_NS = 1_000_000_000
# The year 2001. An earlier time counts from a boot, or from a simulation's start.
_FIRST_DATE_NS = 10**18
# This many of each sensor's last messages are compared, as a second recorder may drop some.
_LAST_MESSAGES = 5
# These are shares of a path's length. Drives that only cross at a junction overlap by less.
SOME_SHARE, _MOST_SHARE = 0.1, 0.5


class Drives:
    """Groups bags into drives. A bag is identified by its index in `bags`."""

    def __init__(self, bags: Sequence[Path], share: float) -> None:
        """Groups the bags. `share` is the fraction of the data for validation, and if it is 0 no
        path is read."""
        sidecars = [find_sidecar(bag) for bag in bags]
        self._simulated = {n: s for n, s in enumerate(sidecars) if s and s.is_simulated}
        # For each bag, this is the index of the first bag of its drive.
        self._firsts = _known_drives(bags, self._simulated)
        self._known = self._firsts.copy()
        worlds = [
            simulated_world(self._simulated[n]) if n in self._simulated else ""
            for n in range(len(bags))
        ]
        drives_in = Counter(world for world, _ in set(zip(worlds, self._known, strict=True)))
        # A bag takes time to read, and one that is alone in its world overlaps nothing.
        wanted = [share > 0 and drives_in[world] > 1 for world in worlds]
        paths = [
            read_path(bag) if is_wanted else None
            for bag, is_wanted in zip(bags, wanted, strict=True)
        ]
        self._overlap = PathOverlap(paths)
        # Two paths can be compared if their entries here are equal. Different towns never overlap.
        self._measures = [
            "simulated" if world and (path or not is_wanted) else path and path.world
            for world, path, is_wanted in zip(worlds, paths, wanted, strict=True)
        ]
        self._join_by_paths(share)

    @property
    def groups(self) -> list[list[int]]:
        """Lists the bags of each drive, in order of appearance."""
        return [np.flatnonzero(self._firsts == first).tolist() for first in np.unique(self._firsts)]

    def best_for_validation(self) -> list[list[int]]:
        """Lists the drives in order of preference for validation, the last drive first. Those that
        would leave little for training, or share streets with another, come after the rest."""

        def drawbacks(bags: list[int]) -> tuple[bool, bool]:
            joined = len(set(self._known[bags]))
            is_most = joined > 1 and 2 * joined > len(set(self._known))
            shares = np.delete(self._overlap.shares[bags], bags, axis=1)
            return is_most, bool((shares >= SOME_SHARE).any())

        return sorted(self.groups, key=lambda bags: (*drawbacks(bags), -bags[0]))

    def overlap(self, bags: Sequence[int], others: Sequence[int]) -> float | None:
        """Returns the share of these bags' paths that the others drove too. Returns None if no
        overlap is found but some of the paths are unknown or cannot be compared."""
        share = self._overlap.share_near(bags, others)
        measures = {self._measures[number] for number in (*bags, *others)}
        return share if share or (len(measures) == 1 and None not in measures) else None

    def _join_by_paths(self, share: float) -> None:
        """Merges the drives whose paths overlap, the most similar first.

        In a small town every path overlaps some other, so merging them all would leave no
        validation set. A merge is therefore refused if the group would exceed the fraction of the
        data that is meant for training, unless its paths are nearly the same.
        """
        shares, firsts = self._overlap.shares, self._firsts
        pairs = np.argwhere(np.triu((shares >= SOME_SHARE) | self._overlap.start_together, 1))
        most = (1 - share) * len(set(self._known))
        refused = set()
        for pair in pairs[np.argsort(-shares[tuple(pairs.T)], kind="stable")]:
            first, other = sorted(firsts[pair].tolist())
            if first == other or (first, other) in refused:
                continue
            ours, theirs = firsts == first, firsts == other
            is_one_route = shares[np.ix_(ours, theirs)].min() >= _MOST_SHARE
            if is_one_route or len(set(self._known[ours | theirs])) <= most + 1e-9:
                firsts[theirs] = first
            else:
                refused.add((first, other))


def _known_drives(bags: Sequence[Path], simulated: Mapping[int, Sidecar]) -> Array:
    """Returns, for each bag, the index of the first bag with the same simulated route, or from the
    same real recording session."""
    firsts, ways = np.arange(len(bags)), dict[str, int]()
    for number, sidecar in simulated.items():
        firsts[number] = ways.setdefault(_route_key(sidecar), number)
    real = [(number, _RealBag(bag)) for number, bag in enumerate(bags) if number not in simulated]
    for (number, one), (other_number, other) in combinations(real, 2):
        first, later = sorted(firsts[[number, other_number]])
        if first != later and _is_one_drive(one, other):
            firsts[firsts == later] = first
    return firsts


def _route_key(sidecar: Sidecar) -> str:
    """Returns a key that is equal for simulated runs on the same route, whatever their weather and
    traffic."""
    scenario = sidecar.rig.get("scenario", {})
    way = scenario.get("route") or [sidecar.seed, scenario.get("spawn_point")]
    # The built-in street is one short ring.
    way = None if sidecar.simulator == "builtin" else way
    return json.dumps([simulated_world(sidecar), way], sort_keys=True)


class _RealBag:
    """Reads the time span and message hashes that show whether two real bags are of one drive. Read
    errors are reported later, when the bag is exported."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def span_ns(self) -> tuple[int, int] | None:
        """Returns the first and last receive times, without outliers such as a time of zero."""
        with suppress(CarlaSyncError, OSError):
            if is_unpacked_folder(self.path):
                line = next(iter(FolderFrames(self.path).timelines.values()))
                return (int(line.keys_ns[0]), int(line.keys_ns[-1])) if line.has_stamps else None
            if len(times_ns := np.sort(self._indexed_times_ns() or self._receive_times_ns())):
                own_ns = times_ns[abs(times_ns - times_ns[len(times_ns) // 2]) < LONGEST_RUN_NS]
                return int(own_ns[0]), int(own_ns[-1])
        return None

    @cached_property
    def digests(self) -> list[list[int]]:
        """Returns a hash of each message, stamp included, for each camera and LiDAR topic."""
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
    """Says whether one bag starts where the other ends, or both were recorded at once."""
    if not (one.span_ns and other.span_ns):
        return False
    (start_ns, end_ns), (next_ns, _) = sorted([one.span_ns, other.span_ns])
    if abs(next_ns - end_ns) < min(_SPLIT_GAP_NS, (end_ns - start_ns) / 2):
        return True
    if next_ns > end_ns:
        return False
    # Clocks that start at zero overlap whatever was recorded.
    return next_ns >= _FIRST_DATE_NS or one.holds_the_end_of(other) or other.holds_the_end_of(one)
