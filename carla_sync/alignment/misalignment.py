"""Whether each camera of a bag looks where its calibration says. A few frames are probed, and only
doubt makes it read more."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from carla_sync.alignment import watch
from carla_sync.bags.bag import Bag
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.images import as_bgr, holds_photos
from carla_sync.dataset.projection import Projector, Viewing
from carla_sync.dataset.selection import Matching
from carla_sync.dataset.sweeps import time_ns_of
from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.inspection.findings import Finding, error, warning
from carla_sync.messages.kinds import Kind

_PROBES, _MOST_SUSPECTS = 6, 3


class Mount(NamedTuple):
    # One of the watch's three.
    state: str
    reason: str
    finding: Finding | None = None


def check_mounts(bag: Bag, lidar: str | None, start_ns: int) -> dict[str, Mount]:
    """By image topic, for all but depth and labels."""
    images = [topic.name for topic in bag.of_kind(Kind.IMAGE)]
    if lidar is None:
        return dict.fromkeys(images, _unchecked("The bag has no LiDAR to check it against."))
    mounts = {
        topic: _unchecked(f"Its images do not pair with {lidar}; `carla-sync unpack` says why.")
        for topic in images
        if not _pairs(bag, lidar, topic)
    }
    if paired := [topic for topic in images if topic not in mounts]:
        # All in one, so that the poses are read once.
        frames = BagFrames(bag, Matching(lidar, paired, optional=paired))
        for name, stream in frames.streams.items():
            if stream.kind is Kind.IMAGE and holds_photos(stream):
                mounts[stream.topic] = _check_mount(frames, name, start_ns)
    return {topic: mounts[topic] for topic in images if topic in mounts}


def _unchecked(reason: str) -> Mount:
    return Mount(watch.UNKNOWN, reason)


def _pairs(bag: Bag, lidar: str, image: str) -> bool:
    try:
        BagFrames(bag, Matching(lidar, [image]))
    except CarlaSyncError:
        return False
    return True


def _check_mount(frames: BagFrames, name: str, start_ns: int) -> Mount:
    if frames.streams[name].intrinsics is None:
        return _unchecked("It has no calibrated camera_info.")
    try:
        projector = Projector(frames, Viewing([name]))
    except CarlaSyncError as problem:
        return _unchecked(_cause(problem))
    return _Camera(frames, projector, name).mount(start_ns)


def _cause(problem: CarlaSyncError) -> str:
    """Without the fix, which names the options of other commands."""
    return f"{str(problem).rsplit('; ', 1)[0].rstrip('.')}."


def _health_of(checks: Iterable[watch.Check]) -> watch.Health:
    watcher = watch.Watch()
    for one in sorted(checks, key=lambda one: one.stamp_ns):
        watcher.add(one)
    return watcher.health


class _Camera:
    """Frames go by their place among those that have this camera."""

    def __init__(self, frames: BagFrames, projector: Projector, name: str) -> None:
        self._frames, self._projector, self._name = frames, projector, name
        self._indices = [i for i in range(len(frames)) if name in frames.messages(i)]
        self._check = lru_cache(_PROBES + watch.WINDOW)(self._load)
        # Why a frame could not be loaded, for the first such.
        self._problem = ""

    def mount(self, start_ns: int) -> Mount:
        """Aligned only on evidence: every probe that does not agree is cleared by its window."""
        if (count := len(self._indices)) < watch.WINDOW:
            return _unchecked(f"The check needs {watch.WINDOW} frames, and it is in {count}.")
        probes = np.unique(np.linspace(0, count - 1, _PROBES).astype(int)).tolist()
        checks = {place: one for place in probes if (one := self._check(place))}
        # A knock lasts, so the latest suspects are the likeliest.
        suspects = [p for p in checks if watch.find_peak([checks[p]]).is_elsewhere][::-1]
        suspects += [place for place in probes if place not in checks]
        states = set()
        for until, health in self._examined(suspects[:_MOST_SUSPECTS], checks.values()):
            if health.peak:
                first = self._first_bad([p for p in probes if p <= until], health.peak.turn)
                finding = self._describe(health, first, start_ns)
                return Mount(health.state, finding["message"], finding)
            states.add(health.state)
        if states == {watch.ALIGNED} and len(suspects) <= _MOST_SUSPECTS:
            return Mount(watch.ALIGNED, watch.Health(watch.ALIGNED).describe())
        return _unchecked(self._problem or watch.Health().describe())

    def _examined(
        self, suspects: list[int], probed: Iterable[watch.Check]
    ) -> Iterator[tuple[int, watch.Health]]:
        """Each suspect's window, then the probes together, whose varied views can tell more."""
        yield from ((suspect, self._watched(suspect)) for suspect in suspects)
        yield len(self._indices), _health_of(probed)

    def _watched(self, place: int) -> watch.Health:
        """What the monitor would say of the frames from here on, or of the last ones."""
        frames = (self._frames[index] for index in self._indices[max(place - 10, 0) : place + 10])
        stamps_ns = [frame.captures[self._frames.reference].stamp_ns or 0 for frame in frames]
        # A slow camera's frames come in bursts, which a median would mistake for its rate.
        period_ns = max(float(np.diff(stamps_ns).clip(0, watch.EVERY_NS).mean()), 1)
        widest = (len(self._indices) - 1) // (watch.WINDOW - 1)
        step = min(max(round(watch.EVERY_NS / period_ns), 1), widest)
        places = [*range(place, len(self._indices), step), *range(place - step, -1, -step)]
        checks = filter(None, map(self._check, places[: 2 * watch.WINDOW]))
        return _health_of(islice(checks, watch.WINDOW))

    def _first_bad(self, probes: list[int], turn: Array) -> int:
        def gain(place: int) -> float:
            # A frame with too few edges goes with a later one, so doubt moves the start earlier.
            # The strides double, as a bare stretch may be long.
            strides = range((len(self._indices) - place).bit_length())
            following = (place + 2**power - 1 for power in strides)
            return next((one.gain(turn) for one in filter(None, map(self._check, following))), 0.0)

        run = int(np.cumsum([gain(place) for place in probes[::-1]]).argmax()) + 1
        good, bad = [-1, *probes][-run - 1], probes[-run]
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if gain(middle) > 0 else (middle, bad)
        return bad

    def _describe(self, health: watch.Health, first: int, start_ns: int) -> Finding:
        frames, index = self._frames, self._indices[first]
        stream, number = frames.streams[self._name], frames.messages(index)[self._name]
        topic = frames.bag.topics[stream.topic]
        at_s = round((int(topic.arrival_ns[number]) - start_ns) / 1e9, 3)
        health = health._replace(since_ns=int(topic.timing.stamps_ns[number]))
        message = health.describe(f"from {at_s:.1f} s on" if first else "from the start")
        report = warning if health.uncompensated else error
        return report("misaligned", stream.topic, message, **health.figures(), at_s=at_s)

    def _load(self, place: int) -> watch.Check | None:
        frame, projector = self._frames[self._indices[place]], self._projector
        try:
            view = projector.view(frame, self._name)
            sweep, image = projector.sweep(frame), projector.image(frame, self._name)
        except CarlaSyncError as problem:
            self._problem = self._problem or _cause(problem)
            return None
        except NoPose as problem:
            self._problem = self._problem or f"It has no mount in frame {frame.name}: {problem}."
            return None
        return watch.check(sweep, as_bgr(image), time_ns_of(frame.captures[self._name]), view)
