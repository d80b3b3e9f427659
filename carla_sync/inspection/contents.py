"""Looks inside the sensors' messages: every cloud, and a spread of the others."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from carla_sync.bags.bag import Bag, Topic
from carla_sync.inspection.clouds import CloudTally
from carla_sync.inspection.findings import Finding, warning
from carla_sync.inspection.tallies import Tally
from carla_sync.messages import cdr, motion, topics
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.images import decode_image
from carla_sync.messages.kinds import Kind

_IN_DEPTH = {Kind.IMAGE: 30, Kind.CLOUD: 30, Kind.SAMPLE: 5000}


class ImageTally(Tally):
    def __init__(self, topic: str, labels: Mapping[str, str], *, has_classes: bool) -> None:
        super().__init__(topic, labels)
        self._has_classes = has_classes
        self._about: dict[str, Any] = {}

    def add(self, payload: Payload, stamp_ns: int, *, in_depth: bool) -> None:
        picture = decode_image(payload)
        pixels = picture.pixels()
        height, width = pixels.shape[:2]
        self._about = {"encoding": picture.encoding, "width": width, "height": height}
        self._add_values("pixels", pixels)
        if self._has_classes and pixels.ndim == 2 and pixels.dtype == np.uint8:
            self._add_classes(pixels[::2, ::2])

    def figures(self) -> dict[str, Any]:
        return super().figures() | self._about


class SampleTally(Tally):
    def __init__(self, topic: str) -> None:
        super().__init__(topic, {})
        self._rows: list[dict[str, float]] = []
        self._imu: list[Payload] = []

    def add(self, payload: Payload, stamp_ns: int, *, in_depth: bool) -> None:
        self._rows.append(motion.decode_sample(payload)[1])
        if payload.type == cdr.IMU and len(self._imu) < 500:
            self._imu.append(payload)

    def figures(self) -> dict[str, Any]:
        rows, self._rows = self._rows, []
        for name in rows[0] if rows else ():
            self._add_values(name, np.array([row[name] for row in rows]))
        return super().figures()

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        if motion.reports_in_g(self._imu):
            message = (
                "Its accelerations are in g, not m/s²; unpack converts them, and for other tools "
                f"multiply by {motion.GRAVITY_M_S2}."
            )
            yield warning("imu-unit", self.topic, message)


def examine(bag: Bag, on_progress: Callable[[float], None]) -> dict[str, Tally]:
    """Reads in recorded order, so that nothing compressed is unpacked twice."""
    sensors = bag.of_kind(*_IN_DEPTH)
    tallies = {topic.name: _tally_for(bag, topic) for topic in sensors}
    visits = []
    for topic in sensors:
        spread = set(np.linspace(0, len(topic) - 1, _IN_DEPTH[topic.kind]).astype(int).tolist())
        numbers = range(len(topic)) if topic.kind is Kind.CLOUD else spread
        visits += [(int(topic.arrival_ns[n]), topic.name, n, n in spread) for n in numbers]
    for done, (_, name, number, in_depth) in enumerate(sorted(visits)):
        tally, stamp_ns = tallies[name], int(bag.topics[name].timing.stamps_ns[number])
        tally.examined += 1
        try:
            tally.add(bag.read(name, number), stamp_ns, in_depth=in_depth)
        except DecodeError as problem:
            tally.undecodable += 1
            tally.problem = tally.problem or str(problem)
        on_progress(done / len(visits))
    return tallies


def _tally_for(bag: Bag, topic: Topic) -> Tally:
    own = bag.sidecar or {}
    labels = own.get("labels") or {}
    if topic.kind is Kind.CLOUD:
        sensors = own["rig"]["sensors"] if bag.is_simulated else []
        sweeps = [s.get("sweep") for s in sensors if topics.sensor(s["id"]) == topic.name]
        is_whole = bool(sweeps) and "tick" not in sweeps
        return CloudTally(topic.name, labels, is_simulated=bag.is_simulated, is_whole=is_whole)
    if topic.kind is Kind.SAMPLE:
        return SampleTally(topic.name)
    types = [s["type"] for s in own.get("sensors", {}).values() if s["topic"] == topic.name]
    has_classes = re.search("semantic|seg|label|class", "".join(types) or topic.name.lower())
    return ImageTally(topic.name, labels, has_classes=bool(has_classes))
