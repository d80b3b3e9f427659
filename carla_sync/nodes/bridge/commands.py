"""The topics that drive the car, by the names and types of the CARLA ros-bridge."""

from collections.abc import Callable, Collection
from functools import partial
from importlib.util import find_spec
from typing import Any

from carla_sync.messages import topics
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.nodes.subscriptions import Offer, Subscriber
from carla_sync.simulation.protocol import (
    AckermannCommand,
    DriveCommand,
    PedalCommand,
    TwistCommand,
)


def _ackermann(message: Any) -> DriveCommand:
    return AckermannCommand(
        message.speed,
        message.steering_angle,
        message.steering_angle_velocity,
        message.acceleration,
        message.jerk,
    )


def _twist(message: Any) -> DriveCommand:
    return TwistCommand(message.linear.x, message.angular.z)


def _pedals(message: Any) -> DriveCommand:
    return PedalCommand(*(getattr(message, name) for name in PedalCommand._fields))


_TOPICS = {
    "ackermann_cmd": ("ackermann_msgs/msg/AckermannDrive", _ackermann),
    "twist": ("geometry_msgs/msg/Twist", _twist),
    "vehicle_control_cmd": ("carla_msgs/msg/CarlaEgoVehicleControl", _pedals),
}


class CommandInbox:
    """Keeps the newest command, from whichever topic."""

    def __init__(self, node: BaseNode, ego: topics.Ego) -> None:
        self._node = node
        self._newest: DriveCommand | None = None
        self._types: dict[str, str] = {}
        # By resolved topic.
        self.listeners: dict[str, Callable[[Any], None]] = {}
        for name, (type_name, convert) in _TOPICS.items():
            topic = node.resolve_topic_name(relative(ego.topic(name)))
            package = type_name.partition("/")[0]
            if find_spec(package):
                self._types[topic] = type_name
                self.listeners[topic] = partial(self._keep, convert)
            else:
                node.get_logger().info(f"{topic} is not read, since {package} is not installed.")

    def subscribe(self, but: Collection[str]) -> None:
        for topic, listener in self.listeners.items():
            if topic not in but:
                subscriber = Subscriber(
                    self._node.inbox, topic, self._types[topic], raw=False, offer=Offer()
                )
                subscriber.registerCallback(listener)

    def take(self) -> DriveCommand | None:
        self._node.inbox.deliver()
        command, self._newest = self._newest, None
        return command

    def _keep(self, convert: Callable[[Any], DriveCommand], message: Any) -> None:
        self._newest = convert(message)
