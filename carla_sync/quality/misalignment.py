"""The `misaligned` finding. A few frames are probed, and only suspicion makes it read more."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from carla_sync.bags.reading.bag import Bag, Topic
from carla_sync.datasets.bag_frames import BagFrames
from carla_sync.datasets.pictures import as_bgr, holds_photos
from carla_sync.datasets.projection import Projector
from carla_sync.datasets.selection import Matching
from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.messages.decoding.types import Kind
from carla_sync.quality import watch
from carla_sync.quality.findings import Finding, error, warning

_PROBES, _MOST_SUSPECTS = 6, 3


def misalignments(bag: Bag, reference: Topic, start_ns: int) -> Iterator[Finding]:
    images = [topic.name for topic in bag.of_kind(Kind.IMAGE)]
    is_calibrated = bag.of_kind(Kind.INTRINSICS) and bag.of_kind(Kind.TRANSFORMS)
    if reference.kind is not Kind.CLOUD or not images or not is_calibrated:
        return
    try:
        frames = BagFrames(bag, Matching(reference.name, images, optional=images))
        projector = Projector(frames)
    except CarlaSyncError:
        return  # other findings say why nothing pairs
    for name, stream in projector.cameras.items():
        if holds_photos(stream) and (found := _Camera(frames, projector, name).finding(start_ns)):
            yield found


class _Camera:
    """Frames go by their place among those that have this camera."""

    def __init__(self, frames: BagFrames, projector: Projector, name: str) -> None:
        self._frames, self._projector, self._name = frames, projector, name
        self._indices = [i for i in range(len(frames)) if name in frames.messages(i)]
        self._check = lru_cache(_PROBES + watch.WINDOW)(self._load)

    def finding(self, start_ns: int) -> Finding | None:
        if len(self._indices) < watch.WINDOW:
            return None
        probes = np.unique(np.linspace(0, len(self._indices) - 1, _PROBES).astype(int)).tolist()
        checks = ((place, self._check(place)) for place in probes)
        suspects = [place for place, one in checks if one and watch.find_peak([one]).is_elsewhere]
        # A knock lasts, so the latest suspects are the likeliest.
        for suspect in suspects[::-1][:_MOST_SUSPECTS]:
            if (health := self._watched(suspect)).peak:
                first = self._first_bad([p for p in probes if p <= suspect], health.peak.turn)
                return self._describe(health, first, start_ns)
        return None

    def _watched(self, place: int) -> watch.Health:
        """What the monitor would say of the frames from here on, or of the last ones."""
        frames = (self._frames[index] for index in self._indices[max(place - 10, 0) : place + 10])
        stamps_ns = [frame.captures[self._frames.reference].stamp_ns or 0 for frame in frames]
        period_ns = max(float(np.median(np.diff(stamps_ns))), 1)
        widest = (len(self._indices) - 1) // (watch.WINDOW - 1)
        step = min(max(round(watch.EVERY_NS / period_ns), 1), widest)
        places = [*range(place, len(self._indices), step), *range(place - step, -1, -step)]
        checks = islice(filter(None, map(self._check, places[: 2 * watch.WINDOW])), watch.WINDOW)
        watcher = watch.Watch()
        for one in sorted(checks, key=lambda one: one.stamp_ns):
            watcher.add(one)
        return watcher.health

    def _first_bad(self, probes: list[int], turn: Array) -> int:
        def gain(place: int) -> float:
            # A frame with too few edges goes with the next, so doubt moves the start earlier.
            following = range(place, min(place + watch.WINDOW, len(self._indices)))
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
        figures = health.figures() | {"at_s": at_s}
        is_one_instant = health.since_ns == frames[index].captures[frames.reference].stamp_ns
        if self._projector.tree.track or is_one_instant:
            return error("misaligned", stream.topic, message, **figures)
        message += " The bag has no poses, so motion between sweep and exposure may be the cause."
        return warning("misaligned", stream.topic, message, **figures)

    def _load(self, place: int) -> watch.Check | None:
        frame, projector = self._frames[self._indices[place]], self._projector
        try:
            lens, pose, _ = projector.view(frame, self._name)
            sweep, image = projector.sweep(frame), projector.image(frame, self._name)
        except (CarlaSyncError, NoPose):
            return None
        return watch.check(sweep.time_ns or 0, sweep, as_bgr(image), lens, pose)
