"""The sync node feeds message_filters subscribers into NearestTimeSynchronizer, and publishes each
frame, its aligned messages and diagnostics."""

import threading
from collections.abc import Mapping
from functools import partial

from carla_sync.messages import cdr, topics
from carla_sync.messages.status import encode_frame
from carla_sync.nodes.base import BaseNode, await_delivery, relative
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.flow_control import Follower, join_run, other_sensors
from carla_sync.nodes.live_topics import Arrival, LiveTopics
from carla_sync.nodes.parameters import declare_recording_parameters
from carla_sync.nodes.subscriptions import Subscriber
from carla_sync.nodes.sync.diagnostics import StreamDiagnostics
from carla_sync.nodes.sync.republishing import Republisher
from carla_sync.recording.plan import PlannedTopic, SyncPlan
from carla_sync.sync.synchroniser import MatchedFrame

_FRAMES_DEPTH = 500
_ADVERTISE_EVERY_S = 0.02
# Once every sensor has been heard and no other has appeared for this long, matching starts.
_QUIET_S = 0.5


class SyncNode(BaseNode):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__("sync", stop)
        self._settings = declare_recording_parameters(self)
        cdr.prepare([cdr.DIAGNOSTICS])
        self._frames = self.advertise(cdr.DIAGNOSTICS, relative(topics.FRAMES), _FRAMES_DEPTH)
        self._republisher = Republisher(self)
        self._diagnostics = StreamDiagnostics(self, self._republisher.undecodable)
        self._sync: SyncPlan | None = None
        self._filter: NearestTimeSynchronizer | None = None

    def run(self) -> None:
        live = other_sensors(self, self._settings.request, only_sensors=True)
        if live:
            # A subscriber needs a moment to connect, so the outputs must not wait for a message.
            timer = self.every(_ADVERTISE_EVERY_S, partial(self._advertise_outputs, live))
        if follower := join_run(self, "sync", self._settings, live):
            if live:
                self.destroy_timer(timer)
            self._follow_run(follower)
        elif live:
            self._follow_live_topics(live)

    def _follow_run(self, follower: Follower) -> None:
        """Synchronises the topics of a simulated run, and acknowledges their messages to our bridge
        node."""
        plan = follower.plan
        streams = plan.sync.streams
        wanted = {*streams, *map(topics.camera_info_beside, streams)}
        planned = [topic for topic in plan.topics if topic.name in wanted]
        for topic in planned:
            self._republisher.add(topic, plan.ego)
        if (subscribers := follower.subscribe(planned)) is None:
            return

        def on_message(data: bytes, topic: PlannedTopic) -> None:
            follower.acknowledge(topic, data)
            stamp_ns = cdr.peek_stamp_ns(data)
            self._diagnostics.now_ns = max(self._diagnostics.now_ns, stamp_ns)
            self._note(Arrival(topic.name, data, stamp_ns), stamp_ns)

        for topic in planned:
            subscribers[topic.name].registerCallback(on_message, topic)
        self._match(plan.sync, subscribers, {topic.name: topic.rate_hz for topic in planned})
        while follower.spin() is None:
            pass
        self._finish()
        follower.leave()

    def _follow_live_topics(self, live: LiveTopics) -> None:
        """Synchronises other nodes' topics. A new topic's first messages are held until it has been
        added to the synchroniser."""
        waiting: list[Arrival] = []
        is_settled = False
        while not self.stop.is_set():
            live.remind()
            if live.has_started and not is_settled:
                is_settled = True
                live.settle()
            waiting += live.take()
            plan, connected = live.selection.plan, self._sync.streams if self._sync else []
            if plan.reference and (self._sync or is_settled or _has_heard_all(live)):
                if plan != self._sync:
                    self._advertise_outputs(live)
                    self._match(plan, live.subscribers, {})
                self._catch_up(live, waiting, connected)
                waiting.clear()
            elif is_settled:
                waiting.clear()
            self.spin_once()
        self._finish()

    def _catch_up(self, live: LiveTopics, arrivals: list[Arrival], connected: list[str]) -> None:
        """Adds these arrivals to the diagnostics. Messages whose topic was not yet `connected` to
        the synchroniser when they arrived are also passed to it."""
        assert self._sync and self._filter
        has_time_base = live.use_sim_time is not None
        for arrival in arrivals:
            if arrival.stamp_ns is not None:
                self._note(arrival, live.time_of(arrival) if has_time_base else None)
                if arrival.topic in self._sync.streams and arrival.topic not in connected:
                    self._filter.add(arrival.data, arrival.topic)
        self._diagnostics.now_ns = live.now_ns() if has_time_base else 0
        if not (arrivals or self.count_publishers(self._sync.reference)):
            self._filter.flush()  # a bag has ended, and its last frames wait for nothing more

    def _advertise_outputs(self, live: LiveTopics) -> None:
        for name, subscriber in live.subscribers.items():
            if not self._republisher.has(name):
                self._republisher.add(PlannedTopic(name=name, type=subscriber.type))

    def _match(
        self, sync: SyncPlan, subscribers: Mapping[str, Subscriber], rates_hz: Mapping[str, float]
    ) -> None:
        """Connects the subscribers to a new synchroniser. It is called again whenever a live topic
        appears, since a synchroniser's inputs are fixed."""
        if self._filter:
            self._filter.close()
        self._sync = sync
        self._filter = NearestTimeSynchronizer(
            [subscribers[name] for name in sync.streams],
            sync.limits.queue_size,
            sync.threshold_ns / 1e9,
            optional=[sync.streams.index(name) for name in sync.optional],
            offsets_ns={sync.streams.index(name): ns for name, ns in sync.offsets_ns.items()},
            max_wait_s=sync.limits.max_wait_ns / 1e9,
            max_lag_ns=sync.limits.max_lag_ns,
            names=sync.streams,
        )
        self._filter.register_frame_callback(partial(self._publish, sync))
        self._diagnostics.watch(sync, self._filter.synchroniser, rates_hz)
        others = ", ".join(sync.others) or "nothing"
        self.get_logger().info(f"Synchronising {others} to {sync.reference}.")

    def _note(self, arrival: Arrival, received_ns: int | None) -> None:
        assert self._sync and arrival.stamp_ns is not None
        if arrival.topic not in self._sync.streams:
            self._republisher.add_camera_info(arrival.topic, arrival.stamp_ns, arrival.data)
        elif received_ns is not None:
            self._diagnostics.saw_message(arrival.topic, arrival.stamp_ns, received_ns)

    def _publish(self, sync: SyncPlan, frame: MatchedFrame) -> None:
        self._diagnostics.saw_gaps(sync.gaps_ns(frame))
        if not self._has_other_publisher():
            self._frames.publish(encode_frame(frame, sync.reference))
        if frame.complete:
            stamps_ns = {sync.reference: frame.reference_stamp_ns, **frame.stamps_ns}
            for topic, stamp_ns in stamps_ns.items():
                self._republisher.publish(topic, stamp_ns, frame.payloads[topic])

    def _has_other_publisher(self) -> bool:
        """Says whether another node already publishes the topic of synchronised frames, as happens
        when one of our bags is played. This node then stays silent, so that no frame comes
        twice."""
        topic = self._frames.topic_name
        if self.count_publishers(topic) < 2:
            return False
        others = {one.node_name for one in self.get_publishers_info_by_topic(topic)}
        if others := others - {self.get_name()}:
            self.get_logger().warning(
                f"{min(others)} publishes {topic}, so this node does not. To get this node's "
                f"frames, play the bag with `--remap {topic}:=/recorded_frames`.",
                once=True,
            )
        return bool(others)

    def _finish(self) -> None:
        if self._filter:
            self._filter.flush()
        await_delivery(self.publishers)


def _has_heard_all(live: LiveTopics) -> bool:
    return live.is_quiet(_QUIET_S) and live.selection.has_heard_all()
