"""The recorder's work on live topics. It needs no other node, so it outlives any of them."""

import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.live_topics import Arrival, Feed, LiveTopics
from carla_sync.nodes.recording_parameters import RecordingParameters
from carla_sync.recording.live import LiveRecording
from carla_sync.recording.plan import PlannedTopic, RunPlan, RunReport
from carla_sync.recording.sidecar import RunFigures, RunSetup, Sidecar
from carla_sync.recording.split_bag import OpenStorage
from carla_sync.recording.writer import Pauses


class _Held(NamedTuple):
    arrival: Arrival
    is_paused: bool


class LiveRecorder:
    """Holds the first moments in memory, so that a request that is refused leaves no folder."""

    def __init__(self, node: BaseNode, parameters: RecordingParameters, pauses: Pauses) -> None:
        self._node, self._parameters, self._pauses = node, parameters, pauses
        self._live = LiveTopics(node, parameters.request)
        self._held: list[_Held] = []
        self._streaming: set[str] = set()

    def record(self, folder: Path, duration_s: float, open_storage: OpenStorage) -> Sidecar | None:
        """Until it is stopped, or `duration_s` after the first message if that is not zero. None
        if it is stopped with no topic named and no message."""
        live = self._live
        live.start(self._hold)
        if not (self._held or live.selection.missing()):
            return None
        self._drop_history()
        plan = RunPlan(
            topics=[],
            sync=live.selection.plan,
            storage=self._parameters.storage,
            about=RunSetup(simulator=None, carla_version=None),
        )
        self._recording = LiveRecording(folder, plan, open_storage)
        self._node.get_logger().info(f"Recording into {folder}.")
        self._duration_ns = round(duration_s * 1e9)
        report = RunReport(status="complete")
        try:
            self._store([])
            while not self._node.stop.is_set() and not self._is_over(live.now_ns()):
                self._store(live.take())
            end_ns = self._recording.log.elapsed_ns(live.now_ns())
            self._store(live.take_last())
            self._add_topics(time.time_ns())
            if end_ns < self._duration_ns:
                report = RunReport(status="interrupted", reason="It was stopped on request.")
        except CarlaSyncError as error:
            end_ns = self._recording.log.elapsed_ns(self._recording.log.newest_ns)
            report = report.failed(str(error))
        return self._finish(report, min(end_ns, self._duration_ns or end_ns))

    def _finish(self, report: RunReport, end_ns: int) -> Sidecar:
        live = self._live
        report.about = RunFigures(use_sim_time=live.use_sim_time, skipped_topics=live.skipped())
        if self._pauses.spans:
            report.about.pauses = self._pauses.spans
        if missing := live.selection.missing():
            report.about.missing_topics = missing
            report = report.failed(f"Nothing came on {', '.join(missing)}; check name and driver.")
        if not live.selection.plan.reference:
            report = report.failed("No image or point cloud came, so there are no frames.")
        return self._recording.finish(report, end_ns, live.lost())

    def _is_over(self, now_ns: int) -> bool:
        return 0 < self._duration_ns <= self._recording.log.elapsed_ns(now_ns)

    def _hold(self, arrival: Arrival) -> None:
        self._held.append(_Held(arrival, self._pauses.wanted.is_set()))

    def _store(self, arrivals: list[Arrival]) -> None:
        for arrival in arrivals:
            self._hold(arrival)
        live, recording = self._live, self._recording
        # With no /clock yet, a message that has no stamp waits for one that has.
        times_ns = map(live.time_of, arrivals or (held.arrival for held in self._held))
        time_ns = next(filter(None, times_ns), recording.log.newest_ns)
        if not (time_ns or self._node.stop.is_set()):
            return
        held, self._held = self._held, []
        for arrival, is_paused in held:
            time_ns = live.time_of(arrival) or time_ns
            if self._is_over(time_ns):
                break
            self._add_topics(arrival.system_ns)
            self._pauses.follow(is_paused, recording.log.newest_ns)
            message = cdr.Message(arrival.topic, time_ns, arrival.data)
            recording.receive(message, arrival.stamp_ns, is_paused=is_paused)

    def _add_topics(self, system_ns: int) -> None:
        live, recording = self._live, self._recording
        if len(recording.log.topics) < len(live.feeds):
            for name, feed in live.feeds.items():
                if name not in recording.log.topics:
                    topic = PlannedTopic(name=name, type=feed.type, latched=self._is_latched(feed))
                    recording.add_topic(topic, system_ns - feed.subscribed_ns)
        recording.replan(live.selection.plan)

    def _is_latched(self, feed: Feed) -> bool:
        """Whether its last message stays in force. A sensor's does not, whatever its QoS."""
        kind = self._live.selection.streams[feed.name].kind
        is_state = kind in (Kind.INTRINSICS, Kind.OTHER) and feed.name not in self._streaming
        return feed.name == topics.TF_STATIC or (feed.is_durable and is_state)

    def _drop_history(self) -> None:
        """A durable publisher that was already running sends its past, of which only the newest
        message is wanted. Ages are differences on one clock, since the publisher's may be off."""
        feeds = self._live.feeds
        newest = {arrival.topic: arrival for arrival, _ in self._held}

        def was_sent_before(arrival: Arrival, system_ns: int) -> bool:
            feed, last = feeds[arrival.topic], newest[arrival.topic]
            is_history = feed.is_durable and feed.most_publishers == 1 and arrival is not last
            latest_ns = last.system_ns - (last.sent_ns - arrival.sent_ns)
            return is_history and feed.name != topics.TF_STATIC and latest_ns < system_ns

        if any(was_sent_before(arrival, self._live.started_ns) for arrival, _ in self._held):
            self._held = [
                held
                for held in self._held
                if not was_sent_before(held.arrival, feeds[held.arrival.topic].subscribed_ns)
            ]
        counts = Counter(arrival.topic for arrival, _ in self._held)
        self._streaming = {topic for topic, count in counts.items() if count > 1}
