"""Converts a bag's topics to rosbag2 channels, and ROS 1 messages to ROS 2."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rosbags.convert.converter import is_same_wireformat, migrate_bytes
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore

from carla_sync.bags.storage import TopicMetadata
from carla_sync.messages.kinds import ros2_name
from carla_sync.recording.rosbag2_metadata import channel_for, portable

Convert = Callable[[bytes | memoryview], bytes | memoryview]


class Channel(NamedTuple):
    """Holds an output topic's metadata, and the function that converts its messages to CDR."""

    metadata: TopicMetadata
    # Raises one of cdr.MALFORMED.
    convert: Convert = bytes


def channel_of(connection: TopicMetadata) -> Channel | None:
    """Returns the rosbag2 channel for a recorded topic, or None if ROS 2 cannot play it."""
    type_name = ros2_name(connection.type)
    is_latched = connection.is_latching or connection.topic.endswith("tf_static")
    usual = channel_for(connection.topic, type_name, latched=is_latched)
    if connection.encoding == "cdr" and connection.type:
        own = portable(connection)
        if not own.definition and usual.definition:
            own = own._replace(definition=usual.definition, definition_format="ros2msg")
        return Channel(own._replace(qos=own.qos or usual.qos))
    if connection.encoding != "ros1":
        return None
    try:
        definition, convert = _from_ros1(type_name, connection.definition)
    except (TypesysError, KeyError, RecursionError):
        return None
    return Channel(usual._replace(definition=definition), convert)


def _from_ros1(type_name: str, definition: str) -> tuple[str, Convert]:
    """Returns a ROS 1 type's ROS 2 definition, and a function that converts its messages. Standard
    types take ROS 2's fields, some of which differ from ROS 1's."""
    types = get_types_from_msg(definition, type_name)
    old, new = get_typestore(Stores.EMPTY), get_typestore(Stores.ROS2_HUMBLE)
    old.register(types)
    new.register({name: fields for name, fields in types.items() if name not in new.fielddefs})
    text = new.generate_msgdef(type_name, ros_version=2)[0]
    if is_same_wireformat(old, new, type_name, type_name):
        return text, partial(new.ros1_to_cdr, typename=type_name)
    names = type_name, type_name
    return text, partial(migrate_bytes, old, new, *names, {}, src_is2=False, dst_is2=True)
