"""Supplies the recorder's messages from a simulated run or from a real drive. The two differ in
when they start and end, and in each message's log time."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr, ros_bridge, topics
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.flow_control import Follower
from carla_sync.nodes.live_topics import Arrival, LiveTopics
from carla_sync.recording.live import ArrivalLog, LiveRecording
from carla_sync.recording.plan import LiveRequest, PlannedTopic, RunPlan, RunReport, StoragePlan
from carla_sync.recording.sidecar import RunSetup, Sidecar
from carla_sync.recording.tick_order import TickOrder
from carla_sync.recording.writer import Pauses

# After a simulated run, a user's node gets this long to publish its answer to the last frame.
_LAST_ANSWER_S = 1.0


class Logged(NamedTuple):
    arrival: Arrival
    log_time_ns: int
    is_paused: bool


class Source(ABC):
    """Supplies the recorder with messages. `live` holds the subscriptions to other nodes' topics,
    whose publishers do not slow down for the recorder as a simulated run does."""

    plan: RunPlan

    def __init__(self, node: BaseNode, pauses: Pauses) -> None:
        self._node, self._pauses = node, pauses
        self.live: LiveTopics | None = None
        # How far into the recording it ended.
        self._end_ns = 0

    @abstractmethod
    def start(self) -> bool:
        """Waits for the topics and sets `plan`. Returns False if there is nothing to record."""

    @abstractmethod
    def messages(self, log: ArrivalLog) -> Iterator[Logged]:
        """Spins the node, and yields each message in the order in which it is to be stored."""

    @abstractmethod
    def fail(self, reason: str) -> None:
        """Ends the recording as failed."""

    @abstractmethod
    def _final_report(self) -> RunReport:
        """Says how the recording ended, once `messages` has run out."""

    def add_new_topics(self, recording: LiveRecording, system_ns: int) -> None:
        """Adds the live topics that have appeared to the recording."""
        if (live := self.live) and len(recording.log.topics) < len(live.subscribers):
            for name, subscriber in live.subscribers.items():
                if name not in recording.log.topics:
                    latched = live.is_latched(name)
                    topic = PlannedTopic(name=name, type=subscriber.type, latched=latched)
                    recording.add_live_topic(topic, system_ns - subscriber.subscribed_ns)

    def finish(self, recording: LiveRecording) -> Sidecar:
        try:
            self.add_new_topics(recording, time.time_ns())
        except CarlaSyncError as error:
            self.fail(str(error))
        report = self._final_report()
        if self._pauses.spans:
            report.about.pauses = self._pauses.spans
        if self.live is None:
            return recording.close(report)
        report.about.skipped_topics = self.live.skipped()
        return recording.finish(report, self._end_ns, self.live.lost())


class SimulatedRun(Source):
    """Supplies a simulated run's messages tick by tick, and acknowledges them to our bridge node.
    Other nodes' topics that match the `extra` pattern are logged at the tick in which they
    arrive."""

    def __init__(
        self, node: BaseNode, follower: Follower, request: LiveRequest, pauses: Pauses
    ) -> None:
        super().__init__(node, pauses)
        self._follower, self._request = follower, request
        self.plan = plan = follower.plan
        self._order: TickOrder[Arrival] = TickOrder(plan)
        self._movable = plan.movable_frames
        self._frames = {sensor.frame_id for sensor in plan.about.sensors.values()} - self._movable
        self._others_transforms: Counter[str] = Counter()
        self._has_mounts = False
        self._failure: str | None = None

    def start(self) -> bool:
        if (subscribers := self._follower.subscribe(self.plan.topics)) is None:
            return False
        for topic in self.plan.topics:
            subscribers[topic.name].registerCallback(partial(self._receive, topic))
        if extra := self._request.extra:
            ours = {*subscribers, *(one.sub.topic_name for one in subscribers.values())}
            self.live = LiveTopics(
                self._node,
                self._request,
                considers=lambda topic: topic not in ours and bool(extra.search(topic)),
            )
        return True

    def messages(self, log: ArrivalLog) -> Iterator[Logged]:
        while (report := self._follower.spin()) is None:
            yield from self._release()
        self._report = report
        self._follower.leave()
        if self.live:
            self._node.spin_until(lambda: False, _LAST_ANSWER_S)
            if not (self.live.subscribers or self._others_transforms):
                self._node.get_logger().warning(
                    "No other node published a topic that matches the extra parameter."
                )
        yield from self._release(everything=True)
        self._end_ns = log.elapsed_ns(self._order.newest_ns)

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._follower.fail(reason)

    def _final_report(self) -> RunReport:
        report = self._report.failed(self._failure) if self._failure else self._report
        for topic, count in self._others_transforms.items():
            report.sent[topic] = report.sent.get(topic, 0) + count
        return report

    def _release(self, *, everything: bool = False) -> Iterator[Logged]:
        order, pauses = self._order, self._pauses
        for arrival in self.live.take() if self.live else ():
            order.add(arrival.topic, order.newest_ns, arrival)
        for time_ns, arrival in order.release(everything=everything):
            if not self._failure:
                yield Logged(arrival, time_ns, pauses.covers(time_ns))

    def _receive(self, topic: PlannedTopic, data: bytes) -> None:
        name, order = topic.name, self._order
        if topic.type == cdr.TF and not self._is_ours(name, data):
            if self._request.extra and self._request.extra.search(name):
                self._others_transforms[name] += 1
                order.add("", order.newest_ns, Arrival(name, data))
            return
        if topic.type == ros_bridge.STATUS and ros_bridge.is_paused(data):
            return  # it is sent between two ticks, for the nodes that listen live
        self._follower.acknowledge(topic, data)
        self._pauses.follow(self._pauses.wanted.is_set(), order.newest_ns)
        self._has_mounts |= name == topics.TF_STATIC
        order.add_planned(topic, data, Arrival(name, data))

    def _is_ours(self, topic: str, transforms: bytes) -> bool:
        """Says whether a tf message came from our bridge node, going by its frame ids. Every node
        shares /tf, and rclpy does not say who sent a message."""
        with suppress(*cdr.MALFORMED):
            message = cdr.deserialise(transforms, cdr.TF)
            links = {(link.header.frame_id, link.child_frame_id) for link in message.transforms}
            if topic == topics.TF:
                others = {link for link in links if link[1] not in self._movable}
                return others == {(topics.MAP_FRAME, self.plan.ego)}
            is_first = not self._has_mounts
            has_mounts = any(parent in (self.plan.ego, topics.MAP_FRAME) for parent, _ in links)
            has_mounts = has_mounts if self._frames else not links
            return is_first and has_mounts and self._frames <= {child for _, child in links}
        return False


class LiveDrive(Source):
    """Gives other nodes' topics as they arrive, until the node is stopped or the duration is over.
    The first messages are held in memory, so that no folder is left behind if the user's choice of
    topics turns out to be invalid."""

    live: LiveTopics

    def __init__(
        self,
        node: BaseNode,
        live: LiveTopics,
        storage: StoragePlan,
        duration_s: float,
        pauses: Pauses,
    ) -> None:
        super().__init__(node, pauses)
        self.live, self._storage = live, storage
        self._duration_ns = round(duration_s * 1e9)
        # Each message that is not stored yet, and whether it came during a pause.
        self._held: list[tuple[Arrival, bool]] = []
        self._report = RunReport(status="complete")

    def start(self) -> bool:
        """Waits for the sensors to appear, and sets `plan`. Returns False if the node is stopped
        before any message has come, unless the user named a topic that is still missing."""
        live = self.live
        while self._take() and not live.has_started:
            self._node.spin_once()
        live.settle()
        is_history = live.history_among([arrival for arrival, _ in self._held])
        self._held = [held for held, drop in zip(self._held, is_history, strict=True) if not drop]
        about = RunSetup(simulator=None, carla_version=None)
        self.plan = RunPlan(topics=[], sync=live.selection.plan, storage=self._storage, about=about)
        return bool(self._held or live.selection.missing())

    def messages(self, log: ArrivalLog) -> Iterator[Logged]:
        live = self.live
        yield from self._release(log)
        while self._take() and not self._is_over(log, live.now_ns()):
            yield from self._release(log)
            self._node.spin_once()
        has_failed = self._report.status == "failed"
        end_ns = log.elapsed_ns(log.newest_ns if has_failed else live.now_ns())
        self._end_ns = min(end_ns, self._duration_ns or end_ns)
        if end_ns < self._duration_ns and not has_failed:
            self._report = RunReport(status="interrupted", reason="It was stopped on request.")
        live.drain()
        self._take()
        yield from self._release(log)

    def add_new_topics(self, recording: LiveRecording, system_ns: int) -> None:
        """Adds the topics that have appeared to the recording. A new sensor is also synchronised
        with the others, and may become the reference."""
        super().add_new_topics(recording, system_ns)
        recording.replan(self.live.selection.plan)

    def fail(self, reason: str) -> None:
        self._report = self._report.failed(reason)

    def _final_report(self) -> RunReport:
        report, selection = self._report, self.live.selection
        report.about.use_sim_time = self.live.use_sim_time
        if missing := selection.missing():
            report.about.missing_topics = missing
            report = report.failed(
                f"Nothing came on {', '.join(missing)}; check the name with `ros2 topic list`, "
                "and that the driver is running."
            )
        if not selection.plan.reference:
            report = report.failed(
                "No image or point cloud came, so nothing could be synchronised."
            )
        return report

    def _take(self) -> bool:
        """Buffers the messages that have arrived, and says whether recording should continue."""
        self.live.remind()
        is_paused = self._pauses.wanted.is_set()
        self._held += [(arrival, is_paused) for arrival in self.live.take()]
        return not self._node.stop.is_set() and self._report.status != "failed"

    def _is_over(self, log: ArrivalLog, now_ns: int) -> bool:
        return 0 < self._duration_ns <= log.elapsed_ns(now_ns)

    def _release(self, log: ArrivalLog) -> Iterator[Logged]:
        # With no /clock yet, a message that has no stamp waits for one that has.
        times_ns = (self.live.time_of(arrival) for arrival, _ in self._held)
        time_ns = next(filter(None, times_ns), log.newest_ns)
        if not (time_ns or self._node.stop.is_set()):
            return
        held, self._held = self._held, []
        for arrival, is_paused in held:
            time_ns = self.live.time_of(arrival) or time_ns
            if self._is_over(log, time_ns) or self._report.status == "failed":
                return
            self._pauses.follow(is_paused, log.newest_ns)
            yield Logged(arrival, time_ns, is_paused)
