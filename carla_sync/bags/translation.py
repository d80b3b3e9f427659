"""Presents the messages of Foxglove and of the RealSense SDK as ordinary ROS 2 messages."""

from collections.abc import Callable
from typing import NamedTuple

from carla_sync.bags.storage import TopicMetadata


class Translation(NamedTuple):
    # The topic as the rest of the program sees it.
    connection: TopicMetadata
    # None for messages that are read as they are. A damaged message becomes empty, and is counted
    # when it fails to decode.
    convert: Callable[[bytes | memoryview], bytes | memoryview] | None = None
    # What the user must do before the topic can be read, as a clause.
    fix: str = ""


class Translator:
    """Chooses the translation for each connection of one bag."""

    def of(self, stored: TopicMetadata) -> Translation:
        return Translation(stored)
