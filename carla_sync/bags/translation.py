"""Presents the messages of Foxglove and of the RealSense SDK as ordinary ROS 2 messages."""

from collections.abc import Callable
from typing import NamedTuple

from carla_sync.bags import foxglove
from carla_sync.bags.realsense import RealSense, ros2_topic
from carla_sync.bags.storage import TopicMetadata
from carla_sync.messages import cdr, topics
from carla_sync.runtime import install_command


class Translation(NamedTuple):
    """Describes how one stored topic is presented as a ROS 2 topic."""

    # The topic as the rest of the program sees it.
    connection: TopicMetadata
    # None for messages that are read as they are. A damaged message becomes empty, and is counted
    # when it fails to decode.
    convert: Callable[[bytes | memoryview], bytes | memoryview] | None = None
    # What the user must do before the topic can be read, as a clause.
    fix: str = ""


class Translator:
    """Chooses how each topic of one bag is converted to ROS 2, if Foxglove or the RealSense SDK
    wrote it."""

    def __init__(self) -> None:
        self._realsense = RealSense()

    def of(self, stored: TopicMetadata) -> Translation:
        stored = stored._replace(topic=ros2_topic(stored.topic))
        if found := self._realsense.translation(stored):
            topic, type_name, convert = found
            return Translation(_in_ros2(stored._replace(topic=topic), type_name), convert)
        if ros_type := foxglove.ros_type(stored):
            topic = _tf_topic(stored.topic) if ros_type == cdr.TF else stored.topic
            try:
                return Translation(
                    _in_ros2(stored._replace(topic=topic), ros_type), foxglove.converter(stored)
                )
            except ImportError:
                return Translation(stored, fix=f"run {install_command('foxglove')} first")
            except ValueError:
                return Translation(
                    stored, fix="its protobuf schema is damaged, so record or convert the bag again"
                )
        return Translation(stored)


def _tf_topic(topic: str) -> str:
    """Returns the tf topic for a Foxglove transform topic. Foxglove takes transforms from a topic
    of any name, but ROS only from /tf and /tf_static."""
    if topic.endswith((topics.TF, topics.TF_STATIC)):
        return topic
    return topics.TF_STATIC if "static" in topic else topics.TF


def _in_ros2(stored: TopicMetadata, type_name: str) -> TopicMetadata:
    if (stored.type, stored.encoding) == (type_name, "cdr"):
        return stored
    definition = cdr.typestore().generate_msgdef(type_name, ros_version=2)[0]
    return TopicMetadata(stored.topic, type_name, "cdr", definition, "ros2msg")
