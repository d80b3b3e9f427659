"""The player node plays a bag, and can wait at each frame until the user's nodes have published
their output for it."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from rclpy.duration import Duration
from rclpy.exceptions import InvalidTopicNameException
from rclpy.publisher import Publisher
from rclpy.validate_topic_name import validate_topic_name

from carla_sync.bags.bag import Bag, Topic
from carla_sync.errors import BadInputError
from carla_sync.files.config import expand_home
from carla_sync.messages import cdr, ros_bridge, topics
from carla_sync.nodes import flow_control
from carla_sync.nodes.base import BaseNode, await_delivery, relative
from carla_sync.nodes.bridge.clock import ClockPublisher, Pacer, parse_speed
from carla_sync.nodes.bridge.lockstep import SETTLE_S, Lockstep
from carla_sync.nodes.bridge.publishing import warn_of_lossy_subscribers
from carla_sync.recording.plan import PlannedTopic
from carla_sync.recording.sidecar import find_sidecar
from carla_sync.simulation.protocol import RunStopped

_CLOCK_EVERY_NS = 10_000_000
# A bag can wait for a reliable subscriber, but not for ever for a frozen one.
_ACKNOWLEDGED = Duration(seconds=1)

_EVENT_TYPES = (cdr.DIAGNOSTICS, ros_bridge.COLLISION, ros_bridge.LANE_INVASION)


class PlayerNode(BaseNode):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__("player", stop)
        if not (path := self.declare("bag", "", "The folder of a recording.")):
            raise BadInputError("There is nothing to play; set bag:= to a recording's folder.")
        self._path = expand_home(path)
        self._rate = parse_speed("rate", self.given("rate") or 1)
        self.declare_as("rate", self._rate, "Playback speed as a multiple of real time, or max.")
        self._loops = self.declare("loop", False, "Whether to start again at the end.")
        self._delay_s = self.declare("delay_s", SETTLE_S, "Seconds to wait for subscribers.")
        self._lockstep = Lockstep(self, self._check)
        self._planned: dict[str, PlannedTopic] = {}
        self._outputs: dict[str, Publisher] = {}

    def run(self) -> None:
        with Bag(self._path) as bag, suppress(RunStopped):
            for loss in bag.losses:
                self.get_logger().warning(f"{loss}.")
            for topic in bag.topics.values():
                if len(topic) and topic.name != topics.CLOCK:
                    self._advertise(bag, topic)
            if not self._planned:
                raise BadInputError(f"{self._path} has no message to play; give another bag.")
            sidecar = find_sidecar(self._path)
            reference = sidecar.sync.reference if sidecar else None
            clock = ClockPublisher(self)
            clock.start(0)
            self._lockstep.find({})
            self._lockstep.connect(
                list(self._planned.values()), self._outputs.get(topics.TF), reference
            )
            if not self._lockstep.topics:
                self.stop.wait(self._delay_s)
            warn_of_lossy_subscribers(self, self._planned.values())
            self.get_logger().info(f"Playing {self._path}.")
            is_in_ticks = bool(sidecar and sidecar.simulator) and self._is_logged_in_ticks(bag)
            self._play(bag, clock, is_in_ticks)
            while self._loops:
                self._play(bag, clock, is_in_ticks)
            await_delivery(self._outputs.values())
            self.get_logger().info(f"Played {self._path} to its end.")

    def _advertise(self, bag: Bag, topic: Topic) -> None:
        span_s = (int(topic.arrival_ns.max()) - int(topic.arrival_ns.min())) / 1e9
        # Events have no rate, so no node is asked to answer them.
        is_stream = topic.stamps_ns is not None and topic.type not in _EVENT_TYPES
        rate_hz = (len(topic) - 1) / span_s if span_s and is_stream else 0
        first = bag.read(topic.name, 0)
        is_latched = topic.name in topics.LATCHED or topic.type == ros_bridge.LIGHT_STATES
        planned = PlannedTopic(
            name=topic.name,
            type=topic.type,
            rate_hz=rate_hz,
            message_bytes=len(first.data),
            latched=is_latched or len(topic) == 1,
        )
        if first.encoding != "cdr":
            raise BadInputError(f"{self._path} is no ROS 2 bag; convert it with rosbags-convert.")
        try:
            validate_topic_name(relative(topic.name))
            # The recorded answers would be taken for those of the node that is being waited for.
            awaited = map(self.resolve_topic_name, self._lockstep.topics)
            if self.resolve_topic_name(relative(topic.name)) in awaited:
                self.get_logger().info(f"{topic.name} is not played, since it is in wait_for.")
                return
            self._outputs[topic.name] = self.advertise(
                topic.type, relative(topic.name), flow_control.data_qos(planned)
            )
        except (ImportError, AttributeError):
            self.get_logger().warning(f"{topic.name} is left out: {topic.type} is not installed.")
        except InvalidTopicNameException:
            self.get_logger().warning(f"{topic.name} is left out: ROS does not allow that name.")
        else:
            self._planned[topic.name] = planned

    def _is_logged_in_ticks(self, bag: Bag) -> bool:
        """Says whether every message's log time is that of a simulator tick. This is false if a
        sensor has a simulated clock error, or if its stamps were corrected afterwards."""
        ticks_ns = bag.topics[topics.TF].arrival_ns if topics.TF in self._planned else ()
        return all(np.isin(bag.topics[name].arrival_ns, ticks_ns).all() for name in self._planned)

    def _play(self, bag: Bag, clock: ClockPublisher, is_in_ticks: bool) -> None:
        pacer, told_ns = Pacer(self._check), None
        for time_ns, messages in self._ticks(bag):
            self._check()
            has_frame = any(self._lockstep.leads(name) for name, _ in messages)
            # A real vehicle's frame arrives bit by bit, so its answer is due only before the next.
            if has_frame or is_in_ticks:
                self._lockstep.wait()
            pacer.wait_for(time_ns, lambda: self._rate)
            self._lockstep.begin_tick()
            if is_in_ticks or told_ns is None or time_ns - told_ns >= _CLOCK_EVERY_NS:
                clock.publish(told_ns := time_ns)
            for name, number in messages:
                self._publish(bag, self._planned[name], number)
        self._lockstep.wait()

    def _ticks(self, bag: Bag) -> Iterator[tuple[int, list[tuple[str, int]]]]:
        """Yields each log time with its messages, as pairs of topic and index. Transforms come
        first, and images and clouds last."""
        names = sorted(
            self._planned,
            key=lambda name: (
                name not in (topics.TF_STATIC, topics.TF),
                self._planned[name].is_large,
            ),
        )
        times = [bag.topics[name].arrival_ns for name in names]
        times_ns = np.concatenate(times)
        sources = np.repeat(np.arange(len(names)), [len(own) for own in times])
        numbers = np.concatenate([np.arange(len(own)) for own in times])
        order = np.argsort(times_ns, kind="stable")
        for time_ns, group in itertools.groupby(order, times_ns.__getitem__):
            yield int(time_ns), [(names[sources[i]], int(numbers[i])) for i in group]

    def _publish(self, bag: Bag, topic: PlannedTopic, number: int) -> None:
        stamps_ns, publisher = bag.topics[topic.name].stamps_ns, self._outputs[topic.name]
        data = bytes(bag.read(topic.name, number).data)
        self._lockstep.announce(topic, 0 if stamps_ns is None else int(stamps_ns[number]))
        if topic.is_large:
            publisher.wait_for_all_acked(_ACKNOWLEDGED)
        publisher.publish(data)

    def _check(self) -> None:
        if self.stop.is_set():
            raise RunStopped("it was stopped on request")
