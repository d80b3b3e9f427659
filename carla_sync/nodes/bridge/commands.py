"""Subscribes to the topics that control a run, and checks that its message types are installed."""

from collections.abc import Callable, Collection, Iterable
from importlib.util import find_spec
from typing import Any

from carla_sync.errors import BadInputError
from carla_sync.messages import ros_bridge
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.nodes.subscriptions import Offer, Subscriber
from carla_sync.simulation.inputs import Input


class InputTopics:
    def __init__(self, node: BaseNode, inputs: Iterable[Input]) -> None:
        self._node = node
        # The keys of both are the topics' names after remapping.
        self._inputs: dict[str, Input] = {}
        self.listeners: dict[str, Callable[[Any], None]] = {}
        for one in inputs:
            topic = node.resolve_topic_name(relative(one.topic))
            if find_spec(package := one.type.partition("/")[0]):
                self._inputs[topic], self.listeners[topic] = one, one.receive
            else:
                node.get_logger().info(f"{topic} is not read, since {package} is not installed.")

    def subscribe(self, but: Collection[str]) -> None:
        for topic, one in self._inputs.items():
            if topic not in but:
                offer = None if one.may_be_latched else Offer()
                subscriber = Subscriber(self._node.inbox, topic, one.type, raw=False, offer=offer)
                subscriber.registerCallback(one.receive)


def require_installed(type_names: Iterable[str]) -> None:
    """Refuses a run that needs one of ros-bridge's message packages, and says how to get it."""
    needed = {name.partition("/")[0] for name in type_names} & ros_bridge.INSTALL_STEPS.keys()
    if missing := sorted(package for package in needed if not find_spec(package)):
        steps = " ".join(ros_bridge.INSTALL_STEPS[package] for package in missing)
        raise BadInputError(
            f"The ros_bridge interface needs {' and '.join(missing)}. {steps} "
            "`carla-sync collect --interface ros_bridge` records it without ROS."
        )
