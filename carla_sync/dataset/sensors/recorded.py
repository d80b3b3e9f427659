"""Gathers the evidence on what an image or cloud topic is: its name, stamps and first messages."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from carla_sync.bags.bag import Topic
from carla_sync.dataset.streams import Origin, Stream
from carla_sync.geometry.transforms import Array
from carla_sync.sync.clocks import as_times

# Takes a topic and a message's number, and gives its pixels or points, or None.
Reader = Callable[[str, int], Array | None]

_PROBES = 5
_PLACES = "left|right|front|rear|back|top|bottom|[0-9]+"


class RecordedTopic:
    """Holds an image or cloud topic, and compares its name, stamps and content with another's to
    find which come from the same sensor. Messages are decoded only when needed."""

    def __init__(self, stream: Stream, topic: Topic, read: Reader) -> None:
        self.stream, self.topic, self._read = stream, topic, read
        self.name, self.frame_id = topic.name, stream.frame_id
        self.count = len(topic) + topic.unread
        self.stamps_ns = as_times(topic.timing.stamps_ns)
        self.words = set(re.findall("[a-z]+|[0-9]+", topic.name.lower()))

    @cached_property
    def first(self) -> Array | None:
        """Returns the pixels or points of the first message that has any."""
        found = (self.values(number) for number in range(len(self.topic))[:_PROBES])
        return next((values for values in found if values is not None and values.size), None)

    def values(self, number: int) -> Array | None:
        return self._read(self.name, number)

    def says(self, pattern: str) -> set[str]:
        """Returns the words of the topic's name that match a regular expression."""
        return {word for word in self.words if re.fullmatch(pattern, word)}

    def is_named_apart_from(self, other: "RecordedTopic") -> bool:
        """Says whether the names differ in a position or a number, as `left` and `right` do."""
        own, others = self.says(_PLACES), other.says(_PLACES)
        return bool(own - others and others - own)

    def with_same_stamp(self, other: "RecordedTopic") -> tuple[Array, Array] | None:
        """Decodes one message from each topic with the same stamp, as a copy and its original have.
        Returns None if there is no such pair. Stamps of zero do not count."""
        stamps_ns, own, others = np.intersect1d(
            self.stamps_ns, other.stamps_ns, return_indices=True
        )
        for at in np.flatnonzero(stamps_ns)[:_PROBES]:
            one, two = self.values(int(own[at])), other.values(int(others[at]))
            if one is not None and two is not None and one.size and two.size:
                return one, two
        return None

    def closeness(self, other: "RecordedTopic") -> tuple[bool, int]:
        """Returns a sort key that is larger the likelier another topic is to come from the same
        sensor: whether they share a `frame_id`, and then how many words their names share."""
        return other.frame_id == self.frame_id, len(self.words & other.words)

    def nearest(self, others: Iterable["RecordedTopic"]) -> list["RecordedTopic"]:
        """Sorts other topics so that the likeliest to be from this one's sensor comes first."""
        return sorted(others, key=self.closeness, reverse=True)


def is_incomplete(topic: RecordedTopic, among: Iterable[RecordedTopic]) -> bool:
    """Says whether a topic has clearly fewer messages than another, as a throttled copy has."""
    return topic.count < 0.95 * max(other.count for other in among) - 1


# This maps each topic that is not a main stream to what it is, and the topics it comes from.
Origins = dict[RecordedTopic, tuple[Origin, list[RecordedTopic]]]
